"""Deletes what BDI agents keep for a user or a tenant: waiting goals and durable waits.

An agent's beliefs are shared by all of its users, so they stay. Explanations are part of the runs.
"""

from agentkit import Delete, Runtime
from agentkit.plugin import Owner
from agentkit_bdi._agent import BDIAgent, forget_owner
from agentkit_bdi._backlog import GOAL_PREFIX
from agentkit_bdi._durable_waits import WAIT_PREFIX

_DELETIONS_PER_COMMIT = 500


async def erase(runtime: Runtime, owner: Owner) -> None:
    agents = [agent for agent in runtime.agents if isinstance(agent, BDIAgent)]
    had_runs = [await forget_owner(agent, owner) for agent in agents]
    store = runtime.store
    ids_by_key = {e.key: e.value.get("terms") for e in await store.list(GOAL_PREFIX + "/")}
    ids_by_key |= {e.key: e.value for e in await store.list(WAIT_PREFIX + "/")}
    deletions = [
        Delete(key)
        for key, ids in ids_by_key.items()
        if ids and owner.owns(ids.get("tenant_id"), ids.get("user_id"))
    ]
    for start in range(0, len(deletions), _DELETIONS_PER_COMMIT):
        await store.commit(deletions[start : start + _DELETIONS_PER_COMMIT])
    if any(had_runs):  # A waiting goal may have begun when the kernel cancelled another.
        await runtime.erase(tenant_id=owner.tenant_id, user_id=owner.user_id)
