"""The stored form of a user's facts.

Each fact has a record of its own. On a store with atomic commits, each user also has a head record,
which saves readers from listing all of the facts. It has these fields:

- `recent`: the index entries of the newest facts. `older` says whether there are more facts.
- `serial`: how many changes have been made. `changed` names the facts of the latest ones.
- `epoch`: a random id. It is new after the facts are cleared, when `serial` starts again.

In this package, `owner` is always `store_key(tenant_id, user_id)`.
"""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from agentkit import Context, DataError, Delete, Embedder, Put, Store, UsageError, Write
from agentkit.plugin import (
    current_context,
    digest,
    list_pages,
    new_id,
    store_key,
    suspend_on_store_error,
)
from agentkit_loop._embedding import with_vectors
from agentkit_loop._storage import Transaction, is_atomic, run_transaction

INDEX_FACTS = 20
"""How many facts a system prompt lists."""
MAX_KEY_LENGTH = 120
MAX_VALUE_LENGTH = 10_000
# The head lists more facts than a prompt shows. A session keeps its prompt, and so the provider's
# cache, for as long as every fact in the prompt is still listed.
_FACTS_IN_HEAD = 2 * INDEX_FACTS
_CHANGES_IN_HEAD = 64

Record = dict[str, Any]
IndexEntry = list[str]
"""A fact as the index lists it: its key, the start of its value, and its trust."""


class FactStore:
    """Reads and writes the facts on a store, and keeps each user's head record up to date."""

    def __init__(self, store: Store, embedder: Embedder | None) -> None:
        self.store = store
        self._is_atomic = is_atomic(store)
        self._embedder = embedder

    async def read_index(self, owner: str) -> Sequence[IndexEntry]:
        """Return the newest facts. On an atomic store this takes one read."""
        if not self._is_atomic:
            return (await self._all_index_entries(owner))[:_FACTS_IN_HEAD]
        head = await self.store.get(head_key(owner))
        return head.value["recent"] if head else ()

    async def read_all(self, owner: str) -> Sequence[Record]:
        """Return the records of all facts, newest first."""
        prefix = facts_prefix(owner)
        records = [entry.value async for page in list_pages(self.store, prefix) for entry in page]
        return sorted(records, key=lambda record: (-record["at"], record["key"]))

    async def update(self, owner: str, facts: Mapping[str, str]) -> None:
        records = await self._new_records(facts, time.time())
        await self._commit(partial(self._plan_changes, owner, records))

    async def delete(self, owner: str, key: str) -> bool:
        """Delete a fact, and return whether it existed."""
        return await self._commit(partial(self._plan_deletion, owner, key.strip()))

    async def clear(self, owner: str) -> int:
        """Delete all of the owner's facts, and return how many there were."""
        count = 0
        delete_head = [Delete(head_key(owner))] if self._is_atomic else []
        async with suspend_on_store_error():
            async for page in list_pages(self.store, facts_prefix(owner)):
                await self.store.commit([*delete_head, *(Delete(entry.key) for entry in page)])
                count += len(page)
            if delete_head:
                await self.store.commit(delete_head)
        return count

    async def change_once(self, ctx: Context[Any], key: str, value: str | None) -> bool:
        """Set a fact of the run's user, or delete it if `value` is None. A replay does neither.

        Returns:
            False if there was no such fact to delete, and otherwise True.
        """
        owner, key = store_key(ctx.tenant_id, ctx.user_id), key.strip()
        is_runtime_store, now = self.store is ctx.runtime.store, time.time()
        # On another store, the write and its record in the journal cannot be one commit.
        if not is_runtime_store and (first_try_at := await ctx.step("now", lambda: now)) != now:
            # The first try may have been stored, and whatever was written since must be kept.
            async with suspend_on_store_error():
                now, stored = first_try_at, await self.store.get(_fact_key(owner, key))
            if stored is None and value is None:  # The first try may have deleted it.
                return True
            if stored is not None and stored.value["at"] >= first_try_at:
                return True
        if value is None:
            change = partial(self._plan_deletion, owner, key)
        else:
            change = partial(self._plan_changes, owner, await self._new_records({key: value}, now))
        return await (ctx.transact("memory", change) if is_runtime_store else self._commit(change))

    async def _commit(self, transaction: Transaction[bool]) -> bool:
        async with suspend_on_store_error():
            return await run_transaction(self.store, transaction)

    async def _new_records(self, facts: Mapping[str, str], now: float) -> dict[str, Record | None]:
        ctx = current_context()
        trust = "trusted" if ctx is None else ctx.trust
        records: list[Record] = []
        for key, value in facts.items():
            _check_fact(key, value)
            records.append({"key": key.strip(), "value": value, "trust": trust, "at": now})
        if self._embedder is not None:
            records = await with_vectors(self._embedder, records)
        return {record["key"]: record for record in records}

    async def _plan_deletion(self, owner: str, key: str) -> tuple[bool, Sequence[Write]]:
        if await self.store.get(_fact_key(owner, key)) is None:
            return False, ()
        return await self._plan_changes(owner, {key: None})

    async def _plan_changes(
        self, owner: str, records: Mapping[str, Record | None]
    ) -> tuple[bool, Sequence[Write]]:
        """Return the writes that store these records, and delete the facts that map to None."""
        keys = [_fact_key(owner, key) for key in records]
        writes: list[Write] = [
            Delete(key) if record is None else Put(key, record)
            for key, record in zip(keys, records.values(), strict=True)
        ]
        if not self._is_atomic:  # Writers would overwrite each other's changes to a head record.
            return True, writes
        entry = await self.store.get(head_key(owner))
        head: Record = entry.value if entry else {"epoch": new_id(), "serial": 0, "changed": []}
        added = [_index_entry(each) for each in reversed([*records.values()]) if each is not None]
        kept = [each for each in head.get("recent", ()) if each[0] not in records]
        if head.get("older") and len(added) + len(kept) < INDEX_FACTS:
            kept = [each for each in await self._all_index_entries(owner) if each[0] not in records]
            head["older"] = False
        head["older"] = head.get("older", False) or len(added) + len(kept) > _FACTS_IN_HEAD
        head["recent"] = [*added, *kept][:_FACTS_IN_HEAD]
        head["serial"] += len(keys)
        changed = [key.rpartition("/")[2] for key in keys]
        head["changed"] = [*head["changed"], *changed][-_CHANGES_IN_HEAD:]
        version = entry.version if entry else 0
        return True, [*writes, Put(head_key(owner), head, expect=version)]

    async def _all_index_entries(self, owner: str) -> Sequence[IndexEntry]:
        return [_index_entry(record) for record in await self.read_all(owner)]


