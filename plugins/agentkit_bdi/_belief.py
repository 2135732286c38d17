"""A single belief, a change to one, and the forms in which they are stored."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import count
from random import SystemRandom
from typing import Any, Final, Literal

from agentkit import DataError, Trust, UsageError
from agentkit.plugin import from_json, to_data, to_json
from agentkit_bdi._checks import warn_if_never_equal

MAX_KEY_LENGTH = 256
MAX_VALUE_BYTES = 4 * 1024 * 1024
SCALARS = frozenset({bool, int, float, type(None)})
_CONTAINERS = frozenset({dict, list})
ChangeKind = Literal["added", "updated", "removed"]
_new_stamp = partial(SystemRandom().getrandbits, 62)  # A seeded generator repeats after a fork.


class _Absent(Enum):
    ABSENT = "ABSENT"


ABSENT: Final = _Absent.ABSENT
"""Stands for no belief at all, which differs from a belief whose value is None."""


@dataclass(slots=True)
class Belief:
    """A value that an agent holds to be true, and where it came from.

    Args:
        value: The value, as JSON data.
        source: Who said so: an agent's name, a message's sender, or "initial".
        trust: How far the value can be trusted. A run that reads it is trusted no further.
        stamp: Tells this write from every other, even one of the same value. It is 0 for an
            initial belief.
    """

    value: Any
    source: str | None = None
    trust: Trust = "trusted"
    stamp: int = field(default_factory=_new_stamp, repr=False, compare=False)


@dataclass(slots=True)
class BeliefChange:
    """A change to one belief. Listeners get one, and so do `on_belief` handlers as `it.change`.

    Args:
        key: The belief's key.
        old: The belief before the change, or None if there was none.
        new: The belief after the change, or None if it was removed.
    """

    key: str
    old: Belief | None
    new: Belief | None

    @property
    def kind(self) -> ChangeKind:
        """Whether the belief was "added", "updated" or "removed"."""
        return "added" if self.old is None else "removed" if self.new is None else "updated"

    @property
    def value(self) -> Any:
        """A copy of the new value. For a removal, it is the value that was removed."""
        belief = self.new or self.old
        return None if belief is None else copy_value(belief.value)

    @property
    def source(self) -> str | None:
        """The source of the new belief. For a removal, it is that of the removed belief."""
        belief = self.new or self.old
        return None if belief is None else belief.source


def storable_value(key: str, value: Any) -> Any:
    """Return a private copy of a value as JSON data, if it and its key can be stored."""
    if type(key) is not str or not 0 < len(key) <= MAX_KEY_LENGTH or not key.isprintable():
        raise UsageError(
            f"A belief's key must be 1 to {MAX_KEY_LENGTH} printable characters, "
            f"but got {key!r:.60}."
        )
    if type(value) in SCALARS and (type(value) is not int or value.bit_length() < 64):
        return value
    if value is ABSENT:
        raise UsageError(f"ABSENT is not a value. To forget {key!r}, use remove().")
    if len(text := to_json(value)) > MAX_VALUE_BYTES:
        raise DataError(
            f"Belief {key!r} is {len(text):,} bytes, which is past the limit of 4 MiB. "
            "Split it over several keys."
        )
    stored = from_json(text)
    if isinstance(stored, (list, dict)) and (isinstance(value, tuple) or stored != value):
        warn_if_never_equal(value, stored, f"Belief {key!r}")
    return stored


def copy_value(value: Any) -> Any:
    return to_data(value) if type(value) in _CONTAINERS else value


def same_value(first: Any, second: Any) -> bool:
    """Compare as JSON does, where true is not 1."""
    if type(first) is dict and type(second) is dict:
        return first.keys() == second.keys() and all(
            same_value(item, second[key]) for key, item in first.items()
        )
    if type(first) is list and type(second) is list:
        return len(first) == len(second) and all(map(same_value, first, second))
    return bool(first == second) and (type(first) is bool) == (type(second) is bool)


def new_stamps() -> Iterator[int]:
    """Return stamps that follow a random one, which is cheaper than drawing each of them."""
    return count(_new_stamp())


def stamp_of(belief: Belief | None) -> int | None:
    return None if belief is None else belief.stamp


def dump_belief(belief: Belief | None) -> list[Any] | None:
    """Return the form that a belief has in a journal."""
    return None if belief is None else [belief.value, belief.source, belief.trust, belief.stamp]


def load_belief(data: list[Any] | None) -> Belief | None:
    return None if data is None else Belief(*data)


def dump_change(change: BeliefChange) -> list[Any]:
    return [change.key, dump_belief(change.old), dump_belief(change.new)]


def load_change(data: list[Any]) -> BeliefChange:
    key, old, new = data
    return BeliefChange(key, load_belief(old), load_belief(new))
