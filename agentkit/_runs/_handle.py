"""Runs that a runtime executes in the background, and the handle through which they are watched."""

from collections.abc import AsyncIterator, Generator
from typing import Any, Generic, Self

from typing_extensions import TypeVar

from agentkit._runs._manager import RunManager
from agentkit._runs._request import RunRequest
from agentkit._values._errors import AgentStopped, run_cancelled
from agentkit._values._events import Event, ResultEvent
from agentkit._values._result import Result, failed_result
from agentkit._values._signal import Signal

T = TypeVar("T", default=Any)


class RunHandle(Generic[T]):
    """A run that is executing in the background. `Runtime.submit` returns one.

    Awaiting the handle waits only until the run has been stored. Use `result` to wait for its end.
    """

    def __init__(self, manager: RunManager, request: RunRequest, *, keep_events: bool) -> None:
        self._changed = Signal()
        self._is_stored = False
        self._outcome: Result[T] | Exception | None = None
        self._events: list[Event] = []
        request.on_stored = self._on_stored
        request.in_background = manager.services.tasks.group is not None
        if keep_events:
            request.config.observers += (self._on_event,)
            request.config.streaming = True
        self._manager = manager
        self._run = manager.new_run(request)
        self.run_id = self._run.id
        """The id with which to inspect, signal, resume or cancel the run."""

    def __await__(self) -> Generator[Any, None, Self]:
        return self._wait_until_stored().__await__()

    async def result(self) -> Result[T]:
        """Wait until the run ends or pauses. Cancelling the wait does not affect the run.

        Returns:
            The run's result. A run that failed has a result too, and raises nothing here.

        Raises:
            RunConflict: The run's id belongs to a run with another agent, task, user or tenant.
        """
        while self._outcome is None:
            await self._changed.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    async def events(self) -> AsyncIterator[Event]:
        """Yield the run's events from the first one. Any number of listeners may come and go."""
        position = 0
        while True:
            while position < len(self._events):
                position += 1
                yield self._events[position - 1]
            if self._outcome is not None:
                break
            await self._changed.wait()
        if not (self._events and isinstance(self._events[-1], ResultEvent)):
            agent = self._run.request.agent.name
            yield ResultEvent(agent=agent, run_id=self.run_id, result=await self.result())

    def cancel(self) -> None:
        """Cancel the run if it is queued or is running here. Otherwise use `Runtime.cancel`."""
        self._run.stop(run_cancelled(self.run_id), resumable=False)

    async def _wait_until_stored(self) -> Self:
        while not self._is_stored and self._outcome is None:
            await self._changed.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self

    async def _execute(self) -> None:
        try:
            self._outcome = await self._manager.execute(self._run, is_counted=True)
        except Exception as error:
            self._outcome = error
        finally:
            if self._outcome is None:
                stopped = AgentStopped(f"The runtime closed during run {self.run_id!r}.")
                self._outcome = failed_result(self._run.request.agent.name, self.run_id, stopped)
            self._changed.notify()

    def _on_stored(self) -> None:
        self._is_stored = True
        self._changed.notify()

    def _on_event(self, event: Event) -> None:
        self._events.append(event)
        self._changed.notify()


def start_in_background(
    manager: RunManager, request: RunRequest, *, keep_events: bool
) -> RunHandle[Any]:
    """Begin a run in the runtime's task group, or raise `UsageError` if it is not open."""
    handle: RunHandle[Any] = RunHandle(manager, request, keep_events=keep_events)
    manager.services.tasks.start_soon(handle._execute)  # noqa: SLF001 - users must not call it
    return handle
