"""Tasks that belong to no task group, which anyio has no way to start."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any

from anyio.lowlevel import current_token

_running: set[asyncio.Task[None]] = set()  # asyncio keeps only weak references to its tasks


def start_detached(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Start a task that is cancelled only when its event loop ends. It must not raise."""
    if isinstance(loop := current_token().native_token, asyncio.AbstractEventLoop):
        _running.add(task := loop.create_task(function()))
        task.add_done_callback(_running.discard)
    else:
        import trio

        trio.lowlevel.spawn_system_task(function, context=contextvars.copy_context())
