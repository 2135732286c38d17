"""The events that a run reports to its observers while it works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import pydantic_core

from agentkit._values._errors import UsageError
from agentkit._values._json import digest, load_dataclass, to_data
from agentkit._values._pending import Pending, load_pending
from agentkit._values._result import Result

_LEFT_OUT_IF_NONE = frozenset({"id", "depth", "message_id", "edited_arguments"})


@dataclass(slots=True, kw_only=True)
class _Event:
    agent: str
    """The name of the agent that the event comes from."""
    run_id: str
    """The id of the run that the event belongs to."""
    id: int | None = field(default=None, compare=False)
    """The event's number in its run, counted from 1. Only `Runtime.watch` sets it."""
    depth: int | None = field(default=None, compare=False)
    """How many delegations lie between the run's agent and this one. A handoff does not count.

    It is set only if somebody has asked for all events.
    """

    def to_data(self) -> dict[str, Any]:
        """Return the event as JSON data. The fields that are set only at times may be left out."""
        data = {}
        for name in self.__dataclass_fields__:
            if (value := getattr(self, name)) is not None or name not in _LEFT_OUT_IF_NONE:
                data[name] = value.to_data() if isinstance(value, Result) else to_data(value)
        return data

    def to_json(self) -> str:
        """Return the event as one line of JSON. NaN and the infinities are written as `null`."""
        return pydantic_core.to_json(self.to_data(), inf_nan_mode="null").decode()


@dataclass(slots=True, kw_only=True)
class TextEvent(_Event):
    """A model has produced the next piece of its answer.

    Attributes:
        text: The new text. It does not repeat the text of earlier events.
        type: Always `"text"`.
        message_id: Is the same for all pieces of one reply. It is set only if somebody has asked
            for all events.
    """

    text: str
    type: Literal["text"] = "text"
    message_id: str | None = field(default=None, compare=False)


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


@dataclass(slots=True, kw_only=True)
class PausedEvent(_Event):
    """The run paused.

    Attributes:
        pending: The items that need an answer. It is empty if the run waits for no person.
        type: Always `"paused"`.
    """

    pending: Sequence[Pending]
    type: Literal["paused"] = "paused"


@dataclass(slots=True, kw_only=True)
class ResultEvent(_Event):
    """The run ended, or in a stream, paused. This is always the last event.

    Attributes:
        result: The same result that `run` would have returned.
        type: Always `"result"`.
    """

    result: Result[Any]
    type: Literal["result"] = "result"


@dataclass(slots=True, kw_only=True)
class RunStartedEvent(_Event):
    """The run began. A stream of a resumed run begins with this too.

    Attributes:
        session_id: The session that the run belongs to.
        type: Always `"run_started"`.
    """

    session_id: str | None = None
    type: Literal["run_started"] = "run_started"


@dataclass(slots=True, kw_only=True)
class AgentStartedEvent(_Event):
    """An agent began a task: the run's own agent, a delegate, or the target of a handoff.

    Attributes:
        task_id: Identifies this agent's work on this task. Its `AgentFinishedEvent` has it too.
        type: Always `"agent_started"`.
    """

    task_id: str
    type: Literal["agent_started"] = "agent_started"


@dataclass(slots=True, kw_only=True)
class AgentFinishedEvent(_Event):
    """An agent finished a task.

    Attributes:
        task_id: The id that the task had in its `AgentStartedEvent`.
        error: If the agent failed, the message that an outside caller may be shown.
        type: Always `"agent_finished"`.
    """

    task_id: str
    error: str | None = None
    type: Literal["agent_finished"] = "agent_finished"


@dataclass(slots=True, kw_only=True)
class ReasoningEvent(_Event):
    """A model has produced the next piece of the reasoning that precedes its answer.

    Attributes:
        text: The new text. It does not repeat the text of earlier events.
        message_id: The reply that it belongs to.
        type: Always `"reasoning"`.
    """

    text: str
    message_id: str
    type: Literal["reasoning"] = "reasoning"


@dataclass(slots=True, kw_only=True)
class PartialOutputEvent(_Event):
    """More of a typed answer has been written.

    Attributes:
        output: The answer so far. It replaces the `output` of earlier events. It is JSON data if
            the event was recorded or comes from another process.
        message_id: The reply that it belongs to.
        type: Always `"partial_output"`.
    """

    output: Any
    message_id: str
    type: Literal["partial_output"] = "partial_output"


@dataclass(slots=True, kw_only=True)
class DecisionEvent(_Event):
    """An agent chose how to go on.

    Attributes:
        kind: What was decided: `route`, `plan`, `award`, `handoff`, or a word of your own.
        choice: The name of the agent or the plan that was chosen.
        reason: Why it was chosen.
        type: Always `"decision"`.
    """

    kind: str
    choice: str
    reason: str = ""
    type: Literal["decision"] = "decision"


@dataclass(slots=True, kw_only=True)
class TextResetEvent(_Event):
    """A reply was cut off, and the model is being asked again.

    Discard the text, the reasoning and the partial output that have this `message_id`.

    Attributes:
        message_id: The unfinished reply.
        type: Always `"text_reset"`.
    """

    message_id: str
    type: Literal["text_reset"] = "text_reset"


@dataclass(slots=True, kw_only=True)
class MessageEnded(_Event):
    """A reply will get no more text and no reset. Only the kernel's own observers get this."""

    message_id: str
    type: Literal["message_ended"] = "message_ended"


Event = (
    TextEvent
    | ToolCallEvent
    | ToolResultEvent
    | PausedEvent
    | ResultEvent
    | RunStartedEvent
    | AgentStartedEvent
    | AgentFinishedEvent
    | ReasoningEvent
    | PartialOutputEvent
    | DecisionEvent
    | TextResetEvent
)
"""Anything that a run reports while it works. Use `isinstance` or `type` to tell them apart.

Streams and observers get only the first five types, unless they ask for all events.
"""
Observer = Callable[[Event], None]
EventChoice = Literal["basic", "all"]
BASIC_TYPES = frozenset({"text", "tool_call", "tool_result", "paused", "result"})
MESSAGE_PARTS = (TextEvent, ReasoningEvent, PartialOutputEvent)
_CLASSES = {
    kind.__dataclass_fields__["type"].default: kind for kind in (*get_args(Event), MessageEnded)
}


@dataclass(frozen=True, slots=True)
class AllEvents:
    """An observer that gets every type of event. An internal one also gets `MessageEnded`."""

    observer: Callable[[Any], None]
    is_internal: bool = False

    def __call__(self, event: Event | MessageEnded) -> None:
        if self.is_internal or not isinstance(event, MessageEnded):
            self.observer(event)


def all_events(observer: Observer) -> Observer:
    """Wrap an observer so that it gets every type of event, and not only the five basic ones.

    Args:
        observer: A function for `register_observers` or for `Context.scope(observer=)`.

    Returns:
        The observer to pass instead.
    """
    return AllEvents(observer)


def wants_all(events: EventChoice) -> bool:
    """Check the `events=` option of a stream, and return whether it is "all"."""
    if events not in get_args(EventChoice):
        raise UsageError(f"events must be 'basic' or 'all', but got {events!r:.60}.")
    return events == "all"


def task_id_of(run_id: str, path: str) -> str:
    """Return the `task_id` of the agent that works in a scope of a run."""
    return digest([run_id, path])


def load_event(data: dict[str, Any]) -> Any:
    """Rebuild an event that was recorded, or that a remote agent forwarded."""
    if data["type"] == "paused":
        data = data | {"pending": [*map(load_pending, data["pending"])]}
    return load_dataclass(_CLASSES[data["type"]], data)
