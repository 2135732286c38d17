"""What sessions and memory both need of a store that may not be the runtime's."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from agentkit import Conflict, Entry, Store, Write
from agentkit.plugin import Signal

T = TypeVar("T")
Change = Callable[[], Awaitable[tuple[T, Sequence[Write]]]]
_PAGE = 1000
_ATTEMPTS = 100


def is_atomic(store: Store) -> bool:
    return getattr(store, "atomic", True)


async def pages(store: Store, prefix: str) -> AsyncIterator[Sequence[Entry]]:
    after = None
    while page := await store.list(prefix, after=after, limit=_PAGE):
        yield page
        if len(page) < _PAGE:
            return
        after = page[-1].key


async def commit(store: Store, change: Change[T]) -> T:
    """`Context.transact` without the journal: `change` itself must see what is already done."""

    async def attempt() -> T:
        value, writes = await change()
        if writes:
            await store.commit(writes)
        return value

    for _ in range(_ATTEMPTS - 1):
        with suppress(Conflict):
            return await attempt()
    return await attempt()


class Recent(Generic[T]):
    """The values that were put last, up to a number."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[str, T] = {}

    def take(self, key: str) -> T | None:
        return self._values.pop(key, None)

    def put(self, key: str, value: T) -> None:
        self._values[key] = value
        if len(self._values) > self._size:
            del self._values[next(iter(self._values))]


class Gate:
    """A lock that belongs to no event loop, and costs next to nothing when it is free."""

    __slots__ = ("_opened",)

    def __init__(self) -> None:
        self._opened: Signal | None = None

    async def __aenter__(self) -> None:
        while self._opened is not None:
            await self._opened.wait()
        self._opened = Signal()

    async def __aexit__(self, *_: object) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.notify()
