"""The connection to one MCP server, which reconnects after it has been lost."""

import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from agentkit import ToolError, UsageError

log = logging.getLogger("agentkit")
ClientFactory = Callable[[], AbstractAsyncContextManager[Client]]
# A result may carry the kernel's largest value twice, as text and as structured content.
_MAX_REPLY_BYTES = 32 * 1024 * 1024


def client_factory(
    server: str | Sequence[str | os.PathLike[str]] | ClientFactory,
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    headers: Mapping[str, str] | None,
) -> tuple[ClientFactory, str]:
    """Return a function that makes a client for `server`, and the server's label for messages.

    The label leaves out the parts of a URL or a command that may hold secrets.
    """
    is_command = not (isinstance(server, str) or callable(server))
    if (headers and not isinstance(server, str)) or ((env or cwd) and not is_command):
        raise UsageError(
            "An option does not apply to this kind of server: headers= goes with a URL, "
            "and env= and cwd= go with a command. Leave out the one that does not apply."
        )
    if callable(server):
        return server, "The MCP server"
    if isinstance(server, str):
        if not server.startswith(("http://", "https://")):
            raise UsageError(
                "The server was given as a string that does not begin with http:// or https://. "
                "Give a URL, or a command as a list, "
                'such as ["python", "server.py"].'
            )
        host = urlsplit(server).netloc.rpartition("@")[2]
        return partial(_http_client, server, headers), f"The MCP server at {host}"
    if not server:
        raise UsageError(
            'The command for the MCP server is empty. Give one such as ["python", "server.py"].'
        )
    command, *arguments = (os.fspath(part) for part in server)
    parameters = StdioServerParameters(
        command=command, args=arguments, env=dict(env or {}), cwd=os.fspath(cwd) if cwd else None
    )
    return partial(_stdio_client, parameters), f"The MCP server {os.path.basename(command)!r}"


def _stdio_client(parameters: StdioServerParameters) -> Client:
    return Client(stdio_client(parameters, errlog=_stderr_for_child()))


def _stderr_for_child() -> Any:
    """Return where a child process can write its errors.

    A child needs a file descriptor. Notebooks and task queues replace `sys.stderr` with an
    object that has none, and a windowed program has no standard error at all.
    """
    for stream in (sys.stderr, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            if stream is not None and stream.fileno() >= 0:
                return stream
    return subprocess.DEVNULL


@asynccontextmanager
async def _http_client(url: str, headers: Mapping[str, str] | None) -> AsyncIterator[Client]:
    status = 0

    async def record_status(response: httpx2.Response) -> None:
        nonlocal status
        status = response.status_code

    # Reading has no timeout here, because each tool call has its own.
    timeout = httpx2.Timeout(30, read=None)
    async with httpx2.AsyncClient(
        headers=headers, timeout=timeout, event_hooks={"response": [record_status, _limit_size]}
    ) as http:
        transport = streamable_http_client(
            url,
            http_client=http,
            max_sse_event_size=_MAX_REPLY_BYTES,
            keep_open_on_network_error=True,
        )
        try:
            async with Client(transport, validate_tool_results=False) as client:
                yield client
        except Exception as error:
            if status >= 400:  # The SDK's error does not include the status.
                raise ConnectionError(f"HTTP {status}") from error
            raise


class _SizeLimitedBody(httpx2.AsyncByteStream):
    """The unpacked body of a reply, which fails once it is past the limit."""

    def __init__(self, reply: httpx2.Response) -> None:
        self._reply = reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._reply.aiter_bytes():
            if (size := size + len(chunk)) > _MAX_REPLY_BYTES:
                raise httpx2.StreamError("The reply is past the limit of 32 MiB.")
            yield chunk

    async def aclose(self) -> None:
        await self._reply.aclose()


async def _limit_size(response: httpx2.Response) -> None:
    """The SDK limits each event of a stream, but reads any other reply whole."""
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        original = httpx2.Response(200, headers=response.headers.raw, stream=response.stream)
        response.headers.pop("content-encoding", None)
        response.stream = _SizeLimitedBody(original)


def describe_error(error: BaseException) -> str:
    """Return an error's message on one line. For a group, describe its first error."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return " ".join(str(error).split()).rstrip(".")[:500] or type(error).__name__


class Connection:
    """Connects to a server on demand, and shares the client among tasks.

    The SDK's client must be entered and exited in one task, so a background task holds it open.
    """

    def __init__(
        self, connect: ClientFactory, label: str, tasks: TaskGroup, timeout: float
    ) -> None:
        self.label = label
        self.validate_results = True
        """Whether to check results against their schema. A user's own client can turn it off."""
        self._connect = connect
        self._tasks = tasks
        self._timeout = timeout
        self._lock = anyio.Lock()
        self._client: Client | None = None
        self._release = anyio.Event()
        self._closed = False

    async def client(self) -> Client:
        """Return the connected client, connecting if necessary, or raise `ToolError`."""
        async with self._lock:
            if self._closed:
                raise ToolError(
                    f"{self.label} is disconnected, because its `mcp_tools` block has ended or "
                    "its runtime has closed. Use its tools only while that is open."
                )
            if self._client is None:
                self._release = anyio.Event()
                try:
                    with anyio.fail_after(self._timeout):
                        self._client = await self._tasks.start(self._keep_open, self._release)
                except TimeoutError:
                    raise ToolError(
                        f"{self.label} did not answer in {self._timeout:g} s. "
                        "If it is slow to start, raise connect_timeout."
                    ) from None
                except Exception as error:
                    raise ToolError(
                        f"{self.label} could not be reached: {describe_error(error)}."
                    ) from error
            assert self._client is not None
            return self._client

    def drop(self, client: Client) -> None:
        """Disconnect a client that has failed, unless it has already been replaced."""
        if self._client is client:
            self._client = None
            self._release.set()

    def close(self) -> None:
        """Disconnect, and refuse to connect again."""
        self._closed = True
        self._release.set()

    async def _keep_open(self, release: anyio.Event, *, task_status: TaskStatus[Client]) -> None:
        client = None
        try:
            connecting = self._connect()
            if isinstance(connecting, Client):
                # The SDK's check fails on a schema that Python cannot read, and the result of a
                # call that has already run would be lost. The tool makes the check instead.
                self.validate_results = connecting.validate_tool_results
                connecting.validate_tool_results = False
            async with connecting as client:
                task_status.started(client)
                await release.wait()
        except Exception as error:
            if client is None:
                raise
            log.warning("%s was disconnected: %s", self.label, describe_error(error))
            self.drop(client)
