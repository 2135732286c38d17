"""Deletes what orchestrators have stored, for `Runtime.erase` and `Runtime.prune`.

Both find the orchestrators in the store, so they also work in a process that has none.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import get_args

from agentkit import Conflict, Delete, Entry, RunInfo, RunStatus, Runtime, Store, Write
from agentkit.plugin import DataOwner, key_parts, list_pages, store_key
from agentkit_blackboard._log import BoardLog
from agentkit_blackboard._memory._collection import drop_indexes
from agentkit_blackboard._memory._procedure_book import forgetting_shared
from agentkit_blackboard._ownership import AUDIT, BOARD, NAMESPACES, SHARED_CASES, UserSpace
from agentkit_blackboard._writing import write


async def erase(runtime: Runtime, owner: DataOwner) -> None:
    """Delete the boards, memory, procedures, corrections and audit trails of a user or tenant."""
    store = runtime.store
    for namespace in NAMESPACES:
        async for name in _orchestrators(store, namespace):
            key = store_key(namespace, name, *owner.ids)
            async for page in list_pages(store, key + "/"):
                await store.commit([Delete(entry.key) for entry in page])
            if owner.user_id is not None:
                await store.commit([Delete(key)])
                if namespace == SHARED_CASES:
                    await _leave_shared(UserSpace(store, name, owner.tenant_id, owner.user_id))
    drop_indexes(runtime)

    # A trail is stored under its run's id, and it outlives the run.
    async for page in list_pages(store, AUDIT + "/"):
        if deletions := [Delete(entry.key) for entry in page if _is_trail_of(owner, entry)]:
            await store.commit(deletions)


async def prune(runtime: Runtime, idle_since: float) -> None:
    """Delete the boards that have had no entry since a moment, and that no open run uses."""
    store, open_runs = runtime.store, await _open_runs(runtime)
    async for page in list_pages(store, BOARD + "/"):
        for head in page:
            parts = key_parts(head.key)
            if len(parts) != 5 or not (isinstance(head.value, dict) and head.value.get("length")):
                continue  # This is a value that is kept beside a board.
            _, name, tenant_id, user_id, session_id = parts
            space = UserSpace(store, name or "", tenant_id, user_id)
            log, length = BoardLog(space, session_id or "", None, None), head.value["length"]
            last = await log.slice(length - 1, length)
            if not last or last[0].at > idle_since:
                continue
            runs = open_runs.get((tenant_id, user_id), [])
            if any(run.session_id == session_id for run in runs):
                continue
            # A run can give a delegate a session other than its own.
            if runs and await log.was_written_by({run.run_id for run in runs}):
                continue
            with suppress(Conflict):  # Somebody has just posted on it.
                await store.commit(log.deleting(expect=head.version))


async def _open_runs(runtime: Runtime) -> dict[tuple[str | None, str | None], list[RunInfo]]:
    """Return the runs that have not ended, by their tenant and user."""
    found: dict[tuple[str | None, str | None], list[RunInfo]] = {}
    for status in get_args(RunStatus):
        # There may be any number of finished runs, so one is read to see if its status is final.
        if not all(run.has_ended for run in await runtime.runs(status=status, limit=1)):
            for run in await runtime.runs(status=status, limit=None):
                found.setdefault((run.tenant_id, run.user_id), []).append(run)
    return found


async def _leave_shared(space: UserSpace) -> None:
    async def change() -> tuple[None, Sequence[Write]]:
        return None, await forgetting_shared(space)

    await write(space.store, space.of_tenant().key(SHARED_CASES), None, change)


def _is_trail_of(owner: DataOwner, entry: Entry) -> bool:
    match entry.value:
        case [{"body": {"type": "contract", "tenant_id": tenant_id, "user_id": user_id}}, *_]:
            return owner.owns(tenant_id, user_id)
    return False


async def _orchestrators(store: Store, namespace: str) -> AsyncIterator[str]:
    """Yield the name of each orchestrator that has keys in a namespace, with one read for each."""
    after = None
    while found := await store.list(namespace + "/", after=after, limit=1):
        _, name, *rest = key_parts(after := found[0].key)
        if rest and name is not None:
            yield name
            # "0" is the character after "/", so this comes after all of that orchestrator's keys.
            after = max(after, store_key(namespace, name) + "0")
