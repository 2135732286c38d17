"""The tasks that a coordinator has given to one worker."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Literal

import anyio

from agentkit.plugin import Signal


@dataclass(slots=True, eq=False)
class Assignment:
    """One task's claim on a worker. Only its `Workload` changes it.

    It is `reserved` while the auction checks the winning bid, `queued` while it waits for the
    worker to have room, and `running` once it may be sent. It is `dropped` if the worker left
    while it was queued.
    """

    worker: str
    task_id: str
    bid_varies: bool = False
    """The worker's bids may depend on its load, so it will report when it has begun the task."""
    state: Literal["reserved", "queued", "running", "dropped"] = "reserved"
    dequeued: anyio.Event | None = None


class Workload:
    """One worker's assignments. Times are ticks of the roster's counter."""

    def __init__(self) -> None:
        self.load = 0
        """The number of assignments, in any state."""
        self.last_won = 0
        self.rebidding = anyio.Lock(fast_acquire=True)
        """Held by the auction that is asking this worker to bid again."""
        self._running = 0
        self._queue: OrderedDict[Assignment, None] = OrderedDict()
        self._not_begun: set[str] = set()
        self._begun = Signal()
        self._changed_at = 0

    def add(self, now: int) -> None:
        self.load += 1
        self.last_won = now

    def start(self, assignment: Assignment, now: int) -> None:
        """Let an assignment be sent to the worker."""
        assignment.state = "running"
        self._running += 1
        self._changed_at = now
        if assignment.bid_varies:
            self._not_begun.add(assignment.task_id)

    def enqueue(self, assignment: Assignment, now: int) -> None:
        assignment.state, assignment.dequeued = "queued", anyio.Event()
        self._queue[assignment] = None
        self._changed_at = now

    def start_queued(self, concurrency: int, now: int) -> None:
        """Start the oldest queued assignments, as far as the worker has room."""
        while self._queue and self._running < concurrency:
            self.start(self._dequeue(), now)

    def drop_queued(self) -> None:
        while self._queue:
            self._dequeue().state = "dropped"

    def remove(self, assignment: Assignment) -> None:
        self.load -= 1
        self._queue.pop(assignment, None)
        if assignment.state == "running":
            self._running -= 1
            self._not_begun.discard(assignment.task_id)
            self._begun.notify()

    def note_begun(self, task_id: str, now: int) -> None:
        self._changed_at = now
        self._not_begun.discard(task_id)
        self._begun.notify()

    def has_changed_since(self, time: int) -> bool:
        """Return whether there is an award that a bid asked for at `time` could not allow for."""
        return bool(self._not_begun) or self._changed_at > time

    async def wait_until_begun(self, timeout: float) -> None:
        """Wait until the worker has begun all that it was sent. Its report may have been lost."""
        with anyio.move_on_after(timeout):
            while self._not_begun:
                await self._begun.wait()
        self._not_begun.clear()

    def _dequeue(self) -> Assignment:
        assignment, _ = self._queue.popitem(last=False)
        if assignment.dequeued is not None:
            assignment.dequeued.set()
        return assignment
