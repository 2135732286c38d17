"""Whose data it is."""

from dataclasses import dataclass
from typing import Any

from agentkit import Context, Delete, Store
from agentkit.plugin import store_key


@dataclass(frozen=True, slots=True)
class Scope:
    """What one orchestrator keeps for one user. Every key that holds a user's data is made here."""

    store: Store
    owner: str
    tenant_id: str | None
    user_id: str | None

    @classmethod
    def of(cls, ctx: Context[Any], owner: str) -> "Scope":
        return cls(ctx.runtime.store, owner, ctx.tenant_id, ctx.user_id)

    def key(self, namespace: str, *parts: str | None) -> str:
        return store_key(namespace, self.owner, self.tenant_id, self.user_id, *parts)


async def drop_when_unused(ctx: Context[Any], key: str) -> None:
    """Have `memory://` drop a value with this run, unless a later run has written it."""
    if (entry := await ctx.runtime.store.get(key)) is not None:
        ctx.drop_with_run([Delete(key, expect=entry.version)])
