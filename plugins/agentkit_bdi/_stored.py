"""Beliefs on a store, with a copy in memory so that reads need not wait.

Each belief is a value of its own. Every write also names its key in a log, from which other
processes learn what to read again. The log is emptied now and then, and the version of the value
under its key says so.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random
from typing import Any

import anyio

from agentkit import (
    Append,
    Conflict,
    Context,
    Delete,
    Entry,
    Put,
    Store,
    StoreError,
    UsageError,
    Write,
)
from agentkit.plugin import key_parts, new_id, store_key, suspend_on_store_error
from agentkit_bdi._beliefs import Belief, BeliefChange, Decide, MemoryBeliefs

MAX_ATTEMPTS = 100
_LOG_LENGTH = 5000
_jitter = Random().random


class StoreBeliefs(MemoryBeliefs):
    """A belief base that persists under `name`, and whose writes are atomic across processes.

    Reads come from a copy in memory: `await refresh()` loads it, and brings it up to date.
    An `initial` belief holds until its key is first written or removed.
    """

    def __init__(self, store: Store, name: str, initial: Mapping[str, Any] | None = None) -> None:
        if not getattr(store, "atomic", True):
            raise UsageError(f"A {type(store).__name__} cannot commit atomically, as beliefs need.")
        self._begin(name, initial)
        self._store: Store | None = store

    def _begin(self, name: str, initial: Mapping[str, Any] | None) -> None:
        super().__init__(initial)
        self._initial = dict(self._held)
        self._name = name
        self._writer = ""
        self._epoch: int | None = None  # of the log; None until the first load
        self._position = 0
        self._written = 0
        self._lock: anyio.Lock | None = None
        self._contenders = 0
        self._catching_up = False

    async def revise(self, key: str, decide: Decide) -> BeliefChange:
        if (store := self._store) is None:
            return self._revise_now(key, decide)
        async with suspend_on_store_error(), self._turn():
            for attempt in range(MAX_ATTEMPTS):
                change, writes = await self._propose(store, key, decide)
                try:
                    with anyio.CancelScope(shield=True):  # the copy must learn what the store did
                        if writes:
                            await store.commit(writes)
                    return self._apply(change)
                except Conflict:
                    await anyio.sleep(_jitter() * attempt * 5e-4)
                except StoreError:
                    self._doubt()
                    raise
        raise Conflict(self._key(key))

    async def refresh(self) -> None:
        if (store := self._store) is not None:
            async with suspend_on_store_error(), self._turn():
                await self._catch_up(store)

    async def _revise_once(
        self, ctx: Context[Any], key: str, decide: Decide, note: Callable[[BeliefChange], Any]
    ) -> Any:
        """`revise`, in one commit with the run's record of it, which is `note(change)`."""
        change: BeliefChange | None = None
        async with AsyncExitStack() as held:

            async def transaction() -> tuple[Any, Sequence[Write]]:
                nonlocal change
                if change is None:  # a replay does not come here, so it waits for nobody
                    await held.enter_async_context(self._turn())
                change, writes = await self._propose(ctx.runtime.store, key, decide)
                return note(change), writes

            try:
                record = await ctx.transact("believe", transaction)
            except BaseException:
                self._doubt()
                raise
            if change is not None:
                self._apply(change)
        return record

    def _doubt(self) -> None:
        """A write may have landed unseen. Under a new name, the log tells us of it."""
        self._writer = ""

    async def _propose(
        self, store: Store, key: str, decide: Decide
    ) -> tuple[BeliefChange, list[Write]]:
        if self._epoch is None or self._written > _LOG_LENGTH:
            await self._catch_up(store)
        entry = await store.get(self._key(key))
        self._learn(key, entry)
        old = self._held.get(key)
        change = BeliefChange(key, old, decide(old))
        if change.new is old:
            return change, []
        self._written += 1
        return change, self._writes(key, change.new, entry.version if entry else 0)

    def _writes(self, key: str, belief: Belief | None, expect: int | None) -> list[Write]:
        self._writer = self._writer or new_id()[:12]
        write: Write
        if belief is not None:
            write = Put(self._key(key), belief, expect=expect)
        elif key in self._initial:
            write = Put(self._key(key), {"removed": True}, expect=expect)
        else:
            write = Delete(self._key(key), expect=expect)
        return [write, Append(store_key("belief-log", self._name), [[key, self._writer]])]

    async def _catch_up(self, store: Store) -> None:
        log = store_key("belief-log", self._name)
        news = await store.read(log, start=self._position)
        epoch = head.version if (head := await store.get(log)) else 0
        position = self._position + len(news)
        keys = dict.fromkeys(key for key, writer in news if writer != self._writer)
        if position > max(_LOG_LENGTH, len(self._held)):
            epoch = await store.commit([Delete(log), Put(log, {})])
        if epoch != self._epoch:
            position = len(await store.read(log))
        if epoch != self._epoch or len(keys) > 20 + len(self._held) // 20:
            found = await store.list(store_key("belief", self._name) + "/")
            entries = {key_parts(entry.key)[2] or "": entry for entry in found}
            for key in {**self._initial, **self._held, **entries}:
                self._learn(key, entries.get(key))
        else:
            for key in keys:
                self._learn(key, await store.get(self._key(key)))
        self._epoch, self._position, self._written = epoch, position, 0

    def _learn(self, key: str, entry: Entry | None) -> None:
        if entry is None:
            new = self._initial.get(key)
        elif "removed" in (data := entry.value):
            new = None
        else:
            new = Belief(data["value"], data["source"], data["trust"], data["stamp"])
        old = self._held.get(key)
        if (old and old.stamp) != (new and new.stamp):
            self._catching_up = True
            self._apply(BeliefChange(key, old, new))
            self._catching_up = False

    def _key(self, key: str) -> str:
        return store_key("belief", self._name, key)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Writers of one process queue, instead of using up each other's attempts."""
        if not self._contenders or self._lock is None:  # a lock belongs to one event loop
            self._lock = anyio.Lock(fast_acquire=True)
        self._contenders += 1
        try:
            async with self._lock:
                yield
        finally:
            self._contenders -= 1


class OwnBeliefs(StoreBeliefs):
    """An agent's default beliefs: on its runtime's store if that is durable, else in memory."""

    def __init__(self, name: str, initial: Mapping[str, Any] | None) -> None:
        self._begin(name, initial)
        self._store = None
        self._unsaved: dict[str, bool] = {}  # the keys written with no store, and if they are new

    def _revise_now(self, key: str, decide: Decide) -> BeliefChange:
        old = self._held.get(key)
        new = decide(old)
        if new is not old and self._unsaved.setdefault(key, old is None) and new is None:
            del self._unsaved[key]
        return self._apply(BeliefChange(key, old, new))

    async def attach(self, store: Store | None) -> list[str]:
        """Live on `store` from now on. It returns the keys that it had to save there."""
        saved: list[str] = []
        async with self._turn():
            while store is not None and self._unsaved:
                keys, self._unsaved = self._unsaved, {}
                try:
                    await store.commit(
                        [w for key in keys for w in self._writes(key, self._held.get(key), None)]
                    )
                except BaseException:
                    self._unsaved |= keys
                    raise
                saved += keys
            self._store, self._epoch, self._position = store, None, 0
            if store is not None:
                await self._catch_up(store)
        return saved
