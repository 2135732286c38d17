"""A run's journal records what the run did, so that a replay need not do it again.

A record's key is the path of a scope, followed by a name and the number of earlier uses of that
name in the scope, as in `/helper:1f..#0/pay:9c..#0`.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import Any

import anyio

from agentkit._ports._store import Append, Check, Store, Write
from agentkit._storage._event_log import EventLog
from agentkit._storage._headers import RunHeader, run_key
from agentkit._storage._leases import Lease, lease_lost
from agentkit._storage._records import Record, is_unfinished_child, read_records
from agentkit._storage._repository import Claim, RunRepository
from agentkit._values._errors import Conflict, DataError, StoreError
from agentkit._values._pending import Pending

MAX_RECORDS = 250_000
MAX_BYTES = 256 * 1024 * 1024


def journal_too_large() -> DataError:
    return DataError(
        f"The run's journal is past its limit of {MAX_RECORDS:,} records or 256 MiB. "
        "Split the work into several runs."
    )


class Journal:
    """The records that one attempt at a run writes, and those that it has yet to replay.

    Args:
        store: Where the journal is kept.
        run_id: The run that it belongs to.
        durable: False on a private store. No crash can leave that store behind, so records
            stay queued until somebody looks at the run, or the attempt ends.
    """

    def __init__(self, store: Store, run_id: str, *, durable: bool) -> None:
        self._store = store
        self._key = run_key(run_id)
        self._durable = durable
        self._leases: list[Lease] = []  # the run's own comes first
        self._commit_lock: anyio.Lock | None = None
        self._room = MAX_RECORDS  # how many records may be queued
        self._size_in_bytes = 0
        self.is_full = False
        """Whether the journal is past its limit of records or bytes."""
        self.needs_flush = False
        """Whether there are queued records that must be stored before the run goes on."""
        self.has_unreplayed = False
        """Whether any record, optional or not, has yet to be replayed."""
        self.has_failure = False
        """Whether any work of the run has failed, in this attempt or an earlier one."""
        self.events: EventLog | None = None
        """If the run records its events, they are stored with each commit of records."""
        # Writing
        self._queued: list[tuple[str, Record]] = []
        self._notes: list[Any] = []
        """The four arguments of each `add_note`, end to end. Tuples would burden the collector."""
        self._queued_charges: dict[str, Sequence[Write]] = {}  # by the key of their record
        self._unconfirmed_charges: dict[str, Sequence[Write]] = {}
        """The charges of a commit that is under way, or that failed and may have been made."""
        self._queued_usage: list[tuple[str, Write]] = []  # each with the key of its record
        self._unfinished_children: dict[str, Record] = {}
        # Replaying
        self._required: dict[str, Record] = {}
        self._held: list[tuple[str, Record, Sequence[Write], list[Write]]] = []
        self._optional: dict[str, Record] = {}
        self._positions: dict[str, int] = {}
        self._sorted_keys: list[str] = []
        self._active_scopes: dict[str, list[tuple[int, str]]] = {}
        """For each, a heap of the positions and keys of the required records that it owns. The
        heap may also hold records that have since been replayed, or passed to an inner scope."""

    def begin(self, lease: Lease, records: dict[str, Record]) -> None:
        """Start the attempt, under the run's lease, with the records of earlier attempts."""
        self._leases.append(lease)
        if not records:
            return
        self._room -= len(records)
        self._required = OrderedDict()  # its first key is quick to find after many deletions
        self.has_unreplayed = True
        self._sorted_keys = sorted(records)
        for position, (key, record) in enumerate(records.items()):
            self._positions[key] = position
            (self._optional if record.get("optional") else self._required)[key] = record
            if is_unfinished_child(record):
                self._unfinished_children[key] = record
            if "error" in record or "raised" in record:
                self.has_failure = True
        self._active_scopes[""] = [(self._positions[key], key) for key in self._required]

    # Replaying

    @property
    def unreplayed_count(self) -> int:
        """How many records the replay must still reach. Optional records do not count."""
        return len(self._required)

    def peek(self, key: str) -> Record | None:
        """Return the unreplayed record with this key, if there is one."""
        return self._required.get(key, self._optional.get(key))

    def take(self, key: str) -> Record | None:
        """Return the unreplayed record with this key, if there is one, and mark it as replayed."""
        record = (self._required if key in self._required else self._optional).pop(key, None)
        self.has_unreplayed = bool(self._required or self._optional)
        if self._held and not self._required:
            self.release_held()
        return record

    def take_under(self, path: str, *, but: str | None = None) -> dict[str, Record]:
        """Take the unreplayed records inside a scope, in the order in which they were written.

        Those inside the scope `but` are left.
        """
        keys = sorted(self._keys_under(path), key=self._positions.__getitem__)
        if but is not None:
            keys = [key for key in keys if not f"{key}/".startswith(f"{but}/")]
        return {key: record for key in keys if (record := self.take(key)) is not None}

    def had_record(self, key: str) -> bool:
        """Return whether an earlier attempt left a record with exactly this key."""
        return key in self._positions

    def has_records_for(self, key: str) -> bool:
        """Return whether an earlier attempt recorded anything at this key or under it."""
        return key in self._positions or bool(self._keys_under(key))

    def _keys_under(self, path: str) -> list[str]:
        keys = self._sorted_keys  # "0" is the character after "/"
        return keys[bisect_left(keys, path + "/") : bisect_left(keys, path + "0")]

    def enter_scope(self, path: str) -> None:
        """Note that code is running in a scope, and will replay that scope's records itself."""
        if self._required:
            self._active_scopes[path] = sorted(self._required_under(path))

    def leave_scope(self, path: str) -> None:
        if path and path in self._active_scopes:
            for position, key in self._active_scopes.pop(path):
                if key in self._required:
                    heappush(self._active_scopes[self._owner_of(key)], (position, key))

    def _required_under(self, path: str) -> list[tuple[int, str]]:
        keys = self._keys_under(path)
        return [(self._positions[key], key) for key in keys if key in self._required]

    def first_skipped(self, path: str) -> str | None:
        """Return the key of a record that code in the scope `path` should have reached by now.

        Records in another active scope belong to a concurrent branch, so they do not count.
        """
        candidates = [self.next_in_scope(path)]
        while path:
            path = self._owner_of(path)
            candidates.append(self.next_in_scope(path))
        return min(filter(None, candidates), key=self._positions.__getitem__, default=None)

    def next_in_scope(self, path: str) -> str | None:
        """Return the key of the next record that code in the scope `path` itself must reach."""
        heap = self._active_scopes.get(path)
        while heap:
            key = heap[0][1]
            if key in self._required and self._owner_of(key) == path:
                return key
            heappop(heap)
        return None

    def _owner_of(self, key: str) -> str:
        """Return the innermost active scope that a record lies in."""
        owner = key.rpartition("/")[0]
        while owner and owner not in self._active_scopes:
            owner = owner.rpartition("/")[0]
        return owner

    def first_unreplayed(self, path: str = "") -> str | None:
        """Return the key of the first record inside a scope that the replay must still reach."""
        return min(required)[1] if (required := self._required_under(path)) else None

    def has_unreplayed_wait(self) -> bool:
        """Return whether the replay has yet to reach a wait or a child run that is still open."""
        return any(
            ("wait" in record and "signal" not in record) or is_unfinished_child(record)
            for record in self._required.values()
        )

    # Writing

    @property
    def has_unwritten_charges(self) -> bool:
        return bool(self._queued_charges or self._unconfirmed_charges)

    @property
    def unfinished_children(self) -> list[Record]:
        """The records of the child runs that were started and whose end has not been recorded."""
        return [*self._unfinished_children.values()]

    def add(self, key: str, fields: Record) -> None:
        """Queue fields for a record. They must be JSON data that nobody changes afterwards."""
        if self._notes:
            self._queue_notes()
        self._queued.append((key, fields))
        if self._durable:
            self.needs_flush = True
        if len(self._queued) > self._room:
            self.is_full = True
        if "end" in fields:
            self._unfinished_children.pop(key, None)
        elif "child" in fields:
            self._unfinished_children[key] = fields
        elif "error" in fields or "raised" in fields:
            self.has_failure = True

    def add_note(self, path: str, name: str, occurrence: int, value: object) -> bool:
        """Keep a value that only a replay needs, or return False if there is no room for it.

        It is queued with the next record or commit. If the run completes first, it is dropped.
        """
        if len(self._queued) >= self._room:
            return False
        self._room -= 1
        self._notes += path, name, occurrence, value
        if self._durable:
            self.needs_flush = True
        return True

    def _queue_notes(self) -> None:
        notes, self._notes = self._notes, []
        for start in range(0, len(notes), 4):
            path, name, occurrence, value = notes[start : start + 4]
            self._queued.append((f"{path}/{name}#{occurrence}", {"value": value}))
            self._room += 1  # it counts as queued from now on

    def hold(self, key: str, fields: Record) -> None:
        """Keep back a record that changed code has made in the middle of a replay.

        It is stored only if the replay goes on to match, so a blocked run's journal is unchanged.
        Its charges and its usage are kept back with it.
        """
        usage = [entry for each, entry in self._queued_usage if each == key]
        self._queued_usage = [each for each in self._queued_usage if each[0] != key]
        self._held.append((key, fields, self._queued_charges.pop(key, ()), usage))

    def release_held(self) -> None:
        """Queue the records that were kept back."""
        held, self._held = self._held, []
        for key, fields, charges, usage in held:
            self.add(key, fields)
            if charges:
                self.add_charges(key, charges)
            self._queued_usage += [(key, entry) for entry in usage]

    def add_charges(self, key: str, charges: Sequence[Write]) -> None:
        """Queue charges to keyed budgets, to be written exactly once, with the record `key`."""
        self._queued_charges[key] = charges
        self.needs_flush = True

    def add_usage(self, key: str, entry: Write) -> None:
        """Queue an entry of the usage log, to be written with the record `key`."""
        self._queued_usage.append((key, entry))

    def require_lease(self, lease: Lease) -> None:
        """Make every commit from now on fail if `lease` has been lost."""
        self._leases.append(lease)

    def stop_requiring_lease(self, lease: Lease) -> None:
        self._leases.remove(lease)

    def ownership(self) -> list[Check]:
        """Return conditions that fail a commit if another process has taken over the run."""
        return [self._leases[0].still_held()] if self._durable else []

    async def check_ownership(self) -> None:
        """Raise `LeaseLost` if another process has taken over the run."""
        await self._commit_if_owner([])

    async def commit(
        self, writes: Sequence[Write] = (), record: tuple[str, Record] | None = None
    ) -> int:
        """Store the queued records, `record` and `writes` together, and return the revision.

        If it fails, the queued records are still queued, and `record` is dropped.

        Raises:
            Conflict: An expectation of `writes` failed.
            LeaseLost: The run no longer holds one of its leases.
            StoreError: The store failed, and the commit may or may not have been made.
        """
        if not self._durable:
            if not writes or self._queued_charges:
                return await self._commit(writes, record)
            revision = await self._store.commit(writes)
            if record is not None:
                self.add(*record)
            return revision
        # A record must not reach the store before an earlier one that it depends on.
        if self._commit_lock is None:
            self._commit_lock = anyio.Lock(fast_acquire=True)
        with anyio.CancelScope(shield=True):
            async with self._commit_lock:
                revision = await self._commit(writes, record)
        return revision

    async def close(
        self,
        repository: RunRepository,
        claim: Claim,
        header: RunHeader,
        withdrawn_items: Sequence[Pending],
    ) -> None:
        """Store the queued records with the run's last commit, which releases its lease."""
        events, self.events = self.events, None
        if events is not None and self._commit_lock is not None:
            with anyio.CancelScope(shield=True):
                async with self._commit_lock:
                    pass  # a commit of events, in a task of its own, may have been under way
        if self._notes and header["status"] != "completed":
            self._queue_notes()
        if self._unconfirmed_charges:
            try:
                with anyio.CancelScope(shield=True):
                    await self._confirm_charges()
            except StoreError:
                # A record must not be stored without its charge, and later records depend on it.
                # So everything that is still queued is dropped, as it would be in a crash.
                self._queued, self._queued_charges, self._queued_usage, events = [], {}, [], None
        writes: list[Write] = []
        for charges in self._queued_charges.values():
            writes += charges
        for _, entry in self._queued_usage:
            writes.append(entry)
        for item in withdrawn_items:
            writes += repository.pending_items.withdraw(item)
        writes += () if events is None else events.writes()
        queued, self._queued = self._queued, []
        await repository.end_attempt(claim, header, queued, writes)
        if events is not None:
            events.note_commit(was_made=True)

    async def _commit(self, writes: Sequence[Write], record: tuple[str, Record] | None) -> int:
        events = self.events
        if self._notes:
            self._queue_notes()
        if not (self._queued or record or writes or (events is not None and events.has_unstored)):
            return 0
        if self._unconfirmed_charges:
            await self._confirm_charges()
        queued, self._queued = self._queued, []
        charges, self._queued_charges = self._queued_charges, {}
        usage, self._queued_usage = self._queued_usage, []
        batch = queued if record is None else [*queued, record]
        append = Append(self._key, [batch])
        event_writes = [] if events is None else events.writes()
        self._unconfirmed_charges = charges
        try:
            own: list[Write] = [append] if batch or not event_writes else []
            own += [write for each in charges.values() for write in each]
            revision = await self._commit_if_owner(
                [*own, *(entry for _, entry in usage), *event_writes, *writes]
            )
        except BaseException as error:
            if events is not None:
                events.note_commit(was_made=False)
            # Writing a record twice is harmless, but writing a charge twice is not.
            self._queued[:0] = queued
            self._queued_usage += usage
            if isinstance(error, Conflict):
                self._queued_charges |= charges
                self._unconfirmed_charges = {}
            raise
        self._unconfirmed_charges = {}
        if events is not None and event_writes:
            events.note_commit(was_made=True)
        self._room -= len(batch)
        self._size_in_bytes += len(append.data[0])
        self.is_full |= self._room < 0 or self._size_in_bytes > MAX_BYTES
        unstored = (self._queued or self._notes) if self._durable else self._queued_charges
        self.needs_flush = bool(unstored)
        return revision

    async def _confirm_charges(self) -> None:
        """Find out whether a failed commit was made, and queue its charges again if it was not."""
        await self._commit_if_owner([])  # wait for that commit, in case it is still under way
        stored = await read_records(self._store, self._key)
        for key, charges in self._unconfirmed_charges.items():
            if key not in stored:
                self._queued_charges[key] = charges
        self._unconfirmed_charges.clear()

    async def _commit_if_owner(self, writes: Sequence[Write]) -> int:
        if not self._durable:
            return await self._store.commit(writes)
        conditions = [lease.still_held() for lease in self._leases]
        try:
            return await self._store.commit([*conditions, *writes])
        except Conflict as conflict:
            if any(conflict.key == condition.key for condition in conditions):
                raise lease_lost(conflict.key) from None
            raise
