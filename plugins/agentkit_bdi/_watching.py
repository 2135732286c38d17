"""Conditions on beliefs, indexed by what they read, so that a change wakes only a few of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from agentkit import Trust
from agentkit.plugin import lowest_trust
from agentkit_bdi._belief import Belief, BeliefChange
from agentkit_bdi._beliefs import Beliefs

T = TypeVar("T")
_MAX_SHOWN = 10
_MAX_MISSES = 1000
_numbers = count()


class Reading(Beliefs):
    """One look at the beliefs, which notes what was read and how far that can be trusted.

    Args:
        base: The beliefs.
        overrides: Beliefs to show instead of those in `base`. None hides a belief.
    """

    __slots__ = ("_base", "_overrides", "keys", "prefixes", "trust")

    def __init__(self, base: Beliefs, overrides: Mapping[str, Belief | None] | None = None) -> None:
        self._base = base
        self._overrides = overrides
        self.keys: dict[str, Belief | None] = {}
        self.prefixes: tuple[str, ...] = ()
        self.trust: Trust = "trusted"

    def belief(self, key: str) -> Belief | None:
        overrides = self._overrides
        belief = overrides[key] if overrides and key in overrides else self._base.belief(key)
        self.keys[key] = belief
        if belief is not None and belief.trust != "trusted":
            self.trust = lowest_trust(self.trust, belief.trust)
        return belief

    def scan(self, prefix: str = "") -> Mapping[str, Belief]:
        self.prefixes += (prefix,)
        found = self._base.scan(prefix)
        if self._overrides:
            both = {**found, **{k: b for k, b in self._overrides.items() if k.startswith(prefix)}}
            found = {key: belief for key in sorted(both) if (belief := both[key]) is not None}
        for belief in found.values():
            self.trust = lowest_trust(self.trust, belief.trust)
        return found

    def __str__(self) -> str:
        read = [
            f"{key} is absent" if belief is None else f"{key}={belief.value!r:.80}"
            for key, belief in self.keys.items()
        ]
        return ", ".join([*read, *(f"{prefix}*" for prefix in self.prefixes)][:_MAX_SHOWN])


class KeyIndex(Generic[T]):
    """Finds the items that are filed under a key, or under any prefix of it."""

    __slots__ = ("_by_key", "_by_prefix", "_prefix_lengths", "misses")

    def __init__(self) -> None:
        self._by_key: dict[str, set[T]] = {}
        self._by_prefix: dict[str, set[T]] = {}
        self._prefix_lengths: Counter[int] = Counter()
        self.misses: set[str] = set()
        """Some keys that were looked up lately and have no item. This is always the same set."""

    def add(self, item: T, keys: Iterable[str] = (), prefixes: Iterable[str] = ()) -> None:
        self.misses.clear()
        for key in keys:
            self._by_key.setdefault(key, set()).add(item)
        for prefix in set(prefixes):
            self._by_prefix.setdefault(prefix, set()).add(item)
            self._prefix_lengths[len(prefix)] += 1

    def remove(self, item: T, keys: Iterable[str], prefixes: Iterable[str]) -> None:
        for key in keys:
            _discard(self._by_key, key, item)
        for prefix in set(prefixes):
            _discard(self._by_prefix, prefix, item)
            self._prefix_lengths -= {len(prefix): 1}

    def find(self, key: str) -> set[T] | None:
        """Return the items, or None if there are none. Do not change the set."""
        found = self._by_key.get(key)
        for length in self._prefix_lengths:
            if (more := self._by_prefix.get(key[:length])) is not None:
                found = more if found is None else found | more
        if found is None:
            if len(self.misses) >= _MAX_MISSES:
                self.misses.clear()
            self.misses.add(key)
        return found


def _discard(index: dict[str, set[T]], name: str, item: T) -> None:
    index[name].remove(item)
    if not index[name]:
        del index[name]


class Watch:
    """A wish to be woken when anything that a condition last read has changed."""

    __slots__ = ("number", "wake")

    def __init__(self, wake: Callable[[BeliefChange], None]) -> None:
        self.wake = wake
        self.number = next(_numbers)


class Watches:
    """All of the watches on one agent's beliefs."""

    __slots__ = ("_followed", "_index", "unwatched_keys")

    def __init__(self) -> None:
        self._index: KeyIndex[Watch] = KeyIndex()
        self.unwatched_keys = self._index.misses
        self._followed: dict[Watch, tuple[tuple[str, ...], tuple[str, ...]]] = {}

    def follow(self, watch: Watch, reading: Reading) -> None:
        """From now on, wake `watch` for what `reading` read and for nothing else."""
        read = tuple(reading.keys), reading.prefixes
        if read != self._followed.get(watch):
            self.remove(watch)
            self._followed[watch] = read
            self._index.add(watch, *read)

    def remove(self, watch: Watch) -> None:
        if (read := self._followed.pop(watch, None)) is not None:
            self._index.remove(watch, *read)

    def affected_by(self, key: str) -> list[Watch]:
        """Return the watches that read a key, oldest first."""
        found = self._index.find(key)
        return sorted(found, key=attrgetter("number")) if found else []
