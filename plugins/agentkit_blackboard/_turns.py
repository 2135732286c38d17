"""One agent's turn on a task: under its contract, its tier of model and the observer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from agentkit import (
    BaseAgent,
    Budget,
    Call,
    Context,
    ModelChoice,
    Policy,
    Proceed,
    Result,
    RunOptions,
    Task,
    Tier,
)
from agentkit_blackboard._board import Board
from agentkit_blackboard._safety._agreement import audited
from agentkit_blackboard._safety._effects import Effects
from agentkit_blackboard._safety._metacognition import Metrics
from agentkit_blackboard._safety._watch import Watch

if TYPE_CHECKING:
    from agentkit_blackboard._orchestrator import Orchestrator

_EVERY_TOOL = Policy(approval_tools=["*"])


@dataclass(slots=True)
class Turn:
    result: Result[Any]
    stopped: str | None = None
    """`kill` or `reset`, if the observer ended it."""
    nested: bool = False
    """Whether a tool called another."""


class Turns:
    """The turns of one task, which are taken one at a time."""

    def __init__(self, desk: "Orchestrator", ctx: Context[Any], board: Board) -> None:
        self._desk, self._ctx, self._board = desk, ctx, board
        self._began = anyio.current_time()
        self._budgets: dict[str, Budget | None] = {}
        self._taken = 0
        self.effects = Effects(ctx)
        self.metrics = Metrics()
        """Those that stay fixed during a turn."""

    async def take(
        self,
        agent: BaseAgent[Any],
        task: Task[Any],
        *,
        tier: Tier | None = None,
        briefing: Sequence[str] = (),
        review: bool = False,
    ) -> Turn:
        """`briefing` is added to the system prompt of every model call below."""
        desk, self._taken = self._desk, self._taken + 1
        policies = [_EVERY_TOOL] if desk.autonomy.level == "manual" else []
        work = partial(self._watched, agent, task, tier, "\n\n".join(briefing), review)
        if (contract := desk._contract_for(agent.name)) is None:
            return await work({"policy": policies})
        budget = self._budgets.setdefault(agent.name, contract._budget())
        name = f"{self._board.task}-{self._taken}"
        async with audited(self._ctx, contract, desk._keys, agent.name, name) as ending:
            turn = await work({"policy": [*policies, contract._policy()], "budget": budget})
            ending.outcome = turn.stopped or turn.result.status
        return turn

    async def _watched(
        self,
        agent: BaseAgent[Any],
        task: Task[Any],
        tier: Tier | None,
        briefing: str,
        review: bool,
        options: RunOptions,
    ) -> Turn:
        desk, ctx, tiers = self._desk, self._ctx, self._desk._tiers
        base = replace(
            self.metrics,
            can_downgrade=tier is not None and tiers.below(tier) != tier,
            can_reset=self.metrics.can_reset and self.effects.resettable,
        )
        watch = Watch(ctx, desk.observer, base, self._began, asks=desk._asks)

        async def prepared(proceed: Proceed, call: Call) -> Any:
            if call.request is None:
                return await self.effects.shield(call, proceed)
            if briefing:
                system = f"{call.request.system}\n\n{briefing}".lstrip()
                call.request = replace(call.request, system=system)
            return await proceed(call)

        async def middleware(call: Call, proceed: Proceed) -> Any:
            return await watch.gate(call, partial(prepared, proceed))

        def pick(chosen: Tier, wanted: ModelChoice) -> ModelChoice:
            watch.review()
            return tiers.models[tiers.below(chosen) if watch.downgraded else chosen]

        if tier is not None:
            options["model"] = partial(pick, tier)
        elif review:  # an orchestrator above may have tiers
            options["model"] = lambda own: own
        inner = ctx.scope("turn", middleware=middleware, **options)
        self.effects.begin()
        outcome = await watch.run(inner, lambda: inner.delegate(agent, task, review=review))
        self.effects.end(agent)
        self.metrics = replace(self.metrics, iterations=self.metrics.iterations + (not review))
        for verdict in watch.verdicts:
            said = {"action": verdict["action"], "reason": verdict["reason"], "agent": agent.name}
            with ctx.span("observe", {"agentkit.reason": f"{said['action']}: {said['reason']}"}):
                await self._board.post(said, kind="decision", severity="warning")
        if isinstance(outcome, Exception):
            outcome = failure(ctx, agent.name, outcome)
        return Turn(outcome, watch.stop["action"] if watch.stop else None, watch.nested)


def failure(ctx: Context[Any], agent: str, error: Exception) -> Result[Any]:
    return Result(status="failed", output=None, error=error, agent=agent, run_id=ctx.run_id)
