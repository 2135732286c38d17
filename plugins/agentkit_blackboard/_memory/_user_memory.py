"""Stores and searches the notes and episodes that one orchestrator keeps for one user."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from agentkit import Context, Delete, Embedder, ModelError, Put, Runtime, Trust, Write
from agentkit.plugin import digest, lowest_trust, wall_time
from agentkit_blackboard._memory._collection import Record, RecordCollection, Vector, packed
from agentkit_blackboard._memory._episodes import MAX_PROMPT
from agentkit_blackboard._ownership import EPISODES, NOTES, UserSpace
from agentkit_blackboard._routing import LexicalEmbedder
from agentkit_blackboard._writing import write

log = logging.getLogger("agentkit")
CURRENT_EMBEDDER: ContextVar[Embedder | str | None] = ContextVar(
    "agentkit_memory_embedder", default=None
)
"""The embedder of the orchestrator whose task is under way in this process."""
_FORGET_TOOL = "forget"  # The built-in tool with which a loop agent deletes a fact.


class UserMemory:
    """Writes are recorded if there is a `ctx`. Reads are not, so the caller must record them."""

    def __init__(
        self,
        runtime: Runtime,
        space: UserSpace,
        embedder: Embedder | str | None,
        ctx: Context[Any] | None,
    ) -> None:
        self.space = space
        self.ctx = ctx
        self.notes = RecordCollection(runtime, space.key(NOTES))
        self.episodes = RecordCollection(runtime, space.key(EPISODES))
        resolved = None if embedder is None else runtime.embedder(embedder)
        # The index already matches words, so lexical vectors would add nothing.
        self._embedder = None if isinstance(resolved, LexicalEmbedder) else resolved
        self._last_embedded: tuple[str, Vector] | None = None

    @classmethod
    def of(cls, ctx: Context[Any]) -> "UserMemory":
        return cls(ctx.runtime, UserSpace.of(ctx), CURRENT_EMBEDDER.get(), ctx)

    async def search(
        self,
        collection: RecordCollection,
        query: str,
        limit: int,
        where: Callable[[Record], bool] = lambda record: True,
        *,
        skip_forgotten: bool = False,
    ) -> list[Record]:
        """Return the best matches, optionally only those since the user last had a fact deleted."""
        if not limit:
            return []
        head, _ = await collection.head()
        first = head.get("forgot_at", 0) if skip_forgotten else 0
        if max(first, head["first"]) == head["next"]:
            return []
        query = query[:MAX_PROMPT]
        vector = next(iter(await self._embed([query])), None)
        space = self._vector_space(vector)
        return await collection.search(query, vector, space, limit=limit, where=where, first=first)

    def reuse_vector(self, prompt: str, vector: Vector) -> None:
        """Take the router's vector of the prompt, so that it is not embedded again."""
        self._last_embedded = prompt[:MAX_PROMPT], vector

    # Episodes

    async def track_record(self) -> Record:
        """Return the head of the episodes, in which the user's track record is kept."""
        return (await self.episodes.head())[0]

    async def add_episode(
        self,
        record: Record,
        limit: int,
        *,
        update_head: Callable[[Record], None],
        more_writes: Callable[[], Awaitable[Sequence[Write]]] | None,
    ) -> None:
        """Store an episode, drop those beyond `limit`, and commit `more_writes` along with it."""
        episodes, calls = self.episodes, self.ctx.calls if self.ctx else ()

        async def change() -> tuple[None, Sequence[Write]]:
            await self._add_vectors([record])
            head, version = await episodes.head()
            update_head(head)
            # Any episode up to this one may quote or paraphrase the fact that was forgotten.
            if any(call.tool == _FORGET_TOOL and call.status == "completed" for call in calls):
                head["forgot_at"] = head["next"] + 1
            writes = episodes.adding(head, version, [record], limit)
            return None, [*writes, *(await more_writes() if more_writes else ())]

        await write(episodes.store, episodes.key, self.ctx, change)

    # Notes

    async def add_notes(self, texts: Sequence[str]) -> None:
        notes = self.notes
        trust: Trust = "trusted" if self.ctx is None else self.ctx.trust

        async def change() -> tuple[None, Sequence[Write]]:
            kept = [text for text in texts if not await self._has_more_trusted(text, trust)]
            records = [{"text": text, "trust": trust, "at": wall_time()} for text in kept]
            await self._add_vectors(records)
            head, version = await notes.head()
            writes: list[Write] = []
            for number, text in enumerate(kept, head["next"]):
                writes += [*await self._deleting_note(text), Put(self._text_key(text), number)]
            return None, [*writes, *notes.adding(head, version, records)]

        await write(notes.store, notes.key, self.ctx, change)

    async def delete_note(self, text: str) -> bool:
        async def change() -> tuple[bool, Sequence[Write]]:
            writes = await self._deleting_note(text)
            return bool(writes), writes

        return await write(self.notes.store, self.notes.key, self.ctx, change)

    async def clearing(self) -> list[Write]:
        """Return the writes that delete all notes and episodes."""
        writes: list[Write] = []
        for collection in (self.notes, self.episodes):
            _, version = await collection.head()
            writes.append(Delete(collection.key, expect=version))
            writes += [Delete(e.key) for e in await collection.store.list(f"{collection.key}/")]
        return writes

    async def _has_more_trusted(self, text: str, trust: Trust) -> bool:
        notes = self.notes
        if trust == "trusted" or (number := await notes.store.get(self._text_key(text))) is None:
            return False
        known = await notes.store.get(notes.at(number.value))
        known_trust: Trust = known.value["trust"] if known else trust
        return lowest_trust(known_trust, trust) != known_trust

    def _text_key(self, text: str) -> str:
        """Return the key that holds the number of the note with this text."""
        return f"{self.notes.key}/text/{digest(text)}"

    async def _deleting_note(self, text: str) -> list[Write]:
        if (number := await self.notes.store.get(self._text_key(text))) is None:
            return []
        return [Delete(number.key, expect=number.version), Delete(self.notes.at(number.value))]

    # Vectors

    async def _add_vectors(self, records: Sequence[Record]) -> None:
        vectors = await self._embed([record["text"] for record in records])
        for record, vector in zip(records, vectors, strict=False):
            record |= {"vector": packed(vector), "space": self._vector_space(vector)}

    async def _embed(self, texts: Sequence[str]) -> Sequence[Vector]:
        """Return a vector for each text, or none at all. Words match even without vectors."""
        if (embedder := self._embedder) is None or not any(map(str.strip, texts)):
            return []
        if self._last_embedded is not None and list(texts) == [self._last_embedded[0]]:
            return [self._last_embedded[1]]
        try:
            if self.ctx is None:
                vectors = await embedder.embed(texts)
            else:
                vectors = await self.ctx.embed(embedder, texts)
        except ModelError as error:
            log.warning("Recall goes by words alone, since embedding failed: %s", error)
            return []
        self._last_embedded = texts[0], vectors[0]
        return list(vectors)

    def _vector_space(self, vector: Vector | None) -> str:
        name = getattr(self._embedder, "name", type(self._embedder).__name__)
        return "" if vector is None else f"{name}/{len(vector)}"
