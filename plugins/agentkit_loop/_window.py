"""The part of a session that a model is sent."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from agentkit import ChatMessage, ModelRequest, ModelResponse
from agentkit.plugin import compaction_point, summarise
from agentkit_loop._history import paired
from agentkit_loop._prompt import skill_opening

_MAX_SUMMARY_TOKENS = 1000
_MIN_SUMMARY_TOKENS = 32


class Window:
    """It only grows, until `fold`. After that its first message stands for all that is gone."""

    __slots__ = ("_measured", "_tokens", "call_ids", "index", "messages", "summary")

    def __init__(self) -> None:
        self.messages: list[ChatMessage] = []
        self.call_ids: set[str] = set()
        self.summary: str | None = None
        self.index: Sequence[Sequence[Any]] = ()
        """The memory index that the session's system prompt shows."""
        self._measured = self._tokens = 0

    def restore(self, turn: Mapping[str, Any]) -> None:
        """Take in a stored turn."""
        if "window" in turn:
            self.summary, self.messages, self.call_ids = turn["window"]["summary"], [], set()
        stored = turn.get("window", turn)["messages"]
        self.messages += paired(map(ChatMessage.from_data, stored), self.call_ids)
        self.index = turn.get("memory", self.index)

    def to_data(self) -> dict[str, Any]:
        return {"summary": self.summary, "messages": [m.to_data() for m in self.messages]}

    @property
    def tokens(self) -> int:
        if self._measured < len(self.messages):
            self._tokens += _tokens(self.messages[self._measured :])
            self._measured = len(self.messages)
        return self._tokens

    def keepable(self, limit: int, prompt: ChatMessage) -> int:
        """How many of the newest messages stay if the rest are folded, or 0 for no folding."""
        if self.tokens <= limit:
            return 0
        messages, first = self.messages, self.summary is not None
        starts = [at for at in range(first, len(messages)) if messages[at].role != "tool"]
        sizes = [_tokens(messages[a:b]) for a, b in pairwise([*starts, len(messages)])]
        point = starts[compaction_point(sizes, limit=limit - _tokens(messages[:first]))]
        gains = any(message is not prompt for message in messages[first:point])
        return len(messages) - point if gains else 0

    async def fold(
        self,
        keep: int,
        *,
        limit: int,
        readable: int,
        prompt: ChatMessage,
        skills: Mapping[str, str],
        call: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> None:
        """Put a summary in place of the old messages. Loaded skills and `prompt` stay whole.

        `readable` is how many tokens of them the summary's writer can be sent.
        """
        old, kept = self.messages[self.summary is not None : -keep], self.messages[-keep:]
        self.summary = await summarise(
            [_as_text(message) for message in old if message is not prompt],
            previous=self.summary or "",
            max_tokens=max(_MIN_SUMMARY_TOKENS, min(_MAX_SUMMARY_TOKENS, limit // 8)),
            max_input_tokens=max(_MIN_SUMMARY_TOKENS, readable),
            call=call,
        )
        results = [message.text for message in kept if message.role == "tool"]
        lead = [f"[Summary of the conversation so far]\n{self.summary}"]
        lead += [
            text
            for name, text in skills.items()
            if not any(result.startswith(skill_opening(name)) for result in results)
        ]
        pinned = [message for message in old if message is prompt]
        self.messages = [ChatMessage("user", "\n\n".join(lead)), *pinned, *kept]
        self._measured = self._tokens = 0


def _tokens(messages: Sequence[ChatMessage]) -> int:
    return ModelRequest(messages=messages).estimate_tokens()


def _as_text(message: ChatMessage) -> str:
    calls = "".join(f" [calls {call.name}({call.arguments})]" for call in message.tool_calls)
    return f"{message.role}: {message.text}{calls}"
