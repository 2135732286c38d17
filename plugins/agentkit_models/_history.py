"""Earlier messages, made fit to send to any provider."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from agentkit import ChatMessage, DataError, ToolCall
from agentkit.plugin import digest, from_json, to_json

_PORTABLE_ID = re.compile(r"[\w-]{1,40}", re.ASCII)

Layout = Sequence[Mapping[str, Any]]
"""The order of an answer's parts: `{"text": length}`, `{"call": True}` and `{"opaque": part}`."""


def parsed(arguments: str) -> dict[str, Any] | None:
    """A call's arguments, or None if they are not a whole JSON object."""
    try:
        value = from_json(arguments)
    except DataError:
        return None
    return value if isinstance(value, dict) else None


def sendable(arguments: str) -> str:
    """Servers parse the calls in a history, and refuse the request if one is broken."""
    return "{}" if parsed(arguments) is None else arguments


def as_text(arguments: Any) -> str:
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return to_json(arguments).decode()


def portable_id(call_id: str | None) -> str:
    """A call's id within the strictest providers' rules, as it may have come from another."""
    return call_id if call_id and _PORTABLE_ID.fullmatch(call_id) else f"call_{digest(call_id)}"


Part = (
    tuple[Literal["text"], str, Mapping[str, Any]]
    | tuple[Literal["call"], ToolCall]
    | tuple[Literal["opaque"], Any]
)


def in_order(message: ChatMessage, layout: Layout) -> Iterator[Part]:
    """An answer's parts as they came. Its text and calls are the message's, even if edited."""
    text, calls = message.text, iter(message.tool_calls)
    last_text = next((slot for slot in reversed(layout) if "text" in slot), None)
    for slot in layout:
        if "opaque" in slot:
            yield "opaque", slot["opaque"]
        elif "text" in slot:
            end = len(text) if slot is last_text else slot["text"]
            if text[:end].strip():
                yield "text", text[:end], slot
            text = text[end:]
        elif (call := next(calls, None)) is not None:
            yield "call", call
    if text.strip():
        yield "text", text, {}
    for call in calls:
        yield "call", call
