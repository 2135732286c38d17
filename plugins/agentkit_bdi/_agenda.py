"""An agent's top-level goals, from when they are accepted until they end."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from opentelemetry import trace

from agentkit import (
    AgentkitError,
    AgentStopped,
    Context,
    Message,
    NotFound,
    RunCancelled,
    RunHandle,
    Store,
    StoreError,
    Task,
    Trust,
)
from agentkit.plugin import DataOwner
from agentkit_bdi._backlog import Backlog, Need
from agentkit_bdi._errors import describe
from agentkit_bdi._goal import Ending, Goal, label_of, link_dependencies, state_of
from agentkit_bdi._launcher import Launcher
from agentkit_bdi._root import (
    OWN_TASK,
    Origin,
    RootGoal,
    current_activity,
    root_from_callers_task,
    root_from_own_task,
)
from agentkit_bdi._scheduler import Scheduler, Slot

log = logging.getLogger("agentkit")
_MAX_ENDED_GOALS = 256
_MAX_PAUSED_RUNS = 10_000
_RETRY_DELAY = 1.0
_STARTUP_PAUSE = 0.05
EndListener = Callable[[RootGoal, Exception | None, Trust], None]


class Agenda:
    """Decides what happens to each top-level goal.

    A goal is accepted, waits for the goals that it depends on, and then queues for a slot. When its
    turn comes, the launcher submits its run, and that run calls `begin` and `leave`. A caller's
    task already has a run, so it skips to `begin`.

    Args:
        launcher: Submits the runs.
        scheduler: Grants the turns.
        is_limited: The scheduler limits how many goals are active.
        is_manual: Goals that have their own runs act only in ticks.
    """

    def __init__(
        self, launcher: Launcher, scheduler: Scheduler, *, is_limited: bool, is_manual: bool
    ) -> None:
        self._launcher = launcher
        self._scheduler = scheduler
        self._is_limited, self._is_manual = is_limited, is_manual
        self.backlog = Backlog(launcher, self._note_stored, self._erase)
        self._open: dict[str, RootGoal] = {}
        self._ended: dict[str, RootGoal] = {}
        self._open_reactions: dict[str, RootGoal] = {}  # The latest open goal of each reaction.
        self._paused: dict[str, dict[str, RootGoal]] = {}  # By run id, and by place in that run.
        self._held_back: list[RootGoal] = []  # These wait for a runtime.
        self._end_listeners: list[EndListener] = []
        self._is_dispatch_due = False
        self._task_count = 0

    # Looking goals up

    def __iter__(self) -> Iterator[RootGoal]:
        return iter([*self._open.values(), *self._ended.values()])

    @property
    def open_count(self) -> int:
        return len(self._open)

    @property
    def is_pursuing_any(self) -> bool:
        return any(root.interrupt is not None for root in self._open.values())

    def get(self, goal_id: str) -> RootGoal | None:
        return self._open.get(goal_id) or self._ended.get(goal_id)

    def find(self, text: str) -> list[RootGoal]:
        """Return the goal with this id, or else those with this run id or name, open ones first."""
        if (root := self.get(text)) is not None:
            return [root]
        roots = [*self._open.values(), *reversed(self._ended.values())]
        in_run = [root for root in roots if root.goal.run_id == text]
        return in_run[:1] or [root for root in roots if root.goal.name == text]

    def original_of(self, goal: Goal) -> Goal:
        """Return the top-level goal whose place a goal has taken, or else the goal itself."""
        root = self.get(goal.id)
        return root.goal if root is not None and state_of(root.goal) is state_of(goal) else goal

    def open_reaction(self, name: str) -> RootGoal | None:
        return self._open_reactions.get(name)

    def add_end_listener(self, listener: EndListener) -> None:
        """Have `listener` called with each goal that ends, its error, and its run's trust."""
        self._end_listeners.append(listener)

    # Accepting goals

    def accept(self, roots: Sequence[RootGoal]) -> None:
        """Accept goals, which may depend on each other and on known ones."""
        goals = [root.goal for root in roots]
        if len(goals) > 1 or goals[0].depends_on:
            needed = (self.get(name) for goal in goals for name in goal.depends_on)
            link_dependencies(goals, {each.goal.id: each.goal for each in filter(None, needed)})
        for root in roots:
            root.span = trace.get_current_span()
            self._register(root)
        for root in roots:
            for need in state_of(root.goal).needs:
                if (needed_root := self._open.get(need.id)) is not None:
                    needed_root.dependents.append(root)
                    self.backlog.save(needed_root)  # A restart must find out how it ended.
        for root in roots:
            self._watch_deadline(root)
            self._offer(root)

    def accept_once(self, root: RootGoal) -> RootGoal:
        """Accept a goal that a replay or a redelivery may offer again, and return the known one."""
        known = self.get(root.goal.id)
        if known is None or (known.is_closed and known.storage_error is not None):
            self._ended.pop(root.goal.id, None)
            self.accept([root])
            return root
        if known.storage_error is not None:
            self._save(known)
        return known

    def refuse(self, root: RootGoal, error: Exception) -> None:
        """Let a goal fail without running."""
        self._register(root)
        self._end(root, "failed", describe(error), error)

    async def wait_until_stored(self, root: RootGoal, cause: Context[Any]) -> None:
        """Wait until a restart would not lose a goal. If the store fails, `cause` stays open."""
        await root.goal
        if root.storage_error is not None:
            await cause.suspend(root.storage_error)

    def _register(self, root: RootGoal) -> None:
        self._open[root.goal.id] = root
        if root.origin.reaction is not None:
            self._open_reactions[root.origin.reaction] = root

    def _save(self, root: RootGoal) -> None:
        if self.backlog.save(root):
            state_of(root.goal).begin_storing()
        else:
            state_of(root.goal).end_storing()

    def _note_stored(self, root: RootGoal, error: StoreError | None) -> None:
        root.storage_error = error
        state_of(root.goal).end_storing()

    def _watch_deadline(self, root: RootGoal) -> None:
        goal, state = root.goal, state_of(root.goal)

        async def expire(deadline: float) -> None:
            root.due = anyio.current_time() + deadline
            with anyio.move_on_after(deadline):
                while goal.run_id is None and not goal.ended:
                    await state.wait_for_change()
            if goal.run_id is None:
                self._end(root, "failed", f"its deadline of {deadline:g} s passed as it waited")

        if goal.deadline and goal.run_id is None:
            self._launcher.start_while_running(partial(expire, goal.deadline))

    # Waiting for a turn

    def _offer(self, root: RootGoal) -> None:
        """Put a goal in the queue, unless it has to wait for something else first."""
        state = state_of(root.goal)
        if root.is_closed or root.slot is not None:
            return
        if lost := next((n for n in state.needs if n.ended and n.status != "achieved"), None):
            self._end(root, "dropped", f"{label_of(lost)!r} was not achieved")
        elif waiting := [repr(label_of(need)) for need in state.needs if not need.ended]:
            state.wait(f"it waits for {', '.join(waiting[:5])}")
            self._save(root)
        elif self._launcher.runtime is None or not self._dispatch_soon():
            self._hold_back(root)
        else:
            self._enqueue(root)

    def _enqueue(self, root: RootGoal) -> None:
        state = state_of(root.goal)
        state.wait("it waits for its turn")
        launch = partial(self._launch, root)
        root.slot = Slot(self._scheduler, root.goal, is_manual=self._is_manual, launch=launch)
        if root.suspension is None:
            root.slot.enqueue()
        else:
            root.slot.suspend()
        if self._is_limited or self._is_manual or root in self.backlog:
            self._save(root)
        elif self._launcher.durable_store is not None:
            state.begin_storing()  # Its run is about to be stored.

    def _dispatch_soon(self) -> bool:
        """Dispatch a moment later, so that goals that are added together begin by priority."""

        async def dispatch() -> None:
            self._is_dispatch_due = False
            self._scheduler.dispatch()

        if not self._is_dispatch_due and not self._is_manual:
            self._is_dispatch_due = self._launcher.start_soon(dispatch)
            return self._is_dispatch_due
        return True

    def _hold_back(self, root: RootGoal) -> None:
        root.slot = None
        state_of(root.goal).wait("the agent is not started")
        self._save(root)
        self._held_back.append(root)

    def _release_held_back(self) -> None:
        held, self._held_back = self._held_back, []
        for root in held:
            if root.drop_reason and not root.is_closed:
                self._cancel_paused(root)
            else:
                self._offer(root)

    def _launch(self, root: RootGoal) -> bool:
        if root.is_erased:
            return False
        if not self.backlog.may_be_erased(root):
            return self._submit(root)
        if not (is_started := self._launcher.start_soon(partial(self._submit_unless_erased, root))):
            self._hold_back(root)
        return is_started

    async def _submit_unless_erased(self, root: RootGoal) -> None:
        """Another process may have erased the goal's user while the goal waited."""
        slot = root.slot
        with suppress(StoreError):  # The run meets the same outage, and is then tried again.
            await self.backlog.check_not_erased(root)
        if slot is not None and root.slot is slot and not self._submit(root):
            slot.close()

    def _submit(self, root: RootGoal) -> bool:
        if (handle := self._launcher.submit(root)) is None:
            self._hold_back(root)
            return False
        root.span, root.handle = None, handle
        state_of(root.goal).assign_run(handle.run_id)
        self._launcher.start_soon(partial(self._follow, root, handle, root.attempts))
        return True

    async def _follow(self, root: RootGoal, handle: RunHandle[Any], attempts: int) -> None:
        """End a goal whose run ends without reaching the agent, as when it had ended before."""
        output = None
        try:
            result = await handle.result()
            output, error = result.output, result.error
            if result.status == "paused" and root.attempts == attempts:
                error = await self._launcher.error_of(handle.run_id)  # Only its undo is paused.
        except Exception as raised:
            error = raised
        is_interrupted = isinstance(error, StoreError | AgentStopped) and root.attempts == attempts
        may_run = is_interrupted and await self._launcher.may_still_run(handle.run_id)
        if root.is_closed or root.attempts != attempts:
            return
        if error is None:
            state_of(root.goal).achieve(output)
            self._end(root, "achieved", None)
        elif may_run and root in self.backlog:
            self._free_slot(root)
            self._held_back.append(root)
            self._launcher.call_later(_RETRY_DELAY, self._release_held_back)
        else:
            if may_run and isinstance(error, StoreError):
                root.storage_error = error
            status: Ending = "dropped" if isinstance(error, RunCancelled) else "failed"
            self._end(root, status, describe(error), error)

    # Being pursued

    def begin(self, task: Task[Any], ctx: Context[Any]) -> RootGoal:
        """Return the goal that a task stands for, now that its run has reached the agent."""
        root = self._take_paused(ctx) if self._paused else None
        is_own = OWN_TASK in task.tags
        if is_own:
            root = self._open.get(task.data["id"]) or root_from_own_task(task)
            ctx.lower_trust(root.origin.trust)
            if root.cause is None:  # To join its run again, a goal must name the same user.
                owner = {"user_id": ctx.user_id, "tenant_id": ctx.tenant_id}
                root.cause = Message("request", terms=owner)
            if root not in self.backlog or root.storage_error is not None:
                self._note_stored(root, None)
        elif root is None:
            self._task_count += 1
            root = root_from_callers_task(task, f"{ctx.run_id}#{self._task_count}")
        root.attempts += 1
        root.tenant_id, root.user_id = ctx.tenant_id, ctx.user_id
        state_of(root.goal).assign_run(ctx.run_id)
        self._register(root)
        if self._held_back:
            self._held_back = [other for other in self._held_back if other is not root]
            self._release_held_back()
        return root

    def slot_for(self, root: RootGoal) -> Slot:
        """Return the slot of a goal that has begun."""
        if root.slot is None:
            if root.origin.task is None:
                root.slot = Slot(self._scheduler, root.goal, is_manual=self._is_manual)
            else:
                # A plan that calls its own agent must not wait for the place that it holds itself.
                must_queue = self._is_limited and current_activity(self) is None
                root.slot = Slot(self._scheduler if must_queue else None, root.goal)
            if root.suspension is not None:
                root.slot.suspend()
        return root.slot

    def note_pursuit(self, root: RootGoal, interrupt: Callable[[], None]) -> None:
        """Note how to cut a goal's running plan short, and start its deadline if need be."""
        root.interrupt = interrupt
        if root.goal.deadline is not None and root.due is None:
            root.due = anyio.current_time() + root.goal.deadline

    def note_dropped(self, root: RootGoal, reason: str) -> None:
        """Note that a goal's journal says that it was dropped."""
        root.drop_reason = reason
        if root.slot is not None:
            root.slot.drop()

    def set_aside(self, root: RootGoal) -> None:
        """Note that the run of a suspended goal is left open, to be joined when it is resumed."""
        self._free_slot(root)
        state_of(root.goal).assign_run(None)
        root.is_restored = True
        self._offer(root)

    def leave(self, root: RootGoal, ctx: Context[Any], error: BaseException | None) -> None:
        """Note that a goal's run has left the agent, with the error that it raised."""
        root.interrupt = None
        if error is None:
            self._end(root, "achieved", None, trust=ctx.trust)
        elif ctx.suspending:
            self._pause(root, ctx)
        elif isinstance(error, Exception):
            status: Ending = "dropped" if root.drop_reason else "failed"
            self._end(root, status, root.drop_reason or describe(error), error, ctx.trust)
        else:
            self._end(root, "dropped", "its run was cancelled or timed out")

    def note_run_cancelled(self, run_id: str) -> None:
        for root in self._paused.pop(run_id, {}).values():
            self._end(root, "dropped", root.drop_reason or "its run was cancelled")

    def _pause(self, root: RootGoal, ctx: Context[Any]) -> None:
        self._free_slot(root)
        root.due = root.handle = None
        state_of(root.goal).pause()
        self._paused.setdefault(ctx.run_id, {})[ctx.idempotency_key] = root
        if len(self._paused) > _MAX_PAUSED_RUNS:  # Other processes finish them, and never say so.
            for old in self._paused.pop(next(iter(self._paused))).values():
                self._unregister(old)

    def _take_paused(self, ctx: Context[Any]) -> RootGoal | None:
        if (paused := self._paused.get(ctx.run_id)) is None:
            return None
        root = paused.pop(ctx.idempotency_key, None)
        if not paused:
            del self._paused[ctx.run_id]
        return root

    # Dropping, suspending and resuming

    def drop(self, root: RootGoal, reason: str) -> None:
        if root.goal.ended or root.drop_reason:
            return
        self.note_dropped(root, reason)
        if root.goal.run_id is None:
            self._end(root, "dropped", reason)
        elif root.interrupt is not None:
            root.interrupt()
        elif root.slot is None:
            self._cancel_paused(root)

    def achieve_unbegun(self, root: RootGoal) -> None:
        """End a goal that has turned out to be achieved already, unless it has begun."""
        if root.goal.run_id is None and not root.is_restored:
            self._end(root, "achieved", None)

    def suspend(self, root: RootGoal, reason: str) -> None:
        if root.goal.ended or root.drop_reason or root.suspension is not None:
            return
        root.suspension = reason
        state_of(root.goal).suspend(reason)
        if root.slot is not None:
            root.slot.suspend()
        self._save(root)

    def resume(self, root: RootGoal) -> None:
        if root.goal.ended or root.suspension is None:
            return
        root.suspension = None
        state_of(root.goal).resume()
        self._save(root)
        if root.slot is not None:
            root.slot.resume()

    def _cancel_paused(self, root: RootGoal) -> None:
        """Cancel a paused goal's run. If that is another agent's, the drop waits for its resume."""
        if not self._launcher.cancel_own_run(root.goal.run_id or ""):
            self._held_back.append(root)

    # Erasing

    async def forget(self, owner: DataOwner) -> bool:
        """Forget the goals of a user or a tenant, and return whether any of them had a run."""
        roots = [root for root in self if owner.owns(root.tenant_id, root.user_id)]
        handles = [root.handle for root in roots if root.handle is not None]
        for root in roots:  # This comes first, or the end of one goal would let the next begin.
            root.is_erased = True
        for root in roots:
            self._erase(root)
        for handle in handles:
            handle.cancel()
        for handle in handles:
            with suppress(AgentkitError):
                await handle.result()
        return any(root.goal.run_id for root in roots)

    def _erase(self, root: RootGoal) -> None:
        root.is_erased = True
        self._end(root, "dropped", "its user or tenant was erased")
        self._ended.pop(root.goal.id, None)

    # Ending

    def _end(
        self,
        root: RootGoal,
        status: Ending,
        reason: str | None,
        error: Exception | None = None,
        trust: Trust = "trusted",
    ) -> None:
        ending = [(root, status, reason)]
        while ending:  # A chain of dependents may be too long for recursion.
            root, status, reason = ending.pop()
            if root.is_closed:
                continue
            self._close(root, status, reason)
            for listener in self._end_listeners if root.origin.task is None else ():
                listener(root, error, trust)
            dependents, root.dependents, root.cause, error = root.dependents, [], None, None
            for dependent in dependents:
                if status == "achieved":
                    self._offer(dependent)
                else:
                    why = f"{label_of(root.goal)!r} was not achieved"
                    ending.append((dependent, "dropped", why))
            self._free_slot(root)

    def _close(self, root: RootGoal, status: Ending, reason: str | None) -> None:
        goal = root.goal
        root.is_closed, root.handle = True, None
        if goal.run_id is None and not root.is_erased:
            self._rule_out(root)
        state_of(goal).end(status, reason)
        self._unregister(root)
        self._ended[goal.id] = root
        if len(self._ended) > _MAX_ENDED_GOALS:
            del self._ended[next(iter(self._ended))]
        if root.origin.task is None:
            if root in self.backlog:
                root.storage_error = None
                self.backlog.remove(root)
            if status == "failed":
                name = self._launcher.agent_name
                log.warning("Goal %r of agent %r failed: %s", label_of(goal), name, reason)

    def _unregister(self, root: RootGoal) -> None:
        if self._open.get(root.goal.id) is root:
            del self._open[root.goal.id]
        if self._open_reactions.get(name := root.origin.reaction or "") is root:
            del self._open_reactions[name]

    def _rule_out(self, root: RootGoal) -> None:
        """Make sure that a goal which has ended without a run never gets one."""
        if root.is_restored:
            self._launcher.cancel_own_run(self._launcher.run_id_for(root.goal.id))
        elif isinstance(root.cause, Context) and self._launcher.durable_store is not None:
            # A replay of the cause would add it again, unless it finds a cancelled run.
            handle = self._launcher.submit(root)
            if handle is not None:
                handle.cancel()

    def _free_slot(self, root: RootGoal) -> None:
        slot, root.slot = root.slot, None
        if slot is not None:
            slot.close()

    # Starting the agent

    async def restore(self, store: Store) -> None:
        """Take back the goals that were accepted before a restart. `start` lets them go on."""
        loaded = [pair for pair in await self.backlog.load(store) if not self.get(pair[0].goal.id)]
        for root, _ in loaded:
            self._register(root)
        for root, needs in loaded:
            needed = [self.get(need.id) or self._stand_in_for(need) for need in needs]
            root.goal.depends_on = tuple(need.id for need in needs)
            state_of(root.goal).link([each.goal for each in needed])
            for each in needed:
                each.dependents.append(root)
        self._held_back[:0] = [root for root, _ in loaded]

    def start(self) -> None:
        """Let the goals that waited for the agent to start go on."""
        has_restored = any(root.is_restored for root in self._held_back)
        self._is_dispatch_due = has_restored and self._launcher.start_soon(self._dispatch_settled)
        for root in self._open.values():
            self._watch_deadline(root)
        self._release_held_back()
        if not self._is_dispatch_due:
            self._scheduler.dispatch()

    async def _dispatch_settled(self) -> None:
        """Dispatch once no more agents are starting, since restored goals may need them."""
        seen = None
        while (runtime := self._launcher.runtime) is not None:
            if seen == (seen := [agent.state for agent in runtime.agents]):
                break
            await anyio.sleep(_STARTUP_PAUSE)
        self._is_dispatch_due = False
        self._scheduler.dispatch()

    def _stand_in_for(self, need: Need) -> RootGoal:
        """Return a goal that ends when the run of a caller's task from before the restart does."""
        root = RootGoal(Goal(need.name, id=need.id), Origin(Task(need.name)))
        state_of(root.goal).assign_run(need.run_id)

        async def follow() -> None:
            status: Ending = "failed"
            while (runtime := self._launcher.home) is not None:
                try:
                    run = await runtime.inspect(need.run_id)
                except NotFound:
                    break
                except StoreError:
                    pass
                else:
                    if run.has_ended:
                        status = "achieved" if run.status == "completed" else "failed"
                        break
                await anyio.sleep(_RETRY_DELAY)
            self._end(root, status, None)

        self._launcher.start_while_running(follow)
        return root
