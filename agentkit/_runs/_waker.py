"""Acting on the index of what is due: timers, signals, answers and schedules."""

import math
from functools import partial

import anyio

from agentkit._ports._store import Entry
from agentkit._runs._polling import POLL_INTERVAL
from agentkit._runs._resumer import RETRY_DELAY, Resumer
from agentkit._runs._services import Services
from agentkit._storage._headers import is_due
from agentkit._storage._index import DUE, time_in
from agentkit._storage._scanning import Cursor

LATEST_COMMIT = 5.0
"""Seconds by which an index entry is expected to be stored after the time in its key."""
_SECONDS_PER_SKIPPED_ENTRY = 0.002


class Waker:
    """Resumes the runs that are due, and starts the runs of schedules.

    The index is in order of time, so one small read shows that nothing is due, however many runs
    are paused. Entries that this process cannot act on collect at its beginning. Most looks begin
    after those, and now and then one begins at the start again.
    """

    def __init__(self, services: Services, resumer: Resumer) -> None:
        self.next_due_at = math.inf
        """When the first entry that the last look found in the future is due."""
        self._services = services
        self._resumer = resumer
        self._skipped_up_to: str | None = None
        self._start_over_at = 0.0

    def start_over(self) -> None:
        """Have the next look read every entry, because more of them may now be for this process."""
        self._start_over_at = -math.inf

    async def look(self) -> float:
        """Act on what is due, and return the seconds until the next look."""
        services, clock = self._services, self._services.leases.clock
        if anyio.current_time() >= self._start_over_at:
            self._skipped_up_to, self._start_over_at = None, anyio.current_time() + RETRY_DELAY
        await services.repository.headers.make_current()
        has_acted, next_due_at, has_started_run = False, math.inf, False
        async for entry in Cursor(services.store, DUE, self._skipped_up_to, first_page=2):
            now = await clock.wall_time()
            if (due_at := time_in(entry.key)) > now + 1e-6:
                next_due_at = due_at
                break
            if await self._act_on(entry, now):
                has_acted = True
                has_started_run |= "schedule" in entry.value
            elif not has_acted and due_at < now - LATEST_COMMIT:
                self._skipped_up_to = entry.key
                self._start_over_at += _SECONDS_PER_SKIPPED_ENTRY  # keeps starting over cheap
        self.next_due_at = clock.estimate() if has_started_run else next_due_at
        # A long sleep could overshoot, since the event loop's clock stops while a machine sleeps.
        longest = POLL_INTERVAL if services.durable else RETRY_DELAY
        return min(max(0.0, self.next_due_at - clock.estimate()), longest)

    async def _act_on(self, entry: Entry, now: float) -> bool:
        """Return False if the entry is for another process."""
        services, resumer, due = self._services, self._resumer, entry.value
        if "schedule" in due:
            if not resumer.has_running_agent(due["agent"]):
                return False
            await services.repository.schedules.start_due_run(due["schedule"])
            services.queue_changed(None)
            return True
        is_wanted = due["reason"] == "event" or due.get("auto") or resumer.auto_recover
        if not (is_wanted and resumer.can_resume(due)):
            return False
        await resumer.start_when_there_is_room(due["run"], partial(is_due, due["reason"], now))
        return True
