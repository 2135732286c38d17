"""Goals. A `Goal` says what is wanted, and its `GoalState` says how far that has come."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, Self

from agentkit import UsageError
from agentkit.plugin import Signal, new_id, positive_seconds, to_data
from agentkit_bdi._checks import check_priority, warn_if_never_equal
from agentkit_bdi._errors import Failure

GoalStatus = Literal["pending", "active", "suspended", "achieved", "failed", "dropped"]
Ending = Literal["achieved", "failed", "dropped"]
IntentionState = Literal["pending", "executing", "waiting", "completed", "failed", "dropped"]
DEFAULT_PRIORITY = 5
KEPT_NOTES = 20
KEPT_FOR_EXPLAIN = 100
"""Of a plan's sub-goals and of a goal's history, at least this many of the latest are kept."""
_MOST_SUB_GOALS = 2 * KEPT_FOR_EXPLAIN


class Goal:
    """Something for an agent to achieve.

    Pass it to `agent.goals.add`, `it.achieve` or `it.spawn`. Awaiting a goal that was added or
    spawned waits until it is stored. To wait for its end, use `agent.goals.wait`.

    Args:
        name: Selects the plans that can achieve it.
        params: JSON data, which its plans find in `it.goal.params`.
        priority: Of the goals that wait, one with a higher priority goes first. The default is 5.
        depends_on: Goals, or their ids, that must be achieved before this one begins. If one of
            them is not achieved, this goal is dropped.
        deadline: The goal fails unless it is achieved within this many seconds of being added.
            The time begins again after a pause or a restart.
        id: Identifies the goal, and can be used only once. By default it is random.

    Attributes:
        prompt: The words of the task that this goal, or the goal above it, came from.

    Raises:
        UsageError: An argument has the wrong type, or the deadline is not positive.
        DataError: The params are not JSON data.
    """

    def __init__(
        self,
        name: str,
        *,
        params: Mapping[str, Any] | None = None,
        priority: float | None = None,
        depends_on: "Iterable[Goal | str]" = (),
        deadline: float | timedelta | None = None,
        id: str | None = None,
    ) -> None:
        if type(name) is not str or not name:
            raise UsageError(f"A goal's name must be a non-empty string, but got {name!r:.60}.")
        if id is not None and (type(id) is not str or not id):
            raise UsageError(f"A goal's id must be a non-empty string, but got {id!r:.60}.")
        self.name = name
        self.params: dict[str, Any] = _storable_params(name, params) if params else {}
        self.priority = DEFAULT_PRIORITY if priority is None else check_priority(priority)
        self.deadline = None if deadline is None else positive_seconds(deadline, "deadline")
        self.depends_on: Sequence[str] = ()
        self.prompt = ""
        self._state = GoalState(id)
        if depends_on:
            given = _check_dependencies(depends_on)
            self.depends_on = tuple(dict.fromkeys(map(id_of, given)))
            self._state.link([each for each in given if isinstance(each, Goal)])

    @property
    def id(self) -> str:
        """Identifies the goal."""
        return self._state.ensure_id()

    @property
    def status(self) -> GoalStatus:
        """It is "pending", "active" or "suspended", and then "achieved", "failed" or "dropped"."""
        state = self._state
        return "suspended" if state.suspension and not state.has_ended else state.status

    @property
    def ended(self) -> bool:
        """Whether the goal is achieved, failed or dropped."""
        return self._state.has_ended

    @property
    def reason(self) -> str | None:
        """Why the goal failed, was dropped, or cannot go on yet."""
        state = self._state
        return state.suspension if self.status == "suspended" else state.reason

    @property
    def output(self) -> Any:
        """What the plan that achieved the goal returned."""
        return self._state.output

    @property
    def run_id(self) -> str | None:
        """The run in which the goal is pursued, or None if it has not begun."""
        return self._state.run_id

    def __await__(self) -> Generator[Any, None, Self]:
        return self._wait_until_stored().__await__()

    async def _wait_until_stored(self) -> Self:
        while self._state.is_being_stored:
            await self._state.wait_for_change()
        return self

    def __repr__(self) -> str:
        return f"Goal({self.name!r}, status={self.status!r})"


@dataclass(slots=True)
class Skipped:
    """A plan that did not apply."""

    plan: str
    why: str
    read: str
    """What its condition read. This holds values, so it stays out of errors and spans."""


@dataclass(slots=True)
class Continued:
    """Marks where a plan replaced its goal with another."""

    name: str
    params: dict[str, Any]


Summary = tuple[str, dict[str, Any] | None, str, str, tuple["Goal | Summary", ...]]
"""A sub-goal that its first plan achieved, with nothing more to say about it.

