"""Turns what a tool or an agent returned into the content of a message."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agentkit import DataError, File, Image
from agentkit.plugin import to_json


def output_text(output: object) -> str:
    try:
        return output if isinstance(output, str) else to_json(output).decode()
    except DataError:  # It holds bytes that are not text.
        return repr(output)


def split_output(output: object) -> tuple[str, list[Image | File]]:
    """Return an output's text, in which its images and files are only named, and those."""
    if output is None or isinstance(output, str | int | float):
        return output_text(output), []
    attachments: list[Image | File] = []
    items = output if isinstance(output, list | tuple) else [output]
    if any(isinstance(item, Image | File) for item in items):
        return "\n".join(output_text(_detach(item, attachments)) for item in items), attachments
    text = output_text(output)
    if '"$agentkit.file"' in text:  # A file is somewhere inside it.
        text = output_text(_detach(output, attachments))
    return text, attachments


def _detach(value: Any, attachments: list[Image | File]) -> Any:
    if isinstance(value, Image | File):
        attachments.append(value)
        name = getattr(value, "name", None) or type(value).__name__.lower()
        return f"[attached: {name}]"
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif (fields := getattr(type(value), "__pydantic_fields__", None)) is not None:
        value = {name: getattr(value, name) for name, info in fields.items() if not info.exclude}
    if isinstance(value, Mapping):
        return {key: _detach(item, attachments) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_detach(item, attachments) for item in value]
    return value
