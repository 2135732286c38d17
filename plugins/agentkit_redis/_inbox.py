"""The reading end of a mailbox or a subscription."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

import anyio

from agentkit import BusError, DataError, Message
from agentkit.plugin import to_json

log = logging.getLogger("agentkit")
_MAX_READ_AHEAD = 32
# A reader that has read ahead reports its progress this often, so that waiting senders see it.
_REPORT_INTERVAL = 0.1
# The seconds for which a reader that is stopping waits for Redis.
_STOP_TIMEOUT = 2.0


class RedisInbox:
    """One reader of a mailbox or a subscription. It implements `Inbox`.

    Args:
        call: Calls an operation of `_bus.lua`.
        request_sync: Called when the server may have forgotten this reader.
        reader: The reader's id.
        name: The name of the mailbox or the topic.
        is_topic: Whether this is a subscription.
        capacity: The number of unread messages that the server holds for it.
        is_private: Whether this is the only reader, which may then fetch messages in batches.
    """

    def __init__(
        self,
        call: Callable[..., Awaitable[Any]],
        request_sync: Callable[[], None],
        *,
        reader: str,
        name: str,
        is_topic: bool,
        capacity: int,
        is_private: bool,
    ) -> None:
        self._call = call
        self._request_sync = request_sync
        self.reader = reader
        self.name = name
        self.is_private = is_private
        self._box = f"s:{reader}" if is_topic else f"m:{name}"
        # This is the form in which the operations `join` and `restore` take a reader.
        self.description = (reader, self._box, capacity, is_private, name)
        self.is_open = self.is_closing = False
        self._lock = anyio.Lock(fast_acquire=True)
        self._fetched: deque[tuple[bytes, bytes]] = deque()
        self._fetched_at = 0.0
        self._current_id = b""  # The id of the message that the caller is handling.
        self._handled_ids: list[bytes] = []  # The ids that the server has yet to be told of.
        self._ticket = 0  # The number of the current wait, which the server's pushes repeat.
        self._wakeup: anyio.Event | None = None

    async def open(self) -> None:
        """Register the reader with the server."""
        await self._call("join", to_json(self.description))
        self.is_open = True

    async def receive(self) -> Message:
        """Mark the previous message as handled, and wait for the next."""
        self._mark_handled()
        async with self._lock:
            self._mark_handled()  # Another task may have received a message meanwhile.
            try:
                while True:
                    if anyio.current_time() - self._fetched_at > _REPORT_INTERVAL:
                        self._fetched.clear()
                    while not self._fetched:
                        await self._fetch_or_wait()
                    if (message := await self._decode_next()) is not None:
                        return message
            except BaseException:
                await self._stop_waiting()
                raise

    def __aiter__(self) -> Self:
        return self

    __anext__ = receive

    def wake(self, ticket: int | None = None, *entry: bytes) -> None:
        """End the wait that `ticket` identifies, or any wait if it is None.

        `entry` is the id and the text of a pushed message. Without it, the reader fetches again.
        """
        if self._wakeup is not None and ticket in (None, self._ticket):
            if entry:
                self._fetched.append((entry[0], entry[1]))
            self._wakeup.set()
            self._wakeup = None

    async def close(self, error: BaseException | None) -> None:
        """Unregister the reader. With an `error`, the current message goes to another reader.

        If Redis cannot be reached now, the node's next heartbeat or the end of its lease
        unregisters the reader instead.
        """
        self.is_closing = True
        if error is None:
            self._mark_handled()
        has_failed = bool(self._current_id) and isinstance(error, Exception)
        with anyio.move_on_after(_STOP_TIMEOUT, shield=True), suppress(BusError):
            await self._call("leave", *self._progress(), self._current_id, int(has_failed))

    def _mark_handled(self) -> None:
        if self._current_id:
            self._handled_ids.append(self._current_id)
            self._current_id = b""

    def _progress(self) -> tuple[str, str, bytes]:
        return self.reader, self._box, b" ".join(self._handled_ids)

    async def _fetch_or_wait(self) -> None:
        """Ask the server for messages, and wait for a push if it has none.

        Each call has a new ticket, so a message that was pushed to an earlier wait is ignored.
        """
        self._ticket += 1
        wakeup = self._wakeup = anyio.Event()
        count = min(_MAX_READ_AHEAD, 2 * len(self._handled_ids) or 1) if self.is_private else 1
        try:
            reply = await self._call("fetch", *self._progress(), self._ticket, count, retry=False)
        except BusError as error:
            # A reader waits through any outage. The first heartbeat after it wakes every reader.
            log.debug("%r is waiting for Redis: %s", self.name, error)
            self._request_sync()
        else:
            self._handled_ids.clear()
            if reply == 0:
                self._request_sync()
            elif reply:
                self._wakeup = None
                self._fetched.extend(zip(reply[::2], reply[1::2], strict=True))
        if not self._fetched:
            await wakeup.wait()
        self._fetched_at = anyio.current_time()

    async def _decode_next(self) -> Message | None:
        """Return the next fetched message, or set it aside and return None if it is malformed."""
        message_id, text = self._fetched.popleft()
        try:
            message = Message.from_json(text)
        except DataError as error:
            log.warning("A malformed message to %r was set aside: %s", self.name, error)
            try:
                await self._call("reject", self._box, message_id, str(error))
            except BusError:
                await anyio.sleep(1)  # The reader still holds it, so the next fetch returns it.
            return None
        self._current_id = message_id
        return message

    async def _stop_waiting(self) -> None:
        """After a cancelled wait, give any message that was on its way here to another reader."""
        self._wakeup = None
        self._fetched.clear()
        if not self.is_private:
            with anyio.move_on_after(_STOP_TIMEOUT, shield=True), suppress(BusError):
                await self._call("stop_waiting", *self._progress(), retry=False)
                self._handled_ids.clear()
