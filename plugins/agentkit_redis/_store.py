"""A store on Redis. Each method makes one call to `_store.lua`."""

import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

from agentkit import Append, Conflict, Entry, Put, StoreError, Write
from agentkit.plugin import to_json
from agentkit_redis._client import Argument, Client
from agentkit_redis._url import parse_url


class RedisStore:
    """A `Store` that processes on any number of machines can share. It needs asyncio.

    `Runtime(store="redis://...")` makes one for you. It connects on first use, and again in a
    forked child. The server's persistence settings decide what a crash of the server can lose.

    Args:
        url: `redis://user:password@host:port/0`, or the same with `rediss://` for TLS.
            Percent-encode the password. The URL takes these options:

            - `prefix` (default `agentkit`): Every key begins with `{PREFIX}:`. Programs that use
              different prefixes can share a server.
            - `timeout` (15): The seconds for which a call waits for an outage to end before it
              raises `StoreError`. If the server has never answered, a call gives up sooner.
            - `ssl_ca_certs`, `ssl_certfile`, `ssl_keyfile` and `ssl_cert_reqs`: These mean the
              same as in redis-py, and need `rediss://`.

    Raises:
        UsageError: The URL is not valid.
        MissingExtra: The `redis` extra is not installed.
    """

    def __init__(self, url: str) -> None:
        self._settings = parse_url(url)
        self._client = Client(self._settings, "_store.lua", StoreError)

    def __repr__(self) -> str:
        return f"RedisStore({self._settings.label!r})"

    async def get(self, key: str) -> Entry | None:
        """Return the value under `key`, or None. See `Store.get`."""
        if (found := await self._client.call("get", key)) is None:
            return None
        return _decode_entry(key, found)

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        """Return the values whose keys start with `prefix`. See `Store.list`."""
        # In a Redis range, "[" includes the bound and "(" excludes it.
        first = "[" + prefix if after is None or after < prefix else "(" + after
        last = b"(" + prefix.encode() + b"\xff"
        rows = await self._client.call("list", first, last, -1 if limit is None else limit)
        return [_decode_entry(key.decode(), stored) for key, stored in rows]

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        """Return the items of the log under `key`. See `Store.read`."""
        if limit == 0:
            return []
        last = -1 if limit is None else start + limit - 1
        items = await self._client.call("read", key, start, last)
        return [Entry.decode(key, item, 0).value for item in items]

    async def commit(self, writes: Sequence[Write]) -> int:
        """Apply all the writes or none, and return the revision. See `Store.commit`."""
        arguments: list[Argument] = []
        for write in writes:
            if isinstance(write, Put):
                texts = [write.data]
            else:
                texts = write.data if isinstance(write, Append) else []
            expect = "" if write.expect is None else write.expect
            arguments += (type(write).__name__, write.key, expect, len(texts), *texts)
        revision = int(await self._client.call_once("commit", *arguments))
        if revision < 0:
            raise Conflict(writes[-revision - 1].key)
        return revision

    async def now(self) -> float:
        """Return the time by the Redis server's clock, in seconds since the epoch."""
        return int(await self._client.call("now")) / 1e6

    async def log_keys(self) -> AsyncIterator[str]:
        """Yield the key of every log, in no particular order. See `Store`."""
        start = f"{self._client.prefix}log:"
        pattern = re.sub(r"([*?\[\]\\])", r"\\\1", start) + "*"
        cursor = b"0"
        seen: set[bytes] = set()
        while True:
            cursor, names = await self._client.call("scan", cursor, pattern)
            for name in set(names) - seen:  # Redis may return a name more than once.
                seen.add(name)
                yield name.decode().removeprefix(start)
            if cursor == b"0":
                return

    async def import_entries(self, entries: Sequence[Entry], *, revision: int) -> None:
        """Write values with the versions that another store gave them.

        Args:
            entries: The values to write, in one step and unconditionally.
            revision: The other store's latest revision. Later commits get higher ones.
        """
        arguments: list[Argument] = [revision]
        for entry in entries:
            arguments += (entry.key, b"%d,%b" % (entry.version, to_json(entry.value)))
        await self._client.call("import", *arguments)

    async def aclose(self) -> None:
        """Close this event loop's connection. Any later call reconnects."""
        await self._client.aclose()


def _decode_entry(key: str, stored: bytes) -> Entry:
    """Decode a value, which is stored as its version, a comma and its JSON text."""
    version, _, data = stored.partition(b",")
    if not version.isdigit():
        # agentkit did not write this, so it has no JSON text, and decoding reports the damage.
        version, data = b"0", b""
    return Entry.decode(key, data, int(version))
