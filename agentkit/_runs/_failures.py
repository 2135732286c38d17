"""Telling a failure of the user's code from a cancellation."""

import asyncio
import inspect
import math
from collections.abc import Callable
from typing import Any

import anyio

from agentkit._values._errors import AgentkitError, PolicyDenied


def as_failure(raised: BaseException) -> Exception | None:
    """Return the error to report for what the user's code raised.

    `SystemExit`, which argparse raises, and a `CancelledError` that leaks out of some other task
    are failures of that code. They must not end the process or cancel its caller.

    Returns:
        None for a real cancellation or a `KeyboardInterrupt`, which must be allowed to pass.
    """
    if isinstance(raised, BaseExceptionGroup):  # from a task group
        failures = [as_failure(each) for each in raised.exceptions]
        return None if None in failures else failures[0]
    if isinstance(raised, Exception):
        return raised
    if isinstance(raised, SystemExit):
        error = RuntimeError(f"The code called sys.exit({raised.code!r}).")
    elif isinstance(raised, asyncio.CancelledError) and not _is_being_cancelled():
        error = RuntimeError("The code raised CancelledError, although it was not cancelled.")
    else:
        return None
    error.__cause__ = raised
    return error


def _is_being_cancelled() -> bool:
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        return False
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0 or anyio.current_effective_deadline() == -math.inf


async def run_guard(label: str, guard: Callable[..., Any], *arguments: object) -> Any:
    """Call a guard of the user's, sync or async. If it raises, the call is denied."""
    try:
        verdict = guard(*arguments)
        return await verdict if inspect.isawaitable(verdict) else verdict
    except BaseException as raised:
        if isinstance(raised, AgentkitError) or as_failure(raised) is None:
            raise
        raise PolicyDenied(f"{label} raised {type(raised).__name__}.") from raised
