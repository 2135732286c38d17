"""One task's life at the coordinator: auction, award and result, and again if its worker fails.

An award is recorded in the run's journal, so its fields are part of the stored format:

- `reason` says why the worker won, or why nobody did.
- `worker` is the winner, and `ours` says that it is a `Worker` and not hand-written.
- `queued` says that the task had to wait for the winner, and `output_type` describes its output.
- `deposed` says that another instance of the coordinator has taken over.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from agentkit import (
    AgentLost,
    AgentStopped,
    BusError,
    Context,
    LimitExceeded,
    Message,
    OutcomeUnknown,
    Rejected,
    RemoteError,
    Result,
    Runtime,
    Task,
    UnknownReceiver,
)
from agentkit.plugin import Signal, had_effect, redo_on_retry, suspend_on_store_error
from agentkit_contractnet._auction import Auctioneer, Lot, NoWorker, Sale
from agentkit_contractnet._callbacks import run_callback
from agentkit_contractnet._ledger import Ledger
from agentkit_contractnet._options import AuctionConfig
from agentkit_contractnet._protocol import AWARD_METADATA, PROTOCOL, NetNames
from agentkit_contractnet._roster import Roster
from agentkit_contractnet._workload import Assignment

Award = dict[str, Any]
_LEADER_RETRY_DELAYS = (0.25, 0.5, 1, 2, 4, 8, 16)  # seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class Net:
    """The parts of a coordinator that all of its contracts share."""

    config: AuctionConfig
    names: NetNames
    roster: Roster
    auctioneer: Auctioneer
    ledger: Ledger
    on_task_assigned: Callable[[str, str], object] | None


class Contract:
    """Sees one task through to its result.

    Args:
        net: The coordinator's parts.
        runtime: The coordinator's runtime, which may not be that of the run.
        ctx: The context of the coordinator's work on the task.
        task_id: The task's id in the net.
        task: The task.
        is_streamed: No caller waits for the task, so it can wait for workers to join.
    """

    def __init__(
        self,
        net: Net,
        runtime: Runtime,
        ctx: Context[Any],
        task_id: str,
        task: Task[Any],
        *,
        is_streamed: bool,
    ) -> None:
        self.output_type: Any = None
        """The description of the type that the last worker declared for its output."""
        self._net = net
        self._runtime = runtime
        self._ctx = ctx
        self._task_id = task_id
        self._task = task
        self._waits_for_workers = is_streamed
        # A task may come from a worker that is doing another task, or from a former leader.
        inherited = ctx.metadata.get(AWARD_METADATA) or {}
        inherited = inherited if inherited.get("root") == ctx.root_id else {}
        self._workers_above: list[str] = inherited.get("held", [])
        self._attempts: int = inherited.get("attempts", 0)
        self._barred = {*inherited.get("barred", ()), *self._workers_that_wait_for_this_task()}
        self._failed: set[str] = {*inherited.get("failed", ())}
        self._left_once: set[str] = set()
        # These belong to the current award.
        self._assignment: Assignment | None = None
        self._sale: Sale | None = None  # It is None if the award was replayed.
        self._report: Message | None = None
        self._heard_from_owner = Signal()

    async def fulfil(self) -> Result[Any]:
        """Award the task until a worker completes it, or until there is a reason to stop.

        Raises:
            NoWorker: No worker took the task.
        """
        result: Result[Any] | None = None
        while True:
            try:
                award = await self._award()
                if "worker" not in award:
                    return await self._end_without_worker(award, result)
                if (outcome := await self._perform(award)) is None:
                    continue
            finally:
                self._release_worker()
            result = outcome
            if result.error is None or _is_final(result.error):
                return result
            # An error from inside the worker's work, such as a lost helper, is not its absence.
            mailbox = self._net.names.mailbox_of(award["worker"])
            own_error = result.error if not award["ours"] or result.agent == mailbox else None
            await self._count_failure(award["worker"], own_error)
            if self._attempts >= self._net.config.attempts:
                return result
            was_lost = isinstance(own_error, AgentLost)
            if (settled := await self._ask_about_effects(award, result, was_lost)) is not None:
                return settled

    async def forward_to_leader(self, **options: Any) -> Result[Any]:
        """Have the instance of the coordinator that leads the net do the task."""
        leader = self._runtime.remote(self._net.names.net, lease=self._net.config.lease)
        result = await self._ctx.delegate(leader, self._task, **options)
        for delay in _LEADER_RETRY_DELAYS:
            if not _reached_no_leader(result, leader.name):
                break
            await self._ctx.record_wait("leader", partial(anyio.sleep, delay))
            result = await self._ctx.delegate(leader, self._task, **options)
        if result.ok and isinstance(result.agent, str):
            async with suspend_on_store_error():
                self.output_type = await self._stored_output_type(result.agent)
        return result

    # Messages from a hand-written worker

    def is_owned_by(self, worker: str) -> bool:
        return self._assignment is not None and self._assignment.worker == worker

    def renew_lease(self) -> None:
        self._heard_from_owner.notify()

    def receive_report(self, message: Message) -> None:
        """Take in a result. Only the first one from the task's current owner counts."""
        if self.is_owned_by(message.sender) and self._report is None:
            self._report = message
            self._heard_from_owner.notify()

    # The award

    def _workers_that_wait_for_this_task(self) -> list[str]:
        """A worker whose every slot is waiting for this task would never have room for it."""
        if not self._workers_above:
            return []
        slots, names = Counter(self._workers_above), self._net.names
        return [
            worker
            for worker, member in self._net.roster.members.items()
            if slots[names.mailbox_of(worker)] >= member.concurrency
        ]

    async def _award(self) -> Award:
        self._sale = None
        award = await self._ctx.record_wait("auction", self._hold_auction)
        if "worker" in award:
            if self._assignment is None:  # The award was replayed.
                self._assignment = Assignment(award["worker"], self._task_id)
                self._net.roster.reserve(self._assignment)
            self._ctx.report_decision("award", award["worker"], award["reason"])
        return award

    async def _hold_auction(self) -> Award:
        net, ctx = self._net, self._ctx
        lot = Lot(
            task_id=self._task_id,
            task=self._task,
            barred=self._barred,
            failed=self._failed,
            # A hand-written worker learns the run's limits from a grant on the run's own bus.
            allows_hand_written=ctx.runtime.bus is self._runtime.bus,
            waits_for_workers=self._waits_for_workers,
            # Two workers that each waited for the other's help would wait for ever.
            waits_for_winner=net.config.wait_for_best and not self._workers_above,
        )
        with ctx.span(f"award {net.names.net}", {"agentkit.task.id": self._task_id}) as span:
            try:
                self._sale = await net.auctioneer.sell(lot)
            except NoWorker as error:
                award: Award = {"reason": str(error)}
            else:
                self._assignment = self._sale.assignment if self._sale else None
                award = _award_for(self._sale)
            span.set_attribute("agentkit.reason", award["reason"])
        return award

    def _release_worker(self) -> None:
        if self._assignment is not None:
            self._net.roster.release(self._assignment)
            self._assignment = None

    async def _end_without_worker(self, award: Award, earlier: Result[Any] | None) -> Result[Any]:
        """Pass the task to a new leader. If nobody takes it, an earlier failure is its result."""
        if "deposed" not in award:
            if earlier is None:
                redo_on_retry(self._ctx, "auction", error := NoWorker(award["reason"]))
                raise error
            return earlier
        progress = {
            "root": self._ctx.root_id,
            "held": self._workers_above,
            "attempts": self._attempts,
            "barred": sorted(self._barred),
            "failed": sorted(self._failed),
        }
        result = await self.forward_to_leader(metadata={AWARD_METADATA: progress})
        return earlier if earlier is not None and isinstance(result.error, NoWorker) else result

    async def _stored_output_type(self, agent_name: str) -> Any:
        """Find the output type of a worker's agent, for a task that another instance awarded."""
        store, names = self._runtime.store, self._net.names
        entry = await store.get(names.card_key(agent_name))  # This is usually the worker's id too.
        for each in [entry] if entry else await store.list(names.card_key()):
            if each.value.get("agent") == agent_name:
                return each.value.get("output_type")
        return None

    # The work

    async def _perform(self, award: Award) -> Result[Any] | None:
        """Have the winner do the task. Return None if it left while the task waited for it."""
        net, worker = self._net, award["worker"]
        self.output_type, self._report = award.get("output_type"), None
        net.ledger.note_owner(self._task_id, worker)
        if self._sale is not None:
            net.ledger.note_bids(self._task_id, self._sale.bids)
            await run_callback(net.on_task_assigned, self._task_id, worker)
            if award["ours"] or self._sale.bidders is not None:
                await net.auctioneer.announce_award(self._task_id, worker, self._sale.bidders)
        if award.get("queued") and not await self._ctx.record_wait("queue", self._wait_for_room):
            return None
        self._confirm_replayed_award(queue=False)
        return await (self._delegate(worker) if award["ours"] else self._grant_by_topic(worker))

    def _confirm_replayed_award(self, *, queue: bool) -> None:
        if self._assignment is not None and self._assignment.state == "reserved":
            self._net.roster.confirm(self._assignment, queue=queue)

    async def _wait_for_room(self) -> bool:
        self._confirm_replayed_award(queue=True)
        assignment = self._assignment
        if assignment is not None and assignment.dequeued is not None:
            await assignment.dequeued.wait()
        return assignment is not None and assignment.state == "running"

    async def _delegate(self, worker: str) -> Result[Any]:
        ctx, mailbox = self._ctx, self._net.names.mailbox_of(worker)
        about = {
            "task": self._task_id,
            "root": ctx.root_id,
            "held": [*self._workers_above, mailbox],
        }
        remote = self._runtime.remote(mailbox, lease=self._net.config.lease)
        return await ctx.delegate(remote, self._task, metadata={AWARD_METADATA: about})

    async def _grant_by_topic(self, worker: str) -> Result[Any]:
        """Give the task to a hand-written worker, which renews its lease by bidding again."""
        ctx, names = self._ctx, self._net.names
        content = {names.grant_prefix + self._task_id: worker}
        await ctx.publish(names.grants_topic, Message("inform", content=content, protocol=PROTOCOL))
        if not (report := await ctx.record_wait("report", self._wait_for_report)):
            return self._result(worker, None, AgentLost(f"Worker {worker!r} stopped answering."))
        performative, value = report
        if performative == "failure":
            return self._result(worker, None, RemoteError(f"Worker {worker!r} failed: {value}"))
        return self._result(worker, value, None)

    async def _wait_for_report(self) -> list[Any]:
        """Return the report's performative and value, or nothing if the worker falls silent."""
        while self._report is None:
            with anyio.move_on_after(self._net.config.lease) as silence:
                await self._heard_from_owner.wait()
            if silence.cancelled_caught:
                return []
        self._ctx.lower_trust(self._report.trust)
        key = self._net.names.result_prefix + self._task_id
        return [self._report.performative, self._report.content[key]]

    # Failures

    async def _count_failure(self, worker: str, own_error: Exception | None) -> None:
        """Decide whether a failure uses up an attempt, and whether its worker may try again."""
        if self._sale is not None and isinstance(own_error, AgentLost | BusError):
            await self._net.auctioneer.mark_lost(worker)
        if isinstance(own_error, AgentStopped | BusError):
            # Leaving uses up no attempt, so only barring ends it if a worker keeps leaving.
            (self._barred if worker in self._left_once else self._left_once).add(worker)
            return
        self._attempts += 1
        self._waits_for_workers &= isinstance(own_error, AgentLost)
        if worker in self._failed:  # All who would take the task have tried, so they take turns.
            self._failed.clear()
        self._failed.add(worker)

    async def _ask_about_effects(
        self, award: Award, result: Result[Any], was_lost: bool
    ) -> Result[Any] | None:
        """Ask a person if another attempt could repeat an effect. Return None to make one."""
        worker = award["worker"]
        if not award["ours"]:
            tools = ["work that cannot be seen"] if was_lost else []
        elif was_lost:
            tools = []  # The kernel has already asked about a lost `Worker`.
        else:
            tools = [call.tool for call in result.calls if had_effect(call)]
        if not tools:
            return None
        decision = await self._ctx.ask(
            f"Worker {worker!r} gave no result after it began {', '.join(dict.fromkeys(tools))}. "
            "Awarding its task again could repeat that.",
            kind="in_doubt",
            arguments={"agent": worker, "task": self._task.to_data(), "tools": tools},
        )
        if decision.action == "resolve":
            return self._result(worker, decision.output, None)
        return result if decision.action == "reject" else None

    def _result(self, worker: str, output: Any, error: Exception | None) -> Result[Any]:
        return Result(
            status="completed" if error is None else "failed",
            output=output,
            error=error,
            agent=worker,
            run_id=self._ctx.run_id,
            trust=self._ctx.trust,
        )


def _award_for(sale: Sale | None) -> Award:
    if sale is None:
        return {"deposed": True, "reason": "another instance leads the net"}
    assignment, offer = sale.assignment, sale.offer
    award: Award = {"worker": assignment.worker, "ours": not offer.is_hand_written}
    award["reason"] = sale.reason
    if assignment.state != "running":
        award["queued"] = True
    if offer.output_type is not None:
        award["output_type"] = offer.output_type
    return award


def _reached_no_leader(result: Result[Any], net: str) -> bool:
    """Return whether a task came back undone because the lead was changing hands."""
    if result.agent != net:
        return False
    if isinstance(result.error, AgentLost):
        return True  # If the task had any effect, a person has agreed to doing it again.
    has_begun = result.calls or result.steps
    return not has_begun and isinstance(result.error, AgentStopped | UnknownReceiver)


def _is_final(error: BaseException | None) -> bool:
    """Return whether the error was caused by a limit, a rejection or an unknown outcome."""
    while error is not None and not isinstance(error, LimitExceeded | Rejected | OutcomeUnknown):
        error = error.__cause__
    return error is not None
