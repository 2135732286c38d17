"""Messages in the form that every provider accepts."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import pydantic_core

from agentkit import ChatMessage, Image, Task, Text, ToolCall, Trust, UsageError
from agentkit.plugin import digest, lowest_trust, to_json

HISTORY = "agentkit.history"
"""The key of `Task.data` that holds a conversation which is brought in."""
History = Iterable[ChatMessage | Mapping[str, Any]]
_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")


def opening_message(task: Task[Any]) -> ChatMessage:
    text = task.prompt if task.prompt.strip() else task.capability or ""
    if task.data and (data := {k: v for k, v in task.data.items() if k != HISTORY}):
        text = f"{text}\n\n{to_json(data).decode()}".lstrip()
    if not task.images:
        return ChatMessage("user", text)
    return ChatMessage("user", [Text(text), *task.images] if text else list(task.images))


def is_object(text: str) -> bool:
    try:
        return type(pydantic_core.from_json(text, allow_inf_nan=False)) is dict
    except ValueError:
        return False


def valid_tool_name(name: str) -> str:
    """Return the nearest name that providers accept for a tool."""
    return _NOT_IN_NAMES.sub("_", name[:64]) or "unnamed"


def sendable(call: ToolCall, taken: set[str]) -> ToolCall:
    """The call with an id that is not taken, a name that providers allow, and valid JSON."""
    call_id = call.id
    while not call_id or call_id in taken:
        call_id = f"call_{digest([call_id, len(taken)])}"
    taken.add(call_id)
    name = call.name if _VALID_NAME.fullmatch(call.name) else valid_tool_name(call.name)
    return ToolCall(call_id, name, call.arguments if is_object(call.arguments) else "{}")


def interrupted(call_id: str) -> ChatMessage:
    text = "Interrupted, outcome unknown: the call may or may not have had its effect."
    return ChatMessage("tool", text, tool_call_id=call_id, is_error=True)


def paired(messages: Iterable[ChatMessage], taken: set[str]) -> list[ChatMessage]:
    """The messages with one result after each call, and no result whose call is missing."""
    whole: list[ChatMessage] = []
    unanswered: list[tuple[str | None, str]] = []  # each call's id as given, and as sent
    for message in messages:
        if message.role == "tool":
            if ids := next((ids for ids in unanswered if ids[0] == message.tool_call_id), None):
                unanswered.remove(ids)
                same = ids[0] == ids[1]
                whole.append(message if same else dataclasses.replace(message, tool_call_id=ids[1]))
            continue
        if unanswered:
            whole += [interrupted(sent) for _, sent in unanswered]
            unanswered = []
        if given := message.tool_calls:
            calls = [sendable(call, taken) for call in given]
            unanswered = [(old.id, new.id) for old, new in zip(given, calls, strict=True)]
            message = dataclasses.replace(message, tool_calls=calls)
        whole.append(message)
    return whole + [interrupted(sent) for _, sent in unanswered]


def with_history(task: str | Task[Any], history: History | None) -> Task[Any]:
    """It travels in the task, so that a resume in another process has it too."""
    task = task if isinstance(task, Task) else Task(task)
    if history is None or not (messages := [m.to_data() for m in brought_in(history)]):
        return task
    return dataclasses.replace(task, data={**task.data, HISTORY: messages})


def history_trust(task: Task[Any]) -> Trust:
    """Return the lowest trust of the messages that were passed as `history=`."""
    trust: Trust = "trusted"
    if HISTORY in task.data:
        for message in brought_in(task.data[HISTORY]):
            trust = lowest_trust(trust, message.trust)
    return trust


def with_trust(messages: Iterable[ChatMessage], trust: Trust) -> list[ChatMessage]:
    """Return the messages, with a lowered copy of each one whose trust is above `trust`."""
    if trust == "trusted":
        return list(messages)
    return [dataclasses.replace(m, trust=lowest_trust(m.trust, trust)) for m in messages]


def brought_in(history: History) -> list[ChatMessage]:
    messages = []
    for at, item in enumerate(history):
        try:
            message = item if isinstance(item, ChatMessage) else _from_mapping(item)
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(
                f"history[{at}] is not a ChatMessage or a Chat Completions message: {error!r}"
            ) from None
        if message.role not in ("user", "assistant", "tool"):
            raise UsageError(
                f"history[{at}] has the role {message.role!r}, not user, assistant or tool. "
                "Pass a system prompt as instructions=."
            )
        if message.trust not in get_args(Trust):
            raise UsageError(
                f"history[{at}] has the trust {message.trust!r}. "
                "Use 'trusted', 'verified' or 'untrusted'."
            )
        messages.append(message)
    return messages


def _from_mapping(item: Mapping[str, Any]) -> ChatMessage:
    """From `ChatMessage.to_data`, or from the Chat Completions form."""
    content = item.get("content") or ""
    return ChatMessage(
        item["role"],
        content if isinstance(content, str) else [_part(part) for part in content],
        tool_calls=[_call(call) for call in item.get("tool_calls") or ()] or (),
        tool_call_id=item.get("tool_call_id") or ("" if item["role"] == "tool" else None),
        is_error=item.get("is_error", False),
        provider_data=item.get("provider_data"),
        trust=item.get("trust", "trusted"),
    )


def _part(part: Mapping[str, Any]) -> Text | Image:
    return Text(part["text"]) if "text" in part else Image(part.get("image_url", part)["url"])


def _call(call: Any) -> ToolCall:
    if not isinstance(call, Mapping):
        return ToolCall(*call)
    arguments = call["function"].get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else to_json(arguments).decode()
    return ToolCall(call.get("id") or "", call["function"]["name"], text)
