"""A board as the store holds it: a log of entries, and under the same key a head."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import anyio

from agentkit import Append, Context, Put, Store, Write
from agentkit.plugin import suspend_on_store_error
from agentkit_blackboard._entries import RAW, BoardEntry
from agentkit_blackboard._writing import channel_of, write

Draft = dict[str, Any]
"""An entry that has no position or time yet."""
_POLL = 0.5  # how soon a subscriber sees what another process posted
_PAGE = 1000


class Log:
    """With `kept`, writing marks the log as one that `memory://` must not drop."""

    def __init__(self, store: Store, key: str, *, kept: bool) -> None:
        self.store = store
        self.key = key
        self.marker = f"{key}/kept"
        self._kept = kept

    async def head(self) -> dict[str, Any]:
        async with suspend_on_store_error():
            entry = await self.store.get(self.key)
        return entry.value if entry else {"length": 0}

    async def slice(self, start: int, stop: int) -> list[BoardEntry]:
        async with suspend_on_store_error():
            items = await self.store.read(self.key, start=start, limit=max(0, stop - start))
        return [_entry(position, item) for position, item in enumerate(items, start)]

    async def page(self, start: int, stop: int) -> list[BoardEntry]:
        return await self.slice(start, min(stop, start + _PAGE))

    async def wait_for(self, start: int) -> list[BoardEntry]:
        """The next entries from `start`, once there are any."""
        channel = channel_of(self.store, self.key)
        while not (entries := await self.slice(start, start + _PAGE)):
            with anyio.move_on_after(_POLL):
                await channel.written.wait()
        return entries

    async def append(self, drafts: Sequence[Draft], ctx: Context[Any] | None) -> list[BoardEntry]:
        """Add entries: once, as part of a run, if there is a `ctx`."""
        start, at = await write(self.store, self.key, ctx, lambda: self._writes(drafts))
        return [_entry(at_, {**draft, "at": at}) for at_, draft in enumerate(drafts, int(start))]

    async def _writes(self, drafts: Sequence[Draft]) -> tuple[list[float], list[Write]]:
        head, now = await self.head(), time.time()
        start = head["length"]
        head["length"] += len(drafts)
        for draft in drafts:
            if draft["kind"] == "reset":
                head["resets"] = {**head.get("resets", {}), draft["task"] or "": start}
        items = [{**draft, "at": now} for draft in drafts]
        writes: list[Write] = [Append(self.key, items, expect=start), Put(self.key, head)]
        if self._kept:
            writes.append(Put(self.marker, True))
        return [start, now], writes


def _entry(position: int, item: Mapping[str, Any]) -> BoardEntry:
    return BoardEntry(
        position=position,
        task=item["task"],
        kind=item["kind"],
        severity=item["severity"],
        trust=item["trust"],
        author=item["author"],
        content=item["content"],
        at=item["at"],
    )


def withdrawn(entry: BoardEntry, head: Mapping[str, Any]) -> bool:
    """Whether a reset of the entry's task came after it.

    The task itself stands. So does the output of a sandboxed tool, which may not run again.
    """
    reset_at: int = head.get("resets", {}).get(entry.task or "", 0)
    return entry.position < reset_at and entry.kind not in ("task", RAW)
