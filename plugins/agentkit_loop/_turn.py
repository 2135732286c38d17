"""One turn of a session.

A turn sees the same history however often its run is replayed, and is stored whole in one commit.
"""

import logging
from collections.abc import Container, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

import anyio

from agentkit import (
    Append,
    ChatMessage,
    Context,
    Delete,
    HandedBack,
    NotFound,
    Put,
    Runtime,
    SessionPaused,
    StoreError,
    Write,
)
from agentkit.plugin import (
    has_guard,
    has_outer_guard,
    is_checking_runs,
    new_id,
    store_key,
    suspend_on_store_error,
    wall_time,
)
from agentkit_loop._fact_store import INDEX_FACTS
from agentkit_loop._fact_updates import fact_update
from agentkit_loop._memory import Fact
from agentkit_loop._session_lock import SessionLock
from agentkit_loop._session_log import Header, TurnRecord, suspended_turns_prefix
from agentkit_loop._storage import Transaction, run_transaction
from agentkit_loop._stores import AgentStores
from agentkit_loop._transcript import Position
from agentkit_loop._window import Window

T = TypeVar("T")
log = logging.getLogger("agentkit")
_SAVE_TIMEOUT = 10.0
"""How many seconds an interrupted turn may take to store itself."""


class Turn:
    """Loads a session, and stores the messages that are added inside `async with Turn(...)`."""

    window: Window
    """The messages to send to the model. It is set when the block is entered."""

    def __init__(self, ctx: Context[Any], stores: AgentStores) -> None:
        self.stores = stores
        self.base: Header | None = None
        """The session's header when the turn began, or None if this is its first turn."""
        self.skills: list[str] = []
        """The names of the skills that the session has loaded, in order."""
        self.has_usable_reply = False
        self.has_failed = self.may_have_files = False
        self.was_compacted = False
        self.began_in_replay = ctx.replaying
        """If False, no earlier attempt of the run has left a record for this turn to follow."""
        self.holder: str | None = None
        """The agent that gets the session's next turn, if it is not this one."""
        self.position: Position | None = None
        """How far this agent has got in a conversation that it was handed."""
        self.has_outer_guard = has_outer_guard(ctx)
        """Whether an agent that handed the conversation over has yet to guard the answer."""
        self.is_guarded = self.has_outer_guard or has_guard(ctx.agent, "output")
        self._unguarded: list[ChatMessage] = []
        self._targets: list[str] = []
        self._ctx = ctx
        self._log = stores.session_log
        self._owner = store_key(ctx.tenant_id, ctx.user_id)
        self._key = self._log.key(self._owner, ctx.session_id)
        self._uses_runtime_store = self._log.store is stores.runtime.store
        self._is_replay = True
        """Whether an earlier attempt of the run began this turn."""
        self._new_header: Header | None = None
        self._messages: list[ChatMessage] = []
        self._fact_update: dict[str, Any] = {}
        """The fields `memory` or `new_facts`, if this turn changed the facts that are shown."""

    async def __aenter__(self) -> Self:
        ctx = self._ctx
        self._lock = SessionLock(ctx, self._key)
        try:
            if ctx.session_new:
                start = await self._begin_new_session()
            else:
                await self._lock.acquire()
                start = await ctx.transact("session", self._begin)
            if "paused" in start:
                raise SessionPaused(
                    f"An earlier turn of session {ctx.session_id!r} is waiting for a person, a "
                    f"timer or a signal. Let run {start['paused']!r} finish, or cancel it."
                )
            self._id, self.base = start["id"], start.get("header")
            if self._is_replay:
                # Even a new session needs the lock now, since others may have learned its id.
                await self._lock.acquire()
                async with suspend_on_store_error():
                    self.window = await self._log.read_as_of(self._key, self.base)
        except BaseException:
            await self._lock.release()
            raise
        if self.base is not None:
            ctx.lower_trust(self.base.get("trust", "trusted"))
            self.skills += self.base.get("skills", ())
        if "memory" in start:
            self._show_facts("memory", start["memory"])
        elif "new_facts" in start:
            self._show_facts("new_facts", start["new_facts"])
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if self._unguarded:
                self._drop_unguarded_text()
            if error is not None and (self._ctx.suspending or not isinstance(error, Exception)):
                if not isinstance(error, GeneratorExit):
                    await self._save_interrupted()
            # A prompt that got no usable reply is not stored, since it could fail later turns too.
            elif self.has_usable_reply:
                has_failed = self.has_failed or not (error is None or isinstance(error, HandedBack))
                try:
                    await self._save(self._to_record("failed" if has_failed else "completed"))
                except anyio.get_cancelled_exc_class():
                    await self._save_interrupted()
                    raise
        finally:
            await self._lock.release()

    def add(self, *messages: ChatMessage) -> None:
        """Add messages to the turn, and so to the next request."""
        self._messages += messages
        self.window.messages += messages

    def add_unguarded(self, *messages: ChatMessage) -> None:
        """Add messages whose text is not to be stored if the turn's answer has to pass a guard."""
        self.add(*messages)
        if self.is_guarded:
            self._unguarded += messages

    def _drop_unguarded_text(self) -> None:
        for message in self._unguarded:
            message.content, message.provider_data = "", None
        empty = [message for message in self._unguarded if not message.tool_calls]
        self._messages = [m for m in self._messages if not any(m is each for each in empty)]
        self.window.remove(empty)

    def note_handoff(self, agent: str) -> None:
        self.holder = agent
        self._targets.append(agent)

    def has_run_tools(self, other_than: Container[str]) -> bool:
        return any(call.name not in other_than for m in self._messages for call in m.tool_calls)

    # The facts that the model is shown

    @property
    def facts(self) -> list[Fact]:
        """The facts that the system prompt lists."""
        return [Fact(*entry) for entry in self.window.index]

    async def refresh_facts(self) -> None:
        """Show the newest facts. This changes the system prompt, so the provider's cache misses."""

        async def read_newest() -> tuple[Any, Sequence[Write]]:
            return (await self.stores.facts.read_index(self._owner))[:INDEX_FACTS], ()

        self._show_facts("memory", await self._ctx.transact("index", read_newest))

    def _show_facts(self, field: str, entries: Sequence[Any]) -> None:
        self._fact_update = {field: entries}
        self.window.update_facts(self._fact_update)
        for entry in entries:
            self._ctx.lower_trust(Fact(*entry).trust)

    # Beginning the turn

    async def _begin_new_session(self) -> dict[str, Any]:
        """Begin a new session, which needs no lock and has no history. Only facts are read."""
        try:
            newest = await self.stores.facts.read_index(self._owner)
        except StoreError as error:
            await self._ctx.suspend(error)

        def begin() -> dict[str, Any]:
            self._is_replay, self.window = False, Window()
            return {"id": new_id(), "memory": newest[:INDEX_FACTS]} if newest else {"id": new_id()}

        return self._ctx.record("session", begin, copy=False)

    async def _begin(self) -> tuple[dict[str, Any], Sequence[Write]]:
        """Read the session, and return what a replay needs in order to see the same history."""
        self._is_replay = False
        if paused_run := await self._settle_suspended_turns():
            return {"paused": paused_run}, ()
        header, self.window = await self._log.read(self._key)
        start: dict[str, Any] = {"id": new_id(), "header": header}
        newest = await self.stores.facts.read_index(self._owner)
        if header is not None:
            start |= fact_update(self.window, newest)
        elif newest:
            start["memory"] = newest[:INDEX_FACTS]
        return start, ()

    async def _settle_suspended_turns(self) -> str | None:
        """Add to the session each suspended turn whose run has ended, and so cannot finish it.

        Returns:
            The id of another run that is paused in this session, if there is one.
        """
        runtime_store = self._ctx.runtime.store
        for entry in await runtime_store.list(suspended_turns_prefix(self._key)):
            root_id, base, turn = (entry.value[field] for field in ("root", "base", "turn"))
            if root_id == self._ctx.root_id:
                continue
            if (state := await run_state(self._ctx.runtime, turn["run"])) == "paused":
                return str(root_id)
            if state == "ended":
                await self._merge_without_journal(base, turn)
                await runtime_store.commit([Delete(entry.key)])
        return None

    # Storing the turn

    def _to_record(self, status: str) -> TurnRecord:
        ctx = self._ctx
        record: TurnRecord = {
            "id": self._id,
            "run": ctx.run_id,
            "at": wall_time(),
            "status": status,
            "messages": [*map(ChatMessage.to_data, self._messages)],
        }
        if ctx.session_named:
            record["named"] = True
        if (trust := ctx.trust) != "trusted":
            record["trust"] = trust
        if self.skills and (loaded := self.skills[len((self.base or {}).get("skills", ())) :]):
            record["skills"] = loaded
        if self.was_compacted and status != "interrupted":
            record["window"] = self.window.to_data()
        if self._targets:
            record["targets"] = [*dict.fromkeys(self._targets)]
            record["root"] = ctx.root_id
        if self.holder is not None:
            record["holder"] = self.holder
        if self.position is not None:
            record["position"], record["root"] = self.position, ctx.root_id
        record.update(self._fact_update)
        return record

    async def _save(self, record: TurnRecord) -> None:
        if (self.may_have_files or self.window.has_files) and not is_checking_runs(self._ctx):
            async with suspend_on_store_error():
                record = await self._log.keep_files(self._key, record)
            self.window.has_files |= "files" in record
        is_simple = self._uses_runtime_store and not self._is_replay
        transaction = self._plan_append if is_simple else self._append_and_clean_up
        # A retry inherits the record of the failed turn, and stores the turn again to replace it.
        name = "turn" if self._ctx.retry_of is None else f"turn:{self._ctx.run_id}"
        await self._ctx.transact(name, partial(transaction, record))
        if (header := self._new_header) is None:  # An earlier attempt stored the turn.
            return
        self._drop_with_run_if_unnamed(header)
        if self.base and not self._is_replay and header["turns"] == self.base["turns"] + 1:
            self._log.cache_window(self._key, header, self.window)

    async def _plan_append(self, record: TurnRecord) -> tuple[None, Sequence[Write]]:
        # This is called a second time only after a conflict. A store without atomic commits
        # reports no conflict, so only reading it can show that another turn was stored first.
        may_have_changed = self._is_replay or self._new_header is not None
        if may_have_changed or (not self._log.is_atomic and self._lock.was_shared):
            self._new_header, writes = await self._log.plan_merge(self._key, self.base, record)
        else:
            self._new_header, writes = self._log.plan_append(self._key, self.base, record)
        return None, writes

    async def _append_and_clean_up(self, record: TurnRecord) -> tuple[None, Sequence[Write]]:
        """Return the writes for the runtime's store. A separate session store is written at once.

        After a replay, the writes also delete the copy that was kept while the run was suspended.
        """
        writes: Sequence[Write] = ()
        if self._uses_runtime_store:
            _, writes = await self._plan_append(record)
        else:
            await self._commit_without_journal(partial(self._plan_append, record))
        return None, [*writes, Delete(self._suspended_key())] if self._is_replay else writes

    async def _save_interrupted(self) -> None:
        """Store a turn that was cancelled, or keep a copy of one whose run is being suspended.

        This is not recorded in the journal, since a replay would not stop at the same point.
        """
        # A check discards its writes to the runtime's store, but sessions may have another.
        if not self._messages or is_checking_runs(self._ctx):
            return
        ctx, record = self._ctx, self._to_record("interrupted")
        try:
            with anyio.fail_after(_SAVE_TIMEOUT, shield=True):
                if self.may_have_files or self.window.has_files:
                    record = await self._log.keep_files(self._key, record)
                if ctx.suspending:
                    if ctx.replaying and await ctx.runtime.store.get(self._suspended_key()):
                        return  # An earlier attempt got further, so its copy is more complete.
                    suspended = {"root": ctx.root_id, "base": self.base, "turn": record}
                    await ctx.runtime.store.commit([Put(self._suspended_key(), suspended)])
                    if not ctx.session_named:
                        ctx.drop_with_run([Delete(self._suspended_key())])
                    await self._undo_if_erased()
                    return
                header = await self._merge_without_journal(self.base, record)
                if self._is_replay:
                    await ctx.runtime.store.commit([Delete(self._suspended_key())])
        except (StoreError, TimeoutError) as error:
            log.warning("The interrupted turn of run %r was not stored: %r", ctx.run_id, error)
            return
        self._drop_with_run_if_unnamed(header)

    async def _undo_if_erased(self) -> None:
        """Delete the suspended turn if another process has erased this run."""
        try:
            await self._ctx.runtime.inspect(self._ctx.run_id, full=False)
        except NotFound:
            await self._ctx.runtime.store.commit([Delete(self._suspended_key())])
            if await self._log.store.get(self._key) is None:
                await self._log.files.release(self._key)

    async def _merge_without_journal(self, base: Header | None, turn: TurnRecord) -> Header:
        transaction = partial(self._log.plan_merge, self._key, base, turn)
        return await self._commit_without_journal(transaction)

    async def _commit_without_journal(self, transaction: Transaction[T]) -> T:
        async with self._lock.write_lock:
            return await run_transaction(self._log.store, transaction)

    def _drop_with_run_if_unnamed(self, header: Header) -> None:
        """If no caller has named the session, let a private store forget it along with the run."""
        if self._uses_runtime_store and "named" not in header:
            if_unchanged = Append(self._key, (), expect=header["turns"])
            self._ctx.drop_with_run([if_unchanged, Delete(self._key)])

    def _suspended_key(self) -> str:
        return suspended_turns_prefix(self._key) + str(self._id)


async def run_state(runtime: Runtime, run_id: str) -> Literal["paused", "open", "ended"]:
    """Return whether a run is waiting, can continue by itself, or has ended."""
    try:
        run = await runtime.inspect(run_id)
    except NotFound:
        return "ended"
    if run.status == "running":  # A run releases its sessions just before it is stored as paused.
        return "paused" if any(item.decision is None for item in run.questions) else "open"
    return "ended" if run.has_ended else "paused"
