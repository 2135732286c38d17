"""The search index of one user's facts, kept in step with the store."""

import heapq
import struct
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

from anyio.lowlevel import checkpoint

from agentkit import Embedder, Entry, Store
from agentkit.plugin import SearchIndex, current_context
from agentkit_loop._storage import Gate, is_atomic, pages

_BATCH = 128
Record = dict[str, Any]


async def embedded(embedder: Embedder, records: Sequence[Record]) -> list[Record]:
    """The records, each with a vector from this embedder."""
    name, done = _name(embedder), list(records)
    lacking = [at for at, record in enumerate(done) if record.get("embedder") != name]
    for start in range(0, len(lacking), _BATCH):
        batch = lacking[start : start + _BATCH]
        vectors = await _embed(embedder, [_text(done[at]) for at in batch])
        for at, vector in zip(batch, vectors, strict=True):
            packed = b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
            done[at] = done[at] | {"embedder": name, "vector": packed}
    return done


class Finder:
    """The head names the latest changes, so a search reads only those. Without one it lists."""

    def __init__(self, store: Store, owner: str, embedder: Embedder | None) -> None:
        self._store = store
        self._owner = owner
        self._embedder = embedder
        self._index = SearchIndex()
        self._records: dict[str, Record] = {}
        self._epoch: str | None = None
        self._serial = 0
        self._gate = Gate()

    async def search(self, query: str, limit: int) -> list[Record]:
        async with self._gate:
            await self._catch_up()
        if not (query.strip() and self._records):
            return heapq.nlargest(limit, self._records.values(), key=lambda record: record["at"])
        vector = None if self._embedder is None else (await _embed(self._embedder, [query]))[0]
        return [self._records[hit.key] for hit in self._index.search(query, vector, limit=limit)]

    async def _catch_up(self) -> None:
        store, prefix = self._store, f"memory/{self._owner}/"
        entry = await store.get(f"memory-head/{self._owner}") if is_atomic(store) else None
        head: Record = entry.value if entry else {"epoch": None, "serial": 0}
        behind = head["serial"] - self._serial
        if entry and head["epoch"] == self._epoch and 0 <= behind <= len(head["changed"]):
            gone = {prefix + name for name in head["changed"][len(head["changed"]) - behind :]}
            found = [fact for key in sorted(gone) if (fact := await store.get(key))]
            await self._take_in(found, gone)
        else:
            gone = set(self._records)
            async for page in pages(store, prefix):
                await self._take_in(page, gone)
                await checkpoint()
        for key in gone:
            self._records.pop(key, None)
            self._index.remove(key)
        self._epoch, self._serial = head["epoch"], head["serial"]

    async def _take_in(self, entries: Sequence[Entry], gone: set[str]) -> None:
        gone.difference_update(entry.key for entry in entries)
        new = [e for e in entries if self._records.get(e.key) != _without_vector(e.value)]
        records = [entry.value for entry in new]
        if self._embedder is not None:
            records = await embedded(self._embedder, records)
        for entry, record in zip(new, records, strict=True):
            vector = None
            if self._embedder is not None:
                packed = b64decode(record["vector"])
                vector = struct.unpack(f"<{len(packed) // 4}f", packed)
            self._index.add(entry.key, _text(record), vector)
            self._records[entry.key] = _without_vector(record)


def _without_vector(record: Record) -> Record:
    return {field: record[field] for field in ("key", "value", "trust", "at")}


def _text(record: Record) -> str:
    return f"{record['key']}: {record['value']}"


def _name(embedder: Embedder) -> str:
    return getattr(embedder, "name", None) or type(embedder).__name__


async def _embed(embedder: Embedder, texts: Sequence[str]) -> Sequence[Sequence[float]]:
    ctx = current_context()
    return await (embedder.embed(texts) if ctx is None else ctx.embed(embedder, texts))
