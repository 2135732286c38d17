"""Background work that looks at the store from time to time."""

import logging
import math
from collections.abc import Awaitable, Callable

import anyio

from agentkit._runs._background import CURRENT_CONTEXT, BackgroundTasks
from agentkit._values._signal import Signal

log = logging.getLogger("agentkit")
POLL_INTERVAL = 0.5
"""Seconds after which a process notices what another one has stored."""


class Poller:
    """Calls a function again and again.

    Args:
        tasks: The runtime's background tasks. A look that `wake` asks for counts as work there.
        what: What the function looks for, for a log message.
        look: Does the work, and returns the seconds until it should be called again.
    """

    def __init__(
        self, tasks: BackgroundTasks, what: str, look: Callable[[], Awaitable[float]]
    ) -> None:
        self._tasks = tasks
        self._what = what
        self._look = look
        self._is_running = self._is_wanted = self._is_failing = False
        self._woken = Signal()

    def wake(self) -> None:
        """Have the function called as soon as possible."""
        if self._is_running and not self._is_wanted:
            self._is_wanted = True
            self._tasks.begin_work()
            self._woken.notify()

    def start(self) -> None:
        """Begin to poll after the first `wake`, and go on until the runtime closes."""
        if self._tasks.group is not None:
            self._is_running = True
            self._tasks.group.start_soon(self._run)

    async def _run(self) -> None:
        CURRENT_CONTEXT.set(None)
        delay = math.inf
        try:
            while True:
                if not self._is_wanted:
                    with anyio.move_on_after(delay):
                        await self._woken.wait()
                was_wanted, self._is_wanted = self._is_wanted, False
                try:
                    delay = await self._look_once()
                finally:
                    if was_wanted:
                        self._tasks.end_work()
        finally:
            self._is_running = False
            if self._is_wanted:
                self._is_wanted = False
                self._tasks.end_work()

    async def _look_once(self) -> float:
        try:
            delay = await self._look()
        except Exception as error:
            if not self._is_failing:
                log.warning("Could not look for %s, and will keep trying: %r", self._what, error)
            self._is_failing = True
            return POLL_INTERVAL
        self._is_failing = False
        return delay
