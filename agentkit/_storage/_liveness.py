"""Deciding whether another process is still alive, without trusting its clock."""

import time
from collections.abc import Awaitable, Callable
from typing import Literal

import anyio

from agentkit._ports._store import Check, Store
from agentkit._values._clock import wall_time
from agentkit._values._signal import Signal

Liveness = Literal["alive", "silent", "dead"]
_MEASURE_EVERY = 2.0
_RESOLUTION = 0.002  # SQLite's clock counts whole milliseconds


def heartbeat_key(holder: str) -> str:
    return f"alive/{holder}"


class StoreClock:
    """The store's own clock if it has one, and otherwise the clock of this machine."""

    def __init__(self, store: Store) -> None:
        self._read: Callable[[], Awaitable[float]] | None = getattr(store, "now", None)
        self._offset = 0.0
        self._certain_offset = 0.0  # the part of it that no slow reply can explain
        self._measured_at = -_MEASURE_EVERY
        self._measuring: Signal | None = None

    @property
    def is_shared(self) -> bool:
        """Whether all processes on the store read the same clock."""
        return self._read is not None

    async def now(self) -> float:
        """Return the time in seconds since the epoch."""
        return await self.offset() + time.time()

    async def wall_time(self) -> float:
        """Return the time by which timers and signals go. A test's clock moves it too."""
        await self.offset()
        return self.estimate()

    def estimate(self) -> float:
        """Return `wall_time` without asking the store, from the latest measurement."""
        return wall_time() + self._certain_offset

    async def offset(self) -> float:
        """Return how far the store's clock is ahead of this machine's."""
        while self._read is not None and abs(time.time() - self._measured_at) >= _MEASURE_EVERY:
            if self._measuring is not None:  # one measurement serves a whole burst of runs
                await self._measuring.wait()
                continue
            done = self._measuring = Signal()
            try:
                asked_at, store_time = time.time(), await self._read()
                self._measured_at = time.time()
                self._offset = store_time - self._measured_at
                most = store_time + _RESOLUTION - asked_at
                self._certain_offset = max(self._offset - _RESOLUTION, min(0.0, most))
                break
            finally:
                self._measuring = None
                done.notify()
        return self._offset


class HolderWatch:
    """Watches the heartbeat of a process that holds something that we want.

    The process is dead if its heartbeat has expired by the store's clock, or if we have watched
    it for the whole length of a lease and it has not changed. The clock of this machine never
    decides, because it may be ahead of the holder's.
    """

    def __init__(self, store: Store, clock: StoreClock, holder: str) -> None:
        self.holder = holder
        self._store = store
        self._clock = clock
        self._newest_claim = 0.0
        self._beat_version: int | None = None
        self._unchanged_since = 0.0

    async def check(self, claim: float, *, expires_at: float, ttl: float) -> Liveness:
        """Look at the heartbeat once.

        Args:
            claim: A number that grows when the holder takes something anew, such as the version
                of its lease. That is a sign of life too.
            expires_at: Until when the claim itself is valid, without any heartbeat.
            ttl: The length of the holder's leases, in seconds.

        Returns:
            "alive" if there was a sign of life since the last look, or "silent" if it is too
            early to tell.
        """
        # The times are taken first, so that a slow read does not count as silence.
        watched_until, store_time = anyio.current_time(), await self._clock.now()
        beat = await self._store.get(heartbeat_key(self.holder))
        beat_version = beat.version if beat else 0
        if claim > self._newest_claim or beat_version != self._beat_version:
            is_first_look = self._beat_version is None
            self._newest_claim = max(claim, self._newest_claim)
            self._beat_version, self._unchanged_since = beat_version, anyio.current_time()
            if not is_first_look:
                return "alive"
        if self._clock.is_shared and max(expires_at, beat.value if beat else 0) < store_time:
            return "dead"
        return "dead" if watched_until - self._unchanged_since > ttl else "silent"

    def still_silent(self) -> Check:
        """Return a condition that fails a commit if there was a heartbeat since the last look."""
        return Check(heartbeat_key(self.holder), expect=self._beat_version or 0)
