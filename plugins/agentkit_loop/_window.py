"""The part of a session that is sent to the model, and the estimate of its size."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from agentkit import ChatMessage, File, ModelRequest, ModelResponse, Usage
from agentkit.plugin import compaction_point, summarise
from agentkit_loop._history import pair_calls_with_results
from agentkit_loop._memory import Fact
from agentkit_loop._prompt import render_new_facts, skill_opening

MAX_SUMMARY_TOKENS = 1000
_MIN_SUMMARY_TOKENS = 32
_SHORTEST_RESULT = 500  # characters
_CUT_NOTE = "\n[... a part was cut here, to fit the context window ...]\n"
_TEMPLATE_TOKENS = 100  # A chat template adds about this much, whatever the size of the request.
_MAX_SCALE = 6.0  # Anything larger comes from hosted tools or retries, and not from our text.
_SCALE_KEY = "agentkit_loop.token_scale"


class Window:
    """The messages to send. After `compact`, the first one summarises those that were removed."""

    __slots__ = (
        "_counted_messages",
        "_notes",
        "_tokens",
        "call_ids",
        "has_files",
        "index",
        "messages",
        "scale",
        "summary",
    )

    def __init__(self) -> None:
        self.messages: list[ChatMessage] = []
        self.scale = 1.0
        """How many tokens the provider counts for each one that `estimate_tokens` does."""
        self.call_ids: set[str] = set()
        self.has_files = False
        self.summary: str | None = None
        self.index: Sequence[Sequence[Any]] = ()
        """The memory index that the session's system prompt shows."""
        self._notes: list[tuple[ChatMessage, Sequence[Sequence[Any]]]] = []
        """The messages that announced facts since `index` was set, each with its facts."""
        self._counted_messages = self._tokens = 0

    def restore(self, turn: Mapping[str, Any]) -> None:
        """Add a stored turn."""
        self.update_facts(turn)
        self.has_files |= "files" in turn
        if "window" in turn:
            self.summary, self.messages, self.call_ids = turn["window"]["summary"], [], set()
        stored = turn.get("window", turn)["messages"]
        self.messages += pair_calls_with_results(map(ChatMessage.from_data, stored), self.call_ids)
        for message in stored:
            if message["role"] == "assistant":
                self.scale = message.get("provider_data", {}).get(_SCALE_KEY, 1.0)

    def update_facts(self, update: Mapping[str, Any]) -> None:
        """Apply the fields `memory` and `new_facts` of a turn, before its messages are added."""
        if "memory" in update:
            if self._notes:  # The new index takes their place.
                self.messages, self._notes = self._without_notes(self.messages), []
                self._counted_messages = self._tokens = 0
            self.index = update["memory"]
        elif entries := update.get("new_facts"):
            note = ChatMessage("user", render_new_facts(Fact(*entry) for entry in entries))
            self.messages.append(note)
            self._notes.append((note, entries))

    def shown_facts(self) -> list[Sequence[Any]]:
        """Return the facts of the index, and those that were announced after it."""
        return [*self.index, *(entry for _, entries in self._notes for entry in entries)]

    def without_notes(self) -> list[ChatMessage]:
        """Return the messages, except those that announced facts."""
        return self._without_notes(self.messages)

    def remove(self, messages: Sequence[ChatMessage]) -> None:
        removed = {id(message) for message in messages}
        self.messages = [message for message in self.messages if id(message) not in removed]
        self._counted_messages = self._tokens = 0

    def _without_notes(self, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
        notes = {id(note) for note, _ in self._notes}
        return [message for message in messages if id(message) not in notes]

    def to_data(self) -> dict[str, Any]:
        return {"summary": self.summary, "messages": [m.to_data() for m in self.messages]}

    @property
    def tokens(self) -> int:
        """The estimated size of the messages, before `scale` is applied."""
        if self._counted_messages < len(self.messages):
            self._tokens += _estimate_tokens(self.messages[self._counted_messages :])
            self._counted_messages = len(self.messages)
        return self._tokens

    def calibrate(self, request: ModelRequest, usage: Usage | None) -> None:
        """Correct later estimates by the usage that the provider reported for `request`."""
        if usage is not None and not usage.estimated:
            self.rescale(request, usage.input_tokens - _TEMPLATE_TOKENS)

    def rescale(self, request: ModelRequest, tokens: int) -> None:
        """Set `scale`, given that `request` really takes `tokens`.

        It never goes below 1, because some servers leave cached or dropped tokens out of the count.
        """
        self.scale = round(min(max(tokens / request.estimate_tokens(), 1.0), _MAX_SCALE), 2)

    def with_scale(self, provider_data: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """Add `scale` to an answer's opaque data, from which another process can restore it."""
        if self.scale == 1.0:
            return provider_data
        return {**(provider_data or {}), _SCALE_KEY: self.scale}

    def shorten_results(self, limit: int) -> bool:
        """Cut the newest tool results until the messages fit `limit`. Return whether any was cut.

        Compaction never touches these results, and their size in tokens can be a surprise.
        """
        if (excess := self.tokens - limit) <= 0:
            return False
        sizes = {
            index: _estimate_tokens([self.messages[index]]) for index in self._newest_results()
        }
        room, shortened = sum(sizes.values()) - excess, False
        for rank, index in enumerate(sorted(sizes, key=sizes.__getitem__)):
            # The shortest come first, and leave what they do not need to the longer ones.
            share = min(sizes[index], room // (len(sizes) - rank))
            room -= share
            text = self.messages[index].text
            length = max(_SHORTEST_RESULT, len(text) * share // sizes[index] - 2 * len(_CUT_NOTE))
            if share < sizes[index] and length + len(_CUT_NOTE) < len(text):
                tail = length // 5
                cut = text[: length - tail] + _CUT_NOTE + text[-tail:]
                self.messages[index] = replace(self.messages[index], content=cut)
                shortened = True
        self._counted_messages = self._tokens = 0
        return shortened

    def _newest_results(self) -> list[int]:
        """Return the positions of the last reply's text results. A loaded skill stays whole."""
        first = len(self.messages)
        while first and self.messages[first - 1].role != "assistant":
            first -= 1
        calls = self.messages[first - 1].tool_calls if first else ()
        ids = {call.id for call in calls if call.name != "load_skill"}
        return [
            index
            for index, message in enumerate(self.messages[first:], first)
            if message.tool_call_id in ids and isinstance(message.content, str)
        ]

    def messages_to_keep(self, limit: int, prompt: ChatMessage, at_least: int) -> int:
        """Return how many of the newest messages `compact` should keep, or 0 to skip compaction."""
        if self.tokens <= limit:
            return 0
        messages = self.messages
        first = 0 if self.summary is None else 1
        starts = [index for index in range(first, len(messages)) if messages[index].role != "tool"]
        sizes = [_estimate_tokens(messages[a:b]) for a, b in pairwise([*starts, len(messages)])]
        point = starts[compaction_point(sizes, limit=limit - _estimate_tokens(messages[:first]))]
        point = min(point, len(messages) - at_least)
        is_worthwhile = any(message is not prompt for message in messages[first:point])
        return len(messages) - point if is_worthwhile else 0

    async def compact(
        self,
        keep: int,
        *,
        limit: int,
        max_input: int,
        prompt: ChatMessage,
        skills: Mapping[str, str],
        call: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> None:
        """Replace the old messages with a summary.

        Args:
            keep: How many of the newest messages to keep.
            limit: The number of tokens that the history should fit in.
            max_input: How many tokens of the old messages may be sent in one request.
            prompt: The turn's prompt, which is kept whole.
            skills: The text of each loaded skill, by name. These are kept whole too.
            call: Sends a request for a summary to the model.
        """
        first = 0 if self.summary is None else 1
        old, kept = self.messages[first:-keep], self.messages[-keep:]
        # `summarise` counts four characters a token, so denser text needs lower limits.
        texts = [_as_text(message) for message in self._without_notes(old) if message is not prompt]
        transcript = "".join(texts)
        density = len(transcript.encode(errors="replace")) / len(transcript) if transcript else 1.0
        summary_tokens = min(MAX_SUMMARY_TOKENS, limit // 8)
        self.summary = await summarise(
            texts,
            previous=self.summary or "",
            max_tokens=max(_MIN_SUMMARY_TOKENS, int(summary_tokens / density)),
            max_input_tokens=max(_MIN_SUMMARY_TOKENS, int(max_input / density)),
            call=call,
        )
        results = [message.text for message in kept if message.role == "tool"]
        opening = [f"[Summary of the conversation so far]\n{self.summary}"]
        opening += [
            text
            for name, text in skills.items()
            if not any(result.startswith(skill_opening(name)) for result in results)
        ]
        pinned = [message for message in old if message is prompt]
        self.messages = [ChatMessage("user", "\n\n".join(opening)), *pinned, *kept]
        self._counted_messages = self._tokens = 0


def _estimate_tokens(messages: Sequence[ChatMessage]) -> int:
    return ModelRequest(messages=messages).estimate_tokens()


def _as_text(message: ChatMessage) -> str:
    calls = "".join(f" [calls {call.name}({call.arguments})]" for call in message.tool_calls)
    parts = () if isinstance(message.content, str) else message.content
    files = "".join(f" [attaches {p.name or 'a file'}]" for p in parts if isinstance(p, File))
    return f"{message.role}: {message.text}{files}{calls}"
