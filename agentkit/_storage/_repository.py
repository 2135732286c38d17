"""Stored runs. This is the only code that writes run headers and the index of open runs."""

import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress

from agentkit._ports._store import (
    Append,
    Check,
    Delete,
    Entry,
    Put,
    Store,
    Write,
    key_parts,
    store_key,
)
from agentkit._storage._headers import FINAL_STATUSES, RunHeader, RunStatus, StoredRun, is_header
from agentkit._storage._leases import Lease, Leases, lease_lost
from agentkit._storage._pending_items import PendingItems
from agentkit._storage._records import (
    Record,
    UsageTotals,
    child_totals,
    is_unfinished_child,
    questions_in,
    read_records,
)
from agentkit._storage._scanning import scan, scan_all, warn_skipped
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import Conflict, DamagedRecord, NotFound
from agentkit._values._result import CallRecord

CancelListener = Callable[[str, Exception], Awaitable[None]]


def run_key(run_id: str) -> str:
    """Return the key whose value is the run's header, and whose log is its journal."""
    return "run/" + store_key(run_id)


def _open_key(run_id: str) -> str:
    """Return the key that exists while the run is open, so that recovery reads no finished runs."""
    return "open/" + store_key(run_id)


class RunRepository:
    """Creates, updates, lists, cancels and deletes stored runs.

    A private store is in this process's memory, so no crash can leave it behind. The header of
    a new run is therefore not written to it until somebody looks, or the attempt ends.

    Args:
        store: Where the runs are kept.
        leases: The leases of this runtime. A run's header is changed only under the run's lease,
            except by `cancel`.
        private: Whether the store is private to this runtime.
        keep_runs: How many finished runs a private store keeps.
    """

    def __init__(self, store: Store, leases: Leases, *, private: bool, keep_runs: int) -> None:
        self.pending_items = PendingItems(store)
        self._store = store
        self._leases = leases
        self._private = private
        self._keep_runs = keep_runs
        self._cancel_listeners: list[CancelListener] = []
        # These three are used only on a private store.
        self._unwritten: dict[str, RunHeader] = {}
        self._finished: deque[tuple[str, Sequence[str]]] = deque()  # with their items' ids
        self._erase_with_run: dict[str, list[Sequence[Write]]] = {}

    # Beginning and ending an attempt

    async def create(self, run_id: str, header: RunHeader, *, is_new_id: bool) -> Lease | None:
        """Store a new run and take its lease. Return None if the id is in use.

        `is_new_id` says that the id was generated just now, so no stored run can have it.
        """
        key = run_key(run_id)
        if self._private and is_new_id and (lease := self._leases.acquire_locally(key)):
            self._unwritten[run_id] = header
            return lease
        return await self._leases.acquire_if_free(key, _creation(run_id, header))

    async def reopen(
        self, run_id: str, header: RunHeader, lease: Lease, *, exists: bool
    ) -> dict[str, Record]:
        """Store a run as running under a lease that was just taken, and return its journal."""
        writes = [Put(run_key(run_id), header)] if exists else _creation(run_id, header)
        try:
            await self._store.commit([lease.still_held(), *writes])
        except Conflict as conflict:
            raise lease_lost(conflict.key) from None
        return await read_records(self._store, run_key(run_id))

    async def end_attempt(
        self,
        run_id: str,
        header: RunHeader,
        lease: Lease,
        records: Sequence[tuple[str, Record]],
        writes: Sequence[Write],
    ) -> None:
        """Store the header, the last records and `writes`, and release the lease, in one commit."""
        key, is_open = run_key(run_id), header["status"] not in FINAL_STATUSES
        is_indexed = self._unwritten.pop(run_id, None) is None
        last: list[Write] = [Append(key, [records]), *writes] if records else [*writes]
        if is_open and not is_indexed:
            last.append(Put(_open_key(run_id), run_id))
        elif is_indexed and not is_open:
            last.append(Delete(_open_key(run_id)))
        await self._leases.release(lease, [*last, Put(key, header)])

    # Reading

    async def find_header(self, run_id: str) -> RunHeader | None:
        """Return a run's header, or None if there is no such run."""
        entry = await self._get(run_id)
        return None if entry is None else _header_in(entry)

    async def get_header(self, run_id: str) -> RunHeader:
        """Return a run's header, or raise `NotFound`."""
        if (header := await self.find_header(run_id)) is None:
            raise NotFound(f"There is no run {run_id!r} on this store.")
        return header

    async def load(self, run_id: str, header: RunHeader) -> StoredRun:
        """Read a run's journal, with the totals of its unfinished child runs brought up to date."""
        records = await read_records(self._store, run_key(run_id))
        for record in records.values():
            if is_unfinished_child(record):
                record.update(await self.read_child_totals(record))
        return StoredRun(run_id, header, records)

    async def read_child_totals(self, record: Record) -> Record:
        """Return what the child run of a record, and all of its descendants, have done so far."""
        header = await self.find_header(record["child"])
        if header is not None and not header.get("placeholder"):
            totals = UsageTotals.of((await self.load(record["child"], header)).records.values())
            return child_totals(totals.usage, totals.steps, totals.calls)
        totals = UsageTotals.of([record])
        if header is not None and record.get("taken"):
            # It was cancelled while it ran on another store, so it may have done anything.
            agent = record.get("to", "")
            totals.calls.append(CallRecord("a remote call", {}, status="unknown", agent=agent))
        return child_totals(totals.usage, totals.steps, totals.calls)

    async def newest(
        self, *, status: RunStatus | None, agent: str | None, limit: int | None
    ) -> list[tuple[str, RunHeader]]:
        """Return the ids and headers of the newest runs that match."""
        if status in ("running", "paused"):
            runs = self._filter(await self.open_runs(), status, agent)
            return _newest_first(runs)[:limit]
        found: list[tuple[str, RunHeader]] = []
        async for page in self._all_runs():
            found = _newest_first([*found, *self._filter(page, status, agent)])[:limit]
        return found

    async def open_runs(self) -> list[tuple[str, RunHeader]]:
        """Return the runs in the index of open runs, skipping damaged ones with a warning.

        That includes any cancelled run whose cancellation was interrupted.
        """
        await self._write_unwritten()
        runs = []
        for mark in await scan_all(self._store, "open/"):
            try:
                if (header := await self.find_header(run_id := _id_in(mark))) is not None:
                    runs.append((run_id, header))
            except DamagedRecord as error:
                warn_skipped(error)
        return runs

    async def _all_runs(self) -> AsyncIterator[list[tuple[str, RunHeader]]]:
        await self._write_unwritten()
        async for entries in scan(self._store, "run/"):
            page = []
            for entry in entries:
                try:
                    page.append((_id_in(entry), _header_in(entry)))
                except DamagedRecord as error:
                    warn_skipped(error)
            yield page

    @staticmethod
    def _filter(
        runs: Iterable[tuple[str, RunHeader]], status: RunStatus | None, agent: str | None
    ) -> list[tuple[str, RunHeader]]:
        return [
            (run_id, header)
            for run_id, header in runs
            if status in (None, header["status"]) and agent in (None, header["agent"])
        ]

    async def _get(self, run_id: str) -> Entry | None:
        if (header := self._unwritten.pop(run_id, None)) is not None:
            await self._store.commit(_creation(run_id, header))
        return await self._store.get(run_key(run_id))

    async def _write_unwritten(self) -> None:
        for run_id in list(self._unwritten):
            await self._get(run_id)

    # Cancelling

    def add_cancel_listener(self, listener: CancelListener) -> None:
        """Have `listener` called with the id of each run that `cancel` ends, and the error."""
        self._cancel_listeners.append(listener)

    async def cancel(
        self,
        run_id: str,
        error: Exception,
        *,
        placeholder: RunHeader | None = None,
        conditions: Sequence[Check] = (),
    ) -> bool:
        """End a run and all of its descendants, and take their leases away from their owners.

        That takes several commits. The run stays in the index of open runs until the last of
        them, so if this is interrupted, calling it again finishes the job.

        Args:
            run_id: The run to cancel. If its header is damaged, the header is replaced.
            error: Why it was cancelled.
            placeholder: The header to store if the run does not exist yet, so that it never begins.
            conditions: Leases that the caller must still hold.

        Returns:
            False if the run had already ended, or does not exist.

        Raises:
            LeaseLost: One of the `conditions` failed.
        """
        header, has_ended_now = await self._store_as_cancelled(
            run_id, error, placeholder, conditions
        )
        if header is None or header["status"] != "cancelled":
            return False
        if has_ended_now or await self._store.get(_open_key(run_id)):
            await self._finish_cancelling(run_id, header)
        return has_ended_now

    async def cancel_child(
        self, parent_id: str, record: Record, error: Exception, conditions: Sequence[Check] = ()
    ) -> None:
        """Cancel the child run of a record, whose task may still be waiting in a mailbox."""
        placeholder = _placeholder(record.get("to", ""), "The task was cancelled before it began.")
        placeholder["parent"] = parent_id
        await self.cancel(record["child"], error, placeholder=placeholder, conditions=conditions)

    async def _store_as_cancelled(
        self,
        run_id: str,
        error: Exception,
        placeholder: RunHeader | None,
        conditions: Sequence[Check],
    ) -> tuple[RunHeader | None, bool]:
        key = run_key(run_id)
        while True:
            version: int | None
            try:
                entry = await self._get(run_id)
                header = placeholder if entry is None else _header_in(entry)
                version = 0 if entry is None else entry.version
            except DamagedRecord:
                header, version = _placeholder("", "The run's header was damaged."), None
            if header is None or header["status"] in FINAL_STATUSES:
                return header, False
            header = header.copy()
            header["status"], header["updated"] = "cancelled", time.time()
            header["end"] = {"error": dump_error(error)}
            ending = Put(key, header, expect=version)
            try:
                await self._store.commit([*conditions, ending, Delete("lease/" + key)])
            except Conflict as conflict:
                if conflict.key != key:
                    raise lease_lost(conflict.key) from None
            else:
                return header, True

    async def _finish_cancelling(self, run_id: str, header: RunHeader) -> None:
        """Cancel the run's children, withdraw its questions, and remove it from the index."""
        error = load_error(header["end"]["error"])
        records = await self._readable_records(run_id)
        if records is None:  # the journal is damaged, so search for what belongs to the run
            items = [i.id for i in await self.pending_items.unanswered() if i.run_id == run_id]
            open_runs = await self.open_runs()
            records = [{"child": child} for child, h in open_runs if h.get("parent") == run_id]
        else:
            items = [item.id for item in questions_in(records)]
        for record in records:
            if is_unfinished_child(record):
                await self.cancel_child(run_id, record, error)
        withdrawals = map(self.pending_items.withdraw, items)
        await self._store.commit([*withdrawals, Delete(_open_key(run_id))])
        if not self._leases.is_held_here(run_key(run_id)):  # otherwise its attempt does this
            await self.note_finished(run_id, items)
        for listener in self._cancel_listeners:
            await listener(run_id, error)

    async def _readable_records(self, run_id: str) -> list[Record] | None:
        """Return a run's records, or None if its journal is damaged."""
        try:
            return [*(await read_records(self._store, run_key(run_id))).values()]
        except DamagedRecord:
            return None

    # Deleting

    async def prune(self, ended_before: float) -> int:
        """Delete the runs that ended before a time, and return how many there were."""
        count = 0
        async for page in self._all_runs():
            for run_id, header in page:
                if header["status"] not in FINAL_STATUSES or header["updated"] > ended_before:
                    continue
                if await self._is_needed_by_open_run(header):
                    continue
                if header["status"] == "cancelled" and await self._store.get(_open_key(run_id)):
                    await self._finish_cancelling(run_id, header)
                items = questions_in(await self._readable_records(run_id) or ())
                await self._erase(run_id, [item.id for item in items])
                count += 1
        return count

    async def _is_needed_by_open_run(self, header: RunHeader) -> bool:
        """If the run were gone, a replay of the run that started it would start it again."""
        if (starter_id := header.get("parent") or header.get("cause")) is None:
            return False
        try:
            starter = await self.find_header(starter_id)
        except DamagedRecord:
            return True
        return starter is not None and starter["status"] not in FINAL_STATUSES

    def erase_with_run(self, run_id: str, deletions: Sequence[Write]) -> None:
        """Commit `deletions`, unless they conflict, when a private store forgets this run."""
        if self._private:
            self._erase_with_run.setdefault(run_id, []).append(deletions)

    async def note_finished(self, run_id: str, item_ids: Sequence[str]) -> None:
        """Note that a run has ended. A private store then forgets its oldest finished run."""
        if not self._private:
            return
        self._finished.append((run_id, item_ids))
        if len(self._finished) > self._keep_runs:
            oldest_id, oldest_items = self._finished.popleft()
            await self._erase(oldest_id, oldest_items)
            for deletions in self._erase_with_run.pop(oldest_id, ()):
                with suppress(Conflict):  # the data has been used since, so it stays
                    await self._store.commit(deletions)

    async def _erase(self, run_id: str, item_ids: Iterable[str]) -> None:
        writes: list[Write] = [Delete(run_key(run_id))]
        for item_id in item_ids:
            writes += self.pending_items.erase(item_id)
        await self._store.commit(writes)


def _creation(run_id: str, header: RunHeader) -> list[Put]:
    return [Put(run_key(run_id), header, expect=0), Put(_open_key(run_id), run_id)]


def _placeholder(agent: str, description: str) -> RunHeader:
    return RunHeader(
        agent=agent,
        task={"prompt": description},
        terms={},
        status="running",
        started=time.time(),
        placeholder=True,
    )


def _id_in(entry: Entry) -> str:
    return key_parts(entry.key)[1] or ""


def _header_in(entry: Entry) -> RunHeader:
    if not is_header(entry.value):
        raise DamagedRecord(entry.key, "it is not the header of a run")
    header: RunHeader = entry.value
    return header


def _newest_first(runs: list[tuple[str, RunHeader]]) -> list[tuple[str, RunHeader]]:
    return sorted(runs, key=lambda run: -run[1]["started"])
