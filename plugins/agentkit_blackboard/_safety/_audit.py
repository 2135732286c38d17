"""Stores the audit trail of each turn that is taken under a contract."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio

from agentkit import CallRecord, Context, Delete, Put, StoreError, Trust
from agentkit.plugin import store_key, wall_time
from agentkit_blackboard._ownership import AUDIT
from agentkit_blackboard._safety._contracts import (
    AuditTrail,
    Contract,
    Keys,
    has_key,
    open_trail,
    seal_trail,
)

log = logging.getLogger("agentkit")
_GRACE_SECONDS = 10.0  # How long a cancelled turn may take to store its trail.


@dataclass(slots=True)
class Seal:
    """How a turn ended, and the trust of its answer if it had one."""

    outcome: str = "cancelled"
    trust: Trust | None = None


def trails_prefix(orchestrator: str, run_id: str) -> str:
    return store_key(AUDIT, orchestrator, run_id) + "/"


class Auditor:
    """Writes trails for the orchestrator that `ctx` belongs to. A label is unique in its run."""

    def __init__(self, ctx: Context[Any], keys: Keys, *, begun_by_0_1: bool = False) -> None:
        self._ctx = ctx
        self._begun_by_0_1 = begun_by_0_1
        self._keys = keys

    @asynccontextmanager
    async def turn(self, contract: Contract, agent: str, label: str) -> AsyncIterator[Seal]:
        """Store the signed contract before a turn, and its calls and seal afterwards."""
        ctx = self._ctx
        key, trail = self._open(contract, agent, label)
        await self._commit([Put(key, trail.records)])
        first_call, tokens_before, seal = len(ctx.calls), ctx.usage.total_tokens, Seal()

        def sealed() -> list[Put]:
            tokens = ctx.usage.total_tokens - tokens_before
            seal_trail(trail, self._keys, ctx.calls[first_call:], tokens, seal.outcome, seal.trust)
            return [Put(key, trail.records)]

        try:
            yield seal
        except (Exception, anyio.get_cancelled_exc_class()) as cause:
            if isinstance(cause, Exception):
                seal.outcome = "failed"
            if not ctx.suspending:
                # This write is not recorded, because a replay would not stop at the same place.
                try:
                    with anyio.fail_after(_GRACE_SECONDS, shield=True):
                        await ctx.runtime.store.commit(sealed())
                except (StoreError, TimeoutError) as error:
                    log.warning("The audit trail of run %r was not sealed: %r", ctx.root_id, error)
            raise
        await self._commit(sealed())

    async def delegation(
        self, contract: Contract, agent: str, label: str, calls: Sequence[CallRecord], tokens: int
    ) -> None:
        """Store the trail of an agent that worked as the delegate of another."""
        if has_key(self._keys, agent):  # Otherwise its calls were refused.
            key, trail = self._open(contract, agent, label)
            seal_trail(trail, self._keys, calls, tokens, "delegated", None)
            await self._commit([Put(key, trail.records)])

    async def _commit(self, writes: Sequence[Put]) -> None:
        """Record the write under a name without the run's id, since a retry has another id."""

        async def change() -> tuple[None, Sequence[Put]]:
            return None, writes

        if self._begun_by_0_1:
            await self._ctx.store.commit(writes)
        else:
            await self._ctx.transact("audit", change)

    def _open(self, contract: Contract, agent: str, label: str) -> tuple[str, AuditTrail]:
        ctx = self._ctx
        key = trails_prefix(ctx.agent.name, ctx.root_id) + label
        about = {
            "run_id": ctx.root_id,
            "turn": label,
            "user_id": ctx.user_id,
            "tenant_id": ctx.tenant_id,
            "audit_id": ctx.audit_id,
            "at": ctx.record("at", wall_time),
        }
        ctx.drop_with_run([Delete(key)])
        return key, open_trail(self._keys, contract, [ctx.agent.name, agent], about)
