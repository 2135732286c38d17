"""Beliefs in this process's memory."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentkit_bdi._belief import Belief, BeliefChange, storable_value
from agentkit_bdi._beliefs import BeliefBase, Beliefs, Decide, DecideMany, Listener, revise_in_turn
from agentkit_bdi._keys import SortedKeys

log = logging.getLogger("agentkit")


class BeliefTable(Beliefs):
    """Holds beliefs by key, and tells its listeners about each change."""

    def __init__(self, initial: Mapping[str, Belief]) -> None:
        self._beliefs = dict(initial)
        self._sorted_keys: SortedKeys | None = None  # The first scan makes this.
        self._listeners: tuple[Listener, ...] = ()

    def __len__(self) -> int:
        return len(self._beliefs)

    def belief(self, key: str) -> Belief | None:
        return self._beliefs.get(key)

    def scan(self, prefix: str = "") -> Mapping[str, Belief]:
        if self._sorted_keys is None:
            self._sorted_keys = SortedKeys(self._beliefs)
        return {key: self._beliefs[key] for key in self._sorted_keys.starting_with(prefix)}

    def copy(self) -> dict[str, Belief]:
        return dict(self._beliefs)

    def watch(self, listener: Listener) -> Callable[[], None]:
        def unwatch() -> None:
            self._listeners = tuple(other for other in self._listeners if other is not listener)

        self._listeners += (listener,)
        return unwatch

    def propose(self, key: str, decide: Decide) -> BeliefChange:
        """Return the change that `decide` asks for, without making it."""
        old = self._beliefs.get(key)
        return BeliefChange(key, old, decide(old))

    def propose_many(self, decide: DecideMany) -> list[BeliefChange]:
        return [BeliefChange(key, self.belief(key), new) for key, new in decide(self).items()]

    def apply(self, changes: Sequence[BeliefChange]) -> None:
        """Make all of the changes, and only then tell the listeners."""
        for change in changes:
            self.store(change)
        for change in changes:
            self.announce(change)

    def store(self, change: BeliefChange) -> None:
        keys = self._sorted_keys
        if change.new is not None:
            self._beliefs[change.key] = change.new
            if keys is not None and change.old is None:
                keys.add(change.key)
        elif change.old is not None:
            del self._beliefs[change.key]
            if keys is not None:
                keys.remove(change.key)

    def announce(self, change: BeliefChange) -> None:
        for listener in self._listeners if change.new is not change.old else ():
            try:
                listener(change)
            except Exception:
                log.exception("A listener failed on a change of belief %r", change.key)


class MemoryBeliefs(BeliefBase):
    """Beliefs that live in this process's memory. Several agents can share one of these.

    Args:
        initial: The values to begin with, by key.

    Raises:
        UsageError: A key is not valid.
        DataError: A value is not JSON data, or is too large.
    """

    def __init__(self, initial: Mapping[str, Any] | None = None) -> None:
        self._table = BeliefTable(initial_beliefs(initial))

    def belief(self, key: str) -> Belief | None:
        return self._table.belief(key)

    def scan(self, prefix: str = "") -> Mapping[str, Belief]:
        return self._table.scan(prefix)

    def watch(self, listener: Listener) -> Callable[[], None]:
        return self._table.watch(listener)

    async def revise(self, key: str, decide: Decide) -> BeliefChange:
        change = self._table.propose(key, decide)
        self._table.apply((change,))
        return change

    async def _revise_many(self, decide: DecideMany) -> list[BeliefChange]:
        if type(self).revise is not MemoryBeliefs.revise:  # A subclass wants to see every write.
            return await revise_in_turn(self, decide)
        changes = self._table.propose_many(decide)
        self._table.apply(changes)
        return changes


def initial_beliefs(values: Mapping[str, Any] | None) -> dict[str, Belief]:
    return {
        key: Belief(storable_value(key, value), "initial", stamp=0)
        for key, value in (values or {}).items()
    }
