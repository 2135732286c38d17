"""Store access that sessions and memory share. Each may use a store other than the runtime's."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from agentkit import Conflict, Store, Write

T = TypeVar("T")
Transaction = Callable[[], Awaitable[tuple[T, Sequence[Write]]]]
_MAX_ATTEMPTS = 100


def is_atomic(store: Store) -> bool:
    return getattr(store, "atomic", True)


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
