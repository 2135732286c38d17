"""The keys under which an unanswered item is stored and listed."""

from typing import Any

from agentkit._ports._store import Entry, store_key
from agentkit._storage._index import listing_prefixes, time_key
from agentkit._values._errors import DamagedRecord
from agentkit._values._pending import Pending, load_pending

INDEX = "pending-by"


def pending_key(item_id: str) -> str:
    return store_key("pending", item_id)


def item_in(entry: Entry) -> Pending:
    try:
        return load_pending(entry.value)
    except (AttributeError, TypeError):
        raise DamagedRecord(entry.key, "it is not a pending item") from None


def item_fields(item: Pending) -> list[tuple[str, Any]]:
    """Return the filters that an item matches, apart from its tenant."""
    return [("run_id", item.run_id), ("user_id", item.user_id), ("kind", item.kind), ("all", True)]


def item_position(item: Pending) -> str:
    """Return the end of an item's keys in the listings, which sorts the oldest item first."""
    return f"{time_key(item.created_at)}-{item.id}"


def index_keys(item: Pending) -> list[str]:
    prefixes = listing_prefixes(INDEX, item_fields(item), item.tenant_id)
    return [prefix + item_position(item) for prefix in prefixes]