It has the goal's name and params, the plan, why that was chosen, and the plan's sub-goals.
A plain tuple is far smaller than a goal with its history, and the cycle collector soon ignores it.
"""


class Attempt:
    """The record of one plan's work on a goal.

    It refers to nothing above it, so a finished tree of goals is freed as soon as it is forgotten.
    """

    __slots__ = ("failure", "forgotten", "notes", "plan", "state", "step", "sub_goals", "why")

    def __init__(self, plan: str, why: str) -> None:
        self.plan = plan
        self.why = why
        """Why the plan was chosen."""
        self.state: IntentionState = "pending"
        self.step = 0
        self.failure: Failure | None = None
        self.sub_goals: list[Goal | Summary] = []
        self.forgotten = 0
        """How many sub-goals have been left out of `sub_goals`."""
        self.notes: tuple[str, ...] = ()
        """The latest other things that an explanation mentions."""

    @property
    def whole_sub_goals(self) -> list[Goal]:
        """The sub-goals that are not summarised, which includes all that were not achieved."""
        return [goal for goal in self.sub_goals if isinstance(goal, Goal)]

    def add_note(self, note: str) -> None:
        self.notes = (*self.notes[1 - KEPT_NOTES :], note)

    def end(self, state: IntentionState, error: Exception | None) -> None:
        self.state, self.failure = state, None if error is None else Failure.of(error)

    def add_sub_goal(self, goal: Goal) -> None:
        self.sub_goals.append(goal)
        if len(self.sub_goals) > _MOST_SUB_GOALS and all(
            isinstance(old, tuple) or old.ended for old in self.sub_goals[:KEPT_FOR_EXPLAIN]
        ):
            del self.sub_goals[:KEPT_FOR_EXPLAIN]
            self.forgotten += KEPT_FOR_EXPLAIN

    def summarise(self, goal: Goal, only: "Attempt") -> None:
        """Keep just a summary of the latest sub-goal, whose whole history is the attempt `only`."""
        if self.sub_goals[-1] is goal and not (only.notes or only.forgotten):
            below = tuple(only.sub_goals)
            self.sub_goals[-1] = goal.name, goal.params or None, only.plan, only.why, below


HistoryEntry = Attempt | Skipped | Continued


class GoalState:
    """How far a goal has come. Every transition of a goal is a method of this class."""

    __slots__ = (
        "_changed",
        "forgotten",
        "has_ended",
        "history",
        "id",
        "is_being_stored",
        "needs",
        "notes",
        "output",
        "reason",
        "root_id",
        "run_id",
        "status",
        "suspension",
    )

    def __init__(self, id: str | None) -> None:
        self.id = id
        self.status: GoalStatus = "pending"
        self.has_ended = False
        self.reason: str | None = None
        self.output: Any = None
        self.suspension: str | None = None
        """Why the goal is suspended, if it is."""
        self.run_id: str | None = None
        self.root_id: str | None = None
        """The id of the top-level goal that it is part of, once it has begun."""
        self.needs: Sequence[Goal] = ()
        """The goals that it depends on."""
        self.is_being_stored = False
        self.history: tuple[HistoryEntry, ...] = ()
        self.forgotten = 0
        """How many entries have been left out of `history`."""
        self.notes: tuple[str, ...] = ()
        """The latest things that happened to the goal from outside, such as being suspended."""
        self._changed: Signal | None = None

    @property
    def was_suspended(self) -> bool:
        """Whether the goal has ever been suspended or pre-empted."""
        return any(note.startswith("suspended") for note in self.notes)

    def ensure_id(self) -> str:
        if self.id is None:
            self.id = new_id()
        return self.id

    def link(self, needs: Sequence[Goal]) -> None:
        self.needs = needs

    def wait(self, reason: str) -> None:
        """Note why the goal cannot begin yet."""
        self.reason = reason

    def assign_run(self, run_id: str | None) -> None:
        self.run_id = run_id

    def activate(self, run_id: str | None, root_id: str) -> None:
        self.status, self.run_id, self.root_id = "active", run_id, root_id

    def begin_afresh(self) -> None:
        """Forget an earlier attempt at the goal's run, since a replay builds the history again."""
        self.reason, self.history, self.forgotten = None, (), 0

    def add_attempt(self, attempt: Attempt) -> None:
        self.history += (attempt,)

    def add_skipped(self, skipped: Iterable[Skipped]) -> None:
        """Add plans that did not apply, except those that the history has already."""
        known = {entry.plan for entry in self.latest_history()}
        self.history += tuple(entry for entry in skipped if entry.plan not in known)

    def latest_history(self) -> list[Attempt | Skipped]:
        """Return the history since a plan last replaced the goal with another."""
        latest = []
        for entry in reversed(self.history):
            if isinstance(entry, Continued):
                break
            latest.append(entry)
        return latest[::-1]

    def continue_as(self, goal: Goal) -> None:
        self.history += (Continued(goal.name, goal.params),)
        if (excess := len(self.history) - KEPT_FOR_EXPLAIN) > KEPT_FOR_EXPLAIN:
            self.history = self.history[excess:]
            self.forgotten += excess

    def pause(self) -> None:
        self.status, self.has_ended, self.reason = "active", False, "its run is paused"

    def suspend(self, reason: str) -> None:
        self.suspension = reason
        self.add_note(f"suspended: {reason}")

    def resume(self) -> None:
        self.suspension = None
        self.add_note("resumed")

    def restore(self, suspension: str | None, notes: Sequence[str]) -> None:
        self.suspension, self.notes = suspension, tuple(notes)

    def clear_suspension(self) -> None:
        self.suspension = None

    def add_note(self, note: str) -> None:
        self.notes = (*self.notes[1 - KEPT_NOTES :], note)

    def achieve(self, output: Any) -> None:
        self.output, self.status, self.has_ended = output, "achieved", True
        if self._changed is not None:
            self._changed.notify()

    def end(self, status: Ending, reason: str | None) -> None:
        self.status, self.has_ended, self.reason, self.needs = status, True, reason, ()
        self.is_being_stored = False
        if self._changed is not None:
            self._changed.notify()

    def begin_storing(self) -> None:
        self.is_being_stored = True

    def end_storing(self) -> None:
        self.is_being_stored = False
        if self._changed is not None:
            self._changed.notify()

    async def wait_for_change(self) -> None:
        """Wait until the goal ends or is stored. Check which in a loop."""
        if self._changed is None:
            self._changed = Signal()
        await self._changed.wait()


