"""The workers that a coordinator knows, how much room each has, and the tasks that wait for room.

A task gets its turn to be auctioned only when a worker that might take it has room. Otherwise
every waiting task would be announced again whenever one finished. Nothing that is done for each
task looks at every worker, so a large net costs no more than a small one.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count, islice
from typing import Any

import anyio

from agentkit import Capability
from agentkit.plugin import Signal
from agentkit_contractnet._options import AuctionConfig
from agentkit_contractnet._workload import Assignment, Workload

# If more answers were awaited at once, they would queue up and miss their windows.
_MAX_AWAITED_ANSWERS = 1000
_MIN_AUCTIONS_AT_ONCE = 4
_MAX_AUCTIONS_AT_ONCE = 32  # This applies with `max_bidders`, and to bidders of unknown room.


@dataclass(slots=True)
class Member:
    """A `Worker` that has joined. A hand-written worker never becomes a member."""

    concurrency: int
    capabilities: list[Capability]
    is_full: bool = False
    """It said that it is busy, and will say when it has room again."""
    silent_since: float | None = None
    line: list[int] = field(default_factory=list)
    """A heap of the tickets of the tasks that wait for this worker in particular."""
    promised: int = 0
    """How many tasks from `line` are being auctioned because this worker had room."""


@dataclass(slots=True)
class Turn:
    """A task's place in line, and then its right to hold an auction."""

    wanted: set[str] | None
    """The workers that it waits for, or None if any will do."""
    given: anyio.Event = field(default_factory=anyio.Event)
    member: Member | None = None
    """The worker whose room it was promised."""


