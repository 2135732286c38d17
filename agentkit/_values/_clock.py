"""The time of day as runs see it, which a test can replace with `agentkit.testing.FakeClock`.

Leases and timeouts measure how long real work takes, so they never use this clock.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakSet

import anyio


class Replacement(Protocol):
    """A clock that stands in for the real one."""

    offset: float
    """How many seconds it is ahead."""

    async def skip(self, seconds: float) -> None: ...


class TimerOwner(Protocol):
    """A runtime's background work, as far as a replacement clock must know it."""

    def is_on_this_event_loop(self) -> bool: ...
    def clock_changed(self) -> None: ...
    async def idle(self) -> None: ...
    def seconds_to_next_timer(self) -> float: ...


timer_owners: WeakSet[TimerOwner] = WeakSet()
_replacements: list[Replacement] = []


def has_come(moment: float, now: float) -> bool:
    """Return whether a moment has come. The index of what is due rounds it to microseconds."""
    return moment <= now + 2e-6


def wall_time() -> float:
    """Return the time in seconds since the epoch, as `agentkit.testing.FakeClock` has moved it."""
    return time.time() + _replacements[-1].offset if _replacements else time.time()


async def short_sleep(seconds: float) -> None:
    """Sleep. A replacement clock jumps ahead instead."""
    await (_replacements[-1].skip(seconds) if _replacements else anyio.sleep(seconds))


@contextmanager
def replaced_by(clock: Replacement) -> Iterator[None]:
    """Use another clock in the whole process during the block."""
    _replacements.append(clock)
    try:
        yield
    finally:
        _replacements.remove(clock)
