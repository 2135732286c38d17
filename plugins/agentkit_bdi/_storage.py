"""Keeps a table of beliefs in step with a store.

Each belief is a stored value of its own. Every write also adds the belief's key to a log, from
which other processes learn what to read again. The log is emptied now and then. Its epoch, which is
the version of the value under the log's key, changes when that happens.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from random import Random
from typing import Any

import anyio

from agentkit import Append, Check, Conflict, Context, Delete, Entry, Put, Store, StoreError, Write
from agentkit.plugin import key_parts, new_id, store_key, suspend_on_store_error
from agentkit_bdi._belief import Belief, BeliefChange, stamp_of
from agentkit_bdi._beliefs import Decide, DecideMany
from agentkit_bdi._memory import BeliefTable

MAX_ATTEMPTS = 100
_MAX_LOG_LENGTH = 5000
_jitter = Random().random

Proposal = Callable[[Store], Awaitable[tuple[list[BeliefChange], list[Write]]]]
"""Reads the store, and returns some changes with the writes that would make them."""
CommitHook = Callable[[Store, Sequence[BeliefChange]], Sequence[Write]]
"""Returns more writes to commit together with some changes."""


class BeliefStorage:
    """Writes beliefs to a store, and reads what other processes have written.

    Args:
        table: The copy in memory. The beliefs that it has now count as the initial ones.
        name: The name under which the beliefs are stored.
        store: The store. With None, only the table is written until `attach` is called.
    """

    def __init__(self, table: BeliefTable, name: str, store: Store | None) -> None:
        self.store = store
        self.is_learning = False
        """True while the listeners are being told about the writes of other processes."""
        self._table = table
        self._name = name
        self._log_key = store_key("belief-log", name)
        self._initial = table.copy()
        self._last_saved = self._initial  # What the table held when it last had a store.
        self._commit_hooks: dict[object, CommitHook] = {}
        self._writer_id = ""
        self._epoch: int | None = None  # It is None until the first load.
        self._log_position = 0
        self._writes_since_catch_up = 0
        self._lock: anyio.Lock | None = None
        self._lock_users = 0

    def add_commit_hook(self, owner: object, hook: CommitHook) -> None:
        self._commit_hooks[owner] = hook

    def remove_commit_hook(self, owner: object) -> None:
        del self._commit_hooks[owner]

    async def attach(self, store: Store | None) -> None:
        """Use another store from now on, and save there whatever was written without one."""
        async with self._take_turn():
            if self.store is not None:
                self._last_saved = self._table.copy()
            while store is not None and (unsaved := self._unsaved_keys()):
                now = self._table.copy()
                writes = [self._write(key, now.get(key), None) for key in unsaved]
                await store.commit([*writes, self._log_entry(unsaved)])
                self._last_saved = now
            self.store, self._epoch, self._log_position = store, None, 0
            if store is not None:
                self._last_saved = {}
                await self._catch_up(store)

    async def refresh(self) -> None:
        if (store := self.store) is not None:
            async with suspend_on_store_error(), self._take_turn():
                await self._catch_up(store)

    # Writing

    def proposal_for_one(self, key: str, decide: Decide) -> Proposal:
        return partial(self._propose_one, key, decide)

    def proposal_for_many(self, decide: DecideMany) -> Proposal:
        return partial(self._propose_many, decide)

    async def commit(self, store: Store, propose: Proposal) -> list[BeliefChange]:
        """Make the proposed changes, and propose again if another process gets in first."""
        async with suspend_on_store_error(), self._take_turn():
            for attempt in range(MAX_ATTEMPTS):
                changes, writes = await propose(store)
                try:
                    if writes:
                        writes += self._hooks_writes(store, changes, None)
                        with anyio.CancelScope(shield=True):  # The table must learn the outcome.
                            await store.commit(writes)
                except Conflict:
                    await anyio.sleep(_jitter() * attempt * 5e-4)
                except StoreError:
                    self._distrust_own_writes()
                    raise
                else:
                    self._table.apply(changes)
                    return changes
        raise Conflict(self._key(changes[0].key))

    async def commit_in_run(
        self,
        ctx: Context[Any],
        name: str,
        propose: Proposal,
        describe: Callable[[list[BeliefChange]], Any],
        writer: object,
    ) -> Any:
        """Make the proposed changes in one commit with the run's record of them.

        Args:
            ctx: The scope of the record.
            name: The name of the record.
            propose: Returns the changes.
            describe: Returns the record for the changes.
            writer: The owner of a commit hook that is not needed, as the record does its job.

        Returns:
            The record.
        """
        changes: list[BeliefChange] = []
        has_turn = False
        async with AsyncExitStack() as stack:

            async def transaction() -> tuple[Any, Sequence[Write]]:
                nonlocal changes, has_turn
                if not has_turn:  # A replay does not get here, so it waits for nobody.
                    await stack.enter_async_context(self._take_turn())
                    has_turn = True
                changes, writes = await propose(ctx.runtime.store)
                if writes:
                    writes += self._hooks_writes(ctx.runtime.store, changes, writer)
                return describe(changes), writes

            try:
                record = await ctx.transact(name, transaction)
            except BaseException:
                self._distrust_own_writes()
                raise
            self._table.apply(changes)
        return record

    async def _propose_one(
        self, key: str, decide: Decide, store: Store
    ) -> tuple[list[BeliefChange], list[Write]]:
        if self._epoch is None or self._writes_since_catch_up > _MAX_LOG_LENGTH:
            await self._catch_up(store)
        entry = await store.get(self._key(key))
        if stamp_of(self._belief_in(key, entry)) != stamp_of(self._table.belief(key)):
            await self._catch_up(store)  # The other process may have changed more beliefs with it.
            entry = await store.get(self._key(key))
            self._learn({key: entry})
        change = self._table.propose(key, decide)
        if change.new is change.old:
            return [change], []
        self._writes_since_catch_up += 1
        write = self._write(key, change.new, entry.version if entry else 0)
        return [change], [write, self._log_entry([key])]

    async def _propose_many(
        self, decide: DecideMany, store: Store
    ) -> tuple[list[BeliefChange], list[Write]]:
        """`decide` may read any belief, so the commit requires that the log has not grown."""
        await self._catch_up(store)
        changes = [each for each in self._table.propose_many(decide) if each.new is not each.old]
        if not changes:
            return [], []
        return changes, [
            Check(self._log_key, expect=self._epoch or 0),
            *(self._write(change.key, change.new, None) for change in changes),
            self._log_entry([change.key for change in changes], expect=self._log_position),
        ]

    def _hooks_writes(
        self, store: Store, changes: Sequence[BeliefChange], writer: object
    ) -> list[Write]:
        hooks = (hook for owner, hook in self._commit_hooks.items() if owner is not writer)
        return [write for hook in hooks for write in hook(store, changes)]

    def _write(self, key: str, belief: Belief | None, expect: int | None) -> Write:
        if belief is not None:
            return Put(self._key(key), belief, expect=expect)
        if key in self._initial:  # Without a mark, the initial value would come back.
            return Put(self._key(key), {"removed": True}, expect=expect)
        return Delete(self._key(key), expect=expect)

    def _log_entry(self, keys: Sequence[str], expect: int | None = None) -> Write:
        self._writer_id = self._writer_id or new_id()[:12]
        return Append(self._log_key, [[key, self._writer_id] for key in keys], expect=expect)

    def _distrust_own_writes(self) -> None:
        """A failed write may have been made. With a new id, we read it as another's write."""
        self._writer_id = ""

    def _unsaved_keys(self) -> list[str]:
        saved, now = self._last_saved, self._table.copy()
        return [key for key in saved | now if saved.get(key) is not now.get(key)]

    # Reading

    async def _catch_up(self, store: Store) -> None:
        news = await store.read(self._log_key, start=self._log_position)
        epoch = head.version if (head := await store.get(self._log_key)) else 0
        position = self._log_position + len(news)
        keys = dict.fromkeys(key for key, writer in news if writer != self._writer_id)
        if position > max(_MAX_LOG_LENGTH, len(self._table)):
            epoch = await store.commit([Delete(self._log_key), Put(self._log_key, {})])
        if epoch != self._epoch:
            position = len(await store.read(self._log_key))
        if epoch != self._epoch or len(keys) > 20 + len(self._table) // 20:
            listed = await store.list(store_key("belief", self._name) + "/")
            found = {key_parts(entry.key)[2] or "": entry for entry in listed}
            self._learn(dict.fromkeys([*self._initial, *self._table.copy()]) | found)
        else:
            self._learn({key: await store.get(self._key(key)) for key in keys})
        self._epoch, self._log_position, self._writes_since_catch_up = epoch, position, 0

    def _learn(self, entries: Mapping[str, Entry | None]) -> None:
        """Bring the table up to date with what the store holds under some keys."""
        changes = (
            BeliefChange(key, self._table.belief(key), self._belief_in(key, entry))
            for key, entry in entries.items()
        )
        self.is_learning = True
        try:
            self._table.apply([c for c in changes if stamp_of(c.old) != stamp_of(c.new)])
        finally:
            self.is_learning = False

    def _belief_in(self, key: str, entry: Entry | None) -> Belief | None:
        if entry is None:
            return self._initial.get(key)
        if "removed" in (data := entry.value):
            return None
        return Belief(data["value"], data["source"], data["trust"], data["stamp"])

    def _key(self, key: str) -> str:
        return store_key("belief", self._name, key)

    @asynccontextmanager
    async def _take_turn(self) -> AsyncIterator[None]:
        """Make the writers of one process queue, so that they do not conflict with each other."""
        if not self._lock_users or self._lock is None:  # A lock belongs to one event loop.
            self._lock = anyio.Lock(fast_acquire=True)
        self._lock_users += 1
        try:
            async with self._lock:
                yield
        finally:
            self._lock_users -= 1
