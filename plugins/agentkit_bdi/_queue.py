"""The public view of an agent's top-level goals."""

from collections.abc import Iterator
from contextlib import nullcontext

from agentkit import NotFound, UsageError
from agentkit.plugin import current_context, suggest, suspend_on_store_error
from agentkit_bdi._agenda import Agenda
from agentkit_bdi._goal import Goal, state_of
from agentkit_bdi._plans import PlanIndex
from agentkit_bdi._root import RootGoal, current_activity
from agentkit_bdi._scheduler import Slot


class GoalQueue:
    """An agent's top-level goals, which is `agent.goals`.

    Iterating gives the open goals, and then the last 256 that ended. Wherever a method takes a
    goal, it also takes a goal's id, the id of its run, or a name, which stands for all open goals
    of that name.
    """

    def __init__(self, agent_name: str, agenda: Agenda, plans: PlanIndex) -> None:
        self._agent_name = agent_name
        self._agenda = agenda
        self._plans = plans

    def add(self, goal: Goal | str, /, *more: Goal | str) -> Goal:
        """Add goals, each of which is pursued in the background in a run of its own.

        They begin once the agent is started, or is given a task. If this is called inside a run,
        they take that run's user, policy, budget and trust. In a plan, use `it.spawn` instead,
        which a replay does not repeat.

        Args:
            goal: A goal or its name.
            *more: More goals. They may all depend on each other, and on goals that are known.

        Returns:
            The first goal. Await it to wait until a restart can no longer lose it.

        Raises:
            UsageError: A goal was added before, or depends on an unknown goal or on itself.
        """
        goals = [each if isinstance(each, Goal) else Goal(each) for each in (goal, *more)]
        for each in goals:
            if each.status != "pending" or self.get(each.id) is not None:
                raise UsageError(f"Goal {each.id!r} was added before. Make a new Goal.")
        cause, activity = current_context(), current_activity()
        cascade = None if activity is None else activity.root.cascade
        self._agenda.accept([RootGoal(each, cause=cause, cascade=cascade) for each in goals])
        return goals[0]

    def get(self, id: str) -> Goal | None:
        """Return a goal that is open or has ended lately, or None if there is no such goal.

        Args:
            id: The goal's id.
        """
        root = self._agenda.get(id)
        return None if root is None else root.goal

    def drop(self, goal: Goal | str, reason: str = "it is no longer wanted") -> None:
        """Give up a goal, with its sub-goals and the goals that depend on it.

        Its running plans are cancelled, and their clean-ups run from the innermost out. If its run
        is paused, that run is cancelled and no clean-up runs. A goal that has ended is left alone.

        Args:
            goal: The goal. For a sub-goal, the top-level goal above it is dropped.
            reason: Why, for `Goal.reason` and `explain`.

        Raises:
            NotFound: The agent has no such goal, and no plan for a goal of that name.
        """
        for root in self._find(goal):
            self._agenda.drop(root, reason or "it was dropped")

    async def suspend(self, goal: Goal | str, reason: str = "it was told to wait") -> None:
        """Stop a goal where it is, until `resume` is called. Other goals can have its place.

        A call that is in progress finishes. The plan then stops before its next call, step,
        sub-goal or write. The agent's timeout does not run meanwhile, but a deadline does.

        Args:
            goal: The goal. For a sub-goal, the top-level goal above it is suspended.
            reason: Why, for `Goal.reason` and `explain`.

        Raises:
            NotFound: The agent has no such goal, and no plan for a goal of that name.
            StoreError: The goal is suspended, but that could not be stored yet.
        """
        for root in self._find(goal):
            self._agenda.suspend(root, reason or "it was suspended")
        async with suspend_on_store_error():
            await self._agenda.backlog.flush()

    async def resume(self, goal: Goal | str) -> None:
        """Let a suspended goal go on, as soon as there is a place for it.

        A goal that was not suspended with `suspend` is left alone.

        Args:
            goal: The goal.

        Raises:
            NotFound: The agent has no such goal, and no plan for a goal of that name.
            StoreError: The goal is resumed, but that could not be stored yet.
        """
        for root in self._find(goal):
            self._agenda.resume(root)
        async with suspend_on_store_error():
            await self._agenda.backlog.flush()

    async def wait(self, goal: Goal | str) -> Goal:
        """Wait until a goal is achieved, has failed or is dropped. None of these raises.

        Args:
            goal: The goal. For a name, this is the oldest open goal, or else the last that ended.

        Returns:
            The goal, with its `status`, and its `output` or `reason`.

        Raises:
            NotFound: The agent has no such goal.
        """
        if not (isinstance(goal, Goal) and (goal.run_id or goal.ended)):
            if not (roots := self._find(goal)):
                raise self._not_found(goal)
            goal = roots[0].goal
        if (activity := current_activity(self._agenda)) is None:
            await wait_for_end(goal, None)
        else:
            with activity.limit.outranked_by(goal.deadline):
                await wait_for_end(goal, activity.slot)
        return goal

    def __iter__(self) -> Iterator[Goal]:
        return (root.goal for root in self._agenda)

    def _find(self, goal: Goal | str) -> list[RootGoal]:
        if isinstance(goal, Goal):
            if (root := self._agenda.get(state_of(goal).root_id or goal.id)) is not None:
                return [root]
            if goal.run_id or goal.ended:  # It ended too long ago to be remembered.
                return []
        elif not isinstance(goal, str):
            raise UsageError(f"Expected a Goal, an id or a name, but got {goal!r:.60}.")
        elif (roots := self._agenda.find(goal)) or self._is_declared(goal):
            return roots
        raise self._not_found(goal)

    def _is_declared(self, name: str) -> bool:
        return name in self._plans.by_goal or any(p.name == name for p in self._plans.reactions)

    def _not_found(self, goal: Goal | str) -> NotFound:
        if isinstance(goal, Goal):
            return NotFound(f"{goal!r} was never added to agent {self._agent_name!r}.")
        hint = suggest(goal, {each.name for each in self if not each.ended})
        return NotFound(f"Agent {self._agent_name!r} has no goal or run {goal!r}. {hint}".strip())


async def wait_for_end(goal: Goal, slot: Slot | None) -> None:
    """Wait until a goal ends. `slot` is the waiting plan's, which that goal may need meanwhile."""
    if not goal.ended:
        async with nullcontext() if slot is None else slot.lent():
            while not goal.ended:
                await state_of(goal).wait_for_change()
