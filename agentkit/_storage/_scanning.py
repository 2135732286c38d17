"""Listing many stored values, when a few of them may be damaged."""

import warnings
from collections.abc import AsyncIterator, Sequence

from agentkit._ports._store import PAGE_SIZE, Entry, Store
from agentkit._values._errors import DamagedRecord


async def read_page(store: Store, prefix: str, after: str | None, limit: int) -> Sequence[Entry]:
    """Do what `Store.list` does, but skip a damaged value with a warning."""
    try:
        return await store.list(prefix, after=after, limit=limit)
    except DamagedRecord:
        page: list[Entry] = []
    while len(page) < limit:
        try:
            if not (found := await store.list(prefix, after=after, limit=1)):
                break
        except DamagedRecord as error:
            warn_skipped(error)
            after = error.key
        else:
            page += found
            after = found[0].key
    return page


class Cursor:
    """Reads the values under a prefix one by one. It asks the store for ever larger pages.

    Args:
        store: Where the values are.
        prefix: The beginning of their keys.
        after: Begin after this key.
        first_page: How many values to ask for at first.
    """

    def __init__(
        self, store: Store, prefix: str, after: str | None = None, *, first_page: int = PAGE_SIZE
    ) -> None:
        self._store = store
        self._prefix = prefix
        self._after = after
        self._page_size = min(first_page, PAGE_SIZE)
        self._unread: list[Entry] = []  # in reverse order
        self._has_more = True

    async def peek(self) -> Entry | None:
        """Return the next value without moving past it, or None at the end."""
        if not self._unread and self._has_more:
            page = await read_page(self._store, self._prefix, self._after, self._page_size)
            self._unread, self._has_more = [*reversed(page)], len(page) == self._page_size
            self._after = page[-1].key if page else None
            self._page_size = min(self._page_size * 4, PAGE_SIZE)
        return self._unread[-1] if self._unread else None

    def __aiter__(self) -> "Cursor":
        return self

    async def __anext__(self) -> Entry:
        if await self.peek() is None:
            raise StopAsyncIteration
        return self._unread.pop()


async def scan(store: Store, prefix: str) -> AsyncIterator[Sequence[Entry]]:
    """Yield the values under `prefix` in pages. A damaged one is skipped with a warning."""
    after: str | None = None
    while page := await read_page(store, prefix, after, PAGE_SIZE):
        yield page
        if len(page) < PAGE_SIZE:
            return
        after = page[-1].key


async def scan_all(store: Store, prefix: str, after: str | None = None) -> list[Entry]:
    """Return all of the values under `prefix`. A damaged one is skipped with a warning."""
    return [entry async for entry in Cursor(store, prefix, after)]


def warn_skipped(error: DamagedRecord) -> None:
    """Tell the user that a listing left out a damaged record."""
    advice = " To delete the run, cancel it and then prune." if error.key.startswith("run/") else ""
    warnings.warn(f"{error} It was skipped.{advice}", RuntimeWarning, stacklevel=2)
