"""Copying the recorded events of child runs into their caller's record.

A child records its events with its own journal, as a root run does. Its caller copies them by
number, and stores how far it has come in the same commit as the copies. Copying can therefore be
interrupted or repeated at any point.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

import anyio

from agentkit._runs._services import Services
from agentkit._storage._event_log import EventBatch, EventLog, read_batch, read_state
from agentkit._values._errors import StoreError

PATIENCE = 30.0
"""Seconds after which a log is read again even without news of it."""
RETRY_DELAY = 0.5
"""Seconds after which copying or sending is tried again if it has failed."""


class ChildEvents:
    """Adds the events of one attempt's children to its log.

    Args:
        log: The caller's events.
        services: What the runs share.
        commit_soon: Arranges for the log's new events to be stored in the background.
        commit_now: Stores the log's new events.
    """

    def __init__(
        self,
        log: EventLog,
        services: Services,
        commit_soon: Callable[[], None],
        commit_now: Callable[[], Awaitable[None]],
    ) -> None:
        self._log = log
        self._services = services
        self._commit_soon = commit_soon
        self._commit_now = commit_now

    @property
    def log_id(self) -> str:
        """The id of the caller's log, by which a child can tell whether they share a store."""
        return self._log.id

    def begin(self, child_id: str) -> None:
        """Start to keep track of a child. Call this before its task is first sent."""
        self._log.begin_child(child_id)

    def end(self, child_id: str) -> None:
        """Forget a child. Call this when its end is recorded, so that both are in one commit."""
        self._log.end_child(child_id)

    def copy_sent(self, child_id: str, batch: EventBatch) -> int:
        """Copy what is new in a batch from the bus, and return how much of its log is copied."""
        self._reset_if_begun_afresh(child_id, batch)
        self._log.copy(child_id, batch)
        self._commit_soon()
        return self._log.copied_from(child_id).get(batch["log"], 0)

    def _reset_if_begun_afresh(self, child_id: str, batch: EventBatch) -> None:
        """Reset a child's unfinished replies if a batch of its own events is from a new log."""
        if batch["events"] and batch["log"] not in self._log.copied_from(child_id):
            self._log.reset_child_messages(child_id)

    @contextmanager
    def following(self, child_id: str) -> Iterator[None]:
        """During a block, copy a child's events as they appear in this runtime's store."""
        until = anyio.CancelScope()
        if self._services.tasks.can_start:
            self._services.tasks.start_soon(partial(self._follow, child_id, until))
        try:
            yield
        finally:
            until.cancel()

    async def _follow(self, child_id: str, until: anyio.CancelScope) -> None:
        feed = self._services.feed
        with until, feed.subscribe(child_id) as subscription:
            while True:
                try:
                    await self.copy_stored(child_id)
                except StoreError:
                    await feed.wait(subscription, RETRY_DELAY)
                else:
                    await feed.wait(subscription, PATIENCE)

    async def copy_stored(self, child_id: str) -> None:
        """Copy the events that a child has stored so far."""
        await self._copy_log(child_id, child_id, {})

    async def copy_last(self, child_id: str) -> None:
        """Copy the remaining events of a child that has ended, and reset its unfinished replies."""
        await self._copy_with_descendants(child_id, child_id, {})
        self._log.reset_child_messages(child_id)
        self._commit_soon()

    async def _copy_with_descendants(
        self, child_id: str, run_id: str, copied_below: dict[str, int]
    ) -> None:
        """Copy the log of an ended run, and then those of the children that it left unfinished.

        A run that was cancelled in the store has had no chance to copy from its own children.

        Args:
            child_id: The child that the events are copied for.
            run_id: That child, or one of its descendants.
            copied_below: How much of each log the runs in between have already copied.
        """
        await self._copy_log(child_id, run_id, copied_below)
        state = await read_state(self._services.store, run_id)
        for inner_id, inner in ({} if state is None else state.get("children", {})).items():
            await self._copy_with_descendants(child_id, inner_id, copied_below | inner["copied"])

    async def _copy_log(self, child_id: str, run_id: str, copied_below: dict[str, int]) -> None:
        while self._log.has_child(child_id):
            self._log.skip_copied(child_id, copied_below)
            copied = self._log.copied_from(child_id)
            if (batch := await read_batch(self._services.store, run_id, copied)) is None:
                return
            if run_id == child_id:
                self._reset_if_begun_afresh(child_id, batch)
            self._log.copy(child_id, batch)
            self._commit_soon()
            if batch["after"] + len(batch["events"]) >= batch["count"]:
                return
            await self._commit_now()  # so that a long backlog is not held in memory all at once
