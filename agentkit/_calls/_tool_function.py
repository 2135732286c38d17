"""Calling the user's functions that belong to a tool."""

import inspect
import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from agentkit._calls._clearance import ValidatedCall
from agentkit._runs._background import CURRENT_CONTEXT
from agentkit._runs._failures import as_failure
from agentkit._runs._scope import Scope
from agentkit._tools._signature import annotated
from agentkit._tools._threads import ThreadSlot, run_in_thread
from agentkit._tools._tool import Tool, function_of
from agentkit._values._errors import (
    AgentkitError,
    DataError,
    OutcomeUnknown,
    ToolCrashed,
    ToolError,
)

log = logging.getLogger("agentkit")


async def call_function(scope: Scope, call: ValidatedCall, thread: ThreadSlot | None) -> Any:
    """Call a tool's function, and return its output as JSON data."""
    tool, ctx = call.tool, scope.new_context()
    token = CURRENT_CONTEXT.set(ctx)
    try:
        function = function_of(tool).bind(call.values, ctx)
        return tool_output_as_data(tool, await (thread.run(function) if thread else function()))
    except AgentkitError:
        raise
    except BaseException as raised:
        if (error := as_failure(raised)) is None:
            raise
        if isinstance(error, AgentkitError):  # it was inside an exception group
            raise error from None
        log.error("Tool %r raised", tool.name, exc_info=raised)
        cause = error if isinstance(raised, Exception) else raised
        raise ToolCrashed(tool.name, cause) from cause
    finally:
        CURRENT_CONTEXT.reset(token)
        if tool.untrusted:
            scope.state.lower_trust("untrusted")


async def call_hook(scope: Scope, tool: Tool, hook: Callable[..., Any], *arguments: object) -> Any:
    """Call a tool's `reconcile` or `undo`, within the tool's timeout.

    Raises:
        OutcomeUnknown: It did not finish in time.
        Exception: The function raised this.
    """
    token = CURRENT_CONTEXT.set(ctx := scope.new_context())
    function = partial(hook, *arguments, ctx)
    try:
        with nullcontext() if tool.timeout is None else scope.run.activity.timeout(tool.timeout):
            if inspect.iscoroutinefunction(annotated(hook)):
                return await function()
            return await run_in_thread(f"a function of tool {tool.name!r}", function)
    except BaseException as raised:
        if (error := as_failure(raised)) is None or error is raised:
            raise
        raise error from raised
    finally:
        CURRENT_CONTEXT.reset(token)
    raise OutcomeUnknown(f"It did not finish in {tool.timeout:g} s.")


def tool_output_as_data(tool: Tool, output: object) -> Any:
    try:
        return function_of(tool).dump_output(output)
    except DataError as error:
        lost = ToolError(f"Tool {tool.name!r} ran, but its output is lost. {error}")
        vars(lost)["has_run"] = True
        raise lost from None
