"""Lists, reads and deletes the stored sessions of an agent."""

from collections.abc import Sequence
from dataclasses import dataclass

from agentkit import ChatMessage, Delete, Store, Trust
from agentkit.plugin import current_context, key_parts, store_key, suspend_on_store_error
from agentkit_loop._history import pair_calls_with_results, with_trust
from agentkit_loop._session_log import (
    SUSPENDED_PREFIX,
    Header,
    SessionLog,
    header_after,
    latest_attempts,
    suspended_turns_prefix,
)
from agentkit_loop._storage import pages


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
            turns = latest_attempts(await self._log.store.read(key))
        ctx, messages = current_context(), []
        for turn in turns:
            trust = turn.get("trust", "trusted")
            if ctx is not None:
                ctx.lower_trust(trust)
            messages += with_trust(map(ChatMessage.from_data, turn["messages"]), trust)
        return pair_calls_with_results(messages, set())

    async def delete(
        self, session_id: str, *, user_id: str | None, tenant_id: str | None = None
    ) -> bool:
        """Erase a session, including any turn that is paused or was cancelled while paused.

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
        self._log.forget_window(key)
        async with suspend_on_store_error():
            if suspended := await self._runtime_store.list(suspended_turns_prefix(key)):
                await self._runtime_store.commit([Delete(entry.key) for entry in suspended])
            found = await self._log.store.get(key) is not None
            await self._log.store.commit([Delete(key)])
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
            async for page in pages(self._runtime_store, SUSPENDED_PREFIX + prefix):
                for entry in page:
                    session_id = key_parts(entry.key)[-2] or ""
                    header = header_after(None, entry.value["turn"]) | {"turns": 0}
                    found[session_id] = _session_info(session_id, header)
            async for page in pages(self._log.store, prefix):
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
