"""Top-level goals, and the task that carries one into a run of its own."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opentelemetry.trace import Span

from agentkit import Context, Message, RunHandle, StoreError, Task, Trust
from agentkit.plugin import current_context
from agentkit_bdi._belief import BeliefChange, dump_change, load_change
from agentkit_bdi._cascade import Cascade
from agentkit_bdi._goal import Goal
from agentkit_bdi._scheduler import Slot
from agentkit_bdi._time_limit import TimeLimit

OWN_TASK = "agentkit.bdi"
"""The tag of a task that an agent made from one of its goals."""
Cause = Context[Any] | Message | None
"""What led to a goal. The goal's run takes its user, policy, budget and trust."""


class Origin(NamedTuple):
    """Where a top-level goal came from."""

    task: Task[Any] | None = None
    """A caller's task. Such a goal is part of that caller's run, and has no run of its own."""
    reaction: str | None = None
    """The name of the rule, handler or timer that fired. It is the goal's only plan."""
    message: Message | None = None
    owes_reply: bool = False
    change: BeliefChange | None = None
    trust: Trust = "trusted"


_ADDED = Origin()


@dataclass(slots=True, eq=False)
class RootGoal:
    """A top-level goal, with what the agenda knows about it. Only the agenda changes these."""

    goal: Goal
    origin: Origin = _ADDED
    cause: Cause = None
    cascade: Cascade | None = None
    """The chain of handlers that led to it, if any did."""
    span: Span | None = None
    """The span in which it was added."""
    slot: Slot | None = None
    handle: RunHandle[Any] | None = None
    """Its own run, from when that is submitted until it pauses or ends."""
    due: float | None = None
    """When its deadline passes, by the event loop's clock."""
    dependents: list["RootGoal"] = field(default_factory=list)
    drop_reason: str | None = None
    suspension: str | None = None
    """Why somebody has suspended it. Pre-emption does not count."""
    interrupt: Callable[[], None] | None = None
    """Cuts its running plan short."""
    attempts: int = 0
    """How many times its run has reached the agent."""
    is_restored: bool = False
    """It was accepted before a restart, so the store may already have its run."""
    is_closed: bool = False
    is_erased: bool = False
    storage_error: StoreError | None = None
    """Why the goal could not be stored."""
    tenant_id: str | None = None
    user_id: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.cause, Context):
            self.tenant_id, self.user_id = self.cause.tenant_id, self.cause.user_id
        elif self.cause is not None and (terms := self.cause.terms):
            self.tenant_id, self.user_id = terms.get("tenant_id"), terms.get("user_id")


@dataclass(slots=True)
class Activity:
    """A top-level goal that the calling code is working on."""

    root: RootGoal
    slot: Slot
    limit: TimeLimit
    agenda: object
    """The agenda that the goal belongs to."""
    root_run_id: str
    began_at: float
    """When it began, if it is part of a chain of handlers."""
    enclosing: "Activity | None"


CURRENT_ACTIVITY: ContextVar[Activity | None] = ContextVar("agentkit_bdi", default=None)


def current_activity(agenda: object = None) -> Activity | None:
    """Return the innermost goal that the calling code is part of, or the innermost of `agenda`."""
    activity = CURRENT_ACTIVITY.get()
    if activity is None or (ctx := current_context()) is None:
        return None
    # A background task inherits the variable from the run that started it.
    while activity is not None and activity.root_run_id == ctx.root_id:
        if agenda is None or activity.agenda is agenda:
            return activity
        activity = activity.enclosing
    return None


def task_of(root: RootGoal) -> Task[Any]:
    """Return all that another process needs in order to pursue a goal.

    A replay submits the same goal again, and the kernel refuses a task that differs from the
    stored one. So a new field may appear only in goals that an earlier release could not make.
    """
    goal, origin = root.goal, root.origin
    data: dict[str, Any] = {
        "id": goal.id,
        "params": goal.params,
        "priority": goal.priority,
        "deadline": goal.deadline,
        "reaction": origin.reaction,
        "message": origin.message,
        "reply": origin.owes_reply,
        "trust": origin.trust,
    }
    if origin.change is not None:
        data["change"] = dump_change(origin.change)
    return Task(goal.prompt, capability=goal.name, data=data, tags=[OWN_TASK])


def root_from_own_task(task: Task[Any], cause: Cause = None) -> RootGoal:
    """Rebuild a goal from what `task_of` returned."""
    data = task.data
    goal = Goal(
        task.capability or "",
        params=data["params"],
        priority=data["priority"],
        deadline=data["deadline"],
        id=data["id"],
    )
    goal.prompt = task.prompt
    origin = Origin(
        reaction=data["reaction"],
        message=data["message"] and Message(**data["message"]),
        owes_reply=data["reply"],
        change=load_change(data["change"]) if "change" in data else None,
        trust=data["trust"],
    )
    return RootGoal(goal, origin, cause)


def root_from_callers_task(task: Task[Any], goal_id: str) -> RootGoal:
    words = task.prompt.strip()
    goal = Goal(task.capability or words or "(unnamed)", params=task.data, id=goal_id)
    goal.prompt = words
    return RootGoal(goal, Origin(task))
