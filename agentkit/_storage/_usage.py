"""The record of what every model call and charge has used, which outlives the runs.

Each has an entry of its own under `usage/`, in order of time. It is stored in the same commit as
the call's journal record, so it is counted exactly once and conflicts with no other run.
"""

import operator
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, NamedTuple

from agentkit._ports._store import Delete, Put, Store
from agentkit._storage._index import time_key
from agentkit._storage._scanning import Cursor, scan
from agentkit._values._json import digest
from agentkit._values._owner import DataOwner
from agentkit._values._usage import Usage, load_usage

_PREFIX = "usage/"
_EXACT_ROWS = 10_000
_DAY = 86_400


class UsageRow(NamedTuple):
    """One call's usage. It is stored as a list."""

    at: float
    tenant_id: str | None
    user_id: str | None
    agent: str
    model: str | None
    usage: list[Any]


def usage_entry(row: UsageRow, call: list[object]) -> Put:
    """Return the write that counts a call. `call` is JSON data that identifies it."""
    return Put(f"{_PREFIX}{time_key(row.at)}-{digest(call)}", [*row])


class UsageLog:
    """Adds up the usage entries of a store.

    The runs on a private store give their rows to `add` instead of storing them. Only the latest
    of those are kept one by one, and older ones are added up by day, so that they stay small.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: deque[UsageRow] = deque()
        self._by_day: dict[tuple[Any, ...], list[Any]] = {}

    def add(self, row: UsageRow) -> None:
        self._latest.append(row)
        if len(self._latest) > _EXACT_ROWS:
            at, *labels, usage = self._latest.popleft()
            key = (at - at % _DAY, *labels)
            if (earlier := self._by_day.get(key)) is not None:
                usage = [*map(operator.add, earlier, usage)]
            self._by_day[key] = usage

    async def total(
        self, filters: Mapping[str, str | None], since: float | None, until: float | None
    ) -> Usage:
        """Add up the rows that match, from `since` up to but not including `until`."""
        wanted = {name: value for name, value in filters.items() if value is not None}
        total = Usage()
        async for row in self.rows(since, until):
            if all(getattr(row, name) == value for name, value in wanted.items()):
                total += load_usage(row.usage)
        return total

    async def rows(self, since: float | None, until: float | None) -> AsyncIterator[UsageRow]:
        """Yield the rows from `since` up to but not including `until`."""

        def is_in_time(row: UsageRow) -> bool:
            return (since is None or row.at >= since) and (until is None or row.at < until)

        for row in [*filter(is_in_time, self._rows_in_memory())]:
            yield row
        start = None if since is None else _PREFIX + time_key(since)
        async for entry in Cursor(self._store, _PREFIX, start):
            row = UsageRow(*entry.value)
            if until is not None and row.at > until + 1e-6:
                break
            if is_in_time(row):
                yield row

    async def erase(self, owner: DataOwner) -> None:
        self._latest = deque(row for row in self._latest if not owner.owns(*row[1:3]))
        self._by_day = {
            key: sums for key, sums in self._by_day.items() if not owner.owns(*key[1:3])
        }
        async for page in scan(self._store, _PREFIX):
            if writes := [Delete(entry.key) for entry in page if owner.owns(*entry.value[1:3])]:
                await self._store.commit(writes)

    def _rows_in_memory(self) -> Iterator[UsageRow]:
        for key, usage in self._by_day.items():
            yield UsageRow._make((*key, usage))
        yield from self._latest
