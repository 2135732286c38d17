"""Belief bases that are kept on a store."""

from collections.abc import Mapping
from typing import Any, cast

from agentkit import Store, UsageError
from agentkit_bdi._belief import Belief, BeliefChange
from agentkit_bdi._beliefs import BeliefBase, Decide, DecideMany, revise_in_turn
from agentkit_bdi._memory import BeliefTable, MemoryBeliefs, initial_beliefs
from agentkit_bdi._storage import BeliefStorage


class PersistentBeliefs(MemoryBeliefs):
    """Beliefs that are read from memory, and written to a store whenever they have one."""

    def __init__(self, store: Store | None, name: str, initial: Mapping[str, Belief]) -> None:
        self._table = BeliefTable(initial)
        self._storage = BeliefStorage(self._table, name, store)

    async def revise(self, key: str, decide: Decide) -> BeliefChange:
        storage = self._storage
        if storage.store is None:
            return await super().revise(key, decide)
        return (await storage.commit(storage.store, storage.proposal_for_one(key, decide)))[0]

    async def refresh(self) -> None:
        await self._storage.refresh()

    async def _revise_many(self, decide: DecideMany) -> list[BeliefChange]:
        storage = self._storage
        if type(self).revise is not PersistentBeliefs.revise:  # A subclass wants every write.
            return await revise_in_turn(self, decide)
        if storage.store is not None:
            return await storage.commit(storage.store, storage.proposal_for_many(decide))
        changes = self._table.propose_many(decide)
        self._table.apply(changes)
        return changes


class StoreBeliefs(PersistentBeliefs):
    """Beliefs that are kept on a store, so that agents and processes can share them.

    Writes are atomic across processes. Reads come from a copy in memory. An agent brings that copy
    up to date at each task, tick and query, and other code does so with `await beliefs.refresh()`.

    Args:
        store: The store, such as `runtime.store`.
        name: Identifies these beliefs on the store.
        initial: The values to begin with. Each holds until its key is first written or removed.

    Raises:
        UsageError: The store cannot commit atomically, or a key is not valid.
    """

    def __init__(self, store: Store, name: str, initial: Mapping[str, Any] | None = None) -> None:
        if not getattr(store, "atomic", True):
            raise UsageError(
                f"A {type(store).__name__} cannot commit atomically, so it cannot hold beliefs. "
                "Use a store such as SQLite or Redis."
            )
        super().__init__(store, name, initial_beliefs(initial))


class OwnBeliefs(PersistentBeliefs):
    """An agent's default beliefs, which move to its runtime's store if that store is durable."""

    def __init__(self, name: str, initial: Mapping[str, Belief]) -> None:
        super().__init__(None, name, initial)


def storage_of(beliefs: BeliefBase) -> BeliefStorage | None:
    """Return the storage behind a belief base, if it has one. It is not part of the public API."""
    return beliefs._storage if isinstance(beliefs, PersistentBeliefs) else None  # noqa: SLF001


def table_of(beliefs: BeliefBase) -> BeliefTable | None:
    """Return the table behind a belief base, unless its class may want to see reads or writes."""
    is_built_in = type(beliefs) in (MemoryBeliefs, OwnBeliefs, StoreBeliefs)
    return cast(MemoryBeliefs, beliefs)._table if is_built_in else None  # noqa: SLF001
