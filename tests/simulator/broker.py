"""A message broker that outlives the processes, and behaves as the manual says that Redis does.

`MemoryBus` lives and dies with one process, so it cannot show what a death does to messages.
"""

from collections import defaultdict, deque

import trio

from agentkit import UnknownReceiver
from tests.simulator.scenario import LEASE


class Queue:
    """The unread messages of a mailbox or of one subscription."""

    def __init__(self):
        self.messages = deque()
        self.readers = 0
        self.waiting = trio.lowlevel.ParkingLot()

    def put(self, message, *, first=False):
        (self.messages.appendleft if first else self.messages.append)(message)
        self.waiting.unpark_all()


class Broker:
    """Mailboxes and topics. It takes a lease to notice that a reader has died."""

    def __init__(self, tasks):
        self.tasks = tasks
        self.mailboxes = defaultdict(Queue)
        self.topics = defaultdict(list)
        self.dead_readers = 0

    async def send(self, receiver, message):
        if not self.mailboxes[receiver].readers:
            raise UnknownReceiver(f"No mailbox {receiver!r} is open.")
        self.mailboxes[receiver].put(message.addressed(receiver=receiver))

    async def publish(self, topic, message):
        for queue in self.topics[topic]:
            queue.put(message.addressed(topic=topic))

    def leave(self, queue, unhandled):
        """Remove a reader, and give the message that it did not handle to the next one."""
        queue.readers -= 1
        if unhandled is not None:
            queue.put(unhandled, first=True)

    def leave_after_lease(self, queue, unhandled):
        async def notice():
            await trio.sleep(LEASE)
            self.leave(queue, unhandled)
            self.dead_readers -= 1

        self.dead_readers += 1
        self.tasks.start_soon(notice)

    def is_quiet(self):
        unread = any(queue.messages and queue.readers for queue in self.mailboxes.values())
        return not unread and not self.dead_readers
