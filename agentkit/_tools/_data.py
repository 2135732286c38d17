"""Converts the values that pass in and out of tools to JSON data, which is what a run stores."""

from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from pydantic_core import SchemaSerializer, core_schema

from agentkit._values._chat import Image, dump_image, load_attachment
from agentkit._values._codec import TypeCodec
from agentkit._values._errors import DataError
from agentkit._values._files import File, check_image_size, map_files, mentions_files
from agentkit._values._json import TOO_DEEP, from_json, to_data, to_json

_BYTES_KEY = "$agentkit.bytes"
"""Bytes that are not UTF-8 are stored as an object with this one key, and their base64."""

_SECRET_MASK = b"**********"
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_ATTACHMENTS = frozenset({File, Image})
_SERIALIZER = SchemaSerializer(core_schema.any_schema())


def check_no_secret(arguments: object) -> None:
    """Refuse arguments that hold a secret, which storing them would turn into asterisks.

    Raises:
        DataError: The arguments hold a `SecretStr` or another of pydantic's secret types, or
            are not JSON data.
    """
    if _SECRET_MASK in to_json(arguments) and (secret := _find_secret(_unpack(arguments))):
        raise DataError(
            f"They hold a {secret}, but arguments are stored with the run and shown to approvers. "
            "Give the tool the secret through functools.partial or `deps`, or pass "
            "secret.get_secret_value() if it may be stored."
        )


def dump_tool_output(output: object, codec: TypeCodec | None) -> Any:
    """Convert a tool's output to JSON data. `codec` is that of its return type, if it has one.

    Raises:
        DataError: The output holds a secret, or a value that has no JSON form.
    """
    if codec is None and type(output) in (int, float, bool, type(None)):
        return to_data(output)
    if isinstance(output, Iterator):  # It can be read only once, and may be needed twice below.
        output = list(output)
    if isinstance(output, Image):
        check_image_size(output.url)
        return dump_image(output)
    if isinstance(output, (list, tuple)) and not _ATTACHMENTS.isdisjoint(map(type, output)):
        return [
            dump_tool_output(item, None) for item in output
        ]  # Each has a size limit of its own.
    try:
        data = to_data(output) if codec is None else codec.dump(output)
    except DataError:
        try:
            data = to_data(_make_storable(_unpack(output)))
        except DataError:
            raise
        except RecursionError:
            raise DataError(f"It cannot be stored as JSON: {TOO_DEEP}") from None
        except ValueError as error:
            raise DataError(f"It cannot be stored as JSON: {error}") from None
    if type(output) is str:  # Plain text cannot hold a secret object, so it needs no search.
        return data
    if _SECRET_MASK in to_json(data) and (secret := _find_secret(_unpack(output))):
        raise DataError(
            f"It holds a {secret}, but outputs are stored with the run and shown to models. "
            "Leave the secret out, or return secret.get_secret_value() if it may be shown."
        )
    return data


def load_tool_output(data: object, codec: TypeCodec | None) -> Any:
    """Convert a stored output to the tool's return type, or copy it if it does not fit."""
    if isinstance(data, (dict, list)):
        encoded = to_json(data)
        if _BYTES_KEY.encode() in encoded or mentions_files(encoded):
            value = map_files(_restore_bytes(data), load_attachment)
            return value if codec is None else codec.convert_or_keep(value)
        if codec is None:
            return from_json(encoded)
    return to_data(data) if codec is None else codec.load_or_keep(data)


def _unpack(value: object) -> Any:
    """Turn the models and dataclasses in `value` into dicts, and leave all else as it is."""
    return _SERIALIZER.to_python(value, by_alias=True, round_trip=True, warnings=False)


def _find_secret(value: object) -> str | None:
    """Return the name of the type of the first secret in an unpacked value."""
    if hasattr(type(value), "get_secret_value"):
        return type(value).__name__
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, _COLLECTIONS):
        return next(filter(None, map(_find_secret, value)), None)
    return None


def _make_storable(value: Any) -> Any:
    """Replace the parts of an unpacked value that pydantic cannot write as JSON."""
    if isinstance(value, PurePath):
        value = str(value)
    if isinstance(value, str):  # UTF-8 has no lone surrogates, so they are spelled out.
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return {_BYTES_KEY: b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {_storable_key(key): _make_storable(item) for key, item in value.items()}
    if isinstance(value, _COLLECTIONS):
        return [_make_storable(item) for item in value]
    if hasattr(type(value), "tolist"):
        return _make_storable(_unpack(_from_array(value)))
    if not isinstance(value, Iterator):  # The first attempt may have used up some of its items.
        try:
            return to_data(value)
        except DataError:
            pass
    raise DataError(
        f"It holds a value of type {type(value).__name__}, which cannot be stored as JSON. Return "
        "a string, a number, a list, a dict, a dataclass or a pydantic model instead."
    )


def _storable_key(key: Any) -> Any:
    if isinstance(key, bytes):
        return key.decode(errors="backslashreplace")
    return tuple(map(_storable_key, key)) if isinstance(key, tuple) else _make_storable(key)


def _from_array(value: Any) -> Any:
    """Convert an array or a scalar of numpy, or of a library like it, to Python values."""
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind in ("M", "m"):  # `tolist` gives a bare number for a time in nanoseconds.
        return value.astype(str).tolist()
    return (value.astype(float) if kind == "f" else value).tolist()


def _restore_bytes(data: Any) -> Any:
    if isinstance(data, list):
        return [_restore_bytes(item) for item in data]
    if not isinstance(data, dict):
        return data
    if data.keys() == {_BYTES_KEY}:
        try:
            return b64decode(data[_BYTES_KEY], validate=True)
        except (TypeError, ValueError):
            pass  # The tool itself returned an object with this key.
    return {key: _restore_bytes(item) for key, item in data.items()}
