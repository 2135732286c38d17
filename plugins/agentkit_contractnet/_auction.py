"""From a task's announcement to its winner."""

import logging
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskStatus

from agentkit import BaseAgent, BusError, Delete, Message, NoRoute, StoreError, Task
from agentkit.plugin import Signal
from agentkit_contractnet._allocation import Allocation, Bid, allocate
from agentkit_contractnet._roster import Roster
from agentkit_contractnet._wire import PROTOCOL, Wire, keyed, post

log = logging.getLogger("agentkit")
_COMEBACK = 2.0  # seconds for a coordinator to get its name or its bus back, or another to take it


class NoWorker(NoRoute):
    """No worker of the net will take the task."""


@dataclass(slots=True)
class Lot:
    """A task to be auctioned."""

    id: str
    task: Task[Any]
    barred: Collection[str]
    strangers: bool
    """Whether a hand-written participant may win it."""
    patient: bool
    """Whether it waits for a worker to join, rather than fail, while the net is unsettled."""


@dataclass(slots=True)
class _Round:
    lot: Lot
    missing: set[str]
    bids: dict[str, tuple[float, bool]] = field(default_factory=dict)  # and if by a `Worker`
    busy: set[str] = field(default_factory=set)
    eager: bool = False
    changed: Signal = field(default_factory=Signal)


