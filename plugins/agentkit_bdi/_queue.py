"""An agent's top-level goals: those that wait, those that run, and the latest that ended."""

import logging
from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
from opentelemetry import trace

from agentkit import (
    Context,
    Message,
    NotFound,
    RunCancelled,
    RunHandle,
    Runtime,
    StoreError,
    Task,
    UsageError,
)
from agentkit.plugin import current_context, digest, safe_message
from agentkit_bdi._errors import describe
from agentkit_bdi._goal import OWN_TASK, Goal, GoalStatus, Skipped, goal_of, id_of, link, task_of
from agentkit_bdi._mail import reply
from agentkit_bdi._scheduler import Scheduler, Select, Slot, ending

if TYPE_CHECKING:
    from agentkit_bdi._agent import BDIAgent

log = logging.getLogger("agentkit")
KEPT = 256
_MAX_PAUSED = 10_000


class GoalQueue:
    """`agent.goals`. Iterating gives the open goals, then the last 256 that ended."""

    def __init__(
        self, agent: "BDIAgent", limit: int | None, select: Select | None, manual: bool
    ) -> None:
        self._agent = agent
        self._scheduler = Scheduler(limit, select)
        self._limited, self._manual = limit is not None, manual
        self._open: dict[str, Goal] = {}
        self._ended: dict[str, Goal] = {}
        self._paused: dict[str, dict[str, Goal]] = {}  # by run id, and place in the run
        self._held_back: list[Goal] = []  # until there is a runtime to run them on
        self._visited: Runtime | None = None
        self._kicked = False
        self._count = 0

    def add(self, goal: Goal | str, /, *more: Goal | str) -> Goal:
        """Queue goals, which may depend on each other and on known ones. It returns the first.

        Each becomes a run of its own, once the agent is started or running a task.
        """
        goals = [each if isinstance(each, Goal) else Goal(each) for each in (goal, *more)]
        for each in goals:
            if each.status != "pending" or self.get(each.id) is not None:
                raise UsageError(f"Goal {each.id!r} was added before. Make a new one.")
        self._register(goals, current_context())
        return goals[0]

    def get(self, id: str) -> Goal | None:
        """The goal with this id, if it is open or ended lately."""
        return self._open.get(id) or self._ended.get(id)

    def drop(self, goal: Goal | str, reason: str = "it is no longer wanted") -> None:
        """Give a goal up, with its sub-goals and whatever depends on it. Clean-ups run."""
        goal = self._find(goal)._top
        if goal.ended or goal._dropped:
            return
        goal._dropped = reason or "it was dropped"
        if goal.run_id is None:
            self._end(goal, "dropped", goal._dropped)
        elif goal in self._paused.get(goal.run_id, {}).values():
            self._withdraw(goal)
        else:
            if goal._slot is not None:
                goal._slot.changed.notify()
            goal._interrupt()

    async def wait(self, goal: Goal | str) -> Goal:
        """Wait until a goal is achieved, has failed or is dropped."""
        await ending(goal := self._find(goal), self._scheduler.held())
        return goal

    def __iter__(self) -> Iterator[Goal]:
        return iter([*self._open.values(), *self._ended.values()])

    def _find(self, goal: Goal | str) -> Goal:
        if isinstance(goal, Goal) and (goal.run_id or goal.ended):
            return goal
        name = id_of(goal)
        latest = (g for g in [*self._open.values(), *reversed(self._ended.values())])
        if (found := self.get(name) or next((g for g in latest if g.run_id == name), None)) is None:
            raise NotFound(f"Agent {self._agent.name!r} has no goal or run {name!r} in memory.")
        return found

    def _adopt(self, goal: Goal, cause: Context[Any] | Message | None) -> Goal:
        """`add`, for a goal that a replay or a redelivery may offer twice."""
        if (known := self.get(goal.id)) is not None and known._unstored is None:
            return known
        self._ended.pop(goal.id, None)
        self._register([goal], cause)
        return goal

    def _register(self, goals: list[Goal], cause: Context[Any] | Message | None) -> None:
        if len(goals) > 1 or goals[0].depends_on:
            link(goals, ChainMap(self._open, self._ended))
        for goal in goals:
            self._open[goal.id] = goal
            goal._cause, goal._span = cause, trace.get_current_span()
            for need in goal._needs:
                need._dependents = need._dependents or []
                need._dependents.append(goal)
        for goal in goals:
            self._time(goal)
            if lost := next((n for n in goal._needs if n.ended and n.status != "achieved"), None):
                self._end(goal, "dropped", f"{lost._label!r} was not achieved")
            else:
                self._offer(goal)

    def _time(self, goal: Goal) -> None:
        async def expire(deadline: float) -> None:
            goal._due = anyio.current_time() + deadline
            with anyio.move_on_after(deadline):
                while goal.run_id is None and not goal.ended:
                    await goal._signal().wait()
            if goal.run_id is None:
                self._end(goal, "failed", f"its deadline of {deadline:g} s passed as it waited")

        if goal.deadline and goal.run_id is None and (tasks := self._agent._tasks) is not None:
            tasks.start_soon(expire, goal.deadline)

    def _offer(self, goal: Goal) -> None:
        """Put a goal in line, unless it waits for others."""
        if goal.ended or goal._slot is not None:
            return
        if waiting := [need._label for need in goal._needs if not need.ended]:
            goal.reason = f"it waits for {', '.join(map(repr, waiting[:5]))}"
            return
        if (runtime := self._runtime()) is None:
            return self._hold_back(goal)
        if not self._kicked and not self._manual:
            try:  # a turn later, so that goals which are added together go by priority
                runtime.start_soon(self._kick)
            except UsageError:
                return self._hold_back(goal)
            self._kicked = True
        goal.reason = "it waits for its turn"
        goal._storing = runtime.durable and not (self._limited or self._manual)
        slot = goal._slot = Slot(self._scheduler, goal, by_hand=self._manual)
        slot.launch = partial(self._launch, goal)
        self._scheduler.enqueue(slot)

    async def _kick(self) -> None:
        self._kicked = False
        self._scheduler.dispatch()

    def _hold_back(self, goal: Goal) -> None:
        goal._slot, goal.reason = None, "the agent is not started"
        goal._stir()
        self._held_back.append(goal)

    def _release_held(self) -> None:
        held, self._held_back = self._held_back, []
        for goal in held:
            (self._withdraw if goal._dropped and not goal.ended else self._offer)(goal)

    def _withdraw(self, goal: Goal) -> None:
        """Cancel a paused goal's run. If the run is another agent's, the drop waits for it."""

        async def cancel(runtime: Runtime, run_id: str) -> None:
            run = await runtime.inspect(run_id)
            if run.agent == self._agent.name and run.parent_id is None:
                await runtime.cancel(run_id)

        if (runtime := self._runtime()) is not None:
            with suppress(UsageError):
                return runtime.start_soon(partial(cancel, runtime, goal.run_id or ""))
        self._held_back.append(goal)

    def _runtime(self) -> Runtime | None:
        """Where goals run: where the agent is started, or else where it was last given a task."""
        if (state := self._agent.state) == "running":
            return self._agent.runtime
        return None if state == "draining" else self._visited

    def _launch(self, goal: Goal) -> bool:
        if (runtime := self._runtime()) is None or not (handle := self._submit(runtime, goal)):
            self._hold_back(goal)
            return False
        goal.run_id, goal._cause, goal._span = handle.run_id, None, None
        runtime.start_soon(partial(self._follow, goal, handle))
        return True

    def _submit(self, runtime: Runtime, goal: Goal) -> RunHandle[Any] | None:
        span = trace.use_span(goal._span or trace.INVALID_SPAN, record_exception=False)
        with suppress(UsageError), span:
            return runtime.submit(
                self._agent,
                task_of(goal),
                cause=goal._cause,
                auto_resume=True,
                stream=False,
                run_id="goal-" + digest([self._agent.name, goal.id]),
            )
        return None

    def _rule_out(self, goal: Goal) -> None:
        """Store the run of a goal that never began as cancelled, or a replay would add it anew."""
        runtime = self._runtime()
        if runtime and runtime.durable and (handle := self._submit(runtime, goal)):
            handle.cancel()

    async def _follow(self, goal: Goal, handle: RunHandle[Any]) -> None:
        """A run may end without reaching the agent, as when the store has its result already."""
        try:
            result = await handle.result()
            error, goal.output = result.error, result.output if result.ok else goal.output
        except Exception as raised:
            error = raised
        if goal.status == "pending" and (error or result.ok):
            reason = describe(error)[0] if error else None
            if isinstance(error, StoreError) and goal._storing and await self._may_yet_run(goal):
                goal._unstored = error
            status: GoalStatus = "dropped" if isinstance(error, RunCancelled) else "failed"
            self._end(goal, status if error else "achieved", reason, error)

    async def _may_yet_run(self, goal: Goal) -> bool:
        """False if the store has the goal's run, and that is over."""
        with suppress(NotFound, StoreError):
            runtime = self._runtime() or self._agent.runtime
            return (await runtime.inspect(goal.run_id or "")).status == "running"
        return True

    def _begin(self, task: Task[Any], ctx: Context[Any]) -> Goal:
        """The goal that a task stands for."""
        run_id = ctx.run_id
        self._visited = ctx.runtime
        resumed = None
        if self._paused and (paused := self._paused.get(run_id)):
            resumed = paused.pop(ctx.idempotency_key, None)
            if not paused:
                del self._paused[run_id]
        if OWN_TASK in task.tags:
            goal = self._open.get(task.data["id"]) or goal_of(task)
            ctx.lower_trust(goal._trust)
            goal._stir()
            if goal._slot is None:
                goal._slot = Slot(self._scheduler, goal, by_hand=self._manual)
        elif resumed is not None:
            goal = resumed
        else:
            goal = goal_of(task)
            self._count += 1
            goal._id = f"{run_id}#{self._count}"
        goal.run_id = run_id
        self._open[goal.id] = goal
        if self._held_back:
            self._release_held()
        return goal

    def _leave(self, goal: Goal, ctx: Context[Any], error: BaseException | None) -> None:
        if error is None:
            self._end(goal, "achieved", None, trust=ctx.trust)
        elif ctx.suspending:
            self._free(goal)
            goal.status, goal.reason, goal._due = "active", "its run is paused", None
            self._paused.setdefault(ctx.run_id, {})[ctx.idempotency_key] = goal
            if len(self._paused) > _MAX_PAUSED:  # other processes finish them, and never say so
                for old in self._paused.pop(next(iter(self._paused))).values():
                    self._open.pop(old.id, None)
        elif isinstance(error, Exception):
            status: GoalStatus = "dropped" if goal._dropped else "failed"
            self._end(goal, status, goal._dropped or describe(error)[0], error, ctx.trust)
        else:
            self._end(goal, "dropped", "its run was cancelled or timed out")

    def _cancelled(self, run_id: str) -> None:
        for goal in self._paused.pop(run_id, {}).values():
            self._end(goal, "dropped", goal._dropped or "its run was cancelled")

    def _free(self, goal: Goal) -> None:
        slot, goal._slot = goal._slot, None
        if slot is not None and slot.goal is goal:
            self._scheduler.release(slot)

    def _end(
        self,
        goal: Goal,
        status: GoalStatus,
        reason: str | None,
        error: Exception | None = None,
        trust: Any = "trusted",
    ) -> None:
        falling = [(goal, status, reason)]
        while falling:  # not recursive, since a chain of dependents may be long
            goal, status, reason = falling.pop()
            if self._open.pop(goal.id, None) is None:
                continue
            if goal.run_id is None and isinstance(goal._cause, Context):
                self._rule_out(goal)
            goal.status, goal.reason, goal._cause, goal._needs = status, reason, None, ()
            self._ended[goal.id] = goal
            if len(self._ended) > KEPT:
                _unlink(self._ended.pop(next(iter(self._ended))))
            if goal._task is None:
                self._report(goal, error, trust)
            for other in goal._dependents or ():
                if status == "achieved":
                    self._offer(other)
                else:
                    falling.append((other, "dropped", f"{goal._label!r} was not achieved"))
            goal._dependents = None
            self._free(goal)
            goal._stir()

    def _report(self, goal: Goal, error: Exception | None, trust: Any) -> None:
        agent, achieved = self._agent, goal.status == "achieved"
        if goal.status == "failed":
            log.warning("Goal %r of agent %r failed: %s", goal._label, agent.name, goal.reason)
        if goal._owes_reply and goal._message is not None and agent.state != "stopped":
            why = safe_message(error) if error else goal.reason
            content = {"goal": goal.name} | (
                {"output": goal.output} if achieved else {"error": why}
            )
            kind: Any = "confirm" if achieved else "failure"
            runtime = agent.runtime
            runtime.start_soon(
                partial(reply, runtime, agent.name, goal._message, kind, content, trust)
            )


def _unlink(goal: Goal) -> None:
    """Free a goal's tree now. Left to the cycle collector, that takes a fifth of all the time."""
    goals = [goal]
    for goal in goals:
        for each in goal._history:
            if not isinstance(each, Skipped) and each._children:
                goals += each._children
                each._children = ()
        goal._history = ()
