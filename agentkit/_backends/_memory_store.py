"""The store that lives in the process."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from agentkit._ports._store import Append, Delete, Entry, Put, Write, decode_record
from agentkit._values._errors import Conflict

_ABSENT = (b"", 0)
_EMPTY: Mapping[str, tuple[bytes, int]] = {}


class MemoryStore:
    """A `Store` in this process's memory: `memory://`. It never suspends its caller."""

    def __init__(self) -> None:
        # Values are kept by namespace, and a namespace is sorted only once it has been listed,
        # so that the churn of run records costs a listing of memories nothing.
        self._spaces: defaultdict[str, dict[str, tuple[bytes, int]]] = defaultdict(dict)
        self._sorted: dict[str, list[str]] = {}
        self._logs: dict[str, list[bytes]] = {}
        self._revision = 0

    async def get(self, key: str) -> Entry | None:
        found = self._find(key)
        return None if found is _ABSENT else Entry.decode(key, *found)

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        space, slash, _ = prefix.partition("/")
        if not slash:
            keys = sorted(key for values in self._spaces.values() for key in values)
        elif not (keys := self._sorted.get(space, [])):
            keys = self._sorted[space] = sorted(self._spaces.get(space, ()))
        at = max(bisect_left(keys, prefix), 0 if after is None else bisect_right(keys, after))
        end = len(keys) if limit is None else min(len(keys), at + limit)
        entries = []
        while at < end and keys[at].startswith(prefix):
            entries.append(Entry.decode(keys[at], *self._find(keys[at])))
            at += 1
        return entries

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        items = self._logs.get(key, ())[start : None if limit is None else start + limit]
        return [decode_record(key, item) for item in items]

    async def commit(self, writes: Sequence[Write]) -> int:
        logs = self._logs
        for write in writes:
            if (expect := write.expect) is not None:
                key = write.key
                found = len(logs.get(key, ())) if type(write) is Append else self._find(key)[1]
                if found != expect:
                    raise Conflict(key)
        revision = self._revision = self._revision + 1
        for write in writes:
            if type(write) is Append:
                if write.key in logs:
                    logs[write.key] += write.data
                elif write.data:
                    logs[write.key] = write.data.copy()
                continue
            space = (key := write.key).partition("/")[0]
            values, ordered = self._spaces[space], self._sorted.get(space)
            if type(write) is Put:
                if ordered and key not in values:
                    insort(ordered, key)
                values[key] = (write.data, revision)
            elif type(write) is Delete:
                logs.pop(key, None)
                if values.pop(key, None) and ordered:
                    del ordered[bisect_left(ordered, key)]
        return revision

    async def aclose(self) -> None:
        """There is nothing to release, and the data stays."""

    def _find(self, key: str) -> tuple[bytes, int]:
        return self._spaces.get(key.partition("/")[0], _EMPTY).get(key, _ABSENT)
