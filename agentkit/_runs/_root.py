"""A root run: take its lease, replay and perform it, and store how it ended."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Any

import anyio

from agentkit._calls._state import RunState, Work, emit
from agentkit._calls._terms import Terms
from agentkit._journal._headers import (
    FINAL,
    TRACE,
    Header,
    RunStatus,
    cancel_tree,
    open_key,
    questions_in,
    run_key,
    stored_result,
)
from agentkit._journal._journal import Journal, Record, read_records
from agentkit._journal._lease import Lease, lost
from agentkit._journal._tally import Tally
from agentkit._ports._store import Check, Delete, Put, Write, store_key
from agentkit._runs._context import Context
from agentkit._runs._core import Core, Paused
from agentkit._runs._performance import Performance, typed_output
from agentkit._tracing._telemetry import Telemetry
from agentkit._values._errors import Conflict, LeaseLost, RunCancelled, RunConflict, StoreError
from agentkit._values._events import PausedEvent, ResultEvent
from agentkit._values._json import new_id
from agentkit._values._message import traceparent
from agentkit._values._result import Result
from agentkit._values._task import Task
from agentkit._values._trust import Trust, lowest_trust

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent


class Run:
    """One try at a run id: it executes the run, or waits for whoever does, or reads its result."""

    trust: Trust = "trusted"
    link: str | None = None
    """The span that caused this run, in another trace."""
    trace_parent: str | None = None
    parent: RunState | None = None
    parent_id: str | None = None
    root_id: str | None = None
    cause_id: str | None = None
    owned = False
    """The runtime owns it, so a cancellation from outside is a shutdown, and it can go on later."""
    auto_resume = False
    resuming = False
    data: Any = None
    """The output as JSON data, if this try produced it."""
    on_recorded: Callable[[], None] | None = None
    state: RunState | None = None
    _stopped: tuple[Exception, bool] | None = None
    _header: Header | None = None  # None until the store has it
    _elapsed = 0.0

    def __init__(
        self,
        core: Core,
        agent: "BaseAgent[Any]",
        task: Task[Any],
        terms: Terms,
        run_id: str | None,
        timeout: float | None,
    ) -> None:
        self.core = core
        self.agent = agent
        self.task = task
        self.terms = terms
        self.timeout = timeout
        self._named = run_id is not None
        self.run_id = run_id or new_id()
        self._key = run_key(self.run_id)
        self._started = time.time()
        if terms.session_id is None:
            terms.session_id = new_id()

    def stop(self, error: Exception, *, resumable: bool) -> None:
        self._stopped = error, resumable
        if self.state is not None:
            self.state.stop(error, resumable=resumable)

    def interrupted(self, result: Result[Any]) -> bool:
        """Whether `result` reports only that this try broke off, with the run still open."""
        fatal = self.state and self.state.suspended and self.state.fatal
        return isinstance(result.error, StoreError) or (bool(fatal) and result.error is fatal)

    async def execute(self, *, wait: bool = True) -> Result[Any]:
        """Without `wait`, it raises `LeaseLost` if another owner is alive."""
        core = self.core
        core.busy += 1
        try:
            try:
                result = await self._claim_and_perform(wait)
            except StoreError as error:
                if not wait and self.state is None:
                    raise
                result = Result(
                    status="failed",
                    output=None,
                    error=error,
                    agent=self.agent.name,
                    run_id=self.run_id,
                )
        finally:
            core.leave()
        if self.terms.observers and self.parent_id is None:
            self._announce(result)
        return result

    async def _claim_and_perform(self, wait: bool) -> Result[Any]:
        core, key = self.core, self._key
        self._first = self.terms.dump()
        if core.private and not self._named:  # nobody else can know the id
            lease = await core.leases.try_acquire(key)
        else:
            lease = None if self.resuming else await self._open()
        if lease is not None:
            return await self._perform(lease, {})

        self._header = None
        if (result := await self._read_header()) is not None:
            return result
        if self._header is not None and self.on_recorded is not None:
            self.on_recorded()
        if (lease := await core.leases.acquire(key, wait=wait)) is None:
            raise lost(key)
        try:
            if (result := await self._read_header()) is None:
                records = await self._reopen(lease)
        except BaseException:
            await core.leases.release(lease)
            raise
        if result is not None:
            await core.leases.release(lease)
            return result
        return await self._perform(lease, records)

    async def _open(self) -> Lease | None:
        """asyncio's own cancellation passes a shield, and the commit may land all the same."""
        store = self.core.store
        try:
            return await self.core.leases.try_acquire(self._key, self._opening())
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(StoreError):
                entry = None if self.owned else await store.get(self._key)
                if entry is not None and entry.value["started"] == self._started:
                    error = RunCancelled(f"Run {self.run_id!r} was cancelled.")
                    await cancel_tree(store, self.run_id, error)
            raise

    def _new_header(self) -> Header:
        header = {
            "agent": self.agent.name,
            "task": self.task.to_data(),
            "terms": self._first,
            "status": "running",
            "started": self._started,
            "timeout": self.timeout,
        }
        if self.trust != "trusted":
            header["trust"] = self.trust
        if self.parent_id is not None:
            header["parent"] = self.parent_id
        if self.cause_id is not None:
            header["cause"] = self.cause_id
        if self.auto_resume:
            header["auto"] = True
        if self.agent._remote:
            header["remote"] = True
        return header

    def _opening(self) -> list[Write]:
        self._header = self._new_header()
        return [Put(self._key, self._header, expect=0), Put(open_key(self.run_id), self.run_id)]

    async def publish(self) -> None:
        """Let readers of a private store see the run as it stands."""
        if self.state is not None and self.core.private:
            await self.state.commit(self._opening() if self._header is None else ())

    async def _read_header(self) -> Result[Any] | None:
        """Refuse an id that is another run's. Return the result if the run is over."""
        store = self.core.store
        if (entry := await store.get(self._key)) is None:
            return None
        header = self._header = entry.value
        for what, stored, given in (
            ("agent", header["agent"], self.agent.name),
            ("task", header["task"], self.task.to_data()),
            ("user", header["terms"].get("user_id"), self.terms.user_id),
            ("tenant", header["terms"].get("tenant_id"), self.terms.tenant_id),
        ):
            if stored != given:
                raise RunConflict(
                    f"Run id {self.run_id!r} was used with another {what}. Use a new id."
                )
        if header["status"] not in FINAL:
            return None
        self.core.paused.pop(self.run_id, None)
        result = stored_result(self.run_id, header, await read_records(store, self._key))
        if result.ok:
            result.output = typed_output(self.agent, self.task, result.output)
        return result

    async def _reopen(self, lease: Lease) -> dict[str, Record]:
        """Restore what the run began with, mark it as running, and read its journal."""
        store, header = self.core.store, self._header
        writes: list[Write] = [Check(lease.key, expect=lease.version)]
        if header is None:
            writes += self._opening()
        else:
            stored = header["terms"]
            if self.parent_id is None:  # a child has its budgets and time anew from its caller
                self.timeout, self._elapsed = header["timeout"], header.get("elapsed", 0.0)
            else:
                stored = stored | {"budgets": []}
            self.terms.restore(stored)
            self.trust = lowest_trust(self.trust, header.get("trust", "trusted"))
            self.auto_resume = header.get("auto", False)
            self._started = header["started"]
            writes.append(Put(self._key, header | {"status": "running", "updated": time.time()}))
        try:
            await store.commit(writes)
        except Conflict as conflict:
            raise lost(conflict.key) from None
        return await read_records(store, self._key)

    async def _perform(self, lease: Lease, records: dict[str, Record]) -> Result[Any]:
        core, run_id = self.core, self.run_id
        first_span = records.pop(TRACE, None) if records else None
        journal = Journal(core.store, self._key, lease, records, durable=not core.private)
        state = self.state = RunState(core, run_id, journal, self._started)
        state.parent, state.root_id = self.parent, self.root_id or run_id
        if records:
            state.asked = [item.id for item in questions_in(records)]
            core.paused.pop(run_id, None)
        if not core.private:
            lease.on_lost = lambda: state.stop(lost(lease.key), resumable=True)
        self._began = anyio.current_time()
        if self.timeout is not None:
            state.scope.deadline = self._began + self.timeout - self._elapsed
        if self._stopped is not None:
            state.stop(self._stopped[0], resumable=self._stopped[1])
        elif core.closing is not None:
            state.stop(core.closing, resumable=True)
        core.live[run_id] = self
        if self.on_recorded is not None:
            self.on_recorded()

        work = Work(self.agent, self.trust, Tally())
        performance = Performance(Context(state, self.terms.copy(), work, "", ()), self.task)
        try:
            if state.telemetry is None:
                await performance.play(state.scope, self.timeout, self._began)
                status = verdict(performance)
            else:
                status = await self._play_traced(performance, state.telemetry, first_span)
        except BaseException:
            state.suspended |= self.owned and state.fatal is None
            if not state.suspending:
                performance.error = state.fatal or RunCancelled(f"Run {run_id!r} was cancelled.")
            with anyio.CancelScope(shield=True), suppress(StoreError):  # it is left to `recover`
                await self._close(
                    lease, performance, "running" if state.suspending else "cancelled"
                )
            raise
        try:
            await self._close(lease, performance, status)
        except StoreError as error:
            performance.error = error
        return await self._result(performance, status)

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
            header = (self._header or self._new_header()) | {
                "status": status,
                "updated": time.time(),
                "elapsed": self._elapsed + performance.duration,
            }
            writes = state.journal.unwritten()
            if final:
                header["end"] = performance.outcome()
                writes += [Delete(store_key("pending", item)) for item in state.asked]
                if self._header is not None:
                    writes.append(Delete(open_key(run_id)))
            else:
                pending = header["pending"] = [item.id for item in state.pending]
                gone = set(state.withdrawn).difference(pending)
                writes += [Delete(store_key("pending", item)) for item in gone]
                if self._header is None:
                    writes.append(Put(open_key(run_id), run_id))
            writes.append(Put(self._key, header))
            await core.leases.release(lease, writes)
        finally:
            state.ended = True
            if core.live.get(run_id) is self:
                del core.live[run_id]
            for budget in state.budgets:
                (budget._charged_runs.discard if final else budget._charged_runs.add)(run_id)
        if final:
            self.agent._count(status == "completed", performance.duration)
            if core.private:
                await core.retire(run_id, state.asked)
        elif self.parent_id is None:
            kept = Terms(deps=self.terms.deps, budgets=self.terms.budgets, model=self.terms.model)
            watched = [i.id for i in state.pending if self.auto_resume and status == "paused"]
            core.remember(run_id, Paused(self.agent, self.task, kept, watched))

    async def _result(self, performance: Performance, status: RunStatus) -> Result[Any]:
        if isinstance(performance.error, LeaseLost):  # it may have been cancelled from outside
            with suppress(StoreError):
                if (stored := await self._read_header()) is not None:
                    return stored
        result = performance.result()
        result.duration += self._elapsed
        self.data = performance.data
        if performance.error is not None:
            return result
        if status == "paused":
            result.status, result.output = "paused", None
            result.pending = performance.frame._run.pending
        elif self.parent_id is None and _carries_its_type(performance.output):
            result.output = performance.output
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
