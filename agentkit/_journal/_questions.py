"""Pending items in the store: open under `pending/`, then kept under `answered/`."""

import time

from agentkit._ports._store import Delete, Put, Store, Write, store_key
from agentkit._values._errors import Conflict, NotFound, UsageError
from agentkit._values._pending import Decision, Pending, load_pending


def open_question(item: Pending) -> Write:
    return Put(store_key("pending", item.id), item)


def forget_question(item_id: str) -> list[Write]:
    return [Delete(store_key("pending", item_id)), Delete(store_key("answered", item_id))]


def expired(item: Pending) -> bool:
    return item.expires_at is not None and item.expires_at <= time.time()


async def open_questions(store: Store) -> list[Pending]:
    items = [load_pending(entry.value) for entry in await store.list("pending/")]
    return sorted((item for item in items if not expired(item)), key=lambda item: item.created_at)


async def find_question(store: Store, item_id: str) -> Pending | None:
    """The item as it stands. One whose time is up is rejected here, once and for all."""
    if entry := await store.get(store_key("pending", item_id)):
        item = load_pending(entry.value)
        if not expired(item):
            return item
        lapse = Decision(action="reject", at=time.time(), reason="Nobody answered in time.")
        await _close(store, item, entry.version, lapse)
    entry = await store.get(store_key("answered", item_id))
    return load_pending(entry.value) if entry else None


async def answer(store: Store, item_id: str, decision: Decision) -> Pending:
    """Record the one answer that an item takes."""
    entry = await store.get(store_key("pending", item_id))
    if entry is not None and not expired(item := load_pending(entry.value)):
        if decision.action == "resolve" and item.kind != "in_doubt":
            raise UsageError(f"Item {item_id!r} is not in doubt. Approve or reject it.")
        if decision.arguments is not None and item.kind == "in_doubt":
            raise UsageError(f"Item {item_id!r} is in doubt, and can only run again as it was.")
        if await _close(store, item, entry.version, decision):
            return item
    known = await find_question(store, item_id)
    if known is None or known.decision is None:
        raise NotFound(f"There is no pending item {item_id!r}.")
    earlier = known.decision
    raise UsageError(
        f"Item {item_id!r} was already answered: {earlier.action}"
        + (f" by {earlier.by}" if earlier.by else "")
        + (f" ({earlier.reason})" if earlier.reason else ".")
    )


async def _close(store: Store, item: Pending, version: int, decision: Decision) -> bool:
    item.decision = decision
    try:
        await store.commit(
            [
                Delete(store_key("pending", item.id), expect=version),
                Put(store_key("answered", item.id), item),
            ]
        )
    except Conflict:
        return False
    return True
