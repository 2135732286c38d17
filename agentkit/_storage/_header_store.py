"""Reading run headers, and making the writes that change one together with its index entries."""

from typing import NamedTuple

import anyio

from agentkit._ports._store import Check, Delete, Entry, Put, Store, Write, key_parts, store_key
from agentkit._storage._format import check_format, upgrade
from agentkit._storage._headers import (
    FINAL_STATUSES,
    RunHeader,
    WakeReason,
    header_in,
    run_key,
)
from agentkit._storage._index import index_changes, index_entries
from agentkit._storage._liveness import StoreClock
from agentkit._storage._scanning import Cursor
from agentkit._values._errors import NotFound


class StoredHeader(NamedTuple):
    """A header as it was read, with the version that a conditional change must expect."""

    run_id: str
    header: RunHeader
    version: int


def open_key(run_id: str) -> str:
    """Return the key that exists while the run is open, so that recovery reads no finished runs."""
    return "open/" + store_key(run_id)


class HeaderStore:
    """The headers of stored runs.

    A private store is in this process's memory, so no crash can leave it behind. The header of a
    new run is therefore not written to it until somebody looks, or the attempt ends. Its listings
    are not indexed until somebody first asks for one.

    Args:
        store: Where the runs are kept.
        clock: The store's clock.
        private: Whether the store is private to this runtime.
    """

    def __init__(self, store: Store, clock: StoreClock, *, private: bool) -> None:
        self.is_current = private
        """Whether the store is known to have this release's format."""
        self.has_listings = not private
        """Whether the listings are indexed."""
        self._store = store
        self._clock = clock
        self._private = private
        self._upgrading: anyio.Lock | None = None
        self._unwritten: dict[str, RunHeader] = {}

    # The format

    async def check_format(self) -> None:
        """Raise `StoreError` if a newer release has written the store. This writes nothing."""
        self.is_current = self.is_current or await check_format(self._store)

    async def make_current(self) -> None:
        """Upgrade the store if an earlier release wrote it. Call this before any write."""
        if not self.is_current:
            self._upgrading = self._upgrading or anyio.Lock(fast_acquire=True)
            async with self._upgrading:
                if not self.is_current:
                    await upgrade(self._store)
                    self.is_current = True

    async def prepare_listings(self) -> None:
        """Make sure that the indexes cover every run."""
        await self.make_current()
        await self.write_postponed()
        if not self.has_listings:
            self.has_listings = True
            async for entry in Cursor(self._store, "run/"):
                await self._store.commit(self._listing_entries(entry))

    # Reading

    async def find(self, run_id: str) -> StoredHeader | None:
        """Return a run's header, or None if there is no such run."""
        if (header := self._unwritten.pop(run_id, None)) is not None:
            await self._store.commit(self.creation(run_id, header))
        entry = await self._store.get(run_key(run_id))
        return None if entry is None else StoredHeader(run_id, header_in(entry), entry.version)

    async def get(self, run_id: str) -> StoredHeader:
        """Return a run's header, or raise `NotFound`."""
        if (stored := await self.find(run_id)) is None:
            raise NotFound(f"There is no run {run_id!r} on this store.")
        return stored

    async def get_root(self, run_id: str) -> StoredHeader:
        """Return the header of a run's root, or of the first run on the way there that ended."""
        stored = await self.get(run_id)
        while "parent" in stored.header and stored.header["status"] not in FINAL_STATUSES:
            stored = await self.get(stored.header["parent"])
        return stored

    async def latest_retry(self, stored: StoredHeader) -> StoredHeader:
        """Return the header of a run's latest retry, or its own if it has none."""
        while "retried_as" in stored.header:
            if (later := await self.find(stored.header["retried_as"])) is None:
                break
            stored = later
        return stored

    # Writing

    def postpone_creation(self, run_id: str, header: RunHeader) -> None:
        """Keep a new run's header out of a private store until it is needed there."""
        self._unwritten[run_id] = header

    async def write_postponed(self) -> None:
        for run_id in list(self._unwritten):
            await self.find(run_id)

    def cancel_postponed_creation(self, run_id: str) -> bool:
        """Return whether the header was never written, in which case the caller must write it."""
        return self._unwritten.pop(run_id, None) is not None

    def creation(self, run_id: str, header: RunHeader) -> list[Write]:
        """Return the writes that store a new open run. They conflict if its id is in use."""
        return [*self.change(run_id, None, header, expect=0), Put(open_key(run_id), run_id)]

    def change(
        self, run_id: str, old: RunHeader | None, new: RunHeader, *, expect: int | None = None
    ) -> list[Write]:
        """Return the writes that replace a header, provided that it has the version `expect`."""
        writes: list[Write] = [Put(run_key(run_id), new, expect=expect)]
        if self.has_listings or not new.keys().isdisjoint(("pending", "queue", "schedule")):
            writes += index_changes(self._entries(run_id, old), self._entries(run_id, new))
        return writes

    def deletion(self, run_id: str, header: RunHeader | None) -> list[Write]:
        """Return the writes that remove a finished run's header and journal."""
        return [Delete(run_key(run_id)), *map(Delete, self._entries(run_id, header))]

    async def waking(self, stored: StoredHeader, reason: WakeReason) -> list[Write]:
        """Return the writes that tell an open run that something has happened.

        A paused run becomes due. A running one finds the note when it pauses, and is due at once.
        The writes conflict if the run has changed since `stored` was read, so no news is lost.
        """
        run_id, header, version = stored
        now, wake = await self._clock.wall_time(), header.get("wake", {})
        if reason in wake and wake[reason] <= now:
            return [Check(run_key(run_id), expect=version)]
        woken = header.copy()
        woken["wake"] = {**wake, reason: now}
        return self.change(run_id, header, woken, expect=version)

    def _entries(self, run_id: str, header: RunHeader | None) -> dict[str, object]:
        if header is None:
            return {}
        return index_entries(run_id, header, listings=self.has_listings, endings=not self._private)

    def _listing_entries(self, entry: Entry) -> list[Write]:
        run_id = id_in(entry)
        others = index_entries(run_id, entry.value, listings=False, endings=False)
        return index_changes(others, self._entries(run_id, entry.value))


def id_in(entry: Entry) -> str:
    """Return the id of the run that a header or an entry under `open/` belongs to."""
    return key_parts(entry.key)[1] or ""
