"""Sessions on a store: a log of whole turns, and a small header that says where to read from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentkit import Append, ChatMessage, Delete, Put, Store, Trust, Write
from agentkit.plugin import (
    current_context,
    key_parts,
    lowest_trust,
    store_key,
    suspend_on_store_error,
)
from agentkit_loop._history import paired, with_trust
from agentkit_loop._storage import Recent, is_atomic, pages
from agentkit_loop._window import Window

Header = dict[str, Any]
Record = dict[str, Any]
_WAITING = "waiting-"


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionInfo:
    """A stored session. `trust` is the lowest of its turns."""

    id: str
    turns: int
    created_at: float
    updated_at: float
    trust: Trust


class Sessions:
    """The sessions of one agent on a store, by tenant and user.

    `runs` is the runtime's store, if that is another. A turn that is paused waits there.
    """

    def __init__(self, store: Store, agent: str, *, runs: Store | None = None) -> None:
        self._store = store
        self._atomic = is_atomic(store)
        self._agent = store_key(agent)
        self._runs = store if runs is None else runs
        self._windows: Recent[tuple[Header, Window]] = Recent(128)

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
        async with suspend_on_store_error():
            turns = _latest(await self._store.read(self._key(tenant_id, user_id, session_id)))
        ctx, messages = current_context(), []
        for turn in turns:
            trust = turn.get("trust", "trusted")
            if ctx is not None:
                ctx.lower_trust(trust)
            messages += with_trust(map(ChatMessage.from_data, turn["messages"]), trust)
        return paired(messages, set())

    async def delete(
        self, session_id: str, *, user_id: str | None, tenant_id: str | None = None
    ) -> bool:
        """Erase a session, including any turn that is paused or was cancelled while paused.

        Args:
            session_id: The session to erase.
            user_id: The user that the session belongs to.
            tenant_id: The user's tenant.

        Returns:
            Whether there was anything to erase.
        """
        key = self._key(tenant_id, user_id, session_id)
        self._windows.take(key)
        async with suspend_on_store_error():
            if waiting := await self._runs.list(waiting_prefix(key)):
                await self._runs.commit([Delete(entry.key) for entry in waiting])
            found = await self._store.get(key) is not None
            await self._store.commit([Delete(key)])
        return found or bool(waiting)

    def _key(self, tenant_id: str | None, user_id: str | None, session_id: str) -> str:
        return self._key_of(store_key(tenant_id, user_id), session_id)

    def _key_of(self, owner: str, session_id: str) -> str:
        return f"session/{owner}/{self._agent}/{store_key(session_id)}"

    async def _read(self, key: str) -> tuple[Header | None, Window]:
        """The session as it stands. The window is the caller's to change."""
        if (entry := await self._store.get(key)) is None:
            return None, Window()
        header = entry.value
        cached = self._windows.take(key)
        if cached is not None and cached[0] == header and self._atomic:
            return cached
        turns = await self._store.read(key, start=header["start"])
        for turn in turns:  # without atomic commits, the header's writer may have missed some
            _mark(header, turn)
        return _advanced(header, turns[header["turns"] - header["start"] :]), _window(turns)

    async def _read_as_of(self, key: str, header: Header | None) -> Window:
        """The window that an earlier `_read` gave, unless the session has been deleted."""
        entry = header and await self._store.get(key)
        if not header or not entry or entry.value["created"] != header["created"]:
            return Window()
        start = header["start"]
        return _window(await self._store.read(key, start=start, limit=header["turns"] - start))

    def _appending(
        self, key: str, header: Header | None, turn: Record
    ) -> tuple[Header, Sequence[Write]]:
        """The header after a turn is added, and the writes that add it."""
        after = _with_turn(header, turn)
        expect = after["turns"] - 1 if self._atomic else None
        return after, [Append(key, (turn,), expect=expect), Put(key, after)]

    async def _merging(
        self, key: str, base: Header | None, turn: Record
    ) -> tuple[Header, Sequence[Write]]:
        """`_appending`, when others may have been stored since `base`, and so may this turn."""
        entry = await self._store.get(key)
        stored = entry.value if entry else None
        lives = base and stored and stored["created"] == base["created"]
        since = base["turns"] if base and lives else 0
        later = await self._store.read(key, start=since)
        counted = stored["turns"] if stored else 0
        header = _advanced(stored, later[max(0, counted - since) :])
        if header and any(_covers(other, turn) for other in later):
            return header, () if header is stored else [Put(key, header)]
        if later or (base and not lives):  # its window lacks those, or holds what was erased
            turn = {field: value for field, value in turn.items() if field != "window"}
        return self._appending(key, header, turn)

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
            # Waiting turns are read first, so that one which is stored meanwhile is not missed.
            async for page in pages(self._runs, _WAITING + prefix):
                for entry in page:
                    session_id = key_parts(entry.key)[-2] or ""
                    header = _with_turn(None, entry.value["turn"]) | {"turns": 0}
                    found[session_id] = _session_info(session_id, header)
            async for page in pages(self._store, prefix):
                for entry in page:
                    session_id = key_parts(entry.key)[-1] or ""
                    found[session_id] = _session_info(session_id, entry.value)
        return sorted(found.values(), key=lambda session: -session.updated_at)


def waiting_prefix(key: str) -> str:
    """Where the turns of a session wait while their runs are suspended."""
    return f"{_WAITING}{key}/"


def _session_info(session_id: str, header: Header) -> SessionInfo:
    return SessionInfo(
        id=session_id,
        turns=header["turns"],
        created_at=header["created"],
        updated_at=header["updated"],
        trust=header.get("trust", "trusted"),
    )


def _with_turn(header: Header | None, turn: Record) -> Header:
    header = dict(header) if header else {"turns": 0, "start": 0, "created": turn["at"]}
    if "window" in turn:
        header["start"] = header["turns"]
    _mark(header, turn)
    if turn.get("named"):
        header["named"] = True
    header["turns"] += 1
    header["updated"] = turn["at"]
    return header


def _mark(header: Header, turn: Record) -> None:
    if "trust" in turn:
        header["trust"] = lowest_trust(header.get("trust", "trusted"), turn["trust"])
    if "skills" in turn:
        header["skills"] = [*dict.fromkeys([*header.get("skills", ()), *turn["skills"]])]


def _advanced(header: Header | None, turns: Sequence[Record]) -> Header | None:
    """On a store that is not atomic, the log can be ahead of its header."""
    for turn in turns:
        header = _with_turn(header, turn)
    return header


def _covers(stored: Record, turn: Record) -> bool:
    """A crash can give an interrupted turn a second try, which then takes its place."""
    finishes = stored["status"] == "interrupted" and turn["status"] != "interrupted"
    return stored["id"] == turn["id"] and not finishes


def _latest(turns: Sequence[Record]) -> list[Record]:
    return [*{turn["id"]: turn for turn in turns}.values()]


def _window(turns: Sequence[Record]) -> Window:
    window = Window()
    for turn in _latest(turns):
        window.restore(turn)
    return window
