"""The stored form of a session: a log of whole turns, and a small header under the same key.

A turn has the fields `id`, `run`, `at`, `status` and `messages`. Where they apply, it also has
`named`, `trust`, `skills`, `memory` or `new_facts`, and `window` if it compacted the history.
`files` says that it refers to files, whose contents the session holds in a `FileStore`. After
a handoff, `targets` names the agents that got the turn, and `holder` the one that kept it. A turn
that was handed to this agent has a `position`. Both kinds have the id of their `root` run, which
links them even if the target ran in another process.

The header sums up the turns, so that a reader need not read them all. `turns` is their number, and
`start` is the position of the last one that has a `window`, which is where reading begins.
"""

from collections.abc import Sequence
from typing import Any

from agentkit import Append, Put, Store, Write
from agentkit.plugin import FileStore, key_parts, lowest_trust, store_key
from agentkit_loop._cache import RecentCache
from agentkit_loop._storage import is_atomic
from agentkit_loop._window import Window

Header = dict[str, Any]
TurnRecord = dict[str, Any]

SESSION_PREFIX = "session/"
SUSPENDED_PREFIX = "waiting-"
"""Put before a session's key, it gives the place where the turns of suspended runs are kept."""
_CACHED_WINDOWS = 128


class SessionLog:
    """Reads one agent's sessions from a store, and works out the writes that add a turn."""

    def __init__(self, store: Store, agent_name: str) -> None:
        self.store = store
        self.is_atomic = is_atomic(store)
        self.files = FileStore(store)
        self._agent_key = store_key(agent_name)
        self._windows: RecentCache[tuple[Header, Window]] = RecentCache(_CACHED_WINDOWS)

    def key(self, owner: str, session_id: str) -> str:
        """Return a session's key. `owner` is `store_key(tenant_id, user_id)`."""
        return f"{SESSION_PREFIX}{owner}/{self._agent_key}/{store_key(session_id)}"

    async def read(self, key: str) -> tuple[Header | None, Window]:
        """Return a session's current header and window. The caller may change the window."""
        if (entry := await self.store.get(key)) is None:
            return None, Window()
        header = entry.value
        cached = self._windows.take(key)
        if cached is not None and cached[0] == header and self.is_atomic:
            return cached
        turns = await self.store.read(key, start=header["start"])
        # Without atomic commits, whoever wrote the header may have missed some of the turns.
        for turn in turns:
            _add_trust_and_skills(header, turn)
        uncounted = turns[header["turns"] - header["start"] :]
        return header_after_all(header, uncounted), await self._build_window(key, turns)

    async def read_as_of(self, key: str, header: Header | None) -> Window:
        """Rebuild the window that `read` returned with `header`. A deleted session's is empty."""
        entry = header and await self.store.get(key)
        if not header or not entry or entry.value["created"] != header["created"]:
            return Window()
        start = header["start"]
        turns = await self.store.read(key, start=start, limit=header["turns"] - start)
        return await self._build_window(key, turns)

    async def _build_window(self, key: str, turns: Sequence[TurnRecord]) -> Window:
        window = Window()
        for turn in latest_attempts(turns):
            window.restore(await self.load_files(key, turn) if "files" in turn else turn)
        return window

    async def keep_files(self, key: str, turn: TurnRecord) -> TurnRecord:
        """Store the contents of a turn's files, and return the turn as it is to be stored."""
        _, tenant_id, user_id, *_ = key_parts(key)
        kept: TurnRecord = await self.files.keep(
            turn, holder=key, tenant_id=tenant_id, user_id=user_id
        )
        return turn if kept is turn else kept | {"files": True}

    async def load_files(self, key: str, turn: TurnRecord) -> TurnRecord:
        _, tenant_id, user_id, *_ = key_parts(key)
        loaded: TurnRecord = await self.files.load(turn, tenant_id=tenant_id, user_id=user_id)
        return loaded

    def cache_window(self, key: str, header: Header, window: Window) -> None:
        """Keep a window, so that the next `read` need not rebuild it if the header is the same."""
        if not window.has_files:  # They would take too much memory.
            self._windows.put(key, (header, window))

    def forget_window(self, key: str) -> None:
        self._windows.take(key)

    def forget_windows(self) -> None:
        self._windows.clear()

    def plan_append(
        self, key: str, header: Header | None, turn: TurnRecord
    ) -> tuple[Header, Sequence[Write]]:
        """Return the header that follows `header` once a turn is added, and the writes to do it."""
        new_header = header_after(header, turn)
        expect = new_header["turns"] - 1 if self.is_atomic else None
        return new_header, [Append(key, (turn,), expect=expect), Put(key, new_header)]

    async def plan_merge(
        self, key: str, base: Header | None, turn: TurnRecord
    ) -> tuple[Header, Sequence[Write]]:
        """Like `plan_append`, but first read the turns that were stored since the header `base`.

        If `turn` itself is among them, it is not added again.
        """
        entry = await self.store.get(key)
        stored = entry.value if entry else None
        is_same_session = base and stored and stored["created"] == base["created"]
        since = base["turns"] if base and is_same_session else 0
        later_turns = await self.store.read(key, start=since)
        counted = stored["turns"] if stored else 0
        header = header_after_all(stored, later_turns[max(0, counted - since) :])
        if header and any(_is_stored_as(other, turn) for other in later_turns):
            return header, () if header is stored else [Put(key, header)]
        if later_turns or (base and not is_same_session):
            # The turn's window lacks the later turns, or holds messages that have been erased.
            turn = {field: value for field, value in turn.items() if field != "window"}
        return self.plan_append(key, header, turn)


