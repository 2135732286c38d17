"""A small cache for the windows of sessions and the search indexes of facts."""

from typing import Generic, TypeVar

T = TypeVar("T")


class RecentCache(Generic[T]):
    """A cache of limited size, which drops its oldest entry when it is full."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[str, T] = {}

    def take(self, key: str) -> T | None:
        """Remove the value from the cache and return it, or return None if there is none."""
        return self._values.pop(key, None)

    def clear(self) -> None:
        self._values.clear()

    def put(self, key: str, value: T) -> None:
        self._values[key] = value
        if len(self._values) > self._size:
            del self._values[next(iter(self._values))]
