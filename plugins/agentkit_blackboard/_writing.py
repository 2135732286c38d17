"""Read, decide and write under one store key, either inside a run or outside any."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio

from agentkit import Conflict, Context, Store, Write
from agentkit.plugin import Signal, suspend_on_store_error

T = TypeVar("T")
Transaction = Callable[[], Awaitable[tuple[T, Sequence[Write]]]]
"""Reads the store, and returns a value and the writes to commit. It is retried after a conflict."""


class Channel:
    """What the writers and the subscribers of one key share within a process."""

    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)
        self.written = Signal()


_channels: WeakValueDictionary[tuple[int, str], Channel] = WeakValueDictionary()


def channel_of(store: Store, key: str) -> Channel:
    name = id(store), key
    if (channel := _channels.get(name)) is None:
        channel = _channels[name] = Channel()
    return channel


async def write(store: Store, key: str, ctx: Context[Any] | None, change: Transaction[T]) -> T:
    """Commit what `change` decides. With a `ctx`, a replay of the run does not commit it again."""
    channel, holds_lock = channel_of(store, key), False

    async def locked_change() -> tuple[T, Sequence[Write]]:
        nonlocal holds_lock
        # Writers in one process take turns, so that only different processes can conflict.
        if not holds_lock:
            await channel.lock.acquire()
            holds_lock = True
        return await change()

    try:
        if ctx is not None:
            return await ctx.transact(f"write:{key.partition('/')[0]}", locked_change)
        async with suspend_on_store_error():
            while True:
                value, writes = await locked_change()
                try:
                    await store.commit(writes)
                except Conflict:
                    continue
                return value
    finally:
        if holds_lock:
            channel.lock.release()
            channel.written.notify()
