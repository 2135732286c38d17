"""Model and embedder strings: `PREFIX:NAME`, or `PREFIX:NAME@URL`."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from agentkit import Embedder, Model
from agentkit.plugin import hookimpl
from agentkit_models import AnthropicMessages, OpenAICompatible, OpenAIEmbedder, OpenAIResponses
from agentkit_models._providers import PROVIDERS

T = TypeVar("T")
_WITH_URL = re.compile(r"(.*?)@((?:\w+://|[\w.-]+:\d+/).*)", re.DOTALL)


@hookimpl
def register_models() -> dict[str, Callable[[str], Model]]:
    return {
        **{name: partial(_make, OpenAICompatible, name) for name in PROVIDERS},
        "openai": _openai,
        "openai-chat": partial(_make, OpenAICompatible, None),
        "openai-responses": partial(_make, OpenAIResponses, None),
        "azure": _azure,
        "azure-chat": partial(_make, OpenAICompatible, "azure"),
        "anthropic": partial(_make, AnthropicMessages, None),
    }


@hookimpl
def register_embedders() -> dict[str, Callable[[str], Embedder]]:
    names = [name for name, provider in PROVIDERS.items() if provider.embeddings]
    return {
        **{name: partial(_make, OpenAIEmbedder, name) for name in names},
        "openai": partial(_make, OpenAIEmbedder, None),
    }


def _make(kind: Callable[..., T], provider: str | None, text: str) -> T:
    found = _WITH_URL.fullmatch(text)
    name, base_url = found.groups() if found else (text, None)
    return kind(name, provider=provider, base_url=base_url)


def _openai(text: str) -> Model:
    """OpenAI's own models need Responses, and most other servers have only Chat Completions."""
    model = _make(OpenAIResponses, None, text)
    return model if model.provider == "openai" else _make(OpenAICompatible, None, text)


def _azure(text: str) -> Model:
    """Azure's older addresses, which name a deployment, have only Chat Completions."""
    model = _make(OpenAIResponses, "azure", text)
    return _make(OpenAICompatible, "azure", text) if "/deployments/" in model.base_url else model
