"""Store access that sessions and memory share. Each may use a store other than the runtime's."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from agentkit import Conflict, Entry, Store, Write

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
