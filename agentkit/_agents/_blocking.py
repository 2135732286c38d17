"""Calling the kernel from a thread that has no event loop."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from agentkit._agents._context import current_context, scope_of
from agentkit._agents._event_loop import shared_loop
from agentkit._runs._detached import start_detached
from agentkit._runs._run import Run
from agentkit._values._errors import RunCancelled, UsageError
from agentkit._values._events import Event, Observer, ResultEvent

T = TypeVar("T")


def refuse_in_event_loop(name: str, instead: str) -> None:
    """Raise `UsageError` if this thread has an event loop, which waiting would block."""
    try:
        current_token()
    except RuntimeError:
        # anyio raises a plain RuntimeError in a thread that has copied the context of a task, as
        # those of `asyncio.to_thread` have.
        return
    raise UsageError(f"{name} would block this event loop. Use `{instead}`.")


def run_blocking(work: Callable[[], Awaitable[T]], loop: EventLoopToken | None) -> T:
    """Run an async function on `loop`, or else on the shared loop, and wait for its result."""
    task = _BlockingTask(work, loop)
    try:
        return task.outcome.result()
    finally:
        task.close()  # cancels the work, for example after Ctrl-C


def run_blocking_in(run: Run, work: Callable[[], Awaitable[T]]) -> T:
    """Run an async function as part of a run, from a thread that the run's code has started."""

    async def until_the_run_stops() -> T:
        with run.linked_cancel_scope():
            return await work()
        raise RunCancelled("The run that this thread is part of has stopped.")

    async def in_callers_scope() -> T:
        return await work()

    if _loop_of_worker_thread() is not None:  # anyio passes on the cancellation of the caller
        return anyio.from_thread.run(in_callers_scope)
    return run_blocking(until_the_run_stops, loop_of(run))


def iterate_blocking(
    produce: Callable[[Observer], Awaitable[object]],
    find_loop: Callable[[], EventLoopToken | None],
) -> Generator[Event, None, None]:
    """Yield the events that `produce` emits. Closing or dropping the generator cancels it."""
    events: SimpleQueue[Event | None] = SimpleQueue()
    run = current_run()
    task = _BlockingTask(partial(produce, events.put), find_loop() if run is None else loop_of(run))
    task.outcome.add_done_callback(lambda _: events.put(None))
    process, reader = os.getpid(), threading.current_thread()
    try:
        while (event := events.get()) is not None:
            reader = threading.current_thread()
            if isinstance(event, ResultEvent):
                task.outcome.result()  # a reader that stops here must not cancel background work
            yield event
        task.outcome.result()
    finally:
        if process != os.getpid() or sys.is_finalizing():
            pass  # the loop's thread is gone, and would never answer
        elif reader is threading.current_thread():
            task.close()
        else:
            # The garbage collector can drop a generator in any thread, including one that the run
            # needs in order to end.
            threading.Thread(target=task.close, name="agentkit-close-stream").start()


class BlockingEntry:
    """Keeps an async context manager open on the shared loop, for a plain `with` block."""

    def __init__(self, resource: AbstractAsyncContextManager[object]) -> None:
        self._resource = resource
        self._lock = threading.Lock()
        self._stack: ExitStack | None = None
        self._reopening: Callable[[], Awaitable[object]] | None = None

    def open(self) -> None:
        with self._lock:
            self._open(None)

    def close(self) -> None:
        with self._lock:
            stack, self._stack, self._reopening = self._stack, None, None
        if stack is not None:
            stack.close()

    def reset_in_child(self, after_reopening: Callable[[], Awaitable[object]]) -> None:
        """Forget the parent's loop. If the resource was open there, `reopen` opens it here."""
        self._lock = threading.Lock()
        if self._stack is not None:
            self._stack, self._reopening = None, after_reopening

    def reopen(self) -> None:
        """Open the resource if this process has inherited it open, and has yet to use it."""
        if self._reopening is None:
            return
        with self._lock:
            if self._reopening is not None:
                self._open(self._reopening)

    def _open(self, then: Callable[[], Awaitable[object]] | None) -> None:
        with ExitStack() as stack:
            portal = shared_loop.acquire()
            stack.callback(shared_loop.release)
            stack.enter_context(portal.wrap_async_context_manager(self._resource))
            if then is not None:
                portal.call(then)
            self._stack, self._reopening = stack.pop_all(), None


def current_run() -> Run | None:
    """Return the run whose code has started this thread, if there is one."""
    return None if (ctx := current_context()) is None else scope_of(ctx).run


def loop_of(run: Run) -> EventLoopToken:
    """Return the event loop of a run, from a thread that the run's code has started."""
    if (loop := _loop_of_worker_thread()) is not None:
        return loop
    if run.asyncio_loop is not None:  # the thread is from `asyncio.to_thread`
        return asyncio.run_coroutine_threadsafe(_get_current_token(), run.asyncio_loop).result()
    if (loop := run.services.tasks.event_loop) is not None:
        return loop
    raise UsageError(
        "This thread is part of a run, but cannot reach that run's event loop. "
        "Start the thread with `await anyio.to_thread.run_sync(...)`."
    )


def _loop_of_worker_thread() -> EventLoopToken | None:
    """Return the event loop that started this thread, if it is one of anyio's worker threads."""
    try:
        return anyio.from_thread.run_sync(current_token)
    except anyio.NoEventLoopError:
        return None


async def _get_current_token() -> EventLoopToken:
    return current_token()


class _BlockingTask(Generic[T]):
    """A task on an event loop, which another thread starts, waits for and cancels.

    Args:
        work: What the task does.
        loop: The event loop. With None, the task keeps the shared loop running until `close`.
    """

    def __init__(self, work: Callable[[], Awaitable[T]], loop: EventLoopToken | None) -> None:
        self.outcome: Future[T] = Future()
        self._work = work
        self._call_in_loop: Callable[[Callable[[], Any]], Any]
        with ExitStack() as stack:
            if loop is None:
                self._call_in_loop = shared_loop.acquire().call
                stack.callback(shared_loop.release)
            else:
                self._call_in_loop = partial(anyio.from_thread.run_sync, token=loop)
            self._call_in_loop(self._start)
            self._resources = stack.pop_all()

    def close(self) -> None:
        """Cancel the task if it is still running, and wait until it has ended."""
        with self._resources, suppress(anyio.RunFinishedError):
            if not self.outcome.done():
                self._call_in_loop(self._cancel_scope.cancel)
            wait([self.outcome])

    def _start(self) -> None:
        self._cancel_scope = anyio.CancelScope()
        start_detached(self._run)

    async def _run(self) -> None:
        try:
            with self._cancel_scope:
                self.outcome.set_result(await self._work())
        except anyio.get_cancelled_exc_class():  # the event loop is shutting down
            raise
        except BaseException as error:
            self.outcome.set_exception(error)
        finally:
            if not self.outcome.done():
                self.outcome.set_exception(RunCancelled("The run was cancelled."))
