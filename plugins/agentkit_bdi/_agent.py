"""The BDI agent."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from datetime import timedelta
from functools import partial
from typing import Any, Self, Unpack

from anyio.abc import TaskGroup

from agentkit import (
    AgentOptions,
    BaseAgent,
    Capability,
    Context,
    Message,
    NotFound,
    Result,
    Task,
    UsageError,
)
from agentkit.plugin import (
    DataOwner,
    ToolLike,
    check_count,
    declare_own_timeout,
    has_default_timeout,
    own_timeout,
)
from agentkit_bdi._beliefs import BeliefBase
from agentkit_bdi._checks import check_sync_function, check_timeout
from agentkit_bdi._cycle import CycleOptions, ReasoningCycle
from agentkit_bdi._explain import explanation, goal_data, intention_data
from agentkit_bdi._goal import Goal, id_of, state_of
from agentkit_bdi._intention import Intention
from agentkit_bdi._library import Declarations, PlanLibrary, index_of
from agentkit_bdi._memory import initial_beliefs
from agentkit_bdi._plans import Plan
from agentkit_bdi._queue import GoalQueue
from agentkit_bdi._root import OWN_TASK, current_activity
from agentkit_bdi._scheduler import Select
from agentkit_bdi._stored import OwnBeliefs
from agentkit_bdi._stored_explanations import load_explanation, wait_in_thread
from agentkit_bdi._time_limit import TimeLimit


class BDIAgent(BaseAgent[Any], Declarations):
    """An agent that pursues goals with plans that you write, according to what it believes.

    BDI stands for belief, desire and intention. A task's capability, or else its prompt, is the
    name of a goal, and its data are the goal's params.

    Args:
        name: Identifies the agent. Its beliefs and waiting goals are stored under this name.
        beliefs: The initial beliefs by key, or a `BeliefBase` to share with other agents.
        plans: A library to share with other agents. By default the agent has its own.
        fallback: An agent that is given any goal or sub-goal that no plan achieves.
        max_intentions: How many top-level goals may be active at once. Sub-goals share the place
            of the goal above them, and a plan that waits lets another goal have it.
        preempt: When all places are taken, a goal of higher priority suspends the active goal
            with the lowest priority, which goes on when a place is free again.
        select: Picks the next goal from a list of those that wait. By default it is the oldest
            of those with the highest priority.
        reconsider: Drop a running plan as soon as its `when` is false, and try the next plan.
        manual: Added goals and reactions act only when you call `tick`.
        **options: The options of any agent. `timeout` limits how long a top-level goal may work.

    Raises:
        UsageError: An argument has the wrong type or value.
    """

    exclusive = True
    spawns = True
    capabilities_only = True

    def __init__(
        self,
        name: str,
        *,
        beliefs: Mapping[str, Any] | BeliefBase | None = None,
        plans: PlanLibrary | None = None,
        fallback: BaseAgent[Any] | None = None,
        max_intentions: int | None = None,
        preempt: bool = False,
        select: Select | None = None,
        reconsider: bool = False,
        manual: bool = False,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, **options)
        if type(self).handle is BDIAgent.handle:  # A subclass may do work outside of any goal.
            declare_own_timeout(self)
        if max_intentions is not None:
            check_count(max_intentions, "max_intentions")
        if preempt and max_intentions is None:
            raise UsageError(
                "preempt=True needs max_intentions, because with no limit no goal has to make room."
            )
        if not (beliefs is None or isinstance(beliefs, Mapping) or hasattr(beliefs, "revise")):
            raise UsageError(f"beliefs takes a mapping or a BeliefBase, but got {beliefs!r:.60}.")
        if not isinstance(plans, PlanLibrary | None):
            raise UsageError(f"plans takes a PlanLibrary, but got {plans!r:.60}.")
        if not isinstance(fallback, BaseAgent | None):
            raise UsageError(f"fallback takes an agent, but got {fallback!r:.60}.")
        if select is not None:
            check_sync_function(select, "select=", "goals")
        self._options = CycleOptions(
            fallback=None if fallback is None else _plan_that_delegates_to(fallback),
            max_intentions=max_intentions,
            select=select,
            preempt=preempt,
            reconsider=reconsider,
            manual=manual,
        )
        if beliefs is None or isinstance(beliefs, Mapping):
            beliefs = OwnBeliefs(name, initial_beliefs(beliefs))
        self._assemble(beliefs, PlanLibrary() if plans is None else plans)

    def _assemble(self, beliefs: BeliefBase, plans: PlanLibrary) -> None:
        self._beliefs, self._library, self._plans = beliefs, plans, index_of(plans)
        self._cycle = ReasoningCycle(self, beliefs, self._plans, self._options)
        self._goals = GoalQueue(self.name, self._cycle.agenda, self._plans)

    @property
    def beliefs(self) -> BeliefBase:
        """The agent's beliefs, for code outside its plans. In a plan, use `it.beliefs`."""
        return self._beliefs

    @beliefs.setter
    def beliefs(self, beliefs: BeliefBase) -> None:
        self._replace_parts(beliefs, self._library)

    @property
    def plans(self) -> PlanLibrary:
        """The library that holds the agent's plans and reactions."""
        return self._library

    @plans.setter
    def plans(self, plans: PlanLibrary) -> None:
        self._replace_parts(self._beliefs, plans)

    def _replace_parts(self, beliefs: BeliefBase, plans: PlanLibrary) -> None:
        if self.state != "stopped" or self._cycle.agenda.open_count:
            raise UsageError(
                f"The beliefs and plans of agent {self.name!r} can be replaced only while it is "
                "stopped and has no open goals."
            )
        self._cycle.close()
        self._assemble(beliefs, plans)

    @property
    def goals(self) -> GoalQueue:
        """The agent's top-level goals, which you can add, drop, suspend and wait for."""
        return self._goals

    async def tick(self, *, timeout: float | timedelta | None = 1.0) -> None:
        """Go round the reasoning cycle once, for an agent that was made with `manual=True`.

        The agent handles the messages that have arrived, and each of its goals takes one step.

        Args:
            timeout: The most seconds to wait for the steps. A slower step goes on in the
                background.

        Raises:
            UsageError: The agent is not manual, or is not started.
        """
        if not self._options.manual or self.state != "running":
            raise UsageError(
                f"tick() needs an agent that was made with manual=True and is started, but "
                f"{self.name!r} is {self.state if self._options.manual else 'not manual'}."
            )
        await self._cycle.tick(self.runtime, check_timeout(timeout))

    def explain(self, goal: Goal | Result[Any] | str) -> str:
        """Say why each plan for a goal and its sub-goals was chosen, skipped or failed.

        The open goals and the last 256 that ended are in memory. Any other run is read from its
        journal, which works after a restart, and blocks the calling thread for that one read.

        Args:
            goal: A goal, the result of a run, the id of either, or a goal's name.

        Returns:
            The tree of goals and plans, with one line for each.

        Raises:
            NotFound: There is no such goal or run, or the run has no explanation yet.
        """
        if isinstance(goal, Goal) and state_of(goal).history:
            return explanation(self._cycle.agenda.original_of(goal))
        text = goal.run_id if isinstance(goal, Result) else id_of(goal)
        if not isinstance(text, str):
            raise UsageError(f"explain() takes a Goal, a Result or an id, but got {goal!r:.60}.")
        if roots := self._cycle.agenda.find(text):
            return explanation(roots[0].goal)
        if isinstance(goal, Goal) and goal.ended:
            return explanation(goal)
        runtime = self._cycle.launcher.home or self.runtime
        if not runtime.durable:
            raise NotFound(
                f"Agent {self.name!r} has no goal or run {text!r} in memory. To explain older "
                "runs, start the agent on a runtime that has a durable store."
            )
        own_run_id = self._cycle.launcher.run_id_for(text)
        return wait_in_thread(partial(load_explanation, runtime.store, self.name, text, own_run_id))

    def snapshot(self) -> dict[str, Any]:
        """Return the agent's `beliefs`, `goals` and unfinished `intentions`, as JSON data."""
        return {
            "beliefs": self.beliefs.query(),
            "goals": [goal_data(goal) for goal in self.goals],
            "intentions": [each for goal in self.goals for each in intention_data(goal)],
        }

    @property
    def capabilities(self) -> list[Capability]:
        """The capabilities that it was given, and one for each goal that has a described plan."""
        given = {each.name: each for each in super().capabilities}
        return list((self._plans.capabilities | given).values())

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        """Return an unstarted copy, with a copy of the plans and the beliefs, and no goals.

        Args:
            tools: The copy's tools, if they are to be different.
        """
        other, plans = super().clone(tools=tools), PlanLibrary()
        self._plans.copy_to(index_of(plans))
        initial = {key: replace(belief, stamp=0) for key, belief in self.beliefs.scan().items()}
        BDIAgent._assemble(other, OwnBeliefs(self.name, initial), plans)
        return other

    # What the kernel calls

    def settings(self) -> Mapping[str, Any]:
        options = self._options
        return {
            "plans": self._plans.digest,
            "fallback": options.fallback and options.fallback.name,
            "reconsider": options.reconsider,
            "preempt": options.preempt or None,
        }

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        if OWN_TASK in task.tags:  # The launcher has submitted this run without a timeout.
            limit = TimeLimit(self.timeout, is_default=has_default_timeout(self))
        else:
            limit = TimeLimit(own_timeout(ctx), is_default=True)
        is_whole_task = type(self).handle is BDIAgent.handle
        return await self._cycle.run_task(task, ctx, limit, is_whole_task=is_whole_task)

    async def on_message(self, message: Message) -> None:
        await self._cycle.receive(message, self.runtime)

    async def on_start(self, tasks: TaskGroup) -> None:
        await self._cycle.start(self.runtime, tasks)
        for topic in filter(None, list(self._plans.by_topic)):
            await self.subscribe(topic)
        self._cycle.agenda.start()

    async def on_stop(self) -> None:
        await self._cycle.stop()

    async def on_cancelled(self, run_id: str) -> None:
        self._cycle.note_run_cancelled(run_id)

    async def cleanup(self) -> None:
        await self._cycle.leave_runtime()

    def _add(self, plan: Plan) -> None:
        self._plans.add(plan)
        if self._cycle.launcher.is_started:
            if plan.topic is not None:
                self.runtime.start_soon(partial(self.subscribe, plan.topic))
            self._cycle.reactions.arm()


async def forget_owner(agent: BDIAgent, owner: DataOwner) -> bool:
    """Forget an agent's goals for a user or a tenant. Return whether any of them had a run."""
    return await agent._cycle.forget(owner)  # noqa: SLF001


def _plan_that_delegates_to(agent: BaseAgent[Any]) -> Plan:
    async def hand_over(it: Intention) -> Result[Any]:
        goal, activity = it.goal, current_activity()
        task = activity.root.origin.task if activity and activity.root.goal is goal else None
        if task is None or not task.prompt.strip():
            about = f" It is part of this task: {goal.prompt}" if goal.prompt else ""
            task = Task(f"Achieve the goal {goal.name!r}.{about}", data=goal.params)
        parts = {field.name: getattr(task, field.name) for field in fields(Task)}
        parts["capability"] = goal.name if agent.has_capability(goal.name) else None
        return await it.ctx.delegate(agent, Task(**parts))

    return Plan(f"fallback to {agent.name}", [hand_over], why="no plan achieved the goal")
