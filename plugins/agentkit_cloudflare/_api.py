"""Call Cloudflare's REST API for one namespace. This is the only module that uses httpx."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import anyio

from agentkit import StoreError
from agentkit.plugin import require, to_json
from agentkit_cloudflare._limits import CallLimiter

if TYPE_CHECKING:
    import httpx
    from tenacity import AsyncRetrying, RetryCallState

_KEYS_PER_PAGE = 1000
_KEYS_PER_READ = 100
_KEYS_PER_WRITE = 10_000
_REQUEST_BYTES = 90_000_000
_ATTEMPTS = 4
_MAX_WAIT_SECONDS = 10.0


class NamespaceClient:
    """A client for one KV namespace.

    It makes each call in a thread with a synchronous HTTP client, so any event loop can use it.
    """

    def __init__(self, url: str, token: str, *, timeout: float, max_calls: int) -> None:
        self._url = url
        self._token = token
        self._timeout = timeout
        self._limiter = CallLimiter(max_calls)
        # By process id, because a forked child must not use or close its parent's connections.
        self._clients: dict[int, httpx.Client] = {}

    async def list_keys(self, prefix: str) -> list[str]:
        """Return every KV key that begins with `prefix`."""
        names: list[str] = []
        query: dict[str, Any] = {"prefix": prefix, "limit": _KEYS_PER_PAGE}
        while True:
            reply = await self._call("GET", "/keys", params=query)
            with self._parse_reply(reply) as body:
                names += [key["name"] for key in body["result"]]
                query["cursor"] = (body.get("result_info") or {}).get("cursor")
            if not query["cursor"]:  # An empty page does not mean that there are no more.
                return names

    async def read_values(self, names: Sequence[str]) -> dict[str, str]:
        """Return the value of each of these keys that exists."""
        found: dict[str, str] = {}
        for at in range(0, len(names), _KEYS_PER_READ):
            found |= await self._read_batch(names[at : at + _KEYS_PER_READ])
        return found

    async def put(self, texts: Mapping[str, str]) -> None:
        """Write the values, in as few calls as KV allows."""
        pairs = {name: to_json({"key": name, "value": text}) for name, text in texts.items()}
        await self._write_all("PUT", "/bulk", pairs)

    async def delete(self, names: Iterable[str]) -> None:
        """Delete the keys, in as few calls as KV allows."""
        await self._write_all("POST", "/bulk/delete", {name: to_json(name) for name in names})

    def close(self) -> None:
        """Close this process's connections."""
        if (client := self._clients.pop(os.getpid(), None)) is not None:
            client.close()

    async def _read_batch(self, names: Sequence[str]) -> dict[str, str]:
        reply = await self._call("POST", "/bulk/get", content=to_json({"keys": names}))
        if reply.status_code == 413:  # The values are too large for one reply.
            if half := len(names) // 2:
                return await self._read_batch(names[:half]) | await self._read_batch(names[half:])
            reply = await self._call("GET", f"/values/{quote(names[0], safe='')}")
            if reply.is_success:
                return {names[0]: reply.text}
        with self._parse_reply(reply) as body:
            return {k: text for k, text in body["result"]["values"].items() if text is not None}

    async def _write_all(self, method: str, path: str, parts: Mapping[str, bytes]) -> None:
        for names in _batches(parts):
            remaining = {name: parts[name] for name in names}
            retrying = self._retrying(retry_result=bool)
            failed: set[str] = await retrying(self._write_batch, method, path, remaining)
            if failed:
                raise StoreError(
                    f"Workers KV refused {len(failed)} of {len(parts)} writes, including the one "
                    f"to {min(failed)!r}. The other writes may have been applied."
                )

    async def _write_batch(self, method: str, path: str, remaining: dict[str, bytes]) -> set[str]:
        """Send `remaining`, remove the successful writes from it, and return the failed keys."""
        content = b"[%b]" % b",".join(remaining.values())
        with self._parse_reply(await self._call(method, path, content=content)) as body:
            failed = set((body["result"] or {}).get("unsuccessful_keys") or ())
        if failed & remaining.keys():
            for name in remaining.keys() - failed:
                del remaining[name]
        return failed

    async def _call(self, method: str, path: str, **options: Any) -> "httpx.Response":
        """Make a call, with retries, and return the last reply. Every call is safe to repeat."""
        http = require("httpx", extra="cloudflare")
        if (client := self._clients.get(os.getpid())) is None:
            headers = {"authorization": f"Bearer {self._token}", "content-type": "application/json"}
            client = http.Client(headers=headers, timeout=self._timeout)
            self._clients[os.getpid()] = client
        send: partial[httpx.Response] = partial(client.request, method, self._url + path, **options)

        async def attempt() -> "httpx.Response":
            self._limiter.record_call()
            return await anyio.to_thread.run_sync(send, abandon_on_cancel=True)

        retrying = self._retrying(
            retry_result=lambda reply: reply.status_code == 429 or reply.is_server_error,
            retry_errors=(http.RequestError,),
            min_wait=_retry_after,
        )
        try:
            return await retrying(attempt)
        except http.RequestError as error:
            raise StoreError(f"Workers KV cannot be reached: {error!r}") from None

    def _retrying(
        self,
        *,
        retry_result: Callable[[Any], bool],
        retry_errors: tuple[type[Exception], ...] = (),
        min_wait: Callable[["RetryCallState"], float] = lambda state: 0,
    ) -> "AsyncRetrying":
        """Return a policy that waits 1, 2 and 4 seconds, and then gives the last outcome."""
        tenacity = require("tenacity", extra="cloudflare")
        backoff = tenacity.wait_exponential()
        policy: AsyncRetrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(retry_errors)
            | tenacity.retry_if_result(retry_result),
            wait=lambda state: max(backoff(state), min_wait(state)),
            stop=lambda state: (
                state.attempt_number >= _ATTEMPTS or state.upcoming_sleep > _MAX_WAIT_SECONDS
            ),
            sleep=self._limiter.back_off,
            retry_error_callback=lambda state: state.outcome.result(),
        )
        return policy

    @contextmanager
    def _parse_reply(self, reply: "httpx.Response") -> Iterator[Any]:
        """Yield a reply's body. Raise `StoreError` for a refusal or a body of the wrong shape."""
        try:
            if reply.is_success and (body := reply.json())["success"]:
                yield body
                return
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        message = " ".join(reply.text[:2000].replace(self._token, "[hidden]")[:500].split())
        if retry_after := reply.headers.get("retry-after"):
            message += f" (The server asks for a wait of {retry_after} s.)"
        raise StoreError(f"Workers KV answered {reply.status_code}: {message}")


def _retry_after(state: "RetryCallState") -> float:
    if state.outcome is None or state.outcome.failed:
        return 0
    seconds = state.outcome.result().headers.get("retry-after", "")
    return int(seconds) if seconds.isdecimal() else 0


def _batches(parts: Mapping[str, bytes]) -> Iterator[list[str]]:
    """Split the keys into groups that each fit in one bulk request."""
    batch: list[str] = []
    size = 0
    for name, part in parts.items():
        if batch and (len(batch) == _KEYS_PER_WRITE or size + len(part) > _REQUEST_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(name)
        size += len(part)
    if batch:
        yield batch
