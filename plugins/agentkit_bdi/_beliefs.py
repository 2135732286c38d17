"""What an agent holds true: the protocol, and the belief base in memory."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from random import SystemRandom
from typing import Any, Final, Literal, Protocol

from agentkit import DataError, Trust, UsageError
from agentkit.plugin import from_json, lowest_trust, to_data, to_json
from agentkit_bdi._keys import SortedKeys

log = logging.getLogger("agentkit")
MAX_KEY = 256
MAX_VALUE_BYTES = 4 * 1024 * 1024
_SCALARS = (bool, int, float)
_new_stamp = partial(SystemRandom().getrandbits, 62)  # a seeded generator would repeat after a fork


class _Absent(Enum):
    ABSENT = "ABSENT"


ABSENT: Final = _Absent.ABSENT
"""No belief at all, as opposed to the belief that something is None."""


@dataclass(slots=True)
class Belief:
    """A value, who said so, and how far they can be believed."""

    value: Any
    source: str | None = None
    trust: Trust = "trusted"
    stamp: int = field(default_factory=_new_stamp, repr=False, compare=False)
    """Tells this write from any other, even of the same value. It is 0 for an initial belief."""


@dataclass(slots=True)
class BeliefChange:
    """What a write found under `key`, and what it left there. None is no belief."""

    key: str
    old: Belief | None
    new: Belief | None

    @property
    def kind(self) -> Literal["added", "updated", "removed"]:
        return "added" if self.old is None else "removed" if self.new is None else "updated"


Decide = Callable[[Belief | None], Belief | None]
Listener = Callable[[BeliefChange], object]


class Beliefs(Protocol):
    """Beliefs to read, as conditions get them. A value that is read is a copy."""

    __slots__ = ()

    def belief(self, key: str) -> Belief | None:
        """The belief under `key`, with its source and trust. Do not change it."""

    def scan(self, prefix: str = "") -> Mapping[str, Belief]:
        """The beliefs whose keys start with `prefix`, in order of key. Do not change them."""

    def get(self, key: str, default: Any = None) -> Any:
        belief = self.belief(key)
        return default if belief is None else copied(belief.value)

    def query(
        self, prefix: str = "", *, where: Callable[[str, Any], object] | None = None
    ) -> dict[str, Any]:
        """The values whose keys start with `prefix`, and for which `where(key, value)` holds."""
        values = {key: copied(belief.value) for key, belief in self.scan(prefix).items()}
        return values if where is None else {k: v for k, v in values.items() if where(k, v)}

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key, ABSENT)) is ABSENT:
            raise KeyError(key)
        return value

    def __contains__(self, key: str) -> bool:
        return self.belief(key) is not None


class BeliefBase(Beliefs, Protocol):
    """Beliefs to read and write. To make one, subclass it: `belief`, `scan`, `revise`, `watch`."""

    __slots__ = ()

    async def revise(self, key: str, decide: Decide) -> BeliefChange:
        """Replace the belief under `key` by `decide(belief)`, atomically, and tell the listeners.

        None is no belief. If `decide` returns what it was given, nothing is written or told.
        """

    def watch(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` with every change, as it is made. The function returned ends that."""

    async def refresh(self) -> None:
        """Catch up with what other processes have written."""
        return None

    async def set(
        self, key: str, value: Any, *, source: str | None = None, trust: Trust = "trusted"
    ) -> None:
        """Believe `value`, which is JSON data, whatever was believed before."""
        belief = self._stated(key, value, source, trust)
        await self.revise(key, lambda _: belief)

    async def remove(self, key: str) -> bool:
        """Forget a belief, and say whether there was one."""
        change = await self.revise(key, lambda _: None)
        self._noticed(change.old)
        return change.old is not None

    async def compare_and_set(
        self, key: str, expected: Any, value: Any, *, source: str | None = None
    ) -> bool:
        """Set `value` only if the belief is deeply equal to `expected`. Either may be `ABSENT`."""
        wanted = expected if expected is ABSENT else to_data(expected)

        def decide(old: Belief | None) -> Belief | None:
            if not _same(_value(old), wanted):
                return old
            return None if value is ABSENT else self._stated(key, value, source, _trust(old))

        change = await self.revise(key, decide)
        self._noticed(change.old)
        return _same(_value(change.old), wanted)

    async def update(
        self,
        key: str,
        reducer: Callable[[Any], Any],
        *,
        default: Any = None,
        source: str | None = None,
    ) -> Any:
        """Set `reducer(value)` atomically, and return it. An absent belief counts as `default`.

        Under contention `reducer` is called again, and after 100 attempts it raises `Conflict`.
        """

        def decide(old: Belief | None) -> Belief:
            value = reducer(copied(default if old is None else old.value))
            return self._stated(key, value, source, _trust(old))

        change = await self.revise(key, decide)
        self._noticed(change.old)
        return copied(_value(change.new))

    def _stated(self, key: str, value: Any, source: str | None, trust: Trust) -> Belief:
        return Belief(checked(key, value), source, lowest_trust(trust, "trusted"))

    def _noticed(self, belief: Belief | None) -> None:
        """The writer has learned something of this belief."""
        return None


