"""Stored runs: beginning and ending their attempts, and reading, cancelling and deleting them."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from agentkit._ports._store import Append, Check, Delete, Put, Store, Write, store_key
from agentkit._storage._event_log import delete_events
from agentkit._storage._files import FileStore, release_unstored
from agentkit._storage._header_store import HeaderStore, StoredHeader, id_in, open_key
from agentkit._storage._headers import (
    FINAL_STATUSES,
    RunHeader,
    StoredRun,
    as_undoing,
    header_in,
    once_prefix,
    run_key,
    signal_buffer,
    waits_in,
)
from agentkit._storage._index import INDEXES
from agentkit._storage._leases import Lease, Leases, lease_lost
from agentkit._storage._pending_items import PendingItems
from agentkit._storage._queues import Queues
from agentkit._storage._records import (
    Record,
    UsageTotals,
    child_totals,
    is_unfinished_child,
    questions_in,
    read_records,
)
from agentkit._storage._retries import find_run_to_continue
from agentkit._storage._scanning import Cursor, scan_all, warn_skipped
from agentkit._storage._schedules import Schedules
from agentkit._storage._signals import Signals
from agentkit._storage._undo import UNDO_PATH, due_scopes, has_work_to_undo, is_inside
from agentkit._storage._usage import UsageLog
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import Conflict, DamagedRecord, NotFound
from agentkit._values._pending import Pending
from agentkit._values._result import CallRecord

CancelListener = Callable[[str, Exception], Awaitable[None]]
_TIME_TO_STORE_RUN = 3600
CANCELLING = "cancelling/"
"""Has an entry for each cancelled run whose children and questions are not yet dealt with."""


class Claim(NamedTuple):
    """An attempt's hold on a run: the lease, and the header that the attempt stored under it."""

    lease: Lease
    stored: StoredHeader


