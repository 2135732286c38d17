"""The store that lives in the process."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from agentkit._ports._store import Append, Delete, Entry, Put, Write
from agentkit._values._errors import Conflict

_ABSENT = (b"", 0)


class MemoryStore:
    """A `Store` in this process's memory: `memory://`. It never suspends its caller."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[bytes, int]] = {}
        self._logs: dict[str, list[bytes]] = {}
        self._revision = 0
        # Keys are sorted only when listed, and by namespace, so that the churn of run records
        # costs a listing of memories nothing.
        self._sorted: dict[str, list[str]] = {}
        self._spaces: dict[str, set[str]] = {}

    async def get(self, key: str) -> Entry | None:
        found = self._values.get(key)
        return None if found is None else Entry.decode(key, *found)

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        space, slash, _ = prefix.partition("/")
        if not slash:
            keys = sorted(self._values)
        elif not (keys := self._sorted.get(space, [])):
            keys = self._sorted[space] = sorted(self._spaces.get(space, ()))
        at = max(bisect_left(keys, prefix), 0 if after is None else bisect_right(keys, after))
        end = len(keys) if limit is None else min(len(keys), at + limit)
        entries = []
        while at < end and keys[at].startswith(prefix):
            entries.append(Entry.decode(keys[at], *self._values[keys[at]]))
            at += 1
        return entries

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        items = self._logs.get(key, ())[start : None if limit is None else start + limit]
        return [json.loads(item) for item in items]

    async def commit(self, writes: Sequence[Write]) -> int:
        values, logs = self._values, self._logs
        for write in writes:
            if write.expect is not None:
                if type(write) is Append:
                    found = len(logs.get(write.key, ()))
                else:
                    found = values.get(write.key, _ABSENT)[1]
                if found != write.expect:
                    raise Conflict(write.key)
        revision = self._revision = self._revision + 1
        for write in writes:
            key = write.key
            if type(write) is Put:
                if key not in values:
                    self._index(key)
                values[key] = (write.data, revision)
            elif type(write) is Append:
                logs.setdefault(key, []).extend(write.data)
            elif type(write) is Delete:
                logs.pop(key, None)
                if values.pop(key, None) is not None:
                    self._unindex(key)
        return revision

    async def aclose(self) -> None:
        """There is nothing to release, and the data stays."""

    def _index(self, key: str) -> None:
        space = key.partition("/")[0]
        if (keys := self._spaces.get(space)) is None:
            keys = self._spaces[space] = set()
        keys.add(key)
        if ordered := self._sorted.get(space):
            ordered.insert(bisect_left(ordered, key), key)

    def _unindex(self, key: str) -> None:
        space = key.partition("/")[0]
        self._spaces[space].discard(key)
        if ordered := self._sorted.get(space):
            del ordered[bisect_left(ordered, key)]
