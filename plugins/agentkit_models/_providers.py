"""The table of known providers: where each one is, and how it differs from the others."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import SplitResult, urlsplit

from agentkit import UsageError
from agentkit.plugin import suggest


@dataclass(frozen=True, slots=True, kw_only=True)
class Provider:
    """What the adapters need to know about a provider. The defaults suit an unknown server."""

    url: str | None = None
    """The usual address, unless every customer has their own."""
    other_hosts: str | None = None
    """A regular expression for the provider's other HTTPS hosts."""
    default_path: str = ""
    """The path to use when an address has none, since the provider's own client adds it."""
    url_variable: str | None = None
    host_variable: str | None = None
    """A second variable for the address, in which the scheme and the port are optional."""
    key_variables: tuple[str, ...] = ()
    key_header: str | None = None
    """The header for the API key, if it is not the wire format's usual one."""
    embeddings: bool = False

    chat_limit_field: str | None = None
    """Its name for the token limit in Chat Completions. None follows the user's settings."""
    chat_output_format: Literal["strict", "grammar", "json_object", "none"] = "grammar"
    """How it enforces an output schema in Chat Completions. A grammar rules out tool calls."""
    native_schemas: tuple[str, ...] = ()
    """The wire formats in which it shows an output schema to the model by itself."""
    accepts_schemas: bool = True
    """Whether an output schema may be sent as such. If not, it goes in the system prompt."""
    call_ids: Literal["any", "portable", "nine_characters"] = "any"
    """The tool call ids that it accepts. Some open models read the tool's name from the id."""
    strict_roles: bool = False
    """Whether it refuses any user content, even an image, straight after a tool's result."""
    stream_options: bool = True
    """Whether it takes `stream_options`, without which most servers report no streamed usage."""
    prompt_caching: bool = False
    """Whether caching has to be asked for with `cache_control`."""
    assistant_fields: Mapping[str, Any] | None = None
    """Fields that every assistant message must have."""
    unsigned_call: Mapping[str, Any] | None = None
    """The `extra_content` for a tool call that another model made."""
    names_tools: bool = True
    """Whether `tool_choice` may name a tool. If not, that tool is offered alone, as required."""
    truncates_prompts: bool = False
    """Whether it silently drops messages that do not fit, instead of reporting an overflow."""


UNKNOWN = Provider()
_OPENAI = Provider(
    url="https://api.openai.com/v1",
    other_hosts=r"[a-z]+\.api\.openai\.com",
    url_variable="OPENAI_BASE_URL",
    key_variables=("OPENAI_API_KEY",),
    embeddings=True,
    chat_limit_field="max_completion_tokens",
    chat_output_format="strict",
    native_schemas=("openai-chat", "openai-responses"),
    call_ids="portable",
)
PROVIDERS = {
    "openai": _OPENAI,
    "azure": replace(
        _OPENAI,
        url=None,
        other_hosts=r"[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)",
        default_path="/openai/v1",
        url_variable="AZURE_OPENAI_ENDPOINT",
        key_variables=("AZURE_OPENAI_API_KEY",),
        key_header="api-key",
    ),
    "anthropic": Provider(
        url="https://api.anthropic.com/v1",
        default_path="/v1",
        url_variable="ANTHROPIC_BASE_URL",
        key_variables=("ANTHROPIC_API_KEY",),
        native_schemas=("anthropic",),
        prompt_caching=True,
    ),
    "deepseek": Provider(
        url="https://api.deepseek.com",
        url_variable="DEEPSEEK_BASE_URL",
        key_variables=("DEEPSEEK_API_KEY",),
        chat_limit_field="max_tokens",
        chat_output_format="json_object",
        assistant_fields={"reasoning_content": ""},
    ),
    "gemini": Provider(
        url="https://generativelanguage.googleapis.com/v1beta/openai",
        url_variable="GEMINI_BASE_URL",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        embeddings=True,
        unsigned_call={"google": {"thought_signature": "skip_thought_signature_validator"}},
    ),
    "groq": Provider(
        url="https://api.groq.com/openai/v1",
        default_path="/openai/v1",
        url_variable="GROQ_BASE_URL",
        key_variables=("GROQ_API_KEY",),
        chat_limit_field="max_completion_tokens",
        chat_output_format="none",  # Only some of its models take a schema, and not in a stream.
        stream_options=False,
    ),
    "mistral": Provider(
        url="https://api.mistral.ai/v1",
        default_path="/v1",
        url_variable="MISTRAL_BASE_URL",
        key_variables=("MISTRAL_API_KEY",),
        embeddings=True,
        chat_limit_field="max_tokens",
        call_ids="nine_characters",
        strict_roles=True,
        stream_options=False,
    ),
    "ollama": Provider(
        url="http://localhost:11434/v1",
        default_path="/v1",
        url_variable="OLLAMA_BASE_URL",
        host_variable="OLLAMA_HOST",
        key_variables=("OLLAMA_API_KEY",),
        embeddings=True,
        chat_limit_field="max_tokens",
        truncates_prompts=True,
    ),
    "openrouter": Provider(
        url="https://openrouter.ai/api/v1",
        url_variable="OPENROUTER_BASE_URL",
        key_variables=("OPENROUTER_API_KEY",),
        embeddings=True,
    ),
}

