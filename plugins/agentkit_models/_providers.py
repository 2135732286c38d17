"""The providers that are known by name: where they are, and how they differ."""

import os
from dataclasses import dataclass
from urllib.parse import SplitResult, urlsplit

from agentkit import UsageError
from agentkit.plugin import suggest


@dataclass(frozen=True, slots=True)
class _Preset:
    url: str
    key_variables: tuple[str, ...]
    url_variable: str


PRESETS = {
    "openai": _Preset("https://api.openai.com/v1", ("OPENAI_API_KEY",), "OPENAI_BASE_URL"),
    "anthropic": _Preset(
        "https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL"
    ),
    "deepseek": _Preset("https://api.deepseek.com", ("DEEPSEEK_API_KEY",), "DEEPSEEK_BASE_URL"),
    "gemini": _Preset(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "GEMINI_BASE_URL",
    ),
    "ollama": _Preset("http://localhost:11434/v1", ("OLLAMA_API_KEY",), "OLLAMA_BASE_URL"),
    "openrouter": _Preset(
        "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), "OPENROUTER_BASE_URL"
    ),
}
_BY_ORIGIN = {urlsplit(preset.url)[:2]: name for name, preset in PRESETS.items()}


@dataclass(frozen=True, slots=True)
class Address:
    """Where a model is served, and by whom."""

    provider: str
    url: SplitResult
    key_variables: tuple[str, ...]
    """Empty for an address that the environment's keys were not meant for."""

    @property
    def needs_key(self) -> bool:
        return self.url.scheme == "https" and self.url[:2] in _BY_ORIGIN


def locate(provider: str | None, base_url: str | None, *, default: str) -> Address:
    """Fill in whichever of the two is missing. `default` is the provider if both are."""
    preset = PRESETS.get(provider or default)
    configured = _configured_url(provider or default) if preset else None
    if base_url is None:
        if preset is None:
            raise UsageError(
                f"The provider {provider!r} needs a base_url, as it has no preset. "
                f"{suggest(provider or '', PRESETS)}"
            )
        base_url = configured or preset.url
    url = _parse(base_url)
    owner = _BY_ORIGIN.get(url[:2])
    if not url.path and (provider or owner or default) in ("anthropic", "ollama"):
        url = url._replace(path="/v1")  # their own clients take the address without it
    variables = PRESETS[owner].key_variables if owner else ()
    if preset and configured and not owner and urlsplit(configured.lower())[:2] == url[:2]:
        variables = preset.key_variables
    return Address(provider or owner or "custom", url, variables)


def _configured_url(provider: str) -> str | None:
    if url := os.environ.get(PRESETS[provider].url_variable, "").strip():
        return url
    if provider == "ollama" and (host := os.environ.get("OLLAMA_HOST", "").strip()):
        if "://" in host:
            return host
        return f"http://{host}" if ":" in host.rpartition("]")[2] else f"http://{host}:11434"
    return None


def _parse(base_url: str) -> SplitResult:
    # No error shows the text: it may hold a password, or be a key in the wrong place.
    try:
        url = urlsplit(base_url.strip())
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("base_url is not an HTTP address such as http://localhost:8000/v1.")
    if "@" in url.netloc:
        raise UsageError("base_url holds a password. Pass api_key= or headers= instead.")
    return url._replace(netloc=url.netloc.lower(), path=url.path.rstrip("/"), fragment="")
