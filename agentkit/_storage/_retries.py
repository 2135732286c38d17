"""Storing the run that continues a failed one."""

from collections.abc import Sequence
from functools import partial

from agentkit._ports._store import Append, Store, Write
from agentkit._storage._header_store import HeaderStore, StoredHeader
from agentkit._storage._headers import RunHeader, origin_of, run_key
from agentkit._storage._records import child_run_id, merge_batches
from agentkit._storage._retry_journal import RetryJournal
from agentkit._storage._undo import was_undone
from agentkit._values._errors import UsageError


async def find_run_to_continue(headers: HeaderStore, run_ids: Sequence[str]) -> StoredHeader | None:
    """Return the first of these runs that ever began."""
    for run_id in run_ids:
        if (stored := await headers.find(run_id)) and not stored.header.get("placeholder"):
            return stored
    return None


async def store_retry(
    store: Store, headers: HeaderStore, failed: StoredHeader, run_id: str, header: RunHeader
) -> None:
    """Store a new run with the journal of a failed one, and link the two, in one commit.

    Raises:
        UsageError: Calls of the failed run were undone.
        Conflict: The new id is in use, or the failed run has changed since it was read.
    """
    key = run_key(failed.run_id)
    batches = await store.read(key)
    if any(map(was_undone, merge_batches(key, batches).values())):
        raise UsageError(
            f"Run {failed.run_id!r} cannot be retried, because its calls were undone. A retry "
            "would go on as if they still stood. Start a new run instead."
        )
    child_id = partial(child_run_id, run_id, header["started"])
    records = RetryJournal(key, batches, failed.header["end"], child_id).records
    new, old = header.copy(), failed.header.copy()
    new["retry_of"], new["origin"] = failed.run_id, origin_of(failed.run_id, failed.header)
    old["retried_as"] = run_id
    writes: list[Write] = [Append(run_key(run_id), ([each] for each in records.items()))]
    writes += headers.creation(run_id, new)
    writes += headers.change(failed.run_id, failed.header, old, expect=failed.version)
    await store.commit(writes)
