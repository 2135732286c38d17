"""The reading end of a mailbox or a subscription."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import anyio

from agentkit import BusError, DataError, Message
from agentkit_postgres._client import Client
from agentkit_postgres._url import Settings

log = logging.getLogger("agentkit")
_MAX_READ_AHEAD = 32
# A reader that has read ahead reports its progress this often, so that waiting senders see it.
_REPORT_INTERVAL = 0.1
# The seconds for which a reader that is stopping waits for the server.
_STOP_TIMEOUT = 2.0


@dataclass(frozen=True, slots=True)
class Reader:
    """Describes a reader to the server. `_bus.sql` explains the terms."""

    id: str
    node: str
    name: str
    """The name of the mailbox or the topic, as the user gave it."""
    box: str
    topic: str | None
    capacity: int
    is_private: bool


class PostgresInbox:
    """One reader of a mailbox or a subscription. It implements `Inbox`.

    Args:
        client: Makes the calls to the server.
        settings: The URL's options.
        reader: What to read.
        on_failure: Called when the server could not be reached. The node must call `wake` once
            it is back.
    """

    def __init__(
        self, client: Client, settings: Settings, reader: Reader, on_failure: Callable[[], None]
    ) -> None:
        self._client = client
        self._settings = settings
        self._reader = reader
        self._on_failure = on_failure
        self.is_open = False
        self._lock = asyncio.Lock()
        self._wakeup = asyncio.Event()
        self._call_numbers = count(1)
        self._fetched: deque[tuple[int, bytes]] = deque()
        self._fetched_at = 0.0
        self._current_id: int | None = None  # The message that the caller is handling.
        self._handled_ids: list[str] = []  # The server has yet to be told of these.

    @property
    def is_waiting(self) -> bool:
        """Whether a task is waiting for a message."""
        return self._lock.locked()

    async def open(self) -> None:
        """Register the reader with the server."""
        await self._join(retry=True)
        self.is_open = True

    async def reopen(self) -> None:
        """Register the reader again, after the server took this process for dead."""
        if self.is_open and await self._join(retry=False) and self._reader.is_private:
            log.warning(
                "%r may have missed messages, because this process was silent for too long or "
                "PostgreSQL lost its data. It is open again.",
                self._reader.name,
            )
        self.wake()

    async def receive(self) -> Message:
        """Mark the previous message as handled, and wait for the next."""
        self._mark_handled()
        async with self._lock:
            self._mark_handled()  # Another task may have received a message meanwhile.
            try:
                if time.monotonic() - self._fetched_at > _REPORT_INTERVAL:
                    self._fetched.clear()
                while True:
                    while not self._fetched:
                        await self._fetch_or_wait()
                    if (message := await self._decode_next()) is not None:
                        return message
            except (Exception, asyncio.CancelledError):
                await self._stop_waiting()
                raise

    def __aiter__(self) -> Self:
        return self

    __anext__ = receive

    def wake(self) -> None:
        """If the reader is waiting, make it look for messages again."""
        self._wakeup.set()

    async def close(self, error: BaseException | None) -> None:
        """Unregister the reader. With an `error`, the current message goes to another reader.

        If the server cannot be reached now, the node's next heartbeat or the end of its lease
        unregisters the reader instead.
        """
        self.is_open = False
        if error is None:
            self._mark_handled()
        has_failed = self._current_id is not None and isinstance(error, Exception)
        attempts = self._settings.attempts if has_failed else None
        with anyio.move_on_after(_STOP_TIMEOUT, shield=True), suppress(BusError):
            await self._client.call(
                "bus_leave", self._reader.id, self._handled_ids, self._current_id, attempts
            )

    async def _join(self, *, retry: bool) -> bool:
        reader = self._reader
        rows = await self._client.call(
            "bus_join",
            *(reader.node, self._settings.lease),
            *(reader.id, reader.box, reader.capacity, reader.is_private, reader.topic),
            retry=retry,
        )
        return bool(rows[0][0])

    def _mark_handled(self) -> None:
        if self._current_id is not None:
            self._handled_ids.append(str(self._current_id))
            self._current_id = None

    async def _fetch_or_wait(self) -> None:
        """Ask the server for messages. If it has none, wait until there may be some."""
        self._wakeup.clear()
        # Only a mailbox's sole reader reads ahead, and only as far as it has shown it can keep up.
        read_ahead = min(_MAX_READ_AHEAD, 2 * len(self._handled_ids))
        try:
            rows = await self._fetch(max(1, read_ahead) if self._reader.is_private else 1)
            if rows and rows[0]["message_id"] is None:
                await self.reopen()
            else:
                self._fetched.extend(rows)
                self._fetched_at = time.monotonic()
        except BusError as error:  # A reader waits through an outage of any length.
            log.debug("%r is waiting for PostgreSQL: %s", self._reader.name, error)
            self._on_failure()
        if not self._fetched:
            await self._wakeup.wait()

    async def _fetch(self, limit: int) -> list[Any]:
        reader, handled = self._reader, self._handled_ids.copy()
        rows = await self._client.call(
            "bus_fetch",
            reader.id,
            reader.box,
            next(self._call_numbers),
            handled,
            limit,
            retry=False,
        )
        del self._handled_ids[: len(handled)]
        return rows

    async def _decode_next(self) -> Message | None:
        """Return the next fetched message, or set it aside and return None if it is malformed."""
        message_id, body = self._fetched.popleft()
        try:
            message = Message.from_json(body)
        except DataError as error:
            log.warning("A malformed message to %r was set aside: %s", self._reader.name, error)
            try:
                reason = str(error).encode("unicode_escape").decode()
                await self._client.call("bus_set_aside", self._reader.box, message_id, reason)
            except BusError:
                await anyio.sleep(1)  # The reader still holds it, so the next fetch returns it.
            return None
        self._current_id = message_id
        return message

    async def _stop_waiting(self) -> None:
        """After a cancelled wait, give any message that was on its way here to another reader."""
        self._fetched.clear()
        if not self._reader.is_private:
            with anyio.move_on_after(_STOP_TIMEOUT, shield=True), suppress(BusError):
                await self._fetch(0)
