"""The Anthropic Messages format."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any, ClassVar

from agentkit import ChatMessage, File, Image, ModelRequest, ModelResponse, Text, ToolCall, Usage
from agentkit.plugin import to_json
from agentkit_models._failures import from_error_body, missing_answer, stream_cut_short
from agentkit_models._finish import finish_reason, set_finish
from agentkit_models._history import (
    EMPTY,
    Layout,
    arguments_text,
    fit_call_id,
    ordered_parts,
    parse_arguments,
    parts_of,
    truncated_arguments,
    with_alternating_roles,
)
from agentkit_models._model import GENERAL_CHOICES, HTTPModel, Json, Reader
from agentkit_models._prices import reported_cost
from agentkit_models._providers import Provider
from agentkit_models._schemas import anthropic_schema, tool_parameters

_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class AnthropicMessages(HTTPModel):
    """A model behind Anthropic's Messages API.

    A request's `temperature` is not sent, since this version of the API refuses it. If neither the
    request nor `settings` limits the answer, the limit is 8,192 tokens. Prompt caching is turned on
    when the provider is Anthropic itself.

    Args:
        name: The model's name at the provider.
        **options: The address, key, price and so on. See `ModelOptions`.

    Raises:
        UsageError: An option is unknown or has a bad value.
    """

    _format = "anthropic"
    _path = "/messages"
    _default_limit = 8192
    _connection: ClassVar[Mapping[str, Any]] = {
        "default_provider": "anthropic",
        "key_header": "x-api-key",
        "headers": {"anthropic-version": "2026-10-21"},
    }

    def _limit_field(self, rules: Provider, settings: Json) -> str:
        return "max_tokens"

    def _tool_choice(self, choice: str) -> object:
        if choice in GENERAL_CHOICES:
            return {"type": "any" if choice == "required" else choice}
        return {"type": "tool", "name": choice}

    def _prepare(
        self, request: ModelRequest, rules: Provider, extra_tools: list[Json], stream: bool
    ) -> tuple[Json, Callable[[], Reader]]:
        body: Json = {"model": self.name}
        system = request.system
        if (schema := request.output_schema) is not None:
            enforced = anthropic_schema(schema) if rules.accepts_schemas else None
            if enforced is not None:
                body["output_config"] = {"format": {"type": "json_schema", "schema": enforced}}
            system = self._with_schema(system, schema, rules, is_enforced=enforced is not None)
        if system:
            body["system"] = system
        if request.tools or extra_tools:
            body["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool_parameters(tool.parameters),
                }
                for tool in request.tools
            ] + extra_tools
        if rules.prompt_caching:
            body["cache_control"] = {"type": "ephemeral"}
        if stream:
            body["stream"] = True
        body["messages"], prefix = self._build_turns(
            request.messages, rules, [system, body.get("tools")]
        )
        return body, partial(_MessagesReader, prefix)

    def _build_turns(
        self, messages: Sequence[ChatMessage], rules: Provider, preamble: object
    ) -> tuple[list[Json], str]:
        """Return the messages as alternating turns, and a fingerprint of all that is sent.

        A thinking block is signed together with everything before it. Anthropic refuses it once
        any of that has changed, as when a tool is added or the history is compacted. So a block
        is sent back only if the fingerprint at its position is still the same.
        """
        id_style = "portable" if rules.call_ids == "any" else rules.call_ids
        prefix = blake2b(to_json(preamble), digest_size=10)
        turns: list[Json] = []
        for message in with_alternating_roles(messages) if rules.strict_roles else messages:
            if message.role == "assistant":
                stored = self._provider_data(message)
                layout = stored["layout"] if stored.get("prefix") == prefix.hexdigest() else ()
                role, blocks = "assistant", _assistant_blocks(message, layout, id_style)
            elif message.role == "tool":
                role, blocks = "user", [_tool_result_block(message, id_style)]
            else:
                role, blocks = "user", _blocks(message) or [{"type": "text", "text": EMPTY}]
            prefix.update(to_json(blocks))
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        return turns, prefix.hexdigest()


def _assistant_blocks(message: ChatMessage, layout: Layout, id_style: str) -> list[Json]:
    blocks: list[Json] = []
    for part in ordered_parts(message, layout):
        match part:
            case "opaque", block:
                blocks.append(block)
            case "text", text, _:
                blocks.append({"type": "text", "text": text})
            case "call", call:
                use = {"type": "tool_use", "id": fit_call_id(call.id, id_style), "name": call.name}
                blocks.append({**use, "input": parse_arguments(call.arguments) or {}})
    # Anthropic refuses a message that holds nothing but thinking.
    return [] if all(block["type"] in _THINKING_BLOCKS for block in blocks) else blocks


def _tool_result_block(message: ChatMessage, id_style: str) -> Json:
    call_id = fit_call_id(message.tool_call_id, id_style)
    result: Json = {"type": "tool_result", "tool_use_id": call_id}
    if blocks := _blocks(message):
        result["content"] = message.content if isinstance(message.content, str) else blocks
    if message.is_error:
        result["is_error"] = True
    return result


def _blocks(message: ChatMessage) -> list[Json]:
    return [
        _block(part)
        for part in parts_of(message)
        if not isinstance(part, Text) or part.text.strip()  # Anthropic refuses blank text.
    ]


def _block(part: Text | Image | File) -> Json:
    if not isinstance(part, File):
        return _image(part) if isinstance(part, Image) else {"type": "text", "text": part.text}
    source = {"type": "base64", "media_type": part.media_type, "data": part.base64}
    return {"type": "document", "source": source} | ({"title": part.name} if part.name else {})


def _image(image: Image) -> Json:
    source = {"type": "url", "url": image.url}
    if image.url.startswith("data:"):
        header, _, data = image.url.removeprefix("data:").partition(",")
        source = {"type": "base64", "media_type": header.partition(";")[0], "data": data}
    return {"type": "image", "source": source}


class _MessagesReader:
    """Reads one reply in the Messages format. `Reader` describes the methods.

    Args:
        prefix: The fingerprint of the request, which is stored with any thinking blocks.
    """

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
            raise from_error_body(event)
        if kind == "content_block_delta":
            if field := _DELTA_FIELDS.get(event["delta"]["type"]):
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

    def reasoning_in(self, event: Json) -> str:
        part = event.get("delta") or event.get("content_block") or {}
        return str(part.get("thinking") or "")

    def assembled(self) -> Json:
        if not self.done:
            raise stream_cut_short()
        for (index, field), pieces in self._pieces.items():
            block, joined = self._blocks[index], "".join(pieces)
            if field != "partial_json":
                block[field] = (block.get(field) or "") + joined
            elif joined:
                block["input"] = joined if block["type"] == "tool_use" else parse_arguments(joined)
        return {**self._reply, "content": list(self._blocks.values()), "usage": self._usage}

    def read(self, reply: Json) -> ModelResponse:
        self._usage = reply.get("usage") or {}
        if reply.get("error") or not (reply.get("content") or reply.get("stop_reason")):
            raise missing_answer(reply)
        texts: list[str] = []
        calls: list[ToolCall] = []
        layout: list[Json] = []
        for block in reply.get("content") or ():
            if block["type"] == "text":
                texts.append(block["text"])
                layout.append({"text": len(block["text"])})
            elif block["type"] == "tool_use":
                call_id, arguments = str(block.get("id") or ""), arguments_text(block.get("input"))
                calls.append(ToolCall(call_id, str(block["name"]), arguments))
                layout.append({"call": True})
            else:
                layout.append({"opaque": block})
        word = reply.get("stop_reason")
        if finish_reason(word) == "length":
            if layout and "call" in layout[-1]:
                calls[-1].arguments = truncated_arguments(calls[-1].arguments)
            if any(map(_is_hosted_tool, layout)):
                layout = []  # A hosted call may have lost its result, and must not be sent back.
        needs_layout = any("opaque" in slot for slot in layout)
        response = ModelResponse(
            "".join(texts),
            tool_calls=calls,
            provider_data={"prefix": self._prefix, "layout": layout} if needs_layout else None,
            id=reply.get("id"),
            model=reply.get("model"),
        )
        details = reply.get("stop_details") or {}
        set_finish(response, word, details.get("explanation") or details.get("category"))
        return response

    def usage(self) -> Usage | None:
        return _usage(self._usage)


def _is_hosted_tool(slot: Json) -> bool:
    return "opaque" in slot and slot["opaque"]["type"] not in _THINKING_BLOCKS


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
        usd=reported_cost(usage),
    )
