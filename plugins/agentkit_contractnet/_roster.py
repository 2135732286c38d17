"""The workers that a coordinator knows, how much room each has, and the tasks that wait for it.

A task is announced only when a worker that might take it has room. Otherwise each finished task
would have every waiting one announced again.
"""

from collections import Counter
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any

import anyio

from agentkit import Capability
from agentkit.plugin import Signal

_ANSWERS = 1000  # awaited at once. More would queue up, and miss their window


@dataclass(slots=True)
class Member:
    concurrency: int
    capabilities: list[Capability]
    full: bool = False
    """It said so, and will say when it has room again."""
    silent_since: float | None = None
    promised: int = 0  # waiting tasks that were woken for its room
    line: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Turn:
    """A task's place in line, and then its right to hold an auction."""

    wanted: set[str] | None  # None: whoever has room
    given: anyio.Event = field(default_factory=anyio.Event)
    member: Member | None = None


class Roster:
    def __init__(self, listed: frozenset[str] | None) -> None:
        self.listed = listed
        self.members: dict[str, Member] = {}
        self.loads: Counter[str] = Counter()
        self.last_won: dict[str, int] = {}
        self.capabilities: dict[str, Capability] = {}
        self.changed = Signal()
        self._waiting: dict[int, Turn] = {}
        self._line: list[int] = []
        self._auctions = 0
        self._tickets = 0

    def allows(self, worker: str) -> bool:
        return self.listed is None or worker in self.listed

    def join(self, worker: str, card: dict[str, Any]) -> None:
        offers = [Capability(**each) for each in card["capabilities"]]
        concurrency = max(1, int(card["concurrency"]))
        if self.allows(worker):
            member = self.members.setdefault(worker, Member(concurrency, offers))
            member.concurrency, member.capabilities = concurrency, offers
            self._recruit(worker, member)
            self._list_capabilities()

    def heard(self, worker: str, *, full: bool) -> None:
        if (member := self.members.get(worker)) is not None:
            freed, member.full = member.full and not full, full
            if member.silent_since is not None:
                self._recruit(worker, member)
            elif freed:
                self.wake()
            elif full:
                self.changed.notify()

    def forget(self, worker: str) -> None:
        if (member := self.members.pop(worker, None)) is not None:
            self.last_won.pop(worker, None)
            for ticket in member.line:
                if (turn := self._waiting.get(ticket)) is not None and turn.wanted is not None:
                    turn.wanted = None
                    heappush(self._line, ticket)
            self._list_capabilities()
            self.wake()

    def room(self, worker: str) -> int:
        """A hand-written participant is no member, and has room whenever it claims."""
        if (member := self.members.get(worker)) is None:
            return 1
        return 0 if member.full else max(0, member.concurrency - self.loads[worker])

    def take(self, worker: str) -> None:
        self.loads[worker] += 1
        self.last_won[worker] = self.ticket()

    def give_back(self, worker: str) -> None:
        self.loads[worker] -= 1
        if not self.loads[worker]:
            del self.loads[worker]
        self.wake()

    def ticket(self) -> int:
        self._tickets += 1
        return self._tickets

    async def wait_for_turn(self, ticket: int, wanted: set[str] | None) -> Turn:
        """Wait until one of the `wanted` workers has room. Pass the turn to `end_turn`."""
        if wanted is not None and not wanted <= self.members.keys():
            wanted = None
        turn = self._waiting[ticket] = Turn(wanted)
        for line in [self._line] if wanted is None else [self.members[n].line for n in wanted]:
            heappush(line, ticket)
        if wanted is not None and not wanted:  # there is nobody to wait for
            self._give(ticket)
        self.wake()
        try:
            if not turn.given.is_set():
                await turn.given.wait()
        except BaseException:
            if self._waiting.pop(ticket, None) is None:
                self.end_turn(turn)
            raise
        return turn

    def end_turn(self, turn: Turn) -> None:
        self._auctions -= 1
        if turn.member is not None:
            turn.member.promised -= 1
        self.wake()

    def wake(self) -> None:
        if not self._waiting:
            return
        free = 0
        for name, member in self.members.items():
            free += (room := self.room(name))
            while member.line and room > member.promised:
                turn = self._waiting.get(ticket := heappop(member.line))
                if turn is not None and turn.wanted and name in turn.wanted:
                    turn.member = member
                    member.promised += 1
                    self._give(ticket)
        free = min(free, max(4, _ANSWERS // (len(self.members) or 1)))
        strangers = not self.members or (self.listed and not self.listed <= self.members.keys())
        while self._line and (free > self._auctions or (strangers and self._auctions < 32)):
            if (ticket := heappop(self._line)) in self._waiting:
                self._give(ticket)

    def _give(self, ticket: int) -> None:
        self._auctions += 1
        self._waiting.pop(ticket).given.set()

    def _recruit(self, worker: str, member: Member) -> None:
        """It may be able to do what waits for others."""
        member.full, member.silent_since, member.line = False, None, []
        for ticket, turn in sorted(self._waiting.items()):
            if turn.wanted is not None:
                turn.wanted.add(worker)
                member.line.append(ticket)
        self.changed.notify()
        self.wake()

    def _list_capabilities(self) -> None:
        offers = [each for member in self.members.values() for each in member.capabilities]
        self.capabilities = {each.name: each for each in sorted(offers, key=lambda c: -c.cost)}
