"""Mappings that keep only their newest items, so that a long-lived net does not grow."""

import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import MappingProxyType
from typing import Any, TypeVar

from agentkit import Result
from agentkit.plugin import DataOwner

T = TypeVar("T")
User = tuple[str | None, str | None]
"""The tenant's id and the user's id of a task."""
NOBODY: User = None, None
MAX_ITEMS = 10_000
_BYTES_PER_RESULT = 1000  # This allows for the object itself, its ids and its usage.


class RecentItems(Mapping[str, T]):
    """A mapping of at most `MAX_ITEMS` items, whose sizes add up to at most `max_size`."""

    def __init__(self, max_size: int = 0) -> None:
        self._items: OrderedDict[str, T] = OrderedDict()
        self._sizes: dict[str, int] = {}
        self._users: dict[str, User] = {}
        self._max_size = max_size
        self._total_size = 0

    def __getitem__(self, key: str) -> T:
        return self._items[key]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def view(self) -> Mapping[str, T]:
        """Return a live view that cannot be changed."""
        return MappingProxyType(self._items)

    def add(self, key: str, value: T, size: int = 0, user: User = NOBODY) -> list[str]:
        """Add or replace an item, and return the keys of those that are no longer kept."""
        self.discard(key)
        if size > self._max_size:
            return [key]
        self._items[key], self._sizes[key] = value, size
        self._total_size += size
        if user != NOBODY:
            self._users[key] = user
        evicted = []
        while len(self._items) > MAX_ITEMS or self._total_size > self._max_size:
            evicted.append(oldest := next(iter(self._items)))
            self.discard(oldest)
        return evicted

    def discard(self, key: str) -> None:
        self._items.pop(key, None)
        self._users.pop(key, None)
        self._total_size -= self._sizes.pop(key, 0)

    def forget(self, owner: DataOwner) -> None:
        """Discard the items of a user or a tenant."""
        for key in [key for key, user in self._users.items() if owner.owns(*user)]:
            self.discard(key)


def size_of(result: Result[Any]) -> int:
    """Estimate the bytes of memory that a result holds."""
    size, seen = _BYTES_PER_RESULT, set()
    parts: list[Any] = [result.output, result.error, *result.calls]
    while parts:
        if id(part := parts.pop()) in seen:
            continue
        seen.add(id(part))
        size += sys.getsizeof(part)
        if isinstance(part, str | int | float | None):
            continue
        if isinstance(part, dict):
            parts += [*part, *part.values()]
        elif isinstance(part, list | tuple | set | frozenset):
            parts += part
        elif isinstance(part, BaseException):
            parts += [part.args, vars(part), part.__cause__]
        elif hasattr(part, "__pydantic_fields_set__"):
            parts += [vars(part), part.__pydantic_fields_set__, part.__pydantic_extra__]
        elif is_dataclass(part):
            parts += [getattr(part, field.name, None) for field in fields(part)]
    return size
