"""Two small tools for waiting, which cost nothing while no task waits."""

from collections import deque
from typing import Generic, TypeVar

import anyio

T = TypeVar("T")


class Signal:
    """Wakes the tasks that are waiting for a change.

    Unlike an event, a signal can be used again and again. It can be created outside an event
    loop, and used on one loop after another. It does not remember a notification, so check your
    condition in a loop: `while not ready(): await signal.wait()`.
    """

    __slots__ = ("_event", "_waiters")

    def __init__(self) -> None:
        self._event: anyio.Event | None = None
        self._waiters = 0

    def notify(self) -> None:
        """Wake every task that is waiting now."""
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        """Wait until the next call of `notify`."""
        if self._event is None:
            self._event = anyio.Event()
        self._waiters += 1
        try:
            await self._event.wait()
        finally:
            self._waiters -= 1
            if not self._waiters:
                # An event belongs to one event loop, and the next waiter may be on another.
                self._event = None


class UnboundedQueue(Generic[T]):
    """A queue without a size limit, so adding an item never waits."""

    __slots__ = ("_arrival", "items")

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self._arrival = Signal()

    def put(self, item: T) -> None:
        """Add an item to the end of the queue."""
        self.items.append(item)
        self._arrival.notify()

    async def get(self) -> T:
        """Remove and return the oldest item, waiting for one if the queue is empty."""
        while not self.items:
            await self._arrival.wait()
        return self.items.popleft()
