"""The auction of a task: calling for bids, collecting them, and choosing the winner."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
from anyio.abc import TaskStatus

from agentkit import BaseAgent, Delete, Message, NoRoute, StoreError, Task
from agentkit.plugin import Signal
from agentkit_contractnet._allocation import Bid, allocate
from agentkit_contractnet._options import AuctionConfig
from agentkit_contractnet._protocol import (
    PROTOCOL,
    NetNames,
    net_message,
    publish,
    send,
    task_items,
)
from agentkit_contractnet._recent import RecentItems
from agentkit_contractnet._roster import Roster
from agentkit_contractnet._workload import Assignment

_SECONDS_TO_REGAIN_LEAD = 2.0


# A stored error names its module, so this class must stay in this file.
class NoWorker(NoRoute):
    """No worker will take the task: all of them refused it, or none is available."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Lot:
    """A task that is to be auctioned, with the conditions of its auction."""

    task_id: str
    task: Task[Any]
    barred: Collection[str]
    """The workers that may not win it."""
    failed: Collection[str]
    """The workers that have failed at it. They may win it only if no other worker will take it."""
    allows_hand_written: bool
    waits_for_workers: bool
    """If nobody takes it while workers may still be joining, it waits for them."""
    waits_for_winner: bool
    """Busy workers may bid for it."""


@dataclass(frozen=True, slots=True)
class Offer:
    """What a worker said in its bid."""

    value: float
    is_hand_written: bool
    varies: bool
    """The worker might bid differently after it has won another task."""
    output_type: Any


@dataclass(frozen=True, slots=True)
class Sale:
    """The outcome of an auction that has a winner."""

    assignment: Assignment
    offer: Offer
    reason: str
    bidders: Collection[str] | None
    """The workers to tell of the award, or None if it is to be published."""
    bids: Sequence[Bid]


@dataclass(slots=True)
class _Round:
    """One call for bids. With `max_bidders`, it asks one group of workers after another."""

    lot: Lot
    opened_at: int
    refused: set[str]
    by_invitation: bool
    """The members are asked through their mailboxes, and not all at once on the topic."""
    is_open_call: bool = False
    """No worker is known, so the round waits its whole window for anybody who may answer."""
    used_topic: bool = False
    has_more_to_ask: bool = False
    takes_first_bid: bool = False
    asked_at: dict[str, int] = field(default_factory=dict)  # Only for those asked by mailbox.
    awaited: set[str] = field(default_factory=set)
    offers: dict[str, Offer] = field(default_factory=dict)
    bidders: set[str] = field(default_factory=set)  # This includes those whose bids do not count.
    busy: set[str] = field(default_factory=set)
    changed: Signal = field(default_factory=Signal)


