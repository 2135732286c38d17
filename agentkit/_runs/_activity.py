"""Which calls of a run are working and which only wait, and the timeouts that depend on that."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import anyio

from agentkit._runs._background import let_other_tasks_start
from agentkit._values._signal import Signal


class Activity:
    """Counts the calls that one attempt has in progress.

    A call is working unless it has said that it only waits. The run may pause when no call is
    working and no wait is short. While only short waits keep it from pausing, its timeouts stand
    still, as they would if it had paused.

    Args:
        now: Returns the time by the event loop's clock.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.active_calls = 0
        self.ended_calls = 0
        self.time_stood_still = 0.0
        """For how many seconds the timeouts have stood still."""
        self._now = now
        self._waiting_calls: Counter[str] | None = None  # by key, once any call has waited
        self._short_waits = 0
        self._timeout_holds = 0
        self._changed = Signal()
        self._timeouts: dict[anyio.CancelScope, float] = {}  # with their deadlines when stopped
        self._stopped_at: float | None = None
        self._listeners: list[Callable[[bool], None]] = []

    def begin_call(self) -> None:
        """Note that a call is in progress. The run cannot pause until it ends."""
        self.active_calls += 1
        if self._waiting_calls is not None:
            self._update_timeouts()

    def end_call(self) -> None:
        self.active_calls -= 1
        self.ended_calls += 1
        if self._waiting_calls is not None:
            self._note_change()

    @contextmanager
    def waiting(self, calls: Sequence[str], *, is_short: bool = False) -> Iterator[None]:
        """Say that these calls only wait during the block. A short wait does not allow a pause."""
        if self._waiting_calls is None:
            self._waiting_calls = Counter()
        self._waiting_calls.update(calls)
        self._short_waits += is_short
        self._note_change()
        try:
            yield
        finally:
            self._short_waits -= is_short
            for key in calls:
                self._waiting_calls[key] -= 1
                if not self._waiting_calls[key]:
                    del self._waiting_calls[key]
            self._note_change()

    @contextmanager
    def holding_timeouts(self) -> Iterator[None]:
        """Have the timeouts stand still during a block, whatever the calls are doing."""
        self._timeout_holds += 1
        self._update_timeouts()
        try:
            yield
        finally:
            self._timeout_holds -= 1
            self._update_timeouts()

    async def until_pause_is_possible(self, deadline: float) -> bool:
        """Return True once the run may pause, or False if it still may not after the deadline."""
        while True:
            if not self._may_pause():
                with anyio.CancelScope(deadline=deadline):
                    await self._changed.wait()
            else:
                # The deadline does not cut this short. On a busy event loop it always would.
                ended = self.ended_calls
                await let_other_tasks_start()
                if self.ended_calls == ended and self._may_pause():
                    return True
            if self._now() >= deadline:
                return False

    @contextmanager
    def timeout(self, seconds: float) -> Iterator[None]:
        """Cancel a block after some seconds, which do not pass while the run only waits."""
        with anyio.move_on_after(seconds) as scope:
            self.add_timeout(scope)
            try:
                yield
            finally:
                self.remove_timeout(scope)

    def add_timeout(self, scope: anyio.CancelScope) -> None:
        """Have the deadline of a scope stand still whenever the run only waits."""
        self._timeouts[scope] = scope.deadline
        if self._stopped_at is not None:
            self._timeouts[scope] -= self._now() - self._stopped_at
            scope.deadline = math.inf

    def remove_timeout(self, scope: anyio.CancelScope) -> None:
        del self._timeouts[scope]

    def watch_timeout_clock(self, listener: Callable[[bool], None]) -> Callable[[], None]:
        """Tell `listener` whenever the timeouts stop or go on. Return a function that ends that."""
        self._listeners.append(listener)
        if self._stopped_at is not None:
            listener(True)
        return partial(self._listeners.remove, listener)

    def _may_pause(self) -> bool:
        return not (self._short_waits or self._has_working_calls())

    def _has_working_calls(self) -> bool:
        return self.active_calls > len(self._waiting_calls or ())

    def _note_change(self) -> None:
        self._update_timeouts()
        if self._may_pause():
            self._changed.notify()

    def _update_timeouts(self) -> None:
        should_stand_still = self._timeout_holds or (
            self._short_waits and not self._has_working_calls()
        )
        if should_stand_still and self._stopped_at is None:
            self._stopped_at = self._now()
            for scope in self._timeouts:
                self._timeouts[scope], scope.deadline = scope.deadline, math.inf
            for listener in self._listeners:
                listener(True)
        elif self._stopped_at is not None and not should_stand_still:
            seconds, self._stopped_at = self._now() - self._stopped_at, None
            self.time_stood_still += seconds
            for scope, deadline in self._timeouts.items():
                scope.deadline = deadline + seconds
            for listener in self._listeners:
                listener(False)
