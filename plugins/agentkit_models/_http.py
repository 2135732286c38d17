"""Send HTTP requests over pooled connections. This is the only module that uses httpx."""

import os
import ssl
import zlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from functools import cache
from typing import Any
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx
from anyio.lowlevel import RunVar
from httpx_sse import EventSource

from agentkit_models._failures import AttemptError, from_status

_MIB = 1024 * 1024
_MAX_REPLY_BYTES = 16 * _MIB
_MAX_STREAM_BYTES = 128 * _MIB  # Each streamed token is wrapped in a few hundred bytes of JSON.
_COMPRESSED = ("gzip", "deflate", "br", "zstd")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # zlib then tells the two apart by their headers.
_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 30.0
_DRAIN_SECONDS = 1.0
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)

OnEvent = Callable[[str], bool]
"""Takes the data of a server-sent event, and says whether it was the last."""


class HTTPTarget:
    """A URL that any event loop can send requests to."""

    def __init__(self, url: str, *, timeout: float | None, max_connections: int) -> None:
        self._url = httpx.URL(url)
        self._pool_key = (self._url.scheme, self._url.netloc, max_connections)
        connect = min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
        self._extensions = {"timeout": httpx.Timeout(timeout, connect=connect).as_dict()}
        self.server: str | None = None
        """The `Server` header of the latest reply."""

    async def send(
        self, headers: Mapping[str, str], body: bytes | None, on_event: OnEvent | None
    ) -> bytes | None:
        """POST `body`, or GET if there is none.

        Return the reply's body, or None if the reply was a stream that went to `on_event`.
        """
        method = "GET" if body is None else "POST"
        request = httpx.Request(
            method, self._url, headers=headers, content=body, extensions=self._extensions
        )
        pools = _pools.get(None)
        if pools is None:
            pools = await _open_pools()
        key = os.getpid(), self._pool_key  # A forked child must not use its parent's connections.
        if (pool := pools.get(key)) is None:
            pool = pools[key] = _Pool(self._url, self._pool_key[2])
        async with pool.slots:
            transport = await pool.take()
            try:
                response = await transport.handle_async_request(request)
                self.server = response.headers.get("server")
                return await _receive(response, on_event)
            except (httpx.RequestError, ssl.SSLError) as error:
                reason = f"{type(error).__name__} {error}".strip()
                transient = "CERTIFICATE_VERIFY_FAILED" not in reason
                raise AttemptError(
                    f"the connection failed: {reason}", transient=transient
                ) from None
            finally:
                pool.idle.append((anyio.current_time(), transport))


class _Pool:
    """One event loop's connections to one server.

    httpx's own pool scans all of its connections for each waiting request, which is slow when there
    are many. So each connection has its own transport, and the idle ones are kept in a stack.
    """

    def __init__(self, url: httpx.URL, size: int) -> None:
        self.slots = anyio.Semaphore(size, fast_acquire=True)
        self.idle: deque[tuple[float, httpx.AsyncHTTPTransport]] = deque()
        proxies = {} if proxy_bypass(url.netloc.decode()) else getproxies()
        proxy = proxies.get(url.scheme) or proxies.get("all")
        self._proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        self._tls = _ssl_context(url.scheme == "https")

    async def take(self) -> httpx.AsyncHTTPTransport:
        await self.close_idle(before=anyio.current_time() - _IDLE_SECONDS)
        if self.idle:
            return self.idle.pop()[1]
        return httpx.AsyncHTTPTransport(verify=self._tls, limits=_ONE_CONNECTION, proxy=self._proxy)

    async def close_idle(self, *, before: float) -> None:
        while self.idle and self.idle[0][0] < before:
            await self.idle.popleft()[1].aclose()


@cache
def _ssl_context(needed: bool) -> ssl.SSLContext:
    """Return a shared SSL context. Certificates are slow to load, so only HTTPS loads them."""
    return httpx.create_ssl_context() if needed else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


_pools: RunVar[dict[Any, _Pool] | None] = RunVar("agentkit_models.pools")
_closer: RunVar[AsyncGenerator[None, None] | None] = RunVar("agentkit_models.closer")


async def _open_pools() -> dict[Any, _Pool]:
    """Create this event loop's pools, and arrange for them to be closed when the loop ends.

    Users do not close models. But asyncio and trio both close unfinished async generators when a
    loop ends, so the clean-up is put in one.
    """
    pools: dict[Any, _Pool] = {}

    async def close_with_the_loop() -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            # These refer to the event loop, and would keep it from being garbage collected.
            _pools.set(None)
            _closer.set(None)
            for (process, _), pool in pools.items():
                if process == os.getpid():
                    await pool.close_idle(before=float("inf"))

    closer = close_with_the_loop()
    _pools.set(pools)
    _closer.set(closer)
    await anext(closer)
    return pools


class _SizeLimitedStream(httpx.AsyncByteStream):
    """A body that cancels `scope` once it is past `limit` bytes.

    Some gateways compress a reply although they were asked not to. httpx would unpack it whatever
    its size, so that is done here, a piece at a time.
    """

    def __init__(self, stream: Any, encoding: str, limit: int, scope: anyio.CancelScope) -> None:
        self._stream = stream
        self._encoding = encoding.strip().lower()
        self._unpacker = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._scope = scope
        self.bytes_left = limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            for piece in self._unpack(chunk):
                self.bytes_left -= len(piece)
                if self.bytes_left < 0:
                    self._scope.cancel()
                    break
                yield piece

    def _unpack(self, chunk: bytes) -> Iterator[bytes]:
        if self._encoding not in _COMPRESSED and "," not in self._encoding:
            yield chunk
            return
        if self._encoding not in ("gzip", "deflate"):
            raise AttemptError(f"the reply has the unsupported encoding {self._encoding!r:.60}")
        try:
            while not self._unpacker.eof and (piece := self._unpacker.decompress(chunk, _MIB)):
                chunk = self._unpacker.unconsumed_tail
                yield piece
        except zlib.error as error:
            raise httpx.DecodingError(str(error)) from None

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _receive(response: httpx.Response, on_event: OnEvent | None) -> bytes | None:
    # To stop reading, cancel this scope. Breaking out of the `async for` would abandon async
    # generators inside httpx, and trio warns about those.
    scope = anyio.CancelScope()
    if not (
        response.is_success and "text/event-stream" in response.headers.get("content-type", "")
    ):
        on_event = None
    limit = _MAX_STREAM_BYTES if on_event else _MAX_REPLY_BYTES
    encoding = response.headers.pop("content-encoding", "")
    response.stream = limited = _SizeLimitedStream(response.stream, encoding, limit, scope)
    body = None
    try:
        if on_event:
            await _read_events(response, on_event, scope)
        else:
            with scope:
                body = await response.aread()
    finally:
        await response.aclose()
    if limited.bytes_left < 0:
        raise AttemptError(f"the reply is past the limit of {limit // _MIB} MiB")
    if not response.is_success:
        raise from_status(response.status_code, response.headers, body or b"")
    return body


async def _read_events(
    response: httpx.Response, on_event: OnEvent, scope: anyio.CancelScope
) -> None:
    finished = False
    problem: Exception | None = None
    try:
        with scope:
            async for event in EventSource(response).aiter_sse():
                if finished or not event.data:
                    continue
                try:
                    finished = on_event(event.data)
                except Exception as error:
                    finished, problem = True, error
                    scope.cancel()
                if finished:
                    # The connection can be reused only if the body is read to its end.
                    scope.deadline = anyio.current_time() + _DRAIN_SECONDS
    except httpx.TransportError:
        if not finished:
            raise
    if problem is not None:
        raise problem
