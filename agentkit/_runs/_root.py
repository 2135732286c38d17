"""A root run: take its lease, replay and perform it, and store how it ended."""

import math
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import anyio
from anyio.lowlevel import current_token

from agentkit._calls._state import RunState, Work, emit
from agentkit._calls._terms import Recheck, Terms
from agentkit._journal._headers import FINAL, TRACE, RunStatus, questions_in
from agentkit._journal._journal import NOTHING, Journal, Record
from agentkit._journal._lease import Lease, lost
from agentkit._runs._context import Context
from agentkit._runs._core import Paused
from agentkit._runs._performance import Performance
from agentkit._runs._stored import StoredRun
from agentkit._tracing._telemetry import Telemetry
from agentkit._values._errors import LeaseLost, RunCancelled, StoreError
from agentkit._values._events import PausedEvent, ResultEvent
from agentkit._values._message import traceparent
from agentkit._values._result import Result


class Run(StoredRun):
    """One try at a run id: it executes the run, or waits for whoever does, or reads its result."""

    link: str | None = None
    """The span that caused this run, in another trace."""
    trace_parent: str | None = None
    parent: RunState | None = None
    root_id: str | None = None
    rechecks: tuple[Recheck, ...] = ()
    data: Any = None
    """The output as JSON data, if this try produced it."""
    _outage: StoreError | None = None  # in claiming the run, or in storing its end
    _stopped: tuple[Exception, bool] | None = None

    def stop(self, error: Exception, *, resumable: bool) -> None:
        self._stopped = error, resumable
        if self.state is not None:
            self.state.stop(error, resumable=resumable)

    def interrupted(self, result: Result[Any]) -> bool:
        """Whether `result` reports only that this try broke off, with the run still open."""
        fatal = self.state and self.state.suspended and self.state.fatal
        return result.error is not None and result.error in (fatal, self._outage)

    async def execute(self, *, wait: bool = True) -> Result[Any]:
        """Without `wait`, it raises `LeaseLost` if another owner is alive."""
        core = self.core
        core.busy += 1
        try:
            # On a private store, nobody else can know an id that was just made.
            if core.private and not self._named and (lease := core.leases.hold(self._key)):
                result = await self._perform(lease, NOTHING)
            else:
                claim = await self._claim(wait)
                result = claim if isinstance(claim, Result) else await self._perform(*claim)
        except StoreError as error:
            if not wait and self.state is None:
                raise
            self._outage, name = error, self.agent.name
            result = Result(
                status="failed", output=None, error=error, agent=name, run_id=self.run_id
            )
        finally:
            core.leave()
        if self.terms.observers and self.parent_id is None:
            self._announce(result)
        return result

    async def _perform(self, lease: Lease, records: dict[str, Record]) -> Result[Any]:
        first_span = records.pop(TRACE, None) if records else None
        state = self._begin(lease, records)
        work = Work(self.agent, self.trust, None)
        performance = Performance(
            Context(state, self.terms, work, "", (), self.rechecks), self.task
        )
        try:
            if state.telemetry is None:
                await performance.play(state.scope, self.timeout, self._began)
                status = verdict(performance)
            else:
                status = await self._play_traced(performance, state.telemetry, first_span)
        except BaseException:
            state.suspended |= self.owned and state.fatal is None
            if not state.suspending:
                cancelled = RunCancelled(f"Run {self.run_id!r} was cancelled.")
                performance.error = state.fatal or cancelled
            with anyio.CancelScope(shield=True), suppress(StoreError):  # it is left to `recover`
                await self._close(
                    lease, performance, "running" if state.suspending else "cancelled"
                )
            raise
        try:
            await self._close(lease, performance, status)
        except StoreError as error:
            performance.error = self._outage = error
        if isinstance(performance.error, LeaseLost):  # it may have been cancelled from outside
            with suppress(StoreError):
                if (stored := await self._read_header()) is not None:
                    return stored
        return self._result(performance, status)

    def _begin(self, lease: Lease, records: dict[str, Record]) -> RunState:
        core, run_id = self.core, self.run_id
        backend = current_token().backend_class
        journal = Journal(core.store, self._key, lease, records, not core.private)
        self._began = backend.current_time()
        due = math.inf if self.timeout is None else self._began + self.timeout - self._elapsed
        state = self.state = RunState(core, run_id, journal, self._started, backend, due)
        state.parent, state.root_id = self.parent, self.root_id or run_id
        if records:
            state.asked = [item.id for item in questions_in(records)]
            core.paused.pop(run_id, None)
        if not core.private:
            lease.on_lost = lambda: state.stop(lost(lease.key), resumable=True)
        if self._stopped is not None:
            state.stop(self._stopped[0], resumable=self._stopped[1])
        elif core.closing is not None:
            state.stop(core.closing, resumable=True)
        core.live[run_id] = self
        if self.on_recorded is not None:
            self.on_recorded()
        return state

    async def _play_traced(
        self, performance: Performance, telemetry: Telemetry, first_span: Record | None
    ) -> RunStatus:
        state = performance.frame._run
        parent = self.trace_parent
        if first_span is not None and self.parent_id is None:
            parent = first_span["parent"]
        operation = performance.operation(telemetry, parent=parent, link=self.link)
        with operation as span:
            if first_span is None and (own := traceparent(span.get_span_context())):
                state.journal.add(TRACE, {"parent": own})
            await performance.play(state.scope, self.timeout, self._began)
            status = verdict(performance)
            performance.report(operation, status)
        return status

    async def _close(self, lease: Lease, performance: Performance, status: RunStatus) -> None:
        """Store how the attempt ended, and give up the lease, in one commit."""
        core, state, run_id = self.core, performance.frame._run, self.run_id
        final = status in FINAL
        try:
            if state.unsettled:
                with anyio.CancelScope(shield=True), suppress(StoreError):  # reported below
                    await state.commit()
            state.ended = True
            await core.leases.release(lease, self._closing(performance, status))
        finally:
            state.ended = True
            if core.live.get(run_id) is self:
                del core.live[run_id]
            for budget in state.budgets:
                (budget._charged_runs.discard if final else budget._charged_runs.add)(run_id)
        if final:
            self.agent._agentkit.count(status == "completed", performance.duration)
            if core.private:
                await core.retire(run_id, state.asked)
        elif self.parent_id is None:
            kept = Terms(deps=self.terms.deps, budgets=self.terms.budgets, model=self.terms.model)
            watched = (
                [i.id for i in state.pending] if self.auto_resume and status == "paused" else ()
            )
            core.remember(run_id, Paused(self.agent, self.task, kept, watched))

    def _result(self, performance: Performance, status: RunStatus) -> Result[Any]:
        result = performance.result()
        result.duration += self._elapsed
        self.data, output = performance.data, performance.output
        if performance.error is not None:
            return result
        if status == "paused":
            result.status, result.output = "paused", None
            result.pending = performance.frame._run.pending
        elif self.parent_id is None and output is not self.data and _carries_its_type(output):
            result.output = output
        return result

    def _announce(self, result: Result[Any]) -> None:
        agent, observers = self.agent.name, self.terms.observers
        if result.status == "paused":
            emit(observers, PausedEvent(agent=agent, run_id=self.run_id, pending=result.pending))
        emit(observers, ResultEvent(agent=agent, run_id=self.run_id, result=result))


def verdict(performance: Performance) -> RunStatus:
    """How the attempt stands. What stopped the run outranks what its agent made of that."""
    state = performance.frame._run
    if state.fatal is not None:
        performance.error = state.fatal
        if state.suspended:
            return "running"
        return "cancelled" if isinstance(state.fatal, RunCancelled) else "failed"
    if state.suspended:
        performance.error = None
        return "paused"
    if performance.error is None and state.journal.earlier:
        performance.error = state.diverged(next(iter(state.journal.earlier)), "finished")
        performance.data = None
    return "completed" if performance.error is None else "failed"


def _carries_its_type(output: object) -> bool:
    return is_dataclass(output) or hasattr(output, "__pydantic_serializer__")
