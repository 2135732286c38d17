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
from agentkit.plugin import from_json, require
from agentkit_models._failures import Failure
from agentkit_models._providers import PROVIDERS, UNKNOWN, locate

if TYPE_CHECKING:
    from tenacity import RetryCallState

    from agentkit_models._http import OnEvent, Route

T = TypeVar("T")
log = logging.getLogger("agentkit")
SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
"""The errors that are raised by reading a reply of the wrong shape."""

_LONGEST_WAIT = 60.0
_MAX_MESSAGE_LENGTH = 1000
_SHORTEST_SECRET = 8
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
    """The name of a known provider, or any label if there is a `base_url`."""
    base_url: str | None
    api_key: str | None
    headers: Mapping[str, str]
    timeout: float | None
    """How many seconds the server may stay silent."""
    retries: int
    max_connections: int


class Endpoint:
    """One path on a server. `key_header` is the wire format's header for the key, if it has one."""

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
            raise UsageError("Give the model's name, as in 'ollama:qwen3'.")
        self.address = locate(
            options.get("provider"), options.get("base_url"), default=default_provider
        )
        self.rules = PROVIDERS.get(self.address.provider, UNKNOWN)
        url = self.address.url
        self.host = url.hostname
        url = url._replace(path=url.path.removesuffix(path))
        self.base_url = url._replace(query="").geturl()
        self._url = url._replace(path=url.path + path).geturl()
        self._title = f"Model {name!r} at {self.base_url}"
        self._key = options.get("api_key")
        self._key_header = key_header or self.rules.key_header
        self._extra = {k.lower(): v.strip() for k, v in options.get("headers", {}).items()}
        self._headers = {**_HEADERS, **(headers or {}), **self._extra}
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
        for header, value in self._extra.items():
            if not (_HEADER_NAME.fullmatch(header) and value.isascii() and value.isprintable()):
                raise UsageError(f"The header {header!r} holds a character that HTTP forbids.")

    async def post(self, body: bytes, on_event: "OnEvent | None" = None) -> Any:
        """Make one attempt. Return the reply's JSON, or None if it was streamed to `on_event`."""
        return await self._send(self._route, body, on_event)

    async def call_native(self, path: str, body: bytes | None) -> Any:
        """Make one attempt at a path of the server's own API, which lies beside `/v1`."""
        return await self._send(self._new_route(self.base_url.removesuffix("/v1") + path), body)

    async def _send(
        self, route: "Route", body: bytes | None, on_event: "OnEvent | None" = None
    ) -> Any:
        reply = await route.send(self._authorized(), body, on_event)
        if reply is None:
            return None
        try:
            data = from_json(reply)
        except DataError as error:
            start = reply[:10_000].decode(errors="replace")
            raise Failure(f"{error}. It sent: {start}", transient=not start.strip()) from None
        return {"error": data} if isinstance(data, list) else data or {}

    async def retrying(
        self, attempt: Callable[[], Awaitable[T]], *, unless: Callable[[], bool] = bool
    ) -> T:
        """Return the result of the first attempt that works, or raise a `ModelError`."""
        tenacity = self._tenacity
        attempts = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, Failure) and error.transient and not unless()
            ),
            wait=self._wait,
            stop=self._stop,
            sleep=anyio.sleep,
            before_sleep=self._log_retry,
            reraise=True,
        )
        try:
            result: T = await attempts(attempt)
            return result
        except Failure as failure:
            kind = ContextOverflow if failure.overflow else ModelError
            detail = self._explain(failure)
            error = kind(
                f"{self._title} failed: {detail}",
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
    def _route(self) -> "Route":
        return self._new_route(self._url)

    def _new_route(self, url: str) -> "Route":
        route: type[Route] = require("agentkit_models._http", extra="models").Route
        return route(url, timeout=self._timeout, max_connections=self._max_connections)

    def _wait(self, state: "RetryCallState") -> float:
        asked: float | None = _failure(state).retry_after
        backoff = self._tenacity.wait_random_exponential(multiplier=1, min=0.25, max=8)
        return backoff(state) if asked is None else asked

    def _stop(self, state: "RetryCallState") -> bool:
        # Failing at once leaves the rest of the run's time to a fallback.
        left = anyio.current_effective_deadline() - anyio.current_time()
        too_long = state.upcoming_sleep >= left or state.upcoming_sleep > _LONGEST_WAIT
        return too_long or state.attempt_number > self._retries

    def _log_retry(self, state: "RetryCallState") -> None:
        detail = self._explain(_failure(state))
        log.info("Retrying in %.2f s. %s failed: %s", state.upcoming_sleep, self._title, detail)

    def _current_key(self) -> str:
        """Read at each call, so that a `.env` loaded after the model was made still counts."""
        if self._key is not None:
            return self._key.strip()
        found = (os.environ.get(name, "").strip() for name in self.address.key_variables)
        return next(filter(None, found), "")

    def _authorized(self) -> Mapping[str, str]:
        key = self._current_key()
        if not key:
            if self.address.needs_key and not self._extra.keys() & _KEY_HEADERS:
                variable = self.address.key_variables[0]
                raise Failure(f"there is no API key. Set {variable}, or pass api_key=.")
            return self._headers
        if not (key.isascii() and key.isprintable()):
            raise Failure("the API key holds a line break or a character outside ASCII.")
        # Azure also takes Microsoft Entra tokens, which are JWTs, but only as bearer tokens.
        if self._key_header and not (self.rules.key_header and key.startswith("eyJ")):
            return {self._key_header: key, **self._headers}
        return {"authorization": f"Bearer {key}", **self._headers}

    def _explain(self, failure: Failure) -> str:
        message = str(failure)
        secrets = [self._current_key(), *(value for _, value in parse_qsl(self.address.url.query))]
        secrets += [value.rpartition(" ")[2] for value in self._extra.values()]
        for secret in secrets:
            if (
                len(secret) >= _SHORTEST_SECRET
            ):  # Hiding a dummy key such as "x" would garble the text.
                message = message.replace(secret, "[hidden]")
        message = " ".join(message[:_MAX_MESSAGE_LENGTH].split())
        if failure.retry_after:
            message += f" (It asks for a wait of {failure.retry_after:g} s.)"
        if failure.status == 401 and not self._current_key():
            message += " (No key was sent. Pass api_key=.)"
        return message


def _failure(state: "RetryCallState") -> Failure:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, Failure)
    return failure


def check_options(owner: object, options: Mapping[str, Any], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise UsageError(f"{type(owner).__name__} has no option {min(unknown)!r}.")
