"""The conversation that goes with a handoff.

Every agent keeps a session of its own, with its own tool calls. The agent that hands off sends its
whole window, and marks each prompt with the agents that it went to. A target finds the last prompt
that went to it, and adds to its session only what it has not seen. An orchestrator sends only what
the target has missed, and marks those messages as unseen.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

from agentkit import ChatMessage
from agentkit.plugin import digest

_HANDED_TO = "agentkit_loop.handed_to"
_IS_CURRENT = "agentkit_loop.current"
_UNSEEN = "agentkit.unseen"  # `Task` describes this mark.


class Position(TypedDict):
    """How far a target had got in the conversation that it was handed."""

    prompt: str
    """The digest of the prompt's text."""
    seen: int
    """How many messages followed that prompt."""
    answered: bool
    """Whether the target's own session has the answer."""
    missed: NotRequired[str]
    """The digest of the messages that were marked as unseen, and of the run that brought them."""


def mark_as_handed(prompt: ChatMessage, agent: str) -> None:
    prompt.provider_data = {_HANDED_TO: [*dict.fromkeys([*_handed_to(prompt), agent])]}


def conversation_for(
    agent: str, messages: Iterable[ChatMessage], prompt: ChatMessage, transfers: Container[str]
) -> list[ChatMessage]:
    """Return the messages to send to a target, without the calls of the tools in `transfers`.

    The turn's prompt is left out if nothing follows it and the target has not had it before.
    """
    conversation: list[ChatMessage] = []
    transfer_ids: set[str] = set()
    for message in messages:
        if message is prompt:
            message = replace(message, provider_data={**_marks(message), _IS_CURRENT: True})
        elif message.role == "assistant" and (message.tool_calls or message.provider_data):
            calls = [call for call in message.tool_calls if call.name not in transfers]
            transfer_ids.update(call.id for call in message.tool_calls if call not in calls)
            if message.tool_calls and not calls:
                continue
            message = replace(message, tool_calls=calls or (), provider_data=None)
        elif message.tool_call_id in transfer_ids:
            continue
        conversation.append(message)
    if conversation and _is_current(last := conversation[-1]) and agent not in _handed_to(last):
        conversation.pop()
    return conversation


def count_since_last_handoff(agent: str, messages: Sequence[ChatMessage]) -> int:
    """Return how many of the newest messages a target needs in order to find its place."""
    backwards = enumerate(reversed(messages), 1)
    return next((count for count, message in backwards if agent in _handed_to(message)), 0)


def catch_up(
    agent: str,
    conversation: Sequence[ChatMessage],
    prompt: ChatMessage,
    last: Position | None,
    root_id: str,
) -> tuple[list[ChatMessage], Position]:
    """Return the messages with which a target begins its turn, and its new position.

    Args:
        agent: The target's name.
        conversation: The task's conversation.
        prompt: The task's prompt, which is among the messages. It has passed the target's input
            guard, so it takes the place of the copy in the conversation.
        last: The target's position after its previous turn.
        root_id: The id of the root run.
    """
    # The mark holds for this agent only, so its session must not keep it.
    missed = [replace(each, provider_data=None) for each in conversation if _is_unseen(each)]
    if missed:
        conversation = [each for each in conversation if not _is_unseen(each)]
    start = 0 if last is None else _first_unseen(agent, conversation, last)
    current = next((i for i, message in enumerate(conversation) if _is_current(message)), None)
    messages = list(conversation[start:])
    if current is None or current < start:
        messages.append(prompt)
    else:
        prompt.provider_data = _marks(conversation[current]) or None
        messages[current - start] = prompt
    seen = 0 if current is None else len(conversation) - current - 1
    position = Position(prompt=digest(prompt.text), seen=seen, answered=False)
    if missed:
        # An orchestrator that has the agent try again sends the same messages a second time.
        position["missed"] = digest([root_id, *(each.text for each in missed)])
        if last is None or last.get("missed") != position["missed"]:
            messages[:0] = missed
    return messages, position


def _first_unseen(agent: str, conversation: Sequence[ChatMessage], last: Position) -> int:
    prompts = [(i, message) for i, message in enumerate(conversation) if message.role == "user"]
    # Other kinds of agent do not mark their prompts.
    found = [i for i, message in prompts if agent in _handed_to(message)] or [
        i for i, m in prompts if not _is_current(m) and digest(m.text) == last["prompt"]
    ]
    if not found:  # That prompt is now a part of a summary.
        return 0
    next_prompt = next((i for i, _ in prompts if i > found[-1]), len(conversation))
    return next_prompt if last["answered"] else min(found[-1] + 1 + last["seen"], next_prompt)


def _handed_to(message: ChatMessage) -> Sequence[str]:
    names: Sequence[str] = (message.provider_data or {}).get(_HANDED_TO, ())
    return names


def _marks(message: ChatMessage) -> Mapping[str, Any]:
    return {_HANDED_TO: names} if (names := _handed_to(message)) else {}


def _is_unseen(message: ChatMessage) -> bool:
    return _UNSEEN in (message.provider_data or {})


def _is_current(message: ChatMessage) -> bool:
    return _IS_CURRENT in (message.provider_data or {})