class MemoryBeliefs(BeliefBase):
    """A belief base in this process's memory. Agents may share one."""

    def __init__(self, initial: Mapping[str, Any] | None = None) -> None:
        self._held = {
            k: Belief(checked(k, v), "initial", stamp=0) for k, v in (initial or {}).items()
        }
        self._sorted: SortedKeys | None = None  # made by the first scan
        self._listeners: tuple[Listener, ...] = ()

    def belief(self, key: str) -> Belief | None:
        return self._held.get(key)

    def scan(self, prefix: str = "") -> Mapping[str, Belief]:
        if self._sorted is None:
            self._sorted = SortedKeys(self._held)
        return {key: self._held[key] for key in self._sorted.starting_with(prefix)}

    async def revise(self, key: str, decide: Decide) -> BeliefChange:
        return self._revise_now(key, decide)

    def _revise_now(self, key: str, decide: Decide) -> BeliefChange:
        old = self._held.get(key)
        return self._apply(BeliefChange(key, old, decide(old)))

    def watch(self, listener: Listener) -> Callable[[], None]:
        def unwatch() -> None:
            self._listeners = tuple(other for other in self._listeners if other is not listener)

        self._listeners += (listener,)
        return unwatch

    def _apply(self, change: BeliefChange) -> BeliefChange:
        key, keys = change.key, self._sorted
        if change.new is change.old:
            return change
        if change.new is None:
            del self._held[key]
            if keys is not None:
                keys.remove(key)
        else:
            self._held[key] = change.new
            if keys is not None and change.old is None:
                keys.add(key)
        for listener in self._listeners:
            try:
                listener(change)
            except Exception:
                log.exception("A listener failed on a change of belief %r", key)
        return change


def checked(key: str, value: Any) -> Any:
    """A private copy of `value` as JSON data, if it and its key can be stored."""
    if type(key) is not str or not 0 < len(key) <= MAX_KEY or not key.isprintable():
        raise UsageError(f"A belief's key is 1 to {MAX_KEY} printable characters, not {key!r:.60}.")
    if value is None or type(value) in _SCALARS:
        return to_data(value)
    if value is ABSENT:
        raise UsageError(f"ABSENT is not a value. To forget {key!r}, use remove().")
    if len(text := to_json(value)) > MAX_VALUE_BYTES:
        raise DataError(f"Belief {key!r} is {len(text):,} bytes, past the limit of 4 MiB.")
    return from_json(text)


def copied(value: Any) -> Any:
    return to_data(value) if type(value) in (dict, list) else value


def dump_belief(belief: Belief | None) -> list[Any] | None:
    """The form in journals."""
    return belief and [belief.value, belief.source, belief.trust, belief.stamp]  # type: ignore[return-value]


def load_belief(data: list[Any] | None) -> Belief | None:
    return None if data is None else Belief(*data)


def _value(belief: Belief | None) -> Any:
    return ABSENT if belief is None else belief.value


def _trust(belief: Belief | None) -> Trust:
    return "trusted" if belief is None else belief.trust


def _same(a: Any, b: Any) -> bool:
    """Equality as JSON has it, where true is not 1."""
    if type(a) is dict and type(b) is dict:
        return a.keys() == b.keys() and all(_same(item, b[key]) for key, item in a.items())
    if type(a) is list and type(b) is list:
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b) and (type(a) is bool) == (type(b) is bool)
