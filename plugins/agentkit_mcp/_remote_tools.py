"""List an MCP server's tools, and wrap each one as a `Tool` that calls the server."""

import logging
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from agentkit import AgentkitError, NotFound, OutcomeUnknown, Tool, ToolError
from agentkit.plugin import ToolOptions, schema_errors, suggest
from agentkit_mcp._connection import Connection, describe_error
from agentkit_mcp._content import error_text_of, output_of
from agentkit_mcp._names import tool_names
from agentkit_mcp._schemas import is_valid, usable_schema

log = logging.getLogger("agentkit")
_MAX_PAGES = 1000
_REFUSED_BEFORE_RUNNING = (types.INVALID_PARAMS, types.INVALID_REQUEST, types.METHOD_NOT_FOUND)


@dataclass(frozen=True, slots=True)
class ToolSelection:
    """Which of a server's tools to take, and how. `mcp_tools` describes the fields."""

    include: Collection[str] | None
    prefix: str
    raw: bool
    options: ToolOptions


class ToolList:
    """Reads a server's list of tools, and makes tools again only when that list has changed."""

    def __init__(self, connection: Connection, selection: ToolSelection, timeout: float) -> None:
        self._connection = connection
        self._selection = selection
        self._timeout = timeout
        self._listed: dict[str, types.Tool] | None = None
        self._tools: list[Tool] = []

    async def read(self) -> Sequence[Tool]:
        """Return the server's current tools, after connecting if there is no connection.

        Raises:
            ToolError: The server cannot be reached, or does not list its tools.
            NotFound: It lacks a tool that `include` names.
        """
        listed = await self._fetch_list()
        if listed != self._listed:
            self._tools, self._listed = self._make_tools(listed), listed
        return self._tools

    async def _fetch_list(self, *, may_retry: bool = True) -> dict[str, types.Tool]:
        client, label = await self._connection.client(), self._connection.label
        try:
            with anyio.move_on_after(self._timeout):
                return await _list_all_pages(client, label)
        except ToolError:
            raise
        except Exception as error:
            # Listing is safe to repeat, so reconnect here. If a tool call met the lost connection
            # instead, its outcome would be unknown.
            if isinstance(error, SessionNotFoundError | ConnectionClosedError):
                if not isinstance(error.__cause__, httpx2.RequestError):
                    self._connection.drop(client)
                if may_retry:
                    return await self._fetch_list(may_retry=False)
            raise ToolError(f"{label} did not list its tools: {describe_error(error)}.") from error
        raise ToolError(
            f"{label} did not list its tools in {self._timeout:g} s. "
            "If it is slow, raise connect_timeout."
        )

    def _make_tools(self, listed: dict[str, types.Tool]) -> list[Tool]:
        connection, selection, include = self._connection, self._selection, self._selection.include
        for name in include or ():
            if name not in listed:
                raise NotFound(f"{connection.label} has no tool {name!r}. {suggest(name, listed)}")
        tools = []
        for name, local_name in tool_names(listed, selection.prefix).items():
            if include is None or name in include:
                try:
                    tools.append(
                        _wrap_tool(
                            connection, listed[name], local_name, selection.raw, selection.options
                        )
                    )
                except AgentkitError as error:
                    if include is not None:
                        raise
                    message = f"{connection.label} has a tool {name!r} that is left out: {error}"
                    # A script sees only the warning, and a service may keep only its log. The
                    # stack level is that of the caller's `async with mcp_tools(...)`.
                    warnings.warn(message, stacklevel=4)
                    log.warning("%s", message, extra={"also_warned": True})
        return tools


async def _list_all_pages(client: Client, label: str) -> dict[str, types.Tool]:
    cursor = None
    listed: dict[str, types.Tool] = {}
    if client.server_capabilities.tools is None:
        return listed
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        listed |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            return listed
    raise ToolError(f"{label} lists its tools past the limit of {_MAX_PAGES:,} pages.")


def _wrap_tool(
    connection: Connection, listed: types.Tool, name: str, raw: bool, options: ToolOptions
) -> Tool:
    output_schema = _output_schema(listed)

    async def call(arguments: dict[str, Any]) -> Any:
        result = await _call_tool(connection, listed.name, arguments)
        if result.is_error:
            raise ToolError(error_text_of(result) or f"Tool {name!r} failed.")
        if output_schema is not None and connection.validate_results:
            _check_result(result, output_schema, connection.label, listed.name)
        return _as_json_data(result) if raw else output_of(result)

    # We cannot verify a server's hints, such as "idempotent", so they set no option.
    hints = {} if listed.annotations is None else _as_json_data(listed.annotations)
    metadata = {"mcp_name": listed.name, "mcp_annotations": hints, **options.get("metadata", {})}
    return Tool(
        name,
        handler=call,
        parameters={"properties": {}, **usable_schema(listed.input_schema)},
        description=listed.description or listed.title or "",
        **options | {"metadata": metadata},
    )


def _output_schema(listed: types.Tool) -> dict[str, Any] | None:
    """Return the schema of a tool's results, or None if it has none that can be checked."""
    if listed.output_schema is None:
        return None
    schema = usable_schema(listed.output_schema)
    return schema if is_valid(schema) else None


def _check_result(
    result: types.CallToolResult, schema: dict[str, Any], label: str, name: str
) -> None:
    if problems := schema_errors(schema, result.structured_content):
        raise OutcomeUnknown(
            f"{label} gave a result for {name!r} that does not fit the tool's output schema: "
            f"{'; '.join(problems)}. The outcome is unknown."
        )


async def _call_tool(
    connection: Connection, name: str, arguments: dict[str, Any], *, may_retry: bool = True
) -> types.CallToolResult:
    client, label = await connection.client(), connection.label
    try:
        return await client.call_tool(name, arguments)
    except SessionNotFoundError:  # The server has restarted, so the call did not run.
        connection.drop(client)
        if may_retry:
            return await _call_tool(connection, name, arguments, may_retry=False)
        raise ToolError(
            f"{label} lost its session twice in a row, so {name!r} was not run."
        ) from None
    except ConnectionClosedError as error:
        cause = error.__cause__
        if not isinstance(cause, httpx2.RequestError):  # One failed request does not end a session.
            connection.drop(client)
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            raise ToolError(f"{label} could not be reached: {describe_error(cause)}.") from error
        raise OutcomeUnknown(
            f"{label} was disconnected during the call to {name!r}. The outcome is unknown."
        ) from error
    except MCPError as error:
        if error.code in _REFUSED_BEFORE_RUNNING:
            raise ToolError(f"{label} refused {name!r}: {describe_error(error)}.") from error
        raise OutcomeUnknown(
            f"{label} failed on {name!r}: {describe_error(error)}. The outcome is unknown."
        ) from error
    except (RuntimeError, ValueError) as error:  # The SDK raises these for a malformed result.
        raise OutcomeUnknown(
            f"{label} gave a bad result for {name!r}: {describe_error(error)}. "
            "The outcome is unknown."
        ) from error


def _as_json_data(value: types.CallToolResult | types.ToolAnnotations) -> dict[str, Any]:
    return value.model_dump(mode="json", by_alias=True, exclude_none=True)
