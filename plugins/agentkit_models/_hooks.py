"""Model and embedder strings: `PREFIX:NAME`, or `PREFIX:NAME@URL`."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from agentkit import Embedder, Model
from agentkit.plugin import hookimpl
from agentkit_models import AnthropicMessages, OpenAICompatible, OpenAIEmbedder, OpenAIResponses

T = TypeVar("T")
_WITH_URL = re.compile(r"(.*?)@((?:\w+://|[\w.-]+:\d+/).*)", re.DOTALL)


@hookimpl
def register_models() -> dict[str, Callable[[str], Model]]:
    presets = ("deepseek", "gemini", "ollama", "openrouter")
    return {
        "openai": _openai,
        "openai-chat": partial(_make, OpenAICompatible, None),
        "openai-responses": partial(_make, OpenAIResponses, None),
        "anthropic": partial(_make, AnthropicMessages, None),
        **{name: partial(_make, OpenAICompatible, name) for name in presets},
    }


@hookimpl
def register_embedders() -> dict[str, Callable[[str], Embedder]]:
    presets = ("gemini", "ollama", "openrouter")
    return {
        "openai": partial(_make, OpenAIEmbedder, None),
        **{name: partial(_make, OpenAIEmbedder, name) for name in presets},
    }


def _make(kind: Callable[..., T], provider: str | None, text: str) -> T:
    found = _WITH_URL.fullmatch(text)
    name, base_url = found.groups() if found else (text, None)
    return kind(name, provider=provider, base_url=base_url)


def _openai(text: str) -> Model:
    """OpenAI's own models need Responses, and most other servers have only Chat Completions."""
    model = _make(OpenAIResponses, None, text)
    return model if model.provider == "openai" else _make(OpenAICompatible, None, text)