class Auctioneer:
    """Holds the auctions of one coordinator."""

    def __init__(
        self, coordinator: BaseAgent[Any], config: AuctionConfig, names: NetNames, roster: Roster
    ) -> None:
        self._coordinator = coordinator
        self._config = config
        self._names = names
        self._roster = roster
        self._rounds: dict[str, _Round] = {}
        self._auctions: set[anyio.CancelScope] | None = None  # None while it cannot hear bids.
        self._opened = Signal()
        self._expects_workers_until = 0.0
        self._lost: RecentItems[None] = RecentItems()
        self._next_search_for_lost = 0.0
        self._last_left_at = 0

    async def stay_open(self, task_status: TaskStatus[None]) -> None:
        """Allow auctions until this is cancelled, along with the coordinator's subscriptions."""
        auctions = self._auctions = set()
        self._expect_workers()
        self._opened.notify()
        try:
            task_status.started()
            await anyio.sleep_forever()
        finally:
            self._auctions = None
            for auction in auctions:  # Otherwise the workers would seem silent, and be dropped.
                auction.cancel()

    # Auctions

    async def sell(self, lot: Lot) -> Sale | None:
        """Auction a task. The caller must release the sale's assignment in the end.

        Returns:
            The sale, or None if another instance of the coordinator now leads the net.

        Raises:
            NoWorker: No worker takes the task.
        """
        while True:
            if self._auctions is None:
                with anyio.move_on_after(_SECONDS_TO_REGAIN_LEAD):
                    await self._opened.wait()
            if (auctions := self._auctions) is None:
                break
            with anyio.CancelScope() as auction:
                auctions.add(auction)
                try:
                    return await self._auction(lot)
                finally:
                    auctions.remove(auction)
        if self._coordinator.state == "stopped":
            raise not_started(self._names.net)
        return None

    async def _auction(self, lot: Lot) -> Sale:
        """Find a winner, turning to the workers that failed and then to those who may yet join."""
        roster, ticket = self._roster, self._roster.tick()
        preferred = replace(lot, barred={*lot.barred, *lot.failed}) if lot.failed else lot
        while True:
            await self._search_for_lost_workers()
            began_at = roster.tick()
            sale = await self._hold_rounds(preferred, ticket)
            if sale is None and any(worker in roster.members for worker in lot.failed):
                sale = await self._hold_rounds(lot, ticket)
            if sale is not None:
                return sale
            if self._last_left_at > began_at:
                continue  # The bid of a worker with the same name may have been thrown away.
            if not lot.waits_for_workers or anyio.current_time() >= self._expects_workers_until:
                raise self._no_worker(lot)
            if roster.last_joined_at < began_at:
                with anyio.CancelScope(deadline=self._expects_workers_until):
                    await roster.changed.wait()

    async def _hold_rounds(self, lot: Lot, ticket: int) -> Sale | None:
        """Hold rounds until there is a winner, or no worker is left that might take the task."""
        roster = self._roster
        refused: set[str] = set()
        wanted = self._eligible_members(lot) if lot.barred and not lot.waits_for_winner else None
        needs_room = not lot.waits_for_winner
        while True:
            turn = await roster.wait_for_turn(ticket, wanted, needs_room=needs_room)
            by_invitation = self._config.max_bidders is not None and bool(roster.members)
            round = self._rounds[lot.task_id] = _Round(lot, roster.tick(), refused, by_invitation)
            try:
                if (sale := await self._hold_round(round)) is not None:
                    return sale
            except BaseException:
                with anyio.move_on_after(1, shield=True):
                    await self._withdraw(round)
                raise
            finally:
                del self._rounds[lot.task_id]
                roster.end_turn(turn)
            await self._withdraw(round)
            # A silent worker is worth another round only if no other may take the task later.
            wanted, needs_room = (round.busy | round.offers.keys()) or round.awaited, True
            if by_invitation:  # Those without room were not asked.
                wanted |= self._eligible_members(lot) - refused
            if not wanted:
                return None

    async def _hold_round(self, round: _Round) -> Sale | None:
        roster, lot = self._roster, round.lot
        listed = roster.listed_non_members()
        group = {worker for worker in listed if self._is_eligible(lot, worker)}
        if not round.by_invitation:
            round.is_open_call = not roster.members and not listed
            await self._collect_bids(round, group | self._eligible_members(lot))
            return await self._choose_winner(round)
        while group := group | self._next_bidders(round, self._config.max_bidders or 0):
            await self._collect_bids(round, group)
            if (sale := await self._choose_winner(round)) is not None:
                return sale
            group = set()
        return None

    def _next_bidders(self, round: _Round, limit: int) -> set[str]:
        """Take up to `limit` members to invite, and note in the round whether there are more."""

        def is_suitable(worker: str) -> bool:
            is_new = worker not in round.asked_at and worker not in round.refused
            return is_new and self._is_eligible(round.lot, worker)

        bidders, round.has_more_to_ask = self._roster.next_bidders(
            limit, is_suitable, busy_too=round.lot.waits_for_winner
        )
        round.asked_at.update(dict.fromkeys(bidders, self._roster.tick()))
        return set(bidders)

    def _eligible_members(self, lot: Lot) -> set[str]:
        return {worker for worker in self._roster.members if self._is_eligible(lot, worker)}

    def _is_eligible(self, lot: Lot, worker: str) -> bool:
        """A capability goes to the workers that declare it, or else to those that declare none."""
        roster, needed = self._roster, lot.task.capability
        if worker in lot.barred or not roster.allows(worker):
            return False
        if needed is None or (member := roster.members.get(worker)) is None:
            return True
        if needed not in roster.capabilities:
            return not member.capabilities or self._coordinator.has_capability(needed)
        return any(each.name == needed for each in member.capabilities)

    def _no_worker(self, lot: Lot) -> NoWorker:
        net, capability = self._names.net, lot.task.capability
        if asked := len(self._eligible_members(lot)):
            why = f"all {asked} that were asked refused. Check their bid and can_claim functions"
        elif capability is not None and self._roster.members:
            why = f"none is available for the capability {capability!r}. Start one that has it"
        else:
            why = f"none is available. Start a Worker with net={net!r} on the same bus"
        return NoWorker(f"No worker of {net!r} takes the task: {why}.")

    # Collecting bids

    async def _collect_bids(self, round: _Round, group: set[str]) -> None:
        """Ask a group of workers. If the window closes with no offer, wait on for the members."""
        roster, config, wait = self._roster, self._config, self._config.bid_window
        round.awaited |= group
        round.takes_first_bid = config.allocation == "first-claim"
        while True:
            await self._call_for_bids(round, group, wait)
            with anyio.move_on_after(wait):
                while not self._has_heard_enough(round):
                    await round.changed.wait()
                return
            for worker in list(round.awaited):
                roster.note_silent(worker)
                if (roster.silence_of(worker) or 0) >= config.lease:
                    await self.mark_lost(worker)
            round.awaited &= roster.members.keys()
            if round.offers or round.busy or not round.awaited:
                return
            if round.by_invitation:
                self._next_bidders(round, 0)  # A busy worker may have room by now.
            round.takes_first_bid, wait, group = True, config.patience, round.awaited.copy()

    def _has_heard_enough(self, round: _Round) -> bool:
        if round.takes_first_bid and self._usable_bids(round):
            return True
        if round.is_open_call:
            return False
        # A worker that is already known to be silent is waited for only if there is no other hope.
        for worker in round.awaited:
            if (silence := self._roster.silence_of(worker)) is None:
                return False
            is_overdue = round.has_more_to_ask and silence >= self._config.patience
            if not (round.offers or round.busy or is_overdue):
                return False
        return True

    async def _call_for_bids(self, round: _Round, group: set[str], wait: float) -> None:
        if round.by_invitation:
            await self._invite(round, sorted(group & round.asked_at.keys()), wait)
        if not round.by_invitation or not group <= round.asked_at.keys():
            round.used_topic = True
            call = self._call(round.lot, wait, hand_written_only=round.by_invitation)
            await publish(self._coordinator.runtime.bus, self._names.tasks_topic, call)

    async def _invite(self, round: _Round, workers: list[str], wait: float) -> None:
        bus, call = self._coordinator.runtime.bus, self._call(round.lot, wait)
        for worker in workers:
            if not await send(bus, self._names.mailbox_of(worker), call):
                await self.mark_lost(worker)

    def _call(self, lot: Lot, wait: float, *, hand_written_only: bool = False) -> Message:
        task = lot.task
        about = {"prompt": task.prompt, "tags": task.tags, "capability": task.capability}
        call: dict[str, Any] = {"task": about, "reply_within": wait}
        if lot.waits_for_winner:
            call["queue"] = True
        if hand_written_only:
            call["hand_written_only"] = True
        content = {self._names.task_prefix + lot.task_id: task.data, "call": call}
        return net_message("inform", self._names.net, content)

    async def receive_answers(self, message: Message) -> list[str]:
        """Take in a worker's bids or refusals, and return the ids that it bid for too late."""
        roster, worker, late = self._roster, message.sender, []
        is_hand_written, is_bid = message.protocol != PROTOCOL, message.performative == "inform"
        for task_id, answer in task_items(message, f"{self._names.claim_prefix}{worker}."):
            answer = answer if isinstance(answer, dict) else {}
            is_busy = not is_bid and answer.get("reason") == "busy"
            if not is_hand_written and worker not in roster.members and "concurrency" in answer:
                self.admit(worker, {"concurrency": answer["concurrency"], "capabilities": []})
                if roster.allows(worker):  # It was taken for lost, so its card is needed again.
                    await self.call_roll([worker])
            roster.note_heard(worker, is_full=is_busy)
            if (round := self._rounds.get(task_id)) is None:
                if is_bid:
                    late.append(task_id)
                continue
            if is_bid:
                round.bidders.add(worker)
            lot, value = round.lot, answer.get("bid", 0)
            if self._is_eligible(lot, worker) and (lot.allows_hand_written or not is_hand_written):
                if is_bid and isinstance(value, int | float) and math.isfinite(value):
                    details = {} if is_hand_written else answer
                    varies, output_type = "varies" in details, details.get("output_type")
                    round.offers[worker] = Offer(value, is_hand_written, varies, output_type)
                else:
                    round.offers.pop(worker, None)
                    (round.busy if is_busy else round.refused).add(worker)
            round.awaited.discard(worker)
            round.changed.notify()
        return late

    # Choosing the winner

    def _usable_bids(self, round: _Round) -> list[Bid]:
        roster = self._roster
        return [
            Bid(worker, offer.value, roster.workload_of(worker).load)
            for worker, offer in round.offers.items()
            if round.lot.waits_for_winner or roster.has_room(worker)
        ]

    async def _choose_winner(self, round: _Round) -> Sale | None:
        roster, lot = self._roster, round.lot
        while bids := self._usable_bids(round):
            bid, reason = allocate(
                self._config.allocation, lot.task, bids, lambda w: roster.workload_of(w).last_won
            )
            offer, is_unchanged = round.offers[bid.worker], False
            assignment = Assignment(bid.worker, lot.task_id, bid_varies=offer.varies)
            roster.reserve(assignment)
            try:
                if offer.varies and self._is_stale(round, bid.worker):
                    await self._refresh_bid(round, bid.worker)
                is_unchanged = round.offers.get(bid.worker) == offer
            finally:
                if not is_unchanged:
                    roster.release(assignment)
            if is_unchanged:
                roster.confirm(assignment, queue=lot.waits_for_winner)
                return Sale(assignment, offer, reason, self._bidders_to_tell(round), bids)
        return None

    def _is_stale(self, round: _Round, worker: str) -> bool:
        asked_at = round.asked_at.get(worker, round.opened_at)
        return self._roster.workload_of(worker).has_changed_since(asked_at)

    async def _refresh_bid(self, round: _Round, worker: str) -> None:
        """Ask a worker to bid again, once it has begun the tasks that it won in the meantime.

        Auctions do this one at a time for each worker, since every award outdates the other bids.
        """
        roster, patience = self._roster, self._config.patience
        workload = roster.workload_of(worker)
        async with workload.rebidding:
            while worker in round.offers and self._is_stale(round, worker):
                round.awaited.add(worker)
                if roster.silence_of(worker) is None:
                    await workload.wait_until_begun(patience)
                    round.asked_at[worker] = roster.tick()
                    await self._invite(round, [worker], patience)
                    with anyio.move_on_after(patience):
                        while worker in round.awaited:
                            await round.changed.wait()
                if worker in round.awaited:
                    roster.note_silent(worker)
                    round.offers.pop(worker, None)
                    round.busy.add(worker)

    # Telling the bidders

    def _bidders_to_tell(self, round: _Round) -> list[str] | None:
        return None if round.used_topic else sorted(round.bidders)

    async def announce_award(
        self, task_id: str, winner: str | None, bidders: Collection[str] | None
    ) -> None:
        """Tell the bidders who has won, if anybody has. With no `bidders`, it is published."""
        names, bus = self._names, self._coordinator.runtime.bus
        grant = net_message("inform", names.net, {names.grant_prefix + task_id: winner})
        if bidders is None:
            await publish(bus, names.grants_topic, grant)
        for worker in bidders or ():
            await send(bus, names.mailbox_of(worker), grant)

    async def _withdraw(self, round: _Round) -> None:
        if round.bidders:
            await self.announce_award(round.lot.task_id, None, self._bidders_to_tell(round))

    async def reject_late_bid(self, bid: Message, task_id: str, owner: str | None) -> None:
        names = self._names
        content = {names.grant_prefix + task_id: owner, "reason": "late"}
        mailbox = names.mailbox_of(bid.sender) if bid.protocol == PROTOCOL else bid.sender
        await send(
            self._coordinator.runtime.bus, mailbox, net_message("failure", names.net, content)
        )

    # Workers that come and go

    async def call_roll(self, workers: list[str] | None = None) -> None:
        """Ask these workers, or all of them, to send their cards."""
        content = {"roll_call": True} | ({} if workers is None else {"workers": workers})
        message = net_message("confirm", self._names.net, content)
        await publish(self._coordinator.runtime.bus, self._names.tasks_topic, message)

    def admit(self, worker: str, card: dict[str, Any]) -> None:
        self._roster.join(worker, card)
        self._lost.discard(worker)

    def dismiss(self, worker: str) -> None:
        """Forget a worker that has left, and stop waiting for its answers."""
        if worker in self._roster.members:
            self._expect_workers()
        self._roster.remove(worker)
        for round in self._rounds.values():
            round.awaited.discard(worker)
            round.offers.pop(worker, None)
            round.changed.notify()

    def note_leaving(self, worker: str) -> None:
        """Dismiss a worker that has said so. Another process may still have one of that name."""
        if worker in self._roster.members:
            self._last_left_at = self._roster.tick()
            self._lost.add(worker, None)
            self._next_search_for_lost = 0.0
        self.dismiss(worker)

    async def mark_lost(self, worker: str) -> None:
        """Dismiss a worker that went without saying so, and delete its card."""
        self.dismiss(worker)
        self._lost.add(worker, None)
        with suppress(StoreError):
            await self._coordinator.runtime.store.commit([Delete(self._names.card_key(worker))])

    async def _search_for_lost_workers(self) -> None:
        """With `max_bidders`, a lost worker gets no calls, so it could not show that it is back."""
        if self._config.max_bidders is None or not self._lost:
            return
        if (now := anyio.current_time()) >= self._next_search_for_lost:
            self._next_search_for_lost = now + self._config.patience
            await self.call_roll(list(self._lost))

    def _expect_workers(self) -> None:
        """Note that the net has just begun or lost a worker, so others may be about to join."""
        self._expects_workers_until = anyio.current_time() + self._config.lease


def not_started(net: str) -> NoWorker:
    return NoWorker(
        f"Coordinator {net!r} is not started, so it has no workers. "
        "Call `await runtime.start(coordinator, *workers)` first."
    )
