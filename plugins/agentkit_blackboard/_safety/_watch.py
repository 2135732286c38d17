"""The observer at work: it measures one agent's turn, and makes its verdicts take effect.

A verdict depends on clocks and on shared budgets, so a replay could not reach it again. Each one
is therefore recorded as a note, and a replay reads all of the notes before the turn starts.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit import BudgetExceeded, Call, Context, Proceed, Rejected, Result, RunTimeout
from agentkit.plugin import dump_error, load_error
from agentkit_blackboard._board import ON_POST
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._safety._metacognition import Metacognition, Metrics, TaskKilled, is_stuck
from agentkit_blackboard._safety._progress import Progress

Note = dict[str, Any]
"""JSON data whose `action` identifies it among the notes of a turn."""
Work = Callable[[], Awaitable[Result[Any]]]

TRANSPARENT = "agentkit.transparent"
"""A key of `Tool.metadata`. The calls inside such a tool count as the agent's own."""
_HOLDS = ("pause", "escalate_human")  # The verdicts that wait for a person.
_BATCH = "batch"
_CONFIDENCE_LOST_PER_ERROR = 0.1
_enclosing_tool: ContextVar["Watch | None"] = ContextVar("agentkit_watched_tool", default=None)


class Watch:
    """Watches one turn.

    Args:
        ctx: The orchestrator's context.
        observer: Gives the verdicts.
        fixed: The metrics that do not change during the turn.
        began: When the task began or was resumed, by the event loop's clock.
        may_ask: Whether a verdict may ask a person.
    """

    def __init__(
        self,
        ctx: Context[Any],
        observer: Metacognition,
        fixed: Metrics,
        began: float,
        *,
        may_ask: bool,
    ) -> None:
        self._ctx = ctx
        self._observer = observer
        self._fixed = fixed
        self._began = began
        self._may_ask = may_ask
        self._progress = Progress(len(ctx.calls))
        self._cancel_scope = anyio.CancelScope()
        self._turn_ctx = ctx  # `run` replaces this with the scope of the turn.
        self._notes_ctx = ctx.scope("watch")
        # A note is recorded by abandoning an empty scope, since a replay can ask if that happened.
        self._next_note = self._notes_ctx.scope("note")
        self._notes: dict[str, Note] = {}
        self._notes_by_kind: dict[str, list[Note]] = {}
        self._tools_running = 0
        self._overlap = (0, 0)  # The position and the count of the calls that overlap in time.
        self._is_asking = False
        self._is_over = False
        self.stop: Note | None = None
        """The verdict that ended the turn, with its `error`."""

    @property
    def verdicts(self) -> list[Note]:
        """The verdicts so far, other than to continue."""
        noted = [n for n in self._notes.values() if n["action"] in (*_HOLDS, "downgrade_model")]
        return [*noted, *([self.stop] if self.stop else [])]

    @property
    def downgraded(self) -> bool:
        return "downgrade_model" in self._notes

    @property
    def saw_nested_call(self) -> bool:
        """Whether a tool called another tool."""
        return "nested" in self._notes

    def add_note(self, kind: str, fields: Note) -> None:
        """Record something that middleware saw, so that it is still known after a replay."""
        if not self._is_over:
            self._note({"action": f"{kind} {len(self.notes_of(kind))}", "kind": kind, **fields})

    def notes_of(self, kind: str) -> list[Note]:
        return self._notes_by_kind.get(kind, [])

    async def run(self, turn_ctx: Context[Any], work: Work) -> Result[Any] | Exception:
        """Do the work of a scope whose middleware calls `gate`, and return how it ended."""
        self._turn_ctx, result = turn_ctx, None
        with self._notes_ctx, turn_ctx:
            await self._replay_notes()
            if (earlier_stop := turn_ctx.abandoned()) is not None:
                self.stop = earlier_stop
            else:
                await self._ask_if_held()
                token = ON_POST.set(self._on_post)
                try:
                    if self.stop is None:
                        result = await self._run_with_timer(work)
                        await self._ask_if_held()
                finally:
                    ON_POST.reset(token)
                    self._is_over = True
                if self.stop is not None:
                    turn_ctx.abandon(self.stop)
        if self.stop is not None:
            return load_error(self.stop["error"])
        assert result is not None
        return result

    async def gate(self, call: Call, proceed: Proceed) -> Any:
        """Judge the turn before a call. A hold lets model calls pass, and stops the next tool."""
        if self._is_over:
            return await proceed(call)
        self.apply_verdict()
        if call.kind == "tool":
            marker = call.ctx.scope("agentkit.hold")
            if (hold := marker.abandoned()) is None and (hold := self._open_hold()) is not None:
                marker.abandon(hold)
                self._note({"action": f"asked {hold['action']}"})
            if hold is not None:
                await self._ask(call.ctx, hold, f" Next is the tool {call.name!r}.")
        await self._raise_if_stopped()
        if call.kind == "tool":
            return await self._run_tool(call, proceed)
        response = await proceed(call)
        if len(response.tool_calls) > 1:
            self.add_note(
                _BATCH, {"start": len(self._ctx.calls), "count": len(response.tool_calls)}
            )
        return response

    def apply_verdict(self, idle: float = 0.0) -> None:
        """Ask the observer for a verdict, and act on it."""
        if self.stop is None and not self._is_over:
            self._apply(self._judge(idle))

    # Measuring

    async def _run_tool(self, call: Call, proceed: Proceed) -> Any:
        if call.tool is not None and call.tool.metadata.get(TRANSPARENT):
            return await proceed(call)
        if _enclosing_tool.get() is self:
            self._note({"action": "nested"})
            return await proceed(call)
        start, count = self._overlap if self._tools_running else (len(self._ctx.calls), 0)
        self._overlap = start, count + 1
        is_known_batch = self._progress.is_in_batch(start + count)
        if count:
            self._progress.add_batch(start, count + 1)
        self._tools_running += 1
        token = _enclosing_tool.set(self)
        try:
            return await proceed(call)
        finally:
            _enclosing_tool.reset(token)
            self._tools_running -= 1
            start, count = self._overlap
            is_last = not self._tools_running and not self._ctx.suspending
            if is_last and count > 1 and not is_known_batch:
                self.add_note(_BATCH, {"start": start, "count": count})

    async def _on_post(self, entry: BoardEntry) -> None:
        """Count an error that the agent posts. One from a tool is counted if that call fails."""
        if entry.severity in ("error", "critical") and _enclosing_tool.get() is not self:
            self._progress.update(self._ctx.calls)
            self._progress.add_error_entry()
            if not (self._ctx.replaying or self._is_over):
                self.apply_verdict()
                await self._raise_if_stopped()

    def _judge(self, idle: float = 0.0) -> Note:
        metrics = self._measure(idle)
        verdict = self._observer.decide(metrics)
        note: Note = {"action": verdict.action, "reason": verdict.reason}
        if verdict.action in ("kill", "reset"):
            kind: type[Exception] = BudgetExceeded if metrics.budget_used >= 1 else TaskKilled
            kind = RunTimeout if self._is_overdue() else kind
            note["error"] = dump_error(kind(f"Stopped. {verdict.reason}"))
            if kind is TaskKilled and is_stuck(self._observer, metrics):
                note["stuck"] = True
        return note

    def _measure(self, idle: float) -> Metrics:
        progress, fixed = self._progress, self._fixed
        progress.update(self._ctx.calls)
        # A limit of zero forbids models, and is no reason to stop a task that needs none.
        used = [b.used for b in self._turn_ctx.budgets if b.spent_tokens or b.spent_usd]
        return replace(
            fixed,
            budget_used=max(used, default=0.0),
            steps=self._ctx.steps,
            repeats=progress.repeats,
            errors=progress.errors,
            confidence=fixed.confidence * max(0, 1 - progress.errors * _CONFIDENCE_LOST_PER_ERROR),
            elapsed=anyio.current_time() - self._began,
            idle=idle,
            can_downgrade=fixed.can_downgrade and not self.downgraded,
        )

    def _is_overdue(self) -> bool:
        deadline = self._observer.deadline
        return deadline is not None and anyio.current_time() - self._began >= deadline

    # Acting on verdicts

    def _apply(self, verdict: Note) -> None:
        if "error" in verdict:
            self.stop = self.stop or verdict
            self._cancel_scope.cancel()
        elif verdict["action"] != "continue":
            self._note(verdict)

    async def _raise_if_stopped(self) -> None:
        if self.stop is not None:
            await checkpoint_if_cancelled()
            raise load_error(self.stop["error"])  # The caller is shielded, or in another task.

    def _open_hold(self) -> Note | None:
        """Return a verdict that waits for a person. One approval of each kind lasts the turn."""
        for action in _HOLDS if self._may_ask and self.stop is None else ():
            if action in self._notes and f"approved {action}" not in self._notes:
                return self._notes[action]
        return None

    async def _ask_if_held(self) -> None:
        """Ask now, unless a tool call has asked, in which case its replay asks again."""
        while (hold := self._open_hold()) and f"asked {hold['action']}" not in self._notes:
            self._note({"action": f"asked {hold['action']}", "hold": hold})
            await self._ask(self._notes_ctx, hold)

    async def _ask(self, ctx: Context[Any], hold: Note, detail: str = "") -> None:
        question = f"{hold['reason']}{detail} Approve to let the task go on."
        decision = await ctx.ask(question, arguments={"action": hold["action"]})
        if decision.action == "approve":
            self._note({"action": f"approved {hold['action']}"})
            return
        reason = f"A person stopped the task{f': {decision.reason}' if decision.reason else '.'}"
        self._apply({"action": "kill", "reason": reason, "error": dump_error(Rejected(reason))})

    # Notes

    def _note(self, note: Note) -> None:
        if note["action"] not in self._notes:
            self._next_note.abandon(note)
            self._keep(note)

    def _keep(self, note: Note) -> None:
        self._notes[note["action"]] = note
        self._next_note = self._notes_ctx.scope("note")
        if "kind" in note:
            self._notes_by_kind.setdefault(note["kind"], []).append(note)
        if note.get("kind") == _BATCH:
            self._progress.add_batch(note["start"], note["count"])

    async def _replay_notes(self) -> None:
        while (note := self._next_note.abandoned()) is not None:
            self._keep(note)
        self._apply(self._notes_ctx.record("review", self._judge))
        for note in list(self._notes.values()):
            if "hold" in note:
                await self._ask(self._notes_ctx, note["hold"])

    # The timer

    async def _run_with_timer(self, work: Work) -> Result[Any] | None:
        observer, result = self._observer, None
        limits = [observer.deadline, observer.max_idle if self._may_ask else None]
        if type(observer) is Metacognition and not any(limits):  # Time cannot change the verdict.
            with self._cancel_scope:
                result = await work()
            return result
        period = min([1.0, *(limit / 10 for limit in limits if limit)])
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._tick, period)
                with self._cancel_scope:
                    result = await work()
                self._is_over = True
                if not self._is_asking:  # A question that has been asked must get its answer.
                    tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return result

    async def _tick(self, period: float) -> None:
        last_activity, idle_since = self._ctx.activity, anyio.current_time()
        while not self._is_over:
            await anyio.sleep(period)
            activity, now = self._ctx.activity, anyio.current_time()
            if activity is None or activity != last_activity:
                last_activity, idle_since = activity, now
            # Stopping a call in progress leaves its outcome unknown, so only the deadline does it.
            if activity is not None or self._is_overdue():
                self.apply_verdict(now - idle_since)
            if now > idle_since:
                self._is_asking = True
                await self._ask_if_held()
                self._is_asking = False
