"""The links around the tool itself: record intent, timeout, and shape the outcome."""

import logging
from typing import Any

import anyio

from agentkit._calls._clearance import Cleared
from agentkit._calls._state import CURRENT, Frame
from agentkit._journal._journal import Record
from agentkit._tools._threads import run_in_thread
from agentkit._tools._tool import Tool, function_of
from agentkit._values._errors import (
    AgentkitError,
    DataError,
    OutcomeUnknown,
    ToolCrashed,
    ToolError,
    first_error,
)
from agentkit._values._json import to_data

log = logging.getLogger("agentkit")


async def execute(frame: Frame, caller: str, call: Cleared, record: Record) -> Any:
    """Run the tool in its own scope, `frame`, and return its output as JSON data."""
    run, tool = frame._run, call.tool
    await run.admit(caller, f"call {tool.name}")
    await run.backend.checkpoint_if_cancelled()
    record["began"] = record.get("began", 0) + 1
    if tool.idempotent:
        record["idempotent"] = True
    if call.arguments is not record["args"]:
        record["used"] = call.arguments
    run.journal.add(frame._path, record.copy())
    if run.journal.durable:
        await run.commit()
    token = CURRENT.set(frame)
    try:
        if tool.timeout is None:
            return stored_form(tool, await _run(tool, call.values, frame))
        with anyio.move_on_after(tool.timeout):
            return stored_form(tool, await _run(tool, call.values, frame))
        late = f"Tool {tool.name!r} did not finish in {tool.timeout:g} s"
        if tool.idempotent:
            raise ToolError(f"{late}.")
        raise OutcomeUnknown(f"{late}, so its outcome is unknown.")
    except AgentkitError:
        raise
    except Exception as error:
        if isinstance(cause := first_error(error), AgentkitError):
            raise cause from None
        log.error("Tool %r raised", tool.name, exc_info=error)
        raise ToolCrashed(tool.name, cause) from cause
    finally:
        CURRENT.reset(token)
        if tool.untrusted:
            frame._work.lower_trust("untrusted")


async def _run(tool: Tool, values: dict[str, Any], frame: Frame) -> Any:
    function = function_of(tool)
    call = function.bind(values, frame)
    return await (call() if function.is_async else run_in_thread(f"tool {tool.name!r}", call))


def stored_form(tool: Tool, output: object) -> Any:
    try:
        return function_of(tool).dump_output(output)
    except DataError as error:
        raise ToolError(f"Tool {tool.name!r} ran, but its output is lost. {error}") from None


def live_form(tool: Tool | None, data: object) -> Any:
    """What the caller gets, the first time and on replay alike."""
    return to_data(data) if tool is None else function_of(tool).load_output(data)
