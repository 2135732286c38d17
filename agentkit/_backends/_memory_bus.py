"""A bus that carries messages within one process."""

from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Self

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint, checkpoint_if_cancelled

from agentkit._values._durations import in_seconds
from agentkit._values._errors import MailboxFull, UnknownReceiver, UsageError, suggest
from agentkit._values._message import Message

# A task that sends or receives without ever waiting lets other tasks run this often.
_YIELD_EVERY = 32


class _WaitingSender:
    """A task that waits for room in a full queue."""

    def __init__(self, message: Message) -> None:
        self.message = message
        self.task = anyio.get_current_task()
        self.wake = anyio.Event()
        self.delivered = False


class MemoryInbox:
    """The unread messages of a mailbox or a subscription. It implements `Inbox`.

    When the queue is full, senders wait in line. Each read moves the first sender's message into
    the queue, and only the first sender keeps a timer. So the cost of a read does not depend on
    how many senders are waiting.
    """

    def __init__(self, capacity: int, patience: float) -> None:
        self._capacity = capacity
        self._patience = patience
        self._messages: deque[Message] = deque()
        self._readers = 0
        self._waiting_readers: deque[anyio.Event] = deque()
        self._reads_without_waiting = 0
        self._senders: OrderedDict[_WaitingSender, None] = OrderedDict()
        self._stalled = False  # The queue has been full and unread for `patience` seconds.
        self._handler: Callable[[Message], None] | None = None

    @property
    def is_open(self) -> bool:
        return self._readers > 0

    @property
    def is_empty(self) -> bool:
        return not self._messages

    def add_reader(self) -> None:
        self._readers += 1

    def remove_reader(self) -> None:
        self._readers -= 1
        if not self._readers:
            self._stalled, self._handler = False, None
            for sender in self._senders:
                sender.wake.set()

    async def pass_to(self, handler: Callable[[Message], None]) -> None:
        """Call `handler` with every message, until cancelled. Only a sole reader may do this.

        The senders call it themselves, so the event loop need not switch to the reader's task.
        """
        while self._messages:
            handler(await self.receive())
        self._handler = handler
        await anyio.sleep_forever()

    def try_put(self, message: Message) -> bool:
        """Add the message if there is room, and return whether there was."""
        if self._handler is not None:
            self._handler(message)
            return True
        if len(self._messages) >= self._capacity:
            return False
        self._messages.append(message)
        if self._waiting_readers:
            self._waiting_readers.popleft().set()
        return True

    async def put(self, message: Message) -> bool:
        """Wait in line to add the message. Return False if the readers stall or leave."""
        sender = _WaitingSender(message)
        try:
            while not sender.delivered:
                if self._stalled or not self.is_open:
                    return False
                if self.try_put(message):
                    break
                self._senders.setdefault(sender, None)
                sender.wake = anyio.Event()
                is_first = sender is self._first_sender()
                with anyio.move_on_after(self._patience if is_first else None):
                    await sender.wake.wait()
                if not sender.wake.is_set():
                    self._stalled = True
            return True
        finally:
            self._leave_line(sender)

    def remove_if(self, should_remove: Callable[[Message], bool]) -> None:
        """Call the function with each unread message, and drop those for which it is true."""
        unread, self._messages = self._messages, deque()
        self._messages.extend(message for message in unread if not should_remove(message))

    async def receive(self) -> Message:
        self._reads_without_waiting += 1
        if self._reads_without_waiting >= _YIELD_EVERY:
            self._reads_without_waiting = 0
            await checkpoint()
        while not self._messages:
            self._reads_without_waiting = 0
            arrival = anyio.Event()
            self._waiting_readers.append(arrival)
            try:
                await arrival.wait()
            except BaseException:
                if not arrival.is_set():
                    self._waiting_readers.remove(arrival)
                elif self._waiting_readers:
                    self._waiting_readers.popleft().set()  # It takes the message instead.
                raise
        message = self._messages.popleft()
        self._stalled = False
        if self._senders:
            self._admit_senders()
        return message

    def __aiter__(self) -> Self:
        return self

    __anext__ = receive

    def _admit_senders(self) -> None:
        """Fill the queue with the messages of the senders that have waited longest."""
        while len(self._messages) < self._capacity and (sender := self._first_sender()):
            # A send that is about to raise a cancellation must not deliver its message.
            if not sender.task.has_pending_cancellation():
                sender.delivered = self.try_put(sender.message)
            sender.wake.set()
            self._leave_line(sender)

    def _first_sender(self) -> _WaitingSender | None:
        return next(iter(self._senders), None)

    def _leave_line(self, sender: _WaitingSender) -> None:
        was_first = sender is self._first_sender()
        self._senders.pop(sender, None)
        if was_first and (successor := self._first_sender()):
            successor.wake.set()  # It starts the timer.


