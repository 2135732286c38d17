"""The blackboard: a workspace that the agents of a session share."""

from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Unpack

from agentkit import (
    Check,
    Context,
    DataError,
    Delete,
    ModelChoice,
    NotFound,
    Put,
    Trust,
    UsageError,
)
from agentkit.plugin import (
    compaction_point,
    lowest_trust,
    summarise,
    suspend_on_store_error,
    to_data,
    to_json,
)
from agentkit_blackboard._entries import (
    BoardEntry,
    Filters,
    Severity,
    check_filters,
    check_levels,
    passes,
)
from agentkit_blackboard._log import Draft, Log, withdrawn
from agentkit_blackboard._scope import PLACE, Scope

MAX_ENTRY_BYTES = 4 * 1024 * 1024
_CHARS_PER_TOKEN = 4
_CUT = " [cut short]"
_TRUSTS: tuple[Trust, ...] = ("untrusted", "verified", "trusted")


class Board:
    """`Board(ctx)`: the board of the task at hand, for an agent or a tool at any depth.

    Posts happen once and reads are recorded, so a resumed run sees what it saw before. Reading
    an entry lowers the reader's trust to the entry's. See also `Orchestrator.board`.
    """

    task: str | None
    """The id of the task at hand, which its entries carry."""

    def __init__(self, ctx: Context[Any]) -> None:
        place = ctx.metadata.get(PLACE, {})
        scope = Scope.of(ctx, place.get("owner", ""))
        key = scope.key("board", place.get("session", ctx.session_id))
        self._ctx: Context[Any] | None = ctx
        self._log = Log(scope.store, key, kept=ctx.session_named)
        self._dropped = ctx.session_named or bool(place)
        self.task = place.get("task")

    @classmethod
    def _open(cls, log: Log, ctx: Context[Any] | None, task: str | None) -> "Board":
        board = cls.__new__(cls)
        board._ctx, board._log, board.task = ctx, log, task
        board._dropped = ctx is None or ctx.session_named
        return board

    async def post(
        self,
        content: object,
        *,
        kind: str = "observation",
        severity: Severity = "info",
        trust: Trust | None = None,
        author: str | None = None,
    ) -> BoardEntry:
        """Add an entry of JSON data. Its trust is the poster's, or `trust` if that is lower."""
        check_levels(severity, trust or "trusted")
        if not isinstance(kind, str) or not 0 < len(kind) <= 100:
            raise UsageError(f"A kind is a string of 1 to 100 characters, not {kind!r:.60}.")
        if kind == "reset":
            raise UsageError("The kind 'reset' is the observer's. Choose another.")
        if (size := len(to_json(content))) > MAX_ENTRY_BYTES:
            raise DataError(f"An entry of {size:,} bytes is past the board's limit of 4 MiB.")
        draft = self._draft(kind, to_data(content), severity, trust, author)
        return (await self._append([draft]))[0]

    async def get(self, position: int) -> BoardEntry:
        """The entry at a position."""
        head = await self._head()
        if not (isinstance(position, int) and 0 <= position < head["length"]):
            raise NotFound(f"The board has {head['length']} entries, and none at {position!r}.")
        return self._seen(await self._log.slice(position, position + 1))[0]

    async def read(
        self, *, start: int = 0, limit: int | None = None, **filters: Unpack[Filters]
    ) -> list[BoardEntry]:
        """The first `limit` entries that pass the filters, from position `start`.

        Inside a run, what a reset withdrew is left out. A negative `start` counts from the end.
        """
        check_filters(filters)
        if type(start) is not int or not (limit is None or (type(limit) is int and limit >= 0)):
            raise UsageError("start is a position, and limit a whole number from 0 up, or None.")
        return self._seen(await self._scan(await self._head(), start, limit, filters))

    def subscribe(self, *, start: int = 0, **filters: Unpack[Filters]) -> AsyncIterator[BoardEntry]:
        """`async for entry in board.subscribe(...)`: those from `start`, then each as it comes."""
        check_filters(filters)
        if type(start) is not int:
            raise UsageError(f"start is a position, not {start!r}.")
        return _Subscription(self, start, filters)

    async def view(
        self,
        *,
        max_tokens: int = 2000,
        model: ModelChoice | None = None,
        min_trust: Trust = "verified",
    ) -> str:
        """The board as text of about `max_tokens`: a summary of old entries, then the newest.

        The summary is by `model`, or else structural, and has the lowest trust of its entries.
        """
        check_levels("info", min_trust)
        if type(max_tokens) is not int or max_tokens < 1:
            raise UsageError(f"max_tokens is a whole number from 1 up, not {max_tokens!r}.")
        ctx, key = self._ctx, f"{self._log.key}/{min_trust}"
        if ctx is None and model is not None:
            raise UsageError("A model is called only inside a run. Leave out model=.")
        store = self._log.store if ctx is None else ctx.store
        async with suspend_on_store_error():
            stored = await store.get(key)
        head = await self._head()
        resets = head.get("resets", {})
        summary = {"upto": 0, "text": "", "trust": "trusted", "resets": resets}
        if stored is not None and stored.value["resets"] == resets:
            summary = stored.value
        entries = await self._scan(head, summary["upto"], None, {"min_trust": min_trust})
        self._seen(entries)
        if ctx is not None:
            ctx.lower_trust(summary["trust"])
        room = max_tokens * _CHARS_PER_TOKEN
        lines = [str(entry) for entry in entries]
        sizes = [len(line) + 1 for line in lines]
        if point := compaction_point(sizes, limit=max(0, room - len(summary["text"]))):
            call = None
            if ctx is not None and model is not None:
                call = partial(ctx.call_model, model, quiet=True)
            text = await summarise(
                lines[:point], max_tokens=max_tokens // 4, previous=summary["text"], call=call
            )
            trust = reduce(lowest_trust, (e.trust for e in entries[:point]), summary["trust"])
            summary |= {"upto": entries[point].position, "text": text, "trust": trust}
            if ctx is not None:
                await store.commit([Put(key, summary)])
        opening = [f"Summary of earlier entries:\n{summary['text']}"] if summary["text"] else []
        text, most = "\n".join([*opening, *lines[point:]]), room + room // 10
        return text if len(text) <= most else text[: max(0, most - len(_CUT))] + _CUT

    def _draft(
        self,
        kind: str,
        content: object,
        severity: Severity = "info",
        trust: Trust | None = None,
        author: str | None = None,
    ) -> Draft:
        ctx = self._ctx
        return {
            "task": self.task,
            "kind": kind,
            "severity": severity,
            "trust": lowest_trust(trust or "trusted", "trusted" if ctx is None else ctx.trust),
            "author": author or ("user" if ctx is None else ctx.agent.name),
            "content": content,
        }

    async def _append(self, drafts: Sequence[Draft]) -> list[BoardEntry]:
        log = self._log
        if self._ctx is not None and not self._dropped:
            summaries = [Delete(f"{log.key}/{trust}") for trust in _TRUSTS]
            self._ctx.drop_with_run([Check(log.marker, expect=0), Delete(log.key), *summaries])
            self._dropped = True
        return await log.append(drafts, self._ctx)

    async def _head(self) -> Mapping[str, Any]:
        """A log only grows, so its head is all that a run needs to record of a read."""
        if self._ctx is None:
            return {"length": (await self._log.head())["length"]}
        head = await self._ctx.store.get(self._log.key)
        return head.value if head else {"length": 0}

    async def _scan(
        self, head: Mapping[str, Any], start: int, limit: int | None, filters: Filters
    ) -> list[BoardEntry]:
        found: list[BoardEntry] = []
        at = start if start >= 0 else max(0, head["length"] + start)
        while (limit is None or len(found) < limit) and (
            page := await self._log.page(at, head["length"])
        ):
            found += (e for e in page if passes(e, filters) and not withdrawn(e, head))
            at += len(page)
        return found[:limit]

    def _seen(self, entries: list[BoardEntry]) -> list[BoardEntry]:
        if self._ctx is not None:
            for entry in entries:
                self._ctx.lower_trust(entry.trust)
        return entries


class _Subscription:
    """Only the head that it starts at is recorded: the entries come in one order at any time."""

    def __init__(self, board: Board, start: int, filters: Filters) -> None:
        self._board = board
        self._next = start
        self._filters = filters
        self._head: Mapping[str, Any] | None = None
        self._ready: list[BoardEntry] = []

    def __aiter__(self) -> "_Subscription":
        return self

    async def __anext__(self) -> BoardEntry:
        if (head := self._head) is None:
            head = self._head = await self._board._head()
            if self._next < 0:
                self._next = max(0, head["length"] + self._next)
        while not self._ready:
            page = await self._board._log.wait_for(self._next)
            self._next += len(page)
            self._ready = [
                e for e in reversed(page) if passes(e, self._filters) and not withdrawn(e, head)
            ]
        return self._board._seen([self._ready.pop()])[0]
