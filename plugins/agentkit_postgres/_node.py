"""The heartbeat, the polling and the listener that all the readers of a bus share."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count

import anyio

from agentkit import BusError
from agentkit.plugin import new_id
from agentkit_postgres._client import MAX_PAUSE, Client
from agentkit_postgres._inbox import PostgresInbox, Reader
from agentkit_postgres._listener import Listener
from agentkit_postgres._url import Settings

log = logging.getLogger("agentkit")
# The seconds between polls when there is no listener. The interval is the shortest just after a
# message was sent or received, since an answer is then likely, and grows from there.
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.005, 0.5


class Node:
    """Represents one bus, on one event loop, to the server.

    While any inbox is open, a background task renews the node's lease, and wakes the readers for
    which there are messages. It learns of those from the listener, or else by polling.
    """

    def __init__(self, client: Client, settings: Settings) -> None:
        self._id = new_id()
        self._client = client
        self._settings = settings
        self._reader_numbers = count(1)
        self._inboxes: dict[str, PostgresInbox] = {}
        self._listener = Listener(settings, self._id, self._wake, self._request_recovery)
        self._background: tuple[asyncio.Task[None], anyio.CancelScope] | None = None
        self._needs_recovery = asyncio.Event()
        self._should_poll = asyncio.Event()

    @asynccontextmanager
    async def open(
        self, name: str, *, box: str | None, topic: str | None, capacity: int, is_private: bool
    ) -> AsyncIterator[PostgresInbox]:
        """Register a reader of a mailbox's `box`, or of a `topic`, during the block."""
        reader_id = f"{self._id}:{next(self._reader_numbers)}"
        box = box or f"s:{reader_id}"
        reader = Reader(reader_id, self._id, name, box, topic, capacity, is_private)
        inbox = PostgresInbox(self._client, self._settings, reader, self._request_recovery)
        self._inboxes[reader_id] = inbox
        failure = None
        try:
            await inbox.open()
            self._start()
            yield inbox
        except BaseException as error:
            failure = error
            raise
        finally:
            try:
                if inbox.is_open or not isinstance(failure, BusError):
                    await inbox.close(failure)
            finally:
                del self._inboxes[reader_id]
                if not self._inboxes:
                    await self._stop()

    async def announce(self, readers: Sequence[str]) -> None:
        """Tell these readers, in any process, that a message was sent to them."""
        if not self._listener.is_working:
            self._should_poll.set()
        for reader in readers:
            self._wake(reader)
        if others := [reader for reader in readers if reader not in self._inboxes]:
            # The message is stored, so the send must not fail now. If the notification is lost,
            # the reader's node finds the message at its next poll.
            with anyio.move_on_after(1, shield=True), suppress(BusError):
                await self._client.call("bus_notify", others, retry=False)

    def _wake(self, reader: str) -> None:
        if (inbox := self._inboxes.get(reader)) is not None:
            inbox.wake()

    def _request_recovery(self) -> None:
        """Send a heartbeat soon, and wake every reader as soon as one succeeds."""
        self._needs_recovery.set()
        self._should_poll.set()

    def _start(self) -> None:
        # A task group cannot own this task, because the blocks that share it overlap and none of
        # them encloses the others. The last block to end waits for the task.
        if self._background is None:
            scope = anyio.CancelScope()
            task = asyncio.create_task(self._run_background(scope), context=contextvars.Context())
            self._background = task, scope

    async def _stop(self) -> None:
        if self._background is not None:
            (task, scope), self._background = self._background, None
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])

    async def _run_background(self, scope: anyio.CancelScope) -> None:
        with scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._listener.run)
                tasks.start_soon(self._poll)
                await self._send_heartbeats()

    async def _send_heartbeats(self) -> None:
        has_warned = False
        while True:
            with anyio.move_on_after(self._settings.lease / 4):
                await self._needs_recovery.wait()
            is_recovering = self._needs_recovery.is_set()
            self._needs_recovery.clear()
            try:
                await self._heartbeat(is_recovering)
                has_warned = False
            except BusError as error:
                if not has_warned:
                    log.warning("Mailboxes and subscriptions are waiting for PostgreSQL: %s", error)
                has_warned = True
                self._needs_recovery.set()
            if is_recovering:
                await anyio.sleep(min(MAX_PAUSE, self._settings.lease / 4))

    async def _heartbeat(self, is_recovering: bool) -> None:
        """Renew the lease, and make the server's list of readers match the open inboxes."""
        call, settings = self._client.call, self._settings
        expected = {reader: inbox for reader, inbox in self._inboxes.items() if inbox.is_open}
        rows = await call("bus_heartbeat", self._id, settings.lease, retry=False)
        registered = {reader for (reader,) in rows}
        for reader in registered - self._inboxes.keys():
            await call("bus_leave", reader, [], None, None, retry=False)
        for reader, inbox in expected.items():
            if reader not in registered:
                await inbox.reopen()
        if is_recovering:
            for inbox in self._inboxes.values():
                inbox.wake()
        elif self._client.is_stable:
            await call("bus_evict", settings.lease, settings.attempts, retry=False)

    async def _poll(self) -> None:
        """Wake the readers that have messages. With a listener, this is only a rare fallback."""
        interval = _MIN_POLL_INTERVAL
        while True:
            with anyio.move_on_after(
                self._settings.lease / 4 if self._listener.is_working else interval
            ):
                await self._should_poll.wait()
            if self._should_poll.is_set():
                interval = _MIN_POLL_INTERVAL
                await anyio.sleep(interval)
                self._should_poll.clear()
            interval = min(interval * 1.5, _MAX_POLL_INTERVAL)
            with suppress(BusError):  # The heartbeat reports outages.
                for (reader,) in await self._client.call("bus_poll", self._id, retry=False):
                    if (inbox := self._inboxes.get(reader)) is not None and inbox.is_waiting:
                        inbox.wake()
                        interval = _MIN_POLL_INTERVAL
