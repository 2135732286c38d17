"""Decides which top-level goals may act: their order, their number, pre-emption and ticks."""

import logging
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from heapq import heappop, heappush

import anyio
from anyio.lowlevel import checkpoint

from agentkit.plugin import Signal
from agentkit_bdi._goal import Goal, label_of, state_of
from agentkit_bdi._time_limit import TimeLimit

log = logging.getLogger("agentkit")
Select = Callable[[Sequence[Goal]], Goal]


class Slot:
    """A top-level goal's right to act. Its sub-goals share it, so they cannot deadlock each other.

    Args:
        scheduler: Grants the turns. With None, the goal acts whenever it is not suspended.
        goal: The top-level goal.
        is_manual: Each turn is one step, and is granted only in a tick.
        launch: Begins the goal's run when its first turn comes, and returns whether that worked.
    """

    __slots__ = (
        "_between_steps",
        "_changed",
        "_is_clock_stopped",
        "_is_dropped",
        "_is_suspended",
        "_launch",
        "_limit",
        "_scheduler",
        "_turns",
        "_waiters",
        "_working",
        "goal",
        "is_manual",
        "is_preempted",
        "may_act",
    )

    def __init__(
        self,
        scheduler: "Scheduler | None",
        goal: Goal,
        *,
        is_manual: bool = False,
        launch: Callable[[], bool] | None = None,
    ) -> None:
        self.goal = goal
        self.is_manual = is_manual
        self.may_act = scheduler is None
        self.is_preempted = False
        self._scheduler = scheduler
        self._launch = launch
        self._limit: TimeLimit | None = None
        self._is_suspended = self._is_dropped = self._is_clock_stopped = False
        self._turns = 0
        self._working = 1  # The branches of the goal that are not waiting.
        self._between_steps = 0  # The branches that wait for the next tick.
        self._waiters = 0
        self._changed = Signal()

    # For the goal's plans

    @property
    def is_scheduled(self) -> bool:
        return self._scheduler is not None

    @property
    def is_suspended(self) -> bool:
        return self._is_suspended or self.is_preempted

    def begin(self, limit: TimeLimit) -> None:
        """Note that the goal's run has begun. Its clock runs only while it is not held up here."""
        self._launch, self._limit = None, limit

    async def acquire(self) -> None:
        """Wait for a turn. A goal that has been dropped needs none for its clean-ups."""
        await self._wait_until(lambda: self.may_act or self._is_dropped, ask=True)

    async def next_step(self) -> None:
        """Let other work have a turn between two steps."""
        if not self.is_manual or self._is_dropped:
            await checkpoint()
            return
        turn = self._turns
        self._between_steps += 1
        self.remove_branch()
        try:
            await self._wait_until(lambda: self._turns != turn or self._is_dropped, ask=False)
        finally:
            if self._turns == turn:
                self._between_steps -= 1
                self._working += 1

    def add_branches(self, count: int) -> None:
        self._working += count

    def remove_branch(self) -> None:
        """Note that a branch has stopped working. With the last one, the turn ends."""
        self._working -= 1
        if not self._working and self._scheduler is not None:
            self.may_act = False
            self._scheduler.end_turn(self, keep_place=self._between_steps > 0)
            if self._between_steps:
                self._ask_for_turn()

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[None]:
        """Let another goal have the place while a plan waits, since it may wait for that goal."""
        self.remove_branch()
        try:
            yield
        finally:
            self._working += 1
        await self.acquire()

    # For the agenda

    def enqueue(self) -> None:
        self._ask_for_turn()

    def suspend(self) -> None:
        self._is_suspended, self.is_preempted, self.may_act = True, False, False
        self._set_clock_stopped(True)
        if self._scheduler is not None:
            self._scheduler.end_turn(self, keep_place=False)

    def resume(self) -> None:
        self._is_suspended = False
        self._set_clock_stopped(False)
        if self._scheduler is None:
            self.may_act = True
            self._changed.notify()
        elif self._working or self._between_steps:
            self._ask_for_turn()
            self._scheduler.dispatch()

    def drop(self) -> None:
        self._is_dropped = True
        self._set_clock_stopped(False)
        self._changed.notify()

    def close(self) -> None:
        self._launch = self._limit = None
        if self.is_preempted:
            self.is_preempted = False
            state_of(self.goal).clear_suspension()
        if self._scheduler is not None:
            self._scheduler.end_turn(self, keep_place=False)

    # For the scheduler

    @property
    def will_confirm(self) -> bool:
        """Whether some code will notice a turn that is granted now, and say so."""
        return self._launch is not None or self._waiters > 0

    def grant_turn(self) -> bool:
        """Let the goal act. Return False if its run could not be started."""
        launch, self._launch = self._launch, None
        if launch is not None and not launch():
            return False
        if self.is_preempted:
            self.is_preempted = False
            state_of(self.goal).resume()
        self.may_act = True
        self._turns += 1
        self._working, self._between_steps = self._working + self._between_steps, 0
        self._set_clock_stopped(False)
        self._changed.notify()
        return True

    def preempt(self, by: Goal) -> None:
        self.may_act, self.is_preempted = False, True
        self._set_clock_stopped(True)
        state_of(self.goal).suspend(f"it was pre-empted by {label_of(by)!r}")

    def _ask_for_turn(self) -> None:
        if self._scheduler is not None and not self._is_suspended:
            self._set_clock_stopped(not self._is_dropped)
            self._scheduler.enqueue(self)

    async def _wait_until(self, is_ready: Callable[[], bool], *, ask: bool) -> None:
        self._waiters += 1
        try:
            while not is_ready():
                if ask and self._scheduler is not None:
                    self._ask_for_turn()
                    self._scheduler.dispatch()
                if not is_ready():
                    await self._changed.wait()
        finally:
            self._waiters -= 1
            if self._scheduler is not None:
                self._scheduler.confirm(self)

    def _set_clock_stopped(self, is_stopped: bool) -> None:
        if self._limit is not None and is_stopped != self._is_clock_stopped:
            self._is_clock_stopped = is_stopped
            self._limit.set_stopped(is_stopped)


