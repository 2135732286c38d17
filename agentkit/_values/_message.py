"""What the bus carries."""

import time
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from opentelemetry.trace import SpanContext, get_current_span

from agentkit._values._errors import DataError, UsageError
from agentkit._values._json import MAX_BYTES, from_json, load_dataclass, to_data, to_json
from agentkit._values._trust import TRUST_RANK, Trust

Performative = Literal["inform", "request", "achieve", "query", "confirm", "failure"]
_PERFORMATIVES = frozenset(get_args(Performative))
_OPTIONAL_TEXT = ("conversation_id", "receiver", "topic", "protocol", "reply_to", "traceparent")


@dataclass(slots=True)
class Message:
    """A speech act. `content` arrives as JSON data; subscribers share it, so do not change it."""

    performative: Performative
    _: KW_ONLY
    sender: str = ""
    content: Any = None
    conversation_id: str | None = None
    receiver: str | None = None
    topic: str | None = None
    protocol: str | None = None
    reply_to: str | None = None
    """The mailbox that waits for an answer, when that is not the sender's."""
    timestamp: float = field(default_factory=time.time)
    trust: Trust = "trusted"
    traceparent: str | None = None
    """W3C trace context. The bus fills it in from the current span."""
    terms: dict[str, Any] | None = None
    """The user, policy and budget of the run that sent it, for `Runtime.submit(cause=)`."""

    def __post_init__(self) -> None:
        if self.performative not in _PERFORMATIVES:
            known = ", ".join(get_args(Performative))
            raise UsageError(f"{self.performative!r} is not a performative. Use one of: {known}.")

    def reply(
        self, performative: Performative, content: Any = None, *, sender: str | None = None
    ) -> "Message":
        """An answer in the same conversation, whose `receiver` is whoever waits for it."""
        return Message(
            performative,
            sender=sender or self.receiver or "",
            content=content,
            conversation_id=self.conversation_id,
            receiver=self.reply_to or self.sender,
            protocol=self.protocol,
        )

    def addressed(self, *, receiver: str | None = None, topic: str | None = None) -> "Message":
        """The copy that a bus delivers: addressed, traced, and sharing no content with this one."""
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
        """The wire form. Past 16 MiB it raises `DataError`."""
        text = to_json(self)
        if len(text) > MAX_BYTES:
            raise DataError(f"A message of {len(text):,} bytes is past the limit of {MAX_BYTES:,}.")
        return text

    @classmethod
    def from_json(cls, text: str | bytes) -> "Message":
        """Read the wire form, or raise `DataError`. Unknown fields are ignored."""
        data = from_json(text)
        try:
            message = load_dataclass(cls, data)
            sound = (
                isinstance(message.sender, str)
                and isinstance(message.timestamp, int | float)
                and isinstance(message.terms, dict | None)
                and message.trust in TRUST_RANK
                and all(isinstance(getattr(message, name), str | None) for name in _OPTIONAL_TEXT)
            )
        except (AttributeError, TypeError, UsageError) as error:
            raise DataError(f"Not a message: {error}") from None
        if not sound:
            raise DataError("Not a message: a field has the wrong type.")
        return message


def traceparent(span: SpanContext) -> str | None:
    if not span.is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