class RunRepository:
    """Creates, updates, cancels and deletes stored runs, and holds the parts that go with them.

    Args:
        store: Where the runs are kept.
        leases: The leases of this runtime. A running run's header is changed only under the run's
            lease, except to cancel the run or to note that it has news.
        private: Whether the store is in this runtime's memory, where no other can reach it.
        keep_runs: How many finished runs a private store keeps.
    """

    def __init__(self, store: Store, leases: Leases, *, private: bool, keep_runs: int) -> None:
        self.headers = headers = HeaderStore(store, leases.clock, private=private)
        self.pending_items = PendingItems(store, headers, leases.clock)
        self.signals = Signals(store, headers, leases.clock)
        self.queues = Queues(store, headers, leases.clock)
        self.schedules = Schedules(store, headers, self.queues, leases.clock)
        self.usage = UsageLog(store)
        self.files = FileStore(store)
        self.has_files = False
        """Whether any run of this runtime has had a file."""
        self.has_events = False
        """Whether any run of this runtime has recorded its events."""
        self.has_once_claims = False
        """Whether any run of this runtime has called a tool that has `once`."""
        self._store = store
        self._leases = leases
        self._private = private
        self._keep_runs = keep_runs
        self._cancel_listeners: list[CancelListener] = []
        # These are used only on a private store.
        self._finished: OrderedDict[str, Sequence[Pending] | None] = OrderedDict()
        """The questions of each finished run, or None if the run has been deleted already."""
        self._finished_descendants: dict[str, dict[str, Sequence[Pending]]] = {}
        """For each open run, its finished descendants and their questions."""
        self._erase_with_run: dict[str, list[Sequence[Write]]] = {}

    # Beginning and ending an attempt

    async def create(self, run_id: str, header: RunHeader, *, is_new_id: bool) -> Claim | None:
        """Store a new run and take its lease. Return None if the id is in use.

        `is_new_id` says that the id was generated just now, so no stored run can have it.
        """
        key = run_key(run_id)
        if self._private and is_new_id and (lease := self._leases.acquire_locally(key)):
            self.headers.postpone_creation(run_id, header)
        else:
            lease = await self._leases.acquire_if_free(key, self.headers.creation(run_id, header))
        return None if lease is None else Claim(lease, StoredHeader(run_id, header, lease.version))

    async def create_queued(self, run_id: str, header: RunHeader) -> StoredHeader | None:
        """Store a new run at the end of its queue. Return None if the id is in use."""
        header = self.queues.join(header)
        try:
            version = await self._store.commit(self.headers.creation(run_id, header))
        except Conflict:
            return None
        return StoredHeader(run_id, header, version)

    async def reopen(
        self, run_id: str, old: StoredHeader | None, header: RunHeader, lease: Lease
    ) -> Claim | None:
        """Store a run as running under a lease that was just taken.

        Returns:
            None if its header is no longer `old`, in which case nothing was written.
        """
        if old is None:
            writes = self.headers.creation(run_id, header)
        else:
            writes = self.headers.change(run_id, old.header, header, expect=old.version)
        try:
            version = await self._store.commit([lease.still_held(), *writes])
        except Conflict as conflict:
            if conflict.key == lease.key:
                raise lease_lost(conflict.key) from None
            return None
        return Claim(lease, StoredHeader(run_id, header, version))

    async def end_attempt(
        self,
        claim: Claim,
        header: RunHeader,
        records: Sequence[tuple[str, Record]],
        writes: Sequence[Write],
    ) -> None:
        """Store the header, the last records and `writes`, and release the lease, in one commit."""
        headers, (run_id, _, version) = self.headers, claim.stored
        old: RunHeader | None = claim.stored.header
        is_open = header["status"] not in FINAL_STATUSES
        last: list[Write] = [Append(run_key(run_id), [records]), *writes] if records else [*writes]
        if headers.cancel_postponed_creation(run_id):
            old = None
            last += [Put(open_key(run_id), run_id)] if is_open else []
        else:
            last += [] if is_open else [Delete(open_key(run_id))]
            if "undoing" in claim.stored.header and not is_open:
                last.append(Delete(_cancelling_key(run_id)))  # it has finished that job too
            if self._private and (stored := await headers.find(run_id)) is not None:
                _, old, version = stored  # its leases have no versions to go by
                version = -1 if "wake" in old else version
        if header["status"] != "paused":
            await self._leases.release(claim.lease, last + headers.change(run_id, old, header))
            return
        # A signal or an answer that came during the attempt has changed the header's version.
        await self._leases.release(
            claim.lease,
            last + headers.change(run_id, old, header, expect=version),
            after_conflict=last + headers.change(run_id, old, self._due_at_once(header)),
        )

    def _due_at_once(self, header: RunHeader) -> RunHeader:
        due, now = header.copy(), self._leases.clock.estimate()
        due["wake"] = {**header.get("wake", {})}
        for wait in waits_in(header):
            if wait["kind"] != "timer":
                due["wake"]["answer" if wait["kind"] == "person" else "event"] = now
        return due

    # Reading

    async def find_header(self, run_id: str) -> RunHeader | None:
        """Return a run's header, or None if there is no such run."""
        stored = await self.headers.find(run_id)
        return None if stored is None else stored.header

    async def get_header(self, run_id: str) -> RunHeader:
        """Return a run's header, or raise `NotFound`."""
        return (await self.headers.get(run_id)).header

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
        # In a retry, a child that has not begun stands for the run that it was to continue.
        records: Iterable[Record] = [record]
        if earlier := await find_run_to_continue(self.headers, record.get("continues", ())):
            records = (await self.load(earlier.run_id, earlier.header)).records.values()
        totals = UsageTotals.of(records)
        if header is not None and record.get("taken"):
            # It was cancelled while it ran on another store, so it may have done anything.
            agent = record.get("to", "")
            totals.calls.append(CallRecord("a remote call", {}, status="unknown", agent=agent))
        return child_totals(totals.usage, totals.steps, totals.calls)

    async def is_undo_due(
        self, run_id: str, header: RunHeader, last_records: Mapping[str, Record] | None = None
    ) -> bool:
        """Return whether a run leaves calls to be undone, if it ends now with these records."""
        records = (await self.load(run_id, header)).records
        for key, fields in (last_records or {}).items():
            records.setdefault(key, {}).update(fields)
        return bool(await self.records_to_undo(records))

    async def records_to_undo(self, records: Mapping[str, Record]) -> dict[str, bool]:
        """Return the keys of the calls and child runs that have something due to be undone.

        A key has the value False if it is of a child run of which only a part is due.
        """
        paths, found = due_scopes(records), {}
        for key, record in records.items():
            if not has_work_to_undo(record):
                continue
            if is_inside(key, paths):
                found[key] = True
            elif (
                "child" in record
                and (child := await self.find_header(record["child"])) is not None
                and await self.is_undo_due(record["child"], child)
            ):
                found[key] = False
        return found

    async def open_runs(self) -> AsyncIterator[tuple[str, RunHeader]]:
        """Yield the runs in the index of open runs, skipping damaged ones with a warning.

        That includes any cancelled run whose cancellation was interrupted.
        """
        await self.headers.write_postponed()
        async for mark in Cursor(self._store, "open/"):
            try:
                if (header := await self.find_header(run_id := id_in(mark))) is not None:
                    yield run_id, header
            except DamagedRecord as error:
                warn_skipped(error)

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
        undo: bool = True,
    ) -> bool:
        """End a run and all of its descendants, and take their leases away from their owners.

        That takes several commits. The run stays in the index of open runs until the last of
        them, so if this is interrupted, calling it again finishes the job.

        Args:
            run_id: The run to cancel. If its header is damaged, the header is replaced.
            error: Why it was cancelled.
            placeholder: The header to store if the run does not exist yet, so that it never begins.
            conditions: Leases that the caller must still hold.
            undo: Whether a root run that has calls to undo stays open for that.

        Returns:
            False if the run had already ended, or does not exist.

        Raises:
            LeaseLost: One of the `conditions` failed.
        """
        header, has_ended_now = await self._store_as_cancelled(
            run_id, error, placeholder, conditions, undo=undo
        )
        if header is not None and (has_ended_now or await self._is_half_cancelled(run_id, header)):
            await self._finish_cancelling(run_id, header)
        return has_ended_now

    async def may_reopen(self, run_id: str, header: RunHeader) -> bool:
        """Return whether a header that says `cancelled` may yet be followed by undoing.

        Whether anything is left to undo is certain only once the descendants are cancelled too.
        """
        if header["status"] != "cancelled":
            return False
        is_unfinished = await self._store.get(_cancelling_key(run_id)) is not None
        return is_unfinished or await self.find_header(run_id) != header

    async def _is_half_cancelled(self, run_id: str, header: RunHeader) -> bool:
        if header["status"] == "cancelled" and await self._store.get(open_key(run_id)):
            return True  # this is the only sign that release 0.1 left
        is_cancelled = header.get("undoing", header["status"]) == "cancelled"
        return is_cancelled and await self._store.get(_cancelling_key(run_id)) is not None

    async def cancel_child(
        self, parent_id: str, record: Record, error: Exception, conditions: Sequence[Check] = ()
    ) -> None:
        """Cancel the child run of a record, whose task may still be waiting in a mailbox."""
        placeholder = self._placeholder(
            record.get("to", ""), "The task was cancelled before it began."
        )
        placeholder["parent"] = parent_id
        await self.cancel(record["child"], error, placeholder=placeholder, conditions=conditions)

    async def _store_as_cancelled(
        self,
        run_id: str,
        error: Exception,
        placeholder: RunHeader | None,
        conditions: Sequence[Check],
        *,
        undo: bool,
    ) -> tuple[RunHeader | None, bool]:
        key = run_key(run_id)
        await self.headers.make_current()
        while True:
            writes: list[Write] = [Delete("lease/" + key), Put(_cancelling_key(run_id), run_id)]
            version: int | None
            try:
                stored = await self.headers.find(run_id)
                old, version = (None, 0) if stored is None else stored[1:]
                header = old or placeholder
            except DamagedRecord:
                old, version = None, None
                header = self._placeholder("", "The run's header was damaged.")
                writes += await self._search_indexes(run_id)
            if header is None or header["status"] in FINAL_STATUSES:
                return header, False
            if undo and "undoing" in header:
                return header, False
            header = header.copy()
            header["status"], header["updated"] = "cancelled", self._leases.clock.estimate()
            header["end"] = {"error": dump_error(error)}
            header.pop("undoing", None)
            if not undo:
                header["erased"] = True
            elif old is not None and await self._needs_undoing(run_id, header):
                header = as_undoing(header, header["updated"])
            writes += self.headers.change(run_id, old, header, expect=version)
            try:
                await self._store.commit([*conditions, *writes])
            except Conflict as conflict:
                if conflict.key != key:
                    raise lease_lost(conflict.key) from None
            else:
                return header, True

    async def _needs_undoing(self, run_id: str, header: RunHeader) -> bool:
        if "parent" in header or "erased" in header:
            return False
        try:
            return await self.is_undo_due(run_id, header)
        except DamagedRecord:
            return False

    async def _search_indexes(self, run_id: str) -> list[Write]:
        """Return the deletions of a run's index entries, when its header cannot say which."""
        return [
            Delete(entry.key)
            for prefix in INDEXES
            async for entry in Cursor(self._store, prefix)
            if run_id == (entry.value.get("run") if isinstance(entry.value, dict) else entry.value)
        ]

    async def _finish_cancelling(self, run_id: str, header: RunHeader) -> None:
        """Cancel the run's children, withdraw its questions, and remove it from the index."""
        error = load_error(header["end"]["error"])
        records = await self._readable_records(run_id, but=UNDO_PATH if "undoing" in header else "")
        if records is None:  # the journal is damaged, so search for what belongs to the run
            items = await self.pending_items.unanswered({"run_id": run_id})
            records = [
                {"child": id_} async for id_, h in self.open_runs() if h.get("parent") == run_id
            ]
        else:
            items = questions_in(records)
        for record in records:
            if is_unfinished_child(record):
                await self.cancel_child(run_id, record, error)
        writes = [write for item in items for write in self.pending_items.withdraw(item)]
        writes.append(Delete(_cancelling_key(run_id)))
        may_undo = any("undo_scope" in record or "child" in record for record in records)
        is_open = "undoing" in header
        while True:
            with suppress(Conflict):
                last = [] if is_open else await self._closing(run_id, header, may_undo=may_undo)
                await self._store.commit([*writes, *last])
                is_open = not any(write.key == open_key(run_id) for write in last)
                break
        # If the lease is held here, the attempt does this.
        if not (is_open or self._leases.is_held_here(run_key(run_id))):
            await self.note_finished(run_id, items, header.get("parent"))
        for listener in self._cancel_listeners:
            await listener(run_id, error)

    async def _closing(self, run_id: str, header: RunHeader, *, may_undo: bool) -> list[Write]:
        """Return the writes that close a cancelled run, now that its journal can grow no more.

        If a call that must be undone began just before the cancellation, they reopen it instead.
        """
        if not (may_undo and await self._needs_undoing(run_id, header)):
            return [Delete(open_key(run_id)), *await self._waking_of_root(header)]
        _, current, version = await self.headers.get(run_id)
        if current["status"] != "cancelled":  # another process has done this
            return []
        undoing = as_undoing(current, self._leases.clock.estimate())
        return self.headers.change(run_id, current, undoing, expect=version)

    async def _waking_of_root(self, header: RunHeader) -> list[Write]:
        """If a cancelled child had paused its root, return the writes that let the root go on."""
        if "parent" not in header or not header.get("waits"):
            return []
        try:
            root = await self.headers.get_root(header["parent"])
        except (DamagedRecord, NotFound):
            return []
        if root.header["status"] != "paused":
            return []
        has_only_questions = all(wait["kind"] == "person" for wait in header["waits"])
        return await self.headers.waking(root, "answer" if has_only_questions else "event")

    async def finish_interrupted_cancellations(self) -> None:
        for entry in await scan_all(self._store, CANCELLING):
            if (header := await self.find_header(entry.value)) is not None:
                await self._finish_cancelling(entry.value, header)

    def _placeholder(self, agent: str, description: str) -> RunHeader:
        return RunHeader(
            agent=agent,
            task={"prompt": description},
            terms={},
            status="running",
            started=self._leases.clock.estimate(),
            placeholder=True,
        )

    async def _readable_records(self, run_id: str, *, but: str = "") -> list[Record] | None:
        """Return a run's records outside the scope `but`, or None if its journal is damaged."""
        try:
            records = await read_records(self._store, run_key(run_id))
        except DamagedRecord:
            return None
        return [record for key, record in records.items() if not (but and is_inside(key, [but]))]

    # Deleting

    async def prune(self, ended_before: float) -> int:
        """Delete the runs that ended before a time, and return how many there were."""
        await self.headers.make_current()
        count = 0
        async for entry in Cursor(self._store, "run/"):
            try:
                header = header_in(entry)
            except DamagedRecord as error:
                warn_skipped(error)
                continue
            has_ended = header["status"] in FINAL_STATUSES and header["updated"] <= ended_before
            if has_ended and not await self._is_still_needed(header, ended_before):
                await self.delete(id_in(entry), header)
                count += 1
        # A run keeps its files just before it is stored.
        before = min(ended_before, self._leases.clock.estimate() - _TIME_TO_STORE_RUN)
        await release_unstored(self._store, "run/", before=before)
        return count

    async def delete(self, run_id: str, header: RunHeader) -> None:
        """Delete a finished run, with its journal, questions, signals, events and files."""
        if await self._is_half_cancelled(run_id, header):
            await self._finish_cancelling(run_id, header)
        await self._delete(run_id, header, questions_in(await self._readable_records(run_id) or ()))
        if run_id in self._finished:
            self._finished[run_id] = None

    async def _is_still_needed(self, header: RunHeader, ended_before: float) -> bool:
        """Return whether a run that is open, or that can still be retried, needs this one.

        If it were gone, a replay of the run that started it would start it again. A retry also
        needs the runs before it, since signals are sent to the first one's id.
        """
        other_id = header.get("parent") or header.get("retried_as") or header.get("cause")
        try:
            if other_id is None or (other := await self.headers.find(other_id)) is None:
                return False
            latest = (await self.headers.latest_retry(other)).header
            # An open run may yet have to undo the calls of its finished descendants.
            is_needed_above = "parent" in latest and await self._is_still_needed(
                latest, ended_before
            )
        except DamagedRecord:
            return True
        can_be_retried = latest["status"] == "failed" and latest["updated"] > ended_before
        return is_needed_above or can_be_retried or latest["status"] not in FINAL_STATUSES

    def erase_with_run(self, run_id: str, deletions: Sequence[Write]) -> None:
        """Commit `deletions`, unless they conflict, when a private store forgets this run."""
        if self._private:
            self._erase_with_run.setdefault(run_id, []).append(deletions)

    async def note_finished(
        self, run_id: str, items: Sequence[Pending], parent_id: str | None
    ) -> None:
        """Note that a run has ended. A private store then forgets its oldest finished runs.

        A child run is kept while its caller is open, because the caller may still copy its events
        or undo its calls.
        """
        if not self._private:
            return
        finished = self._finished_descendants.pop(run_id, {})
        finished[run_id] = items
        if parent_id is not None and await self._is_open(parent_id):
            self._finished_descendants.setdefault(parent_id, {}).update(finished)
            return
        self._finished.pop(run_id, None)  # so that an id which is used again counts as new
        self._finished.update(finished)
        while len(self._finished) > self._keep_runs:
            await self._forget_oldest()

    async def _is_open(self, run_id: str) -> bool:
        header = await self.find_header(run_id)
        return header is not None and header["status"] not in FINAL_STATUSES

    async def _forget_oldest(self) -> None:
        oldest_id, oldest_items = self._finished.popitem(last=False)
        if oldest_items is not None:  # otherwise a new run may have taken the id
            has_more_keys = self.headers.has_listings or self.signals.has_stored
            has_more_keys |= self.has_events or self.has_once_claims
            header = await self.find_header(oldest_id) if has_more_keys else None
            await self._delete(oldest_id, header, oldest_items)
        for deletions in self._erase_with_run.pop(oldest_id, ()):
            with suppress(Conflict):  # the data has been used since, so it stays
                await self._store.commit(deletions)
                for deletion in deletions if self.has_files else ():
                    await self.files.release(deletion.key)

    async def _delete(
        self, run_id: str, header: RunHeader | None, items: Iterable[Pending]
    ) -> None:
        writes = self.headers.deletion(run_id, header)
        for item in items:
            writes += self.pending_items.erase(item)
        if header is not None:
            if "retried_as" not in header:  # otherwise these belong to the retry
                buffer = signal_buffer(run_id, header)
                writes += await self.signals.deletion(buffer)
                if "parent" not in header and (self.has_once_claims or not self._private):
                    claims = await scan_all(self._store, once_prefix(buffer))
                    writes += [Delete(entry.key) for entry in claims]
            # A placeholder can replace a damaged header, whose run may have recorded events.
            if header.get("events") or header.get("placeholder"):
                await delete_events(self._store, run_id)
        if self.has_files or not self._private:
            await self.files.release(run_key(run_id))
        await self._store.commit(writes)


def _cancelling_key(run_id: str) -> str:
    return CANCELLING + store_key(run_id)
