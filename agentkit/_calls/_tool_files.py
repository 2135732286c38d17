"""The files and images in a tool's output. The call's record only refers to their contents."""

from typing import Any

import anyio

from agentkit._runs._scope import Scope
from agentkit._tools._data import load_tool_output
from agentkit._tools._tool import Tool, function_of
from agentkit._values._files import has_files


async def keep_files(scope: Scope, output: Any) -> Any:
    """Store the contents of an output that `has_files`, and return what is to be recorded."""
    with anyio.CancelScope(shield=True):  # The tool has run, so its outcome must not be lost.
        output = await scope.run.suspend_on_outage(scope.run.files.keep(output))
    return output


async def load_files(scope: Scope, tool: str | Tool, recorded: Any) -> Any:
    """Return a recorded output as the caller gets it, with the contents of its files."""
    data = recorded
    if has_files(recorded):
        data = await scope.run.suspend_on_outage(scope.run.files.load(recorded))
    if isinstance(tool, str):
        found = scope.state.agent.tools.get(tool) or scope.added_tools.get(tool)
    else:
        found = tool
    return load_tool_output(data, None) if found is None else function_of(found).load_output(data)
