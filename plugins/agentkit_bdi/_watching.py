"""Conditions on beliefs, indexed by what they read, so that a change wakes only its own."""

from collections.abc import Callable, Mapping
from itertools import count
from operator import attrgetter

from agentkit import Trust
from agentkit.plugin import lowest_trust
from agentkit_bdi._beliefs import Belief, BeliefChange, Beliefs

_births = count()
_by_age = attrgetter("born")


class Reading(Beliefs):
    """One look at the beliefs, which notes what was read. `instead` overrides some of them."""

    __slots__ = ("_base", "_instead", "keys", "prefixes", "trust")

    def __init__(self, base: Beliefs, instead: Mapping[str, Belief | None] | None = None) -> None:
        self._base = base
        self._instead = instead
        self.keys: dict[str, Belief | None] = {}
        self.prefixes: tuple[str, ...] = ()
        self.trust: Trust = "trusted"

    def belief(self, key: str) -> Belief | None:
        instead = self._instead
        belief = instead[key] if instead and key in instead else self._base.belief(key)
        self.keys[key] = belief
        if belief is not None and belief.trust != "trusted":
            self.trust = lowest_trust(self.trust, belief.trust)
        return belief

    def scan(self, prefix: str = "") -> Mapping[str, Belief]:
        self.prefixes += (prefix,)
        found = self._base.scan(prefix)
        if self._instead:
            both = {**found, **{k: b for k, b in self._instead.items() if k.startswith(prefix)}}
            found = {key: belief for key in sorted(both) if (belief := both[key]) is not None}
        for belief in found.values():
            self.trust = lowest_trust(self.trust, belief.trust)
        return found

    def __str__(self) -> str:
        read = [
            f"{key} is absent" if belief is None else f"{key}={belief.value!r:.80}"
            for key, belief in self.keys.items()
        ]
        return ", ".join([*read, *(f"{prefix}*" for prefix in self.prefixes)][:10])


class Watch:
    """Someone who wants to look again when anything that they last read has changed."""

    __slots__ = ("born", "keys", "prefixes", "wake")

    def __init__(self, wake: Callable[[BeliefChange], None]) -> None:
        self.wake = wake
        self.born = next(_births)
        self.keys: tuple[str, ...] = ()
        self.prefixes: tuple[str, ...] = ()


class Watches:
    __slots__ = ("_by_key", "_by_prefix")

    def __init__(self) -> None:
        self._by_key: dict[str, set[Watch]] = {}
        self._by_prefix: dict[str, set[Watch]] = {}

    def follow(self, watch: Watch, reading: Reading | None) -> None:
        """Index `watch` by what `reading` read, and by nothing else."""
        keys, prefixes = ((), ()) if reading is None else (tuple(reading.keys), reading.prefixes)
        if keys != watch.keys:
            _move(self._by_key, watch, watch.keys, keys)
        if prefixes != watch.prefixes:
            _move(self._by_prefix, watch, watch.prefixes, prefixes)
        watch.keys, watch.prefixes = keys, prefixes

    def wake(self, change: BeliefChange) -> None:
        if change.key in self._by_key or self._by_prefix:
            for watch in self.concerned(change.key):
                watch.wake(change)

    def concerned(self, key: str) -> list[Watch]:
        """The watches that read `key`, oldest first."""
        found = self._by_key.get(key)
        if by_prefix := self._by_prefix:
            found = set(found or ())
            for end in range(len(key) + 1):
                found.update(by_prefix.get(key[:end], ()))
        return sorted(found, key=_by_age) if found else []


def _move(
    index: dict[str, set[Watch]], watch: Watch, old: tuple[str, ...], new: tuple[str, ...]
) -> None:
    for name in set(old):
        index[name].remove(watch)
        if not index[name]:
            del index[name]
    for name in new:
        index.setdefault(name, set()).add(watch)
