"""The connection to one server, which is made again when it has been lost."""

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
Opener = Callable[[], AbstractAsyncContextManager[Client]]
_MAX_EVENT = 32 * 1024 * 1024  # the kernel's largest value, as both text and structured content


def opener(
    server: str | Sequence[str | os.PathLike[str]] | Opener,
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    headers: Mapping[str, str] | None,
) -> tuple[Opener, str]:
    """How to connect, and a label without the parts of a URL or command that hold secrets."""
    is_command = not (isinstance(server, str) or callable(server))
    if (headers and not isinstance(server, str)) or ((env or cwd) and not is_command):
        raise UsageError("headers= goes with a URL, and env= and cwd= go with a command.")
    if callable(server):
        return server, "The MCP server"
    if isinstance(server, str):
        if not server.startswith(("http://", "https://")):
            raise UsageError(
                "An MCP server is an http:// or https:// URL, or a command as a list, "
                'such as ["python", "server.py"].'
            )
        host = urlsplit(server).netloc.rpartition("@")[2]
        return partial(_over_http, server, headers), f"The MCP server at {host}"
    if not server:
        raise UsageError("The MCP server's command is empty.")
    command, *arguments = (os.fspath(part) for part in server)
    parameters = StdioServerParameters(
        command=command, args=arguments, env=dict(env or {}), cwd=os.fspath(cwd) if cwd else None
    )
    return partial(_over_stdio, parameters), f"The MCP server {os.path.basename(command)!r}"


def _over_stdio(parameters: StdioServerParameters) -> Client:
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
async def _over_http(url: str, headers: Mapping[str, str] | None) -> AsyncIterator[Client]:
    status = 0

    async def note(response: httpx2.Response) -> None:
        nonlocal status
        status = response.status_code

    # No limit on reading: the tool's own timeout is the limit.
    timeout = httpx2.Timeout(30, read=None)
    async with httpx2.AsyncClient(
        headers=headers, timeout=timeout, event_hooks={"response": [note]}
    ) as http:
        transport = streamable_http_client(
            url, http_client=http, max_sse_event_size=_MAX_EVENT, keep_open_on_network_error=True
        )
        try:
            async with Client(transport, validate_tool_results=False) as client:
                yield client
        except Exception as error:
            if status >= 400:  # the SDK's error does not say which
                raise ConnectionError(f"HTTP {status}") from error
            raise


def first_of(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def cause_of(error: BaseException) -> str:
    error = first_of(error)
    return " ".join(str(error).split()).rstrip(".")[:500] or type(error).__name__


class Connection:
    """The SDK's client must be entered and left in one task, so each has a task of its own."""

    def __init__(self, connect: Opener, label: str, tasks: TaskGroup, timeout: float) -> None:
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
        async with self._lock:
            if self._closed:
                raise ToolError(
                    f"{self.label} is closed: its `mcp_tools` block has ended,"
                    f" or its runtime has closed."
                )
            if self._client is None:
                self._release = anyio.Event()
                try:
                    with anyio.fail_after(self._timeout):
                        self._client = await self._tasks.start(self._hold, self._release)
                except TimeoutError:
                    raise ToolError(
                        f"{self.label} did not answer in {self._timeout:g} s."
                    ) from None
                except Exception as error:
                    raise ToolError(
                        f"{self.label} could not be reached: {cause_of(error)}."
                    ) from error
            assert self._client is not None
            return self._client

    def drop(self, client: Client) -> None:
        if self._client is client:
            self._client = None
            self._release.set()

    def close(self) -> None:
        self._closed = True
        self._release.set()

    async def _hold(self, release: anyio.Event, *, task_status: TaskStatus[Client]) -> None:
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
            log.warning("%s was lost: %s", self.label, cause_of(error))
            self.drop(client)
