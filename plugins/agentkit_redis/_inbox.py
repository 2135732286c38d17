"""The reading end of a mailbox or a subscription."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

import anyio

from agentkit import BusError, DataError, Message

log = logging.getLogger("agentkit")
_READ_AHEAD = 32
_REPORT_EVERY = 0.1  # while reading ahead, so that a waiting sender sees progress
_PARTING = 2.0  # how long a reader that stops may wait for Redis


class RedisInbox:
    """One reader. A `private` box has no other, so its messages can be fetched in batches.

    `call` runs an operation of the script, and `missing` reports that Redis has lost the reader.
    """

    def __init__(
        self,
        call: Callable[..., Awaitable[Any]],
        missing: Callable[[], None],
        *,
        reader: str,
        name: str,
        topic: bool,
        capacity: int,
        private: bool,
    ) -> None:
        self._call, self._missing = call, missing
        self.reader, self.name, self.private = reader, name, private
        self._box = f"s:{reader}" if topic else f"m:{name}"
        self.description = (reader, self._box, capacity, private, name)
        self.opened = self.closing = False
        self._lock = anyio.Lock(fast_acquire=True)
        self._fetched: deque[tuple[bytes, bytes]] = deque()
        self._fetched_at = 0.0
        self._in_hand = b""
        self._handled: list[bytes] = []
        self._ticket = 0
        self._bell: anyio.Event | None = None

    async def receive(self) -> Message:
        self._finish()
        async with self._lock:
            self._finish()  # another task may have been given one meanwhile
            try:
                while True:
                    if anyio.current_time() - self._fetched_at > _REPORT_EVERY:
                        self._fetched.clear()
                    while not self._fetched:
                        await self._fetch()
                    if (message := await self._next()) is not None:
                        return message
            except BaseException:
                await self._rest()
                raise

    def __aiter__(self) -> Self:
        return self

    __anext__ = receive

    def ring(self, ticket: int | None = None, *entry: bytes) -> None:
        """End the wait that `ticket` names, with an id and a message or else to look again."""
        if self._bell is not None and ticket in (None, self._ticket):
            if entry:
                self._fetched.append((entry[0], entry[1]))
            self._bell.set()
            self._bell = None

    async def close(self, error: BaseException | None) -> None:
        """If Redis cannot be told now, the node's next heartbeat or its lapse does the same."""
        self.closing = True
        if error is None:
            self._finish()
        failed = bool(self._in_hand) and isinstance(error, Exception)
        with anyio.move_on_after(_PARTING, shield=True), suppress(BusError):
            await self._call("leave", *self._report(), self._in_hand, int(failed))

    def _finish(self) -> None:
        if self._in_hand:
            self._handled.append(self._in_hand)
            self._in_hand = b""

    def _report(self) -> tuple[str, str, bytes]:
        return self.reader, self._box, b" ".join(self._handled)

    async def _fetch(self) -> None:
        """One try, with a ticket of its own: a message pushed to an earlier one is ignored."""
        self._ticket += 1
        bell = self._bell = anyio.Event()
        count = min(_READ_AHEAD, 2 * len(self._handled) or 1) if self.private else 1
        try:
            reply = await self._call("fetch", *self._report(), self._ticket, count, retry=False)
        except BusError as error:
            # A reader outlasts any outage. The first heartbeat after it rings every bell.
            log.debug("%r waits for Redis: %s", self.name, error)
            self._missing()
        else:
            self._handled.clear()
            if reply == 0:
                self._missing()
            elif reply:
                self._bell = None
                self._fetched.extend(zip(reply[::2], reply[1::2], strict=True))
        if not self._fetched:
            await bell.wait()
        self._fetched_at = anyio.current_time()

    async def _next(self) -> Message | None:
        entry, text = self._fetched.popleft()
        try:
            message = Message.from_json(text)
        except DataError as error:
            log.warning("A malformed message to %r was set aside: %s", self.name, error)
            try:
                await self._call("reject", self._box, entry, str(error))
            except BusError:
                await anyio.sleep(1)  # it is still held, so the next fetch brings it again
            return None
        self._in_hand = entry
        return message

    async def _rest(self) -> None:
        """A wait was cancelled. Whatever was on its way here goes to another reader."""
        self._bell = None
        self._fetched.clear()
        if not self.private:
            with anyio.move_on_after(_PARTING, shield=True), suppress(BusError):
                await self._call("rest", *self._report(), retry=False)
                self._handled.clear()
