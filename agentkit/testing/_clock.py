"""A clock that a test moves by hand."""

import time
from datetime import UTC, datetime, timedelta
from typing import Self

from agentkit._runs._background import let_other_tasks_start
from agentkit._values._clock import TimerOwner, replaced_by, timer_owners
from agentkit._values._durations import check_duration, check_moment
from agentkit._values._errors import UsageError


class FakeClock:
    """Lets a test skip the time that runs wait: `with FakeClock() as clock`.

    Inside the block, timers, the deadlines of signals and approvals, schedules and rate limits go
    by this clock, in every runtime of the process. It ticks like the real one, and also jumps
    ahead when you call `advance`. A wait that is too short to pause a run makes it jump too, so
    that takes no real time. Timeouts, leases and your own calls of `time.time` are not affected.

    Args:
        start: The time at which the clock begins. By default that is now.

    Raises:
        UsageError: `start` has no time zone.
    """

    def __init__(self, start: datetime | None = None) -> None:
        self._time = _ShiftedTime(
            0 if start is None else check_moment(start, "start") - time.time()
        )
        self._is_in_use = False

    def __enter__(self) -> Self:
        self._replacement = replaced_by(self._time)
        self._replacement.__enter__()
        self._is_in_use = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_in_use = False
        self._replacement.__exit__(None, None, None)

    def now(self) -> datetime:
        """Return the clock's time, in UTC."""
        return datetime.fromtimestamp(self._time.now(), UTC)

    async def advance(self, duration: float | timedelta, *, wait: bool = True) -> None:
        """Move the clock ahead, and let the open runtimes do all that falls due on the way.

        The clock stops at each timer, and goes on when the runtimes on this event loop are idle.
        So one call can take a run through several waits.

        Args:
            duration: How far to move, in seconds or as a `timedelta`.
            wait: Pass False to jump at once and return, for example while a tool is blocked.

        Raises:
            UsageError: The duration is negative, or the clock is used outside its `with` block.
        """
        if not self._is_in_use:
            raise UsageError("Use the clock inside its block: `with FakeClock() as clock`.")
        last_offset = self._time.offset + check_duration(duration, "duration")
        while wait and self._time.offset < last_offset:
            await _let_runtimes_catch_up()
            timers = [owner.seconds_to_next_timer() for owner in _owners()]
            self._time.offset += max(0, min([last_offset - self._time.offset, *timers])) + 1e-6
        if wait:
            await _let_runtimes_catch_up()
        else:
            self._time.jump_to(time.time() + last_offset)


class _ShiftedTime:
    """The real time plus an offset, which only grows."""

    def __init__(self, offset: float) -> None:
        self.offset = offset
        self._sleeping_until: list[float] = []

    def now(self) -> float:
        return time.time() + self.offset

    def jump_to(self, moment: float) -> None:
        self.offset = max(self.offset, moment - time.time())
        for owner in _owners():
            owner.clock_changed()

    async def skip(self, seconds: float) -> None:
        """Jump to the end of a sleep, once all shorter sleeps have ended."""
        self._sleeping_until.append(until := self.now() + seconds)
        try:
            await let_other_tasks_start()
            while until > min(self._sleeping_until):
                await let_other_tasks_start()
            self.jump_to(until)
        finally:
            self._sleeping_until.remove(until)


def _owners() -> list[TimerOwner]:
    return [owner for owner in timer_owners if owner.is_on_this_event_loop()]


async def _let_runtimes_catch_up() -> None:
    owners = _owners()
    # One runtime may store a timer that another must see, so each gets a second look.
    for owner in owners * min(len(owners), 2):
        owner.clock_changed()
        await owner.idle()
