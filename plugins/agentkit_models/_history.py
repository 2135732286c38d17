"""Adapt the earlier messages of a conversation, so that any provider accepts them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from agentkit import ChatMessage, DataError, File, Image, Text, ToolCall
from agentkit.plugin import digest, from_json, to_json

_PORTABLE_ID = re.compile(r"[\w-]{1,40}", re.ASCII)
_NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")
NO_REPLY = "(no reply)"
EMPTY = "(empty)"

Layout = Sequence[Mapping[str, Any]]
"""The order of an answer's parts: `{"text": length}`, `{"call": True}` and `{"opaque": part}`."""


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    """Return a call's arguments, or None if they are not a whole JSON object."""
    try:
        value = from_json(arguments)
    except DataError:
        return None
    return value if isinstance(value, dict) else None


def valid_arguments(arguments: str) -> str:
    """Replace broken arguments, since servers parse the calls in a history and would refuse it."""
    return "{}" if parse_arguments(arguments) is None else arguments


def truncated_arguments(arguments: str) -> str:
    """Break the JSON of a call that was cut off, in case the server closed it."""
    return arguments.strip()[:-1] if parse_arguments(arguments) else "{"


def arguments_text(arguments: Any) -> str:
    """Return a call's arguments as JSON text, whether the server sent text, an object or null."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return to_json(arguments).decode()


def fit_call_id(call_id: str | None, style: str) -> str | None:
    """Return an id in the style that a provider accepts. The call may come from another one."""
    if style == "any":
        return call_id
    if style == "nine_characters":
        return call_id if _NINE_CHARACTERS.fullmatch(call_id or "") else digest(call_id)[:9]
    return call_id if _PORTABLE_ID.fullmatch(call_id or "") else f"call_{digest(call_id)}"


def with_alternating_roles(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Return the messages with user and assistant taking turns, as many chat templates demand.

    A summary, a failed turn or an imported history can each break that order. Neighbours with
    one role are joined, and a placeholder stands for an answer that never came.
    """
    result: list[ChatMessage] = []
    for message in messages:
        is_answer = message.role == "assistant" and not message.tool_calls
        if is_answer and not message.text.strip():
            continue
        previous = result[-1] if result else None
        if previous is None:
            if is_answer:
                result.append(ChatMessage("user", EMPTY))
        elif previous.role == "tool":
            if message.role == "user":
                result.append(ChatMessage("assistant", NO_REPLY))
        elif previous.role == message.role and not previous.tool_calls:
            message = replace(message, content=_joined(result.pop(), message))
        result.append(message)
    return result


def parts_of(message: ChatMessage) -> Sequence[Text | Image | File]:
    """Return a message's content as a sequence of parts, even if it is a plain string."""
    return [Text(message.content)] if isinstance(message.content, str) else message.content


def _joined(first: ChatMessage, second: ChatMessage) -> str | list[Text | Image | File]:
    if isinstance(first.content, str) and isinstance(second.content, str):
        return "\n\n".join(filter(None, [first.content, second.content]))
    return [*parts_of(first), *parts_of(second)]


Part = (
    tuple[Literal["text"], str, Mapping[str, Any]]
    | tuple[Literal["call"], ToolCall]
    | tuple[Literal["opaque"], Any]
)


def ordered_parts(message: ChatMessage, layout: Layout) -> Iterator[Part]:
    """Yield an answer's parts in their original order.

    The text and the calls are taken from `message`, so an edit to them is kept.
    """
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
