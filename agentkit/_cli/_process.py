"""The life of a command that runs agents: its event loop, its signals and its exit."""

import asyncio
import atexit
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import anyio
import typer

from agentkit import Call, Proceed, Runtime
from agentkit._calls._middleware import intercept
from agentkit._cli._terminal import note, report
from agentkit.plugin import Signal

T = TypeVar("T")
_EXIT_WAIT = 0.5
_IN_TOOL = ContextVar("in_tool", default=False)


class Brake:
    """Stops the work at a signal, between calls where it can.

    A tool that is cut off is in doubt until a person says what it did. So no call begins after
    the signal, and those tools that cannot simply run again get `grace` seconds to finish.
    """

    def __init__(self, grace: float) -> None:
        self.signal: int | None = None
        self._grace = grace
        self._tools = 0
        self._changed = Signal()
        self._diverted: anyio.CancelScope | None = None

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        if self.signal is not None and not _IN_TOOL.get():
            await anyio.sleep_forever()
        if call.tool is None or call.tool.idempotent:
            return await proceed(call)
        self._tools += 1
        token = _IN_TOOL.set(True)
        try:
            return await proceed(call)
        finally:
            _IN_TOOL.reset(token)
            self._tools -= 1
            self._changed.notify()

    @contextmanager
    def diverted(self) -> Iterator[anyio.CancelScope]:
        """Ctrl-C cancels only this block."""
        try:
            with anyio.CancelScope() as self._diverted:
                yield self._diverted
        finally:
            self._diverted = None

    def listen(self) -> None:
        """A handler of Python's own, so that a second signal works even on a blocked loop."""
        loop = asyncio.get_running_loop()

        def on_signal(number: int, _: object) -> None:
            if self.signal is not None:
                os._exit(128 + number)
            scope, self._diverted = self._diverted, None
            if number != signal.SIGINT or scope is None:
                self.signal, scope = number, None
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(scope.cancel if scope else self._changed.notify)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)

    async def watch(self, work: anyio.CancelScope) -> None:
        while self.signal is None:
            await self._changed.wait()
        if self._tools and self._grace:
            note(f"Stopping: {self._tools} tool call(s) have {self._grace:g} s to finish.")
        with anyio.move_on_after(self._grace):
            while self._tools:
                await self._changed.wait()
        work.cancel()


def execute(
    runtime: Runtime,
    work: Callable[[Brake], Awaitable[int]],
    *,
    grace: float = 0,
    stopped: Callable[[], int | None] = lambda: None,
) -> NoReturn:
    """Do `work` on the open runtime, and exit with the code that it returns.

    After a signal `stopped` has the last word, and may give the code. Closing the runtime leaves
    the runs that it owns open in the store.
    """

    async def main() -> int:
        brake, code = Brake(grace), None
        brake.listen()
        try:
            with intercept(brake):
                async with runtime, anyio.create_task_group() as tasks:
                    tasks.start_soon(brake.watch, tasks.cancel_scope)
                    code = await work(brake)
                    tasks.cancel_scope.cancel()
            if code is None and (code := stopped()) is None:
                code = 128 + (brake.signal or 0)
        except Exception as error:
            code = report(error)
        _exit_soon(code)
        return code

    raise typer.Exit(anyio.run(main))


async def owned(runtime: Runtime, work: Callable[[], Awaitable[T]]) -> T:
    """Do `work` in the runtime's own task: a run whose caller is cancelled is over for good."""
    outcome: Future[T] = Future()
    done = anyio.Event()

    async def perform() -> None:
        try:
            outcome.set_result(await work())
        except Exception as error:
            outcome.set_exception(error)
        done.set()

    runtime.start_soon(perform)
    await done.wait()
    return outcome.result()


def _exit_soon(code: int) -> None:
    """Python waits for every thread before it exits, and a sync tool's cannot be stopped."""

    def leave() -> None:
        try:
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(code)

    timer = threading.Timer(_EXIT_WAIT, leave)
    timer.daemon = True
    atexit.register(timer.cancel)
    timer.start()
