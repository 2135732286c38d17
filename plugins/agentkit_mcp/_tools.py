"""An MCP server's tools as ordinary tools."""

import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Unpack

import anyio

from agentkit import Tool, ToolError, UsageError
from agentkit.plugin import ToolOptions, require

if TYPE_CHECKING:
    from mcp import Client


@asynccontextmanager
async def mcp_tools(
    server: "str | Sequence[str | os.PathLike[str]] | Callable[[], Client]",
    *,
    include: Collection[str] | None = None,
    prefix: str = "",
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    headers: Mapping[str, str] | None = None,
    connect_timeout: float = 30.0,
    raw: bool = False,
    **options: Unpack[ToolOptions],
) -> AsyncIterator[list[Tool]]:
    """`async with mcp_tools(server) as tools`. They work until the block ends.

    `server` is a URL, a command as a list, or a function that makes an `mcp.Client`. `include`
    takes the server's own names. With `raw`, an output is the whole result as JSON data. The
    other options are those of any tool, but `untrusted` is true and `timeout` is 60 by default.
    """
    require("mcp", extra="mcp")
    from agentkit_mcp._connection import Connection, opener
    from agentkit_mcp._remote_tools import read_tools

    if unknown := options.keys() - ToolOptions.__optional_keys__:
        raise UsageError(f"mcp_tools has no option {min(unknown)!r}.")
    if isinstance(include, str):
        raise UsageError(f"include takes a collection of names. Write [{include!r}].")
    options = ToolOptions(untrusted=True, timeout=60.0) | options
    connect, label = opener(server, env, cwd, headers)
    failure: BaseException | None = None
    async with anyio.create_task_group() as tasks:
        connection = Connection(connect, label, tasks, connect_timeout)
        try:
            await connection.client()
            with anyio.move_on_after(connect_timeout) as wait:
                tools = await read_tools(connection, include, prefix, raw, options)
            if wait.cancelled_caught:
                raise ToolError(f"{label} did not list its tools in {connect_timeout:g} s.")
            yield tools
        except (Exception, GeneratorExit) as error:  # raised below, so that no group wraps it
            failure = error
        finally:
            connection.close()
    if failure is not None:
        raise failure