class Auctioneer:
    def __init__(
        self,
        agent: BaseAgent[Any],
        wire: Wire,
        roster: Roster,
        allocation: Allocation,
        window: float,
        lease: float,
    ) -> None:
        self._agent, self._wire, self._roster = agent, wire, roster
        self._allocation, self._window, self._lease = allocation, window, lease
        self._rounds: dict[str, _Round] = {}
        self._settled_at = 0.0
        self._sales: set[anyio.CancelScope] | None = None  # None while no answer would be heard
        self._opened = Signal()

    async def preside(self, task_status: TaskStatus[None]) -> None:
        """Let auctions be held until this is cancelled, as the coordinator's subscriptions are."""
        sales = self._sales = set()
        self._opened.notify()
        try:
            task_status.started()
            await anyio.sleep_forever()
        finally:
            self._sales = None
            for sale in sales:  # or the workers would seem silent, and be buried
                sale.cancel()

    def unsettle(self) -> None:
        """The net has just begun or lost a worker, so others may be about to join."""
        self._settled_at = anyio.current_time() + self._lease

    async def sell(self, lot: Lot) -> dict[str, Any]:
        """The award, as JSON data. Its worker's load is raised, and the caller must lower it.

        If this instance no longer leads the net, the award has `deposed` and no worker.
        """
        while True:
            if self._sales is None:
                with anyio.move_on_after(_COMEBACK):
                    await self._opened.wait()
            if (sales := self._sales) is None:
                break
            with anyio.CancelScope() as sale:
                sales.add(sale)
                try:
                    return await self._auction(lot)
                finally:
                    sales.remove(sale)
        if self._agent.state == "stopped":
            raise NoWorker(f"Coordinator {self._wire.net!r} has no workers, as it is not started.")
        return {"deposed": True, "reason": "another instance leads the net"}

    async def hear(self, message: Message) -> list[str]:
        """Take in a claim or a refusal. It returns the ids of the tasks claimed too late."""
        worker, late = message.sender, []
        ours, bids = message.protocol == PROTOCOL, message.performative == "inform"
        for task_id, answer in keyed(message, f"{self._wire.claim}{worker}."):
            answer = answer if isinstance(answer, dict) else {}
            busy = not bids and answer.get("reason") == "busy"
            if ours and worker not in self._roster.members and "concurrency" in answer:
                self._roster.join(
                    worker, {"concurrency": answer["concurrency"], "capabilities": []}
                )
                if self._roster.allows(worker):  # it was given up for dead
                    await self.call_roll()
            self._roster.heard(worker, full=busy)
            if (round := self._rounds.get(task_id)) is None:
                late += [task_id] if bids else []
                continue
            value = answer.get("bid", 0)
            if self._fits(round.lot, worker) and (ours or round.lot.strangers):
                if bids and isinstance(value, int | float) and math.isfinite(value):
                    round.bids[worker] = value, ours
                elif busy:
                    round.busy.add(worker)
            round.missing.discard(worker)
            round.changed.notify()
        return late

    async def turn_away(self, worker: str, ours: bool, task_id: str, owner: str | None) -> None:
        content = {self._wire.grant + task_id: owner, "reason": "late"}
        notice = Message("failure", sender=self._wire.net, content=content, protocol=PROTOCOL)
        with suppress(BusError):
            await self._agent.runtime.bus.send(
                self._wire.address(worker) if ours else worker, notice
            )

    async def call_roll(self) -> None:
        """Have every worker say what it can do."""
        await post(self._agent, self._wire.net, self._wire.tasks, "confirm", {"roll_call": True})

    def dismiss(self, worker: str) -> None:
        if worker in self._roster.members:
            self.unsettle()
        self._roster.forget(worker)
        for round in self._rounds.values():
            round.missing.discard(worker)
            round.bids.pop(worker, None)
            round.changed.notify()

    async def bury(self, worker: str) -> None:
        """`dismiss` a worker that did not say goodbye."""
        self.dismiss(worker)
        with suppress(StoreError):
            await self._agent.runtime.store.commit([Delete(self._wire.roster_key(worker))])

    async def _auction(self, lot: Lot) -> dict[str, Any]:
        roster, ticket = self._roster, self._roster.ticket()
        wanted = {w for w in roster.members if self._fits(lot, w)} if lot.barred else None
        while True:
            turn = await roster.wait_for_turn(ticket, wanted)
            known = {*roster.members, *(roster.listed or ())}
            round = self._rounds[lot.id] = _Round(lot, {w for w in known if self._fits(lot, w)})
            round.eager = self._allocation == "first-claim"
            try:
                await self._collect(round, anybody=not known)
                if bids := self._usable(round):
                    bid, reason = allocate(self._allocation, lot.task, bids, roster.last_won)
                    roster.take(bid.worker)
                    ours = round.bids[bid.worker][1]
                    return {"worker": bid.worker, "ours": ours, "reason": reason}
            except BaseException:
                with anyio.move_on_after(1, shield=True):
                    await self._call_off(round)
                raise
            finally:
                del self._rounds[lot.id]
                roster.end_turn(turn)
            await self._call_off(round)
            if wanted := round.busy | round.bids.keys():
                continue
            if not lot.patient or anyio.current_time() >= self._settled_at:
                asked = sum(self._fits(lot, worker) for worker in roster.members)
                why = f"all {asked} that were asked refused" if asked else "none is available"
                raise NoWorker(f"No worker of {self._wire.net!r} takes the task: {why}.")
            wanted = None
            if roster.members.keys() <= known:
                with anyio.CancelScope(deadline=self._settled_at):
                    await roster.changed.wait()

    async def _collect(self, round: _Round, *, anybody: bool) -> None:
        """Gather answers. With no offer in the window, it waits on for known workers."""
        members, wait = self._roster.members, self._window
        while True:
            await self._announce(round.lot, wait)
            with anyio.move_on_after(wait):
                while not self._decided(round, anybody):
                    await round.changed.wait()
                return
            now = anyio.current_time()
            for worker in round.missing & members.keys():
                if (member := members.get(worker)) is None:
                    continue
                member.silent_since = now if member.silent_since is None else member.silent_since
                if now - member.silent_since >= self._lease:
                    await self.bury(worker)
            round.missing &= members.keys()
            if round.bids or round.busy or not round.missing:
                return
            round.eager, wait = True, max(self._window, self._lease / 10)

    def _decided(self, round: _Round, anybody: bool) -> bool:
        if round.eager and self._usable(round):
            return True
        if anybody or not round.missing:
            return not anybody
        members = self._roster.members
        only_silent = all(
            w in members and members[w].silent_since is not None for w in round.missing
        )
        return only_silent and bool(round.bids or round.busy)

    def _usable(self, round: _Round) -> list[Bid]:
        roster = self._roster
        offers = round.bids.items()
        return [Bid(w, value, roster.loads[w]) for w, (value, _) in offers if roster.room(w)]

    def _fits(self, lot: Lot, worker: str) -> bool:
        """A capability goes to the workers that declare it, or else to those that declare none."""
        roster, wanted = self._roster, lot.task.capability
        if worker in lot.barred or not roster.allows(worker):
            return False
        if wanted is None or (member := roster.members.get(worker)) is None:
            return True
        if wanted not in roster.capabilities:
            return not member.capabilities or self._agent.has_capability(wanted)
        return any(each.name == wanted for each in member.capabilities)

    async def _announce(self, lot: Lot, window: float) -> None:
        task, wire = lot.task, self._wire
        about = {"prompt": task.prompt, "tags": task.tags, "capability": task.capability}
        call = {"task": about, "reply_within": window}
        content = {wire.task + lot.id: task.data, "call": call}
        await post(self._agent, wire.net, wire.tasks, "inform", content)

    async def _call_off(self, round: _Round) -> None:
        if round.bids:
            wire = self._wire
            await post(
                self._agent, wire.net, wire.grants, "inform", {wire.grant + round.lot.id: None}
            )
