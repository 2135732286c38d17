"""The store in a SQLite file."""

import math
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit._backends._thread import OwnThread
from agentkit._ports._store import Append, Delete, Entry, Put, Write, decode_record
from agentkit._values._errors import Conflict, DamagedRecord, StoreError, UsageError

T = TypeVar("T")
APPLICATION_ID = 0x41474B54  # "AGKT"
_PLAIN_BYTES = 256  # longer JSON is stored compressed
_GROUP = 255  # commits that may join another, which bounds how long other processes wait

MIGRATIONS: Sequence[Sequence[str]] = (
    (
        "CREATE TABLE entries (key TEXT PRIMARY KEY, version INTEGER NOT NULL, data BLOB NOT NULL)",
        "CREATE TABLE items (key TEXT NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,"
        " PRIMARY KEY (key, position))",
        "CREATE TABLE revision (value INTEGER NOT NULL)",
        "INSERT INTO revision VALUES (0)",
    ),
)
"""Step n takes a file from format n to n + 1. Add a step; never change one."""

_LENGTH = "SELECT coalesce(max(position) + 1, 0) FROM items WHERE key = ?"
_APPEND = f"INSERT INTO items VALUES (?, ({_LENGTH}), ?)"
_HINTS = {
    sqlite3.SQLITE_NOTADB: "It is not a SQLite database. Name another file.",
    sqlite3.SQLITE_FULL: "The disk is full. Nothing was written; free some space and run again.",
    sqlite3.SQLITE_IOERR: "Check whether the disk is full, or a quota is used up.",
    sqlite3.SQLITE_CORRUPT: "The file is damaged. Restore it from a backup, or name another.",
    sqlite3.SQLITE_READONLY: "Check that it and its folder can be written.",
    sqlite3.SQLITE_BUSY: "Another process keeps it locked. Nothing was written.",
    sqlite3.SQLITE_CANTOPEN: "Check that its folder exists and can be written.",
}


@dataclass(slots=True, eq=False)
class _Commit:
    writes: Sequence[Write]
    alone: bool = False
    outcome: int | str | None = None
    """Its revision, or the key on which it conflicts."""