def suspended_turns_prefix(key: str) -> str:
    """Return the prefix under which a session's turns are kept while their runs are suspended."""
    return f"{SUSPENDED_PREFIX}{key}/"


def with_agent(key: str, agent_name: str) -> str:
    """Return the key of another agent's part of the same session."""
    prefix, _, session = key.rsplit("/", 2)
    return f"{prefix}/{store_key(agent_name)}/{session}"


def header_after(header: Header | None, turn: TurnRecord) -> Header:
    """Return a copy of a header that includes one more turn. With None, it is the first turn."""
    header = dict(header) if header else {"turns": 0, "start": 0, "created": turn["at"]}
    if "window" in turn:
        header["start"] = header["turns"]
    _add_trust_and_skills(header, turn)
    if turn.get("named"):
        header["named"] = True
    header.pop("holder", None)
    if "targets" in turn:
        header["targets"] = [*dict.fromkeys([*header.get("targets", ()), *turn["targets"]])]
    for field in ("holder", "position"):
        if field in turn:
            header[field] = turn[field]
    header["turns"] += 1
    header["updated"] = turn["at"]
    return header


def latest_attempts(turns: Sequence[TurnRecord]) -> list[TurnRecord]:
    """Return the turns, keeping only the last record of any that was stored more than once."""
    return [*{turn["id"]: turn for turn in turns}.values()]


def _add_trust_and_skills(header: Header, turn: TurnRecord) -> None:
    if "trust" in turn:
        header["trust"] = lowest_trust(header.get("trust", "trusted"), turn["trust"])
    if "skills" in turn:
        header["skills"] = [*dict.fromkeys([*header.get("skills", ()), *turn["skills"]])]


def header_after_all(header: Header | None, turns: Sequence[TurnRecord]) -> Header | None:
    """Add turns that a header does not count yet."""
    for turn in turns:
        header = header_after(header, turn)
    return header


def _is_stored_as(stored: TurnRecord, turn: TurnRecord) -> bool:
    """Return whether the record `stored` makes it needless to store `turn`.

    After a crash, an interrupted turn can run again and finish. It must then be stored again, and
    so must a turn that a retry has continued.
    """
    has_finished_since = stored["status"] == "interrupted" and turn["status"] != "interrupted"
    return (stored["id"], stored["run"]) == (turn["id"], turn["run"]) and not has_finished_since
