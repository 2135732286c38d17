"""Read, decide and write under one key, inside a run or outside any."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio

from agentkit import Conflict, Context, Store, Write
from agentkit.plugin import Signal, suspend_on_store_error

T = TypeVar("T")
Change = Callable[[], Awaitable[tuple[T, Sequence[Write]]]]


class Channel:
    """What the writers and the watchers of one key share within a process."""

    def __init__(self) -> None:
        self.turn = anyio.Lock(fast_acquire=True)
        self.written = Signal()


_channels: WeakValueDictionary[tuple[int, str], Channel] = WeakValueDictionary()


def channel_of(store: Store, key: str) -> Channel:
    name = id(store), key
    if (channel := _channels.get(name)) is None:
        channel = _channels[name] = Channel()
    return channel


async def write(store: Store, key: str, ctx: Context[Any] | None, change: Change[T]) -> T:
    """Commit what `change` decides: once, as part of the run, if there is a `ctx`."""
    channel, has_turn = channel_of(store, key), False

    async def in_turn() -> tuple[T, Sequence[Write]]:
        nonlocal has_turn
        if not has_turn:  # writers in one process queue, so only processes ever conflict
            await channel.turn.acquire()
            has_turn = True
        return await change()

    try:
        if ctx is not None:
            return await ctx.transact(f"write:{key.partition('/')[0]}", in_turn)
        async with suspend_on_store_error():
            while True:
                value, writes = await in_turn()
                try:
                    await store.commit(writes)
                except Conflict:
                    continue
                return value
    finally:
        if has_turn:
            channel.turn.release()
            channel.written.notify()


async def read_once(ctx: Context[Any], name: str, read: Callable[[], Awaitable[Any]]) -> Any:
    """`ctx.step` for what reads the runtime's store, whose failure must leave the run open."""

    async def transaction() -> tuple[Any, Sequence[Write]]:
        return await read(), ()

    return await ctx.transact(name, transaction)
