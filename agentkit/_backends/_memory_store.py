"""A store that keeps its data in the process's memory."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import AsyncIterator, Sequence
from typing import Any

from agentkit._ports._store import Append, Delete, Entry, Put, Write, decode_record
from agentkit._values._errors import Conflict
from agentkit._values._json import to_json


class MemoryStore:
    """A `Store` in this process's memory. Its URL is `memory://`.

    Its methods never suspend the calling task.
    """

    def __init__(self) -> None:
        self._values: dict[str, tuple[bytes, int]] = {}  # The JSON text and the version.
        self._logs: dict[str, list[bytes]] = {}
        self._revision = 0
        # The sorted keys of each namespace, which is the part of a key before the first slash.
        # A namespace is indexed when it is first listed, so writes to the others stay cheap.
        self._sorted_keys: dict[str, list[str]] = {}

    async def get(self, key: str) -> Entry | None:
        """Return the value under `key`, or None. See `Store.get`."""
        stored = self._values.get(key)
        return None if stored is None else Entry.decode(key, *stored)

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        """Return the values whose keys start with `prefix`. See `Store.list`."""
        keys = self._keys_to_search(prefix)
        start = max(bisect_left(keys, prefix), 0 if after is None else bisect_right(keys, after))
        stop = len(keys) if limit is None else min(len(keys), start + limit)
        entries = []
        for position in range(start, stop):
            key = keys[position]
            if not key.startswith(prefix):
                break
            entries.append(Entry.decode(key, *self._values[key]))
        return entries

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        """Return the items of the log under `key`. See `Store.read`."""
        items = self._logs.get(key, ())[start : None if limit is None else start + limit]
        return [decode_record(key, item) for item in items]

    async def commit(self, writes: Sequence[Write]) -> int:
        """Apply all the writes or none, and return the revision. See `Store.commit`."""
        values, logs = self._values, self._logs
        for write in writes:
            if write.expect is None:
                continue
            if isinstance(write, Append):
                found = len(logs.get(write.key, ()))
            else:
                found = values[write.key][1] if write.key in values else 0
            if found != write.expect:
                raise Conflict(write.key)

        self._revision += 1
        for write in writes:
            key = write.key
            if isinstance(write, Put):
                if self._sorted_keys and key not in values:
                    self._add_to_index(key)
                values[key] = (write.data, self._revision)
            elif isinstance(write, Append):
                if write.data:
                    logs.setdefault(key, []).extend(write.data)
            elif isinstance(write, Delete):
                logs.pop(key, None)
                if values.pop(key, None) is not None and self._sorted_keys:
                    self._remove_from_index(key)
        return self._revision

    async def log_keys(self) -> AsyncIterator[str]:
        """Yield the key of every log, in no particular order. See `Store`."""
        for key in [*self._logs]:
            yield key

    async def import_entries(self, entries: Sequence[Entry], *, revision: int) -> None:
        """Write values with the versions that another store gave them.

        Args:
            entries: The values to write, in one step and unconditionally.
            revision: The other store's latest revision. Later commits get higher ones.
        """
        encoded = {entry.key: (to_json(entry.value), entry.version) for entry in entries}
        for key in encoded.keys() - self._values.keys():
            self._add_to_index(key)
        self._values |= encoded
        self._revision = max(self._revision, revision)

    async def aclose(self) -> None:
        """Do nothing, since this store has no connections. The data stays."""

    def _keys_to_search(self, prefix: str) -> Sequence[str]:
        """Return a sorted list of keys that includes all those that start with `prefix`."""
        namespace, slash, _ = prefix.partition("/")
        if not slash:
            return sorted(self._values)
        if namespace not in self._sorted_keys:
            keys = (key for key in self._values if key.partition("/")[0] == namespace)
            self._sorted_keys[namespace] = sorted(keys)
        return self._sorted_keys[namespace]

    def _add_to_index(self, key: str) -> None:
        keys = self._sorted_keys.get(key.partition("/")[0])
        if keys is not None:
            insort(keys, key)

    def _remove_from_index(self, key: str) -> None:
        keys = self._sorted_keys.get(key.partition("/")[0])
        if keys is not None:
            del keys[bisect_left(keys, key)]
