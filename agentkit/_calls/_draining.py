"""Lets running tools finish before a process stops, so that none of them is left in doubt."""

from contextvars import ContextVar
from typing import Any

import anyio

from agentkit._calls._middleware import Call, Proceed
from agentkit._values._signal import Signal

_inside_tool = ContextVar("agentkit_inside_tool", default=False)


class CallGate:
    """Counts the running tools that are not idempotent, and can hold back new calls."""

    def __init__(self) -> None:
        self.is_closed = False
        """While this is true, no new call begins. Any thread may set it."""
        self.running_tools = 0
        self._tool_ended = Signal()

    async def middleware(self, call: Call, proceed: Proceed) -> Any:
        # A running tool may need calls of its own in order to finish.
        if self.is_closed and not _inside_tool.get():
            await anyio.sleep_forever()
        if call.tool is None or call.tool.idempotent:
            return await proceed(call)
        self.running_tools += 1
        token = _inside_tool.set(True)
        try:
            return await proceed(call)
        finally:
            _inside_tool.reset(token)
            self.running_tools -= 1
            self._tool_ended.notify()

    async def drain(self, seconds: float) -> None:
        """Close the gate, and wait for the running tools, but for no longer than `seconds`."""
        self.is_closed = True
        with anyio.move_on_after(seconds):
            while self.running_tools:
                await self._tool_ended.wait()
