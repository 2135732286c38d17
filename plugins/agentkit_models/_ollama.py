"""Ollama's context window.

Ollama does not report an overflow. It drops the oldest messages, which usually include the user's
question, and answers anyway. Its Chat Completions route can neither set the window nor turn that
off, so we ask its native API for the window and refuse a request that would not fit.
"""

import logging
import os
import re
import string
import time
from contextlib import suppress
from typing import Any

from agentkit import ContextOverflow, ModelRequest
from agentkit.plugin import to_json
from agentkit_models._endpoint import SHAPE_ERRORS, Endpoint
from agentkit_models._failures import AttemptError
from agentkit_models._history import with_alternating_roles

log = logging.getLogger("agentkit")
_DEFAULT_WINDOW = 4096
_SMALLEST_WINDOW = 2048
_SAFE_SHARE = 0.8  # The size is an estimate, and the answer needs room too.
_CACHE_SECONDS = 60.0
_DIGITS, _PUNCTUATION = string.digits.encode(), string.punctuation.encode()


class OllamaWindow:
    """Keeps the requests to one Ollama model inside its context window."""

    def __init__(self, name: str, endpoint: Endpoint, configured_window: int | None) -> None:
        self._name = name
        self._endpoint = endpoint
        self._configured_window = configured_window
        self._cached_window: int | None = None
        self._cache_expires_at = 0.0
        self._warned = False

    async def check(self, request: ModelRequest) -> None:
        """Raise `ContextOverflow` if Ollama would drop a part of `request`.

        The error has `context_window` and `input_tokens`, which let an agent shorten its request.
        """
        size = _estimate_tokens(request)
        if size <= (self._configured_window or _SMALLEST_WINDOW) * _SAFE_SHARE:
            return
        if (window := self._configured_window or await self._window()) is None:
            return
        # An agent cannot shorten a single message, so that may use the whole window.
        if size <= window * (
            _SAFE_SHARE if len(with_alternating_roles(request.messages)) > 1 else 1
        ):
            return
        error = ContextOverflow(
            f"The request takes about {size:,} tokens, which is too much for the context window "
            f"of {window:,} that Ollama gives the model {self._name!r}. Ollama would silently drop "
            "a part of it. Send less, or raise OLLAMA_CONTEXT_LENGTH on the server."
        )
        vars(error).update(context_window=window, input_tokens=size)
        raise error

    async def _window(self) -> int | None:
        if self._name.endswith(("-cloud", ":cloud")) or self._endpoint.host == "ollama.com":
            return None  # Hosted models have their full window, and report an overflow.
        if time.monotonic() >= self._cache_expires_at:
            try:
                found = await self._query_window()
            except AttemptError as failure:
                if failure.status is None and failure.transient:
                    return None  # The server is down, which the call itself will report.
                found = None
            except SHAPE_ERRORS:
                found = None
            self._cached_window = found or self._assumed_window()
            self._cache_expires_at = time.monotonic() + _CACHE_SECONDS
        return self._cached_window

    async def _query_window(self) -> int | None:
        if window := await self._window_if_loaded():
            return window
        # The window is chosen when the model is loaded. A request with no prompt only loads it.
        with suppress(AttemptError):
            await self._call("/api/generate", {"model": self._name, "stream": False})
        if window := await self._window_if_loaded():
            return window
        details = await self._call("/api/show", {"model": self._name})
        found = re.search(r"^num_ctx\s+(\d+)", details.get("parameters") or "", re.MULTILINE)
        return int(found[1]) if found else None

    async def _window_if_loaded(self) -> int | None:
        names = (self._name.lower(), f"{self._name.lower()}:latest")
        for model in (await self._call("/api/ps"))["models"] or ():
            if str(model.get("name") or model.get("model")).lower() in names:
                return int(model.get("context_length") or 0) or None
        return None

    async def _call(self, path: str, body: object = None) -> Any:
        return await self._endpoint.call_native(path, None if body is None else to_json(body))

    def _assumed_window(self) -> int:
        configured = os.environ.get("OLLAMA_CONTEXT_LENGTH", "")
        window = (int(configured) if configured.isdecimal() else 0) or _DEFAULT_WINDOW
        if not self._warned:
            self._warned = True
            log.warning(
                "Ollama did not report the context window of %r, so %d tokens are assumed. "
                "To set it, pass context_window= to OpenAICompatible.",
                self._name,
                window,
            )
        return window


def _estimate_tokens(request: ModelRequest) -> int:
    """Estimate on the high side, since nothing will tell us if the estimate was too low.

    The usual estimate suits words. Open models spend a token on each digit and nearly as much on
    each punctuation mark, and those with a small vocabulary spend a little more on other scripts.
    """
    parts = [request.system or ""]
    for message in request.messages:
        parts += [message.text, *(call.arguments for call in message.tool_calls)]
    text = "".join(parts)
    data = text.encode(errors="replace")
    digits = len(data) - len(data.translate(None, _DIGITS))
    punctuation = len(data) - len(data.translate(None, _PUNCTUATION))
    extra = 0.75 * digits + 0.5 * punctuation + 0.05 * (len(data) - len(text))
    return request.estimate_tokens() + int(extra)
