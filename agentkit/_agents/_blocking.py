"""Calling the kernel from a thread that has no event loop."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import anyio
from anyio.from_thread import BlockingPortalProvider
from anyio.lowlevel import EventLoopToken, current_token

from agentkit._values._errors import UsageError

T = TypeVar("T")
_portal = BlockingPortalProvider()  # one event loop for all of the threads that need one


def run_blocking(
    work: Callable[[], Coroutine[Any, Any, T]], *, inside_run: bool, loop: EventLoopToken | None
) -> T:
    """Run an async function and wait for its result.

    Args:
        work: The function.
        inside_run: The calling thread is running a sync tool or agent, so use that run's loop.
        loop: The event loop of the open runtime, if there is one.

    Raises:
        UsageError: This thread has an event loop, which waiting would block.
    """
    try:
        current_token()
    except anyio.NoEventLoopError:
        pass
    else:
        raise UsageError("run_sync() would block this event loop. Use `await agent.run(...)`.")
    if inside_run:
        return anyio.from_thread.run(work)
    if loop is not None:
        return anyio.from_thread.run(work, token=loop)
    with _portal as portal:
        future = portal.start_task_soon(work)
        try:
            result: T = future.result()
            return result
        finally:
            future.cancel()  # for example after Ctrl-C
