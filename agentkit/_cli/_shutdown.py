"""Stops a command's work without cutting off its tools."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio

from agentkit._calls._draining import CallGate
from agentkit._cli._terminal import counted, print_note
from agentkit.plugin import Signal


class GracefulShutdown:
    """Stops the work on request, between calls where that is possible.

    If a tool is cut off, its outcome is unknown until a person says what it did. So after the
    request no new call begins, and running tools that are not idempotent get time to finish.
    Create it inside the event loop.

    Args:
        grace: How many seconds those tools get.
    """

    def __init__(self, grace: float) -> None:
        self.requested = False
        self._grace = grace
        self._loop = asyncio.get_running_loop()
        self._gate = CallGate()
        self.middleware = self._gate.middleware
        self._changed = Signal()
        self._until_requested = anyio.CancelScope()
        self._interruptible: anyio.CancelScope | None = None

    def request(self) -> None:
        """Begin the shutdown. A signal handler or another thread may call this."""
        self.requested = self._gate.is_closed = True
        with suppress(RuntimeError):  # The event loop has already closed.
            self._loop.call_soon_threadsafe(self._changed.notify)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let Ctrl-C cancel only this block, instead of stopping the command."""
        try:
            with anyio.CancelScope() as self._interruptible:
                yield
        finally:
            self._interruptible = None

    def interrupt_block(self) -> bool:
        """Cancel the current `interruptible` block, and return whether there was one."""
        scope, self._interruptible = self._interruptible, None
        if scope is not None:
            self._loop.call_soon_threadsafe(scope.cancel)
        return scope is not None

    def until_requested(self) -> anyio.CancelScope:
        """Return a scope that is cancelled as soon as the shutdown begins. Enter it only once."""
        return self._until_requested

    async def cancel_when_requested(self, scope: anyio.CancelScope) -> None:
        """Wait for a request, give the running tools their time, and then cancel `scope`."""
        while not self.requested:
            await self._changed.wait()
        self._until_requested.cancel()
        if self._gate.running_tools and self._grace:
            calls = counted(self._gate.running_tools, "tool call")
            print_note(f"Stopping: waiting up to {self._grace:g} s for {calls} to finish.")
        await self._gate.drain(self._grace)
        scope.cancel()
