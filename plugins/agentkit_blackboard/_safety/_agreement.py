"""A contract in force: signed before an agent's turn, and its trail sealed afterwards."""

import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio

from agentkit import BaseAgent, Context, Delete, PolicyDenied, Put, StoreError
from agentkit.plugin import store_key
from agentkit_blackboard._safety._contracts import Contract, Keys, seal, signed

log = logging.getLogger("agentkit")
_GRACE = 10.0  # how long a cancelled turn may take to store its trail


@dataclass(slots=True)
class Ending:
    outcome: str = "cancelled"


def trails_of(owner: str, run_id: str) -> str:
    return store_key("audit", owner, run_id) + "/"


def refusal(contract: Contract, agent: BaseAgent[Any], capability: str | None) -> Exception | None:
    """An agent does not sign terms that forbid a tool which the work needs."""
    needed: Iterable[str] = next(
        (each.required_tools for each in agent.capabilities if each.name == capability), ()
    )
    try:
        for tool in needed:
            contract._policy().check_call(tool, {})
    except PolicyDenied as error:
        return PolicyDenied(f"Agent {agent.name!r} cannot sign its contract. {error}")
    return None


@asynccontextmanager
async def audited(
    ctx: Context[Any], contract: Contract, keys: Keys, agent: str, turn: str
) -> AsyncIterator[Ending]:
    """`turn` tells this turn from the run's others. The caller sets the ending's outcome."""
    key = trails_of(ctx.agent.name, ctx.root_id) + turn
    about = {"run_id": ctx.root_id, "turn": turn, "user_id": ctx.user_id}
    about |= {"tenant_id": ctx.tenant_id, "audit_id": ctx.audit_id}
    trail = signed(
        keys, contract, [ctx.agent.name, agent], about | {"at": ctx.record("at", time.time)}
    )
    await ctx.store.commit([Put(key, trail.records)])
    ctx.drop_with_run([Delete(key)])
    first, tokens, ending = len(ctx.calls), ctx.usage.total_tokens, Ending()

    def sealed() -> list[Put]:
        spent = ctx.usage.total_tokens - tokens
        seal(trail, keys, ctx.calls[first:], tokens=spent, outcome=ending.outcome)
        return [Put(key, trail.records)]

    try:
        yield ending
    except (Exception, anyio.get_cancelled_exc_class()) as cause:
        if isinstance(cause, Exception):
            ending.outcome = "failed"
        if not ctx.suspending:  # kept out of the journal, as a replay would not stop here
            try:
                with anyio.fail_after(_GRACE, shield=True):
                    await ctx.runtime.store.commit(sealed())
            except (StoreError, TimeoutError) as error:
                log.warning("The audit trail of run %r was not sealed: %r", ctx.root_id, error)
        raise
    await ctx.store.commit(sealed())
