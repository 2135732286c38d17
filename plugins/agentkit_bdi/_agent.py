"""The BDI agent."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

import anyio
from anyio.abc import TaskGroup
from opentelemetry.trace import get_current_span

from agentkit import (
    AgentOptions,
    BaseAgent,
    Capability,
    Context,
    Message,
    Result,
    Runtime,
    StoreError,
    Task,
    UsageError,
)
from agentkit.plugin import ToolLike
from agentkit_bdi._beliefs import BeliefBase
from agentkit_bdi._explain import goal_data, intention_data, story
from agentkit_bdi._goal import Goal, seconds
from agentkit_bdi._intention import Intention
from agentkit_bdi._mail import Mail
from agentkit_bdi._plans import Declarations, Plan, PlanLibrary
from agentkit_bdi._pursuit import pursue
from agentkit_bdi._queue import GoalQueue
from agentkit_bdi._rules import Rules
from agentkit_bdi._scheduler import HELD, Select, Slot
from agentkit_bdi._stored import OwnBeliefs
from agentkit_bdi._watching import Watches


class BDIAgent(BaseAgent[Any], Declarations):
    """An agent that pursues goals with plans, according to its beliefs.

    `select` picks the next of the goals that wait; by default, the oldest of highest priority.
    `fallback` gets any goal that no plan achieves. A `manual` agent acts only in `tick`.
    """

    exclusive = True
    spawns = True

    def __init__(
        self,
        name: str,
        *,
        beliefs: Mapping[str, Any] | BeliefBase | None = None,
        plans: PlanLibrary | None = None,
        fallback: BaseAgent[Any] | None = None,
        max_intentions: int | None = None,
        select: Select | None = None,
        reconsider: bool = False,
        manual: bool = False,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, **options)
        if max_intentions is not None and (type(max_intentions) is not int or max_intentions < 1):
            raise UsageError(f"max_intentions is at least 1, or None, not {max_intentions!r}.")
        if not (beliefs is None or isinstance(beliefs, Mapping) or hasattr(beliefs, "revise")):
            raise UsageError(f"beliefs= takes a mapping or a BeliefBase, not {beliefs!r:.60}.")
        if not isinstance(plans, PlanLibrary | None):
            raise UsageError(f"plans= takes a PlanLibrary, not {plans!r:.60}.")
        if not isinstance(fallback, BaseAgent | None):
            raise UsageError(f"fallback= takes an agent, not {fallback!r:.60}.")
        if select is not None and not callable(select):
            raise UsageError(f"select= takes a function of a list of goals, not {select!r:.60}.")
        self.plans = PlanLibrary() if plans is None else plans
        self._fallback = None if fallback is None else _handing_to(fallback)
        self._reconsider = reconsider
        self._scheduling = max_intentions, select, manual
        own = beliefs is None or isinstance(beliefs, Mapping)
        self._furnish(OwnBeliefs(name, beliefs) if own else beliefs)  # type: ignore[arg-type]

    def _furnish(self, beliefs: BeliefBase) -> None:
        self.beliefs = beliefs
        self.goals = GoalQueue(self, *self._scheduling)
        self._watches, self._rules, self._mail = Watches(), Rules(self), Mail(self)
        self._armed = self._timed = 0  # how many of the library's reactions are in force
        self._tasks: TaskGroup | None = None
        self._home: Runtime | None = None
        self._moving: anyio.Lock | None = None
        self._in_memory = False
        self._acts = 0
        beliefs.watch(self._watches.wake)

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        if not self._in_memory or ctx.runtime is not self._home:
            try:
                await self._settle(ctx.runtime)
            except StoreError as error:
                await ctx.suspend(error)
        goals = self.goals
        goal = goals._begin(task, ctx)
        goal._traced = get_current_span().is_recording()
        try:
            if self._armed < len(self.plans._reactions):
                self._arm()
            if goal._slot is None and not goals._limited:
                output = await pursue(self, ctx, goal)
            else:
                output = await self._in_turn(ctx, goal)
            while goal._spawned:  # they must be stored before this run is over
                await goal._spawned.pop()._stored_for(ctx)
        except BaseException as error:
            goals._leave(goal, ctx, error)
            raise
        goals._leave(goal, ctx, None)
        return goal._result or output

    async def tick(self, *, timeout: float | None = 1.0) -> None:
        """One cycle of a `manual` agent: take in messages, and let each intention take a step.

        A step that takes longer than `timeout` goes on in the background.
        """
        if not self.goals._manual or self.state != "running":
            raise UsageError(
                f"tick() needs a started agent that was made with manual=True, and {self.name!r} "
                "is not one. Any other runs by itself."
            )
        if timeout:
            seconds(timeout, "A timeout")
        with anyio.move_on_after(timeout):
            await self._mail.settled()
        await self.beliefs.refresh()
        self._arm()
        await self.goals._scheduler.tick(timeout)

    def explain(self, goal: Goal | Result[Any] | str) -> str:
        """A goal's tree, with why each plan was chosen, skipped or failed.

        It takes a goal, the result of a run, or the id of either.
        """
        return "\n".join(story(self.goals._find(goal.run_id if isinstance(goal, Result) else goal)))

    def snapshot(self) -> dict[str, Any]:
        """`beliefs`, `goals` and unfinished `intentions`, as JSON data."""
        return {
            "beliefs": self.beliefs.query(),
            "goals": [goal_data(goal) for goal in self.goals],
            "intentions": [each for goal in self.goals for each in intention_data(goal)],
        }

    @property
    def capabilities(self) -> list[Capability]:
        """Those that it was given, and one for each goal with a described plan."""
        named = {each.name: each for each in super().capabilities}
        return list((self.plans._capabilities | named).values())

    def settings(self) -> Mapping[str, Any]:
        fallback = self._fallback and self._fallback.name
        return {"plans": self.plans._digest, "fallback": fallback, "reconsider": self._reconsider}

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        """It has a copy of the plans and of the beliefs, and no goals."""
        other = super().clone(tools=tools)
        other.plans = self.plans._copy()
        beliefs = OwnBeliefs(self.name, None)
        beliefs._held = {k: replace(b, stamp=0) for k, b in self.beliefs.scan().items()}
        beliefs._initial = dict(beliefs._held)
        other._furnish(beliefs)
        return other

    async def on_start(self, tasks: TaskGroup) -> None:
        self._tasks, self._timed = tasks, 0
        await self._settle(self.runtime)
        self._arm()
        for topic in filter(None, list(self.plans._by_topic)):
            await self.subscribe(topic)
        for goal in self.goals._open.values():
            self.goals._time(goal)
        self.goals._kicked = False
        self.goals._release_held()
        self.goals._scheduler.dispatch()

    async def on_stop(self) -> None:
        self._tasks = self.goals._visited = None

    async def on_message(self, message: Message) -> None:
        self._arm()
        await self._mail.perceive(message)

    async def on_cancelled(self, run_id: str) -> None:
        self.goals._cancelled(run_id)

    async def cleanup(self) -> None:
        self._home = self._moving = self.goals._visited = None
        self._in_memory = False
        if isinstance(self.beliefs, OwnBeliefs):
            await self.beliefs.attach(None)

    async def _in_turn(self, ctx: Context[Any], goal: Goal) -> Any:
        if goal._slot is None:
            if self.goals._scheduler.held():  # one of its own plans called it
                return await pursue(self, ctx, goal)
            goal._slot = Slot(self.goals._scheduler, goal, by_hand=False)
        with ctx.waiting():
            await goal._slot.acquire()
        above = (each for each in HELD.get() if each[1] == ctx.root_id)
        token = HELD.set((*above, (goal._slot, ctx.root_id)))
        try:
            return await pursue(self, ctx, goal)
        finally:
            HELD.reset(token)

    async def _settle(self, visiting: Runtime) -> None:
        """Bring the beliefs up to date, on the store of the runtime that the agent lives on."""
        beliefs = self.beliefs
        runtime = visiting if self.state == "stopped" else self.runtime
        self.goals._visited = visiting
        if self._home is not None and (runtime is self._home or self._home.durable):
            return await beliefs.refresh()
        self._moving = self._moving or anyio.Lock(fast_acquire=True)
        async with self._moving:
            if self._home is runtime:
                return
            before, self._rules.quiet = dict(beliefs.scan()), True
            try:
                if isinstance(beliefs, OwnBeliefs):
                    await beliefs.attach(runtime.store if runtime.durable else None)
                else:
                    await beliefs.refresh()
            finally:
                self._rules.quiet = False
            after = beliefs.scan()
            self._home = runtime
            self._in_memory = isinstance(beliefs, OwnBeliefs) and not runtime.durable
            self._arm({key for key in {*before, *after} if before.get(key) is not after.get(key)})

    def _arm(self, loaded: set[str] | None = None) -> None:
        """Put in force the rules and timers that were declared since the last time."""
        reactions = self.plans._reactions
        while self._armed < len(reactions):
            self._armed += 1
            if (plan := reactions[self._armed - 1]).condition is not None:
                self._rules.arm(plan, loaded or set())
        if self._tasks is not None and self._timed < len(reactions):
            for plan in reactions[self._timed :]:
                if plan.interval is not None:
                    self._tasks.start_soon(self._repeat, plan, plan.interval)
            self._timed = len(reactions)

    async def _repeat(self, plan: Plan, interval: float) -> None:
        last, due = None, anyio.current_time()
        while True:
            await anyio.sleep_until(due := max(due + interval, anyio.current_time()))
            if last is None or last.ended:
                last = Goal(plan.name, priority=plan.priority)
                last._reaction = plan.name
                self.goals._adopt(last, None)

    def _turn_is_due(self) -> bool:
        """True for every 64th write or sub-goal: those that never wait must not starve others."""
        self._acts += 1
        return not self._acts % 64

    def _add(self, plan: Plan) -> None:
        self.plans._add(plan)
        if plan.topic is not None and self._tasks is not None:
            self.runtime.start_soon(partial(self.subscribe, plan.topic))
        if self._tasks is not None:
            self._arm()


def _handing_to(agent: BaseAgent[Any]) -> Plan:
    async def hand_over(it: Intention) -> Result[Any]:
        goal, task = it.goal, it.goal._task
        if task is None or not task.prompt.strip():
            about = f" It is part of this task: {goal.prompt}" if goal.prompt else ""
            task = Task(f"Achieve the goal {goal.name!r}.{about}", data=goal.params)
        capability = goal.name if agent.has_capability(goal.name) else None
        return await it.ctx.delegate(agent, replace(task, capability=capability))

    return Plan(f"fallback to {agent.name}", [hand_over], role="no plan achieved the goal")
