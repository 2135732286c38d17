"""The SQL behind `SQLiteStore`: the file's format, its queries and its transactions."""

import os
import sqlite3
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentkit._ports._store import Append, Delete, Put, Write
from agentkit._values._errors import Conflict, DamagedRecord, StoreError

APPLICATION_ID = 0x41474B54  # "AGKT"
MIGRATIONS: Sequence[Sequence[str]] = (
    (
        "CREATE TABLE entries (key TEXT PRIMARY KEY, version INTEGER NOT NULL, data BLOB NOT NULL)",
        "CREATE TABLE items (key TEXT NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,"
        " PRIMARY KEY (key, position))",
        "CREATE TABLE revision (value INTEGER NOT NULL)",
        "INSERT INTO revision VALUES (0)",
    ),
)
"""Step n takes a file from format n to n + 1. Add new steps, and never change an old one."""

_MAX_UNCOMPRESSED_BYTES = 256
# REPLACE would move the row, and so write its index page and a second table page as well.
_PUT_ENTRY = (
    "INSERT INTO entries VALUES (?, ?, ?)"
    " ON CONFLICT (key) DO UPDATE SET version = excluded.version, data = excluded.data"
)
_LOG_LENGTH = "SELECT coalesce(max(position) + 1, 0) FROM items WHERE key = ?"
_APPEND_ITEM = f"INSERT INTO items VALUES (?, ({_LOG_LENGTH}), ?)"


@dataclass(frozen=True, slots=True)
class Import:
    """Values that keep their versions, and the revision that later commits must exceed."""

    rows: Sequence[tuple[str, int, bytes]]
    revision: int


class Database:
    """A connection to the store's file, which opens on first use and again after `close`.

    The methods block, and only one thread may call them at a time. They never wait for another
    process's lock: they raise an error for which `is_locked` is true, having changed nothing.
    """

    def __init__(self, path: str, synchronous: str) -> None:
        self._path = path
        self._synchronous = synchronous
        self._connection: sqlite3.Connection | None = None

    def select(self, query: str, parameters: Sequence[object]) -> list[Any]:
        """Run a query and return all of its rows."""
        return self._connect().execute(query, parameters).fetchall()

    def commit(self, commits: Sequence[Sequence[Write] | Import]) -> list[int | Conflict]:
        """Make several commits in one transaction, so that they share one sync to disk.

        Returns:
            For each commit, its revision, or the conflict that kept it from being made.
        """
        connection = self._connect()
        outcomes: list[int | Conflict] = []
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            before = revision = connection.execute("SELECT value FROM revision").fetchone()[0]
            for writes in commits:
                conflict = None
                if isinstance(writes, Import):
                    rows = [(key, version, _compress(data)) for key, version, data in writes.rows]
                    connection.executemany(_PUT_ENTRY, rows)
                    revision = max(revision, writes.revision)
                elif (conflict := _find_conflict(connection, writes)) is None:
                    revision = _apply(connection, writes, revision)
                outcomes.append(revision if conflict is None else conflict)
            if revision != before:
                connection.execute("UPDATE revision SET value = ?", (revision,))
        return outcomes

    def close(self) -> None:
        """Close the connection, if it is open."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if self._connection is not None:
            return self._connection
        # SQLite takes a file of one byte for an empty database, and would write over it.
        if os.path.isfile(self._path) and os.path.getsize(self._path) == 1:
            raise StoreError(f"{self._path} is not a SQLite database. Name another file.")
        connection = sqlite3.connect(
            self._path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            # On macOS, a plain fsync leaves the data in the drive's cache.
            connection.execute("PRAGMA fullfsync = ON")
            # Find out whose file this is before changing anything, even its journal mode.
            if self._read_format(connection) < len(MIGRATIONS):
                self._migrate(connection)
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            connection.execute(f"PRAGMA synchronous = {self._synchronous}")
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            # Read the format again, since another process may have migrated the file meanwhile.
            for step in MIGRATIONS[self._read_format(connection) :]:
                for statement in step:
                    connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _read_format(self, connection: sqlite3.Connection) -> int:
        """Return the file's format, or raise `StoreError` if this release must not use it."""
        owner, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchall()[0]
        if owner != APPLICATION_ID and (owner or version or tables):
            raise StoreError(f"{self._path} is another program's database. Name another file.")
        if version > len(MIGRATIONS):
            raise StoreError(
                f"{self._path} has format {version}, but this release of agentkit only reads "
                f"formats up to {len(MIGRATIONS)}. Upgrade agentkit."
            )
        return int(version)


def error_code(error: BaseException) -> int:
    """Return SQLite's primary result code for an error, or 0 if it has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_locked(error: BaseException) -> bool:
    """Return whether the error means that another connection holds a lock on the file."""
    return error_code(error) == sqlite3.SQLITE_BUSY


def decompress(key: str, data: bytes) -> bytes:
    """Return the JSON text of the data that is stored under `key`, or raise `DamagedRecord`."""
    try:
        # zlib's output begins with the letter x, and JSON never does.
        return zlib.decompress(data) if data[:1] == b"x" else data
    except zlib.error as error:
        raise DamagedRecord(key, f"it cannot be decompressed ({error})") from None


def _compress(data: bytes) -> bytes:
    return zlib.compress(data, 1) if len(data) > _MAX_UNCOMPRESSED_BYTES else data


def _find_conflict(connection: sqlite3.Connection, writes: Sequence[Write]) -> Conflict | None:
    """Return a conflict for the first write whose expectation fails, if there is one."""
    for write in writes:
        if write.expect is None:
            continue
        if isinstance(write, Append):
            query = _LOG_LENGTH
        else:
            query = "SELECT version FROM entries WHERE key = ?"
        row = connection.execute(query, (write.key,)).fetchone()
        if (row[0] if row else 0) != write.expect:
            return Conflict(write.key)
    return None


def _apply(connection: sqlite3.Connection, writes: Sequence[Write], last_revision: int) -> int:
    """Apply the writes of one commit, and return its revision. Only a `Put` needs a new one."""
    revision = last_revision
    for write in writes:
        key = write.key
        if isinstance(write, Put):
            revision = last_revision + 1
            connection.execute(_PUT_ENTRY, (key, revision, _compress(write.data)))
        elif isinstance(write, Append):
            for item in write.data:
                connection.execute(_APPEND_ITEM, (key, key, _compress(item)))
        elif isinstance(write, Delete):
            connection.execute("DELETE FROM entries WHERE key = ?", (key,))
            connection.execute("DELETE FROM items WHERE key = ?", (key,))
    return revision