class SQLiteStore:
    """A `Store` in one file, which several processes on one machine can share.

    With `synchronous="full"` a commit survives a power cut. `"normal"` is faster, and survives
    only the death of the process. `timeout` is how long to wait for another writer's lock.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        synchronous: Literal["full", "normal"] = "full",
        timeout: float = 5.0,
    ) -> None:
        if synchronous not in ("full", "normal"):
            raise UsageError(f"synchronous is 'full' or 'normal', not {synchronous!r}.")
        if not 0 <= timeout < math.inf:
            raise UsageError(f"timeout is a number of seconds from 0 up, not {timeout!r}.")
        self.path = os.path.abspath(os.path.expanduser(path))
        self._synchronous = synchronous
        self._timeout = timeout
        self._db: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._waiting: list[_Commit] = []  # any thread adds; only the lock's holder removes
        # Its own thread, so that sync tools which fill the shared one cannot starve the journal.
        self._thread = OwnThread("agentkit-sqlite")

    async def get(self, key: str) -> Entry | None:
        rows = await self._select(
            "SELECT key, CAST(data AS BLOB), version FROM entries WHERE key = ?", key
        )
        return _entry(*rows[0]) if rows else None

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        rows = await self._select(
            "SELECT key, CAST(data AS BLOB), version FROM entries"
            " WHERE key >= ? AND key < CAST(? AS TEXT) ORDER BY key LIMIT ?",
            prefix if after is None else max(prefix, after + "\0"),
            prefix.encode() + b"\xff",
            -1 if limit is None else limit,
        )
        return [_entry(*row) for row in rows]

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        rows = await self._select(
            "SELECT CAST(data AS BLOB) FROM items"
            " WHERE key = ? AND position >= ? ORDER BY position LIMIT ?",
            key,
            start,
            -1 if limit is None else limit,
        )
        return [decode_record(key, _unpacked(key, data)) for (data,) in rows]

    async def commit(self, writes: Sequence[Write]) -> int:
        await checkpoint_if_cancelled()
        self._waiting.append(commit := _Commit(writes))
        with anyio.CancelScope(shield=True):  # the caller must learn whether it was made
            revision = await self._in_thread(lambda: self._commit(commit))
        return revision

    async def now(self) -> float:
        """Return the time by SQLite's clock, in seconds since the epoch."""
        rows = await self._select("SELECT (julianday('now') - julianday('1970-01-01')) * 86400")
        return float(rows[0][0])

    async def aclose(self) -> None:
        def close() -> None:
            with self._lock:
                if self._db is not None:
                    self._db.close()
                    self._db = None

        with anyio.CancelScope(shield=True):
            await self._thread.run(close)
        self._thread = OwnThread("agentkit-sqlite")  # the old one ends once its jobs are done

    async def _select(self, query: str, *values: object) -> Sequence[Any]:
        return await self._in_thread(lambda: self._connection().execute(query, values).fetchall())

    async def _in_thread(self, work: Callable[[], T]) -> T:
        def job() -> T:
            with self._lock:
                return work()

        try:
            return await self._thread.run(job)
        except sqlite3.Error as error:
            hint = _HINTS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, "")
            raise StoreError(f"The store {self.path} failed: {error}. {hint}".strip()) from error

    def _commit(self, own: _Commit) -> int:
        """The commits that wait share a transaction, and so a sync, with the first of them."""
        if own.outcome is None:
            self._waiting.remove(own)
            others = [] if own.alone else self._waiting[:_GROUP]
            db = _transaction(self._connection())
            try:
                _settle(db, [own, *others])
                del self._waiting[: len(others)]
            except Exception:
                if not others:
                    raise
                for other in others:  # the fault may be that of any one
                    other.alone = True
                _settle(_transaction(db), [own])
        if isinstance(own.outcome, int):
            return own.outcome
        raise Conflict(own.outcome or "")

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self._db = self._connect()
        return self._db

    def _connect(self) -> sqlite3.Connection:
        # SQLite takes a file of one byte for an empty database, and would write over it.
        if os.path.isfile(self.path) and os.path.getsize(self.path) == 1:
            raise StoreError(f"{self.path} is not a SQLite database. Name another file.")
        db = sqlite3.connect(
            self.path, timeout=self._timeout, isolation_level=None, check_same_thread=False
        )
        try:
            # Whose file it is must be known before anything, even its journal mode, is changed.
            if self._format(db) < len(MIGRATIONS):
                with _transaction(db):
                    for step in MIGRATIONS[self._format(db) :]:
                        for statement in step:
                            db.execute(statement)
                    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
            self._enter_wal(db)
            db.execute(f"PRAGMA synchronous = {self._synchronous}")
        except BaseException:
            db.close()
            raise
        return db

    def _enter_wal(self, db: sqlite3.Connection) -> None:
        """SQLite does not wait for the lock that this needs, and processes may start together."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _format(self, db: sqlite3.Connection) -> int:
        owner, version, tables = db.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchall()[0]
        if owner != APPLICATION_ID and (owner or version or tables):
            raise StoreError(f"{self.path} is another program's database. Name another file.")
        if version > len(MIGRATIONS):
            raise StoreError(
                f"{self.path} has format {version}, and this agentkit reads up to "
                f"{len(MIGRATIONS)}. Upgrade agentkit."
            )
        return int(version)


def _packed(data: bytes) -> bytes:
    return zlib.compress(data, 1) if len(data) > _PLAIN_BYTES else data


def _unpacked(key: str, data: bytes) -> bytes:
    """What zlib writes begins with an x, and no JSON does."""
    try:
        return zlib.decompress(data) if data[:1] == b"x" else data
    except zlib.error as error:
        raise DamagedRecord(key, f"it cannot be decompressed ({error})") from None


def _entry(key: str, data: bytes, version: int) -> Entry:
    return Entry.decode(key, _unpacked(key, data), version)


def _transaction(db: sqlite3.Connection) -> sqlite3.Connection:
    db.execute("BEGIN IMMEDIATE")
    return db


def _length(db: sqlite3.Connection, key: str) -> int:
    return int(db.execute(_LENGTH, (key,)).fetchone()[0])


def _version(db: sqlite3.Connection, key: str) -> int:
    row = db.execute("SELECT version FROM entries WHERE key = ?", (key,)).fetchone()
    return int(row[0]) if row else 0


def _settle(db: sqlite3.Connection, commits: Sequence[_Commit]) -> None:
    """Make the commits in the open transaction, and end it. Only then do they have outcomes."""
    outcomes: list[int | str] = []
    with db:
        before = revision = int(db.execute("SELECT value FROM revision").fetchone()[0])
        for commit in commits:
            if (contended := _contended(db, commit.writes)) is None:
                revision = _apply(db, commit.writes, revision)
            outcomes.append(revision if contended is None else contended)
        if revision != before:
            db.execute("UPDATE revision SET value = ?", (revision,))
    for commit, outcome in zip(commits, outcomes, strict=True):
        commit.outcome = outcome


def _contended(db: sqlite3.Connection, writes: Sequence[Write]) -> str | None:
    for write in writes:
        measure = _length if isinstance(write, Append) else _version
        if write.expect is not None and measure(db, write.key) != write.expect:
            return write.key
    return None


def _apply(db: sqlite3.Connection, writes: Sequence[Write], before: int) -> int:
    revision = before
    for write in writes:
        key = write.key
        if isinstance(write, Put):
            revision = before + 1
            db.execute(
                "REPLACE INTO entries VALUES (?, ?, ?)", (key, revision, _packed(write.data))
            )
        elif isinstance(write, Append):
            for item in write.data:
                db.execute(_APPEND, (key, key, _packed(item)))
        elif isinstance(write, Delete):
            db.execute("DELETE FROM entries WHERE key = ?", (key,))
            db.execute("DELETE FROM items WHERE key = ?", (key,))
    return revision
