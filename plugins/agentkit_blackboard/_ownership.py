"""Which orchestrator and user a piece of stored data belongs to."""

from dataclasses import dataclass
from typing import Any

from agentkit import Context, Store
from agentkit.plugin import store_key

TASK_METADATA = "agentkit.blackboard"
"""The key of `ctx.metadata` that names the current orchestrator, session and task."""

# The first part of each store key. `UserSpace.key` makes the keys of all but `AUDIT`.
BOARD, NOTES, EPISODES, CORRECTIONS = "board", "notes", "episodes", "corrections"
RECIPES, CASES = "procedures", "cases"
SHARED_RECIPES, SHARED_CASES = "shared-procedures", "shared-cases"
NAMESPACES = (BOARD, NOTES, EPISODES, CORRECTIONS, RECIPES, CASES, SHARED_RECIPES, SHARED_CASES)
AUDIT = "audit"


@dataclass(frozen=True, slots=True)
class UserSpace:
    """The part of a store in which one orchestrator keeps one user's data."""

    store: Store
    orchestrator: str
    tenant_id: str | None
    user_id: str | None

    @classmethod
    def of(cls, ctx: Context[Any]) -> "UserSpace":
        """Return the space of the run's user, under the nearest enclosing orchestrator."""
        orchestrator = ctx.metadata.get(TASK_METADATA, {}).get("owner", "")
        return cls(ctx.runtime.store, orchestrator, ctx.tenant_id, ctx.user_id)

    def of_tenant(self) -> "UserSpace":
        """Return the space that all users of this tenant share."""
        return UserSpace(self.store, self.orchestrator, self.tenant_id, None)

    def key(self, namespace: str, *parts: str | None) -> str:
        return store_key(namespace, self.orchestrator, self.tenant_id, self.user_id, *parts)
