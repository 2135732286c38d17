"""Decides whose turn comes next, from what has been posted for a task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from agentkit import Context
from agentkit_blackboard._entries import ERROR, TOOL_OUTPUT, BoardEntry, FindingEntry
from agentkit_blackboard._log import BoardLog
from agentkit_blackboard._roster import Roster

CRITIC = ""
"""Stands for the critic in a `WakeUp`. No agent can have this name."""


@dataclass(frozen=True, slots=True)
class WakeUp:
    """An agent that is due a turn, the kind of entry that it posts, and what woke it."""

    agent: str
    posts: str
    entries: list[BoardEntry]


class Agenda:
    """Tracks the entries of one task, and how many of them each agent has been given.

    It reads entries without lowering the orchestrator's trust, since it only decides who gets them.
    """

    def __init__(
        self,
        ctx: Context[Any],
        log: BoardLog,
        roster: Roster,
        task_entry: BoardEntry,
        *,
        has_critic: bool,
        parallel: bool,
    ) -> None:
        self._ctx = ctx
        self._log = log
        self._roster = roster
        self._has_critic = has_critic
        self._parallel = parallel
        self._entries = {task_entry.position: task_entry}
        self._first_position = task_entry.position
        self._scanned_to = task_entry.position + 1
        self._given_up_to: dict[str, int] = {}
        self._retried_errors: set[int] = set()

    async def next(
        self, posted: Sequence[BoardEntry | None], *, failure: BoardEntry | None = None
    ) -> list[WakeUp]:
        """Return the agents that go next. There are several only if they are to run in parallel.

        Args:
            posted: The entries that hold the outcomes of the latest turns.
            failure: An error entry. If it is given, only the agents that it wakes are considered.
        """
        ctx = self._ctx
        if not ctx.record("listening", lambda: self._has_critic or bool(self._roster.triggers)):
            return []
        head = await self._log.head()
        for entry in await self._log.scan(head, self._scanned_to, None, {"task": self._log.task}):
            self._entries[entry.position] = entry
            if entry.kind == ERROR and ctx.retry_of is not None:
                await self._drop_if_retried(entry, posted)
        self._scanned_to = head["length"]
        if (choice := ctx.record("next", lambda: self._choose(failure))) is None:
            return []
        wake_ups = []
        # The record is flat, with three items for each agent, as it was when it held only one.
        for name, posts, positions in zip(choice[::3], choice[1::3], choice[2::3], strict=True):
            self._given_up_to[name] = positions[-1] + 1
            wake_ups.append(WakeUp(name, posts, [self._entries[each] for each in positions]))
        return wake_ups

    async def _drop_if_retried(
        self, error: BoardEntry, posted: Sequence[BoardEntry | None]
    ) -> None:
        """The board still has the error that a retry has got past. It must wake nobody."""
        is_current = any(each and each.position == error.position for each in posted)
        if not is_current and await self._log.run_that_wrote(error) != self._ctx.run_id:
            self._retried_errors.add(error.position)

    def has_handler(self) -> bool:
        """Return whether any agent listens for errors."""
        triggers = self._roster.triggers.values()
        return self._ctx.record("handled", lambda: any(ERROR in each.kinds for each in triggers))

    def _choose(self, failure: BoardEntry | None) -> list[Any] | None:
        """Choose the critic if it has work, or else whoever is woken by the oldest entry."""
        if self._has_critic and failure is None and (unread := self._unreviewed()) is not None:
            return [CRITIC, "", [unread]]
        woken = {
            name: positions
            for name, trigger in self._roster.triggers.items()
            if (positions := [each.position for each in self._new_to(name) if trigger.wants(each)])
        }
        if failure is not None:
            cause = failure.position
        else:
            cause = min((positions[0] for positions in woken.values()), default=-1)
        names = [name for name, positions in woken.items() if cause in positions]
        chosen = names if self._parallel else names[:1]
        return [x for name in chosen for x in (name, self._roster.posts[name], woken[name])] or None

    def _unreviewed(self) -> int | None:
        """Return the position of the first tool output that the critic has not reviewed."""
        new = list(self._new_to(CRITIC))
        reviews = (entry.review for entry in new if isinstance(entry, FindingEntry))
        reviewed = {review.source for review in reviews if review.is_last}
        outputs = (entry.position for entry in new if entry.kind == TOOL_OUTPUT)
        return next((position for position in outputs if position not in reviewed), None)

    def _new_to(self, name: str) -> Iterator[BoardEntry]:
        for position in range(self._given_up_to.get(name, self._first_position), self._scanned_to):
            if position in self._entries and position not in self._retried_errors:
                yield self._entries[position]
