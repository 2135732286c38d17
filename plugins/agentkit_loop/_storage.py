"""Helpers that sessions and memory share. Each may use a store other than the runtime's."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from agentkit import Conflict, Entry, Store, Write
from agentkit.plugin import Signal

T = TypeVar("T")
Transaction = Callable[[], Awaitable[tuple[T, Sequence[Write]]]]
_PAGE_SIZE = 1000
_MAX_ATTEMPTS = 100


def is_atomic(store: Store) -> bool:
    return getattr(store, "atomic", True)


async def pages(store: Store, prefix: str) -> AsyncIterator[Sequence[Entry]]:
    """Yield all entries whose keys start with `prefix`, one page at a time."""
    after = None
    while page := await store.list(prefix, after=after, limit=_PAGE_SIZE):
        yield page
        if len(page) < _PAGE_SIZE:
            return
        after = page[-1].key


async def run_transaction(store: Store, transaction: Transaction[T]) -> T:
    """Commit the writes that `transaction` returns, and call it again after a conflict.

    Unlike `Context.transact`, this records nothing in the journal. A transaction that a replay may
    repeat must therefore find out by itself whether its work is already done.
    """

    async def attempt() -> T:
        value, writes = await transaction()
        if writes:
            await store.commit(writes)
        return value

    for _ in range(_MAX_ATTEMPTS - 1):
        with suppress(Conflict):
            return await attempt()
    return await attempt()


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


class Lock:
    """An async lock that is not tied to an event loop, and never yields when it is free."""

    __slots__ = ("_released",)

    def __init__(self) -> None:
        self._released: Signal | None = None

    async def __aenter__(self) -> None:
        while self._released is not None:
            await self._released.wait()
        self._released = Signal()

    async def __aexit__(self, *_: object) -> None:
        released, self._released = self._released, None
        if released is not None:
            released.notify()
