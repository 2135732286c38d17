"""One task's life at the coordinator: auction, award and result, again if its worker fails."""

from collections import Counter
from typing import TYPE_CHECKING, Any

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
    Task,
)
from agentkit.plugin import Signal, had_effect
from agentkit_contractnet._auction import Lot, NoWorker
from agentkit_contractnet._wire import AWARD, PROTOCOL, call_back, post, remember

if TYPE_CHECKING:
    from agentkit_contractnet._coordinator import Coordinator


class Contract:
    def __init__(
        self, pool: "Coordinator", ctx: Context[Any], task_id: str, task: Task[Any], patient: bool
    ) -> None:
        self._pool, self._ctx, self._id, self._task = pool, ctx, task_id, task
        above = ctx.metadata.get(AWARD) or {}
        above = above if above.get("root") == ctx.root_id else {}
        self._held: list[str] = above.get("held", [])
        self._attempts: int = above.get("attempts", 0)
        # A worker whose every slot waits for this very task would never have room for it.
        held, wire = Counter(self._held), pool._wire
        members = pool._roster.members.items() if held else ()
        self._barred = {name for name, m in members if held[wire.address(name)] >= m.concurrency}
        self._barred.update(above.get("barred", ()))
        same_bus = ctx.runtime.bus is pool.runtime.bus  # a grant must carry the run's terms
        self._lot = Lot(task_id, task, self._barred, same_bus, patient)
        self.owner: str | None = None
        self.report: Message | None = None  # from a hand-written worker
        self.heard = Signal()

    async def fulfil(self) -> Result[Any]:
        pool, result = self._pool, None
        excused: set[str] = set()
        while result is None or self._attempts < pool._attempts:
            award, fresh = await self._award()
            if "deposed" in award:
                last = await self._hand_on()
                return result if result is not None and isinstance(last.error, NoWorker) else last
            if (worker := award.get("worker")) is None:
                if result is None:
                    raise NoWorker(award["reason"])
                break
            try:
                self.owner = worker
                remember(pool._ledger.owners, self._id, worker)
                if fresh:
                    await call_back(pool._on_task_assigned, self._id, worker)
                result = await (self._delegate(worker, fresh) if award["ours"] else self._grant())
            finally:
                self.owner = None
                pool._roster.give_back(worker)
            if result.error is None or _is_final(result.error):
                break
            # What went wrong inside its work, say with an agent that it called, is not its absence.
            own = not award["ours"] or result.agent == pool._wire.address(worker)
            absence = result.error if own else None
            if fresh and isinstance(absence, AgentLost | BusError):
                await pool._auctioneer.bury(worker)
            left = isinstance(absence, AgentStopped | BusError)
            (excused if left and worker not in excused else self._barred).add(worker)
            self._lot.patient &= left or isinstance(absence, AgentLost)
            self._attempts += not left
            again = self._attempts < pool._attempts
            if again and (settled := await self._settle(award, result, own)):
                return settled
        return result

    async def _award(self) -> tuple[dict[str, Any], bool]:
        """Not a `ctx.step`: the run must be able to pause while this waits for a worker."""
        pool = self._pool
        with self._ctx.scope("auction") as scope:
            if (award := scope.abandoned()) is not None:
                if "worker" in award:
                    pool._roster.take(award["worker"])
                return award, False
            with scope.span(f"award {pool.name}", {"agentkit.task.id": self._id}) as span:
                try:
                    with scope.waiting():
                        award = await pool._auctioneer.sell(self._lot)
                except NoWorker as error:
                    award = {"reason": str(error)}
                span.set_attribute("agentkit.reason", award["reason"])
            scope.abandon(award)
        return award, True

    async def _delegate(self, worker: str, fresh: bool) -> Result[Any]:
        pool, wire, ctx = self._pool, self._pool._wire, self._ctx
        if fresh:
            await post(pool, wire.net, wire.grants, "inform", {wire.grant + self._id: worker})
        address = wire.address(worker)
        about = {"task": self._id, "root": ctx.root_id, "held": [*self._held, address]}
        remote = pool.runtime.remote(address, lease=pool._lease)
        return await ctx.delegate(remote, self._task, metadata={AWARD: about})

    async def _hand_on(self) -> Result[Any]:
        """Have the instance that now leads the net go on from the attempts made here."""
        pool, ctx = self._pool, self._ctx
        tried = {"attempts": self._attempts, "barred": sorted(self._barred)}
        about = {"root": ctx.root_id, "held": self._held, **tried}
        leader = pool.runtime.remote(pool.name, lease=pool._lease)
        return await ctx.delegate(leader, self._task, metadata={AWARD: about})

    async def _grant(self) -> Result[Any]:
        """Award to a hand-written participant, which renews its lease by claiming again."""
        ctx, wire, worker = self._ctx, self._pool._wire, self.owner or ""
        self.report = None
        grant = Message("inform", content={wire.grant + self._id: worker}, protocol=PROTOCOL)
        await ctx.publish(wire.grants, grant)
        with ctx.scope("report") as scope:
            if (outcome := scope.abandoned()) is None:
                outcome = await self._wait_for_report()
                scope.abandon(outcome)
        error: Exception | None = None
        if not outcome:
            error = AgentLost(f"Worker {worker!r} stopped answering.")
        elif outcome[0] == "failure":
            error = RemoteError(f"Worker {worker!r} failed: {outcome[1]}")
        return self._result(worker, None if error else outcome[1], error)

    async def _wait_for_report(self) -> list[Any]:
        while self.report is None:
            with anyio.move_on_after(self._pool._lease) as silence:
                await self.heard.wait()
            if silence.cancelled_caught:
                return []
        self._ctx.lower_trust(self.report.trust)
        return [self.report.performative, self.report.content[self._pool._wire.result + self._id]]

    async def _settle(
        self, award: dict[str, Any], result: Result[Any], own: bool
    ) -> Result[Any] | None:
        """Another worker would repeat what this one did, so a person decides. None: go on."""
        worker, lost = award["worker"], own and isinstance(result.error, AgentLost)
        if award["ours"]:  # about a lost `Worker`, the kernel has asked already
            calls = () if lost else result.calls
            tools = [call.tool for call in calls if had_effect(call)]
        else:
            tools = ["work that cannot be seen"] if lost else []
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
        status: Any = "failed" if error else "completed"
        ctx = self._ctx
        return Result(
            status=status,
            output=output,
            error=error,
            agent=worker,
            run_id=ctx.run_id,
            trust=ctx.trust,
        )


def _is_final(error: BaseException | None) -> bool:
    """Whether a limit, a person or an unknown outcome is behind it."""
    while error is not None and not isinstance(error, LimitExceeded | Rejected | OutcomeUnknown):
        error = error.__cause__
    return error is not None
