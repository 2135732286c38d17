"""How a board is stored: a log of entries, and a value under the same key that is its head."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, get_args

import anyio

from agentkit import Append, Check, Context, Delete, Put, Trust, Write
from agentkit.plugin import lowest_trust, suspend_on_store_error, wall_time
from agentkit_blackboard._entries import (
    RESET,
    TASK,
    TOOL_OUTPUT,
    BoardEntry,
    Filters,
    FindingEntry,
    Reviewed,
    Severity,
    passes,
)
from agentkit_blackboard._ownership import BOARD, TASK_METADATA, UserSpace
from agentkit_blackboard._writing import channel_of, write

Head = Mapping[str, Any]
"""The log's `length`, and under `resets` the position of each task's latest reset."""
_POLL_SECONDS = 0.5  # How soon a subscriber sees what another process has posted.
_PAGE_SIZE = 1000
_SIDE_KEYS = (*get_args(Trust), "conversation", "kept")


class BoardLog:
    """Appends and reads the entries of one board. Unlike `Board`, it does not lower any trust.

    Args:
        space: Whose board it is.
        session_id: The session that the board belongs to.
        ctx: The run that uses it, if there is one.
        task: The id of the task that new entries belong to.
    """

    def __init__(
        self, space: UserSpace, session_id: str, ctx: Context[Any] | None, task: str | None
    ) -> None:
        self.store = space.store
        self.key = space.key(BOARD, session_id)
        self.ctx = ctx
        self.task = task
        self._is_permanent = ctx is None or ctx.session_named

    @classmethod
    def of(cls, ctx: Context[Any]) -> "BoardLog":
        """Return the log of the session that `ctx` works for."""
        current = ctx.metadata.get(TASK_METADATA, {})
        session_id = current.get("session", ctx.session_id)
        return cls(UserSpace.of(ctx), session_id, ctx, current.get("task"))

    def side_key(self, name: str) -> str:
        """Return the key of a value that is kept beside the log, such as a summary."""
        return f"{self.key}/{name}"

    def drop_with_run(self) -> None:
        """Have `memory://` forget the board with the run, unless somebody names its session."""
        if self.ctx is not None and not self._is_permanent:
            self.ctx.drop_with_run([Check(self.side_key("kept"), expect=0), *self.deleting()])

    def deleting(self, *, expect: int | None = None) -> list[Write]:
        """Return the writes that delete the board, provided that its head has this version."""
        beside = [Delete(self.side_key(name)) for name in _SIDE_KEYS]
        return [Delete(self.key, expect=expect), *beside]

    async def was_written_by(self, run_ids: Set[str]) -> bool:
        start = 0
        while items := await self.store.read(self.key, start=start, limit=_PAGE_SIZE):
            if any(item.get("run") in run_ids for item in items):
                return True
            start += len(items)
        return False

    async def run_that_wrote(self, entry: BoardEntry) -> str | None:
        async with suspend_on_store_error():
            items = await self.store.read(self.key, start=entry.position, limit=1)
        return items[0].get("run") if items else None

    async def append(
        self,
        kind: str,
        content: object,
        *,
        severity: Severity = "info",
        trust: Trust | None = None,
        author: str | None = None,
        review: Reviewed | None = None,
    ) -> BoardEntry:
        """Add an entry whose content is JSON data already. A replay does not add it again."""
        ctx = self.ctx
        item = {
            "task": self.task,
            "kind": kind,
            "severity": severity,
            "trust": lowest_trust(trust or "trusted", "trusted" if ctx is None else ctx.trust),
            "author": author or ("user" if ctx is None else ctx.agent.name),
            "content": content,
        }
        if review is not None:
            item["review"] = list(review)

        async def change() -> tuple[list[float], Sequence[Write]]:
            head, now = await self.stored_head(), wall_time()
            position = head["length"]
            head["length"] += 1
            if kind == RESET:
                head["resets"] = {**head.get("resets", {}), self.task or "": position}
            writes: list[Write] = [
                Append(self.key, [{**item, "at": now, "run": ctx and ctx.run_id}], expect=position),
                Put(self.key, head),
            ]
            if self._is_permanent:
                writes.append(Put(self.side_key("kept"), True))
            return [position, now], writes

        position, posted_at = await write(self.store, self.key, ctx, change)
        return _load_entry(int(position), {**item, "at": posted_at})

    async def head(self) -> Head:
        """Read the head. A log only grows, so this is all that a run has to record of a read."""
        if self.ctx is None:
            return {"length": (await self.stored_head())["length"]}
        head = await self.ctx.store.get(self.key)
        return head.value if head else {"length": 0}

    async def scan(
        self, head: Head, start: int, limit: int | None, filters: Filters
    ) -> list[BoardEntry]:
        """Return the entries from `start` up to `head` that pass the filters and still stand."""
        found: list[BoardEntry] = []
        position = start if start >= 0 else max(0, head["length"] + start)
        while limit is None or len(found) < limit:
            page = await self.slice(position, min(head["length"], position + _PAGE_SIZE))
            if not page:
                break
            found += (each for each in page if is_visible(each, head, filters))
            position += len(page)
        return found[:limit]

    async def slice(self, start: int, stop: int) -> list[BoardEntry]:
        async with suspend_on_store_error():
            items = await self.store.read(self.key, start=start, limit=max(0, stop - start))
        return [_load_entry(position, item) for position, item in enumerate(items, start)]

    async def wait_for(self, start: int) -> list[BoardEntry]:
        """Return the next entries from `start`, once there are any."""
        channel = channel_of(self.store, self.key)
        while not (entries := await self.slice(start, start + _PAGE_SIZE)):
            with anyio.move_on_after(_POLL_SECONDS):
                await channel.written.wait()
        return entries

    async def stored_head(self) -> dict[str, Any]:
        """Read the head without recording it."""
        async with suspend_on_store_error():
            entry = await self.store.get(self.key)
        return entry.value if entry else {"length": 0}


def is_visible(entry: BoardEntry, head: Head, filters: Filters) -> bool:
    """Return whether an entry passes the filters, and no reset of its task has withdrawn it.

    A reset leaves the task itself, and the output of a sandboxed tool, which may not run again.
    """
    reset_at: int = head.get("resets", {}).get(entry.task or "", 0)
    is_withdrawn = entry.position < reset_at and entry.kind not in (TASK, TOOL_OUTPUT)
    return not is_withdrawn and passes(entry, filters)


def _load_entry(position: int, item: Mapping[str, Any]) -> BoardEntry:
    fields = {**item, "position": position}
    fields.pop("run", None)
    if "review" in item:
        return FindingEntry(**{**fields, "review": Reviewed(*item["review"])})
    return BoardEntry(**fields)
