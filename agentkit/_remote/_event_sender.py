"""Sending a child run's recorded events to a caller that uses another store."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from agentkit._runs._child_events import PATIENCE, RETRY_DELAY
from agentkit._runs._services import Services
from agentkit._storage._event_log import EventBatch, read_batch
from agentkit._values._errors import DataError, StoreError

_TRIES_AT_THE_END = 3


class EventSender:
    """Sends one batch at a time. The caller answers each with how many events it has.

    That answer says where the next batch begins, so neither side has to remember what was sent.

    Args:
        services: What the runs share.
        run_id: The child run.
        ask_caller: Sends a batch, and returns the answer, or None if there was none in time.
    """

    def __init__(
        self,
        services: Services,
        run_id: str,
        ask_caller: Callable[[EventBatch], Awaitable[dict[str, Any] | None]],
    ) -> None:
        self._services = services
        self._run_id = run_id
        self._ask_caller = ask_caller
        self._copied: dict[str, int] = {}
        self._answered_at = -math.inf
        self._end: EventBatch | None = None
        self._following = anyio.CancelScope()

    async def follow(self) -> None:
        """Send the events as they are stored, until `stop` or `finish` is called."""
        feed = self._services.feed
        with self._following, feed.subscribe(self._run_id) as subscription:
            while True:
                try:
                    is_caught_up = await self._send_stored()
                except (DataError, StoreError):  # `finish` reports it if it lasts
                    is_caught_up = False
                await feed.wait(subscription, PATIENCE if is_caught_up else RETRY_DELAY)

    def stop(self) -> None:
        self._following.cancel()

    async def finish(self) -> EventBatch | None:
        """Send the last events, and return an empty batch that says how many there are."""
        self.stop()
        for _ in range(_TRIES_AT_THE_END):
            if await self._send_stored():
                break
        return self._end

    async def _send_stored(self) -> bool:
        """Return True once the caller has all that is stored, or False if it does not answer."""
        while batch := await read_batch(self._services.store, self._run_id, self._copied):
            self._end = batch | {"after": batch["count"], "events": []}
            # A caller can answer and then fail to store the events, so an old answer is checked
            # with an empty batch.
            if not batch["events"] and anyio.current_time() < self._answered_at + PATIENCE:
                break
            if (answer := await self._send(batch)) is None:
                return False
            self._copied[batch["log"]] = answer["copied"]
            self._answered_at = anyio.current_time()
        return True

    async def _send(self, batch: EventBatch) -> dict[str, Any] | None:
        """Send as much as fits in a message. An event that is too large by itself is left out."""
        while True:
            try:
                return await self._ask_caller(batch)
            except DataError:
                if (events := batch["events"]) == [None]:
                    raise
                batch["events"] = events[: len(events) // 2] or [None]
