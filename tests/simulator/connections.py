"""One process's connections to the shared store and broker. Every operation can meet a fault."""

import time
from contextlib import asynccontextmanager
from functools import partial

import trio

from agentkit import BusError, Put, StoreError
from tests.simulator.broker import Queue


class Connection:
    """Carries operations to a server. `error` is what it raises when that fails."""

    def __init__(self, process, error):
        self.process = process
        self.error = error
        self.down_until = -1.0

    async def perform(self, description, operation):
        """Do an operation. With latency, it can also be cancelled after it has landed."""
        process = self.process
        latency = process.cluster.scenario.get("latency")
        await (trio.sleep(latency) if latency else trio.lowlevel.checkpoint())
        await self.wait_out_stall()
        strike = process.cluster.injector.next_operation(self, description)
        await strike(landed=False)
        if trio.current_time() <= self.down_until:
            raise self.error("The server is away.")
        try:
            return await operation()
        except (StoreError, BusError) as error:
            process.log(f"  refused: {type(error).__name__}")
            raise
        finally:
            await strike(landed=True)
            if latency:
                await trio.lowlevel.checkpoint()
            await self.wait_out_stall()

    async def wait_out_stall(self):
        while trio.current_time() < self.process.stalled_until and not self.process.dead:
            await trio.sleep_until(self.process.stalled_until)
        if self.process.dead:
            raise self.error("The process is dead.")


class StoreConnection(Connection):
    """A `Store`, with the optional clock in some scenarios, which makes takeovers quicker."""

    def __init__(self, process):
        super().__init__(process, StoreError)
        self.store = process.cluster.store
        if process.cluster.scenario.get("store_clock"):
            self.now = partial(self.perform, "now", self.read_clock)

    async def read_clock(self):
        return time.time()

    async def get(self, key):
        return await self.perform(f"get {key}", partial(self.store.get, key))

    async def list(self, prefix, **options):
        return await self.perform(f"list {prefix}", partial(self.store.list, prefix, **options))

    async def read(self, key, **options):
        return await self.perform(f"read {key}", partial(self.store.read, key, **options))

    async def commit(self, writes):
        async def commit():
            revision = await self.store.commit(writes)
            for write in writes:
                if isinstance(write, Put) and write.key.startswith("lease/"):
                    self.process.cluster.lease_holders[write.key] = self.process
            if any(write.key.startswith("place/") for write in writes):
                await self.count_runs_in_queue()
            return revision

        summary = ", ".join(f"{type(write).__name__} {write.key}" for write in writes)
        return await self.perform(f"commit {summary}", commit)

    async def count_runs_in_queue(self):
        headers = [entry.value for entry in await self.store.list("run/")]
        running = sum("queue" in each and each["status"] == "running" for each in headers)
        ledger = self.process.cluster.ledger
        ledger.most_in_queue = max(ledger.most_in_queue, running)

    async def aclose(self):
        pass


class BusConnection(Connection):
    """A `Bus`."""

    def __init__(self, process):
        super().__init__(process, BusError)
        self.broker = process.cluster.broker

    async def send(self, receiver, message):
        description = f"send {message.performative} to {receiver}"
        await self.perform(description, partial(self.broker.send, receiver, message))

    async def publish(self, topic, message):
        description = f"publish {message.performative} on {topic}"
        await self.perform(description, partial(self.broker.publish, topic, message))

    @asynccontextmanager
    async def mailbox(self, name, *, capacity=None, transient=False):
        await self.wait_out_stall()
        inbox = Inbox(self, self.broker.mailboxes[name], name)
        inbox.queue.readers += 1
        try:
            yield inbox
            inbox.acknowledge()
        finally:
            leave = self.broker.leave_after_lease if self.process.dead else self.broker.leave
            leave(inbox.queue, inbox.unhandled)

    @asynccontextmanager
    async def subscribe(self, topic, *, capacity=None):
        await self.wait_out_stall()
        self.broker.topics[topic].append(queue := Queue())
        try:
            yield Inbox(self, queue, topic)
        finally:
            self.broker.topics[topic].remove(queue)

    async def aclose(self):
        pass


class Inbox:
    """A reader waits out an outage, so it never fails while its process lives."""

    def __init__(self, connection, queue, name):
        self.connection = connection
        self.process = connection.process
        self.queue = queue
        self.name = name
        self.unhandled = None

    def acknowledge(self):
        if not self.process.dead:
            self.unhandled = None

    async def receive(self):
        self.acknowledge()
        await trio.lowlevel.checkpoint_if_cancelled()
        while True:
            if self.process.dead:
                await trio.sleep_forever()
            back_at = max(self.process.stalled_until, self.connection.down_until)
            if trio.current_time() < back_at:
                await trio.sleep_until(back_at)
            elif self.queue.messages:
                self.unhandled = self.queue.messages.popleft()
                self.process.log(f"receive {self.unhandled.performative} in {self.name}")
                return self.unhandled
            else:
                await self.queue.waiting.park()

    def __aiter__(self):
        return self

    __anext__ = receive
