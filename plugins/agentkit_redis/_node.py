"""The heartbeat and the listening connection that all the readers of a bus share."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

import anyio

from agentkit import BusError
from agentkit.plugin import new_id, to_json
from agentkit_redis._client import MAX_PAUSE, Argument, Client
from agentkit_redis._inbox import RedisInbox
from agentkit_redis._url import Settings

log = logging.getLogger("agentkit")


class Node:
    """Represents one bus, on one event loop, to the server.

    While any inbox is open, a background task renews the node's lease and listens for the
    messages that the server pushes to waiting readers.
    """

    def __init__(self, client: Client, settings: Settings) -> None:
        self._id = new_id()
        self._client = client
        self._settings = settings
        self._reader_numbers = count(1)
        self._inboxes: dict[str, RedisInbox] = {}
        self._background: tuple[asyncio.Task[None], anyio.CancelScope] | None = None
        # This is set when the server's list of this node's readers may be out of date.
        self._out_of_sync = anyio.Event()

    def common_arguments(self, *, may_evict: bool = True) -> tuple[Argument, ...]:
        """Return the arguments with which every operation of `_bus.lua` begins.

        Args:
            may_evict: Whether the operation may evict other nodes whose leases have expired.
        """
        settings, may_evict = self._settings, may_evict and self._client.is_stable
        return self._id, int(may_evict), int(settings.lease * 1000), settings.attempts

    async def call(self, operation: str, *arguments: Argument, retry: bool = True) -> Any:
        """Call an operation of `_bus.lua` on behalf of this node, and return its reply."""
        return await self._client.call(operation, *self.common_arguments(), *arguments, retry=retry)

    @asynccontextmanager
    async def open(
        self, name: str, *, is_topic: bool, capacity: int, is_private: bool
    ) -> AsyncIterator[RedisInbox]:
        """Register a reader with the server for the duration of the block."""
        reader = f"{self._id}:{next(self._reader_numbers)}"
        inbox = self._inboxes[reader] = RedisInbox(
            self.call,
            lambda: self._out_of_sync.set(),
            reader=reader,
            name=name,
            is_topic=is_topic,
            capacity=capacity,
            is_private=is_private,
        )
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
                del self._inboxes[reader]
                if not self._inboxes:
                    await self._stop()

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
                tasks.start_soon(self._listen)
                await self._send_heartbeats()

    async def _send_heartbeats(self) -> None:
        """Renew the lease. A failed call is not repeated, since the readers may have changed."""
        began, has_warned = anyio.current_time(), False
        while True:
            with anyio.move_on_after(self._settings.lease / 4):
                await self._out_of_sync.wait()
            out_of_sync, self._out_of_sync = self._out_of_sync.is_set(), anyio.Event()
            # A process that starts as an outage ends gives the others time to reconnect.
            common = self.common_arguments(may_evict=anyio.current_time() - began > 2 * MAX_PAUSE)
            try:
                expected = len(self._inboxes)
                known = await self._client.call("heartbeat", *common, retry=False)
                if out_of_sync or known != expected:
                    await self._restore()
                has_warned = False
            except BusError as error:
                if not has_warned:
                    log.warning("Mailboxes and subscriptions are waiting for Redis: %s", error)
                out_of_sync = has_warned = True
                self._out_of_sync.set()
            if out_of_sync:
                await anyio.sleep(MAX_PAUSE)

    async def _restore(self) -> None:
        """Make the server's list of this node's readers match the open inboxes."""
        inboxes = dict(self._inboxes)
        settled, changing = [], []
        for inbox in inboxes.values():
            if inbox.is_open and not inbox.is_closing:
                settled.append(inbox.description)
            else:
                changing.append(inbox.reader)
        lost = await self.call("restore", to_json(settled), to_json(changing), retry=False)
        for inbox in (inboxes[reader.decode()] for reader in lost):
            if inbox.is_private:
                log.warning(
                    "%r may have missed messages, because this process was silent for too long or "
                    "Redis lost its data. It is open again.",
                    inbox.name,
                )
        self._wake_all()

    def _wake_all(self) -> None:
        for inbox in self._inboxes.values():
            inbox.wake()

    async def _listen(self) -> None:
        """Pass the server's notifications to their readers, and reconnect after any failure."""
        connection, max_silence = self._client.new_connection(), self._settings.lease
        while True:
            try:
                with anyio.fail_after(max_silence) as silence:
                    await connection.send_command(
                        "SUBSCRIBE", f"{self._client.prefix}bell:{self._id}"
                    )
                    await connection.read_response()
                    self._wake_all()  # Messages may have come while nobody was listening.
                    while True:
                        if notification := (await connection.read_response())[2]:
                            self._dispatch(notification)
                        else:  # Each heartbeat is echoed here, so silence means a dead connection.
                            silence.deadline = anyio.current_time() + max_silence
            except Exception as error:
                log.debug("The bus is reconnecting its listener after %s.", type(error).__name__)
                self._out_of_sync.set()
            finally:
                with anyio.CancelScope(shield=True):
                    await connection.disconnect(nowait=True)
            await anyio.sleep(MAX_PAUSE)

    def _dispatch(self, notification: bytes) -> None:
        reader, ticket, *entry = notification.split(b" ", 3)
        if (inbox := self._inboxes.get(reader.decode())) is not None:
            inbox.wake(int(ticket), *entry)
