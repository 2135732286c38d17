"""Agents as the tools of an MCP server."""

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
OptionsOf = Callable[["ServerRequestContext[Any]"], RunOptions]
_OWN = "mcp:"  # before every id that a client names, so that it cannot name the application's
_ID = {"type": "string", "minLength": 1, "maxLength": 200}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "What the agent is to do."},
        "data": {"type": "object", "description": "Structured input, if the task has any."},
        "session_id": _ID | {"description": "Calls with the same id are one conversation."},
        "run_id": _ID | {"description": "Only to go on with an unfinished call: the id it gave."},
    },
    "required": ["prompt"],
    "additionalProperties": False,
}


def mcp_server(
    agents: Iterable[BaseAgent[Any]], *, name: str = "agentkit", options: OptionsOf | None = None
) -> "Server[Any]":
    """The SDK's server with a tool for each agent, to mount in your own application.

    `options` gives each run its user, budget or policy from the SDK's request context.
    """
    return Offer(agents, options).server(name)


class Offer:
    def __init__(self, agents: Iterable[BaseAgent[Any]], options: OptionsOf | None = None) -> None:
        require("mcp", extra="mcp")
        named = {agent.name: agent for agent in agents}
        if not named:
            raise UsageError("There is no agent to serve. Start one first, or pass agents.")
        self._agents = {tool: named[name] for name, tool in tool_names(named).items()}
        self._options = options
        self._stopping = False
        self._waits: set[anyio.CancelScope] = set()

    def stop(self) -> None:
        """Answer the calls in flight. Their runs are left to their runtime, and not cancelled."""
        self._stopping = True
        for wait in self._waits:
            wait.cancel()

    def server(self, name: str) -> "Server[Any]":
        from importlib.metadata import version

        from mcp.server import Server

        return Server(
            name,
            version=version("agentkit-platform"),
            on_list_tools=self._list,
            on_call_tool=self._call,
        )

    async def _list(self, *_: object) -> "types.ListToolsResult":
        from mcp import types

        return types.ListToolsResult(
            tools=[
                types.Tool(name=name, description=_describe(agent), input_schema=_PARAMETERS)
                for name, agent in self._agents.items()
            ]
        )

    async def _call(
        self, request: "ServerRequestContext[Any]", call: "types.CallToolRequestParams"
    ) -> "types.CallToolResult":
        from mcp import MCPError, types

        if (agent := self._agents.get(call.name)) is None:
            hint = suggest(call.name, self._agents)
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {call.name[:200]!r}. {hint}")
        fields = await self._answer(agent, call.arguments or {}, request)
        return types.CallToolResult.model_validate(fields)

    async def _answer(
        self, agent: BaseAgent[Any], given: dict[str, Any], request: "ServerRequestContext[Any]"
    ) -> dict[str, Any]:
        if problems := schema_errors(_PARAMETERS, given):
            return _failure(f"Invalid arguments: {'; '.join(problems)}")
        try:
            task: Task[Any] = Task(given["prompt"], data=given.get("data", {}))
        except AgentkitError as error:
            return _failure(f"Invalid arguments: {error}")
        run_id = given.get("run_id") or new_id()
        options = RunOptions(run_id=_OWN + run_id)
        if "session_id" in given:
            options["session_id"] = _OWN + given["session_id"]
        try:
            if self._options is not None:
                options |= self._options(request)
            with anyio.CancelScope() as wait:
                self._waits.add(wait)
                try:
                    result = await self._run(agent, task, options, request)
                finally:
                    self._waits.discard(wait)
            if wait.cancelled_caught:
                return _failure(f"The server stopped. Call again later with run_id {run_id!r}.")
            fields = _outcome(result, run_id)
        except RunConflict:
            return _failure(f"The run_id {run_id!r} belongs to another call. Leave it out.")
        except Exception as error:
            log.error("The MCP call to %r could not be run", agent.name, exc_info=error)
            return _failure(safe_message(error))
        about = {"run_id": run_id, "status": result.status, "trace_id": result.trace_id}
        return fields | {"_meta": {"agentkit": about}}

    async def _run(
        self,
        agent: BaseAgent[Any],
        task: Task[Any],
        options: RunOptions,
        request: "ServerRequestContext[Any]",
    ) -> Result[Any]:
        if agent.state == "stopped":  # no open runtime could own the run
            if current_context() is not None:  # a client in this process, whose run this joins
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
    able = [f"- {c.name}: {c.description}".removesuffix(": ") for c in agent.capabilities]
    return "\n".join([agent.description or f"Ask the agent {agent.name}.", *able])


def _outcome(result: Result[Any], run_id: str) -> dict[str, Any]:
    if result.error is not None:
        log.warning("Run %r failed: %s", result.run_id, result.error)
        return _failure(safe_message(result.error))
    if result.status == "paused":
        return _failure(
            "Not done yet: this waits for a person. Once they have answered, call again with the "
            f"same arguments and run_id {run_id!r}."
        )
    return result_of(result.output)


def _failure(text: str) -> dict[str, Any]:
    return {**result_of(text), "isError": True}
