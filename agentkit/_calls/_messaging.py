"""Messages that a run sends. They are recorded, and carry its user, limits and trust."""

import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager

from opentelemetry.trace import Span, SpanKind

from agentkit._runs._config import inherited_part
from agentkit._runs._scope import Operation, Scope
from agentkit._storage._records import Record
from agentkit._tracing._telemetry import UNTRACED, OperationSpan, Telemetry
from agentkit._values._error_codec import load_error
from agentkit._values._json import digest, load_dataclass, to_data
from agentkit._values._message import Message
from agentkit._values._trust import lowest_trust


class Sending(Operation[Message | None]):
    """A message that is sent once. Its value is the reply, if `send` waits for one.

    Args:
        scope: Where it is sent from.
        destination: A mailbox or a topic.
        message: What to send.
        send: The method of the bus or the runtime that delivers it.
    """

    def __init__(
        self,
        scope: Scope,
        destination: str,
        message: Message,
        send: Callable[[str, Message], Awaitable[Message | None]],
    ) -> None:
        name = f"send:{digest([destination, message.performative])}"
        super().__init__(scope, scope.next_key(name))
        self.action = f"send a message to {destination!r}"
        self._destination = destination
        self._message = message
        self._send = send

    async def execute(self) -> Record:
        scope, message = self.scope, self._message
        await scope.run.flush()  # what the message was made from must survive a crash
        with bus_span(scope.run.telemetry, "send", self._destination, message):
            stamped = dataclasses.replace(
                message,
                sender=message.sender or scope.state.agent.name,
                trust=lowest_trust(message.trust, scope.state.trust),
                terms=inherited_part(scope.config.dump()),
            )
            return {"value": {"reply": to_data(await self._send(self._destination, stamped))}}

    def recorded_error(self) -> Exception | None:
        if error := self.record.get("value", {}).get("error"):  # where release 0.1 recorded it
            return load_error(error)
        return super().recorded_error()

    def value(self) -> Message | None:
        if (data := self.record["value"]["reply"]) is None:
            return None
        reply = load_dataclass(Message, to_data(data))
        self.scope.state.lower_trust(reply.trust)
        return reply


def bus_span(
    telemetry: Telemetry | None, operation: str, destination: str, message: Message
) -> AbstractContextManager[Span]:
    """Return a span for sending a message, or for processing one that has arrived."""
    if telemetry is None:
        return UNTRACED
    attributes = {
        "messaging.system": "agentkit",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
    }
    if message.conversation_id is not None:
        attributes["messaging.message.conversation_id"] = message.conversation_id
    name = f"{operation} {destination}"
    if operation == "send":
        return OperationSpan(telemetry, name, attributes, SpanKind.PRODUCER)
    return OperationSpan(telemetry, name, attributes, SpanKind.CONSUMER, parent=message.traceparent)
