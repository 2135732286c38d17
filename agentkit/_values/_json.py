"""Conversion to and from JSON, the form in which every value is stored and sent."""

import dataclasses
import json
import math
import os
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from enum import Enum
from hashlib import blake2b
from numbers import Number
from typing import Any, TypeVar

import pydantic_core

from agentkit._values._errors import DataError

T = TypeVar("T")
MAX_BYTES = 16 * 1024 * 1024
TOO_DEEP = "it is nested more deeply than the limit of 200 levels."
_MAX_PLAIN_INT = 2**63
_SCALARS = frozenset({bool, float, type(None)})
_canonical_json = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), check_circular=False
).encode


def to_json(value: object) -> bytes:
    """Encode a value as JSON. NaN and the infinities are kept, as Python's `json` keeps them.

    Args:
        value: Anything that pydantic can serialise, such as a dataclass, a model or a date.

    Returns:
        The JSON text, in UTF-8.

    Raises:
        DataError: The value cannot be written as JSON.
    """
    try:
        return pydantic_core.to_json(value)
    except ValueError as error:
        reason = TOO_DEEP if "depth exceeded" in str(error) else error
        raise DataError(f"A {type(value).__name__} cannot be stored as JSON: {reason}") from None


def from_json(text: str | bytes) -> Any:
    """Decode JSON text that may come from outside the program.

    Args:
        text: The JSON text.

    Returns:
        The value, made of dicts, lists, strings, numbers, booleans and None.

    Raises:
        DataError: The text is not JSON, is larger than 16 MiB, or nests more than 200 levels.
    """
    if len(text) > MAX_BYTES:
        raise DataError(
            f"A value of {len(text):,} bytes of JSON is past the limit of {MAX_BYTES:,}. "
            "Store it elsewhere, and pass a reference to it."
        )
    try:
        return pydantic_core.from_json(text)
    except (ValueError, TypeError) as error:
        reason = TOO_DEEP if "recursion limit" in str(error) else error
        raise DataError(f"This is not valid JSON: {reason}") from None


def to_data(value: Any) -> Any:
    """Copy a value into JSON types, as it would come back from a store or a bus.

    Args:
        value: Anything that pydantic can serialise, such as a dataclass, a model or a date.

    Returns:
        A copy that is made only of dicts, lists, strings, numbers, booleans and None.

    Raises:
        DataError: The value cannot be written as JSON, or is too large or too deeply nested.
    """
    # Small scalars are immutable and within every limit, so they need no round trip.
    if (kind := type(value)) is str:
        if len(value) < 4096 and value.isascii():
            return value
    elif kind in _SCALARS or (kind is int and -_MAX_PLAIN_INT < value < _MAX_PLAIN_INT):
        return value
    return from_json(to_json(value))


def stable_data(value: Any, *, sort_numbers: bool) -> Any:
    """Copy a value as `to_data` does, but list each set in the same order in every process.

    Args:
        value: Anything that `to_data` accepts.
        sort_numbers: Whether to sort a set of numbers, UUIDs or tuples of those too. Such a set
            already iterates in the same order in every process, and the journal keys that
            release 0.1 stored contain that order.

    Raises:
        DataError: The value cannot be written as JSON, or is too large or too deeply nested.
    """
    data = to_data(value)
    if isinstance(data, (dict, list)):
        _sort_sets(value, data, sort_numbers)
    return data


def _sort_sets(value: Any, data: dict[str, Any] | list[Any], sort_numbers: bool) -> None:
    """Walk `value` beside its JSON form `data`, and sort each list that came from a set."""
    if type(value) is not dict:
        value = _unwrap(value)
    for child, child_data in _children(value, data):
        if isinstance(child_data, (dict, list)):
            _sort_sets(child, child_data, sort_numbers)
    if (
        isinstance(data, list)
        and isinstance(value, (set, frozenset))
        and (sort_numbers or not all(map(_has_stable_hash, value)))
    ):
        data.sort(key=_sort_key)


def _unwrap(value: Any) -> Any:
    """Return what an enum member or a root model is written as, or else the value itself."""
    while True:
        if isinstance(value, Enum):
            value = value.value
        elif getattr(type(value), "__pydantic_root_model__", False):
            value = value.root
        else:
            return value


def _children(value: Any, data: dict[str, Any] | list[Any]) -> Iterable[tuple[Any, Any]]:
    """Pair each item or field of `value` with the part of `data` that it became."""
    if isinstance(data, list):
        if isinstance(value, (list, tuple, set, frozenset, deque)):
            return zip(value, data, strict=False)
        return ()
    fields = value if isinstance(value, (dict, Mapping)) else _fields(value)
    if len(fields) == len(data) and not hasattr(value, "__pydantic_fields__"):
        # Keys may have been turned into strings or renamed by an enclosing model, but their
        # order is kept.
        return zip(fields.values(), data.values(), strict=True)
    return [(child, data[name]) for name, child in fields.items() if name in data]


def _fields(value: Any) -> dict[str, Any]:
    """Return the fields of a pydantic model or a dataclass, under the names they have in JSON."""
    kind = type(value)
    if (declared := getattr(kind, "__pydantic_fields__", None)) is not None:
        names = {info.serialization_alias or name: name for name, info in declared.items()}
        computed = getattr(kind, "__pydantic_computed_fields__", {})
        names |= {info.alias or name: name for name, info in computed.items()}
    elif dataclasses.is_dataclass(kind):
        names = {field.name: field.name for field in dataclasses.fields(kind)}
    else:
        return {}
    fields = {alias: getattr(value, name, None) for alias, name in names.items()}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


def _has_stable_hash(item: Any) -> bool:
    """Return whether `hash(item)` is the same in every process. That of a string is not."""
    from uuid import UUID

    if isinstance(item, Number):
        return bool(item == item)  # The hash of NaN is its address.
    if isinstance(item, tuple | frozenset):
        return all(map(_has_stable_hash, item))
    if isinstance(item, datetime):
        return item.utcoffset() is not None
    if parts := tuple(_fields(item).values()):
        # A frozen dataclass or model is hashed by its fields, unless it defines its own hash.
        return _has_stable_hash(parts) and hash(item) in (hash(parts), hash(parts[0]))
    return isinstance(item, UUID | timedelta)


def _sort_key(data: Any) -> tuple[int, Any, str]:
    """Order any JSON data: numbers by value, then strings, then the rest by their text."""
    if isinstance(data, str):
        return 1, 0, data
    if isinstance(data, int | float) and data == data:
        return 0, data, repr(data)
    return 2, 0, _canonical_json(data)


def same_data(first: Any, second: Any) -> bool:
    """Return whether two pieces of JSON data are equal, counting NaN as equal to NaN."""
    if first == second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            same_data(item, second[key]) for key, item in first.items()
        )
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_data, first, second))
    return all(isinstance(number, float) and math.isnan(number) for number in (first, second))


def load_dataclass(kind: type[T], data: Mapping[str, Any]) -> T:
    """Build a dataclass from its JSON form, ignoring fields that a later release has added."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in data.items() if name in known})


def digest(data: object) -> str:
    """Compute a short fingerprint of JSON data, which is the same in every process and release.

    Args:
        data: JSON data, as `to_data` returns it. The order of a dict's keys does not matter.

    Returns:
        A string of 20 hexadecimal digits.
    """
    return blake2b(_canonical_json(data).encode(), digest_size=10).hexdigest()


def new_id() -> str:
    """Return a random id of 24 hexadecimal digits."""
    return os.urandom(12).hex()
