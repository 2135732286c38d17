"""Send requests to one path on a provider's server, with its key, retries and error messages."""

import logging
import math
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar
from urllib.parse import parse_qsl

import anyio

from agentkit import ContextOverflow, DataError, ModelError, UsageError
from agentkit.plugin import from_json, require, suggest
from agentkit_models._failures import AttemptError
from agentkit_models._providers import PROVIDERS, UNKNOWN, resolve_address

if TYPE_CHECKING:
    from tenacity import RetryCallState

    from agentkit_models._http import HTTPTarget, OnEvent

T = TypeVar("T")
log = logging.getLogger("agentkit")
SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
"""The errors that are raised by reading a reply of the wrong shape."""

_MAX_WAIT_SECONDS = 60.0
_MAX_MESSAGE_LENGTH = 1000
_MIN_SECRET_LENGTH = 8
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_KEY_HEADERS = frozenset({"authorization", "x-api-key", "api-key"})
_HEADERS = {
    "accept-encoding": "identity",
    "content-type": "application/json",
    "user-agent": "agentkit",
}


class ConnectionOptions(TypedDict, total=False):
    """The options that every model and embedder takes."""

    provider: str | None
    """The name of a known provider, such as `"deepseek"`, or any label if there is a `base_url`.

    By default it is worked out from the address.
    """
    base_url: str | None
    """The address of the API, such as `"http://localhost:8000/v1"`.

    The default is the provider's variable, such as `OPENAI_BASE_URL`, or else its usual address.
    The usual proxy variables apply.
    """
    api_key: str | None
    """The API key. By default it is read from the provider's variable, such as `OPENAI_API_KEY`.

    A key from the environment is sent only to that provider's usual or configured address.
    """
    headers: Mapping[str, str]
    """Extra HTTP headers for every request."""
    timeout: float | None
    """How many seconds the server may stay silent. The default is 300, and None means no limit.

    The agent's own timeout still applies.
    """
    retries: int
    """How many times to try again after a temporary failure. The default is 2."""
    max_connections: int
    """The most connections to one server. Further calls wait for one. The default is 200."""


