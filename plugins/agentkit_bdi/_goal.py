"""A goal, and the task that carries one into a run of its own."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, Literal, Self

from agentkit import Message, StoreError, Task, Trust, UsageError
from agentkit.plugin import Signal, new_id, to_data

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from agentkit import Context, Result
    from agentkit_bdi._intention import Intention
    from agentkit_bdi._scheduler import Slot

GoalStatus = Literal["pending", "active", "achieved", "failed", "dropped"]
OWN_TASK = "agentkit.bdi"
"""The tag of a task that an agent made of one of its goals."""


@dataclass(slots=True)
class Skipped:
    """A plan that did not apply. `read` holds values, so it stays out of errors and spans."""

    plan: str
    why: str
    read: str


class Goal:
    """Something to achieve.

    Of the goals that wait, one of higher `priority` goes first. It waits until all that it
    `depends_on` are achieved, and it fails unless it is achieved within `deadline` seconds.
    """

    name: str
    params: dict[str, Any]
    status: GoalStatus
    priority: float = 5
    depends_on: Sequence[str]
    deadline: float | None
    prompt: str
    """The words of the task that this goal, or the one above it, came from."""
    output: Any
    reason: str | None
    """Why it failed, was dropped, or cannot go on yet."""
    run_id: str | None

    # A goal is made for every `achieve`. What a sub-goal never touches is set on the class, and
    # the rest is not, since CPython is slow to use an attribute that its class also has.
    _depth: int
    _traced: bool
    _id: str | None = None
    _needs: "Sequence[Goal]" = ()
    _dependents: "list[Goal] | None" = None
    _spawned: "list[Goal] | None" = None
    _cleaning = 0  # clean-ups under way below it
    _storing = False  # its run is about to be written to a durable store
    _unstored: StoreError | None = None  # why that did not happen
    _result: "Result[Any] | None" = None  # of the delegate that achieved it
    _span: "Span | None" = None  # in which it was added
    _stirred: Signal | None = None
    _task: Task[Any] | None = None
    _cause: "Context[Any] | Message | None" = None
    _message: Message | None = None
    _owes_reply = False
    _trust: Trust = "trusted"

    def __init__(
        self,
        name: str,
        *,
        params: Mapping[str, Any] | None = None,
        priority: float | None = None,
        depends_on: "Iterable[Goal | str]" = (),
        deadline: float | None = None,
        id: str | None = None,
    ) -> None:
        if type(name) is not str or not name:
            raise UsageError(f"A goal's name is a string, not {name!r:.60}.")
        self._place(name, None)
        self.params = to_data(params) if params else {}
        if type(self.params) is not dict:
            raise UsageError(f"A goal's params are a mapping, not a {type(params).__name__}.")
        if priority is not None:
            if not isinstance(priority, int | float) or priority != priority:
                raise UsageError(f"A goal's priority is a number, not {priority!r:.60}.")
            self.priority = priority
        if depends_on:
            if isinstance(depends_on, str | Goal):
                raise UsageError(f"depends_on takes a list. Write [{depends_on!r}].")
            given = list(depends_on)
            self._needs = [other for other in given if isinstance(other, Goal)]
            self.depends_on = tuple(dict.fromkeys(map(id_of, given)))
        if deadline is not None:
            self.deadline = seconds(deadline, "A goal's deadline")
        if id is not None:
            if type(id) is not str or not id:
                raise UsageError(f"A goal's id is a string, not {id!r:.60}.")
            self._id = id

    def _place(self, name: str, parent: "Intention | None") -> None:
        """Begin as a goal with no options, under `parent`."""
        self.name, self.status, self.depends_on = name, "pending", ()
        self.params = {}
        self.deadline = self.output = self.reason = None
        self._parent = parent
        self._history: Sequence[Intention | Skipped] = ()
        self._due: float | None = None
        self._dropped: str | None = None
        self._reaction: str | None = None  # the plan of the rule, message or timer it stands for
        if parent is None:
            self.prompt, self.run_id, self._depth, self._traced = "", None, 0, False
            self._slot: Slot | None = None
        else:
            above = parent.goal
            self.prompt, self.run_id, self._depth = above.prompt, above.run_id, above._depth + 1
            self._traced, self._slot = above._traced, above._slot

    @property
    def id(self) -> str:
        if self._id is None:
            self._id = new_id()
        return self._id

    @property
    def ended(self) -> bool:
        """Whether it is achieved, failed or dropped."""
        return self.status not in ("pending", "active")

    def __await__(self) -> Generator[Any, None, Self]:
        """Awaiting a goal that was added or spawned waits only until its run is stored."""
        return self._stored().__await__()

    async def _stored(self) -> Self:
        while self._storing:
            await self._signal().wait()
        return self

    async def _stored_for(self, cause: "Context[Any]") -> None:
        """The run that caused it may not end without it, and adds it again when it is resumed."""
        await self
        if self._unstored is not None:
            await cause.suspend(self._unstored)

    def _stir(self) -> None:
        self._storing = False
        if self._stirred is not None:
            self._stirred.notify()

    def __repr__(self) -> str:
        return f"Goal({self.name!r}, status={self.status!r})"

    @property
    def _label(self) -> str:
        """Its name in errors and spans, where a user's words must not go."""
        spoken = self.name is self.prompt and (" " in self.name or len(self.name) > 64)
        return "(free text)" if spoken else self.name

    def _interrupt(self) -> None:
        for each in self._history:
            if not isinstance(each, Skipped):
                each._interrupt()

    @property
    def _top(self) -> "Goal":
        goal = self
        while goal._parent is not None:
            goal = goal._parent.goal
        return goal

    def _signal(self) -> Signal:
        if self._stirred is None:
            self._stirred = Signal()
        return self._stirred

    @classmethod
    def _like(
        cls, goal: "Goal | str", params: Mapping[str, Any], parent: "Intention | None"
    ) -> Self:
        other = cls.__new__(cls)
        if type(goal) is str and goal:
            other._place(goal, parent)
        else:
            given = goal if isinstance(goal, Goal) else Goal(goal)
            other._place(given.name, parent)
            other.priority, other.deadline, other._id = given.priority, given.deadline, given._id
            other.depends_on, params = given.depends_on, {**given.params, **params}
        if params:
            other.params = to_data(params)
        return other


