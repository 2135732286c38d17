"""Which agent a session is talking to, and what each agent has missed of the conversation.

An agent keeps its own session, with its own tool calls. The orchestrator lists every turn beside
the board, and hands an agent what was said since its last turn in `Task.conversation`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypedDict

from agentkit import Append, ChatMessage, Entry, Put, Write
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._log import BoardLog
from agentkit_blackboard._text import CHARS_PER_TOKEN, as_text, cut_short

_MAX_TURNS = 20
_NO_ANSWER = "(The user got no answer.)"
_UNSEEN = "agentkit.unseen"  # `Task` describes this mark.


class Exchange(TypedDict):
    """One turn of a conversation. Its texts are on the board, at the positions that it gives."""

    agent: str
    """The agent that the task was routed to."""
    capability: str | None
    certainty: float
    prompt: int
    answer: int | None
    knows: Literal["nothing", "prompt", "answer"]
    """How far that agent itself followed the conversation. It does not know the answer that the
    user got if a guard, a reviewer or another agent had the last word."""


class Conversation:
    """The turns of one session. They are a log, whose head has its `length` and the `last` turn.

    Nothing that it reads is recorded, so the caller has to record what it makes of it.
    """

    def __init__(self, log: BoardLog) -> None:
        self._log = log
        self._key = log.side_key("conversation")
        self._head: Entry | None = None

    async def last(self) -> Exchange | None:
        head = await self._read_head()
        return head.value["last"] if head else None

    async def adding(self, exchange: Exchange) -> list[Write]:
        """Return the writes that add a turn."""
        head, self._head = await self._read_head(), None  # After a conflict it is read again.
        length, version = (head.value["length"], head.version) if head else (0, 0)
        return [
            Put(self._key, {"length": length + 1, "last": exchange}, expect=version),
            Append(self._key, [exchange]),
        ]

    async def missed_by(self, agent: str, max_tokens: int) -> list[ChatMessage]:
        """Return the newest of the messages that the agent has not seen, oldest first."""
        if (head := await self._read_head()) is None:
            return []
        length, last = head.value["length"], head.value["last"]
        if last["agent"] == agent and last["knows"] == "answer":
            return []
        start = max(0, length - _MAX_TURNS)
        exchanges = await self._log.store.read(self._key, start=start, limit=length - start)
        messages: list[ChatMessage] = []
        room = max_tokens * CHARS_PER_TOKEN
        # A retry takes the place of the turn that failed, whose prompt it shares.
        for exchange in reversed({each["prompt"]: each for each in exchanges}.values()):
            knows = exchange["knows"] if exchange["agent"] == agent else "nothing"
            if knows == "answer" or (knows == "nothing" and room <= 0):
                break
            turn = await self._messages_of(exchange, max(room, max_tokens) // 2)
            if knows == "prompt":
                return [*turn[1:], *messages]
            messages[:0] = turn
            room -= sum(len(message.text) for message in turn)
        return messages

    async def last_words(self, exchange: Exchange) -> tuple[str, str]:
        """Return the prompt and the answer of a turn."""
        prompt, answer = await self._at(exchange["prompt"]), await self._at(exchange["answer"])
        return prompt.content["prompt"] if prompt else "", as_text(answer.content) if answer else ""

    async def is_part_of(self, messages: Sequence[ChatMessage]) -> bool:
        """Return whether messages from another agent already include this session's last turn."""
        if (last := await self.last()) is None:
            return True
        prompt, _ = await self.last_words(last)
        # A turn that this orchestrator has missed is not one of its own, whatever its words are.
        known = (each for each in messages if _UNSEEN not in (each.provider_data or {}))
        return any(each.role == "user" and each.text.startswith(prompt) for each in known)

    async def _messages_of(self, exchange: Exchange, max_length: int) -> list[ChatMessage]:
        prompt, answer = await self._at(exchange["prompt"]), await self._at(exchange["answer"])
        if prompt is None:  # The board has been deleted.
            return []
        asked = cut_short(_request_text(prompt.content), max_length)
        said = cut_short(as_text(answer.content), max_length) if answer else ""
        unseen = partial(ChatMessage, provider_data={_UNSEEN: True})
        return [
            unseen("user", asked or "(An attachment.)", trust=prompt.trust),
            unseen("assistant", said.strip() or _NO_ANSWER, trust=(answer or prompt).trust),
        ]

    async def _read_head(self) -> Entry | None:
        if self._head is None:
            self._head = await self._log.store.get(self._key)
        return self._head

    async def _at(self, position: int | None) -> BoardEntry | None:
        if position is None:
            return None
        return next(iter(await self._log.slice(position, position + 1)), None)


def _request_text(content: dict[str, Any]) -> str:
    return f"{content['prompt']} {as_text(content['data']) if content['data'] else ''}".strip()
