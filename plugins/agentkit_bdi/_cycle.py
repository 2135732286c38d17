"""The reasoning cycle: sense, deliberate, act.

- To sense is to bring the beliefs up to date, from messages and from the store.
- To deliberate is to turn tasks and changes of belief into goals, and to decide which may act.
- To act is to pursue a goal with plans.

The cycle is driven by events, so an agent with nothing to do costs nothing.
"""

from dataclasses import dataclass
from typing import Any

import anyio
from anyio.abc import TaskGroup
from opentelemetry.trace import get_current_span

from agentkit import AgentStopped, BaseAgent, Context, Message, Runtime, StoreError, Task
from agentkit.plugin import DataOwner, block_if_unreplayed, is_checking_runs, watch_timeout_clock
from agentkit_bdi._agenda import Agenda
from agentkit_bdi._belief import new_stamps
from agentkit_bdi._beliefs import BeliefBase
from agentkit_bdi._durable_waits import DurableWaits
from agentkit_bdi._execution import AgentParts, GoalRun
from agentkit_bdi._executor import Executor, TracedExecutor
from agentkit_bdi._goal import label_of
from agentkit_bdi._launcher import Launcher
from agentkit_bdi._mail import Mail
from agentkit_bdi._plans import Plan, PlanIndex
from agentkit_bdi._pursuit import Pursuit, TracedPursuit
from agentkit_bdi._reactions import Reactions
from agentkit_bdi._root import CURRENT_ACTIVITY, Activity, RootGoal, current_activity
from agentkit_bdi._scheduler import Scheduler, Select
from agentkit_bdi._stored import OwnBeliefs, storage_of, table_of
from agentkit_bdi._stored_explanations import record_explanation
from agentkit_bdi._time_limit import TimeLimit
from agentkit_bdi._watching import Watches


@dataclass(frozen=True, slots=True)
class CycleOptions:
    """The options of `BDIAgent` that shape its reasoning. They are documented there."""

    fallback: Plan | None
    max_intentions: int | None
    select: Select | None
    preempt: bool
    reconsider: bool
    manual: bool


