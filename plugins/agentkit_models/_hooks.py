"""Registers the model and embedder strings, which are `PREFIX:NAME` or `PREFIX:NAME@URL`."""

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
        **{name: partial(_from_string, OpenAICompatible, name) for name in PROVIDERS},
        "openai": _openai,
        "openai-chat": partial(_from_string, OpenAICompatible, None),
        "openai-responses": partial(_from_string, OpenAIResponses, None),
        "azure": _azure,
        "azure-chat": partial(_from_string, OpenAICompatible, "azure"),
        "anthropic": partial(_from_string, AnthropicMessages, None),
    }


@hookimpl
def register_embedders() -> dict[str, Callable[[str], Embedder]]:
    names = [name for name, provider in PROVIDERS.items() if provider.embeddings]
    return {
        **{name: partial(_from_string, OpenAIEmbedder, name) for name in names},
        "openai": partial(_from_string, OpenAIEmbedder, None),
    }


def _from_string(kind: Callable[..., T], provider: str | None, text: str) -> T:
    found = _WITH_URL.fullmatch(text)
    name, base_url = found.groups() if found else (text, None)
    return kind(name, provider=provider, base_url=base_url)


def _openai(text: str) -> Model:
    """Use the Responses API at OpenAI, and Chat Completions elsewhere.

    OpenAI's own models need Responses, but most other servers do not have it.
    """
    model = _from_string(OpenAIResponses, None, text)
    return model if model.provider == "openai" else _from_string(OpenAICompatible, None, text)


def _azure(text: str) -> Model:
    """Use the Responses API, except at Azure's older deployment addresses, which lack it."""
    model = _from_string(OpenAIResponses, "azure", text)
    return (
        _from_string(OpenAICompatible, "azure", text)
        if "/deployments/" in model.base_url
        else model
    )
