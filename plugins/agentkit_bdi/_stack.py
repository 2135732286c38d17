"""Keeps deeply nested sub-goals from overflowing Python's stack."""

import inspect
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import anyio


def is_stack_deep() -> bool:
    """Return whether the calling code has used half of the recursion limit."""
    frame = inspect.currentframe()
    for _ in range(sys.getrecursionlimit() // 2):
        if frame is None:
            return False
        frame = frame.f_back
    return True


async def on_fresh_stack(work: Callable[[], Awaitable[Any]]) -> Any:
    """Await some work in a task of its own, whose stack begins empty."""
    outputs: list[Any] = []
    errors: list[Exception] = []

    async def run() -> None:
        try:
            outputs.append(await work())
        except Exception as error:  # It is raised below, so that no exception group wraps it.
            errors.append(error)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
    if errors:
        raise errors[0]
    return outputs[0]