class Endpoint:
    """Sends requests to one path on a provider's server.

    Args:
        name: The model's name, for error messages.
        path: The path below the base URL, such as `/embeddings`.
        options: The user's options.
        default_provider: The provider to use if the options name neither one nor an address.
        key_header: The header for the API key. By default the key is sent as a bearer token.
        headers: The headers that the API requires.
    """

    def __init__(
        self,
        name: str,
        path: str,
        options: ConnectionOptions,
        *,
        default_provider: str = "openai",
        key_header: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError(
                "The model's name must be a string that is not empty, "
                f"but got {name!r}. Write it after the provider, as in 'ollama:qwen3'."
            )
        self.address = resolve_address(
            options.get("provider"), options.get("base_url"), default=default_provider
        )
        self.rules = PROVIDERS.get(self.address.provider, UNKNOWN)
        url = self.address.url
        self.host = url.hostname
        url = url._replace(path=url.path.removesuffix(path))
        self.base_url = url._replace(query="").geturl()
        self._url = url._replace(path=url.path + path).geturl()
        self._label = f"Model {name!r} at {self.base_url}"
        self._key = options.get("api_key")
        self._key_header = key_header or self.rules.key_header
        self._user_headers = {k.lower(): v.strip() for k, v in options.get("headers", {}).items()}
        self._headers = {**_HEADERS, **(headers or {}), **self._user_headers}
        self._timeout = options.get("timeout", 300.0)
        self._retries = options.get("retries", 2)
        self._max_connections = options.get("max_connections", 200)
        if self._retries < 0 or self._max_connections < 1:
            raise UsageError(
                "retries must be at least 0 and max_connections at least 1, "
                f"but got {self._retries} and {self._max_connections}."
            )
        if self._timeout is not None and (
            isinstance(self._timeout, timedelta) or not 0 < self._timeout < math.inf
        ):
            raise UsageError(
                f"timeout must be a positive number of seconds or None, but got {self._timeout!r}."
            )
        for header, value in self._user_headers.items():
            if not (_HEADER_NAME.fullmatch(header) and value.isascii() and value.isprintable()):
                raise UsageError(
                    f"The header {header!r} has a character that HTTP forbids. "
                    "Remove any line breaks and characters outside ASCII."
                )

    async def post(self, body: bytes, on_event: "OnEvent | None" = None) -> Any:
        """Make one attempt. Return the reply's JSON, or None if it was streamed to `on_event`."""
        return await self._send(self._target, body, on_event)

    @property
    def server(self) -> str | None:
        """What the server calls itself, once it has begun a reply."""
        return self._target.server

    async def call_native(self, path: str, body: bytes | None) -> Any:
        """Make one attempt at a path of the server's own API, which lies beside `/v1`."""
        return await self._send(self._new_target(self.base_url.removesuffix("/v1") + path), body)

    async def _send(
        self, target: "HTTPTarget", body: bytes | None, on_event: "OnEvent | None" = None
    ) -> Any:
        reply = await target.send(self._headers_with_key(), body, on_event)
        if reply is None:
            return None
        try:
            data = from_json(reply)
        except DataError as error:
            start = reply[:10_000].decode(errors="replace")
            raise AttemptError(f"{error}. It sent: {start}", transient=not start.strip()) from None
        return {"error": data} if isinstance(data, list) else data or {}

    async def retrying(
        self, attempt: Callable[[], Awaitable[T]], *, unless: Callable[[], bool] = lambda: False
    ) -> T:
        """Call `attempt` until it works, and return its result.

        Args:
            attempt: Makes one attempt, and raises `AttemptError` if it fails.
            unless: Returns True if it is no longer safe to try again.

        Raises:
            ModelError: The failure is permanent, or the retries are used up.
        """
        tenacity = self._tenacity
        attempts = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, AttemptError) and error.transient and not unless()
            ),
            wait=self._retry_delay,
            stop=self._should_stop,
            sleep=anyio.sleep,
            before_sleep=self._log_retry,
            reraise=True,
        )
        try:
            result: T = await attempts(attempt)
            return result
        except AttemptError as failure:
            kind = ContextOverflow if failure.overflow else ModelError
            detail = self._redacted_message(failure)
            error = kind(
                f"{self._label} failed: {detail}",
                status=failure.status,
                transient=failure.transient,
            )
            # These attributes are JSON data, so they are recorded with the error and replayed.
            if failure.finish_reason is not None:
                vars(error).update(finish_reason=failure.finish_reason, finish_detail=detail)
            if failure.usage is not None:
                vars(error)["reported_usage"] = asdict(failure.usage)
        raise error  # Raised outside the handler, so that it is not chained to unredacted text.

    @cached_property
    def _tenacity(self) -> Any:
        return require("tenacity", extra="models")

    @cached_property
    def _target(self) -> "HTTPTarget":
        return self._new_target(self._url)

    def _new_target(self, url: str) -> "HTTPTarget":
        target_class: type[HTTPTarget] = require("agentkit_models._http", extra="models").HTTPTarget
        return target_class(url, timeout=self._timeout, max_connections=self._max_connections)

    def _retry_delay(self, state: "RetryCallState") -> float:
        retry_after: float | None = _failure(state).retry_after
        backoff = self._tenacity.wait_random_exponential(multiplier=1, min=0.25, max=8)
        return backoff(state) if retry_after is None else retry_after

    def _should_stop(self, state: "RetryCallState") -> bool:
        # Failing at once leaves the rest of the run's time to a fallback.
        left = anyio.current_effective_deadline() - anyio.current_time()
        too_long = state.upcoming_sleep >= left or state.upcoming_sleep > _MAX_WAIT_SECONDS
        return too_long or state.attempt_number > self._retries

    def _log_retry(self, state: "RetryCallState") -> None:
        detail = self._redacted_message(_failure(state))
        log.info("Retrying in %.2f s. %s failed: %s", state.upcoming_sleep, self._label, detail)

    def _current_key(self) -> str:
        """Return the API key. It is read for each call, in case a `.env` file is loaded late."""
        if self._key is not None:
            return self._key.strip()
        found = (os.environ.get(name, "").strip() for name in self.address.key_variables)
        return next(filter(None, found), "")

    def _headers_with_key(self) -> Mapping[str, str]:
        key = self._current_key()
        if not key:
            if self.address.needs_key and not self._user_headers.keys() & _KEY_HEADERS:
                variable = self.address.key_variables[0]
                raise AttemptError(f"there is no API key. Set {variable}, or pass api_key=.")
            return self._headers
        if not (key.isascii() and key.isprintable()):
            raise AttemptError(
                "the API key has a line break or a character outside ASCII. "
                "Check that it was copied correctly."
            )
        # Azure also takes Microsoft Entra tokens, which are JWTs, but only as bearer tokens.
        if self._key_header and not (self.rules.key_header and key.startswith("eyJ")):
            return {self._key_header: key, **self._headers}
        return {"authorization": f"Bearer {key}", **self._headers}

    def _redacted_message(self, failure: AttemptError) -> str:
        """Describe a failure on one line, with any key or other secret replaced."""
        message = str(failure)
        secrets = [self._current_key(), *(value for _, value in parse_qsl(self.address.url.query))]
        secrets += [value.rpartition(" ")[2] for value in self._user_headers.values()]
        for secret in secrets:
            # Hiding a dummy key such as "x" would garble the text.
            if len(secret) >= _MIN_SECRET_LENGTH:
                message = message.replace(secret, "[hidden]")
        message = " ".join(message[:_MAX_MESSAGE_LENGTH].split())
        if failure.retry_after:
            message += f" (The server asks for a wait of {failure.retry_after:g} s.)"
        if failure.status == 401 and not self._current_key():
            message += " (No key was sent. Pass api_key=.)"
        return message


def _failure(state: "RetryCallState") -> AttemptError:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, AttemptError)
    return failure


def check_options(owner: object, options: Mapping[str, Any], known: frozenset[str]) -> None:
    """Raise `UsageError` if `options` has a name that is not in `known`."""
    if unknown := options.keys() - known:
        name = min(unknown)
        raise UsageError(f"{type(owner).__name__} has no option {name!r}. {suggest(name, known)}")
