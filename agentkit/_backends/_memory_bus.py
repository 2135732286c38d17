"""The bus that lives in the process."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

import anyio
from anyio.lowlevel import checkpoint

from agentkit._values._errors import MailboxFull, UnknownReceiver, UsageError, suggest
from agentkit._values._message import Message

_TURN = 32  # operations that need no wait before other tasks get a turn


class _Queue:
    """A bounded queue. anyio's memory streams cost several times as much for each message."""

    __slots__ = ("capacity", "items", "readers", "room", "stalled", "streak", "waiting")

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise UsageError(f"A mailbox's capacity must be at least 1, not {capacity}.")
        self.capacity = capacity
        self.items: deque[Message] = deque()
        self.readers = 0
        self.waiting: list[anyio.Event] = []
        self.room: anyio.Event | None = None
        self.stalled = False
        self.streak = 0

    def offer(self, message: Message) -> bool:
        if len(self.items) >= self.capacity:
            return False
        self.items.append(message)
        if self.waiting:
            self.waiting.pop(0).set()
        return True

    async def put(self, message: Message, patience: float) -> bool:
        while self.readers and not self.offer(message):
            if self.stalled:
                return False
            room = self.room = self.room or anyio.Event()
            with anyio.move_on_after(patience):
                await room.wait()
            self.stalled = not room.is_set()
        return self.readers > 0

    def make_room(self) -> None:
        if self.room is not None:
            self.room.set()
            self.room, self.stalled = None, False

    async def receive(self) -> Message:
        self.streak += 1
        if self.streak >= _TURN:
            self.streak = 0
            await checkpoint()
        while not self.items:
            self.streak = 0
            arrival = anyio.Event()
            self.waiting.append(arrival)
            try:
                await arrival.wait()
            except BaseException:
                if not arrival.is_set():
                    self.waiting.remove(arrival)
                elif self.waiting:
                    self.waiting.pop(0).set()
                raise
        self.make_room()
        return self.items.popleft()

    def __aiter__(self) -> Self:
        return self

    __anext__ = receive


class MemoryBus:
    """A `Bus` in this process's memory: `memory://`.

    A mailbox holds `capacity` messages. A sender waits for room as long as the mailbox is
    being read, and is refused once it has not been for `patience` seconds.
    """

    def __init__(self, *, capacity: int = 1024, patience: float = 2.0) -> None:
        self._capacity = capacity
        self._patience = patience
        self._mailboxes: dict[str, _Queue] = {}
        self._topics: dict[str, dict[_Queue, None]] = {}
        self._sent = 0

    async def send(self, receiver: str, message: Message) -> None:
        self._sent += 1
        if not self._sent % _TURN:
            await checkpoint()
        queue = self._mailboxes.get(receiver)
        if queue is not None and queue.readers:
            message = message.addressed(receiver=receiver)
            if queue.offer(message) or await queue.put(message, self._patience):
                return
            if queue.readers:
                raise MailboxFull(f"Mailbox {receiver!r} is full and is not being read.")
        known = (name for name, other in self._mailboxes.items() if other.readers)
        raise UnknownReceiver(f"No mailbox {receiver!r} is open. {suggest(receiver, known)}")

    async def publish(self, topic: str, message: Message) -> None:
        self._sent += 1
        if not self._sent % _TURN:
            await checkpoint()
        message = message.addressed(topic=topic)
        refused = 0
        for queue in [queue for queue in self._topics.get(topic, ()) if not queue.offer(message)]:
            if not await queue.put(message, self._patience) and queue.readers:
                refused += 1
        if refused:
            raise MailboxFull(
                f"{refused} subscriber(s) of {topic!r} are full and are not being read. "
                "The others got the message."
            )

    @asynccontextmanager
    async def mailbox(
        self, name: str, *, capacity: int | None = None, transient: bool = False
    ) -> AsyncIterator[_Queue]:
        fresh = _Queue(self._capacity if capacity is None else capacity)
        queue = self._mailboxes.setdefault(name, fresh)
        queue.readers += 1
        try:
            yield queue
        finally:
            queue.readers -= 1
            if not queue.readers:
                queue.make_room()
                self._refuse_requests(name, queue)
                if transient or not queue.items:
                    del self._mailboxes[name]

    @asynccontextmanager
    async def subscribe(self, topic: str, *, capacity: int | None = None) -> AsyncIterator[_Queue]:
        queue = _Queue(self._capacity if capacity is None else capacity)
        queue.readers = 1
        subscribers = self._topics.setdefault(topic, {})
        subscribers[queue] = None
        try:
            yield queue
        finally:
            queue.readers = 0
            queue.make_room()
            del subscribers[queue]
            if not subscribers:
                del self._topics[topic]

    async def aclose(self) -> None:
        """There is nothing to release."""

    def _refuse_requests(self, name: str, queue: _Queue) -> None:
        """Whoever waits for an answer is told at once. Other messages wait for the next reader."""
        unread, queue.items = queue.items, deque()
        for message in unread:
            asker = self._mailboxes.get(message.reply_to or "")
            refusal = message.reply("failure", {"error": f"{name!r} stopped before reading this."})
            if asker is None or not asker.readers or not asker.offer(refusal):
                queue.items.append(message)
