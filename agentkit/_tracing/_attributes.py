"""The GenAI semantic conventions, as the attributes of our spans."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from agentkit._ports._model import model_name
from agentkit._values._chat import ChatMessage, ModelRequest, ModelResponse, Text
from agentkit._values._json import to_json
from agentkit._values._usage import Usage

_USAGE_DETAILS = (
    ("gen_ai.usage.cache_read.input_tokens", "cache_read_tokens"),
    ("gen_ai.usage.cache_write.input_tokens", "cache_write_tokens"),
    ("gen_ai.usage.reasoning.output_tokens", "reasoning_tokens"),
    ("agentkit.cost_usd", "usd"),
    ("agentkit.usage.estimated", "estimated"),
)


def without_none(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


def client_attributes(operation: str, model: object) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": getattr(model, "provider", None) or "custom",
        "gen_ai.request.model": model_name(model),
    }
    if base_url := getattr(model, "base_url", None):
        url = urlsplit(base_url)
        port = url.port or (443 if url.scheme == "https" else 80)
        attributes |= without_none({"server.address": url.hostname, "server.port": port})
    return attributes


def response_attributes(response: ModelResponse, usage: Usage) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
    }
    if response.finish_reason:
        attributes["gen_ai.response.finish_reasons"] = [response.finish_reason]
    if response.id:
        attributes["gen_ai.response.id"] = response.id
    if response.model:
        attributes["gen_ai.response.model"] = response.model
    for key, field in _USAGE_DETAILS:
        if value := getattr(usage, field):
            attributes[key] = value
    return attributes


def total_attributes(usage: Usage) -> dict[str, Any]:
    """An agent's totals. Backends add up `gen_ai.usage.*`, so only model calls carry those."""
    return {
        "agentkit.total.input_tokens": usage.input_tokens,
        "agentkit.total.output_tokens": usage.output_tokens,
        "agentkit.total.cost_usd": usage.usd,
    }


def content_attributes(request: ModelRequest, response: ModelResponse) -> dict[str, Any]:
    answer = _message(response.to_message()) | {"finish_reason": response.finish_reason or "stop"}
    content: dict[str, Any] = {
        "gen_ai.input.messages": [_message(message) for message in request.messages],
        "gen_ai.output.messages": [answer],
        "gen_ai.system_instructions": request.system and [_text(request.system)],
        "gen_ai.tool.definitions": [
            {"type": "function", "name": t.name, "description": t.description}
            | {"parameters": t.parameters}
            for t in request.tools
        ],
    }
    return {key: as_text(value) for key, value in content.items() if value}


def message_attribute(role: str, text: str) -> str:
    return as_text([{"role": role, "parts": [_text(text)]}])


def as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _message(message: ChatMessage) -> dict[str, Any]:
    parts: list[dict[str, Any]]
    if message.role == "tool":
        parts = [
            {"type": "tool_call_response", "id": message.tool_call_id, "response": message.text}
        ]
    elif isinstance(message.content, str):
        parts = [_text(message.content)] if message.content else []
    else:
        parts = [
            _text(part.text) if isinstance(part, Text) else {"type": "uri", "uri": part.url[:200]}
            for part in message.content
        ]
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]
    return {"role": message.role, "parts": parts}
