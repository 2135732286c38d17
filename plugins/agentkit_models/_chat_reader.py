"""Replies in the OpenAI Chat Completions format, with the liberties that servers take."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from agentkit import ModelResponse, ToolCall, Usage
from agentkit_models._failures import Failure, cut_short, reported, unanswered
from agentkit_models._history import as_text, parsed
from agentkit_models._model import Json

_REASONING = ("reasoning_content", "reasoning")
_BROKEN_OFF = ("error", "insufficient_system_resource")


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Any = None


class ChatReader:
    def __init__(self) -> None:
        self.done = False
        self._reply: Json = {}
        self._finish: str | None = None
        self._began = False
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[Json] = []
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}

    def feed(self, event: Json | None) -> str:
        if event is None:
            self.done = True
            return ""
        if event.get("error") or event.get("object") == "error":
            raise reported(event)
        self._reply |= {key: event[key] for key in ("id", "model", "usage") if event.get(key)}
        if not event.get("choices") or (choice := event["choices"][0]).get("index"):
            return ""
        _check(choice)
        self._began = True
        self._finish = choice.get("finish_reason") or self._finish
        delta = choice.get("delta") or {}
        for key in (*_REASONING, "refusal"):
            if isinstance(delta.get(key), str):
                self._texts[key].append(delta[key])
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        for fragment in delta.get("tool_calls") or ():
            self._add_fragment(fragment)
        self._texts["content"].append(text := _text(delta.get("content")))
        return text or _text(delta.get("refusal"))

    def assembled(self) -> Json:
        if not (self._began and (self.done or self._finish)):
            raise cut_short()
        message: Json = {key: "".join(pieces) for key, pieces in self._texts.items()}
        message["reasoning_details"] = self._details or None
        message["tool_calls"] = [
            {
                "id": call.id,
                "function": {"name": call.name, "arguments": "".join(call.pieces)},
                "extra_content": call.extra,
            }
            for call in self._calls
        ]
        return {**self._reply, "choices": [{"message": message, "finish_reason": self._finish}]}

    def read(self, reply: Json) -> ModelResponse:
        if reply.get("error") or not reply.get("choices"):
            raise unanswered(reply)
        _check(choice := reply["choices"][0])
        message, finish = choice["message"], choice.get("finish_reason")
        calls = message.get("tool_calls") or ()
        kept: Json = {}
        reasoning = (*_REASONING, "reasoning_details")
        if fields := {key: message[key] for key in reasoning if message.get(key)}:
            kept["fields"] = fields
        if any(extras := [call.get("extra_content") for call in calls]):
            kept["calls"] = extras
        if message.get("refusal"):
            finish = "content_filter"
        elif calls and finish in (None, "stop"):
            finish = "tool_calls"
        return ModelResponse(
            _text(message.get("content") or message.get("refusal")),
            tool_calls=[_tool_call(call) for call in calls],
            usage=_usage(reply.get("usage") or {}),
            finish_reason=finish,
            provider_data=kept or None,
            id=reply.get("id"),
            model=reply.get("model"),
        )

    def _add_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        index, call_id = fragment.get("index"), fragment.get("id") or ""
        name, arguments = function.get("name") or "", as_text(function.get("arguments"))
        call = self._by_index.get(index)
        if call is not None and call_id and call.id and call_id != call.id:
            earlier = (other for other in self._calls if other.id == call_id and not name)
            call = next(earlier, None)
        elif call is not None and name and call.name:
            # With no new id to go by, a second name starts a call only if the first is over.
            over = (arguments or not call_id) and parsed("".join(call.pieces)) is not None
            call = None if over or name != call.name else call
        if call is None:
            self._calls.append(call := _Call())
        self._by_index[index] = self._by_index[None] = call
        call.id = call.id or call_id
        call.name = call.name or name
        call.extra = fragment.get("extra_content") or call.extra
        call.pieces.append(arguments)

    def _add_detail(self, detail: Json) -> None:
        """OpenRouter streams one block of reasoning as many, and wants it back as one."""
        last = self._details[-1] if self._details else {}
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        if key and all(last.get(same) == detail.get(same) for same in ("type", "index")):
            joined = (last.get(key) or "") + (detail.get(key) or "")
            last |= {name: value for name, value in detail.items() if value} | {key: joined}
        else:
            self._details.append(detail)


def _check(choice: Json) -> None:
    if choice.get("error"):
        raise reported(choice)
    if (finish := choice.get("finish_reason")) in _BROKEN_OFF:
        raise Failure(f"the server broke off its answer ({finish})", transient=True)


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part["text"] for part in content if part.get("type") == "text")


def _tool_call(call: Json) -> ToolCall:
    function = call["function"]
    name, arguments = str(function.get("name") or ""), as_text(function.get("arguments"))
    return ToolCall(str(call.get("id") or ""), name, arguments)


def _usage(usage: Json) -> Usage | None:
    if usage.get("prompt_tokens") is None:
        return None
    read, written = int(usage["prompt_tokens"]), int(usage.get("completion_tokens") or 0)
    unlisted = max(0, int(usage.get("total_tokens") or 0) - read - written)  # Gemini's reasoning
    cache = usage.get("prompt_tokens_details") or {}
    output = usage.get("completion_tokens_details") or {}
    cost = usage.get("cost")  # OpenRouter's own figure
    return Usage(
        read,
        written + unlisted,
        cache_read_tokens=int(
            cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0
        ),
        cache_write_tokens=int(cache.get("cache_write_tokens") or 0),
        reasoning_tokens=int(output.get("reasoning_tokens") or unlisted),
        usd=float(cost) if isinstance(cost, int | float) and cost > 0 else 0.0,
    )
