"""The events that a run reports to its observers while it works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import pydantic_core

from agentkit._values._json import load_dataclass, to_data
from agentkit._values._pending import Pending
from agentkit._values._result import Result


@dataclass(slots=True, kw_only=True)
class _Event:
    agent: str
    """The name of the agent that the event comes from."""
    run_id: str

    def to_data(self) -> dict[str, Any]:
        """Return the event as JSON data."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {k: v.to_data() if isinstance(v, Result) else to_data(v) for k, v in values}

    def to_json(self) -> str:
        """Return the event as one line of JSON. NaN and the infinities are written as `null`."""
        return pydantic_core.to_json(self.to_data(), inf_nan_mode="null").decode()


@dataclass(slots=True, kw_only=True)
class TextEvent(_Event):
    """A model has produced the next piece of its answer."""

    text: str
    type: Literal["text"] = "text"


@dataclass(slots=True, kw_only=True)
class ToolCallEvent(_Event):
    """A tool call was requested. A policy or an approver may still refuse it."""

    call_id: str
    tool: str
    arguments: dict[str, Any]
    type: Literal["tool_call"] = "tool_call"


@dataclass(slots=True, kw_only=True)
class ToolResultEvent(_Event):
    """A tool call ended. If it failed, `error` is the message that a model may be shown."""

    call_id: str
    tool: str
    output: Any = None
    error: str | None = None
    type: Literal["tool_result"] = "tool_result"
    edited_arguments: dict[str, Any] | None = None
    """The arguments that the call ran with, if an approver changed them."""

    def to_data(self) -> dict[str, Any]:
        """Return the event as JSON data, with `edited_arguments` only if there are any."""
        data = _Event.to_data(self)
        if self.edited_arguments is None:
            # A process that still runs release 0.1 refuses an event with a field it does not know.
            del data["edited_arguments"]
        return data


@dataclass(slots=True, kw_only=True)
class PausedEvent(_Event):
    """The run paused, and waits for answers to the items in `pending`."""

    pending: Sequence[Pending]
    type: Literal["paused"] = "paused"


@dataclass(slots=True, kw_only=True)
class ResultEvent(_Event):
    """The run ended or paused with `result`. This is always the last event."""

    result: Result[Any]
    type: Literal["result"] = "result"


Event = TextEvent | ToolCallEvent | ToolResultEvent | PausedEvent | ResultEvent
Observer = Callable[[Event], None]

_FORWARDED: dict[str, type[Event]] = {
    "text": TextEvent,
    "tool_call": ToolCallEvent,
    "tool_result": ToolResultEvent,
}


def load_event(data: dict[str, Any]) -> Event:
    """Rebuild an event that a remote agent forwarded."""
    return load_dataclass(_FORWARDED[data["type"]], data)
