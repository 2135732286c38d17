"""Pages of runs, read from the indexes."""

from collections.abc import Mapping
from typing import Any

from agentkit._ports._store import Store
from agentkit._storage._header_store import HeaderStore, StoredHeader
from agentkit._storage._index import listing_fields, listing_position, listing_prefix
from agentkit._storage._scanning import Cursor, warn_skipped
from agentkit._values._errors import DamagedRecord, NotFound

_MOST_SELECTIVE_FIRST = ("session_id", "user_id", "waiting_for", "status", "agent", "is_root")


async def list_runs(
    store: Store,
    headers: HeaderStore,
    filters: Mapping[str, Any],
    *,
    tenant_id: str | None,
    limit: int | None,
    after: str | None,
) -> list[StoredHeader]:
    """Return the newest runs that match every filter whose value is not None.

    One filter, together with the tenant, chooses the index. The others are checked run by run.

    Raises:
        NotFound: There is no run with the id `after`.
    """
    await headers.prepare_listings()
    wanted = [
        (name, filters[name]) for name in _MOST_SELECTIVE_FIRST if filters.get(name) is not None
    ]
    start = None
    if after is not None:
        if (last := await headers.find(after)) is None:
            raise NotFound(f"The page cannot begin after {after!r}, because there is no such run.")
        start = listing_position(after, last.header)
    cursors = []
    for field, value in wanted[:1] or [("is_root", True), ("is_root", False)]:
        prefix = listing_prefix("runs-by", field, value, tenant_id)
        cursors.append(Cursor(store, prefix, start and prefix + start, first_page=limit or 500))
    found: list[StoredHeader] = []
    while len(found) != limit and (run_id := await _next_id(cursors)) is not None:
        try:
            stored = await headers.find(run_id)
        except DamagedRecord as error:
            warn_skipped(error)
            continue
        # The run may have changed since its index entry was read.
        if stored is not None and set(wanted) <= set(listing_fields(stored.header)):
            found.append(stored)
    return found


async def _next_id(cursors: list[Cursor]) -> str | None:
    """Take the entry that comes first in any of the cursors, and return its run's id."""
    heads = {
        entry.key.rpartition("/")[2]: cursor
        for cursor in cursors
        if (entry := await cursor.peek()) is not None
    }
    run_id: str | None = (await anext(heads[min(heads)])).value if heads else None
    return run_id
