"""Marking runs after a restore, since a backup does not know about effects that came after it."""

from contextlib import suppress

from agentkit._ports._store import Delete, Store, Write
from agentkit._storage._header_store import HeaderStore, id_in
from agentkit._storage._headers import FINAL_STATUSES, RunHeader, header_in, is_running, run_key
from agentkit._storage._scanning import Cursor, warn_skipped
from agentkit._values._errors import Conflict, DamagedRecord, UsageError


async def mark_restored(store: Store, headers: HeaderStore) -> int:
    """Have every run that can still go on doubt its new calls. Return how many there are."""
    await headers.make_current()
    count = 0
    async for entry in Cursor(store, "run/"):
        try:
            header = header_in(entry)
        except DamagedRecord as error:
            warn_skipped(error)
            continue
        if "parent" not in header and _can_go_on(header):
            await _set_mark(store, headers, id_in(entry), is_marked=True)
            count += 1
    return count


async def marked_runs(store: Store) -> list[str]:
    """Return the ids of the root runs that have the mark and can still go on."""
    found = []
    async for entry in Cursor(store, "run/"):
        with suppress(DamagedRecord):
            header = header_in(entry)
            if (
                "parent" not in header
                and header["terms"].get("after_restore")
                and _can_go_on(header)
            ):
                found.append(id_in(entry))
    return found


async def clear_mark(store: Store, headers: HeaderStore, run_id: str) -> None:
    """Let a run make new calls without asking.

    Raises:
        NotFound: There is no such run.
        UsageError: The run is running, so its process would store the mark again.
    """
    await headers.make_current()
    await _set_mark(store, headers, (await headers.get_root(run_id)).run_id, is_marked=False)


def _can_go_on(header: RunHeader) -> bool:
    can_be_retried = header["status"] == "failed" and "retried_as" not in header
    return can_be_retried or header["status"] not in FINAL_STATUSES


async def _set_mark(store: Store, headers: HeaderStore, run_id: str, *, is_marked: bool) -> None:
    lease_key = "lease/" + run_key(run_id)
    while True:
        _, old, version = await headers.get(run_id)
        if not is_marked and is_running(old) and await store.get(lease_key) is not None:
            raise UsageError(f"Run {run_id!r} is running. Clear it once it has paused.")
        new = old.copy()
        new["terms"] = old["terms"] | {"after_restore": is_marked}
        # Any process that still has the run must stop, and read the mark when it resumes.
        writes: list[Write] = [Delete(lease_key)] if is_marked else []
        with suppress(Conflict):
            await store.commit(writes + headers.change(run_id, old, new, expect=version))
            return
