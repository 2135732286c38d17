"""Deletes sessions and memory for `Runtime.erase`, and idle sessions for `Runtime.prune`.

Both cover the runtime's store, and the separate stores of the agents that are started on the
runtime or have run on it.
"""

from contextlib import suppress
from typing import Any

from agentkit import Conflict, Delete, Entry, Runtime, Store
from agentkit.plugin import DataOwner, FileStore, key_parts, list_pages, store_key
from agentkit_loop._agent import LoopAgent, stores_of
from agentkit_loop._fact_store import facts_prefix, head_key
from agentkit_loop._session_log import SESSION_PREFIX, SUSPENDED_PREFIX, suspended_turns_prefix
from agentkit_loop._storage import is_atomic
from agentkit_loop._stores import AgentStores, open_stores
from agentkit_loop._turn import run_state

_RUNS_PER_PAGE = 200


async def erase(runtime: Runtime, owner: DataOwner) -> None:
    prefix, agent_stores = store_key(*owner.ids), _agent_stores(runtime)
    await _delete_all(runtime.store, f"{SUSPENDED_PREFIX}{SESSION_PREFIX}{prefix}/")
    for store in _distinct(runtime, [each.session_log.store for each in agent_stores]):
        await _delete_all(store, f"{SESSION_PREFIX}{prefix}/")
        await FileStore(store).erase(owner)
    for store in _distinct(runtime, [each.facts.store for each in agent_stores]):
        await _delete_all(store, facts_prefix(prefix))
        await _delete_all(store, head_key(prefix) + "/")
        await store.commit([Delete(head_key(prefix))])
    for each in agent_stores:
        each.session_log.forget_windows()


async def prune(runtime: Runtime, idle_since: float) -> None:
    stores = _distinct(runtime, [each.session_log.store for each in _agent_stores(runtime)])
    for store in stores:
        async for page in list_pages(store, SESSION_PREFIX):
            for entry in page:
                is_idle = entry.value["updated"] <= idle_since
                if is_idle and await _is_unused(runtime, entry.key, idle_since):
                    with suppress(Conflict):  # A turn has just been added.
                        await _delete_session(runtime, store, entry.key, entry)
    # A session whose only turn was cancelled during a pause has no header.
    async for page in list_pages(runtime.store, SUSPENDED_PREFIX + SESSION_PREFIX):
        for entry in page:
            key = entry.key.removeprefix(SUSPENDED_PREFIX).rpartition("/")[0]
            is_stored = any([await store.get(key) for store in stores])
            if not is_stored and await _is_unused(runtime, key, idle_since):
                for store in stores:
                    await _delete_session(runtime, store, key, None)


async def _is_unused(runtime: Runtime, key: str, idle_since: float) -> bool:
    """Return whether a session has neither an open run nor a recently suspended turn."""
    for entry in await runtime.store.list(suspended_turns_prefix(key)):
        turn = entry.value["turn"]
        if turn["at"] > idle_since or await run_state(runtime, turn["run"]) != "ended":
            return False
    _, tenant_id, user_id, _, session_id = key_parts(key)
    filters: dict[str, Any] = {"tenant_id": tenant_id, "session_id": session_id}
    while runs := await runtime.runs(**filters, limit=_RUNS_PER_PAGE):
        if any(not run.has_ended and run.user_id == user_id for run in runs):
            return False
        if len(runs) < _RUNS_PER_PAGE:
            break
        filters["after"] = runs[-1].run_id
    return True


async def _delete_session(runtime: Runtime, store: Store, key: str, header: Entry | None) -> None:
    if header is not None:
        await store.commit([Delete(key, expect=header.version if is_atomic(store) else None)])
    await FileStore(store).release(key)
    await _delete_all(runtime.store, suspended_turns_prefix(key))


async def _delete_all(store: Store, prefix: str) -> None:
    async for page in list_pages(store, prefix):
        await store.commit([Delete(entry.key) for entry in page])


def _agent_stores(runtime: Runtime) -> list[AgentStores]:
    started = [stores_of(a, runtime) for a in runtime.agents if isinstance(a, LoopAgent)]
    return [*{*started, *open_stores(runtime)}]


def _distinct(runtime: Runtime, stores: list[Store]) -> list[Store]:
    return [*{id(store): store for store in [runtime.store, *stores]}.values()]