# A gateway or a self-hosted server has the rules of whatever runs behind it, which its address
# does not show. Each entry pairs the wording of a refusal with the rule that it reveals.
_REVEALED_RULES: tuple[tuple[str, dict[str, Any]], ...] = (
    (r"use .?max_completion_tokens", {"chat_limit_field": "max_completion_tokens"}),
    (r"extra_forbidden.{0,60}max_completion_tokens", {"chat_limit_field": "max_tokens"}),
    (r"call id.{0,200}length of 9", {"call_ids": "nine_characters"}),
    (r"roles.{0,20} alternate|unexpected role .user. after role .tool", {"strict_roles": True}),
    (r"(extra_forbidden|unrecognized|unknown).{0,60}stream_options", {"stream_options": False}),
    (r"invalid tool_choice type|tool_choice cannot name", {"names_tools": False}),
    (
        r"schema is too complex|compiled grammar is too large"
        r"|not support.{0,40}json_schema|json_schema.{0,20} not supported",
        {"accepts_schemas": False},
    ),
)


def adjust_for_refusal(provider: Provider, refusal: str) -> Provider:
    """Return `provider` with any rule that the text of a refused request reveals."""
    for pattern, rule in _REVEALED_RULES:
        if re.search(pattern, refusal, re.IGNORECASE):
            provider = replace(provider, **rule)
    return provider


@dataclass(frozen=True, slots=True)
class Address:
    """Where a model is served, and by whom."""

    provider: str
    url: SplitResult
    key_variables: tuple[str, ...]
    """The variables to read the key from. There are none unless a key is meant for this address."""

    @property
    def needs_key(self) -> bool:
        return self.url.scheme == "https" and _provider_at(self.url) is not None


def resolve_address(provider: str | None, base_url: str | None, *, default: str) -> Address:
    """Fill in whichever of `provider` and `base_url` is missing. If both are, use `default`."""
    named = PROVIDERS.get(provider or default, UNKNOWN)
    configured = _configured_url(named)
    if base_url is None and (base_url := configured or named.url) is None:
        if named.url_variable:
            raise UsageError(
                f"The provider {provider!r} needs the address of your resource. "
                f"Set {named.url_variable}, or pass base_url=."
            )
        raise UsageError(
            f"The provider {provider!r} is not a known one, so it needs a base_url. "
            f"{suggest(provider or '', PROVIDERS)}"
        )
    url = _parse_url(base_url)
    known_provider = _provider_at(url)
    if not url.path:
        url = url._replace(
            path=PROVIDERS.get(provider or known_provider or default, UNKNOWN).default_path
        )
    variables = PROVIDERS[known_provider].key_variables if known_provider else ()
    if configured and urlsplit(configured.lower())[:2] == url[:2]:
        variables += named.key_variables
    return Address(provider or known_provider or "custom", url, variables)


def _provider_at(url: SplitResult) -> str | None:
    """Return the name of the known provider that has this address, or None."""
    for name, provider in PROVIDERS.items():
        if provider.url and urlsplit(provider.url)[:2] == url[:2]:
            return name
        hosts = provider.other_hosts
        if hosts and url.scheme == "https" and re.fullmatch(hosts, url.netloc):
            return name
    return None


def _configured_url(provider: Provider) -> str | None:
    if provider.url_variable and (url := os.environ.get(provider.url_variable, "").strip()):
        return url
    if provider.host_variable and (host := os.environ.get(provider.host_variable, "").strip()):
        if "://" in host:
            return host
        has_port = ":" in host.rpartition("]")[2]
        return f"http://{host}" if has_port else f"http://{host}:{urlsplit(provider.url).port}"
    return None


def _parse_url(base_url: str) -> SplitResult:
    # The errors do not quote the address. It may hold a password, or be a key in the wrong place.
    try:
        url = urlsplit(base_url.strip())
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("base_url is not an HTTP address such as http://localhost:8000/v1.")
    if "@" in url.netloc:
        raise UsageError(
            "base_url holds a password or a user name. Remove it, and pass api_key= or headers=."
        )
    return url._replace(netloc=url.netloc.lower(), path=url.path.rstrip("/"), fragment="")
