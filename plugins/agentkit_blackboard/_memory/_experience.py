"""What one orchestrator remembers for one user."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from agentkit import (
    Context,
    DataError,
    Delete,
    Embedder,
    ModelError,
    Put,
    Runtime,
    Trust,
    UsageError,
    Write,
)
from agentkit.plugin import digest, lowest_trust, suspend_on_store_error, to_data
from agentkit_blackboard._memory._episodes import MAX_PROMPT, Episode, Note, load_episode
from agentkit_blackboard._memory._procedures import Procedure, ProcedureBook
from agentkit_blackboard._memory._shelf import Record, Shelf, Vector, packed
from agentkit_blackboard._routing import LexicalEmbedder
from agentkit_blackboard._scope import PLACE, Scope
from agentkit_blackboard._writing import read_once, write

log = logging.getLogger("agentkit")
EMBEDDER: ContextVar[Embedder | str | None] = ContextVar("agentkit_memory_embedder", default=None)
"""The embedder of the orchestrator whose task is under way in this process."""
MAX_NOTE = 4000
_BATCH = 500


class Experience:
    """`Experience(ctx)`: the episodes, notes and procedures of the task's user, at any depth.

    Reads are recorded, and lower the reader's trust. See also `Orchestrator.experience`.
    """

    def __init__(self, ctx: Context[Any]) -> None:
        owner = ctx.metadata.get(PLACE, {}).get("owner", "")
        self._open(ctx.runtime, Scope.of(ctx, owner), EMBEDDER.get(), ctx)

    def _open(
        self,
        runtime: Runtime,
        scope: Scope,
        embedder: Embedder | str | None,
        ctx: Context[Any] | None,
    ) -> "Experience":
        self._ctx, self._scope = ctx, scope
        self._notes = Shelf(runtime, scope.key("notes"))
        self._episodes = Shelf(runtime, scope.key("episodes"))
        resolved = None if embedder is None else runtime.embedder(embedder)
        # The index already matches words, so hashed ones would add only bulk.
        self._embedder = None if isinstance(resolved, LexicalEmbedder) else resolved
        self._last: tuple[str, Vector] | None = None
        return self

    async def note(self, *texts: str) -> None:
        """Keep facts as notes, each of up to 4,000 characters. Saying one again replaces it."""
        for text in texts:
            if not isinstance(text, str) or not text.strip():
                raise UsageError(f"A note is a string with some text, not {text!r:.60}.")
            if len(text) > MAX_NOTE:
                raise DataError(f"A note of {len(text):,} characters is past the limit of 4,000.")
        distinct = [to_data(text) for text in dict.fromkeys(texts)]
        for start in range(0, len(distinct), _BATCH):
            await self._keep(distinct[start : start + _BATCH])

    async def delete_note(self, text: str) -> bool:
        """Drop the note that has this very text, and say whether there was one."""

        async def change() -> tuple[bool, Sequence[Write]]:
            writes = await self._dropping(text)
            return bool(writes), writes

        return await write(self._notes.store, self._notes.key, self._ctx, change)

    async def notes(self, query: str, *, limit: int = 5) -> list[Note]:
        """The notes that are nearest to `query`, best first."""
        return [Note(**record) for record in await self._recall(self._notes, query, limit)]

    async def episodes(self, query: str, *, limit: int = 3) -> list[Episode]:
        """The past tasks that are most like `query`, best first."""
        return [load_episode(record) for record in await self._recall(self._episodes, query, limit)]

    async def procedures(self) -> list[Procedure]:
        """The procedures that have been compiled, deprecated ones included."""
        book = ProcedureBook(self._scope, self._ctx)
        return [Procedure(recipe) for recipe in await self._read("procedures", book.compiled)]

    async def clear(self) -> None:
        """Drop all the user's episodes, notes, procedures and routing corrections."""
        store = self._scope.store

        async def change() -> tuple[None, Sequence[Write]]:
            writes: list[Write] = [Delete(self._scope.key("corrections"))]
            for shelf in (self._notes, self._episodes):
                head, version = await shelf.head()  # numbers go on, so that indexes stay valid
                emptied = {"first": head["next"], "next": head["next"]}
                writes.append(Put(shelf.key, emptied, expect=version))
            for key in (self._notes.key, self._episodes.key, self._scope.key("procedures")):
                writes += [Delete(entry.key) for entry in await store.list(f"{key}/")]
            return None, writes

        await write(store, self._episodes.key, self._ctx, change)

    async def _keep(self, texts: Sequence[str]) -> None:
        shelf = self._notes
        trust: Trust = "trusted" if self._ctx is None else self._ctx.trust

        async def change() -> tuple[None, Sequence[Write]]:
            kept = [text for text in texts if not await self._outranked(text, trust)]
            records = [{"text": text, "trust": trust, "at": time.time()} for text in kept]
            await self._add_vectors(records)
            head, version = await shelf.head()
            writes: list[Write] = []
            for number, text in enumerate(kept, head["next"]):
                writes += [*await self._dropping(text), Put(self._label(text), number)]
            return None, [*writes, *shelf.adding(head, version, records)]

        await write(shelf.store, shelf.key, self._ctx, change)

    async def _outranked(self, text: str, trust: Trust) -> bool:
        """Whether a more trusted writer has said the same."""
        shelf = self._notes
        if trust == "trusted" or (label := await shelf.store.get(self._label(text))) is None:
            return False
        known = await shelf.store.get(shelf.at(label.value))
        theirs: Trust = known.value["trust"] if known else trust
        return lowest_trust(theirs, trust) != theirs

    def _label(self, text: str) -> str:
        return f"{self._notes.key}/text/{digest(text)}"

    async def _dropping(self, text: str) -> list[Write]:
        if (label := await self._notes.store.get(self._label(text))) is None:
            return []
        return [Delete(label.key, expect=label.version), Delete(self._notes.at(label.value))]

    async def _add_episode(
        self, record: Record, keep: int, tally: Callable[[Record], None]
    ) -> None:
        """`tally` brings the track record, which is kept in the shelf's head, up to date."""
        shelf = self._episodes

        async def change() -> tuple[None, Sequence[Write]]:
            await self._add_vectors([record])
            head, version = await shelf.head()
            tally(head)
            return None, shelf.adding(head, version, [record], keep)

        await write(shelf.store, shelf.key, self._ctx, change)

    async def _recall(self, shelf: Shelf, query: str, limit: int) -> list[Record]:
        if not isinstance(query, str) or type(limit) is not int or limit < 1:
            raise UsageError("Search memory with a string, and a limit from 1 up.")
        found = await self._read("recall", lambda: self._search(shelf, query, limit))
        if self._ctx is not None:
            for record in found:
                self._ctx.lower_trust(record["trust"])
        return found

    async def _read(self, name: str, read: Callable[[], Awaitable[list[Record]]]) -> list[Record]:
        async with suspend_on_store_error():
            return await (read() if self._ctx is None else read_once(self._ctx, name, read))

    async def _search(
        self, shelf: Shelf, query: str, limit: int, where: Callable[[Record], bool] = bool
    ) -> list[Record]:
        head, _ = await shelf.head()
        if not limit or head["first"] == head["next"]:
            return []
        vector = next(iter(await self._vectors([query := query[:MAX_PROMPT]])), None)
        return await shelf.search(query, vector, self._space(vector), limit=limit, where=where)

    async def _add_vectors(self, records: Sequence[Record]) -> None:
        vectors = await self._vectors([record["text"] for record in records])
        for record, vector in zip(records, vectors, strict=False):
            record |= {"vector": packed(vector), "space": self._space(vector)}

    def _reuse(self, prompt: str, vector: Vector) -> None:
        """The router has embedded the prompt, so the search and the episode need not."""
        self._last = prompt[:MAX_PROMPT], vector

    async def _vectors(self, texts: Sequence[str]) -> Sequence[Vector]:
        """One for each text, or none at all: words still match when the embedder is down."""
        if (embedder := self._embedder) is None or not any(map(str.strip, texts)):
            return []
        if self._last is not None and list(texts) == [self._last[0]]:
            return [self._last[1]]
        try:
            if self._ctx is None:
                vectors = await embedder.embed(texts)
            else:
                vectors = await self._ctx.embed(embedder, texts)
        except ModelError as error:
            log.warning("Recall goes by words alone, since embedding failed: %s", error)
            return []
        self._last = texts[0], vectors[0]
        return list(vectors)

    def _space(self, vector: Vector | None) -> str:
        name = getattr(self._embedder, "name", type(self._embedder).__name__)
        return "" if vector is None else f"{name}/{len(vector)}"
