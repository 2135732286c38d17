"""The background work of an open runtime, which lets runs go on without a caller."""

import math
from collections.abc import Awaitable, Callable

from anyio.lowlevel import current_token

from agentkit._runs._dispatcher import Dispatcher
from agentkit._runs._manager import RunManager
from agentkit._runs._polling import POLL_INTERVAL, Poller
from agentkit._runs._recovery import resume_lost_runs
from agentkit._runs._resumer import Resumer
from agentkit._runs._run import Run
from agentkit._runs._unblocking import Unblocker
from agentkit._runs._waker import LATEST_COMMIT, Waker
from agentkit._storage._index import ENDED, time_key
from agentkit._storage._scanning import Cursor
from agentkit._values._clock import timer_owners


class Supervisor:
    """Runs the pollers for runs that are due, queued, lost or blocked, or that have ended.

    They read the store only while this process has an agent started or a run open.
    """

    def __init__(self, manager: RunManager) -> None:
        self.resumer = Resumer(manager)
        self._manager = manager
        self._services = services = manager.services
        self._waker = Waker(services, self.resumer)
        self._dispatcher = Dispatcher(services, self.resumer, manager.waiting_line)
        self._due = self._poller("runs that are due", self._look_for_due_runs)
        self._queued = self._poller("queued runs", self._dispatcher.look)
        self._lost = self._poller("runs that lost their process", self._look_for_lost_runs)
        self._unblocker = Unblocker(services, self.resumer)
        self._blocked = self._poller("blocked runs", self._unblocker.look)
        self._ended = self._poller("runs that have ended", self._look_for_endings)
        self._endings_seen_at = 0.0
        manager.add_attempt_listener(self._after_attempt)
        services.repository.add_cancel_listener(self._after_cancel)

    def start(self) -> None:
        """Start the pollers in the runtime's task group."""
        timer_owners.add(self)
        self._endings_seen_at = self._services.leases.clock.estimate()
        for poller in (self._due, self._queued, self._lost, self._blocked, self._ended):
            poller.start()

    def agents_changed(self) -> None:
        """Look at everything again, because another agent is running here."""
        self.clock_changed()
        self.queue_changed(None)
        if self._services.durable:
            self._lost.wake()
            self._blocked.wake()
            self._ended.wake()

    def something_is_due(self) -> None:
        self._due.wake()

    def queue_changed(self, lane: str | None) -> None:
        self._dispatcher.note_change(lane)
        self._queued.wake()

    # For a test's clock

    def is_on_this_event_loop(self) -> bool:
        return self._services.tasks.event_loop == current_token()

    def clock_changed(self) -> None:
        self._waker.start_over()
        self._due.wake()

    async def idle(self) -> None:
        await self._services.tasks.wait_until_idle()

    def seconds_to_next_timer(self) -> float:
        return self._waker.next_due_at - self._services.leases.clock.estimate()

    # Looking

    def _poller(self, what: str, look: Callable[[], Awaitable[float]]) -> Poller:
        async def look_if_needed() -> float:
            if not (self._manager.is_in_use or self._manager.waiting_line.lanes):
                self._endings_seen_at = self._services.leases.clock.estimate()
                return POLL_INTERVAL if self._services.durable else math.inf
            return POLL_INTERVAL if self.resumer.is_held_back else await look()

        return Poller(self._services.tasks, what, look_if_needed)

    async def _look_for_due_runs(self) -> float:
        if not (delay := await self._waker.look()):
            self._due.wake()  # so that the runtime does not count as idle meanwhile
        return delay

    async def _look_for_lost_runs(self) -> float:
        await resume_lost_runs(self._manager, self.resumer)
        return min(self._services.leases.ttl / 3, 4 * POLL_INTERVAL)

    async def _look_for_endings(self) -> float:
        """Find out which of the runs that this process holds as open have ended elsewhere."""
        manager, now = self._manager, self._services.leases.clock.estimate()
        if manager.remembers_any or manager.waiting_line.lanes:
            since = ENDED + time_key(min(now, self._endings_seen_at) - LATEST_COMMIT)
            async for entry in Cursor(self._services.store, ENDED, since):
                await manager.note_ended_elsewhere(entry.value)
        self._endings_seen_at = now
        return POLL_INTERVAL

    def _after_attempt(self, run: Run) -> None:
        if self._services.durable:
            self._unblocker.note_attempt(run)
        if run.is_root and run.status == "paused":
            self._due.wake()
            if self._services.durable:
                self._ended.wake()
        if run.queue_lane is not None:
            self._manager.waiting_line.note_change(run.id)
            self.queue_changed(run.queue_lane)

    async def _after_cancel(self, run_id: str, error: Exception) -> None:
        self._manager.waiting_line.note_change(run_id)
        self._services.feed.notify(run_id)
        self._due.wake()  # if it was a child run, its root goes on
        self.queue_changed(None)
