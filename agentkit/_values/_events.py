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
    """The id of the run that the event belongs to."""

    def to_data(self) -> dict[str, Any]:
        """Return the event as JSON data."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {k: v.to_data() if isinstance(v, Result) else to_data(v) for k, v in values}

    def to_json(self) -> str:
        """Return the event as one line of JSON. NaN and the infinities are written as `null`."""
        return pydantic_core.to_json(self.to_data(), inf_nan_mode="null").decode()


@dataclass(slots=True, kw_only=True)
class TextEvent(_Event):
    """A model has produced the next piece of its answer.

    Attributes:
        text: The new text. It does not repeat the text of earlier events.
        type: Always `"text"`.
    """

    text: str
    type: Literal["text"] = "text"


@dataclass(slots=True, kw_only=True)
class ToolCallEvent(_Event):
    """A tool call was requested. A policy or an approver may still refuse it.

    Attributes:
        call_id: Identifies the call. Its `ToolResultEvent` has the same id.
        tool: The tool's name.
        arguments: The arguments that were asked for, as JSON data.
        type: Always `"tool_call"`.
    """

    call_id: str
    tool: str
    arguments: dict[str, Any]
    type: Literal["tool_call"] = "tool_call"


@dataclass(slots=True, kw_only=True)
class ToolResultEvent(_Event):
    """A tool call ended.

    Attributes:
        call_id: The id that the call had in its `ToolCallEvent`.
        tool: The tool's name.
        output: What the tool returned, if it succeeded.
        error: If the call failed, the message that a model may be shown. Otherwise None.
        type: Always `"tool_result"`.
    """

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
    """The run paused.

    Attributes:
        pending: The items that need an answer before the run can continue.
        type: Always `"paused"`.
    """

    pending: Sequence[Pending]
    type: Literal["paused"] = "paused"


@dataclass(slots=True, kw_only=True)
class ResultEvent(_Event):
    """The run ended or paused. This is always the last event.

    Attributes:
        result: The same result that `run` would have returned.
        type: Always `"result"`.
    """

    result: Result[Any]
    type: Literal["result"] = "result"


Event = TextEvent | ToolCallEvent | ToolResultEvent | PausedEvent | ResultEvent
"""Anything that a run reports while it works. Use `isinstance` or `type` to tell them apart."""
Observer = Callable[[Event], None]

_FORWARDED: dict[str, type[Event]] = {
    "text": TextEvent,
    "tool_call": ToolCallEvent,
    "tool_result": ToolResultEvent,
}


def load_event(data: dict[str, Any]) -> Event:
    """Rebuild an event that a remote agent forwarded."""
    return load_dataclass(_FORWARDED[data["type"]], data)
