"""A board as the store holds it: a log of entries, and under the same key a head."""

import time
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import anyio

from agentkit import Append, Conflict, Context, Put, Store, Write
from agentkit.plugin import Signal
from agentkit_blackboard._entries import BoardEntry

Draft = dict[str, Any]
"""An entry that has no position or time yet."""
_POLL = 0.5  # how soon a subscriber sees what another process posted
_PAGE = 1000


class _Channel:
    """What the writers and subscribers of one board share within a process."""

    def __init__(self) -> None:
        self.turn = anyio.Lock(fast_acquire=True)
        self.posted = Signal()


_channels: WeakValueDictionary[tuple[int, str], _Channel] = WeakValueDictionary()


class Log:
    """With `kept`, writing marks the log as one that `memory://` must not drop."""

    def __init__(self, store: Store, key: str, *, kept: bool) -> None:
        self.store = store
        self.key = key
        self.marker = f"{key}/kept"
        self._kept = kept

    async def head(self) -> dict[str, Any]:
        entry = await self.store.get(self.key)
        return entry.value if entry else {"length": 0}

    async def slice(self, start: int, stop: int) -> list[BoardEntry]:
        items = await self.store.read(self.key, start=start, limit=max(0, stop - start))
        return [_entry(position, item) for position, item in enumerate(items, start)]

    async def page(self, start: int, stop: int) -> list[BoardEntry]:
        return await self.slice(start, min(stop, start + _PAGE))

    async def wait_for(self, start: int) -> list[BoardEntry]:
        """The next entries from `start`, once there are any."""
        channel = self._channel()
        while not (entries := await self.slice(start, start + _PAGE)):
            with anyio.move_on_after(_POLL):
                await channel.posted.wait()
        return entries

    async def append(
        self, drafts: Sequence[Draft], ctx: Context[Any] | None, also: Sequence[Write] = ()
    ) -> list[BoardEntry]:
        """Add entries and commit `also` with them: once, as part of a run, if there is a `ctx`."""
        channel, has_turn = self._channel(), False

        async def transaction() -> tuple[list[float], list[Write]]:
            nonlocal has_turn
            if not has_turn:  # writers in one process queue, and only processes ever conflict
                await channel.turn.acquire()
                has_turn = True
            return await self._writes(drafts, also)

        try:
            if ctx is not None:
                start, at = await ctx.transact("board:post", transaction)
            while ctx is None:
                (start, at), writes = await transaction()
                try:
                    await self.store.commit(writes)
                    break
                except Conflict:
                    continue
        finally:
            if has_turn:
                channel.turn.release()
                channel.posted.notify()
        return [_entry(at_, {**draft, "at": at}) for at_, draft in enumerate(drafts, int(start))]

    async def _writes(
        self, drafts: Sequence[Draft], also: Sequence[Write]
    ) -> tuple[list[float], list[Write]]:
        head, now = await self.head(), time.time()
        start = head["length"]
        head["length"] += len(drafts)
        for draft in drafts:
            if draft["kind"] == "reset":
                head["resets"] = {**head.get("resets", {}), draft["task"] or "": start}
        items = [{**draft, "at": now} for draft in drafts]
        writes: list[Write] = [Append(self.key, items, expect=start), Put(self.key, head), *also]
        if self._kept:
            writes.append(Put(self.marker, True))
        return [start, now], writes

    def _channel(self) -> _Channel:
        name = id(self.store), self.key
        if (channel := _channels.get(name)) is None:
            channel = _channels[name] = _Channel()
        return channel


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
    """Whether a reset of the entry's task came after it. The task itself stands."""
    reset_at: int = head.get("resets", {}).get(entry.task or "", 0)
    return entry.position < reset_at and entry.kind != "task"
