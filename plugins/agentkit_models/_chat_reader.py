"""Read replies in the OpenAI Chat Completions format, including the ways servers deviate."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from agentkit import ModelResponse, ToolCall, Usage
from agentkit_models._failures import (
    AttemptError,
    from_error_body,
    missing_answer,
    stream_cut_short,
)
from agentkit_models._finish import REJECTED, SUCCESSFUL, finish_reason, set_finish
from agentkit_models._history import arguments_text, parse_arguments
from agentkit_models._model import Json
from agentkit_models._prices import reported_cost

_REASONING = ("reasoning_content", "reasoning")
_SERVER_FAULTS = ("error", "insufficient_system_resource")


@dataclass(slots=True)
class _PartialToolCall:
    """A tool call whose fragments are still arriving."""

    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Any = None


class ChatReader:
    """Reads one reply in the Chat Completions format. `Reader` describes the methods."""

    def __init__(self) -> None:
        self.done = False
        self._reply: Json = {}
        self._final_choice: Json = {}
        self._has_started = False
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[Json] = []
        self._calls: list[_PartialToolCall] = []
        self._by_index: dict[int | None, _PartialToolCall] = {}

    def feed(self, event: Json | None) -> str:
        if event is None:
            self.done = True
            return ""
        groq = event.get("x_groq") or {}
        for source, keys in ((groq, ("usage",)), (event, ("id", "model", "usage"))):
            self._reply |= {key: source[key] for key in keys if source.get(key)}
        if event.get("error") or event.get("object") == "error":
            raise from_error_body(event)
        if groq.get("error"):
            raise from_error_body(groq)
        if not event.get("choices") or (choice := event["choices"][0]).get("index"):
            return ""
        if choice.get("error"):
            raise from_error_body(choice)
        self._has_started = True
        # A later chunk that says "stop" must not hide an earlier rejection.
        if (
            choice.get("finish_reason")
            and finish_reason(_finish_of(self._final_choice)[0]) in SUCCESSFUL
        ):
            self._final_choice = choice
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

    def reasoning_in(self, event: Json) -> str:
        choice = (event.get("choices") or [{}])[0]
        delta = {} if choice.get("index") else choice.get("delta") or {}
        # Some servers send the same text under both names.
        return next(filter(None, (t for t in map(delta.get, _REASONING) if type(t) is str)), "")

    def assembled(self) -> Json:
        if not (self._has_started and (self.done or self._final_choice)):
            raise stream_cut_short()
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
        return {**self._reply, "choices": [{**self._final_choice, "message": message}]}

    def read(self, reply: Json) -> ModelResponse:
        self._reply = reply
        if reply.get("error") or not reply.get("choices"):
            raise missing_answer(reply)
        choice = reply["choices"][0]
        if choice.get("error"):
            raise from_error_body(choice)
        word, detail = _finish_of(choice)
        if word in _SERVER_FAULTS:
            reason = choice.get("native_finish_reason") or word
            raise AttemptError(f"the server broke off its answer ({reason})", transient=True)
        # Gemini leaves out the message of a reply that it filtered.
        message = (choice.get("message") or {}) if word else choice["message"]
        calls = message.get("tool_calls") or ()
        provider_data: Json = {}
        reasoning = (*_REASONING, "reasoning_details")
        if fields := {key: message[key] for key in reasoning if message.get(key)}:
            provider_data["fields"] = fields
        if any(extras := [call.get("extra_content") for call in calls]):
            provider_data["calls"] = extras
        if message.get("refusal"):
            word, detail = "refusal", _text(message["refusal"])
        response = ModelResponse(
            _text(message.get("content") or message.get("refusal")),
            tool_calls=[_tool_call(call) for call in calls],
            provider_data=provider_data,
            id=reply.get("id"),
            model=reply.get("model"),
        )
        set_finish(response, word, detail)
        return response

    def usage(self) -> Usage | None:
        return _usage(self._reply.get("usage") or {})

    def _add_fragment(self, fragment: Json) -> None:
        """Add a streamed fragment to the tool call that it continues, or start a new call.

        Servers differ in whether they send an index, an id and a name with each fragment.
        """
        function = fragment.get("function") or {}
        index, call_id = fragment.get("index"), fragment.get("id") or ""
        name, arguments = function.get("name") or "", arguments_text(function.get("arguments"))
        call = self._by_index.get(index)
        if call is not None and call_id and call.id and call_id != call.id:
            earlier = (other for other in self._calls if other.id == call_id and not name)
            call = next(earlier, None)
        elif call is not None and name and call.name:
            # Without a new id, a repeated name starts a call only if the first one is complete.
            complete = parse_arguments("".join(call.pieces)) is not None
            if name != call.name or (complete and (arguments or not call_id)):
                call = None
        if call is None:
            self._calls.append(call := _PartialToolCall())
        self._by_index[index] = self._by_index[None] = call
        call.id = call.id or call_id
        call.name = call.name or name
        call.extra = fragment.get("extra_content") or call.extra
        call.pieces.append(arguments)

    def _add_detail(self, detail: Json) -> None:
        """Join streamed pieces of reasoning, since OpenRouter expects each block back whole."""
        last = self._details[-1] if self._details else {}
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        if key and all(last.get(same) == detail.get(same) for same in ("type", "index")):
            joined = (last.get(key) or "") + (detail.get(key) or "")
            last |= {name: value for name, value in detail.items() if value} | {key: joined}
        else:
            self._details.append(detail)


def _finish_of(choice: Json) -> tuple[str | None, str | None]:
    """Return the provider's word for why a choice ended, and any detail that it added."""
    word = choice.get("finish_reason") or None
    # OpenRouter maps the upstream provider's reason to its own, and can map a failure to "stop".
    native = choice.get("native_finish_reason")
    if finish_reason(native) in REJECTED:
        return native, None
    filters = choice.get("content_filter_results") or {}  # Azure names the filters that matched.
    matched = [name for name, it in filters.items() if isinstance(it, dict) and it.get("filtered")]
    return word, ", ".join(matched) or None


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part["text"] for part in content if part.get("type") == "text")


def _tool_call(call: Json) -> ToolCall:
    function = call["function"]
    name, arguments = str(function.get("name") or ""), arguments_text(function.get("arguments"))
    return ToolCall(str(call.get("id") or ""), name, arguments)


def _usage(usage: Json) -> Usage | None:
    if usage.get("prompt_tokens") is None:
        return None
    read, written = int(usage["prompt_tokens"]), int(usage.get("completion_tokens") or 0)
    # Gemini counts reasoning only in the total.
    unlisted = max(0, int(usage.get("total_tokens") or 0) - read - written)
    cache = usage.get("prompt_tokens_details") or {}
    output = usage.get("completion_tokens_details") or {}
    return Usage(
        read,
        written + unlisted,
        cache_read_tokens=int(
            cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0
        ),
        cache_write_tokens=int(cache.get("cache_write_tokens") or 0),
        reasoning_tokens=int(output.get("reasoning_tokens") or unlisted),
        usd=reported_cost(usage),
    )
