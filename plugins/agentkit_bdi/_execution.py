"""One plan being executed, and the parts of its agent that it works with."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, Protocol

from agentkit import BaseAgent, Context, RunOptions
from agentkit.plugin import InlineScope, resolve_scope_alias
from agentkit_bdi._agenda import Agenda
from agentkit_bdi._beliefs import BeliefBase, Beliefs
from agentkit_bdi._condition import PlanCondition
from agentkit_bdi._durable_waits import DurableWaits
from agentkit_bdi._errors import Interrupted
from agentkit_bdi._goal import Attempt, Goal
from agentkit_bdi._mail import Replies
from agentkit_bdi._memory import BeliefTable
from agentkit_bdi._plans import Plan, PlanIndex
from agentkit_bdi._reactions import Reactions
from agentkit_bdi._root import RootGoal
from agentkit_bdi._scheduler import Slot
from agentkit_bdi._storage import BeliefStorage
from agentkit_bdi._time_limit import TimeLimit
from agentkit_bdi._watching import Watches

_ACTIONS_PER_YIELD = 256


def _new_yield_counter() -> Callable[[], bool]:
    return cycle([False] * (_ACTIONS_PER_YIELD - 1) + [True]).__next__


@dataclass(frozen=True, slots=True)
class AgentParts:
    """What running plans need of their agent."""

    agent: BaseAgent[Any]
    beliefs: BeliefBase
    table: BeliefTable | None
    """The table behind the beliefs, if reading and writing it is all that they do in memory."""
    reader: Beliefs
    """The shortest way to read the beliefs, which is `table` if there is one."""
    storage: BeliefStorage | None
    """The storage behind the beliefs, if they have one."""
    plans: PlanIndex
    watches: Watches
    agenda: Agenda
    reactions: Reactions
    replies: Replies
    durable_waits: DurableWaits
    fallback: Plan | None
    reconsider: bool
    should_yield: Callable[[], bool] = field(default_factory=_new_yield_counter)
    """Counts a sub-goal or a write, and returns True when it is time to let other tasks run.

    The count is the agent's, because a series of short runs could starve those tasks too.
    """


@dataclass(slots=True)
class GoalRun:
    """What all plans under one top-level goal share, during one attempt at its run."""

    parts: AgentParts
    root: RootGoal
    slot: Slot
    limit: TimeLimit
    spawned: list[RootGoal]
    """The spawned goals that must be stored before the run may end."""
    stamps: Iterator[int]
    """The stamps for the beliefs that its plans write."""

    async def next_step(self, scope: InlineScope) -> None:
        """Let other work have a turn, and wait until the goal may act again."""
        await self.slot.next_step()
        if not self.slot.may_act:
            await self.wait_for_turn(scope.ctx)

    async def wait_for_turn(self, ctx: Context[Any]) -> None:
        """Wait until the goal may act. Callers check `slot.may_act` first, which is cheaper."""
        goal = self.root.goal
        with ctx.waiting():
            if goal.status != "suspended":
                await self.slot.acquire()
                return
            with ctx.span("suspended"):
                await self.slot.acquire()

    @asynccontextmanager
    async def resting(self, ctx: Context[Any]) -> AsyncIterator[None]:
        """Let another goal have the place during a wait that may pause the run."""
        if not self.slot.may_act:
            await self.wait_for_turn(ctx)
        if self.slot.is_manual and ctx.replaying:  # A wait that is long over must not cost a tick.
            yield
            return
        async with self.slot.lent():
            yield


@dataclass(frozen=True, slots=True)
class Continuation:
    """What `Intention.continue_with` returns. The plan must return it in turn."""

    goal: Goal


class SubGoals(Protocol):
    """Pursues the sub-goals of a plan."""

    def achieve(self, parent: "Execution", goal: Goal) -> Awaitable[Any]: ...
    def achieve_all(self, parent: "Execution", goals: list[Goal]) -> Awaitable[list[Any]]: ...


class Execution(InlineScope):
    """A plan at work on a goal, and the scope of its records. `Intention` is its public face.

    Args:
        outer: The scope in which the goal's plans are tried.
        run: What the plans under the top-level goal share.
        sub_goals: Pursues the plan's sub-goals.
        goal: The goal.
        plan: The plan.
        parent: The plan whose sub-goal `goal` is.
        due: When the goal's deadline passes.
        options: The options of the scope.

    Attributes:
        attempt: The plan's entry for the goal's history.
        depth: How many goals there are above `goal`.
        condition: The plan's condition, or else that of the nearest plan above that has one.
        error: Why the plan failed, if it has. Until then, a clean-up has the error that led to it.
        continuation: What the plan last got from `continue_with`.
    """

    __slots__ = (
        "_options",
        "attempt",
        "condition",
        "continuation",
        "depth",
        "due",
        "error",
        "goal",
        "plan",
        "run",
        "sub_goals",
    )
    depth: int
    condition: PlanCondition | None

    def __init__(
        self,
        outer: InlineScope,
        run: GoalRun,
        sub_goals: SubGoals,
        goal: Goal,
        plan: Plan,
        parent: "Execution | None",
        due: float | None,
        options: RunOptions,
    ) -> None:
        name = (
            resolve_scope_alias(outer.ctx, [plan.name, *plan.aliases])
            if plan.aliases
            else plan.name
        )
        InlineScope.__init__(self, outer, name)
        self.run = run
        self.sub_goals = sub_goals
        self.goal = goal
        self.plan = plan
        self.due = due
        self._options = options
        self.attempt = Attempt(plan.name, plan.why)
        self.error: Exception | None = None
        self.continuation: Continuation | None = None
        if parent is None:
            self.depth, self.condition = 0, None
        else:
            self.depth, self.condition = parent.depth + 1, parent.condition
        if plan.when is not None:
            parts = run.parts
            self.condition = PlanCondition(
                parts.beliefs, goal, plan, self.condition, parts.reconsider
            )

    def fail(self, error: Exception) -> None:
        self.error = error
        self.attempt.end("dropped" if type(error) is Interrupted else "failed", error)

    def open(self, **options: Any) -> Context[Any]:
        if self.plan.when is not None and self.condition is not None:
            options["recheck"] = self.condition.check_approval
        return super().open(**options, **self._options)
