"""The ways to begin a run and to watch it: awaited, blocking, streamed or submitted."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self

import anyio
from anyio.from_thread import BlockingPortalProvider
from anyio.lowlevel import checkpoint, current_token
from typing_extensions import TypeVar

from agentkit._calls._middleware import AMBIENT
from agentkit._calls._terms import Terms
from agentkit._runs._context import Context, current_context
from agentkit._runs._core import Core
from agentkit._runs._delegation import delegate
from agentkit._runs._options import RunOptions, narrow
from agentkit._runs._root import Run
from agentkit._values._errors import AgentStopped, RunCancelled, UsageError
from agentkit._values._events import Event, Observer, ResultEvent
from agentkit._values._result import Result
from agentkit._values._signal import Signal, UnboundedQueue
from agentkit._values._task import Task

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent

T = TypeVar("T", default=Any)
_portal = BlockingPortalProvider()  # one event loop for all the threads that call run_sync


def prepare(
    core: Core,
    agent: "BaseAgent[Any]",
    task: Task[Any],
    options: RunOptions,
    terms: Terms,
    listener: Observer | None = None,
) -> Run:
    if options:
        narrow(terms, options)
    terms.middleware = core.middleware
    for middleware, model in AMBIENT:
        terms.middleware = (middleware, *terms.middleware)
        terms.model = model or terms.model
    terms.observers = core.observers
    if listener is not None:
        terms.observers += (listener,)
        terms.streaming = True
    return Run(
        core, agent, task, terms, options.get("run_id"), options.get("timeout", agent.timeout)
    )


def launch(
    agent: "BaseAgent[Any]", task: Task[Any], options: RunOptions, listener: Observer | None = None
) -> Coroutine[Any, Any, Result[Any]]:
    if (ctx := current_context()) is None:
        core = agent.runtime._core
        run = prepare(core, agent, task, options, Terms(), listener)
        return _after_others(run) if core.turn_is_due() else perform(run)
    if listener is None:
        return delegate(ctx, agent, task, options, review=False)
    return _delegate_aloud(ctx, agent, task, options, listener)


async def _after_others(run: Run) -> Result[Any]:
    await checkpoint()
    return await perform(run)


async def _delegate_aloud(
    ctx: Context[Any],
    agent: "BaseAgent[Any]",
    task: Task[Any],
    options: RunOptions,
    listener: Observer,
) -> Result[Any]:
    with ctx.scope("stream", observer=listener) as inner:
        inner._terms.streaming = True
        result = await delegate(inner, agent, task, options, review=False)
    listener(ResultEvent(agent=agent.name, run_id=ctx.run_id, result=result))
    return result


def perform(run: Run) -> Coroutine[Any, Any, Result[Any]]:
    if run.agent.spawns and run.core.host() is None:
        return run.core.hosting(run.execute)
    return run.execute()


def run_blocking(
    agent: "BaseAgent[Any]", work: Callable[[], Coroutine[Any, Any, Result[Any]]]
) -> Result[Any]:
    try:
        current_token()
    except anyio.NoEventLoopError:
        pass
    else:
        raise UsageError("run_sync() would block this event loop. Use `await agent.run(...)`.")
    if current_context() is not None:  # a sync tool's thread
        return anyio.from_thread.run(work)
    if (token := agent.runtime._token) is not None:
        return anyio.from_thread.run(work, token=token)
    with _portal as portal:
        future = portal.start_task_soon(work)
        try:
            result: Result[Any] = future.result()
            return result
        finally:
            future.cancel()


class Events:
    """The events of a run, up to its result. Misuse that the run raised is raised here."""

    def __init__(self) -> None:
        self.feed: UnboundedQueue[Event | Exception] = UnboundedQueue()
        self._over = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._over:
            raise StopAsyncIteration
        event = await self.feed.get()
        self._over = isinstance(event, ResultEvent | Exception)
        if isinstance(event, Exception):
            raise event
        return event


@asynccontextmanager
async def streamed(
    begin: Callable[[Observer], Awaitable[object]],
) -> AsyncIterator[AsyncIterator[Event]]:
    events = Events()

    async def produce() -> None:
        try:
            await begin(events.feed.put)
        except Exception as error:
            events.feed.put(error)

    failure = None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(produce)
        try:
            yield events
        except (Exception, GeneratorExit) as error:  # raised below, so that no group wraps it
            failure = error
        if not events._over:
            tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure


class RunHandle(Generic[T]):
    """A run that its runtime owns. Awaiting the handle waits only until the run is stored."""

    def __init__(self, run: Run, *, stream: bool) -> None:
        self.run_id = run.run_id
        self._run = run
        self._changed = Signal()
        self._recorded = False
        self._outcome: Result[T] | Exception | None = None
        self._events: list[Event] = []
        run.on_recorded = self._on_recorded
        if stream:
            run.terms.observers += (self._on_event,)
            run.terms.streaming = True

    def __await__(self) -> Generator[Any, None, Self]:
        return self._stored().__await__()

    async def result(self) -> Result[T]:
        """Wait until the run ends or pauses. Giving up the wait does not touch the run."""
        while self._outcome is None:
            await self._changed.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    async def events(self) -> AsyncIterator[Event]:
        """Every event from the first. Any number of listeners may come and go."""
        seen = 0
        while True:
            while seen < len(self._events):
                seen += 1
                yield self._events[seen - 1]
            if self._outcome is not None:
                break
            await self._changed.wait()
        if not (self._events and isinstance(self._events[-1], ResultEvent)):
            yield ResultEvent(
                agent=self._run.agent.name, run_id=self.run_id, result=await self.result()
            )

    def cancel(self) -> None:
        """Cancel the run, if it is running here. For a paused one, use `Runtime.cancel`."""
        self._run.stop(RunCancelled(f"Run {self.run_id!r} was cancelled."), resumable=False)

    async def _stored(self) -> Self:
        while not self._recorded and self._outcome is None:
            await self._changed.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self

    async def _drive(self) -> None:
        try:
            self._outcome = await self._run.execute()
        except Exception as error:
            self._outcome = error
        finally:
            if self._outcome is None:
                self._outcome = Result(
                    status="failed",
                    output=None,  # type: ignore[arg-type]
                    error=AgentStopped(f"The runtime closed during run {self.run_id!r}."),
                    agent=self._run.agent.name,
                    run_id=self.run_id,
                )
            self._changed.notify()

    def _on_recorded(self) -> None:
        self._recorded = True
        self._changed.notify()

    def _on_event(self, event: Event) -> None:
        self._events.append(event)
        self._changed.notify()


def submit(run: Run, *, stream: bool) -> RunHandle[Any]:
    handle: RunHandle[Any] = RunHandle(run, stream=stream)
    run.owned = run.core.tasks is not None
    run.core.start_soon(partial(RunHandle._drive, handle))
    return handle