class Scheduler:
    """Grants turns one at a time, so that goals begin in the same order on any event loop.

    Args:
        limit: How many goals may have a place at once.
        select: Picks the next goal. By default it is the oldest of those with the highest priority.
        preempt: A goal may take the place of one with a lower priority.
    """

    def __init__(self, limit: int | None, select: Select | None, *, preempt: bool) -> None:
        self._limit = math.inf if limit is None else limit
        self._select = select
        self._preempt = preempt
        self._last_ticket = 0
        self._placed: dict[Slot, None] = {}  # The slots that count against the limit.
        self._ready: dict[Slot, int] = {}  # The slots that wait for a turn, with their tickets.
        self._resting: dict[Slot, int] = {}  # The slots that wait for the next tick.
        self._heap: list[tuple[tuple[float, ...], int, Slot]] = []
        self._unconfirmed: Slot | None = None  # It has a turn, and has not noticed yet.
        self._stepping: set[Slot] = set()  # The slots that the current tick waits for.
        self._turn_ended = Signal()

    def enqueue(self, slot: Slot) -> None:
        if slot not in self._ready and slot not in self._resting:
            self._last_ticket += 1
            if slot.is_manual:
                self._resting[slot] = self._last_ticket
            else:
                self._make_ready(slot, self._last_ticket)

    def dispatch(self) -> None:
        """Grant as many turns as possible."""
        while self._unconfirmed is None and (slot := self._choose()) is not None:
            del self._ready[slot]
            will_confirm = slot.will_confirm
            if not slot.grant_turn():
                continue
            if not self._has_room_for(slot):
                self._take_place_of(self._lowest_placed(), slot)
            self._placed[slot] = None
            if will_confirm:
                self._unconfirmed = slot
            if slot.is_manual:
                self._stepping.add(slot)

    def confirm(self, slot: Slot) -> None:
        """Note that a goal has noticed its turn, so that the next turn can be granted."""
        if self._unconfirmed is slot:
            self._unconfirmed = None
            self.dispatch()

    def end_turn(self, slot: Slot, *, keep_place: bool) -> None:
        self._ready.pop(slot, None)
        self._resting.pop(slot, None)
        if not keep_place:
            self._placed.pop(slot, None)
        if self._unconfirmed is slot:
            self._unconfirmed = None
        self._stepping.discard(slot)
        self.dispatch()
        self._turn_ended.notify()

    async def tick(self, timeout: float | None) -> None:
        """Give each manual goal one turn, and wait until those turns have ended."""
        due, self._resting = self._resting, {}
        for slot, ticket in due.items():
            self._make_ready(slot, ticket)
        self.dispatch()
        try:
            with anyio.move_on_after(timeout):
                while self._stepping:
                    await self._turn_ended.wait()
        finally:
            self._stepping.clear()
            self._resting |= {slot: self._ready.pop(slot) for slot in due if slot in self._ready}
            self._heap = [entry for entry in sorted(self._heap) if self._is_current(entry)]

    def _make_ready(self, slot: Slot, ticket: int) -> None:
        self._ready[slot] = ticket
        if self._select is None:
            priority, is_new = -slot.goal.priority, slot not in self._placed
            rank = (
                (priority, is_new, not slot.is_preempted) if self._preempt else (is_new, priority)
            )
            heappush(self._heap, (rank, ticket, slot))

    def _choose(self) -> Slot | None:
        if self._select is not None:
            return self._ask_select(self._select)
        while self._heap and not self._is_current(self._heap[0]):
            heappop(self._heap)
        if self._heap and self._can_go(self._heap[0][2]):
            return heappop(self._heap)[2]
        return None

    def _ask_select(self, select: Select) -> Slot | None:
        slots = {slot.goal: slot for slot in self._ready if self._can_go(slot)}
        if not slots:
            return None
        try:
            return slots[select(list(slots))]
        except Exception:
            log.exception("select= did not return one of its goals, so the oldest goes first")
            return next(iter(slots.values()))

    def _is_current(self, entry: tuple[tuple[float, ...], int, Slot]) -> bool:
        _, ticket, slot = entry
        return self._ready.get(slot) == ticket

    def _has_room_for(self, slot: Slot) -> bool:
        return slot in self._placed or len(self._placed) < self._limit

    def _can_go(self, slot: Slot) -> bool:
        return self._has_room_for(slot) or (
            self._preempt and slot.goal.priority > self._lowest_placed().goal.priority
        )

    def _lowest_placed(self) -> Slot:
        """Of several goals with the lowest priority, return the one that got its place last."""
        return min(reversed(self._placed), key=lambda slot: slot.goal.priority)

    def _take_place_of(self, loser: Slot, winner: Slot) -> None:
        del self._placed[loser]
        self._ready.pop(loser, None)
        self._stepping.discard(loser)
        loser.preempt(winner.goal)
        self.enqueue(loser)
