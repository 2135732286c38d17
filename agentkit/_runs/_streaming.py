"""The events of a run as an asynchronous iterator."""

from collections.abc import Awaitable, Callable
from typing import Self

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit._runs._detached import start_detached
from agentkit._values._errors import RunCancelled, UsageError
from agentkit._values._events import AllEvents, Event, EventChoice, Observer, ResultEvent, wants_all
from agentkit._values._signal import UnboundedQueue

Producer = Callable[[Observer], Awaitable[object]]


def with_events(events: EventChoice, produce: Producer) -> Producer:
    """Return a producer whose observer gets the types of event that a stream's caller chose."""
    if wants_all(events):
        return lambda observer: produce(AllEvents(observer))
    return produce


class EventStream:
    """`async with EventStream(...) as events`. Leaving the block early cancels the run.

    The run has a task of its own, and no task group or cancel scope stays open in the reader's
    task. If one did, a reader inside an async generator would cancel whoever iterates over that
    generator. So one task may open the stream, another read it, and a third close it. Leaving the
    block always waits for the run's task to end.

    Args:
        produce: Runs the agent, and passes each event to the function that it is given.
    """

    def __init__(self, produce: Producer) -> None:
        self._produce = produce
        self._queue: UnboundedQueue[Event | BaseException | None] = UnboundedQueue()
        self._was_opened = False
        self._is_exhausted = False

    async def __aenter__(self) -> Self:
        self._cancel_scope = anyio.CancelScope()
        self._finished = anyio.Event()
        self._was_opened = True
        start_detached(self._run)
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
        if not self._was_opened:
            raise UsageError(
                "A stream must be opened before it is read, so that leaving it can cancel the run. "
                "Write `async with agent.stream(...) as events:` and then `async for` on `events`."
            )
        if self._is_exhausted or (event := await self._queue.get()) is None:
            self._is_exhausted = True
            raise StopAsyncIteration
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
            self._queue.put(None)  # ends the reading if another task has closed the stream
            self._finished.set()
