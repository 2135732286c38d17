"""The events of a run as an asynchronous iterator."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self

import anyio
from anyio.lowlevel import checkpoint_if_cancelled, current_token

from agentkit._values._errors import RunCancelled
from agentkit._values._events import Event, Observer, ResultEvent
from agentkit._values._signal import UnboundedQueue


class EventStream:
    """`async with EventStream(...) as events`. Leaving the block early cancels the run.

    The run has a task of its own, and no task group or cancel scope stays open in the reader's
    task. If one did, a reader inside an async generator would cancel whoever iterates over that
    generator. Leaving the block always waits for the task to end.

    Args:
        produce: Runs the agent, and passes each event to the function that it is given.
    """

    def __init__(self, produce: Callable[[Observer], Awaitable[object]]) -> None:
        self._produce = produce
        self._queue: UnboundedQueue[Event | BaseException] = UnboundedQueue()
        self._is_exhausted = False

    async def __aenter__(self) -> Self:
        self._cancel_scope = anyio.CancelScope()
        self._finished = anyio.Event()
        self._task = _start_task(self._run)  # asyncio keeps only a weak reference to it
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._is_exhausted:  # the run may still be waiting for its background work
                await self._finished.wait()
        finally:
            self._cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await self._finished.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """Return the next event. If starting the run raised an error, it is raised here."""
        if self._is_exhausted:
            raise StopAsyncIteration
        event = await self._queue.get()
        if isinstance(event, BaseException):  # it may be only that the reader's own run stopped
            await checkpoint_if_cancelled()
        self._is_exhausted = isinstance(event, ResultEvent | BaseException)
        if isinstance(event, BaseException):
            raise event
        return event

    async def _run(self) -> None:
        try:
            with self._cancel_scope:
                await self._produce(self._queue.put)
        except anyio.get_cancelled_exc_class():  # the event loop is shutting down
            self._queue.put(RunCancelled("The run was cancelled."))
            raise
        except BaseException as error:
            self._queue.put(error)
        finally:
            self._finished.set()


def _start_task(function: Callable[[], Coroutine[Any, Any, None]]) -> object:
    """Start a task that belongs to no task group, which anyio has no way to do."""
    if isinstance(loop := current_token().native_token, asyncio.AbstractEventLoop):
        return loop.create_task(function())
    import trio

    return trio.lowlevel.spawn_system_task(function, context=contextvars.copy_context())
