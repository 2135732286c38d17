"""Numbered records in the store, with a search index that each process keeps up to date."""

from array import array
from base64 import b64decode, b64encode
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from anyio.lowlevel import checkpoint

from agentkit import Delete, Put, Runtime, Write
from agentkit.plugin import SearchIndex, new_id

Record = dict[str, Any]
"""It has a `text` to be found by, and may have a `vector` and the `space` that this is in."""
Vector = Sequence[float]
_PAGE_SIZE = 500
_INDEXES_KEPT = 256
_SPARE_HITS = 8  # For each hit that is wanted, since the caller may turn some down.
_LAST_NUMBER = 10**12 - 1


class _Index:
    def __init__(self, generation: str | None) -> None:
        self.generation = generation
        self.search = SearchIndex()
        self.first = self.next = 0


_indexes: WeakKeyDictionary[Runtime, OrderedDict[tuple[str, str], _Index]] = WeakKeyDictionary()


class RecordCollection:
    """Numbered records. The head, under `key`, holds the numbers of the `first` and the `next`.

    After a collection has been deleted, its numbers begin again. Its head then has a new
    `generation`, by which every process knows that its index is out of date.
    """

    def __init__(self, runtime: Runtime, key: str) -> None:
        self._runtime = runtime
        self.store = runtime.store
        self.key = key

    async def head(self) -> tuple[Record, int]:
        """Return the head and its version."""
        entry = await self.store.get(self.key)
        return (entry.value, entry.version) if entry else ({"first": 0, "next": 0}, 0)

    def at(self, number: int) -> str:
        return f"{self.key}/n/{number:012d}"

    def adding(
        self, head: Record, version: int, records: Sequence[Record], keep: int | None = None
    ) -> list[Write]:
        """Return the writes that add `records`, and drop the oldest beyond `keep`."""
        writes: list[Write] = [Put(self.at(n), r) for n, r in enumerate(records, head["next"])]
        end = head["next"] + len(records)
        first = head["first"]
        if keep is not None:  # After `keep` is lowered, the excess goes a page at a time.
            first = max(first, min(end - keep, first + _PAGE_SIZE))
        writes += [Delete(self.at(number)) for number in range(head["first"], first)]
        head = head | {"first": first, "next": end}
        if not version:
            head["generation"] = new_id()
        return [*writes, Put(self.key, head, expect=version)]

    async def search(
        self,
        query: str,
        vector: Vector | None,
        space: str,
        *,
        limit: int,
        where: Callable[[Record], bool],
        first: int = 0,
    ) -> list[Record]:
        """Return the best matches from number `first` on, without their vectors.

        The newest wins a tie. A record whose vector is of another `space` matches by words only.
        """
        index = await self._current(space)
        hits = index.search(query, vector, limit=limit * _SPARE_HITS)
        hits.sort(key=lambda hit: (-round(hit.score, 4), hit.key))  # Rounding must not break a tie.
        found: list[Record] = []
        for hit in hits:
            if len(found) == limit:
                break
            if (number := _LAST_NUMBER - int(hit.key)) < first:
                continue
            if (entry := await self.store.get(self.at(number))) is None:
                index.remove(hit.key)
            elif where(entry.value):
                found.append({k: v for k, v in entry.value.items() if k not in ("vector", "space")})
        return found

    async def _current(self, space: str) -> SearchIndex:
        head, _ = await self.head()
        indexes, name = _indexes.setdefault(self._runtime, OrderedDict()), (self.key, space)
        if (index := indexes.get(name)) is None or index.generation != head.get("generation"):
            index = indexes[name] = _Index(head.get("generation"))
        indexes.move_to_end(name)
        if len(indexes) > _INDEXES_KEPT:
            indexes.popitem(last=False)
        for number in range(index.first, min(head["first"], index.next)):
            index.search.remove(_index_key(number))
        index.first = max(index.first, head["first"])
        while index.next < head["next"]:
            after = self.at(index.next - 1) if index.next else None
            page = await self.store.list(f"{self.key}/n/", after=after, limit=_PAGE_SIZE)
            for entry in page:
                if (number := int(entry.key.rpartition("/")[2])) >= index.next:
                    record = entry.value
                    vector = unpacked(record["vector"]) if record.get("space") == space else None
                    index.search.add(_index_key(number), record["text"], vector)
                    index.next = number + 1
            if len(page) < _PAGE_SIZE:
                index.next = max(index.next, head["next"])
            else:
                await checkpoint()
        return index.search


def drop_indexes(runtime: Runtime) -> None:
    """Drop this process's search indexes, which hold the words of records that may be gone."""
    _indexes.pop(runtime, None)


def _index_key(number: int) -> str:
    """The index gives a tie to the lowest key, so newer records get lower ones."""
    return f"{_LAST_NUMBER - number:012d}"


def packed(vector: Vector) -> str:
    """Encode a vector with one byte for each dimension, which is enough to rank by cosine."""
    scale = 127 / (max(map(abs, vector)) or 1.0)
    return b64encode(array("b", [round(x * scale) for x in vector]).tobytes()).decode()


def unpacked(text: str) -> Vector:
    return array("b", b64decode(text))
