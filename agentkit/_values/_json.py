"""JSON: the one form in which values are stored and sent."""

import json
import os
from _json import encode_basestring_ascii, make_encoder
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, TypeVar

import pydantic_core

from agentkit._values._errors import DataError

T = TypeVar("T")
MAX_BYTES = 16 * 1024 * 1024
_BIG = 2**63
_SCALARS = frozenset({bool, float, type(None)})
# What `json.dumps(sort_keys=True)` builds anew for every call, at more cost than the encoding.
_canonical = make_encoder(
    None, json.JSONEncoder().default, encode_basestring_ascii, None, ":", ",", True, False, True
)
_new_hash = blake2b(digest_size=10).copy
_spare_ids: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare_ids.clear)


def to_json(value: object) -> bytes:
    """Encode anything that pydantic can serialise, or raise `DataError`."""
    try:
        return pydantic_core.to_json(value)
    except ValueError as error:
        raise DataError(f"A {type(value).__name__} cannot be stored as JSON: {error}") from None


def from_json(text: str | bytes) -> Any:
    """Decode text from outside. Past 16 MiB or 200 levels it raises `DataError`."""
    if len(text) > MAX_BYTES:
        raise DataError(f"{len(text):,} bytes of JSON is past the limit of {MAX_BYTES:,}.")
    try:
        return pydantic_core.from_json(text)
    except (ValueError, TypeError) as error:
        raise DataError(f"Not valid JSON: {error}") from None


def to_data(value: Any) -> Any:
    """A copy of `value` made only of JSON types: what a store or a bus would give back."""
    if (kind := type(value)) is str:
        if len(value) < 4096 and value.isascii():
            return value
    elif kind in _SCALARS or (kind is int and -_BIG < value < _BIG):
        return value
    return from_json(to_json(value))


def twice(value: T) -> tuple[Any, T]:
    """`to_data` for a journal, and again for a caller, who may change it."""
    if value is None or type(value) in (str, int, bool, float):
        return (data := to_data(value)), data
    return from_json(text := to_json(value)), pydantic_core.from_json(text)


def load_dataclass(kind: type[T], data: Mapping[str, Any]) -> T:
    """A dataclass from its JSON form, without the fields that a later release may have added."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in data.items() if name in known})


def digest(data: object) -> str:
    """A short, stable fingerprint of JSON data. The order of keys does not matter."""
    hashed = _new_hash()
    hashed.update("".join(_canonical(data, 0)).encode())
    return hashed.hexdigest()


def new_id() -> str:
    """A random id of 24 hex digits."""
    try:
        return _spare_ids.pop()
    except IndexError:  # one system call makes many
        _spare_ids.extend(os.urandom(12 * 64).hex(" ", 12).split())
        return new_id()
