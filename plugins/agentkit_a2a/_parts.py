"""Converts between the parts of A2A messages and our tasks and outputs."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from a2a.types import Part
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Value
from pydantic import TypeAdapter

from agentkit import File
from agentkit.plugin import to_data

_LARGEST_EXACT = 2**53


def data_part(data: object) -> Part:
    return Part(data=ParseDict(_with_exact_numbers(to_data(data)), Value()))


def parts_of(output: object) -> list[Part]:
    """Return the parts that stand for an output. A list that holds files has one for each item."""
    data = to_data(output)
    if isinstance(data, list) and any(_file_part(item) is not None for item in data):
        return [part for item in data for part in parts_of(item)]
    if data is None:
        return []
    return [Part(text=data) if isinstance(data, str) else _file_part(data) or data_part(data)]


def file_of(part: Part) -> File:
    """Return the file in a part that has raw content."""
    media_type = part.media_type or "application/octet-stream"
    return File.from_bytes(part.raw, media_type, name=part.filename or None)


def _file_part(data: Any) -> Part | None:
    if not (isinstance(data, dict) and isinstance(data.get("media_type"), str)):
        return None
    described = {"media_type": data["media_type"], "filename": str(data.get("name") or "")}
    if isinstance(data.get("url"), str) and data.keys() <= {"url", "media_type", "name"}:
        return Part(url=data["url"], **described)
    with suppress(ValueError):  # it is not a file, or its content is not at hand
        return Part(raw=TypeAdapter(File).validate_python(data).data, **described)
    return None


def value_of(parts: Iterable[Part]) -> Any:
    """Return the text of some parts, or the value of the only one, or else a list of values."""
    parts = [*parts]
    if all(part.HasField("text") for part in parts):
        return text_of(parts) if parts else None
    values = [*map(_value_of_part, parts)]
    return values[0] if len(values) == 1 else values


def text_of(parts: Iterable[Part], separator: str = "\n") -> str:
    return separator.join(part.text for part in parts if part.HasField("text"))


def data_of(message: Any) -> Any:
    """Return a protobuf `Value` or `Struct` as JSON data."""
    return _with_integers(MessageToDict(message))


def _value_of_part(part: Part) -> Any:
    if part.HasField("text"):
        return part.text
    if part.HasField("data"):
        return data_of(part.data)
    if part.HasField("raw"):
        return file_of(part)
    return {"url": part.url, "name": part.filename, "media_type": part.media_type}


def _with_integers(data: Any) -> Any:
    """Protobuf has only floats, so a count of 2 would arrive as 2.0."""
    if isinstance(data, dict):
        return {key: _with_integers(value) for key, value in data.items()}
    if isinstance(data, list):
        return [*map(_with_integers, data)]
    is_whole = isinstance(data, float) and data.is_integer() and abs(data) <= _LARGEST_EXACT
    return int(data) if is_whole else data


def _with_exact_numbers(data: Any) -> Any:
    """Write as text the numbers that protobuf would round or refuse."""
    if isinstance(data, dict):
        return {key: _with_exact_numbers(value) for key, value in data.items()}
    if isinstance(data, list):
        return [*map(_with_exact_numbers, data)]
    if isinstance(data, int) and abs(data) > _LARGEST_EXACT:
        return str(data)
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data
