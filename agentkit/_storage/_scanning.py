"""Listing many stored values, when a few of them may be damaged."""

import warnings
from collections.abc import AsyncIterator, Sequence

from agentkit._ports._store import Entry, Store
from agentkit._values._errors import DamagedRecord

_PAGE_SIZE = 500


async def scan(store: Store, prefix: str) -> AsyncIterator[Sequence[Entry]]:
    """Yield the values under `prefix` in pages. A damaged one is skipped with a warning."""
    after: str | None = None
    size = _PAGE_SIZE
    while True:
        try:
            page = await store.list(prefix, after=after, limit=size)
        except DamagedRecord as error:
            if size == 1:
                warn_skipped(error)
                after, size = error.key, _PAGE_SIZE
            else:
                size = 1  # read up to the damaged value one at a time
            continue
        if page:
            after = page[-1].key
            yield page
        if len(page) < size:
            return


async def scan_all(store: Store, prefix: str) -> list[Entry]:
    """Return all of the values under `prefix`. A damaged one is skipped with a warning."""
    return [entry async for page in scan(store, prefix) for entry in page]


def warn_skipped(error: DamagedRecord) -> None:
    """Tell the user that a listing left out a damaged record."""
    advice = " To delete the run, cancel it and then prune." if error.key.startswith("run/") else ""
    warnings.warn(f"{error} It was skipped.{advice}", RuntimeWarning, stacklevel=2)
