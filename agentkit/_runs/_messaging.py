"""Messages that a run sends: recorded, traced, and carrying its terms and trust."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from opentelemetry.trace import Span, SpanKind

from agentkit._calls._state import Frame
from agentkit._calls._terms import Terms
from agentkit._runs._recording import step
from agentkit._tracing._telemetry import UNTRACED, OperationSpan, Telemetry
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import BusError
from agentkit._values._json import digest, load_dataclass
from agentkit._values._message import Message
from agentkit._values._trust import lowest_trust

_KEPT_BY_EFFECTS = ("user_id", "tenant_id", "audit_id", "metadata", "policies", "budgets")


def effect_terms(dumped: Mapping[str, Any]) -> dict[str, Any]:
    """What a run that another caused keeps of that run's terms."""
    return {name: dumped[name] for name in _KEPT_BY_EFFECTS if name in dumped}


def caused_by(terms: Terms) -> Terms:
    kept = (*_KEPT_BY_EFFECTS, "deps", "approver", "model")
    return Terms(**{name: getattr(terms, name) for name in kept})


def stamped(frame: Frame, message: Message) -> Message:
    return dataclasses.replace(
        message,
        sender=message.sender or frame._work.agent.name,
        trust=lowest_trust(message.trust, frame._work.trust),
        terms=effect_terms(frame._terms.dump()),
    )


async def deliver(
    frame: Frame,
    destination: str,
    message: Message,
    carry: Callable[[str, Message], Awaitable[Message | None]],
) -> Message | None:
    """Send once, and return the reply if `carry` waits for one. A refusal is recorded too."""

    async def attempt():  # type: ignore[no-untyped-def]
        run = frame._run
        if run.journal.durable:  # what the message was made from must outlive it
            await run.commit()
        try:
            with bus_span(run.telemetry, "send", destination, message):
                return {"reply": await carry(destination, stamped(frame, message))}
        except BusError as error:
            return {"error": dump_error(error)}

    name = f"send:{digest([destination, message.performative])}"
    outcome = await step(frame, name, attempt)
    if "error" in outcome:
        raise load_error(outcome["error"])
    if outcome["reply"] is None:
        return None
    reply = load_dataclass(Message, outcome["reply"])
    frame._work.lower_trust(reply.trust)
    return reply


def bus_span(
    telemetry: Telemetry | None, operation: str, destination: str, message: Message
) -> AbstractContextManager[Span]:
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
