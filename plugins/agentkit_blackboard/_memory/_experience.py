"""The public view of what one orchestrator remembers for one user."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agentkit import Context, DataError, Delete, Embedder, Runtime, UsageError, Write
from agentkit.plugin import check_count, suspend_on_store_error, to_data
from agentkit_blackboard._memory._collection import Record, RecordCollection
from agentkit_blackboard._memory._episodes import Episode, Note, load_episode
from agentkit_blackboard._memory._procedure_book import compiled_recipes, forgetting_procedures
from agentkit_blackboard._memory._procedures import Procedure
from agentkit_blackboard._memory._user_memory import UserMemory
from agentkit_blackboard._ownership import CORRECTIONS, UserSpace
from agentkit_blackboard._writing import write

_MAX_NOTE_LENGTH = 4000
_NOTES_PER_COMMIT = 500


class Experience:
    """The episodes, notes and procedures that an orchestrator keeps for one user.

    Any agent or tool below the orchestrator gets it with `Experience(ctx)`. Outside a run, use
    `Orchestrator.experience`. Reading a note or an episode lowers the reader's trust to its own.

    Args:
        ctx: The context of the agent or tool.
    """

    def __init__(self, ctx: Context[Any]) -> None:
        self._memory = UserMemory.of(ctx)

    async def note(self, *texts: str) -> None:
        """Store facts, which the model of a routed agent is shown when they bear on its task.

        Args:
            *texts: The facts, each of up to 4,000 characters. Storing one again replaces it.

        Raises:
            UsageError: A text is empty or is not a string.
            DataError: A text is too long.
        """
        for text in texts:
            if not isinstance(text, str) or not text.strip():
                raise UsageError(f"A note must be a string with some text, but got {text!r:.60}.")
            if len(text) > _MAX_NOTE_LENGTH:
                raise DataError(
                    f"The note has {len(text):,} characters, which is past the limit of "
                    f"{_MAX_NOTE_LENGTH:,}. Split it into several notes."
                )
        distinct = [to_data(text) for text in dict.fromkeys(texts)]
        for start in range(0, len(distinct), _NOTES_PER_COMMIT):
            await self._memory.add_notes(distinct[start : start + _NOTES_PER_COMMIT])

    async def delete_note(self, text: str) -> bool:
        """Delete a note.

        Args:
            text: The note's exact text.

        Returns:
            Whether there was such a note.
        """
        return await self._memory.delete_note(text)

    async def notes(self, query: str, *, limit: int = 5) -> list[Note]:
        """Search the notes by their words, and by meaning unless the embedder is lexical.

        Args:
            query: What to look for.
            limit: The most notes to return.

        Returns:
            The nearest notes, best first.

        Raises:
            UsageError: `query` is not a string, or `limit` is less than 1.
        """
        return [Note(**record) for record in await self._search(self._memory.notes, query, limit)]

    async def episodes(self, query: str, *, limit: int = 3) -> list[Episode]:
        """Search the user's past tasks by their prompts.

        Args:
            query: What to look for.
            limit: The most episodes to return.

        Returns:
            The nearest episodes, best first. The newest wins a tie.

        Raises:
            UsageError: `query` is not a string, or `limit` is less than 1.
        """
        return [*map(load_episode, await self._search(self._memory.episodes, query, limit))]

    async def procedures(self) -> list[Procedure]:
        """List the procedures that have been learnt.

        Returns:
            The user's own, followed by those that the tenant shares. Deprecated ones are included.
        """
        recipes = await self._read("procedures", lambda: compiled_recipes(self._memory.space))
        return [Procedure(recipe) for recipe in recipes]

    async def clear(self) -> None:
        """Delete the user's episodes, notes, procedures and routing corrections, but no board."""
        memory, space = self._memory, self._memory.space

        async def change() -> tuple[None, Sequence[Write]]:
            writes = [*await memory.clearing(), *await forgetting_procedures(space)]
            return None, [Delete(space.key(CORRECTIONS)), *writes]

        await write(space.store, memory.episodes.key, memory.ctx, change)

    async def _search(self, collection: RecordCollection, query: str, limit: int) -> list[Record]:
        if not isinstance(query, str):
            raise UsageError(f"The memory is searched with a string, but got {query!r:.60}.")
        check_count(limit, "limit")
        found = await self._read("recall", lambda: self._memory.search(collection, query, limit))
        if (ctx := self._memory.ctx) is not None:
            for record in found:
                ctx.lower_trust(record["trust"])
        return found

    async def _read(self, name: str, read: Callable[[], Awaitable[list[Record]]]) -> list[Record]:
        ctx = self._memory.ctx
        async with suspend_on_store_error():
            return await (read() if ctx is None else ctx.record_read(name, read))


class ExperienceOutsideRun(Experience):
    """The experience that `Orchestrator.experience` returns, which has no context."""

    def __init__(self, runtime: Runtime, space: UserSpace, embedder: Embedder | str) -> None:
        self._memory = UserMemory(runtime, space, embedder, None)
