"""The store on Redis. Each method is one round trip to `_store.lua`."""

import json
from collections.abc import Sequence
from typing import Any

from agentkit import Append, Conflict, Entry, Put, StoreError, Write
from agentkit_redis._link import Argument, Link
from agentkit_redis._url import parse_url


class RedisStore:
    """A `Store` that processes on any number of machines can share. It needs asyncio.

    `url` is `redis://user:password@host:port/0`, or `rediss://` for TLS. Its options include
    `?prefix=` for the keys, and `timeout=`, which is how long a call waits out an outage.
    """

    def __init__(self, url: str) -> None:
        self._settings = parse_url(url)
        self._link = Link(self._settings, "_store.lua", StoreError)

    def __repr__(self) -> str:
        return f"RedisStore({self._settings.label!r})"

    async def get(self, key: str) -> Entry | None:
        if (found := await self._link.call("get", key)) is None:
            return None
        version, value = self._decode(b"[" + found + b"]")
        return Entry(key, value, version)

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        first = "[" + prefix if after is None or after < prefix else "(" + after
        last = b"(" + prefix.encode() + b"\xff"
        rows = await self._link.call("list", first, last, -1 if limit is None else limit)
        return [Entry(key, value, version) for key, version, value in self._decode(rows)]

    async def read(self, key: str, *, start: int = 0, limit: int | None = None) -> Sequence[Any]:
        if limit == 0:
            return []
        last = -1 if limit is None else start + limit - 1
        return self._decode(await self._link.call("read", key, start, last))

    async def commit(self, writes: Sequence[Write]) -> int:
        arguments: list[Argument] = []
        for write in writes:
            if isinstance(write, Put):
                texts = [write.data]
            else:
                texts = write.data if isinstance(write, Append) else []
            expect = "" if write.expect is None else write.expect
            arguments += (type(write).__name__, write.key, expect, len(texts), *texts)
        revision = int(await self._link.call_once("commit", *arguments))
        if revision < 0:
            raise Conflict(writes[-revision - 1].key)
        return revision

    async def aclose(self) -> None:
        await self._link.aclose()

    def _decode(self, text: bytes) -> Sequence[Any]:
        try:
            return json.loads(text)  # type: ignore[no-any-return]
        except ValueError:
            raise StoreError(
                f"Redis at {self._settings.label} holds a value that agentkit did not write. "
                "Choose another ?prefix=."
            ) from None
