"""Calls the functions that users give as `on_...` options."""

import inspect
import logging
from collections.abc import Callable

log = logging.getLogger("agentkit")


async def run_callback(callback: Callable[..., object] | None, *arguments: object) -> None:
    """Call a sync or async callback, if there is one. An error is logged, and fails no task."""
    try:
        if callback is not None and inspect.isawaitable(pending := callback(*arguments)):
            await pending
    except Exception:
        log.exception("The callback %r failed", callback)
