"""Deletes what BDI agents keep for a user or a tenant: waiting goals and durable waits.

An agent's beliefs are shared by all of its users, so they stay. Explanations are part of the runs.
"""

from collections.abc import Callable
from typing import Any

from agentkit import Delete, Runtime, Store
from agentkit.plugin import DataOwner, list_pages
from agentkit_bdi._agent import BDIAgent, forget_owner
from agentkit_bdi._backlog import GOAL_PREFIX
from agentkit_bdi._durable_waits import WAIT_PREFIX


async def erase(runtime: Runtime, owner: DataOwner) -> None:
    agents = [agent for agent in runtime.agents if isinstance(agent, BDIAgent)]
    had_runs = [await forget_owner(agent, owner) for agent in agents]
    await _delete_owned(runtime.store, GOAL_PREFIX, owner, lambda goal: goal.get("terms"))
    await _delete_owned(runtime.store, WAIT_PREFIX, owner, lambda wait: wait)
    if any(had_runs):  # A waiting goal may have begun when the kernel cancelled another.
        await runtime.erase(tenant_id=owner.tenant_id, user_id=owner.user_id)


async def _delete_owned(
    store: Store, prefix: str, owner: DataOwner, ids_of: Callable[[Any], Any]
) -> None:
    """Delete an owner's values. `ids_of` finds the dict that names a value's tenant and user."""
    async for page in list_pages(store, prefix + "/"):
        deletions = [
            Delete(entry.key)
            for entry in page
            if (ids := ids_of(entry.value)) and owner.owns(ids.get("tenant_id"), ids.get("user_id"))
        ]
        if deletions:
            await store.commit(deletions)
