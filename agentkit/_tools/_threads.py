"""Runs the user's synchronous functions in threads."""

import inspect
import math
import threading
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, Self

import anyio
from anyio.lowlevel import RunVar

from agentkit._values._errors import ToolError
from agentkit._values._forking import reset_in_child

MAX_ABANDONED_THREADS = 64
"""How many timed-out or cancelled calls of one function may still be running in threads."""

# A function may wait for another one, as a tool does that calls `run_sync`. If both took their
# thread from one pool, a full pool would deadlock, so each level of nesting has its own.
_nesting_level: ContextVar[int] = ContextVar("agentkit_thread_level", default=0)
_limiters: RunVar[dict[int, anyio.CapacityLimiter]] = RunVar("agentkit_thread_limiters")

_lock = threading.Lock()
_abandoned_threads: Counter[str] = Counter()


class ThreadSlot:
    """The right to run one function in a thread: `async with ThreadSlot(name) as slot`.

    Waiting for a slot is separate from running the function, so that a caller can start a
    timeout, or record that the call has begun, only when a thread is free.

    Args:
        name: Describes the function in errors, such as "tool 'pay'".
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._level = _nesting_level.get()
        self._limiter = _limiter_for(self._level)
        self._state: Literal["waiting", "running", "abandoned", "finished", "skipped"] = "waiting"

    @property
    def started(self) -> bool:
        """Whether the function was called. Once `run` has ended, this no longer changes."""
        return self._state not in ("waiting", "skipped")

    async def __aenter__(self) -> Self:
        """Wait for a free thread.

        Raises:
            ToolError: Too many earlier calls of the function never returned.
        """
        await self._limiter.acquire_on_behalf_of(self)
        if (hung := _abandoned_threads[self._name]) >= MAX_ABANDONED_THREADS:
            self._limiter.release_on_behalf_of(self)
            raise ToolError(
                f"The {self._name} was not run, because {hung} earlier calls timed out or were "
                "cancelled and are still running. Give its blocking operations a timeout."
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._limiter.release_on_behalf_of(self)

    async def run(self, function: Callable[[], Any]) -> Any:
        """Call `function` in a thread, and await its result if that is awaitable.

        A thread cannot be stopped, so after a cancellation the function keeps running.
        """
        token = _nesting_level.set(self._level + 1)
        try:
            (output,) = await anyio.to_thread.run_sync(
                self._call,
                function,
                abandon_on_cancel=True,
                limiter=anyio.CapacityLimiter(math.inf),  # the slot is the limit
            )
            return await output if inspect.isawaitable(output) else output
        finally:
            _nesting_level.reset(token)
            with _lock:
                if self._state == "waiting":
                    self._state = "skipped"
                elif self._state == "running":
                    self._state = "abandoned"
                    _abandoned_threads[self._name] += 1

    def _call(self, function: Callable[[], Any]) -> tuple[Any]:
        with _lock:
            if self._state == "skipped":
                return (None,)
            self._state = "running"
        try:
            return (function(),)  # in a tuple, because trio refuses a coroutine as the result
        finally:
            self._finish()

    def _finish(self) -> None:
        with _lock:
            if self._state == "abandoned":
                _abandoned_threads[self._name] -= 1
            self._state = "finished"


async def run_in_thread(name: str, function: Callable[[], Any]) -> Any:
    """Wait for a free thread, and call `function` in it. `name` describes it in errors."""
    async with ThreadSlot(name) as slot:
        return await slot.run(function)


def _forget_threads(_: object) -> None:
    """A forked child has none of its parent's threads, although one of them may hold the lock."""
    global _lock
    _lock = threading.Lock()
    _abandoned_threads.clear()


def _limiter_for(level: int) -> anyio.CapacityLimiter:
    """Return the limiter of a nesting level, which is as large as anyio's default limiter."""
    if (limiters := _limiters.get(None)) is None:
        _limiters.set(limiters := {})
        reset_in_child(ThreadSlot, _forget_threads)
    size = anyio.to_thread.current_default_thread_limiter().total_tokens
    if level not in limiters:
        limiters[level] = anyio.CapacityLimiter(size)
    elif limiters[level].total_tokens != size:
        limiters[level].total_tokens = size
    return limiters[level]
