"""The Anthropic Messages format."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any, ClassVar

from agentkit import ChatMessage, Image, ModelRequest, ModelResponse, Text, ToolCall, Usage
from agentkit.plugin import to_json
from agentkit_models._failures import cut_short, reported, unanswered
from agentkit_models._history import Layout, as_text, in_order, parsed, portable_id
from agentkit_models._model import Json, Reader, WireModel
from agentkit_models._schemas import closed, instructed

_DEFAULT_MAX_TOKENS = 8192
_FINISH = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_DELTAS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class AnthropicMessages(WireModel):
    """A model behind Anthropic's Messages API.

    A request's `temperature` is not sent, since this version of the API refuses it.
    """

    _format = "anthropic"
    _path = "/messages"
    _limit_field = "max_tokens"
    _connection: ClassVar[Mapping[str, Any]] = {
        "default_provider": "anthropic",
        "key_header": "x-api-key",
        "headers": {"anthropic-version": "2026-10-21"},
    }

    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[Json, Callable[[], Reader]]:
        body: Json = {"model": self.name, "max_tokens": _DEFAULT_MAX_TOKENS}
        system = request.system
        if (schema := request.output_schema) is not None:
            if (enforced := closed(schema, require_all=False)) is not None:
                body["output_config"] = {"format": {"type": "json_schema", "schema": enforced}}
            if enforced is None or self.provider != "anthropic":  # others may ignore the format
                system = instructed(system, schema)
        if system:
            body["system"] = system
        if request.tools:
            body["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in request.tools
            ]
        if self.provider == "anthropic":
            body["cache_control"] = {"type": "ephemeral"}
        if stream:
            body["stream"] = True
        body["messages"], prefix = self._turns(request.messages, [system, body.get("tools")])
        return body, partial(_MessagesReader, prefix)

    def _turns(self, messages: Sequence[ChatMessage], preamble: object) -> tuple[list[Json], str]:
        """The messages as alternating turns, and a fingerprint of all that is sent.

        A thinking block is signed together with everything before it, and is refused once any
        of that has changed (a tool was added, the history was compacted). It is then left out.
        """
        prefix = blake2b(to_json(preamble), digest_size=10)
        turns: list[Json] = []
        for message in messages:
            if message.role == "assistant":
                kept = self._kept(message)
                valid = kept and kept["prefix"] == prefix.hexdigest()
                role, blocks = "assistant", _answer(message, kept["layout"] if valid else ())
            elif message.role == "tool":
                role, blocks = "user", [_result(message)]
            else:
                role, blocks = "user", _blocks(message) or [{"type": "text", "text": "(empty)"}]
            prefix.update(to_json(blocks))
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        return turns, prefix.hexdigest()


def _answer(message: ChatMessage, layout: Layout) -> list[Json]:
    blocks: list[Json] = []
    if message.text.strip() or message.tool_calls:  # thinking may not stand alone
        for part in in_order(message, layout):
            match part:
                case "opaque", block:
                    blocks.append(block)
                case "text", text, _:
                    blocks.append({"type": "text", "text": text})
                case "call", call:
                    use = {"type": "tool_use", "id": portable_id(call.id), "name": call.name}
                    blocks.append({**use, "input": parsed(call.arguments) or {}})
    return blocks


def _result(message: ChatMessage) -> Json:
    result: Json = {"type": "tool_result", "tool_use_id": portable_id(message.tool_call_id)}
    if blocks := _blocks(message):
        result["content"] = message.content if isinstance(message.content, str) else blocks
    if message.is_error:
        result["is_error"] = True
    return result


def _blocks(message: ChatMessage) -> list[Json]:
    parts = [Text(message.content)] if isinstance(message.content, str) else message.content
    return [
        _image(part) if isinstance(part, Image) else {"type": "text", "text": part.text}
        for part in parts
        if isinstance(part, Image) or part.text.strip()  # blank text is refused
    ]


def _image(image: Image) -> Json:
    source = {"type": "url", "url": image.url}
    if image.url.startswith("data:"):
        header, _, data = image.url.removeprefix("data:").partition(",")
        source = {"type": "base64", "media_type": header.partition(";")[0], "data": data}
    return {"type": "image", "source": source}


class _MessagesReader:
    def __init__(self, prefix: str) -> None:
        self.done = False
        self._prefix = prefix
        self._reply: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)

    def feed(self, event: Json | None) -> str:
        if event is None:
            return ""
        kind = event.get("type")
        if kind == "error" or event.get("error"):
            raise reported(event)
        if kind == "content_block_delta":
            if field := _DELTAS.get(event["delta"]["type"]):
                self._pieces[event["index"], field].append(piece := event["delta"][field])
                return str(piece) if field == "text" else ""
        elif kind == "content_block_start":
            block = self._blocks[event["index"]] = event["content_block"]
            return str(block.get("text") or "")
        elif kind in ("message_start", "message_delta"):
            self._reply |= event.get("message") or event["delta"]
            counts = event.get("message", event).get("usage") or {}
            self._usage |= {name: count for name, count in counts.items() if count is not None}
        elif kind == "message_stop":
            self.done = True
        return ""

    def assembled(self) -> Json:
        if not self.done:
            raise cut_short()
        for (index, field), pieces in self._pieces.items():
            block, joined = self._blocks[index], "".join(pieces)
            if field != "partial_json":
                block[field] = (block.get(field) or "") + joined
            elif joined:
                block["input"] = joined if block["type"] == "tool_use" else parsed(joined)
        return {**self._reply, "content": list(self._blocks.values()), "usage": self._usage}

    def read(self, reply: Json) -> ModelResponse:
        if reply.get("error") or not (reply.get("content") or reply.get("stop_reason")):
            raise unanswered(reply)
        texts: list[str] = []
        calls: list[ToolCall] = []
        layout: list[Json] = []
        for block in reply.get("content") or ():
            if block["type"] == "text":
                texts.append(block["text"])
                layout.append({"text": len(block["text"])})
            elif block["type"] == "tool_use":
                call_id, arguments = str(block.get("id") or ""), as_text(block.get("input"))
                calls.append(ToolCall(call_id, str(block["name"]), arguments))
                layout.append({"call": True})
            else:
                layout.append({"opaque": block})
        reason = reply.get("stop_reason") or ""
        finish = _FINISH.get(reason, reason or None)
        if finish in ("length", "content_filter") and layout and "call" in layout[-1]:
            # The server closes the object of a call that was cut off. It must not pass for whole.
            cut = calls[-1]
            cut.arguments = cut.arguments.strip()[:-1] if parsed(cut.arguments) else "{"
        needed = any("opaque" in slot for slot in layout)
        return ModelResponse(
            "".join(texts),
            tool_calls=calls,
            usage=_usage(reply.get("usage") or {}),
            finish_reason=finish,
            provider_data={"prefix": self._prefix, "layout": layout} if needed else None,
            id=reply.get("id"),
            model=reply.get("model"),
        )


def _usage(usage: Json) -> Usage | None:
    if usage.get("input_tokens") is None:
        return None
    read = int(usage.get("cache_read_input_tokens") or 0)
    written = int(usage.get("cache_creation_input_tokens") or 0)
    return Usage(
        int(usage["input_tokens"]) + read + written,
        int(usage.get("output_tokens") or 0),
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=int(
            (usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0
        ),
    )
