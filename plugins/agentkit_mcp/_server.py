"""Serve agents as the tools of an MCP server."""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import anyio

from agentkit import AgentkitError, BaseAgent, Result, RunConflict, RunOptions, Task, UsageError
from agentkit.plugin import current_context, new_id, require, safe_message, schema_errors, suggest
from agentkit_mcp._content import result_of
from agentkit_mcp._names import tool_names

if TYPE_CHECKING:
    from mcp import types
    from mcp.server import Server, ServerRequestContext

log = logging.getLogger("agentkit")
OptionsFactory = Callable[["ServerRequestContext[Any]"], RunOptions]
# This goes before each id that a client chooses, so it cannot reach the application's own runs.
_CLIENT_ID_PREFIX = "mcp:"
_ID_SCHEMA = {"type": "string", "minLength": 1, "maxLength": 200}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "What the agent is to do."},
        "data": {"type": "object", "description": "Structured input, if the task has any."},
        "session_id": _ID_SCHEMA | {"description": "Calls with the same id are one conversation."},
        "run_id": _ID_SCHEMA
        | {"description": "Only to go on with an unfinished call: the id it gave."},
    },
    "required": ["prompt"],
    "additionalProperties": False,
}


def mcp_server(
    agents: Iterable[BaseAgent[Any]],
    *,
    name: str = "agentkit",
    options: OptionsFactory | None = None,
) -> "Server[Any]":
    """Create an MCP server with one tool for each agent, to mount in your own application.

    Each tool takes a `prompt`, and optionally `data`, a `session_id` that makes calls one
    conversation, and the `run_id` of a paused or interrupted call to continue.

    Args:
        agents: The agents to offer. Start them on a runtime if their runs should be stored.
        name: The name by which the server introduces itself to clients.
        options: A function that takes the SDK's request context, and returns the `RunOptions` for
            that call, such as its user, budget and policy.

    Returns:
        The SDK's `Server`. Its `streamable_http_app()` returns an ASGI application.

    Raises:
        UsageError: `agents` is empty.
        MissingExtra: The `mcp` extra is not installed.
    """
    return AgentService(agents, options).create_server(name)


class AgentService:
    """Answers an MCP server's requests by listing agents as tools and running them."""

    def __init__(
        self, agents: Iterable[BaseAgent[Any]], options: OptionsFactory | None = None
    ) -> None:
        require("mcp", extra="mcp")
        named = {agent.name: agent for agent in agents}
        if not named:
            raise UsageError("There is no agent to serve. Start one first, or pass agents.")
        self._agents = {tool: named[name] for name, tool in tool_names(named).items()}
        self._options = options
        self._stopping = False
        self._active_calls: set[anyio.CancelScope] = set()

    def stop(self) -> None:
        """Tell the clients of unfinished calls to try later, without cancelling their runs."""
        self._stopping = True
        for scope in self._active_calls:
            scope.cancel()

    def create_server(self, name: str) -> "Server[Any]":
        """Return an SDK server that passes its requests to this object."""
        from importlib.metadata import version

        from mcp.server import Server

        return Server(
            name,
            version=version("agentkit-platform"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )

    async def _list_tools(self, *_: object) -> "types.ListToolsResult":
        from mcp import types

        return types.ListToolsResult(
            tools=[
                types.Tool(name=name, description=_describe(agent), input_schema=_PARAMETERS)
                for name, agent in self._agents.items()
            ]
        )

    async def _call_tool(
        self, request: "ServerRequestContext[Any]", call: "types.CallToolRequestParams"
    ) -> "types.CallToolResult":
        from mcp import MCPError, types

        if (agent := self._agents.get(call.name)) is None:
            hint = suggest(call.name, self._agents)
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {call.name[:200]!r}. {hint}")
        fields = await self._handle_call(agent, call.arguments or {}, request)
        return types.CallToolResult.model_validate(fields)

    async def _handle_call(
        self, agent: BaseAgent[Any], arguments: dict[str, Any], request: "ServerRequestContext[Any]"
    ) -> dict[str, Any]:
        if problems := schema_errors(_PARAMETERS, arguments):
            return _error_fields(f"Invalid arguments: {'; '.join(problems)}")
        try:
            task: Task[Any] = Task(arguments["prompt"], data=arguments.get("data", {}))
        except AgentkitError as error:
            return _error_fields(f"Invalid arguments: {error}")
        run_id = arguments.get("run_id") or new_id()
        options = RunOptions(run_id=_CLIENT_ID_PREFIX + run_id)
        if "session_id" in arguments:
            options["session_id"] = _CLIENT_ID_PREFIX + arguments["session_id"]
        try:
            if self._options is not None:
                options |= self._options(request)
            with anyio.CancelScope() as scope:
                self._active_calls.add(scope)
                try:
                    result = await self._run(agent, task, options, request)
                finally:
                    self._active_calls.discard(scope)
            if scope.cancelled_caught:
                return _error_fields(
                    f"The server stopped. Call again later with run_id {run_id!r}."
                )
            fields = _result_fields(result, run_id)
        except RunConflict:
            return _error_fields(f"The run_id {run_id!r} belongs to another call. Leave it out.")
        except Exception as error:
            log.error("The MCP call to %r could not be run", agent.name, exc_info=error)
            return _error_fields(safe_message(error))
        metadata = {"run_id": run_id, "status": result.status, "trace_id": result.trace_id}
        return fields | {"_meta": {"agentkit": metadata}}

    async def _run(
        self,
        agent: BaseAgent[Any],
        task: Task[Any],
        options: RunOptions,
        request: "ServerRequestContext[Any]",
    ) -> Result[Any]:
        if agent.state == "stopped":  # There is no open runtime to submit the run to.
            if current_context() is not None:
                # The client is a run in this process. This becomes a delegation, which has no id.
                options["run_id"] = None
            return await agent.run(task, **options)
        handle, calls = agent.runtime.submit(agent, task, **options), 0
        try:
            async for event in handle.events():
                if event.type == "tool_call":
                    calls += 1
                    await request.session.report_progress(calls, message=event.tool)
            return await handle.result()
        except BaseException:
            if not self._stopping:
                handle.cancel()
            raise


def _describe(agent: BaseAgent[Any]) -> str:
    capabilities = [f"- {c.name}: {c.description}".removesuffix(": ") for c in agent.capabilities]
    return "\n".join([agent.description or f"Ask the agent {agent.name}.", *capabilities])


def _result_fields(result: Result[Any], run_id: str) -> dict[str, Any]:
    if result.error is not None:
        log.warning("Run %r failed: %s", result.run_id, result.error)
        return _error_fields(safe_message(result.error))
    if result.status == "paused" and not result.pending:
        return _error_fields(
            "The task is not done yet, because it waits for a timer or a signal. "
            f"Call again later with the same arguments and run_id {run_id!r}."
        )
    if result.status == "paused":
        return _error_fields(
            "The task is not done yet, because it waits for a person. Once they have answered, "
            f"call again with the same arguments and run_id {run_id!r}."
        )
    return result_of(result.output)


def _error_fields(text: str) -> dict[str, Any]:
    return {**result_of(text), "isError": True}
