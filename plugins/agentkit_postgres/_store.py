"""A store on PostgreSQL. Each method makes one call to a function in `_store.sql`."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from agentkit import Append, Conflict, Delete, Entry, Put, StoreError, Write
from agentkit.plugin import to_json
from agentkit_postgres._client import Client
from agentkit_postgres._url import parse_url

_LOG_KEYS_PER_CALL = 1000


class PostgresStore:
    """A `Store` on PostgreSQL 13 or later, which any number of machines can share.

    `Runtime(store="postgresql://...")` makes one for you. It needs asyncio. It connects on first
    use, and again in a forked child, and creates its tables if they are missing.

    Args:
        url: `postgresql://user:password@host:port/database`, or the same with `postgres://`.
            Percent-encode the password. For a Unix socket, leave out the host and add
            `?host=/its/folder`. The URL takes libpq's usual options, such as `sslmode` and
            `sslrootcert`, and also these:

            - `schema` (default `agentkit`): The schema that holds the tables. Programs that use
              different schemas do not meet.
            - `pool_size` (8): The most connections to open.
            - `timeout` (15): The seconds for which a call waits for an outage to end before it
              raises `StoreError`. If the server has never answered, a call gives up sooner.
            - `pgbouncer` (`false`): With `true`, use neither prepared statements nor `LISTEN`.
              PgBouncer is detected without this option, so set it only for another pooler.

    Raises:
        UsageError: The URL is not valid.
        MissingExtra: The `postgres` extra is not installed.
    """

    def __init__(self, url: str) -> None:
        self._settings = parse_url(url)
        self._client = Client(self._settings, StoreError)

    def __repr__(self) -> str:
        return f"PostgresStore({self._settings.label!r}, schema={self._settings.schema!r})"

    async def get(self, key: str) -> Entry | None:
        """Return the value under `key`, or None. See `Store.get`."""
        rows = await self._client.call("store_get", key.encode())
        return Entry.decode(key, rows[0]["data"], rows[0]["version"]) if rows else None

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        """Return the values whose keys start with `prefix`. See `Store.list`."""
        first = prefix if after is None else max(prefix, after + "\0")
        end = prefix.encode() + b"\xff"  # No UTF-8 text contains this byte, so it sorts last.
        rows = await self._client.call("store_list", first.encode(), end, limit)
        return [Entry.decode(key.decode(), data, version) for key, version, data in rows]

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        """Return the items of the log under `key`. See `Store.read`."""
        rows = await self._client.call("store_read", key.encode(), start, limit)
        return [Entry.decode(key, data, 0).value for (data,) in rows]

    async def commit(self, writes: Sequence[Write]) -> int:
        """Apply all the writes or none, and return the revision. See `Store.commit`."""
        rows: list[tuple[str, int | None, str, bytes]] = []
        for write in writes:
            if isinstance(write, Put):
                rows.append(("put", write.expect, write.key, write.data))
            elif isinstance(write, Append):
                if write.expect is not None:
                    rows.append(("length", write.expect, write.key, b""))
                rows += (("append", None, write.key, item) for item in write.data)
            else:
                kind = "delete" if isinstance(write, Delete) else "check"
                rows.append((kind, write.expect, write.key, b""))
        kinds, expectations, keys, data = zip(*rows, strict=True) if rows else [()] * 4
        revision: int = await self._client.call_once(
            "store_commit",
            _array(kinds),
            _array(["NULL" if expect is None else f"{expect:d}" for expect in expectations]),
            *_join([key.encode() for key in keys]),
            *_join(data),
        )
        if revision < 0:
            raise Conflict(keys[-revision - 1])
        return revision

    async def now(self) -> float:
        """Return the time by the server's clock, in seconds since the epoch."""
        rows = await self._client.query("SELECT date_part('epoch', clock_timestamp())")
        return float(rows[0][0])

    async def log_keys(self) -> AsyncIterator[str]:
        """Yield the key of every log, in no particular order. See `Store`."""
        after = None
        while rows := await self._client.call("store_log_keys", after, _LOG_KEYS_PER_CALL):
            for (key,) in rows:
                yield key.decode()
            after = rows[-1][0]

    async def import_entries(self, entries: Sequence[Entry], *, revision: int) -> None:
        """Write values with the versions that another store gave them.

        Args:
            entries: The values to write, in one step and unconditionally.
            revision: The other store's latest revision. Later commits get higher ones.
        """
        await self._client.call(
            "store_import",
            revision,
            _array([f"{entry.version:d}" for entry in entries]),
            *_join([entry.key.encode() for entry in entries]),
            *_join([to_json(entry.value) for entry in entries]),
        )

    async def aclose(self) -> None:
        """Close this event loop's connections. Any later call reconnects."""
        await self._client.aclose()


def _join(parts: Sequence[bytes]) -> tuple[bytes, str]:
    """Return the arguments from which the function `split_bytes` gets the parts back."""
    return b"".join(parts), _array([str(len(part)) for part in parts])


def _array(elements: Sequence[str]) -> str:
    """Return the text of an SQL array whose elements need no quotes."""
    return "{" + ",".join(elements) + "}"
