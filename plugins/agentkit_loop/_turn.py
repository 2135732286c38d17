"""One turn of a session: read once, however often its run is replayed, and stored whole, once."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

import anyio

from agentkit import (
    Append,
    ChatMessage,
    Context,
    Delete,
    Put,
    SessionPaused,
    StoreError,
    Write,
)
from agentkit.plugin import new_id, store_key, suspend_on_store_error
from agentkit_loop._fact_updates import fact_update
from agentkit_loop._memory import INDEX_FACTS, Fact, Memory
from agentkit_loop._queue import Place, standing
from agentkit_loop._sessions import Header, Record, Sessions, waiting_prefix
from agentkit_loop._storage import Change, commit
from agentkit_loop._window import Window

T = TypeVar("T")
log = logging.getLogger("agentkit")
_GRACE = 10.0  # how long a cancelled turn may take to store itself


class Turn:
    """`async with Turn(...) as turn`. What is added inside is stored on the way out."""

    def __init__(self, ctx: Context[Any], sessions: Sessions, memory: Memory) -> None:
        self._ctx = ctx
        self._sessions = sessions
        self._memory = memory
        self._owner = store_key(ctx.tenant_id, ctx.user_id)
        self._key = sessions._key_of(self._owner, ctx.session_id)
        self._new = ctx.session_new
        self._shares_store = sessions._store is ctx.runtime.store
        self._stored: Header | None = None
        self._messages: list[ChatMessage] = []
        self._replayed = True
        self._fact_update: Record = {}
        """The fields `memory` or `new_facts`, if this turn changed the facts that are shown."""
        self.base: Header | None = None
        """The session's header when the turn began."""
        self.skills: list[str] = []
        self.answered = False
        self.folded = False

    async def __aenter__(self) -> Self:
        ctx = self._ctx
        self._place = Place(ctx, self._key)
        try:
            if not self._new:
                await self._place.wait()
            opening = await ctx.transact("session", self._open)
            if "paused" in opening:
                raise SessionPaused(
                    f"An earlier turn of session {ctx.session_id!r} waits for a person. "
                    f"Answer and resume run {opening['paused']!r}, or cancel it."
                )
            self._id, self.base = opening["id"], opening.get("header")
            if self._replayed:
                await self._place.wait()  # by now others may know the id of a new session
                async with suspend_on_store_error():
                    self.window: Window = await self._sessions._read_as_of(self._key, self.base)
        except BaseException:
            await self._place.leave()
            raise
        if self.base is not None:
            ctx.lower_trust(self.base.get("trust", "trusted"))
            self.skills += self.base.get("skills", ())
        if "memory" in opening:
            self._show_facts("memory", opening["memory"])
        elif "new_facts" in opening:
            self._show_facts("new_facts", opening["new_facts"])
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if error is not None and (self._ctx.suspending or not isinstance(error, Exception)):
                if not isinstance(error, GeneratorExit):
                    await self._break_off()
            # A prompt that no model would take must not spoil the turns that follow.
            elif self.answered:
                try:
                    await self._save(self._record("completed" if error is None else "failed"))
                except anyio.get_cancelled_exc_class():
                    await self._break_off()
                    raise
        finally:
            await self._place.leave()

    def add(self, *messages: ChatMessage) -> None:
        self._messages += messages
        self.window.messages += messages

    @property
    def facts(self) -> list[Fact]:
        return [Fact(*line) for line in self.window.index]

    async def reindex(self) -> None:
        """Bring the memory index up to date. It changes the prompt's prefix."""

        async def newest() -> tuple[Any, Sequence[Write]]:
            return (await self._memory._index(self._owner))[:INDEX_FACTS], ()

        self._show_facts("memory", await self._ctx.transact("index", newest))

    def _show_facts(self, field: str, lines: Sequence[Any]) -> None:
        self._fact_update = {field: lines}
        self.window.update_facts(self._fact_update)
        for line in lines:
            self._ctx.lower_trust(Fact(*line).trust)

    async def _open(self) -> tuple[Record, Sequence[Write]]:
        self._replayed = False
        opening: Record = {"id": new_id()}
        header = None
        if self._new:
            self.window = Window()
        elif paused := await self._settle_waiting():
            return {"paused": paused}, ()
        else:
            header, self.window = await self._sessions._read(self._key)
            opening["header"] = header
        newest = await self._memory._index(self._owner)
        if header is not None:
            opening |= fact_update(self.window, newest)
        elif newest:
            opening["memory"] = newest[:INDEX_FACTS]
        return opening, ()

    async def _settle_waiting(self) -> str | None:
        """Store the suspended turns that will never go on. Return a run that is paused, if any."""
        runs = self._ctx.runtime.store
        for entry in await runs.list(waiting_prefix(self._key)):
            root, base, turn = (entry.value[field] for field in ("root", "base", "turn"))
            if root == self._ctx.root_id:
                continue
            if (state := await standing(self._ctx, turn["run"])) == "paused":
                return str(root)
            if state == "over":
                await self._store_unrecorded(base, turn)
                await runs.commit([Delete(entry.key)])
        return None

    def _record(self, status: str) -> Record:
        ctx = self._ctx
        record: Record = {
            "id": self._id,
            "run": ctx.run_id,
            "at": time.time(),
            "status": status,
            "messages": [*map(ChatMessage.to_data, self._messages)],
        }
        if ctx.session_named:
            record["named"] = True
        if ctx.trust != "trusted":
            record["trust"] = ctx.trust
        if self.skills and (loaded := self.skills[len((self.base or {}).get("skills", ())) :]):
            record["skills"] = loaded
        if self.folded and status != "interrupted":
            record["window"] = self.window.to_data()
        record.update(self._fact_update)
        return record

    async def _save(self, record: Record) -> None:
        change = self._adding if self._shares_store and not self._replayed else self._saving
        await self._ctx.transact("turn", partial(change, record))
        if (header := self._stored) is None:
            return
        self._drop_if_unnamed(header)
        if self.base and not self._replayed and header["turns"] == self.base["turns"] + 1:
            self._sessions._windows.put(self._key, (header, self.window))

    async def _adding(self, record: Record) -> tuple[None, Sequence[Write]]:
        sessions = self._sessions
        # It is called again only after a conflict. Where no commit conflicts, only a look can
        # show that a sibling was stored first.
        unsure = self._replayed or self._stored is not None
        if unsure or (not sessions._atomic and self._place.shared):
            self._stored, writes = await sessions._merging(self._key, self.base, record)
        else:
            self._stored, writes = sessions._appending(self._key, self.base, record)
        return None, writes

    async def _saving(self, record: Record) -> tuple[None, Sequence[Write]]:
        """Add the turn to a store of its own, or to a session in which it has been waiting."""
        writes: Sequence[Write] = ()
        if self._shares_store:
            _, writes = await self._adding(record)
        else:
            await self._commit(partial(self._adding, record))
        return None, [*writes, Delete(self._waiting_key())] if self._replayed else writes

    async def _break_off(self) -> None:
        """This is kept out of the journal, since a replay would not break off at the same point."""
        if not self._messages:
            return
        ctx, record = self._ctx, self._record("interrupted")
        try:
            with anyio.fail_after(_GRACE, shield=True):
                if ctx.suspending:
                    waiting = {"root": ctx.root_id, "base": self.base, "turn": record}
                    await ctx.runtime.store.commit([Put(self._waiting_key(), waiting)])
                    if not ctx.session_named:
                        ctx.drop_with_run([Delete(self._waiting_key())])
                    return
                header = await self._store_unrecorded(self.base, record)
                if self._replayed:
                    await ctx.runtime.store.commit([Delete(self._waiting_key())])
        except (StoreError, TimeoutError) as error:
            log.warning("The interrupted turn of run %r was not stored: %r", ctx.run_id, error)
            return
        self._drop_if_unnamed(header)

    async def _store_unrecorded(self, base: Header | None, turn: Record) -> Header:
        return await self._commit(partial(self._sessions._merging, self._key, base, turn))

    async def _commit(self, change: Change[T]) -> T:
        async with self._place.gate:
            return await commit(self._sessions._store, change)

    def _drop_if_unnamed(self, header: Header) -> None:
        if self._shares_store and "named" not in header:
            unchanged = Append(self._key, (), expect=header["turns"])
            self._ctx.drop_with_run([unchanged, Delete(self._key)])

    def _waiting_key(self) -> str:
        return waiting_prefix(self._key) + str(self._id)
