"""The board: a workspace that the agents of a session share."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, Unpack

from agentkit import Context, DataError, ModelChoice, NotFound, Put, Trust, UsageError
from agentkit.plugin import (
    check_count,
    compaction_point,
    lowest_trust,
    summarise,
    suspend_on_store_error,
    to_data,
    to_json,
)
from agentkit_blackboard._entries import (
    RESET,
    BoardEntry,
    Filters,
    Severity,
    check_filters,
    check_levels,
)
from agentkit_blackboard._log import BoardLog, Head, is_visible
from agentkit_blackboard._text import CHARS_PER_TOKEN, cut_short

MAX_ENTRY_BYTES = 4 * 1024 * 1024
_MAX_KIND_LENGTH = 100

ON_POST: ContextVar[Callable[[BoardEntry], Awaitable[None]] | None] = ContextVar(
    "agentkit_on_board_post", default=None
)
"""Is told of each entry that an agent posts during a turn. The observer sets it."""


class Board:
    """An append-only log of entries, which the agents of one session of one user share.

    Any agent or tool below an orchestrator gets it with `Board(ctx)`. Outside a run, use
    `Orchestrator.board`. When a run is resumed, it posts nothing twice and reads what it read
    before. Reading an entry lowers the reader's trust to that of the entry.

    Args:
        ctx: The context of the agent or tool.

    Attributes:
        task: The id of the current task, which its entries carry. It is None outside a task.
    """

    task: str | None

    def __init__(self, ctx: Context[Any]) -> None:
        self._log = BoardLog.of(ctx)
        self.task = self._log.task

    async def post(
        self,
        content: object,
        *,
        kind: str = "observation",
        severity: Severity = "info",
        trust: Trust | None = None,
        author: str | None = None,
    ) -> BoardEntry:
        """Add an entry. It wakes the agents that listen for its kind, once this turn has ended.

        Args:
            content: JSON data of up to 4 MiB.
            kind: What sort of entry it is. Any name of up to 100 characters but `"reset"`.
            severity: How serious it is. The observer counts `"error"` and `"critical"` entries.
            trust: Marks the entry as less trusted than its poster. It cannot raise the trust.
            author: Whom to name as the author, instead of the current agent.

        Returns:
            The new entry.

        Raises:
            UsageError: The kind, the severity or the trust is not valid.
            DataError: The content is not JSON data, or is too large.
        """
        check_levels(severity, trust or "trusted")
        if not isinstance(kind, str) or not 0 < len(kind) <= _MAX_KIND_LENGTH:
            raise UsageError(
                f"kind must be a string of 1 to {_MAX_KIND_LENGTH} characters, "
                f"but got {kind!r:.60}."
            )
        if kind == RESET:
            raise UsageError("The kind 'reset' is the observer's own. Choose another.")
        if (size := len(to_json(content))) > MAX_ENTRY_BYTES:
            raise DataError(
                f"The entry has {size:,} bytes, and the board's limit is 4 MiB. "
                "Store the content elsewhere, and post a reference to it."
            )
        if self.task is None:  # During a task, the orchestrator has already called this.
            self._log.drop_with_run()
        entry = await self._log.append(
            kind, to_data(content), severity=severity, trust=trust, author=author
        )
        if self.task is not None and (listener := ON_POST.get()) is not None:
            await listener(entry)
        return entry

    async def get(self, position: int) -> BoardEntry:
        """Read one entry.

        Args:
            position: The entry's place on the board, counting from 0.

        Returns:
            The entry, even if a reset has withdrawn it.

        Raises:
            NotFound: The board has no entry there.
        """
        head = await self._log.head()
        if not (isinstance(position, int) and 0 <= position < head["length"]):
            raise NotFound(f"The board has {head['length']} entries, and none at {position!r}.")
        return _lower_reader_trust(self._log, await self._log.slice(position, position + 1))[0]

    async def read(
        self, *, start: int = 0, limit: int | None = None, **filters: Unpack[Filters]
    ) -> list[BoardEntry]:
        """Read the entries that are on the board now.

        Args:
            start: The position to begin at. A negative one counts from the end.
            limit: The most entries to return.
            **filters: `kind` and `author` each take a name or a collection of names. `task` takes
                a task's id, such as `board.task`. `min_severity` and `min_trust` take a level.

        Returns:
            The entries that pass every filter, oldest first. Inside a run, those that a reset has
            withdrawn are left out.

        Raises:
            UsageError: A filter is unknown, or an argument has a bad value.
        """
        check_filters(filters)
        _check_start(start)
        if limit is not None:
            check_count(limit, "limit", minimum=0)
        log = self._log
        return _lower_reader_trust(log, await log.scan(await log.head(), start, limit, filters))

    def subscribe(self, *, start: int = 0, **filters: Unpack[Filters]) -> AsyncIterator[BoardEntry]:
        """Follow the board: `async for entry in board.subscribe(kind="price")`.

        Args:
            start: The position to begin at. A negative one counts from the end.
            **filters: The same filters as `read` takes.

        Returns:
            An endless iterator of the existing entries, and then of each new one. What another
            process posts arrives within half a second.

        Raises:
            UsageError: A filter is unknown, or an argument has a bad value.
        """
        check_filters(filters)
        _check_start(start)
        return _Subscription(self._log, start, filters)

    async def view(
        self,
        *,
        max_tokens: int = 2000,
        model: ModelChoice | None = None,
        min_trust: Trust = "verified",
    ) -> str:
        """Return the board as text for a model: a summary of old entries, then the newest in full.

        The summary is stored and extended later. It has the lowest trust of the entries in it.

        Args:
            max_tokens: About how long the text may be.
            model: Writes the summary. Without one, it is made from the start of each entry.
            min_trust: Entries that are less trusted than this are left out.

        Returns:
            The text, which is empty if there is no entry to show.

        Raises:
            UsageError: An argument has a bad value, or `model` was given outside a run.
        """
        check_levels("info", min_trust)
        check_count(max_tokens, "max_tokens")
        log = self._log
        ctx, key = log.ctx, log.side_key(min_trust)
        if ctx is None and model is not None:
            raise UsageError("A model can be called only inside a run. Leave out model=.")
        store = log.store if ctx is None else ctx.store
        async with suspend_on_store_error():
            stored = await store.get(key)
        head = await log.head()
        resets = head.get("resets", {})
        summary = {"upto": 0, "text": "", "trust": "trusted", "resets": resets}
        if stored is not None and stored.value["resets"] == resets:
            summary = stored.value
        entries = await log.scan(head, summary["upto"], None, {"min_trust": min_trust})
        _lower_reader_trust(log, entries)
        if ctx is not None:
            ctx.lower_trust(summary["trust"])

        room = max_tokens * CHARS_PER_TOKEN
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
        return cut_short("\n".join([*opening, *lines[point:]]), room + room // 10)


class BoardOutsideRun(Board):
    """The board that `Orchestrator.board` returns, which has no context."""

    def __init__(self, log: BoardLog) -> None:
        self._log = log
        self.task = None


class _Subscription:
    """Records only the head that it starts at, since a log gives the same entries at any time."""

    def __init__(self, log: BoardLog, start: int, filters: Filters) -> None:
        self._log = log
        self._next_position = start
        self._filters = filters
        self._head: Head | None = None
        self._ready: list[BoardEntry] = []

    def __aiter__(self) -> "_Subscription":
        return self

    async def __anext__(self) -> BoardEntry:
        if (head := self._head) is None:
            head = self._head = await self._log.head()
            if self._next_position < 0:
                self._next_position = max(0, head["length"] + self._next_position)
        while not self._ready:
            page = await self._log.wait_for(self._next_position)
            self._next_position += len(page)
            self._ready = [e for e in reversed(page) if is_visible(e, head, self._filters)]
        return _lower_reader_trust(self._log, [self._ready.pop()])[0]


def _lower_reader_trust(log: BoardLog, entries: list[BoardEntry]) -> list[BoardEntry]:
    """Lower the reader's trust to that of the entries, and return them."""
    if log.ctx is not None:
        for entry in entries:
            log.ctx.lower_trust(entry.trust)
    return entries


def _check_start(start: object) -> None:
    if type(start) is not int:
        raise UsageError(f"start is a position, so it must be a whole number, but got {start!r}.")