def head_key(owner: str) -> str:
    return f"memory-head/{owner}"


def facts_prefix(owner: str) -> str:
    return f"memory/{owner}/"


def preview(text: str) -> str:
    """Return the text on one line, shortened to the length of the longest key."""
    line = " ".join(text.split())
    return line if len(line) <= MAX_KEY_LENGTH else line[: MAX_KEY_LENGTH - 1] + "…"


def _fact_key(owner: str, key: str) -> str:
    return facts_prefix(owner) + digest(key)


def _index_entry(record: Record) -> IndexEntry:
    return [record["key"], preview(record["value"]), record["trust"]]


def _check_fact(key: str, value: str) -> None:
    if not isinstance(key, str) or not isinstance(value, str):
        raise UsageError(
            f"A fact's key and value must be strings, but got the key {key!r:.60} and a value of "
            f"type {type(value).__name__}. Convert them with str() or json.dumps()."
        )
    if not 0 < len(key.strip()) <= MAX_KEY_LENGTH:
        raise DataError(
            f"A fact's key must have 1 to {MAX_KEY_LENGTH} characters, but {key!r:.60} has "
            f"{len(key.strip()):,}. Use a short name as the key, and put the text in the value."
        )
    if len(value) > MAX_VALUE_LENGTH:
        raise DataError(
            f"A fact's value may have up to {MAX_VALUE_LENGTH:,} characters, but the value of "
            f"{key!r} has {len(value):,}. Split it into several facts."
        )