def link(goals: Sequence[Goal], known: Mapping[str, Goal]) -> None:
    """Link each goal to those that it depends on, or refuse them all."""
    batch = {goal.id: goal for goal in goals}
    if len(batch) < len(goals):
        raise UsageError("Two of the goals have one id.")
    for goal in goals:
        given = {other.id: other for other in goal._needs if other.ended}
        for name in goal.depends_on:
            if name not in batch and name not in known and name not in given:
                raise UsageError(f"Goal {goal._label!r} depends on {name!r}, which is not known.")
        goal._needs = [batch.get(n) or known.get(n) or given[n] for n in goal.depends_on]
    try:
        TopologicalSorter({goal.id: goal.depends_on for goal in goals}).prepare()
    except CycleError as error:
        cycle = " -> ".join(batch[name]._label for name in error.args[1])
        raise UsageError(f"Goals depend on each other in a cycle: {cycle}.") from None


def id_of(goal: Goal | str) -> str:
    return goal.id if isinstance(goal, Goal) else goal


def seconds(value: object, what: str) -> float:
    if not (isinstance(value, int | float) and value > 0):
        raise UsageError(f"{what} is a number of seconds above 0, not {value!r:.60}.")
    return value


def task_of(goal: Goal) -> Task[Any]:
    """All that another process needs in order to go on with the goal."""
    data = {
        "id": goal.id,
        "params": goal.params,
        "priority": goal.priority,
        "deadline": goal.deadline,
        "reaction": goal._reaction,
        "message": goal._message,
        "reply": goal._owes_reply,
        "trust": goal._trust,
    }
    return Task(goal.prompt, capability=goal.name, data=data, tags=[OWN_TASK])


def goal_of(task: Task[Any]) -> Goal:
    if OWN_TASK not in task.tags:
        words = task.prompt.strip()
        goal = Goal(task.capability or words or "(unnamed)", params=task.data)
        goal.prompt, goal._task = words, task
        return goal
    data = task.data
    goal = Goal(
        task.capability or "",
        params=data["params"],
        priority=data["priority"],
        deadline=data["deadline"],
        id=data["id"],
    )
    goal.prompt, goal._reaction, goal._trust = task.prompt, data["reaction"], data["trust"]
    goal._message = data["message"] and Message(**data["message"])
    goal._owes_reply = data["reply"]
    return goal