class Roster:
    """Keeps track of a coordinator's workers, and decides when a task may be auctioned."""

    def __init__(self, config: AuctionConfig) -> None:
        self.capabilities: dict[str, Capability] = {}
        """What the members offer. Of two offers with one name, this has the cheaper."""
        self.last_joined_at = 0
        self.changed = Signal()
        """Notified when a worker joins, is heard from again, or says that it is busy."""
        self._config = config
        self._ticks = count(1)
        self._members: dict[str, Member] = {}
        self._workloads: defaultdict[str, Workload] = defaultdict(Workload)
        # In these two, the worker that was asked to bid longest ago comes first.
        self._rotation: OrderedDict[str, None] = OrderedDict()
        self._room: OrderedDict[str, int] = OrderedDict()  # It has only the members with room.
        self._total_room = 0
        # Waiting tasks are known by their tickets. A heap may still hold a ticket that has left.
        self._waiting: dict[int, Turn] = {}
        self._waiting_for_some: dict[int, set[str]] = {}
        self._line_for_room: list[int] = []
        self._line_for_bids: list[int] = []
        self._auctions = 0

    def tick(self) -> int:
        """Return a number that is higher than any before. It serves as a time and as a ticket."""
        return next(self._ticks)

    # Members

    @property
    def members(self) -> Mapping[str, Member]:
        return self._members

    def allows(self, worker: str) -> bool:
        return self._config.workers is None or worker in self._config.workers

    def listed_non_members(self) -> frozenset[str]:
        """Return the names in `workers=` that are hand-written, or have not been started."""
        listed = self._config.workers
        if listed is None or len(listed) == len(self._members):
            return frozenset()
        return listed.difference(self._members)

    def join(self, worker: str, card: dict[str, Any]) -> None:
        capabilities = [Capability(**each) for each in card["capabilities"]]
        concurrency = max(1, int(card["concurrency"]))
        if not self.allows(worker):
            return
        if (member := self._members.get(worker)) is None:
            member = self._members[worker] = Member(concurrency, [])
            self._rotation[worker] = None
            self.last_joined_at = self.tick()
        member.concurrency = concurrency
        if member.capabilities != capabilities:
            member.capabilities = capabilities
            self._collect_capabilities()
        self._offer_to_waiting_tasks(worker, member)

    def remove(self, worker: str) -> None:
        if (member := self._members.pop(worker, None)) is None:
            return
        del self._rotation[worker]
        self._workloads[worker].drop_queued()
        for ticket in member.line:
            if self._waiting_for_some.pop(ticket, None) is not None:
                heappush(self._line_for_room, ticket)
        if member.capabilities:
            self._collect_capabilities()
        self._update(worker)

    def note_heard(self, worker: str, *, is_full: bool) -> None:
        if (member := self._members.get(worker)) is None:
            return
        if member.silent_since is not None:
            self._offer_to_waiting_tasks(worker, member)
        if member.is_full != is_full:
            member.is_full = is_full
            self._update(worker)
            if is_full:
                self.changed.notify()

    def note_silent(self, worker: str) -> None:
        """Note that a member has let a window pass without answering."""
        if (member := self._members.get(worker)) is not None and member.silent_since is None:
            member.silent_since = anyio.current_time()

    def silence_of(self, worker: str) -> float | None:
        """Return the seconds since a member fell silent, or None if it has not."""
        if (member := self._members.get(worker)) is None or member.silent_since is None:
            return None
        return anyio.current_time() - member.silent_since

    async def recheck_full_workers(self) -> None:
        """Now and then, forget who said they were busy. They may have died, or gone unheard."""
        while True:
            while not any(member.is_full for member in self._members.values()):
                await self.changed.wait()
            await anyio.sleep(self._config.lease / 3)
            for worker, member in self._members.items():
                member.is_full = False
                self._update(worker)

    def has_room(self, worker: str) -> bool:
        """A hand-written worker counts as having room whenever it bids."""
        return worker in self._room or worker not in self._members

    def next_bidders(
        self, limit: int, is_suitable: Callable[[str], bool], *, busy_too: bool
    ) -> tuple[list[str], bool]:
        """Take the suitable members whose turn it is to be asked, and say if there are more."""
        candidates = filter(is_suitable, self._rotation if busy_too else self._room)
        found = list(islice(candidates, limit + 1))
        for worker in found[:limit]:
            self._rotation.move_to_end(worker)
            if worker in self._room:
                self._room.move_to_end(worker)
        return found[:limit], len(found) > limit

    def _collect_capabilities(self) -> None:
        offers = [each for member in self._members.values() for each in member.capabilities]
        self.capabilities = {each.name: each for each in sorted(offers, key=lambda c: -c.cost)}

    # Assignments

    def workload_of(self, worker: str) -> Workload:
        """Return a worker's workload. One that is idle and not a member gets a temporary one."""
        return self._workloads.get(worker) or Workload()

    def reserve(self, assignment: Assignment) -> None:
        """Count a task in its worker's load. The caller must `release` it in the end."""
        self._workloads[assignment.worker].add(self.tick())
        self._update(assignment.worker)

    def confirm(self, assignment: Assignment, *, queue: bool) -> None:
        """Start a reserved assignment. With `queue`, it first waits until the worker has room."""
        workload = self._workloads[assignment.worker]
        if queue and assignment.worker in self._members:
            workload.enqueue(assignment, self.tick())
            self._update(assignment.worker)
        else:
            workload.start(assignment, self.tick())

    def note_begun(self, worker: str, task_id: str) -> None:
        if (workload := self._workloads.get(worker)) is not None:
            workload.note_begun(task_id, self.tick())

    def release(self, assignment: Assignment) -> None:
        self._workloads[assignment.worker].remove(assignment)
        self._update(assignment.worker)

    def _update(self, worker: str) -> None:
        """Work out a worker's room again, and pass it on to the tasks that wait."""
        member, workload, room = self._members.get(worker), self._workloads[worker], 0
        if member is not None:
            workload.start_queued(member.concurrency, self.tick())
            room = 0 if member.is_full else max(0, member.concurrency - workload.load)
        elif not workload.load:
            del self._workloads[worker]
        self._total_room += room - self._room.get(worker, 0)
        if room:
            self._room[worker] = room
        else:
            self._room.pop(worker, None)
        self._give_turns([worker])

    # Turns

    async def wait_for_turn(
        self, ticket: int, wanted: set[str] | None, *, needs_room: bool
    ) -> Turn:
        """Wait until a task may be auctioned. The caller must pass the turn to `end_turn`.

        Args:
            ticket: The task's place in line. The lowest goes first.
            wanted: The workers to wait for, or None for any.
            needs_room: With `wanted` None, whether some worker must have room.
        """
        if wanted is not None and not wanted <= self._members.keys():
            wanted = None
        turn = self._waiting[ticket] = Turn(wanted)
        if wanted is None:
            heappush(self._line_for_room if needs_room else self._line_for_bids, ticket)
        elif wanted:
            self._waiting_for_some[ticket] = wanted
            for worker in wanted:
                heappush(self._members[worker].line, ticket)
        else:
            self._give_turn(ticket)  # There is nobody to wait for.
        self._give_turns(wanted or ())
        try:
            if not turn.given.is_set():
                await turn.given.wait()
        except BaseException:
            self._waiting_for_some.pop(ticket, None)
            if self._waiting.pop(ticket, None) is None:
                self.end_turn(turn)
            raise
        return turn

    def end_turn(self, turn: Turn) -> None:
        self._auctions -= 1
        if turn.member is not None:
            turn.member.promised -= 1
        self._give_turns(turn.wanted or ())

    def _give_turns(self, workers: Iterable[str]) -> None:
        """Serve the lines of these workers, and then the tasks that any worker may take."""
        if not self._waiting:
            return
        for worker in workers:
            member = self._members.get(worker)
            while member and member.line and self._room.get(worker, 0) > member.promised:
                if worker in self._waiting_for_some.get(ticket := heappop(member.line), ()):
                    self._waiting[ticket].member = member
                    member.promised += 1
                    self._give_turn(ticket)
        limit = self._max_auctions()
        limit_by_room = min(limit, self._total_room)
        if len(self._members) < max(1, len(self._config.workers or ())):
            limit_by_room = max(limit_by_room, _MAX_AUCTIONS_AT_ONCE)
        for line, at_once in (self._line_for_room, limit_by_room), (self._line_for_bids, limit):
            while line and self._auctions < at_once:
                if (ticket := heappop(line)) in self._waiting:
                    self._give_turn(ticket)

    def _max_auctions(self) -> int:
        bidders, max_bidders = len(self._members) or 1, self._config.max_bidders
        limit = _MAX_AWAITED_ANSWERS // min(bidders, max_bidders or bidders)
        if max_bidders is not None:
            limit = min(limit, _MAX_AUCTIONS_AT_ONCE)
        return max(limit, _MIN_AUCTIONS_AT_ONCE)

    def _give_turn(self, ticket: int) -> None:
        self._auctions += 1
        self._waiting_for_some.pop(ticket, None)
        self._waiting.pop(ticket).given.set()

    def _offer_to_waiting_tasks(self, worker: str, member: Member) -> None:
        """A worker that is new, or back, may be able to do the tasks that wait for others."""
        member.is_full, member.silent_since = False, None
        member.line = sorted(self._waiting_for_some)
        for wanted in self._waiting_for_some.values():
            wanted.add(worker)
        self.changed.notify()
        self._update(worker)
