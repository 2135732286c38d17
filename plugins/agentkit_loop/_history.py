"""Converts prompts and histories to messages that every provider accepts."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import pydantic_core

from agentkit import ChatMessage, File, Image, Task, Text, ToolCall, Trust, UsageError
from agentkit.plugin import digest, lowest_trust, to_json

HISTORY_KEY = "agentkit.history"
"""The key of `Task.data` that holds the messages which were passed as `history=`."""
History = Iterable[ChatMessage | Mapping[str, Any]]
_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")


def opening_message(task: Task[Any]) -> ChatMessage:
    """Return the user's message for a task: its prompt, its data as JSON, its images and files."""
    text = task.prompt if task.prompt.strip() else task.capability or ""
    if task.data and (data := {k: v for k, v in task.data.items() if k != HISTORY_KEY}):
        text = f"{text}\n\n{to_json(data).decode()}".lstrip()
    if not (task.images or task.files):
        return ChatMessage("user", text)
    return ChatMessage("user", [*([Text(text)] if text else ()), *task.images, *task.files])


def _is_json_object(text: str) -> bool:
    try:
        return type(pydantic_core.from_json(text, allow_inf_nan=False)) is dict
    except ValueError:
        return False


def valid_tool_name(name: str) -> str:
    """Return the nearest name that providers accept for a tool."""
    return _NOT_IN_NAMES.sub("_", name[:64]) or "unnamed"


def normalize_call(call: ToolCall, used_ids: set[str]) -> ToolCall:
    """Return a copy of a call with a unique id, a name that providers allow, and valid JSON.

    The id is added to `used_ids`.
    """
    call_id = call.id
    while not call_id or call_id in used_ids:
        call_id = f"call_{digest([call_id, len(used_ids)])}"
    used_ids.add(call_id)
    name = call.name if _VALID_NAME.fullmatch(call.name) else valid_tool_name(call.name)
    return ToolCall(call_id, name, call.arguments if _is_json_object(call.arguments) else "{}")


def interrupted_result(call_id: str) -> ChatMessage:
    """Return the result that stands in for a call which never finished."""
    text = "Interrupted, outcome unknown: the call may or may not have had its effect."
    return ChatMessage("tool", text, tool_call_id=call_id, is_error=True)


def pair_calls_with_results(
    messages: Iterable[ChatMessage], used_ids: set[str]
) -> list[ChatMessage]:
    """Return the messages with one result for each tool call, as providers require.

    A call that has no result gets one which says that it was interrupted, and a result that has no
    call is dropped. The ids of the calls are made unique, and are added to `used_ids`.
    """
    result: list[ChatMessage] = []
    unanswered: list[tuple[str | None, str]] = []  # Each call's original id and its new id.
    for message in messages:
        if message.role == "tool":
            if ids := next((ids for ids in unanswered if ids[0] == message.tool_call_id), None):
                unanswered.remove(ids)
                same = ids[0] == ids[1]
                result.append(
                    message if same else dataclasses.replace(message, tool_call_id=ids[1])
                )
            continue
        if unanswered:
            result += [interrupted_result(new_id) for _, new_id in unanswered]
            unanswered = []
        if given := message.tool_calls:
            calls = [normalize_call(call, used_ids) for call in given]
            unanswered = [(old.id, new.id) for old, new in zip(given, calls, strict=True)]
            message = dataclasses.replace(message, tool_calls=calls)
        result.append(message)
    return result + [interrupted_result(new_id) for _, new_id in unanswered]


def with_history(task: str | Task[Any], history: History | None) -> Task[Any]:
    """Put the history in the task, so that a run which another process resumes has it too."""
    task = task if isinstance(task, Task) else Task(task)
    if history is None or not (messages := [m.to_data() for m in parse_history(history)]):
        return task
    return dataclasses.replace(task, data={**task.data, HISTORY_KEY: messages})


def history_trust(task: Task[Any]) -> Trust:
    """Return the lowest trust of the messages that were passed as `history=`."""
    trust: Trust = "trusted"
    if HISTORY_KEY in task.data:
        for message in parse_history(task.data[HISTORY_KEY]):
            trust = lowest_trust(trust, message.trust)
    return trust


def with_trust(messages: Iterable[ChatMessage], trust: Trust) -> list[ChatMessage]:
    """Return the messages, with a lowered copy of each one whose trust is above `trust`."""
    if trust == "trusted":
        return list(messages)
    return [dataclasses.replace(m, trust=lowest_trust(m.trust, trust)) for m in messages]


def parse_history(history: History) -> list[ChatMessage]:
    """Convert the value of `history=` to messages.

    Raises:
        UsageError: An item is not a message, or has a role or a trust that is not allowed.
    """
    messages = []
    for index, item in enumerate(history):
        try:
            message = item if isinstance(item, ChatMessage) else _parse_message(item)
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(
                f"history[{index}] is a {type(item).__name__} that cannot be read as a message "
                f"({error!r}). Pass a ChatMessage, or a dict in the Chat Completions form, such "
                "as {'role': 'user', 'content': 'Hello'}."
            ) from None
        if message.role not in ("user", "assistant", "tool"):
            raise UsageError(
                f"history[{index}] has the role {message.role!r}, but it must be 'user', "
                "'assistant' or 'tool'. Pass a system prompt as instructions=."
            )
        if message.trust not in get_args(Trust):
            raise UsageError(
                f"history[{index}] has the trust {message.trust!r}. "
                "Use 'trusted', 'verified' or 'untrusted'."
            )
        messages.append(message)
    return messages


def _parse_message(item: Mapping[str, Any]) -> ChatMessage:
    """Read a message in the form of `ChatMessage.to_data` or of the Chat Completions API."""
    content = item.get("content") or ""
    return ChatMessage(
        item["role"],
        content if isinstance(content, str) else [_parse_part(part) for part in content],
        tool_calls=[_parse_call(call) for call in item.get("tool_calls") or ()] or (),
        tool_call_id=item.get("tool_call_id") or ("" if item["role"] == "tool" else None),
        is_error=item.get("is_error", False),
        provider_data=item.get("provider_data"),
        trust=item.get("trust", "trusted"),
    )


def _parse_part(part: Mapping[str, Any]) -> Text | Image | File:
    if "media_type" in part:
        return File(part)
    return Text(part["text"]) if "text" in part else Image(part.get("image_url", part)["url"])


def _parse_call(call: Any) -> ToolCall:
    if not isinstance(call, Mapping):
        return ToolCall(*call)
    arguments = call["function"].get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else to_json(arguments).decode()
    return ToolCall(call.get("id") or "", call["function"]["name"], text)
