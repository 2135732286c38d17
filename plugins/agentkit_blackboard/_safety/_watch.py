"""The observer at work: it measures one agent's turn, and makes its verdicts take effect.

A verdict depends on clocks and on shared budgets, so a replay could not reach it again. Each is
therefore noted in the journal, and a replay reads all the notes before the turn starts.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit import BudgetExceeded, Call, Context, Proceed, Rejected, Result, RunTimeout
from agentkit.plugin import dump_error, load_error
from agentkit_blackboard._safety._metacognition import Metacognition, Metrics, TaskKilled

Note = dict[str, Any]
_HOLDS = ("pause", "escalate_human")
_ERROR_WINDOW, _REPEAT_WINDOW = 10, 20
_in_tool: ContextVar["Watch | None"] = ContextVar("agentkit_watched_tool", default=None)


class Watch:
    """`base` has the metrics that stay fixed during the turn. Without `asks`, nobody is asked."""

    _inner: Context[Any]  # the scope of the turn
    _own: Context[Any]  # the scope of the notes and questions
    _mark: Context[Any]  # where the next note goes: abandoning a scope is an optional record

    def __init__(
        self, ctx: Context[Any], observer: Metacognition, base: Metrics, began: float, *, asks: bool
    ) -> None:
        self._ctx, self._observer, self._base, self._began = ctx, observer, base, began
        self._asks = asks
        self._first_call = len(ctx.calls)
        self._cancel = anyio.CancelScope()
        self._notes: dict[str, Note] = {}
        self._asking = self._over = False
        self.stop: Note | None = None
        """The verdict that ended the turn, with its `error`."""

    @property
    def verdicts(self) -> list[Note]:
        """What was decided, other than to continue."""
        noted = [n for n in self._notes.values() if n["action"] in (*_HOLDS, "downgrade_model")]
        return [*noted, *([self.stop] if self.stop else [])]

    @property
    def downgraded(self) -> bool:
        return "downgrade_model" in self._notes

    @property
    def nested(self) -> bool:
        """Whether a tool called another."""
        return "nested" in self._notes

    async def run(
        self, inner: Context[Any], work: Callable[[], Awaitable[Result[Any]]]
    ) -> Result[Any] | Exception:
        """Do the `work` of the scope `inner`, which must have `gate` as its middleware."""
        self._inner, result = inner, None
        with self._ctx.scope("watch") as self._own, inner:
            await self._catch_up()
            if (abandoned := inner.abandoned()) is not None:
                self.stop = abandoned
            else:
                await self._ask_if_held()
                try:
                    if self.stop is None:
                        result = await self._watched(work)
                        await self._ask_if_held()
                finally:
                    self._over = True
                if self.stop is not None:
                    inner.abandon(self.stop)
        if self.stop is not None:
            return load_error(self.stop["error"])
        assert result is not None
        return result

    async def gate(self, call: Call, proceed: Proceed) -> Any:
        """Judge before each call. A hold lets models think, and stops at the next tool."""
        if self._over:
            return await proceed(call)
        self.review()
        if call.kind == "tool":
            mark = call.ctx.scope("agentkit.hold")
            if (hold := mark.abandoned()) is None and (hold := self._hold()) is not None:
                mark.abandon(hold)
                self._note({"action": f"asked {hold['action']}"})
            if hold is not None:
                await self._ask(call.ctx, hold, f" Next is the tool {call.name!r}.")
        if self.stop is not None:
            await checkpoint_if_cancelled()
            raise load_error(self.stop["error"])  # the call is in a task that is not the turn's
        if call.kind == "model":
            return await proceed(call)
        if _in_tool.get() is self:
            self._note({"action": "nested"})
        token = _in_tool.set(self)
        try:
            return await proceed(call)
        finally:
            _in_tool.reset(token)

    def review(self, idle: float = 0.0) -> None:
        if self.stop is None and not self._over:
            self._apply(self._judge(idle))

    def _judge(self, idle: float = 0.0) -> Note:
        metrics = self._measure(idle)
        verdict = self._observer.decide(metrics)
        note: Note = {"action": verdict.action, "reason": verdict.reason}
        if verdict.action in ("kill", "reset"):
            kind = BudgetExceeded if metrics.budget_used >= 1 else TaskKilled
            error = (RunTimeout if self._overdue() else kind)(f"Stopped. {verdict.reason}")
            note["error"] = dump_error(error)
        return note

    def _measure(self, idle: float) -> Metrics:
        calls = self._ctx.calls
        recent = calls[max(self._first_call, len(calls) - _REPEAT_WINDOW) :]
        errors = sum(call.status != "completed" for call in recent[-_ERROR_WINDOW:])
        # A cap of zero forbids models, and is no reason to stop a task that needs none.
        used = [b.used for b in self._inner.budgets if b.spent_tokens or b.spent_usd]
        return replace(
            self._base,
            budget_used=max(used, default=0.0),
            steps=self._ctx.steps,
            repeats=recent.count(recent[-1]) if recent else 0,
            errors=errors,
            confidence=self._base.confidence * (1 - errors / _ERROR_WINDOW),
            elapsed=anyio.current_time() - self._began,
            idle=idle,
            can_downgrade=self._base.can_downgrade and not self.downgraded,
        )

    def _overdue(self) -> bool:
        deadline = self._observer.deadline
        return deadline is not None and anyio.current_time() - self._began >= deadline

    def _apply(self, verdict: Note) -> None:
        if "error" in verdict:
            self.stop = self.stop or verdict
            self._cancel.cancel()
        elif verdict["action"] != "continue":
            self._note(verdict)

    def _note(self, note: Note) -> None:
        if self._notes.setdefault(note["action"], note) is note:
            self._mark.abandon(note)
            self._mark = self._own.scope("note")

    async def _catch_up(self) -> None:
        self._mark = self._own.scope("note")
        while (note := self._mark.abandoned()) is not None:
            self._notes[note["action"]] = note
            self._mark = self._own.scope("note")
        self._apply(self._own.record("review", self._judge))
        for note in list(self._notes.values()):
            if "hold" in note:
                await self._ask(self._own, note["hold"])

    def _hold(self) -> Note | None:
        """A verdict that waits for a person. One approval of each kind lasts the turn."""
        for action in _HOLDS if self._asks and self.stop is None else ():
            if action in self._notes and f"approved {action}" not in self._notes:
                return self._notes[action]
        return None

    async def _ask_if_held(self) -> None:
        """Ask now, unless a tool call has asked, in which case its replay asks again."""
        while (hold := self._hold()) is not None and f"asked {hold['action']}" not in self._notes:
            self._note({"action": f"asked {hold['action']}", "hold": hold})
            await self._ask(self._own, hold)

    async def _ask(self, ctx: Context[Any], hold: Note, more: str = "") -> None:
        question = f"{hold['reason']}{more} Approve to let the task go on."
        decision = await ctx.ask(question, arguments={"action": hold["action"]})
        if decision.action == "approve":
            self._note({"action": f"approved {hold['action']}"})
        else:
            reason = (
                f"A person stopped the task{f': {decision.reason}' if decision.reason else '.'}"
            )
            self._apply({"action": "kill", "reason": reason, "error": dump_error(Rejected(reason))})

    async def _watched(self, work: Callable[[], Awaitable[Result[Any]]]) -> Result[Any] | None:
        observer, result = self._observer, None
        limits = [observer.deadline, observer.max_idle if self._asks else None]
        if type(observer) is Metacognition and not any(limits):  # time can change nothing
            with self._cancel:
                result = await work()
            return result
        period = min([1.0, *(limit / 10 for limit in limits if limit)])
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._tick, period)
                with self._cancel:
                    result = await work()
                self._over = True
                if not self._asking:  # a question that has been put must get its answer
                    tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return result

    async def _tick(self, period: float) -> None:
        seen, since = self._ctx.activity, anyio.current_time()
        while not self._over:
            await anyio.sleep(period)
            activity, now = self._ctx.activity, anyio.current_time()
            if activity is None or activity != seen:
                seen, since = activity, now
            # To stop a call in flight leaves its outcome unknown. Only the deadline is worth that.
            if activity is not None or self._overdue():
                self.review(now - since)
            if now > since:
                self._asking = True
                await self._ask_if_held()
                self._asking = False
