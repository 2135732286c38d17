"""The protocols through which beliefs are read and written."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from agentkit import Trust, UsageError
from agentkit.plugin import lowest_trust, to_data
from agentkit_bdi._belief import (
    ABSENT,
    SCALARS,
    Belief,
    BeliefChange,
    copy_value,
    same_value,
    storable_value,
)

Decide = Callable[[Belief | None], Belief | None]
DecideMany = Callable[["Beliefs"], Mapping[str, Belief | None]]
Listener = Callable[[BeliefChange], object]


class Beliefs(Protocol):
    """Beliefs that can be read. This is what a condition is given.

    Reading never waits. `beliefs[key]` raises `KeyError` if there is no such belief, and
    `key in beliefs` says whether there is one.
    """

    __slots__ = ()

    def belief(self, key: str) -> Belief | None:
        """Return a belief with its source and trust. Do not change it.

        Args:
            key: The belief's key.

        Returns:
            The belief, or None if there is none.
        """

    def scan(self, prefix: str = "") -> Mapping[str, Belief]:
        """Return several beliefs with their sources and trust. Do not change them.

        Args:
            prefix: What their keys begin with.

        Returns:
            The beliefs by key, sorted by key.
        """

    def get(self, key: str, default: Any = None) -> Any:
        """Return a copy of a belief's value.

        Args:
            key: The belief's key.
            default: What to return if there is no such belief.
        """
        if (belief := self.belief(key)) is None:
            return default
        return belief.value if type(belief.value) in SCALARS else copy_value(belief.value)

    def query(
        self, prefix: str = "", *, where: Callable[[str, Any], object] | None = None
    ) -> dict[str, Any]:
        """Return copies of the values of several beliefs.

        Args:
            prefix: What their keys begin with.
            where: Keeps only the beliefs for which `where(key, value)` is true.

        Returns:
            The values by their whole key, sorted by key.
        """
        values = {key: copy_value(belief.value) for key, belief in self.scan(prefix).items()}
        return values if where is None else {k: v for k, v in values.items() if where(k, v)}

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key, ABSENT)) is ABSENT:
            if not isinstance(key, str):  # A `for` loop gets here too, with the key 0.
                raise KeyError(f"{key!r} is not a string. To list beliefs, use beliefs.query().")
            raise KeyError(key)
        return value

    def __contains__(self, key: str) -> bool:
        return self.belief(key) is not None


class BeliefBase(Beliefs, Protocol):
    """Beliefs that can be read and written, such as `agent.beliefs` and `it.beliefs`.

    A key is 1 to 256 printable characters, and a value is JSON data of up to 4 MiB. To keep beliefs
    somewhere else, subclass this and write `belief`, `scan`, `revise` and `watch`.
    """

    __slots__ = ()

    async def revise(self, key: str, decide: Decide) -> BeliefChange:
        """Replace one belief atomically, and tell the listeners. The other writes build on this.

        Args:
            key: The belief's key.
            decide: Takes the present belief and returns the new one. None stands for no belief.
                If it returns what it was given, nothing is written and no listener is called.

        Returns:
            The belief before and after.
        """

    def watch(self, listener: Listener) -> Callable[[], None]:
        """Have a function called with every change, as soon as it is made.

        Args:
            listener: A plain function of a `BeliefChange`. If it raises, the error is logged.

        Returns:
            A function that stops the calls.
        """

    async def refresh(self) -> None:
        """Read what other processes have written since the last time."""
        return None

    async def set(
        self, key: str, value: Any, *, source: str | None = None, trust: Trust = "trusted"
    ) -> None:
        """Set a belief, whatever was believed before.

        Args:
            key: The belief's key.
            value: JSON data. A tuple or a set is stored as a list, with a warning.
            source: Who said so. In a plan, the default is the agent's name.
            trust: How far the value can be trusted.

        Raises:
            UsageError: The key is not valid.
            DataError: The value is not JSON data, or is too large.
        """
        belief = self._new_belief(key, value, source, trust)
        await self.revise(key, always(belief))

    async def remove(self, key: str) -> bool:
        """Forget a belief.

        Args:
            key: The belief's key.

        Returns:
            Whether there was such a belief.
        """
        change = await self.revise(key, lambda _: None)
        self._note_read(change.old)
        return change.old is not None

    async def compare_and_set(
        self, key: str, expected: Any, value: Any, *, source: str | None = None
    ) -> bool:
        """Set a belief only if it has the expected value. Use this to claim something.

        Args:
            key: The belief's key.
            expected: The value that it must have, compared deeply, or `ABSENT` for no belief.
            value: The new value, or `ABSENT` to remove the belief.
            source: Who said so. In a plan, the default is the agent's name.

        Returns:
            Whether the belief had the expected value, and so was set.

        Raises:
            UsageError: The key is not valid.
            DataError: The value is not JSON data, or is too large.
        """
        wanted = expected if expected is ABSENT else to_data(expected)

        def decide(old: Belief | None) -> Belief | None:
            if not same_value(_value_of(old), wanted):
                return old
            if value is ABSENT:
                return None
            return self._new_belief(key, value, source, _trust_of(old))

        change = await self.revise(key, decide)
        self._note_read(change.old)
        return same_value(_value_of(change.old), wanted)

    async def update(
        self,
        key: str,
        reducer: Callable[[Any], Any],
        *,
        default: Any = None,
        source: str | None = None,
    ) -> Any:
        """Compute a belief's new value from its present one, atomically.

        Args:
            key: The belief's key.
            reducer: Takes the present value and returns the new one. If another process writes
                meanwhile, it is called again.
            default: What `reducer` is given if there is no such belief.
            source: Who said so. In a plan, the default is the agent's name.

        Returns:
            The new value.

        Raises:
            Conflict: Other processes got in first 100 times in a row.
        """

        def decide(old: Belief | None) -> Belief:
            value = reducer(copy_value(default if old is None else old.value))
            return self._new_belief(key, value, source, _trust_of(old))

        change = await self.revise(key, decide)
        self._note_read(change.old)
        return copy_value(_value_of(change.new))

    async def replace(
        self,
        prefix: str,
        values: Mapping[str, Any],
        *,
        source: str | None = None,
        trust: Trust = "trusted",
    ) -> None:
        """Replace all beliefs under a prefix in one change, for example with what a sensor sees.

        `replace("see.", {"a": 1})` sets `see.a` and removes every other belief under `see.`.
        Conditions never see half of the change. A belief whose value, source and trust stay the
        same is not written, so it wakes nothing.

        Args:
            prefix: What the keys begin with.
            values: The new values, by the rest of their keys.
            source: Who said so. In a plan, the default is the agent's name.
            trust: How far the values can be trusted.

        Raises:
            UsageError: `values` is not a mapping, or a key is not valid. Nothing is changed.
            DataError: A value is not JSON data, or is too large. Nothing is changed.
        """
        if not isinstance(prefix, str) or not isinstance(values, Mapping):
            raise UsageError(
                'replace() takes a prefix and a mapping, as in replace("see.", {"a": 1}), '
                f"but got {prefix!r:.60} and {values!r:.60}."
            )
        wanted: dict[str, Belief] = {}
        for name, value in values.items():
            if not isinstance(name, str):
                raise UsageError(f"The keys in replace() must be strings, but got {name!r:.60}.")
            wanted[prefix + name] = self._new_belief(prefix + name, value, source, trust)

        def decide(beliefs: Beliefs) -> dict[str, Belief | None]:
            present = beliefs.scan(prefix)
            removed = {key: None for key in present if key not in wanted}
            written = {k: new for k, new in wanted.items() if not _says_same(present.get(k), new)}
            return removed | written

        await self._revise_many(decide)

    async def _revise_many(self, decide: DecideMany) -> list[BeliefChange]:
        """Write several beliefs as one change. A base that can do so atomically overrides this."""
        return await revise_in_turn(self, decide)

    def _new_belief(self, key: str, value: Any, source: str | None, trust: Trust) -> Belief:
        return Belief(storable_value(key, value), source, lowest_trust(trust, "trusted"))

    def _note_read(self, belief: Belief | None) -> None:
        """Called when a write has told its caller something about a belief."""
        return None


async def revise_many(base: BeliefBase, decide: DecideMany) -> list[BeliefChange]:
    """Write several beliefs as one change, even to a base that is no subclass of `BeliefBase`."""
    revise = getattr(base, "_revise_many", None) or partial(revise_in_turn, base)
    changes: list[BeliefChange] = await revise(decide)
    return changes


class _Batch:
    """The reactions that wait until all writes of one change have been made."""

    def __init__(self) -> None:
        self.is_open = True
        self.reactions: list[Callable[[], object]] = []


_BATCH: ContextVar[_Batch | None] = ContextVar("agentkit_bdi_batch", default=None)


async def revise_in_turn(base: BeliefBase, decide: DecideMany) -> list[BeliefChange]:
    """Write beliefs one at a time, and let agents react only after the last."""
    token = _BATCH.set(batch := _Batch())
    try:
        return [await base.revise(key, always(new)) for key, new in decide(base).items()]
    finally:
        _BATCH.reset(token)
        batch.is_open = False  # A task that was started meanwhile has inherited the variable.
        for react in batch.reactions:
            react()


def call_when_complete(listener: Listener, change: BeliefChange) -> None:
    """Call a listener now, or later if the change is part of one that is only half made."""
    if (batch := _BATCH.get()) is not None and batch.is_open:
        batch.reactions.append(partial(listener, change))
    else:
        listener(change)


def always(belief: Belief | None) -> Decide:
    return lambda _: belief


def _says_same(old: Belief | None, new: Belief) -> bool:
    return old == new and same_value(_value_of(old), new.value)


def _value_of(belief: Belief | None) -> Any:
    return ABSENT if belief is None else belief.value


def _trust_of(belief: Belief | None) -> Trust:
    return "trusted" if belief is None else belief.trust
