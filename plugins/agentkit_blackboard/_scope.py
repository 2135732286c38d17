"""Whose data it is."""

from dataclasses import dataclass
from typing import Any

from agentkit import Context, Store
from agentkit.plugin import store_key

PLACE = "agentkit.blackboard"
"""The key, in a run's metadata, of the orchestrator, session and task that it works for."""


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