class MemoryBus:
    """A `Bus` in this process's memory. Its URL is `memory://`.

    When a mailbox is full, senders wait for room, and are served in the order in which they came.

    Args:
        capacity: The number of unread messages that a mailbox or a subscription holds by default.
        patience: The seconds for which a full mailbox may go unread. After that, its senders get
            `MailboxFull`.
    """

    def __init__(self, *, capacity: int = 1024, patience: float | timedelta = 2.0) -> None:
        self._capacity = capacity
        self._patience = in_seconds(patience)
        self._mailboxes: dict[str, MemoryInbox] = {}
        self._topics: dict[str, dict[MemoryInbox, None]] = {}  # Each inner dict is an ordered set.
        self._messages_sent = 0

    async def send(self, receiver: str, message: Message) -> None:
        """Deliver a message to one reader of a mailbox. See `Bus.send`."""
        if should_yield := self._count_message():
            await checkpoint_if_cancelled()
        queue = self._mailboxes.get(receiver)
        if queue is not None and queue.is_open:
            message = message.addressed(receiver=receiver)
            if queue.try_put(message) or await queue.put(message):
                if should_yield:
                    await cancel_shielded_checkpoint()
                return
            if queue.is_open:
                raise MailboxFull(f"Mailbox {receiver!r} is full and is not being read.")
        known = (name for name, other in self._mailboxes.items() if other.is_open)
        raise UnknownReceiver(f"No mailbox {receiver!r} is open. {suggest(receiver, known)}")

    async def publish(self, topic: str, message: Message) -> None:
        """Deliver a message to every current subscriber of a topic. See `Bus.publish`."""
        if should_yield := self._count_message():
            await checkpoint_if_cancelled()
        message = message.addressed(topic=topic)
        full = [queue for queue in self._topics.get(topic, ()) if not queue.try_put(message)]
        stalled = 0
        for queue in full:
            if not await queue.put(message) and queue.is_open:
                stalled += 1
        if should_yield:
            await cancel_shielded_checkpoint()
        if stalled:
            raise MailboxFull(
                f"{stalled} subscriber(s) of {topic!r} are full and are not being read. "
                "The others got the message."
            )

    @asynccontextmanager
    async def mailbox(
        self, name: str, *, capacity: int | None = None, transient: bool = False
    ) -> AsyncIterator[MemoryInbox]:
        """Open a mailbox for reading. See `Bus.mailbox`."""
        queue = self._mailboxes.setdefault(name, self._new_queue(capacity))
        queue.add_reader()
        try:
            yield queue
        finally:
            queue.remove_reader()
            if not queue.is_open:
                queue.remove_if(lambda message: self._refuse_request(name, message))
                if transient or queue.is_empty:
                    del self._mailboxes[name]

    @asynccontextmanager
    async def subscribe(
        self, topic: str, *, capacity: int | None = None
    ) -> AsyncIterator[MemoryInbox]:
        """Subscribe to a topic. See `Bus.subscribe`."""
        queue = self._new_queue(capacity)
        queue.add_reader()
        subscribers = self._topics.setdefault(topic, {})
        subscribers[queue] = None
        try:
            yield queue
        finally:
            queue.remove_reader()
            del subscribers[queue]
            if not subscribers:
                del self._topics[topic]

    async def aclose(self) -> None:
        """Do nothing, since this bus has no connections."""

    def _new_queue(self, capacity: int | None) -> MemoryInbox:
        if capacity is None:
            capacity = self._capacity
        if capacity < 1:
            raise UsageError(f"A mailbox's capacity must be at least 1, but got {capacity}.")
        return MemoryInbox(capacity, self._patience)

    def _count_message(self) -> bool:
        """Count a message, and return whether its sender should let other tasks run.

        The sender does so only after the delivery, so that no later message overtakes its own.
        """
        self._messages_sent += 1
        return self._messages_sent % _YIELD_EVERY == 0

    def _refuse_request(self, name: str, message: Message) -> bool:
        """Tell whoever waits for a reply that the mailbox has closed. Return whether anyone was."""
        replies = self._mailboxes.get(message.reply_to or "")
        if replies is None or not replies.is_open:
            return False
        error = f"{name!r} stopped before reading this."
        return replies.try_put(message.reply("failure", {"error": error}))
