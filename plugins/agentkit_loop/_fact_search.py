"""The search index of one user's facts, which is kept up to date with the store."""

import heapq
from collections.abc import Sequence

from anyio.lowlevel import checkpoint

from agentkit import Embedder, Entry, Store
from agentkit.plugin import SearchIndex, list_pages
from agentkit_loop._embedding import embed, searchable_text, vector_of, with_vectors
from agentkit_loop._fact_store import Record, facts_prefix, head_key
from agentkit_loop._lock import Lock
from agentkit_loop._storage import is_atomic


class FactSearcher:
    """Searches one user's facts, through an index in this process's memory.

    The user's head record names the latest changes, so a search usually reads only those facts.
    If there is no head record, or the index is too far behind it, a search lists all the facts.
    """

    def __init__(self, store: Store, owner: str, embedder: Embedder | None) -> None:
        self._store = store
        self._owner = owner
        self._embedder = embedder
        self._index = SearchIndex()
        self._records: dict[str, Record] = {}
        self._epoch: str | None = None
        self._serial = 0
        self._lock = Lock()

    async def search(self, query: str, limit: int) -> list[Record]:
        """Return the records that match best, or the newest ones if the query is blank."""
        async with self._lock:
            await self._refresh()
        if not (query.strip() and self._records):
            return heapq.nlargest(limit, self._records.values(), key=lambda record: record["at"])
        vector = None if self._embedder is None else (await embed(self._embedder, [query]))[0]
        return [self._records[hit.key] for hit in self._index.search(query, vector, limit=limit)]

    async def _refresh(self) -> None:
        store, prefix = self._store, facts_prefix(self._owner)
        entry = await store.get(head_key(self._owner)) if is_atomic(store) else None
        head: Record = entry.value if entry else {"epoch": None, "serial": 0}
        behind = head["serial"] - self._serial
        # `missing` begins with every fact that may have changed, and ends with the deleted ones.
        if entry and head["epoch"] == self._epoch and 0 <= behind <= len(head["changed"]):
            missing = {prefix + name for name in head["changed"][len(head["changed"]) - behind :]}
            found = [fact for key in sorted(missing) if (fact := await store.get(key))]
            missing.difference_update(fact.key for fact in found)
            await self._add_to_index(found)
        else:
            missing = set(self._records)
            async for page in list_pages(store, prefix):
                missing.difference_update(fact.key for fact in page)
                await self._add_to_index(page)
                await checkpoint()
        for key in missing:
            self._records.pop(key, None)
            self._index.remove(key)
        self._epoch, self._serial = head["epoch"], head["serial"]

    async def _add_to_index(self, entries: Sequence[Entry]) -> None:
        changed = [e for e in entries if self._records.get(e.key) != _without_vector(e.value)]
        records = [entry.value for entry in changed]
        if self._embedder is not None:
            records = await with_vectors(self._embedder, records)
        for entry, record in zip(changed, records, strict=True):
            vector = None if self._embedder is None else vector_of(record)
            self._index.add(entry.key, searchable_text(record), vector)
            self._records[entry.key] = _without_vector(record)


def _without_vector(record: Record) -> Record:
    return {field: record[field] for field in ("key", "value", "trust", "at")}