def state_of(goal: Goal) -> GoalState:
    """Return the state behind a goal, which is not part of the public API."""
    return goal._state  # noqa: SLF001


def new_goal(wanted: Goal | str, params: Mapping[str, Any], default_id: str | None = None) -> Goal:
    """Make a goal from a name, or a fresh copy of a goal, with some more params."""
    if not isinstance(wanted, Goal):
        return Goal(wanted, params=params, id=default_id)
    return Goal(
        wanted.name,
        params={**wanted.params, **params},
        priority=wanted.priority,
        depends_on=wanted.depends_on,
        deadline=wanted.deadline,
        id=state_of(wanted).id or default_id,
    )


def replace_goal(old: Goal, new: Goal) -> None:
    """Let `new` take the place of `old`. They share one state, so they end together."""
    new.prompt, new.priority, new.deadline = old.prompt, old.priority, old.deadline
    new._state = state = state_of(old)  # noqa: SLF001
    state.continue_as(new)


def id_of(goal: Goal | str) -> str:
    return goal.id if isinstance(goal, Goal) else goal


def label_of(goal: Goal) -> str:
    """Return a goal's name for errors and spans, where a user's own words must not appear."""
    is_free_text = goal.name is goal.prompt and (" " in goal.name or len(goal.name) > 64)
    return "(free text)" if is_free_text else goal.name


def link_dependencies(goals: Sequence[Goal], known: Mapping[str, Goal]) -> None:
    """Link each goal to those that it depends on, or refuse them all.

    Raises:
        UsageError: Two goals have the same id, a dependency is unknown, or there is a cycle.
    """
    batch = {goal.id: goal for goal in goals}
    if len(batch) < len(goals):
        raise UsageError("Two of the goals have the same id. Give each goal an id of its own.")
    for goal in goals:
        ended = {other.id: other for other in state_of(goal).needs if other.ended}
        needs = []
        for name in goal.depends_on:
            if (need := batch.get(name) or known.get(name) or ended.get(name)) is None:
                raise UsageError(
                    f"Goal {label_of(goal)!r} depends on {name!r}, which is not known. "
                    "Add that goal first, or pass both goals in one call."
                )
            needs.append(need)
        state_of(goal).link(needs)
    try:
        TopologicalSorter({goal.id: goal.depends_on for goal in goals}).prepare()
    except CycleError as error:
        cycle = " -> ".join(label_of(batch[name]) for name in error.args[1])
        raise UsageError(f"Goals depend on each other in a cycle: {cycle}.") from None


def _storable_params(name: str, params: Mapping[str, Any]) -> dict[str, Any]:
    stored = to_data(params)
    if type(stored) is not dict:
        raise UsageError(f"A goal's params must be a mapping, but got a {type(params).__name__}.")
    if stored != params:
        warn_if_never_equal(params, stored, f"A param of goal {name!r:.60}")
    return stored


def _check_dependencies(depends_on: Iterable[Goal | str]) -> list[Goal | str]:
    if isinstance(depends_on, str | Goal):
        raise UsageError(f"depends_on takes a list of goals or ids. Write [{depends_on!r}].")
    return list(depends_on)
