"""A store that keeps its data in a SQLite file."""

import math
import os
import sqlite3
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import Any, Literal

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit._backends._sqlite_database import Import, decompress, error_code
from agentkit._backends._sqlite_thread import Commit, DatabaseThread, Query
from agentkit._ports._store import Entry, Write, decode_record
from agentkit._values._durations import in_seconds
from agentkit._values._errors import StoreError, UsageError
from agentkit._values._json import to_json

# Another program may have replaced the data with text or a number, hence the casts.
_SELECT_ENTRIES = "SELECT key, CAST(data AS BLOB), version FROM entries"
_SELECT_ITEMS = "SELECT CAST(data AS BLOB) FROM items"
_LOG_KEYS_PER_QUERY = 1000
_HINTS = {
    sqlite3.SQLITE_NOTADB: "It is not a SQLite database. Name another file.",
    sqlite3.SQLITE_FULL: "The disk is full, so nothing was written. Free some space and try again.",
    sqlite3.SQLITE_IOERR: "Check whether the disk is full, or a quota is used up.",
    sqlite3.SQLITE_CORRUPT: "The file is damaged. Restore it from a backup, or name another file.",
    sqlite3.SQLITE_READONLY: "Check that the file and its folder can be written.",
    sqlite3.SQLITE_BUSY: "Another process keeps it locked. Nothing was written.",
    sqlite3.SQLITE_CANTOPEN: "Check that its folder exists and can be written.",
}


class SQLiteStore:
    """A `Store` in one file, which several processes on one machine can share.

    The file is created and opened on first use. The store keeps working in a forked child.

    Args:
        path: The database file. Its folder must exist.
        synchronous: With `"full"`, a commit survives a power cut. With `"normal"`, commits are
            faster, but only survive the death of the process.
        timeout: The seconds for which a commit waits while another process holds the write lock.
            It then raises `StoreError`. Reads do not wait for that lock.

    Raises:
        UsageError: `synchronous` or `timeout` is not valid.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        synchronous: Literal["full", "normal"] = "full",
        timeout: float | timedelta = 5.0,
    ) -> None:
        if synchronous not in ("full", "normal"):
            raise UsageError(f"synchronous must be 'full' or 'normal', but got {synchronous!r}.")
        timeout = in_seconds(timeout)
        if not 0 <= timeout < math.inf:
            raise UsageError(f"timeout must be zero or more seconds, but got {timeout!r}.")
        self.path = os.path.abspath(os.path.expanduser(path))
        self._thread = DatabaseThread(self.path, synchronous, timeout)

    async def get(self, key: str) -> Entry | None:
        """Return the value under `key`, or None. See `Store.get`."""
        rows = await self._select(f"{_SELECT_ENTRIES} WHERE key = ?", key)
        return _decode_entry(*rows[0]) if rows else None

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        """Return the values whose keys start with `prefix`. See `Store.list`."""
        rows = await self._select(
            f"{_SELECT_ENTRIES} WHERE key >= ? AND key < CAST(? AS TEXT) ORDER BY key LIMIT ?",
            prefix if after is None else max(prefix, after + "\0"),
            prefix.encode() + b"\xff",  # No UTF-8 text contains this byte, so it sorts last.
            -1 if limit is None else limit,
        )
        return [_decode_entry(*row) for row in rows]

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        """Return the items of the log under `key`. See `Store.read`."""
        rows = await self._select(
            f"{_SELECT_ITEMS} WHERE key = ? AND position >= ? ORDER BY position LIMIT ?",
            key,
            start,
            -1 if limit is None else limit,
        )
        return [decode_record(key, decompress(key, data)) for (data,) in rows]

    async def commit(self, writes: Sequence[Write]) -> int:
        """Apply all the writes or none, and return the revision. See `Store.commit`."""
        await checkpoint_if_cancelled()
        # Once the commit is on its way, the caller must learn whether it was made.
        with anyio.CancelScope(shield=True):
            revision: int = await self._run(Commit(writes))
        return revision

    async def now(self) -> float:
        """Return the time by SQLite's clock, in seconds since the epoch."""
        rows = await self._select("SELECT (julianday('now') - julianday('1970-01-01')) * 86400")
        return float(rows[0][0])

    async def log_keys(self) -> AsyncIterator[str]:
        """Yield the key of every log, in no particular order. See `Store`."""
        first = ""
        while rows := await self._select(
            "SELECT DISTINCT key FROM items WHERE key >= ? ORDER BY key LIMIT ?",
            first,
            _LOG_KEYS_PER_QUERY,
        ):
            for (key,) in rows:
                yield key
            first = rows[-1][0] + "\0"

    async def import_entries(self, entries: Sequence[Entry], *, revision: int) -> None:
        """Write values with the versions that another store gave them.

        Args:
            entries: The values to write, in one step and unconditionally.
            revision: The other store's latest revision. Later commits get higher ones.
        """
        rows = [(entry.key, entry.version, to_json(entry.value)) for entry in entries]
        await self._run(Commit(Import(rows, revision)))

    async def aclose(self) -> None:
        """Wait for the commits in progress, then close the file. Any later call reopens it."""
        with anyio.CancelScope(shield=True):
            await self._thread.stop()

    async def _select(self, sql: str, *parameters: object) -> Any:
        return await self._run(Query(sql, parameters))

    async def _run(self, job: Query | Commit) -> Any:
        self._thread.submit(job)
        outcome = await job.outcome()
        if isinstance(outcome, sqlite3.Error):
            hint = _HINTS.get(error_code(outcome), "")
            message = f"The store {self.path} failed: {outcome}. {hint}"
            raise StoreError(message.strip()) from outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _decode_entry(key: str, data: bytes, version: int) -> Entry:
    return Entry.decode(key, decompress(key, data), version)
