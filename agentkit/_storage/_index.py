"""The indexes of stored runs.

Every index entry is computed from a run's header, and is written or deleted in the same commit as
the header. An index therefore never disagrees with the runs, and no key is shared between runs.

| Prefix | Has an entry for | In order of |
|---|---|---|
| `runs-by/` | Each filter of a listing that a run matches | Newest first |
| `due/` | Each reason to wake a paused run, and each schedule | When it is due |
| `queued/` | Each run that waits in a queue | Queue, agent and turn |
| `place/` | Each place in a queue that is taken | Queue |
| `unattended/` | Each running run that has no caller, such as one that a timer woke | Id |
| `blocked/` | Each run whose last attempt was blocked | Time |
| `ended/` | Each ended run that another process may remember as paused or queued | Time |
| `changed/` | Each ended run that records its events. `_event_log.py` adds entries too | Time |
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NotRequired, TypedDict

from agentkit._ports._store import Delete, Put, Write, store_key
from agentkit._storage._headers import (
    FINAL_STATUSES,
    QueueEntry,
    RunHeader,
    public_status,
    waits_in,
)
from agentkit._values._json import digest

DUE, QUEUED, PLACE, UNATTENDED, ENDED = "due/", "queued/", "place/", "unattended/", "ended/"
CHANGED, BLOCKED = "changed/", "blocked/"
INDEXES = ("runs-by/", DUE, QUEUED, PLACE, UNATTENDED, ENDED, CHANGED, BLOCKED)
_END_OF_TIME = 3e11  # It is after the year 9999, and its microseconds have 18 digits.


class RunSummary(TypedDict):
    """What a process must know to decide whether it can resume a run, without reading it."""

    run: str
    agent: str
    needs: NotRequired[list[str]]
    auto: NotRequired[bool]
    remote: NotRequired[bool]
    undoing: NotRequired[str]
    parent: NotRequired[str]


def summary_of(run_id: str, header: RunHeader) -> RunSummary:
    summary = RunSummary(run=run_id, agent=header["agent"])
    for name in ("needs", "auto", "remote", "undoing", "parent"):
        if header.get(name):
            summary[name] = header[name]
    return summary


def time_key(at: float) -> str:
    """Write a time so that the keys sort as the times do."""
    return f"{round(min(max(at, 0), _END_OF_TIME) * 1e6):018d}"


def time_in(key: str) -> float:
    """Return the time with which the last part of a key begins."""
    return int(key.rpartition("/")[2][:18]) / 1e6


@lru_cache(maxsize=256, typed=True)  # Each change of a header needs the same few prefixes twice.
def listing_prefix(index: str, field: str, value: object, tenant_id: str | None = None) -> str:
    """Return the prefix of the entries that match one filter, for one tenant or for all."""
    return f"{index}/{field}/{digest([value, tenant_id])}/"


def listing_prefixes(index: str, fields: list[tuple[str, Any]], tenant_id: str | None) -> list[str]:
    """Return the prefixes under which something with these fields is listed."""
    return [
        listing_prefix(index, field, value, tenant)
        for tenant in ((None,) if tenant_id is None else (None, tenant_id))
        for field, value in fields
        if value is not None
    ]


def listing_fields(header: RunHeader) -> list[tuple[str, Any]]:
    """Return the filters that a run matches, apart from its tenant."""
    config = header["terms"]
    return [
        ("session_id", config.get("session_id")),
        ("user_id", config.get("user_id")),
        *(("waiting_for", kind) for kind in sorted({wait["kind"] for wait in waits_in(header)})),
        ("status", public_status(header)),
        ("agent", header["agent"]),
        ("is_root", "parent" not in header),
    ]


def listing_position(run_id: str, header: RunHeader) -> str:
    """Return the end of a run's keys in the listings, which sorts the newest run first."""
    return f"{round(_END_OF_TIME) * 10**6 - round(header['started'] * 1e6):018d}-{digest(run_id)}"


def queue_position(run_id: str, header: RunHeader) -> str:
    """Return the key of a queued run. Runs that any one process can take share its last folder."""
    queue = header["queue"]
    turn = f"{0 if 'pending' in header else 1}-{time_key(queue['since'])}-{digest(run_id)}"
    return f"{QUEUED}{queue['lane']}/{digest([header['agent'], header.get('needs')])}/{turn}"


def blocked_key(run_id: str, header: RunHeader) -> str:
    return f"{BLOCKED}{time_key(header['blocked']['since'])}-{digest(run_id)}"


def place_key(queue: QueueEntry) -> str:
    return f"{PLACE}{queue['lane']}/{queue['place']}"


def index_entries(
    run_id: str, header: RunHeader, *, listings: bool = True, endings: bool = True
) -> dict[str, object]:
    """Return the keys and values that the indexes have for a run.

    Args:
        run_id: The run.
        header: Its header.
        listings: Whether to include the entries under `runs-by/`.
        endings: Whether to include the entries that tell other processes that it has ended.
    """
    entries: dict[str, object] = {}
    status, queue = header["status"], header.get("queue")
    if listings:
        position, tenant_id = listing_position(run_id, header), header["terms"].get("tenant_id")
        for prefix in listing_prefixes("runs-by", listing_fields(header), tenant_id):
            entries[prefix + position] = run_id
    if "blocked" in header and status not in FINAL_STATUSES:
        entries[blocked_key(run_id, header)] = summary_of(run_id, header)
    if "parent" in header:  # a child run is resumed only by its caller
        return entries
    if status == "running":
        if queue is not None:
            entries[place_key(queue)] = run_id
        is_served = "auto" in header and "events" in header  # its client can only watch it
        if is_served or not header.keys().isdisjoint(("queue", "schedule", "woken", "undoing")):
            entries[UNATTENDED + store_key(run_id)] = run_id
    elif status in FINAL_STATUSES:
        if endings and (queue is not None or "pending" in header):
            entries[f"{ENDED}{time_key(header['updated'])}-{digest(run_id)}"] = run_id
        if endings and header.get("events"):
            entries[f"{CHANGED}{time_key(header['updated'])}-{digest(run_id)}"] = run_id
    elif status == "queued" and queue is not None:
        summary = summary_of(run_id, header)
        entries[queue_position(run_id, header)] = {**summary, "limit": queue["concurrency"]}
    elif status != "blocked":
        for reason, at in header.get("wake", {}).items():
            key = f"{DUE}{time_key(at)}-{digest([run_id, reason])}"
            entries[key] = {**summary_of(run_id, header), "reason": reason}
    return entries


def index_changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[Write]:
    """Return the writes that turn one set of entries into another."""
    writes: list[Write] = [Delete(key) for key in old if key not in new]
    for key, value in new.items():
        if old.get(key) != value:
            # A place in a queue is the one entry that two runs may compete for.
            writes.append(Put(key, value, expect=0 if key.startswith(PLACE) else None))
    return writes
