"""The messages that agents exchange over a bus."""

import time
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from opentelemetry.trace import SpanContext, get_current_span

from agentkit._values._errors import DataError, UsageError
from agentkit._values._json import MAX_BYTES, from_json, load_dataclass, to_data, to_json
from agentkit._values._trust import TRUST_RANK, Trust

Performative = Literal["inform", "request", "achieve", "query", "confirm", "failure"]
"""What the sender means by a message: to state a fact, ask for something, or answer."""
_PERFORMATIVES = frozenset(get_args(Performative))
_TEXT_FIELDS = ("conversation_id", "receiver", "topic", "protocol", "reply_to", "traceparent")


@dataclass(slots=True)
class Message:
    """A message from one agent to another, or to the subscribers of a topic.

    Args:
        performative: What the sender means by the message, such as `"inform"` or `"request"`.
        sender: The name of the sending agent.
        content: The payload, which arrives as JSON data. The subscribers of a topic may share one
            copy, so do not change it.
        conversation_id: Links a reply to the message that it answers.
        receiver: The mailbox that the message was sent to. The bus fills it in.
        topic: The topic that the message was published on. The bus fills it in.
        protocol: The name of the interaction protocol that the message is part of.
        reply_to: The mailbox that waits for an answer, if that is not the sender's.
        timestamp: When the message was created, in seconds since the epoch.
        trust: How far the content can be trusted.
        traceparent: The W3C trace context. The bus fills it in from the current span.
        terms: The user, policy and budget of the sending run, for `Runtime.submit(cause=...)`.

    Raises:
        UsageError: The performative is not a known one.
    """

    performative: Performative
    _: KW_ONLY
    sender: str = ""
    content: Any = None
    conversation_id: str | None = None
    receiver: str | None = None
    topic: str | None = None
    protocol: str | None = None
    reply_to: str | None = None
    timestamp: float = field(default_factory=time.time)
    trust: Trust = "trusted"
    traceparent: str | None = None
    terms: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.performative not in _PERFORMATIVES:
            known = ", ".join(get_args(Performative))
            raise UsageError(f"{self.performative!r} is not a performative. Use one of: {known}.")

    def reply(
        self, performative: Performative, content: Any = None, *, sender: str | None = None
    ) -> "Message":
        """Create an answer to this message. This does not send it.

        Args:
            performative: What the answer means, such as `"inform"` or `"failure"`.
            content: The answer's payload.
            sender: Who answers. The default is this message's receiver.

        Returns:
            A message in the same conversation, whose `receiver` is the mailbox that waits for it.
        """
        return Message(
            performative,
            sender=sender or self.receiver or "",
            content=content,
            conversation_id=self.conversation_id,
            receiver=self.reply_to or self.sender,
            protocol=self.protocol,
        )

    def addressed(self, *, receiver: str | None = None, topic: str | None = None) -> "Message":
        """Create the copy of this message that a bus delivers. Buses call this.

        Args:
            receiver: The mailbox that the message is sent to.
            topic: The topic that the message is published on.

        Returns:
            A message with its address and trace context filled in, and its content copied.

        Raises:
            DataError: The content cannot be written as JSON, or is too large.
        """
        return Message(
            self.performative,
            sender=self.sender,
            content=to_data(self.content),
            conversation_id=self.conversation_id,
            receiver=receiver,
            topic=topic,
            protocol=self.protocol,
            reply_to=self.reply_to,
            timestamp=self.timestamp,
            trust=self.trust,
            traceparent=self.traceparent or traceparent(get_current_span().get_span_context()),
            terms=self.terms,
        )

    def to_json(self) -> bytes:
        """Encode the message as JSON, to send it to another process.

        Raises:
            DataError: The content cannot be written as JSON, or the message is over 16 MiB.
        """
        text = to_json(self)
        if len(text) > MAX_BYTES:
            raise DataError(
                f"A message of {len(text):,} bytes is past the limit of {MAX_BYTES:,}. "
                "Store the content elsewhere, and send a reference to it."
            )
        return text

    @classmethod
    def from_json(cls, text: str | bytes) -> "Message":
        """Decode a message, ignoring any fields that this release does not know.

        Args:
            text: What `to_json` returned.

        Raises:
            DataError: The text is not a valid message.
        """
        data = from_json(text)
        try:
            message = load_dataclass(cls, data)
            valid = (
                isinstance(message.sender, str)
                and isinstance(message.timestamp, int | float)
                and isinstance(message.terms, dict | None)
                and message.trust in TRUST_RANK
                and all(isinstance(getattr(message, name), str | None) for name in _TEXT_FIELDS)
            )
        except (AttributeError, TypeError, UsageError) as error:
            raise DataError(f"This is not a valid message: {error}") from None
        if not valid:
            raise DataError("This is not a valid message: a field has the wrong type.")
        return message


def as_request(message: Message, conversation_id: str, reply_to: str) -> Message:
    """Return a copy of a message that says where its reply is to go."""
    return Message(
        message.performative,
        sender=message.sender,
        content=message.content,
        conversation_id=conversation_id,
        receiver=message.receiver,
        topic=message.topic,
        protocol=message.protocol,
        reply_to=reply_to,
        timestamp=message.timestamp,
        trust=message.trust,
        traceparent=message.traceparent,
        terms=message.terms,
    )


def traceparent(span: SpanContext) -> str | None:
    """Return a span's W3C `traceparent` header, or None if the span is not valid."""
    if not span.is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
