"""One path on one provider's server: its key, its retries and its errors."""

import logging
import math
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar
from urllib.parse import parse_qsl

import anyio

from agentkit import ContextOverflow, DataError, ModelError, UsageError
from agentkit.plugin import from_json, require
from agentkit_models._failures import Failure
from agentkit_models._providers import locate

if TYPE_CHECKING:
    from tenacity import RetryCallState

    from agentkit_models._http import OnEvent, Route

T = TypeVar("T")
log = logging.getLogger("agentkit")
MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
"""What reading a reply of the wrong shape raises."""

_LONGEST_WAIT = 60.0
_MAX_WORDS = 1000
_SHORTEST_SECRET = 8
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADERS = {
    "accept-encoding": "identity",
    "content-type": "application/json",
    "user-agent": "agentkit",
}


class ConnectionOptions(TypedDict, total=False):
    """What every model and embedder takes."""

    provider: str | None
    """A preset's name, or any label if there is a `base_url`."""
    base_url: str | None
    api_key: str | None
    headers: Mapping[str, str]
    timeout: float | None
    """How long the server may stay silent."""
    retries: int
    max_connections: int


class Endpoint:
    """`key_header` is where the key goes, if not in `Authorization`."""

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
        url = self.address.url
        url = url._replace(path=url.path.removesuffix(path))
        self.base_url = url._replace(query="").geturl()
        self._url = url._replace(path=url.path + path).geturl()
        self._title = f"Model {name!r} at {self.base_url}"
        self._key = options.get("api_key")
        self._key_header = key_header
        self._extra = {k.lower(): v.strip() for k, v in options.get("headers", {}).items()}
        self._headers = {**_HEADERS, **(headers or {}), **self._extra}
        self._timeout = options.get("timeout", 300.0)
        self._retries = options.get("retries", 2)
        self._max_connections = options.get("max_connections", 200)
        if self._retries < 0 or self._max_connections < 1:
            raise UsageError("retries is at least 0, and max_connections at least 1.")
        if self._timeout is not None and not 0 < self._timeout < math.inf:
            raise UsageError("timeout is a positive number of seconds, or None for no limit.")
        for header, value in self._extra.items():
            if not (_HEADER_NAME.fullmatch(header) and value.isascii() and value.isprintable()):
                raise UsageError(f"The header {header!r} holds a character that HTTP forbids.")

    async def post(self, body: bytes, on_event: "OnEvent | None" = None) -> Any:
        """One attempt: the reply's JSON, or None if it was streamed to `on_event`."""
        reply = await self._route.post(self._authorized(), body, on_event)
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
        """The result of the first attempt that works, or the last failure as a `ModelError`."""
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
            error = kind(self._explain(failure), status=failure.status, transient=failure.transient)
        raise error  # out here, so that it does not carry the failure's unredacted words

    @cached_property
    def _tenacity(self) -> Any:
        return require("tenacity", extra="models")

    @cached_property
    def _route(self) -> "Route":
        route: type[Route] = require("agentkit_models._http", extra="models").Route
        return route(self._url, timeout=self._timeout, max_connections=self._max_connections)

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
        log.info("Retrying in %.2f s. %s", state.upcoming_sleep, self._explain(_failure(state)))

    def _current_key(self) -> str:
        """Read at each call, so that a `.env` loaded after the model was made still counts."""
        if self._key is not None:
            return self._key.strip()
        found = (os.environ.get(name, "").strip() for name in self.address.key_variables)
        return next(filter(None, found), "")

    def _authorized(self) -> Mapping[str, str]:
        key = self._current_key()
        if not key:
            if self.address.needs_key and not self._extra.keys() & {"authorization", "x-api-key"}:
                variable = self.address.key_variables[0]
                raise Failure(f"there is no API key. Set {variable}, or pass api_key=.")
            return self._headers
        if not (key.isascii() and key.isprintable()):
            raise Failure("the API key holds a line break or a character outside ASCII.")
        if self._key_header:
            return {self._key_header: key, **self._headers}
        return {"authorization": f"Bearer {key}", **self._headers}

    def _explain(self, failure: Failure) -> str:
        words = str(failure)
        secrets = [self._current_key(), *(value for _, value in parse_qsl(self.address.url.query))]
        secrets += [value.rpartition(" ")[2] for value in self._extra.values()]
        for secret in secrets:
            if len(secret) >= _SHORTEST_SECRET:  # a dummy such as "x" would blot out plain words
                words = words.replace(secret, "[hidden]")
        words = " ".join(words[:_MAX_WORDS].split())
        if failure.retry_after:
            words += f" (It asks for a wait of {failure.retry_after:g} s.)"
        if failure.status == 401 and not self._current_key():
            words += " (No key was sent. Pass api_key=.)"
        return f"{self._title} failed: {words}"


def _failure(state: "RetryCallState") -> Failure:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, Failure)
    return failure


def check_options(owner: object, options: Mapping[str, Any], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise UsageError(f"{type(owner).__name__} has no option {min(unknown)!r}.")
