"""Memory: facts about a user that outlast a session."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from agentkit import Context, DataError, Delete, Embedder, Put, Store, Trust, UsageError, Write
from agentkit.plugin import current_context, digest, new_id, store_key, suspend_on_store_error
from agentkit_loop._recall import Finder, embedded
from agentkit_loop._storage import Change, Recent, commit, is_atomic, pages

INDEX_FACTS = 20
MAX_KEY = 120
MAX_VALUE = 10_000
# The head lists more facts than a prompt shows. A session keeps its index, and so its prefix,
# for as long as all that it shows is still listed.
_LISTED = 2 * INDEX_FACTS
_CHANGES = 64

Record = dict[str, Any]
Line = list[str]
"""A fact in the index: its key, the start of its value, and its trust."""


@dataclass(frozen=True, slots=True)
class Fact:
    """Something remembered. `trust` is that of whoever wrote it."""

    key: str
    value: str
    trust: Trust = "trusted"
    updated_at: float = 0.0


def preview(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= MAX_KEY else line[: MAX_KEY - 1] + "…"


class Memory:
    """The facts on a store, by tenant and user. All agents on that store share them.

    Inside a run, a write carries the run's trust, and a read lowers it.
    """

    def __init__(self, store: Store, *, embedder: Embedder | None = None) -> None:
        self._store = store
        self._atomic = is_atomic(store)
        self._embedder = embedder
        self._finders: Recent[Finder] = Recent(256)

    async def update(
        self, facts: Mapping[str, str], *, user_id: str | None, tenant_id: str | None = None
    ) -> None:
        """Remember values by key, in place of any under the same keys."""
        records = await self._records(facts, time.time())
        await self._commit(partial(self._changing, store_key(tenant_id, user_id), records))

    async def search(
        self, query: str, *, user_id: str | None, tenant_id: str | None = None, limit: int = 5
    ) -> Sequence[Fact]:
        """The best matches first: by words, and by meaning too if there is an embedder."""
        owner = store_key(tenant_id, user_id)
        finder = self._finders.take(owner) or Finder(self._store, owner, self._embedder)
        self._finders.put(owner, finder)
        async with suspend_on_store_error():
            return _read(await finder.search(query, limit))

    async def delete(self, key: str, *, user_id: str | None, tenant_id: str | None = None) -> bool:
        """Forget a fact. It returns False if there was none."""
        owner = store_key(tenant_id, user_id)
        return await self._commit(partial(self._removing, owner, key.strip()))

    async def clear(self, *, user_id: str | None, tenant_id: str | None = None) -> int:
        """Forget all that is held on a user, and return how many facts that was."""
        owner, count = store_key(tenant_id, user_id), 0
        head = [Delete(f"memory-head/{owner}")] if self._atomic else []
        async with suspend_on_store_error():
            async for page in pages(self._store, f"memory/{owner}/"):
                await self._store.commit([*head, *(Delete(entry.key) for entry in page)])
                count += len(page)
            if head:
                await self._store.commit(head)
        self._finders.take(owner)
        return count

    async def _change_once(self, ctx: Context[Any], key: str, value: str | None) -> bool:
        """Set a fact, or with None remove it, in such a way that a replay does not do it again."""
        owner, key = store_key(ctx.tenant_id, ctx.user_id), key.strip()
        shared, now = self._store is ctx.runtime.store, time.time()
        if not shared and (began := await ctx.step("now", lambda: now)) != now:
            # The first try may have been stored, and whatever was written since must stand.
            async with suspend_on_store_error():
                now, stored = began, await self._store.get(_fact_key(owner, key))
            if stored is None and value is None:  # the first try may have removed it
                return True
            if stored is not None and stored.value["at"] >= began:
                return True
        if value is None:
            change = partial(self._removing, owner, key)
        else:
            change = partial(self._changing, owner, await self._records({key: value}, now))
        return await (ctx.transact("memory", change) if shared else self._commit(change))

    async def _commit(self, change: Change[bool]) -> bool:
        async with suspend_on_store_error():
            return await commit(self._store, change)

    async def _index(self, owner: str) -> Sequence[Line]:
        """The newest facts, in one read."""
        if not self._atomic:
            return (await self._lines(owner))[:_LISTED]
        head = await self._store.get(f"memory-head/{owner}")
        return head.value["recent"] if head else ()

    async def _records(self, facts: Mapping[str, str], now: float) -> dict[str, Record | None]:
        ctx = current_context()
        trust = "trusted" if ctx is None else ctx.trust
        records: list[Record] = [
            {"key": _checked(key, value), "value": value, "trust": trust, "at": now}
            for key, value in facts.items()
        ]
        if self._embedder is not None:
            records = await embedded(self._embedder, records)
        return {record["key"]: record for record in records}

    async def _removing(self, owner: str, key: str) -> tuple[bool, Sequence[Write]]:
        if await self._store.get(_fact_key(owner, key)) is None:
            return False, ()
        return await self._changing(owner, {key: None})

    async def _changing(
        self, owner: str, records: Mapping[str, Record | None]
    ) -> tuple[bool, Sequence[Write]]:
        keys = [_fact_key(owner, key) for key in records]
        writes: list[Write] = [
            Delete(key) if record is None else Put(key, record)
            for key, record in zip(keys, records.values(), strict=True)
        ]
        if not self._atomic:  # writers would overwrite each other's changes to a head
            return True, writes
        entry = await self._store.get(f"memory-head/{owner}")
        head: Record = entry.value if entry else {"epoch": new_id(), "serial": 0, "changed": []}
        added = [_line(record) for record in reversed([*records.values()]) if record is not None]
        kept = [line for line in head.get("recent", ()) if line[0] not in records]
        if head.get("older") and len(added) + len(kept) < INDEX_FACTS:
            kept = [line for line in await self._lines(owner) if line[0] not in records]
            head["older"] = False
        head["older"] = head.get("older", False) or len(added) + len(kept) > _LISTED
        head["recent"] = [*added, *kept][:_LISTED]
        head["serial"] += len(keys)
        head["changed"] = [*head["changed"], *(k.rpartition("/")[2] for k in keys)][-_CHANGES:]
        version = entry.version if entry else 0
        return True, [*writes, Put(f"memory-head/{owner}", head, expect=version)]

    async def _lines(self, owner: str) -> Sequence[Line]:
        return [_line(record) for record in await self._newest_first(owner)]

    async def _newest_first(self, owner: str) -> Sequence[Record]:
        found = [e.value async for page in pages(self._store, f"memory/{owner}/") for e in page]
        return sorted(found, key=lambda record: (-record["at"], record["key"]))

    async def list(self, *, user_id: str | None, tenant_id: str | None = None) -> Sequence[Fact]:
        """All that is held on a user, newest first."""
        async with suspend_on_store_error():
            return _read(await self._newest_first(store_key(tenant_id, user_id)))


def _fact_key(owner: str, key: str) -> str:
    return f"memory/{owner}/{digest(key)}"


def _line(record: Record) -> Line:
    return [record["key"], preview(record["value"]), record["trust"]]


def _checked(key: str, value: str) -> str:
    if not isinstance(key, str) or not isinstance(value, str):
        raise UsageError(f"A fact's key and value are strings, unlike those of {key!r:.60}.")
    if not 0 < len(key.strip()) <= MAX_KEY:
        raise DataError(f"A fact's key has 1 to {MAX_KEY} characters, not {len(key.strip()):,}.")
    if len(value) > MAX_VALUE:
        raise DataError(f"A fact has up to {MAX_VALUE:,} characters, not {len(value):,}. Split it.")
    return key.strip()


def _read(records: Sequence[Record]) -> list[Fact]:
    facts = [Fact(r["key"], r["value"], r["trust"], r["at"]) for r in records]
    if (ctx := current_context()) is not None:
        for fact in facts:
            ctx.lower_trust(fact.trust)
    return facts
