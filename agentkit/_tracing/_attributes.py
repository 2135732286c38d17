"""Builds span attributes that follow OpenTelemetry's GenAI semantic conventions."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from agentkit._ports._model import model_name
from agentkit._values._chat import ChatMessage, Image, ModelRequest, ModelResponse, Text
from agentkit._values._files import File
from agentkit._values._json import to_json
from agentkit._values._usage import Usage

_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
"""The providers whose name in the conventions differs from a model's `provider`."""

_MAX_IMAGE_CHARS = 200
_USAGE_DETAILS = (
    ("gen_ai.usage.cache_read.input_tokens", "cache_read_tokens"),
    ("gen_ai.usage.cache_write.input_tokens", "cache_write_tokens"),
    ("gen_ai.usage.reasoning.output_tokens", "reasoning_tokens"),
    ("agentkit.cost_usd", "usd"),
    ("agentkit.usage.estimated", "estimated"),
)


def without_none(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the attributes that are None, which OpenTelemetry does not accept."""
    return {key: value for key, value in attributes.items() if value is not None}


def client_attributes(operation: str, model: object) -> dict[str, Any]:
    """Return the attributes that identify a call to a model or an embedder."""
    provider = getattr(model, "provider", None) or "custom"
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": model_name(model),
    }
    if base_url := getattr(model, "base_url", None):
        url = urlsplit(base_url)
        port = url.port or (443 if url.scheme == "https" else 80)
        attributes |= without_none({"server.address": url.hostname, "server.port": port})
    return attributes


def response_attributes(response: ModelResponse, usage: Usage) -> dict[str, Any]:
    """Return the attributes that describe a model's answer, without its content."""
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
    """Return the attributes for an agent's total usage.

    They are not `gen_ai.usage.*`, because backends add those up over all the spans of a trace.
    """
    return {
        "agentkit.total.input_tokens": usage.input_tokens,
        "agentkit.total.output_tokens": usage.output_tokens,
        "agentkit.total.cost_usd": usage.usd,
    }


def content_attributes(request: ModelRequest, response: ModelResponse) -> dict[str, Any]:
    """Return the attributes that hold the content of a model call, for when capture is on."""
    reason = response.finish_reason or ("tool_calls" if response.tool_calls else "stop")
    answer = _message(response.to_message())
    answer["finish_reason"] = "tool_call" if reason == "tool_calls" else reason
    content: dict[str, Any] = {
        "gen_ai.input.messages": [_message(message) for message in request.messages],
        "gen_ai.output.messages": [answer],
        "gen_ai.system_instructions": request.system and [_text(request.system)],
        "gen_ai.tool.definitions": [
            {
                "type": "function",
                "name": spec.name,
                "description": spec.description,
                "parameters": spec.parameters,
            }
            for spec in request.tools
        ],
    }
    return {key: as_text(value) for key, value in content.items() if value}


def message_attribute(role: str, text: str) -> str:
    """Return the value of a messages attribute that holds one text message."""
    return as_text([{"role": role, "parts": [_text(text)]}])


def as_text(value: object) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else to_json(value).decode()


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _image(image: Image) -> dict[str, Any]:
    """Describe an image. Only its beginning is kept, because a span must stay small."""
    if not image.url.startswith("data:"):
        return {"type": "uri", "modality": "image", "uri": image.url[:_MAX_IMAGE_CHARS]}
    header, _, content = image.url.removeprefix("data:").partition(",")
    return {
        "type": "blob",
        "modality": "image",
        "mime_type": header.partition(";")[0],
        "content": content[:_MAX_IMAGE_CHARS],
    }


def _part(part: Text | Image | File) -> dict[str, Any]:
    if isinstance(part, File):  # Its content is left out.
        return _text(f"[{part!r}]")
    return _text(part.text) if isinstance(part, Text) else _image(part)


def _message(message: ChatMessage) -> dict[str, Any]:
    parts: list[dict[str, Any]]
    if message.role == "tool":
        parts = [
            {"type": "tool_call_response", "id": message.tool_call_id, "response": message.text}
        ]
    elif isinstance(message.content, str):
        parts = [_text(message.content)] if message.content else []
    else:
        parts = [*map(_part, message.content)]
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]
    return {"role": message.role, "parts": parts}
