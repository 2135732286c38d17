"""Deleting all that the kernel has stored for a user or a tenant."""

from contextlib import suppress

from agentkit._runs._manager import RunManager
from agentkit._storage._headers import FINAL_STATUSES
from agentkit._storage._listing import list_runs
from agentkit._values._errors import NotFound
from agentkit._values._owner import DataOwner

_RUNS_PER_PAGE = 200


async def erase_runs(manager: RunManager, owner: DataOwner) -> int:
    """Delete the owner's schedules, runs, files and usage, and return how many runs there were."""
    repository = manager.services.repository
    for schedule in await repository.schedules.all():
        if owner.owns(schedule.tenant_id, schedule.user_id):
            with suppress(NotFound):
                await repository.schedules.remove(schedule.name)
    # All are cancelled before any is deleted, or an open run would start a deleted child again.
    # A run can start another while it is being stopped, so this goes on until none is open.
    while open_ids := [id_ for id_, is_open in (await _runs_of(manager, owner)).items() if is_open]:
        for run_id in reversed(open_ids):
            with suppress(NotFound):
                await manager.cancel(run_id, undo=False)
    await repository.finish_interrupted_cancellations()
    run_ids = await _runs_of(manager, owner)
    for run_id in run_ids:
        if (header := await repository.find_header(run_id)) is not None:
            await repository.delete(run_id, header)
    await repository.files.erase(owner)
    await repository.usage.erase(owner)
    return len(run_ids)


async def _runs_of(manager: RunManager, owner: DataOwner) -> dict[str, bool]:
    """Return the ids of the owner's runs, newest first, and whether each is open."""
    store, headers = manager.services.store, manager.services.repository.headers
    found: dict[str, bool] = {}
    after = None
    while page := await list_runs(
        store,
        headers,
        {"user_id": owner.user_id},
        tenant_id=owner.tenant_id,
        limit=_RUNS_PER_PAGE,
        after=after,
    ):
        after = page[-1].run_id
        for run_id, header, _ in page:
            if owner.owns(header["terms"].get("tenant_id"), header["terms"].get("user_id")):
                found[run_id] = header["status"] not in FINAL_STATUSES
    return found
