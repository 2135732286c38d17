"""Questions that wait for a person. They are stored under `pending/`, then under `answered/`."""

import time

from agentkit._ports._store import Delete, Entry, Put, Store, Write, store_key
from agentkit._storage._scanning import scan_all, warn_skipped
from agentkit._values._errors import Conflict, DamagedRecord, NotFound, UsageError
from agentkit._values._pending import Decision, Pending, load_pending
from agentkit._values._schema import schema_errors


class PendingItems:
    """The part of the run repository that keeps pending items and their answers."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, item: Pending) -> Write:
        """Return the write that lists an item, to be committed with its journal record."""
        return Put(store_key("pending", item.id), item)

    def withdraw(self, item_id: str) -> Write:
        """Return the write that removes an item from the list, if it is still unanswered."""
        return Delete(store_key("pending", item_id))

    def erase(self, item_id: str) -> list[Write]:
        """Return the writes that remove an item and its answer."""
        return [self.withdraw(item_id), Delete(store_key("answered", item_id))]

    async def unanswered(self) -> list[Pending]:
        """Return the items that wait for an answer and have not expired, oldest first."""
        items = []
        for entry in await scan_all(self._store, "pending/"):
            try:
                items.append(_item_in(entry))
            except DamagedRecord as error:
                warn_skipped(error)
        return sorted((i for i in items if not _has_expired(i)), key=lambda item: item.created_at)

    async def find(self, item_id: str) -> Pending | None:
        """Return an item, with its decision if it has one. An expired item is rejected here."""
        if entry := await self._store.get(store_key("pending", item_id)):
            item = _item_in(entry)
            if not _has_expired(item):
                return item
            expiry = Decision(action="reject", at=time.time(), reason="Nobody answered in time.")
            await self._store_decision(item, entry.version, expiry)
        entry = await self._store.get(store_key("answered", item_id))
        return _item_in(entry) if entry else None

    async def answer(self, item_id: str, decision: Decision, *, check: bool = True) -> Pending:
        """Store the answer to an item, and return the item with that decision.

        Args:
            item_id: The item.
            decision: The answer.
            check: Whether to refuse an answer that does not suit the item. An approver cannot
                correct its answer as a person can, so its bad arguments fail the call instead.

        Raises:
            NotFound: There is no such item.
            UsageError: The item has been answered already, or the answer does not suit it.
        """
        entry = await self._store.get(store_key("pending", item_id))
        if entry is not None and not _has_expired(item := _item_in(entry)):
            if check:
                _check_answer(item, decision)
            if await self._store_decision(item, entry.version, decision):
                return item
        answered = await self.find(item_id)
        if answered is None or answered.decision is None:
            raise NotFound(f"There is no pending item {item_id!r}.")
        earlier = answered.decision
        raise UsageError(
            f"Item {item_id!r} was already answered: {earlier.action}"
            + (f" by {earlier.by}" if earlier.by else "")
            + (f" ({earlier.reason})" if earlier.reason else ".")
        )

    async def _store_decision(self, item: Pending, version: int, decision: Decision) -> bool:
        """Return False if another answer was stored first."""
        item.decision = decision
        close = Delete(store_key("pending", item.id), expect=version)
        try:
            await self._store.commit([close, Put(store_key("answered", item.id), item)])
        except Conflict:
            return False
        return True


def _item_in(entry: Entry) -> Pending:
    try:
        return load_pending(entry.value)
    except (AttributeError, TypeError):
        raise DamagedRecord(entry.key, "it is not a pending item") from None


def _has_expired(item: Pending) -> bool:
    return item.expires_at is not None and item.expires_at <= time.time()


def _check_answer(item: Pending, decision: Decision) -> None:
    if decision.action == "resolve" and item.kind != "in_doubt":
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
