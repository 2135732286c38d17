"""Storing a run's events soon after they happen."""

import math
from collections.abc import Callable, Iterable

import anyio

from agentkit._runs._child_events import ChildEvents
from agentkit._runs._services import Services
from agentkit._storage._event_log import EventLog
from agentkit._storage._journal import Journal
from agentkit._values._errors import StoreError
from agentkit._values._events import (
    AgentFinishedEvent,
    AllEvents,
    Event,
    MessageEnded,
    Observer,
    PausedEvent,
    ResultEvent,
    task_id_of,
)

COMMIT_INTERVAL = 0.2
"""The fewest seconds between two commits that are made only for the sake of events."""
_FIRST_DELAY = 0.02  # a commit of records often follows at once, and takes the events with it


class Recorder:
    """An observer that adds events to a log, and commits them if the run does not do so soon.

    Args:
        log: The run's events, which the journal stores with every commit.
        journal: The run's journal.
        services: What the runs share.
        on_outage: Called if the store fails.
    """

    def __init__(
        self,
        log: EventLog,
        journal: Journal,
        services: Services,
        on_outage: Callable[[StoreError], None],
    ) -> None:
        self._log = log
        self._journal = journal
        self._tasks = services.tasks
        self._on_outage = on_outage
        self._committing: anyio.CancelScope | None = None
        self._committed_at = -math.inf
        self._is_closed = False
        self._own_task_id = task_id_of(log.run_id, "")
        self._own_end: AgentFinishedEvent | None = None
        self.children = ChildEvents(log, services, self._commit_soon, self._commit_now)

    def __call__(self, event: Event | MessageEnded) -> None:
        if self._is_closed or isinstance(event, PausedEvent | ResultEvent):
            return
        if isinstance(event, AgentFinishedEvent) and event.task_id == self._own_task_id:
            self._own_end = event  # until the run's end is stored, a replay can finish it again
            return
        self._log.add(event)
        self._commit_soon()

    def _commit_soon(self) -> None:
        is_due = self._log.has_unstored and not self._is_closed
        if is_due and self._committing is None and self._tasks.can_start:
            self._committing = anyio.CancelScope()
            self._tasks.start_soon(self._commit_until_stored)

    async def _commit_now(self) -> None:
        if self._log.has_unstored and not self._is_closed:
            self._committed_at = anyio.current_time()
            await self._journal.commit()

    def close(self, pause: PausedEvent | None, *, has_ended: bool) -> None:
        """Leave the remaining events to the attempt's last commit."""
        self._is_closed = True
        if (last := self._own_end if has_ended else pause) is not None:
            self._log.add(last)
        if self._committing is not None:
            self._committing.cancel()

    async def _commit_until_stored(self) -> None:
        with self._committing or anyio.CancelScope():
            try:
                await anyio.sleep(_FIRST_DELAY)
                while self._log.has_unstored:
                    await anyio.sleep_until(self._committed_at + COMMIT_INTERVAL)
                    await self._commit_now()
            except StoreError as error:
                if not self._is_closed:
                    self._on_outage(error)
            finally:
                self._committing = None


def without_recorder(observers: Iterable[Observer]) -> tuple[Observer, ...]:
    """Return the observers that get a child run's events as they happen, and not from its log."""
    return tuple(
        each
        for each in observers
        if not (isinstance(each, AllEvents) and isinstance(each.observer, Recorder))
    )
