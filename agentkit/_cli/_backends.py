"""Tells whether a URL names the store or the bus that a runtime already uses.

One backend has many spellings: a relative or an absolute path, another host name, or other
options. So the URLs are not compared. A marker is left through one, and looked for through the
other.
"""

import os
from contextlib import aclosing

import anyio

from agentkit import Delete, Message, Put, Runtime, SQLiteStore, Store, UnknownReceiver
from agentkit.plugin import new_id, store_key


def missing_file(store: Store) -> str | None:
    """Return the path of a SQLite store that does not exist, since reading it would create it."""
    if isinstance(store, SQLiteStore) and not os.path.exists(store.path):
        return store.path
    return None


async def is_same_store(runtime: Runtime, url: str) -> bool:
    """Return whether `url` names the store of the open `runtime`."""
    if not runtime.durable:
        return False
    named = runtime.open_store(url)
    if named is runtime.store:
        return True
    if missing_file(named):
        return False
    key = store_key("probe", new_id())
    try:
        await runtime.store.commit([Put(key, True)])
        return await named.get(key) is not None
    finally:
        with anyio.CancelScope(shield=True):
            await runtime.store.commit([Delete(key)])


async def has_same_runs(runtime: Runtime, url: str) -> bool:
    """Guess what `is_same_store` finds out, without writing a marker."""
    named = runtime.open_store(url)
    if missing_file(named):
        return False
    ours, theirs = [await store.list("run/", limit=1) for store in (runtime.store, named)]
    return [entry.key for entry in ours] == [entry.key for entry in theirs]


async def is_same_bus(runtime: Runtime, url: str) -> bool:
    """Return whether `url` names the bus of the open `runtime`."""
    mailbox = f"probe-{new_id()}"
    async with (
        aclosing(Runtime(bus=url).bus) as named,
        runtime.bus.mailbox(mailbox, transient=True) as inbox,
    ):
        try:
            await named.send(mailbox, Message("inform"))
        except UnknownReceiver:
            return False
        await inbox.receive()
        return True
