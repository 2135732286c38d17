"""Give an agent the tools of an MCP server."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Unpack

import anyio

from agentkit import Tool, UsageError
from agentkit.plugin import ToolOptions, ToolSource, require, suggest

if TYPE_CHECKING:
    from mcp import Client

    from agentkit_mcp._connection import ClientFactory
    from agentkit_mcp._remote_tools import ToolSelection


def mcp_tools(
    server: "str | Sequence[str | os.PathLike[str]] | Callable[[], Client]",
    *,
    include: Collection[str] | None = None,
    prefix: str = "",
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    headers: Mapping[str, str] | None = None,
    connect_timeout: float | timedelta = 30.0,
    raw: bool = False,
    **options: Unpack[ToolOptions],
) -> "ServerTools":
    """Describe an MCP server whose tools an agent may call. This does not connect to it yet.

    Write `tools=[mcp_tools(server)]`, and the runtime manages the connection. Or write
    `async with mcp_tools(server) as tools`, for a list of tools that work until the block ends.

    Args:
        server: A streamable HTTP URL, a command as a list, or a function that returns an
            `mcp.Client`. Use a function for OAuth or any other setting of the SDK.
        include: The server's own names of the tools to take. By default all are taken.
        prefix: Text to put before each tool's name, to keep the tools of two servers apart.
        env: Environment variables for a command. From your own environment, it gets only `PATH`,
            `HOME` and a few like them.
        cwd: The working directory of a command.
        headers: HTTP headers for a URL.
        connect_timeout: How many seconds connecting may take. Listing the tools may take as many.
        raw: Make each output the whole MCP result as JSON data, including any images.
        **options: The options of any tool. `untrusted` is true and `timeout` is 60 by default.
            They apply to all of the server's tools. To change one tool, use `Tool.replace`.

    Returns:
        An object that can be listed in `tools=`, or entered with `async with`.

    Raises:
        UsageError: `server` or an option is not valid.
        MissingExtra: The `mcp` extra is not installed.
    """
    require("mcp", extra="mcp")
    from agentkit_mcp._connection import client_factory
    from agentkit_mcp._remote_tools import ToolSelection

    if unknown := options.keys() - ToolOptions.__optional_keys__:
        hint = suggest(min(unknown), ToolOptions.__optional_keys__)
        raise UsageError(f"mcp_tools has no option {min(unknown)!r}. {hint}")
    if isinstance(include, str):
        raise UsageError(
            f"include takes a collection of names, but got a single string. Write [{include!r}]."
        )
    if isinstance(connect_timeout, timedelta):
        connect_timeout = connect_timeout.total_seconds()
    options = ToolOptions(untrusted=True, timeout=60.0) | options
    open_client, label = client_factory(server, env, cwd, headers)
    return ServerTools(
        open_client, label, connect_timeout, ToolSelection(include, prefix, raw, options)
    )


class ServerTools(ToolSource):
    """The tools of one MCP server. `mcp_tools` returns this."""

    def __init__(
        self,
        open_client: "ClientFactory",
        label: str,
        connect_timeout: float,
        selection: "ToolSelection",
    ) -> None:
        self._open_client = open_client
        self._label = label
        self._connect_timeout = connect_timeout
        self._selection = selection
        self._block: AsyncExitStack | None = None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Callable[[], Awaitable[Sequence[Tool]]]]:
        """Hold a connection, which is made when the tools are first listed."""
        from agentkit_mcp._connection import Connection
        from agentkit_mcp._remote_tools import ToolList

        failure: BaseException | None = None
        async with anyio.create_task_group() as tasks:
            connection = Connection(self._open_client, self._label, tasks, self._connect_timeout)
            try:
                yield ToolList(connection, self._selection, self._connect_timeout).read
            except (Exception, GeneratorExit) as error:
                # Raise it outside the task group, which would wrap it in an exception group.
                failure = error
            finally:
                connection.close()
        if failure is not None:
            raise failure

    async def __aenter__(self) -> list[Tool]:
        if self._block is not None:
            raise UsageError(
                "These tools are already open in another `async with` block. "
                "Call mcp_tools() again for a second connection."
            )
        self._block = block = AsyncExitStack()
        try:
            list_tools = await block.enter_async_context(self.connect())
            return [*await list_tools()]
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        block, self._block = self._block, None
        if block is not None:
            await block.aclose()

    def __repr__(self) -> str:
        return f"<{self._label}>"
