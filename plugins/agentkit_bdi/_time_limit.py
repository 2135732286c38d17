"""The agent's timeout, as it applies to a top-level goal."""

import contextvars
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

import anyio


class TimeLimit:
    """How long a goal may work. Its clock can be stopped, which a run's own timeout cannot.

    Args:
        seconds: The limit, or None if there is none.
        is_default: The user did not choose this limit, so any limit that they did give outranks it.
    """

    __slots__ = (
        "_due",
        "_has_been_renewed",
        "_is_default",
        "_left",
        "_scope",
        "_started_at",
        "_stops",
        "seconds",
    )

    def __init__(self, seconds: float | None, *, is_default: bool) -> None:
        self.seconds = seconds
        self._is_default = is_default
        self._left = math.inf if seconds is None else seconds
        self._started_at = 0.0
        self._has_been_renewed = False
        self._stops = 1  # How many reasons there are for the clock to stand still.
        self._scope: anyio.CancelScope | None = None
        self._due = math.inf

    @property
    def has_run_out(self) -> bool:
        """Whether the time was up when the limit was last enforced."""
        return self._has_been_renewed or self._left <= 0

    def enforce(self, scope: anyio.CancelScope, due: float) -> None:
        """Run the clock, and cancel the entered `scope` when the time is up, or sooner at `due`."""
        self._scope, self._due = scope, due
        self.start_clock()

    def stop_enforcing(self) -> None:
        self._scope = None
        self.stop_clock()

    def allow_cleanup(self) -> None:
        """If the time has run out, give a clean-up as long again. `has_run_out` stays true."""
        if self._left <= 0 and self.seconds is not None:
            self._left, self._has_been_renewed = self.seconds, True

    def stop_clock(self) -> None:
        """Stop the clock until `start_clock` has been called as often as this."""
        self._stops += 1
        if self._stops == 1 and self.seconds is not None:
            self._left = self._started_at + self._left - anyio.current_time()
            if self._scope is not None:
                self._scope.deadline = self._due

    def start_clock(self) -> None:
        self._stops -= 1
        deadline = self._due
        if not self._stops and self.seconds is not None:
            self._started_at = anyio.current_time()
            deadline = min(deadline, self._started_at + self._left)
        if self._scope is not None:
            # asyncio keeps cancelled timers for a while, with the context in which they were set.
            # In the calling code's context, that would keep the whole run in memory.
            contextvars.Context().run(setattr, self._scope, "deadline", deadline)

    def set_stopped(self, is_stopped: bool) -> None:
        (self.stop_clock if is_stopped else self.start_clock)()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop_clock()
        try:
            yield
        finally:
            self.start_clock()

    def outranked_by(self, own_limit: float | timedelta | None) -> AbstractContextManager[None]:
        """Stop the clock of a default limit during work that has been given a limit of its own."""
        return self.stopped() if self._is_default and own_limit else nullcontext()
