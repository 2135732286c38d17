"""Lists, reads, forks and deletes the stored sessions of an agent."""

from collections.abc import Sequence
from dataclasses import dataclass

from agentkit import Append, ChatMessage, Delete, NotFound, Put, Store, Trust, UsageError
from agentkit.plugin import (
    current_context,
    key_parts,
    list_pages,
    new_id,
    store_key,
    suspend_on_store_error,
    wall_time,
)
from agentkit_loop._history import pair_calls_with_results, with_trust
from agentkit_loop._session_log import (
    SUSPENDED_PREFIX,
    Header,
    SessionLog,
    TurnRecord,
    header_after,
    header_after_all,
    latest_attempts,
    suspended_turns_prefix,
    with_agent,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionInfo:
    """A summary of one stored session, as `Sessions.list` returns it.

    Attributes:
        id: The session's id. Pass it as `session_id=` to continue the conversation.
        turns: How many turns are stored. A turn is one prompt and all that followed from it.
        created_at: When the first turn was stored, in seconds since the epoch.
        updated_at: When the latest turn was stored, in seconds since the epoch.
        trust: The lowest trust of any of its turns.
    """

    id: str
    turns: int
    created_at: float
    updated_at: float
    trust: Trust


class Sessions:
    """The stored conversations of one agent. `LoopAgent.sessions` returns an agent's.

    A session is identified by its tenant, its user, the agent's name and its id. Runs that have no
    `user_id` all count as one user, whose id is None.

    If the store fails inside a run, the run stops and stays open, so that it can be resumed.
    Outside a run, the methods raise `StoreError`.

    Args:
        store: The store that holds the sessions.
        agent: The name of the agent.
        runs: The runtime's store, if it is not `store`. A turn is kept there while its run is
            paused, so `list` and `delete` need it in order to find that turn.
    """

    def __init__(self, store: Store, agent: str, *, runs: Store | None = None) -> None:
        self._log = SessionLog(store, agent)
        self._runtime_store = store if runs is None else runs

    async def messages(
        self, session_id: str, *, user_id: str | None, tenant_id: str | None = None
    ) -> Sequence[ChatMessage]:
        """Return all the stored messages of a session, including those that were compacted.

        Each message has the trust of its turn, and keeps it when it is passed as `history=`.
        Inside a run, reading the messages lowers the run's trust to theirs.

        Args:
            session_id: The session to read.
            user_id: The user that the session belongs to.
            tenant_id: The user's tenant.

        Returns:
            The messages, oldest first. An unknown session has none.
        """
        key = self._key(tenant_id, user_id, session_id)
        async with suspend_on_store_error():
            turns = [
                await self._log.load_files(key, turn) if "files" in turn else turn
                for turn in await self._turns(key)
            ]
        ctx, messages = current_context(), []
        for turn in turns:
            trust = turn.get("trust", "trusted")
            if ctx is not None:
                ctx.lower_trust(trust)
            messages += with_trust(map(ChatMessage.from_data, turn["messages"]), trust)
        return pair_calls_with_results(messages, set())

    async def fork(
        self,
        session_id: str,
        *,
        before_turn: int | None = None,
        user_id: str | None,
        tenant_id: str | None = None,
    ) -> str:
        """Copy the beginning of a session, to let a user edit a message or try again.

        The copy has the trust, the loaded skills and the files of the turns that it keeps, and is
        held by the agent that held it after them. Memory is shared, and is not rolled back.

        Args:
            session_id: The session to copy, which is not changed.
            before_turn: The number of the first turn to leave out, counted from 1. By default
                all turns are copied.
            user_id: The user that the session belongs to.
            tenant_id: The user's tenant.

        Returns:
            The id of the new session, which belongs to the same user.

        Raises:
            NotFound: The user has no such session.
            UsageError: The session has no turn with that number.
        """
        key, ctx = self._key(tenant_id, user_id, session_id), current_context()
        fork_id = new_id() if ctx is None else ctx.record("fork", new_id)
        fork_key = self._key(tenant_id, user_id, fork_id)
        async with suspend_on_store_error():
            if ctx is not None and await self._log.store.get(fork_key) is not None:
                return fork_id  # This is a replay.
            if not (turns := await self._turns(key)):
                raise NotFound(f"User {user_id!r} has no session {session_id!r} with this agent.")
            if before_turn is not None:
                if type(before_turn) is not int or not 1 <= before_turn <= len(turns):
                    raise UsageError(
                        f"before_turn must be a number from 1 to {len(turns)}, which are the turns "
                        f"of session {session_id!r}, but got {before_turn!r:.40}."
                    )
                turns = turns[: before_turn - 1]
            # The targets of handoffs come first, so that the fork is never seen without them.
            roots = {*map(_root_of, turns)}
            for part in await self._target_parts(key):
                own_turns = [turn for turn in await self._turns(part) if _root_of(turn) in roots]
                await self._copy(own_turns, f"{part.rpartition('/')[0]}/{store_key(fork_id)}")
            await self._copy(turns, fork_key)
        return fork_id

    async def _turns(self, key: str) -> Sequence[TurnRecord]:
        return latest_attempts(await self._log.store.read(key))

    async def _copy(self, turns: Sequence[TurnRecord], key: str) -> None:
        if (header := header_after_all(None, turns)) is None or await self._log.store.get(key):
            return
        for turn in turns:
            if "files" in turn:
                await self._log.keep_files(key, turn)
        now = wall_time()
        header |= {"named": True, "created": now, "updated": now}
        await self._log.store.commit([Append(key, turns), Put(key, header)])

    async def _target_parts(self, key: str) -> Sequence[str]:
        """Return the keys under which the targets of handoffs keep their parts of a session."""
        keys = [key]
        for each in keys:  # The list grows meanwhile.
            if (entry := await self._log.store.get(each)) is not None:
                found = [with_agent(key, name) for name in entry.value.get("targets", ())]
                keys += [part for part in found if part not in keys]
        return keys[1:]

    async def delete(
        self, session_id: str, *, user_id: str | None, tenant_id: str | None = None
    ) -> bool:
        """Erase a session, including any turn that is paused or was cancelled while paused.

        That includes what the targets of its handoffs keep on the same store.
        The journals of its runs still hold its prompts, replies and tool calls, until
        `Runtime.prune` erases them.

        Args:
            session_id: The session to erase.
            user_id: The user that the session belongs to.
            tenant_id: The user's tenant.

        Returns:
            Whether there was anything to erase.
        """
        key = self._key(tenant_id, user_id, session_id)
        async with suspend_on_store_error():
            for part in reversed(await self._target_parts(key)):
                await self._delete(part)
            found = await self._delete(key)
        return found

    async def _delete(self, key: str) -> bool:
        self._log.forget_window(key)
        if suspended := await self._runtime_store.list(suspended_turns_prefix(key)):
            await self._runtime_store.commit([Delete(entry.key) for entry in suspended])
        found = await self._log.store.get(key) is not None
        await self._log.store.commit([Delete(key)])
        await self._log.files.release(key)
        return found or bool(suspended)

    async def list(
        self, *, user_id: str | None, tenant_id: str | None = None
    ) -> Sequence[SessionInfo]:
        """List a user's sessions with this agent.

        A session is listed even if its only turn is paused, or was cancelled while it was paused.
        Its `turns` is then 0.

        Args:
            user_id: The user that the sessions belong to.
            tenant_id: The user's tenant.

        Returns:
            The sessions, most recently used first.
        """
        prefix = self._key(tenant_id, user_id, "")
        found: dict[str, SessionInfo] = {}
        async with suspend_on_store_error():
            # Suspended turns are read first, so that one which is stored meanwhile is not missed.
            async for page in list_pages(self._runtime_store, SUSPENDED_PREFIX + prefix):
                for entry in page:
                    session_id = key_parts(entry.key)[-2] or ""
                    header = header_after(None, entry.value["turn"]) | {"turns": 0}
                    found[session_id] = _session_info(session_id, header)
            async for page in list_pages(self._log.store, prefix):
                for entry in page:
                    session_id = key_parts(entry.key)[-1] or ""
                    found[session_id] = _session_info(session_id, entry.value)
        return sorted(found.values(), key=lambda session: -session.updated_at)

    def _key(self, tenant_id: str | None, user_id: str | None, session_id: str) -> str:
        return self._log.key(store_key(tenant_id, user_id), session_id)


class AgentSessions(Sessions):
    """A view of the log that an agent's turns use, so that `delete` also clears their cache."""

    def __init__(self, log: SessionLog, runtime_store: Store) -> None:
        self._log = log
        self._runtime_store = runtime_store


def _session_info(session_id: str, header: Header) -> SessionInfo:
    return SessionInfo(
        id=session_id,
        turns=header["turns"],
        created_at=header["created"],
        updated_at=header["updated"],
        trust=header.get("trust", "trusted"),
    )


def _root_of(turn: TurnRecord) -> str:
    return str(turn.get("root", turn["run"]))
