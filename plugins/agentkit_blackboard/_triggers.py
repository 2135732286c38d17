"""Whose turn it is, going by what has been posted."""

from collections.abc import Iterable
from typing import Any

from agentkit import Context
from agentkit_blackboard._board import Board
from agentkit_blackboard._entries import RAW, BoardEntry
from agentkit_blackboard._log import withdrawn
from agentkit_blackboard._roster import Roster

_CRITIC = ""  # no agent has this name


class Agenda:
    """The entries of one task, and how far each agent has been told of them.

    It looks at entries without lowering the orchestrator's trust, since all that it takes from
    them is who should read them.
    """

    def __init__(
        self, ctx: Context[Any], board: Board, roster: Roster, opening: BoardEntry
    ) -> None:
        self._ctx, self._board, self._roster = ctx, board, roster
        self._entries = {opening.position: opening}
        self._scanned = opening.position + 1
        self._told: dict[str, int] = {}

    async def next(self, *, critic: bool) -> tuple[str | None, str, list[BoardEntry]] | None:
        """An agent, the kind that it posts, and the entries that woke it. None names the critic."""
        if not self._ctx.record("listening", lambda: critic or bool(self._roster.triggers)):
            return None
        head = await self._board._head()
        for entry in await self._board._scan(head, self._scanned, None, {"task": self._board.task}):
            if not withdrawn(entry, head):
                self._entries[entry.position] = entry
        self._scanned = head["length"]
        if (choice := self._ctx.record("next", lambda: self._choose(critic))) is None:
            return None
        name, posts, positions = choice
        self._told[name] = positions[-1] + 1
        return name or None, posts, [self._entries[position] for position in positions]

    def _choose(self, critic: bool) -> Any:
        """The critic first. Then whoever's entry has waited longest, with all that is new to it."""
        if critic and (raw := next((e for e in self._news(_CRITIC) if e.kind == RAW), None)):
            return _CRITIC, "", [raw.position]
        woken = [
            (name, self._roster.posts[name], positions)
            for name, trigger in self._roster.triggers.items()
            if (positions := [e.position for e in self._news(name) if trigger.wants(e)])
        ]
        return min(woken, key=lambda choice: choice[2][0], default=None)

    def _news(self, name: str) -> Iterable[BoardEntry]:
        positions = range(self._told.get(name, next(iter(self._entries))), self._scanned)
        return (self._entries[position] for position in positions if position in self._entries)
