"""Who acts next: the order of goals, the limit on intentions, and ticks by hand."""

import logging
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from contextvars import ContextVar
from heapq import heappop, heappush

import anyio
from anyio.lowlevel import checkpoint

from agentkit.plugin import Signal, current_context
from agentkit_bdi._goal import Goal

log = logging.getLogger("agentkit")
Select = Callable[[Sequence[Goal]], Goal]
HELD: ContextVar[tuple[tuple["Slot", str], ...]] = ContextVar("agentkit_bdi", default=())
"""The slots of the plans that the calling code is inside, each with the id of its root run."""


class Slot:
    """A top-level goal's right to execute. Its sub-goals share it, so they cannot deadlock."""

    def __init__(self, scheduler: "Scheduler", goal: Goal, *, by_hand: bool) -> None:
        self.scheduler = scheduler
        self.goal = goal
        self.by_hand = by_hand
        self.launch: Callable[[], bool] | None = None  # begins its run, if it has none yet
        self.counted = False  # against the limit
        self.going = False
        self.ticket = 0  # its place in the queue, or 0
        self.turns = 0
        self.working = 1  # branches of the goal that are not waiting
        self.between_steps = 0
        self.changed = Signal()

    async def acquire(self) -> None:
        """Wait for a turn, or until the goal is dropped."""
        while not self.going and not self.goal._dropped:
            self.scheduler.enqueue(self)
            self.scheduler.dispatch()
            if not self.going:
                await self.changed.wait()
        self.scheduler.noticed(self)

    def step_aside(self) -> None:
        """A branch has stopped working. With the last one, others get their turn."""
        self.working -= 1
        if not self.working:
            self.scheduler.release(self, keep=self.between_steps > 0)

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[None]:
        """While a plan waits for another goal's doing, that goal must be able to run."""
        self.step_aside()
        try:
            yield
        finally:
            self.working += 1
        await self.acquire()

    async def next_step(self) -> None:
        if not self.by_hand:
            await checkpoint()
            return
        turn = self.turns
        self.between_steps += 1
        self.step_aside()
        try:
            while self.turns == turn:
                await self.changed.wait()
        finally:
            if self.turns == turn:
                self.between_steps -= 1
                self.working += 1
        self.scheduler.noticed(self)


async def ending(goal: Goal, slot: Slot | None) -> None:
    """Wait until `goal` ends, and lend it the waiting plan's `slot` meanwhile."""
    if not goal.ended:
        async with nullcontext() if slot is None else slot.lent():
            while not goal.ended:
                await goal._signal().wait()


class Scheduler:
    """Grants turns one at a time, so that goals begin in the same order on any event loop."""

    def __init__(self, limit: int | None, select: Select | None) -> None:
        self._select = select
        self._free = math.inf if limit is None else limit
        self._tickets = 0
        self._ready: dict[int, Slot] = {}
        self._resting: dict[int, Slot] = {}  # until the next tick
        self._heap: list[tuple[bool, float, int]] = []
        self._granted: Slot | None = None  # it has yet to notice
        self._stepping: set[Slot] = set()
        self._changed = Signal()

    def held(self) -> Slot | None:
        """The slot of the plan that the calling code is inside, if it is one of this agent's."""
        ctx = current_context()
        inside = (slot for slot, root in HELD.get() if ctx and root == ctx.root_id)
        return next((slot for slot in inside if slot.scheduler is self), None)

    def enqueue(self, slot: Slot) -> None:
        if not slot.ticket:
            slot.ticket = self._tickets = self._tickets + 1
            if slot.by_hand:
                self._resting[slot.ticket] = slot
            else:
                self._admit(slot)

    def dispatch(self) -> None:
        while self._granted is None and (slot := self._choose()) is not None:
            del self._ready[slot.ticket]
            launch, slot.launch, slot.ticket = slot.launch, None, 0
            if launch is not None and not launch():
                continue
            self._free -= not slot.counted
            self._granted, slot.counted, slot.going = slot, True, True
            slot.turns += 1
            slot.working, slot.between_steps = slot.working + slot.between_steps, 0
            if slot.by_hand:
                self._stepping.add(slot)
            slot.changed.notify()

    def noticed(self, slot: Slot) -> None:
        if self._granted is slot:
            self._granted = None
            self.dispatch()

    def release(self, slot: Slot, *, keep: bool = False) -> None:
        """End a slot's turn. With `keep` it still counts, and gets another at the next tick."""
        self._ready.pop(slot.ticket, None)
        self._resting.pop(slot.ticket, None)
        slot.ticket, slot.going = 0, False
        if keep:
            self.enqueue(slot)
        else:
            self._free += slot.counted
            slot.counted = False
        if self._granted is slot:
            self._granted = None
        self._stepping.discard(slot)
        self.dispatch()
        self._changed.notify()

    async def tick(self, timeout: float | None) -> None:
        due, self._resting = self._resting, {}
        for slot in due.values():
            self._admit(slot)
        self.dispatch()
        try:
            with anyio.move_on_after(timeout):
                while self._stepping:
                    await self._changed.wait()
        finally:
            self._stepping.clear()
            self._resting |= {t: self._ready.pop(t) for t in due if t in self._ready}
            self._heap = [entry for entry in sorted(self._heap) if entry[2] in self._ready]

    def _admit(self, slot: Slot) -> None:
        self._ready[slot.ticket] = slot
        if self._select is None:
            heappush(self._heap, (not slot.counted, -slot.goal.priority, slot.ticket))

    def _choose(self) -> Slot | None:
        if self._select is None:
            while self._heap and (self._free > 0 or not self._heap[0][0]):
                if (slot := self._ready.get(heappop(self._heap)[2])) is not None:
                    return slot
            return None
        slots = {s.goal: s for s in self._ready.values() if s.counted or self._free > 0}
        if not slots:
            return None
        try:
            return slots[self._select(list(slots))]
        except Exception:
            log.exception("select= did not return one of its goals, so the oldest goes first")
            return next(iter(slots.values()))
