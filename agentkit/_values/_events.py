"""What a run tells its listeners as it goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from agentkit._values._json import load_dataclass, to_data, to_json
from agentkit._values._pending import Pending
from agentkit._values._result import Result


@dataclass(slots=True, kw_only=True)
class _Event:
    agent: str
    run_id: str

    def to_data(self) -> dict[str, Any]:
        """The event as JSON data."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {k: v.to_data() if isinstance(v, Result) else to_data(v) for k, v in values}

    def to_json(self) -> str:
        """The event as one line of JSON."""
        return to_json(self.to_data()).decode()


@dataclass(slots=True, kw_only=True)
class TextEvent(_Event):
    """A piece of a model's text."""

    text: str
    type: Literal["text"] = "text"


@dataclass(slots=True, kw_only=True)
class ToolCallEvent(_Event):
    """A tool was called. Its guards have yet to decide."""

    call_id: str
    tool: str
    arguments: dict[str, Any]
    type: Literal["tool_call"] = "tool_call"


@dataclass(slots=True, kw_only=True)
class ToolResultEvent(_Event):
    """A call ended. `error` is what a model would be told."""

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
    """The run paused."""

    pending: Sequence[Pending]
    type: Literal["paused"] = "paused"


@dataclass(slots=True, kw_only=True)
class ResultEvent(_Event):
    """Always the last event."""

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
    """An event that a remote child forwarded."""
    return load_dataclass(_FORWARDED[data["type"]], data)
