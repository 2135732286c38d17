"""The keys of a belief base, kept in order so that a search by prefix is fast."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator

_CHUNK = 512


class SortedKeys:
    """A sorted set of strings. It uses short lists, since inserting into a long one is slow."""

    __slots__ = ("_bounds", "_chunks")

    def __init__(self, keys: Iterable[str]) -> None:
        ordered = sorted(keys)
        self._chunks = [ordered[at : at + _CHUNK] for at in range(0, len(ordered) or 1, _CHUNK)]
        self._bounds = ordered[_CHUNK::_CHUNK]  # The first key of every chunk but the first.

    def add(self, key: str) -> None:
        at = bisect_right(self._bounds, key)
        insort(chunk := self._chunks[at], key)
        if len(chunk) > 2 * _CHUNK:
            self._chunks[at : at + 1] = chunk[:_CHUNK], chunk[_CHUNK:]
            self._bounds.insert(at, chunk[_CHUNK])

    def remove(self, key: str) -> None:
        at = bisect_right(self._bounds, key)
        chunk = self._chunks[at]
        del chunk[bisect_left(chunk, key)]
        if not chunk and self._bounds:
            del self._chunks[at], self._bounds[max(0, at - 1)]

    def starting_with(self, prefix: str) -> Iterator[str]:
        for at in range(bisect_right(self._bounds, prefix), len(self._chunks)):
            chunk = self._chunks[at]
            for place in range(bisect_left(chunk, prefix), len(chunk)):
                if not chunk[place].startswith(prefix):
                    return
                yield chunk[place]
