"""A root run as the store has it: claiming its id, and reading and writing its header."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import anyio

from agentkit._calls._state import RunState
from agentkit._calls._terms import Terms
from agentkit._journal._headers import (
    FINAL,
    Header,
    RunStatus,
    cancel_tree,
    open_key,
    run_key,
    stored_result,
)
from agentkit._journal._journal import Record, read_records
from agentkit._journal._lease import Lease, lost
from agentkit._ports._store import Check, Delete, Put, Write, store_key
from agentkit._runs._core import Core
from agentkit._runs._performance import Performance, typed_output
from agentkit._values._errors import Conflict, RunCancelled, RunConflict, StoreError
from agentkit._values._json import new_id
from agentkit._values._result import Result
from agentkit._values._task import Task
from agentkit._values._trust import Trust, lowest_trust

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent


class StoredRun:
    """The half of `Run` that deals with the store."""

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
        self.run_id = run_id or new_id()
        self.trust: Trust = "trusted"
        self.parent_id: str | None = None
        self.cause_id: str | None = None
        self.owned = False
        """The runtime owns it, so a cancellation from outside is a shutdown, and it can go on."""
        self.auto_resume = False
        self.resuming = False
        self.on_recorded: Callable[[], None] | None = None
        self.state: RunState | None = None
        self._named = run_id is not None
        self._key = run_key(self.run_id)
        self._header: Header | None = None  # None until the store has it
        self._started = time.time()
        self._elapsed = 0.0
        if terms.session_id is None:
            terms.session_id = new_id()
        self._first = terms.dump()

    async def publish(self) -> None:
        """Let readers of a private store see the run as it stands."""
        if self.state is not None and self.core.private:
            await self.state.commit(self._opening() if self._header is None else ())

    async def _claim(self, wait: bool) -> tuple[Lease, dict[str, Record]] | Result[Any]:
        """The run's lease and its records so far, or its result if it is over."""
        core, key = self.core, self._key
        if not self.resuming and (lease := await self._open()) is not None:
            return lease, {}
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
        return lease, records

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
        if isinstance(self.terms.model, str):
            header["model"] = self.terms.model
        if self.parent_id is not None:
            header["parent"] = self.parent_id
        if self.cause_id is not None:
            header["cause"] = self.cause_id
        if self.auto_resume:
            header["auto"] = True
        if self.agent._agentkit.remote:
            header["remote"] = True
        return header

    def _opening(self) -> list[Write]:
        self._header = self._new_header()
        return [Put(self._key, self._header, expect=0), Put(open_key(self.run_id), self.run_id)]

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
            model = self.terms.model = self.terms.model or header.get("model")
            header["model"] = model if isinstance(model, str) else None
            self.trust = lowest_trust(self.trust, header.get("trust", "trusted"))
            self.auto_resume = header.get("auto", False)
            self._started = header["started"]
            writes.append(Put(self._key, header | {"status": "running", "updated": time.time()}))
        try:
            await store.commit(writes)
        except Conflict as conflict:
            raise lost(conflict.key) from None
        return await read_records(store, self._key)

    def _closing(self, performance: Performance, status: RunStatus) -> list[Write]:
        """The writes that say how the attempt ended."""
        state, opened = performance.frame._run, self._header is not None
        header = self._new_header() if self._header is None else self._header.copy()
        header["status"], header["updated"] = status, time.time()
        header["elapsed"] = self._elapsed + performance.duration
        writes = state.journal.unwritten()
        if status in FINAL:
            header["end"] = performance.outcome()
            settled: Iterable[str] = state.asked
            if opened:
                writes.append(Delete(open_key(self.run_id)))
        else:
            header["pending"] = [item.id for item in state.pending]
            settled = set(state.withdrawn).difference(header["pending"])
            if not opened:
                writes.append(Put(open_key(self.run_id), self.run_id))
        for item in settled:
            writes.append(Delete(store_key("pending", item)))
        writes.append(Put(self._key, header))
        return writes