class ReasoningCycle:
    """Puts the parts of one agent together, and takes it through sense, deliberate and act."""

    def __init__(
        self, agent: BaseAgent[Any], beliefs: BeliefBase, plans: PlanIndex, options: CycleOptions
    ) -> None:
        self._beliefs = beliefs
        self._own_storage = storage_of(beliefs) if isinstance(beliefs, OwnBeliefs) else None
        self._beliefs_home: Runtime | None = None  # Where the beliefs were last loaded.
        self._loading_lock: anyio.Lock | None = None
        self.launcher = launcher = Launcher(agent)
        self._scheduler = Scheduler(options.max_intentions, options.select, preempt=options.preempt)
        is_limited = options.max_intentions is not None
        self.agenda = agenda = Agenda(
            launcher, self._scheduler, is_limited=is_limited, is_manual=options.manual
        )
        watches = Watches()
        self.reactions = Reactions(
            beliefs, plans, watches, agenda, launcher, is_paced=options.manual
        )
        self._waits = DurableWaits(beliefs, watches, launcher)
        self._mail = Mail(beliefs, plans, agenda, launcher)
        table = table_of(beliefs)
        self._parts = AgentParts(
            agent=agent,
            beliefs=beliefs,
            table=table,
            reader=beliefs if table is None else table,
            storage=storage_of(beliefs),
            plans=plans,
            watches=watches,
            agenda=agenda,
            reactions=self.reactions,
            replies=self._mail.replies,
            durable_waits=self._waits,
            fallback=options.fallback,
            reconsider=options.reconsider,
        )

    # The three things that drive the cycle

    async def run_task(
        self, task: Task[Any], ctx: Context[Any], limit: TimeLimit, *, is_whole_task: bool
    ) -> Any:
        """Pursue the goal that a task stands for.

        `is_whole_task` is false if a subclass may record more work once the goal has ended.
        """
        # Without a runtime, no reaction or spawned goal begins.
        may_launch = not is_checking_runs(ctx)
        if may_launch:
            self.launcher.visit(ctx.runtime)
        try:
            await self._sense(self.launcher.home or ctx.runtime)
        except StoreError as error:
            await ctx.suspend(error)
        if may_launch:  # The agent may have lost the lead meanwhile, and forgotten the runtime.
            self.launcher.visit(ctx.runtime)
        root = await self._deliberate(task, ctx)
        return await self._act(root, ctx, limit, is_whole_task)

    async def receive(self, message: Message, runtime: Runtime) -> None:
        """Sense a message. The goals that it leads to come back as tasks."""
        self.reactions.arm()
        await self._mail.receive(message, runtime)

    async def tick(self, runtime: Runtime, timeout: float | None) -> None:
        """Go round the cycle once, for an agent that is driven by hand."""
        with anyio.move_on_after(timeout):
            await self._mail.wait_until_handled()
        await self._sense(runtime)
        self.reactions.arm()
        await self._scheduler.tick(timeout)

    # Sense

    async def _sense(self, runtime: Runtime) -> None:
        home = self._beliefs_home
        if home is None or (home is not runtime and not home.durable):
            await self._load_beliefs(runtime)
        else:
            await self._beliefs.refresh()

    async def _load_beliefs(self, runtime: Runtime) -> None:
        """Load the beliefs for the first time on a runtime, and put the reactions in force."""
        self._loading_lock = self._loading_lock or anyio.Lock(fast_acquire=True)
        async with self._loading_lock:
            if self._beliefs_home is runtime:
                return
            before = dict(self._beliefs.scan())
            with self.reactions.loading():
                if self._own_storage is None:
                    await self._beliefs.refresh()
                else:
                    await self._own_storage.attach(runtime.store if runtime.durable else None)
            after = self._beliefs.scan()
            self._beliefs_home = runtime
            keys = {*before, *after}
            self.reactions.arm(frozenset(k for k in keys if before.get(k) is not after.get(k)))

    # Deliberate

    async def _deliberate(self, task: Task[Any], ctx: Context[Any]) -> RootGoal:
        root = self.agenda.begin(task, ctx)
        if root.suspension is not None and root.origin.task is None and not root.drop_reason:
            # Whoever resumed the run, such as `recover`, must not wait until the goal is resumed.
            self.agenda.set_aside(root)
            stop = AgentStopped(f"Goal {label_of(root.goal)!r} is suspended. Its run stays open.")
            await ctx.suspend(stop)  # type: ignore[arg-type]
        self.reactions.arm()
        return root

    # Act

    async def _act(
        self, root: RootGoal, ctx: Context[Any], limit: TimeLimit, is_whole_task: bool
    ) -> Any:
        agenda, enclosing = self.agenda, current_activity()
        run = GoalRun(self._parts, root, agenda.slot_for(root), limit, [], new_stamps())
        is_traced = get_current_span().is_recording()
        executor = (TracedExecutor if is_traced else Executor)(run)
        pursuit = (TracedPursuit if is_traced else Pursuit)(run, executor, ctx)
        run.slot.begin(limit)
        agenda.note_pursuit(root, executor.interrupt)
        stop_watching = watch_timeout_clock(ctx, limit.set_stopped)
        try:
            if run.slot.is_scheduled or not run.slot.may_act:
                await run.wait_for_turn(ctx)
            began_at = 0.0 if root.cascade is None else anyio.current_time()
            activity = Activity(root, run.slot, limit, agenda, ctx.root_id, began_at, enclosing)
            token = CURRENT_ACTIVITY.set(activity)
            try:
                output = await pursuit.pursue(is_nested=enclosing is not None)
            except Exception as error:
                if is_whole_task:
                    await block_if_unreplayed(ctx, error)
                await self._wait_for_spawned(run, ctx)
                raise
            finally:
                CURRENT_ACTIVITY.reset(token)
            if is_whole_task and ctx.replaying:
                await block_if_unreplayed(ctx, None)
            if run.spawned:
                await self._wait_for_spawned(run, ctx)
        except BaseException as error:
            self._finish(root, ctx, error)
            raise
        finally:
            stop_watching()
        self._finish(root, ctx, None)
        return output

    async def _wait_for_spawned(self, run: GoalRun, ctx: Context[Any]) -> None:
        """A run that has ended is not replayed, so what it spawned must be stored first."""
        while run.spawned:
            await self.agenda.wait_until_stored(run.spawned.pop(), ctx)

    def _finish(self, root: RootGoal, ctx: Context[Any], error: BaseException | None) -> None:
        self.agenda.leave(root, ctx, error)
        if ctx.runtime.durable:
            record_explanation(ctx, root.goal)

    # News from the runtime

    def note_run_cancelled(self, run_id: str) -> None:
        self.agenda.note_run_cancelled(run_id)
        self._waits.forget_run(run_id)

    async def forget(self, owner: DataOwner) -> bool:
        """Forget the goals of a user or a tenant, and return whether any of them had a run."""
        had_run = await self.agenda.forget(owner)
        self._waits.forget(owner)
        await self.agenda.backlog.flush()
        return had_run

    # Starting and stopping

    def close(self) -> None:
        """Stop listening to the beliefs, which may outlive this object."""
        self.reactions.close()

    async def start(self, runtime: Runtime, tasks: TaskGroup) -> None:
        self.launcher.visit(runtime)
        self.launcher.start(tasks)
        try:
            if runtime.durable:
                await self.agenda.restore(runtime.store)
            await self._sense(runtime)
            await self._waits.start(runtime)
        except BaseException:
            self.launcher.stop()
            raise
        self.reactions.start()

    async def stop(self) -> None:
        runtime = self.launcher.home
        self.launcher.stop()
        # Plans go on after another instance has taken the lead, which would not see their goals.
        if self.agenda.is_pursuing_any:
            self.launcher.visit(runtime)
        self._waits.stop()
        await self.agenda.backlog.flush_or_log()

    async def leave_runtime(self) -> None:
        await self.agenda.backlog.flush_or_log()
        self.launcher.visit(None)
        self._beliefs_home = self._loading_lock = None
        if self._own_storage is not None:
            await self._own_storage.attach(None)
