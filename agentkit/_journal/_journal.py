"""A run's journal: what it did, by key, so that a replay need not do it again.

A key is the path of a scope, then a name and its occurrence: `/helper:1f..#0/tool:pay:9c..#0`.
The stored log is a list of batches of `[key, fields]`, and a later batch adds fields to a key.
"""

from bisect import bisect_left
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any

import anyio

from agentkit._journal._lease import Lease, lost
from agentkit._ports._store import Append, Check, Store, Write
from agentkit._values._errors import Conflict, DataError

MAX_RECORDS = 250_000
MAX_JOURNAL_BYTES = 256 * 1024 * 1024
Record = dict[str, Any]
NOTHING: dict[str, Any] = {}
"""Shared by the runs that replay nothing, so nothing may be added to it."""


async def read_records(store: Store, key: str) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for batch in await store.read(key):
        for name, fields in batch:
            records.setdefault(name, {}).update(fields)
    return records


def too_large() -> DataError:
    return DataError(
        f"The run's journal is past its limit of {MAX_RECORDS:,} records or 256 MiB. "
        "Split the work into several runs."
    )


def _ordered(records: dict[str, Record]) -> tuple[dict[str, int], list[str]]:
    return {key: at for at, key in enumerate(records)}, sorted(records)


_NO_ORDER = _ordered({})


class Journal:
    """The records of one attempt at a run, and those of earlier attempts that await replay."""

    __slots__ = (
        "_bytes",
        "_key",
        "_lock",
        "_order",
        "_store",
        "durable",
        "earlier",
        "fences",
        "open_scopes",
        "queued",
        "room",
    )

    def __init__(
        self, store: Store, key: str, lease: Lease, earlier: dict[str, Record], durable: bool
    ) -> None:
        self._store = store
        self._key = key
        self.queued: list[tuple[str, Record]] = []
        self._lock: anyio.Lock | None = None
        self._order = _ordered(earlier) if earlier else _NO_ORDER
        self._bytes = 0
        self.room = MAX_RECORDS - len(earlier)
        """How many records may be queued before the run is past its limits."""
        self.durable = durable
        """False on a private memory store. No crash can leave that behind, so its records are
        written with the run's next write, or when the run pauses or ends."""
        self.earlier = earlier
        self.fences = [lease]
        self.open_scopes: dict[str, None] = {} if earlier else NOTHING

    def add(self, key: str, fields: Record) -> None:
        """Queue a record of JSON data, which nobody may change afterwards."""
        self.queued.append((key, fields))

    def take_under(self, scope: str) -> list[Record]:
        """Consume the records inside a scope that will not run again, in the order written."""
        position, keys = self._order
        inside = keys[bisect_left(keys, scope + "/") : bisect_left(keys, scope + "0")]
        inside.sort(key=position.__getitem__)
        return [record for key in inside if (record := self.earlier.pop(key, None)) is not None]

    def skipped(self, scope: str) -> Iterator[str]:
        """Recorded keys that code in `scope` should have reached by now.

        Records inside another open scope belong to a concurrent branch, and are its concern.
        """
        for key in self.earlier:
            owner = key.rpartition("/")[0]
            while owner and owner not in self.open_scopes:
                owner = owner.rpartition("/")[0]
            if scope == owner or scope.startswith(owner + "/"):
                yield key

    def commit(
        self, writes: Sequence[Write] = (), also: tuple[str, Record] | None = None
    ) -> Awaitable[int]:
        """Write the queued records, `also` and `writes` at once, if the run's leases still hold.

        After a `Conflict` on `writes` the queued records are still queued, and `also` is gone.
        """
        return (self._commit_in_order if self.durable else self._commit)(writes, also)

    async def _commit_in_order(
        self, writes: Sequence[Write], also: tuple[str, Record] | None
    ) -> int:
        """A later record must not reach the store before one that it depends on."""
        if self._lock is None:
            self._lock = anyio.Lock(fast_acquire=True)
        with anyio.CancelScope(shield=True):
            async with self._lock:
                revision = await self._commit(writes, also)
        return revision

    def unwritten(self) -> list[Write]:
        """The queued records as a write, for the commit that ends the attempt."""
        batch, self.queued = self.queued, []
        return [Append(self._key, (batch,))] if batch else []

    async def _commit(self, writes: Sequence[Write], also: tuple[str, Record] | None) -> int:
        queued = self.queued
        if not (queued or also or writes):
            return 0
        batch = queued if also is None else [*queued, also]
        append = Append(self._key, (batch,))
        fences = (
            [Check(each.key, expect=each.version) for each in self.fences] if self.durable else ()
        )
        self.queued = []
        try:
            revision = await self._store.commit([*fences, append, *writes])
        except BaseException as error:
            self.queued[:0] = queued
            if isinstance(error, Conflict) and any(error.key == fence.key for fence in fences):
                raise lost(error.key) from None
            raise
        self._bytes += len(append.data[0])
        self.room = self.room - len(batch) if self._bytes <= MAX_JOURNAL_BYTES else -1
        return revision
