"""Gives an agent the tools of its sources and of the run's caller, for the length of a task."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import anyio

from agentkit._runs._agent import sources_of
from agentkit._runs._connections import Connection
from agentkit._runs._scope import Scope
from agentkit._tools._registry import ToolRegistry
from agentkit._tools._tool import external_tool
from agentkit._values._errors import ToolError, UsageError


@asynccontextmanager
async def source_tools(scope: Scope) -> AsyncIterator[None]:
    """Add the tools of the agent's and the runtime's sources to the scope's state."""
    run, services = scope.run, scope.run.services
    sources = {id(each): each for each in (*sources_of(scope.state.agent), *services.tools.sources)}
    async with AsyncExitStack() as stack:
        connections = [
            await stack.enter_async_context(services.connections.use(source))
            for source in sources.values()
        ]
        if run.request.is_resume or run.journal.has_records_for(""):
            scope.state.added_tools = await _list_or_suspend(scope, connections)
        else:
            scope.state.added_tools = await _list(scope, connections)
        yield


async def _list_or_suspend(scope: Scope, connections: Sequence[Connection]) -> ToolRegistry:
    """List the tools for a resumed run. If that fails, leave the run open for a later try."""
    # The run's own timeout would end it for good, so give up on a silent source before that.
    patience = (anyio.current_effective_deadline() - anyio.current_time()) / 2
    try:
        with anyio.move_on_after(patience):
            return await _list(scope, connections)
        raise ToolError(f"A source of tools did not answer in {patience:.1f} s.")
    except Exception as error:
        await scope.run.abort(error, resumable=True)


async def _list(scope: Scope, connections: Sequence[Connection]) -> ToolRegistry:
    agent, added = scope.state.agent, ToolRegistry()
    for connection in connections:
        for tool in await connection.list_tools():
            if tool.name in agent.tools or tool.name in added:
                raise UsageError(
                    f"Agent {agent.name!r} has two tools named {tool.name!r}, and one comes from "
                    "a source such as an MCP server. Rename one, for example with prefix=."
                )
            added.add(tool)
    for tool in scope.run.services.tools:
        if tool.name not in added:
            added.add(tool)
    return added


def add_external_tools(scope: Scope) -> None:
    """Give the caller's tools to an agent that has the conversation. They replace none of ours."""
    config, added = scope.config, ToolRegistry(scope.added_tools)
    if config.depth == config.handoffs:
        for spec in config.external_tools:
            if spec["name"] not in added and spec["name"] not in scope.state.agent.tools:
                added.add(external_tool(spec))
        scope.state.added_tools = added
