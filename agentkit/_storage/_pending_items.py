"""Questions that wait for a person. They are stored under `pending/`, then under `answered/`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agentkit._ports._store import Delete, Put, Store, Write, store_key
from agentkit._storage._header_store import HeaderStore
from agentkit._storage._headers import FINAL_STATUSES
from agentkit._storage._index import listing_prefix
from agentkit._storage._liveness import StoreClock
from agentkit._storage._pending_index import (
    INDEX,
    index_keys,
    item_fields,
    item_in,
    item_position,
    pending_key,
)
from agentkit._storage._scanning import Cursor, warn_skipped
from agentkit._values._clock import has_come
from agentkit._values._errors import Conflict, DamagedRecord, NotFound, UsageError
from agentkit._values._pending import Decision, Pending
from agentkit._values._schema import schema_errors


class PendingItems:
    """The part of the run repository that keeps pending items and their answers."""

    def __init__(self, store: Store, headers: HeaderStore, clock: StoreClock) -> None:
        self._store = store
        self._headers = headers
        self._clock = clock

    def add(self, item: Pending) -> list[Write]:
        """Return the writes that list an item, to be committed with its journal record."""
        return [Put(pending_key(item.id), item), *(Put(key, item.id) for key in index_keys(item))]

    def withdraw(self, item: Pending) -> list[Write]:
        """Return the writes that remove an item from the list, if it is still unanswered."""
        return [Delete(pending_key(item.id)), *map(Delete, index_keys(item))]

    def erase(self, item: Pending) -> list[Write]:
        """Return the writes that remove an item and its answer."""
        return [*self.withdraw(item), Delete(_answered_key(item.id))]

    async def unanswered(
        self,
        filters: Mapping[str, Any],
        *,
        tenant_id: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> list[Pending]:
        """Return the items that match, wait for an answer and have not expired, oldest first.

        The first filter whose value is not None chooses the index, together with the tenant.

        Raises:
            NotFound: There is no item with the id `after`.
        """
        await self._headers.make_current()
        wanted = [(name, value) for name, value in filters.items() if value is not None]
        prefix = listing_prefix(INDEX, *(wanted or [("all", True)])[0], tenant_id)
        start = None
        if after is not None:
            if (last := await self.find(after)) is None:
                raise NotFound(f"The page cannot begin after {after!r}, which is not an item.")
            start = prefix + item_position(last)
        items: list[Pending] = []
        cursor = Cursor(self._store, prefix, start, first_page=limit or 500)
        while len(items) != limit and (listed := await anext(cursor, None)) is not None:
            try:
                entry = await self._store.get(pending_key(listed.value))
                item = None if entry is None else item_in(entry)
            except DamagedRecord as error:
                warn_skipped(error)
                continue
            if item and set(wanted) <= set(item_fields(item)) and not await self._has_expired(item):
                items.append(item)
        return items

    async def find(self, item_id: str) -> Pending | None:
        """Return an item, with its decision if it has one. An expired item is rejected here."""
        while entry := await self._store.get(pending_key(item_id)):
            item = item_in(entry)
            if not await self._has_expired(item):
                return item
            now = self._clock.estimate()
            expiry = Decision(action="reject", at=now, reason="Nobody answered in time.")
            await self._store_decision(item, entry.version, expiry, wake=False)
        entry = await self._store.get(_answered_key(item_id))
        return item_in(entry) if entry else None

    async def answer(self, item_id: str, decision: Decision, *, by_person: bool = True) -> Pending:
        """Store the answer to an item, and return the item with that decision.

        Args:
            item_id: The item.
            decision: The answer.
            by_person: False if the run itself stores the answer of its approver or its caller.
                The run then needs no waking. An approver cannot correct its answer as a person
                can, so its bad arguments are not refused, and fail the call instead.

        Raises:
            NotFound: There is no such item.
            UsageError: The item has been answered already, or the answer does not suit it.
        """
        await self._headers.make_current()
        while entry := await self._store.get(pending_key(item_id)):
            if await self._has_expired(item := item_in(entry)):
                break
            if by_person:
                _check_answer(item, decision)
            if await self._store_decision(item, entry.version, decision, wake=by_person):
                return replace(item, decision=decision)
        answered = await self.find(item_id)
        if answered is None or answered.decision is None:
            raise NotFound(f"There is no pending item {item_id!r}.")
        earlier = answered.decision
        raise UsageError(
            f"Item {item_id!r} was already answered: {earlier.action}"
            + (f" by {earlier.by}" if earlier.by else "")
            + (f" ({earlier.reason})" if earlier.reason else ".")
        )

    async def _store_decision(
        self, item: Pending, version: int, decision: Decision, *, wake: bool
    ) -> bool:
        """Return False if another answer was stored first, or the item's run changed meanwhile."""
        await self._headers.make_current()
        writes: list[Write] = [
            Delete(pending_key(item.id), expect=version),
            *map(Delete, index_keys(item)),
            Put(_answered_key(item.id), replace(item, decision=decision)),
        ]
        with suppress(DamagedRecord):
            run = await self._headers.find(item.run_id) if wake else None
            if run is not None and run.header["status"] not in FINAL_STATUSES:
                writes += await self._headers.waking(run, "answer")
        try:
            await self._store.commit(writes)
        except Conflict:
            return False
        return True

    async def _has_expired(self, item: Pending) -> bool:
        return item.expires_at is not None and has_come(
            item.expires_at, await self._clock.wall_time()
        )


def _answered_key(item_id: str) -> str:
    return store_key("answered", item_id)


def _check_answer(item: Pending, decision: Decision) -> None:
    if item.kind == "external" and decision.action == "approve":
        raise UsageError(
            f"Item {item.id!r} is a call of the external tool {item.tool!r}. Resolve it with the "
            "tool's output, or reject it."
        )
    if decision.action == "resolve" and item.kind not in ("in_doubt", "external"):
        raise UsageError(f"Item {item.id!r} is not in doubt. Approve or reject it.")
    if decision.arguments is None:
        return
    if item.kind == "in_doubt":
        raise UsageError(f"Item {item.id!r} is in doubt, and can only run again as it was.")
    if item.schema is not None and (problems := schema_errors(item.schema, decision.arguments)):
        raise UsageError(
            f"These arguments do not fit the tool {item.tool!r}: {'; '.join(problems)}. "
            "Give all of its arguments, not only the changed ones. The item is still open."
        )
