"""The version of the stored format, and the upgrade from format 1.

Format 2 keeps everything that format 1 has, and adds indexes and the record of usage. The upgrade
builds those in small commits. Each commit also stores how far the upgrade has come, and expects
the progress that it started from. So it can be interrupted, and several processes may attempt it
at once. No process writes anything else before the upgrade is complete.
"""

from contextlib import suppress
from typing import Any

from agentkit._ports._store import Entry, Put, Store, Write, key_parts
from agentkit._storage._headers import FINAL_STATUSES, RunHeader, header_in, run_key
from agentkit._storage._index import index_changes, index_entries
from agentkit._storage._pending_index import index_keys, item_in, pending_key
from agentkit._storage._records import read_records
from agentkit._storage._scanning import read_page, warn_skipped
from agentkit._storage._usage import UsageRow, usage_entry
from agentkit._values._errors import Conflict, DamagedRecord, StoreError
from agentkit._values._waits import StoredWait

FORMAT = 2
_KEY = "meta/format"
_RUNS_PER_COMMIT = 100


async def check_format(store: Store) -> bool:
    """Return whether the store has the current format, or raise `StoreError` if it is newer."""
    return _version_in(await store.get(_KEY)) == FORMAT


def _version_in(entry: Entry | None) -> int:
    version: int = 1 if entry is None else entry.value["version"]
    if version > FORMAT:
        raise StoreError(
            f"The store has format {version}, but this release of agentkit only reads formats "
            f"up to {FORMAT}. Upgrade agentkit."
        )
    return version


async def upgrade(store: Store) -> None:
    """Bring a store to the current format. An empty store only gets the version."""
    while _version_in(entry := await store.get(_KEY)) < FORMAT:
        after = None if entry is None else entry.value["after"]
        page = await read_page(store, "run/", after, _RUNS_PER_COMMIT)
        writes: list[Write] = []
        for run in page:
            try:
                writes += await _upgrade_run(store, run)
            except DamagedRecord as error:
                warn_skipped(error)
        progress: dict[str, Any] = {"version": FORMAT}
        if len(page) == _RUNS_PER_COMMIT:
            progress = {"version": 1, "after": page[-1].key}
        with suppress(Conflict):  # another process has done this page
            await store.commit([Put(_KEY, progress, expect=entry.version if entry else 0), *writes])
            if progress["version"] == FORMAT:
                return


async def _upgrade_run(store: Store, entry: Entry) -> list[Write]:
    run_id, header = key_parts(entry.key)[1] or "", header_in(entry)
    writes: list[Write] = []
    try:
        records = await read_records(store, run_key(run_id))
    except DamagedRecord as error:
        warn_skipped(error)
        records = {}
    for key, record in records.items():
        # A child run's usage is counted from its own journal. Format 1 has no time for each call.
        if "usage" in record and "child" not in record:
            at, config = header.get("updated") or header["started"], header["terms"]
            owner = config.get("tenant_id"), config.get("user_id")
            row = UsageRow(at, *owner, header["agent"], None, record["usage"])
            writes.append(usage_entry(row, [run_id, key]))
    if header["status"] not in FINAL_STATUSES:
        for record in records.values():
            with suppress(DamagedRecord):
                if "item" in record and (
                    item := await store.get(pending_key(record["item"]["id"]))
                ):
                    writes += [Put(key, record["item"]["id"]) for key in index_keys(item_in(item))]
    if header["status"] == "paused":
        await _add_waits(store, header)
        writes.append(Put(entry.key, header))
    return writes + index_changes({}, index_entries(run_id, header))


async def _add_waits(store: Store, header: RunHeader) -> None:
    """Say in a paused run's header what it waits for, and when it is ready to go on."""
    waits, ready_at = [], []
    for item_id in header["pending"]:
        until = None
        with suppress(DamagedRecord):
            if (entry := await store.get(pending_key(item_id))) is None:
                ready_at.append(header["updated"])
            elif (until := item_in(entry).expires_at) is not None:
                ready_at.append(until)
        waits.append(StoredWait(id=item_id, kind="person", name=item_id, until=until))
    header["waits"] = waits
    if ready_at:
        header["wake"] = {"answer": min(ready_at)}
