"""A bus on PostgreSQL. `_bus.sql` describes the tables, and does the work on the server."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

import anyio

from agentkit import BusError, Inbox, MailboxFull, Message, UnknownReceiver, UsageError
from agentkit.plugin import PerLoop
from agentkit_postgres._client import Client
from agentkit_postgres._node import Node
from agentkit_postgres._url import parse_url

# The seconds between two tries to send to a full box. The pause doubles from one to the other.
_FIRST_PAUSE, _MAX_PAUSE = 0.002, 0.05
_MAX_ID_LENGTH = 200


@dataclass(slots=True)
class _SenderQueue:
    """The tasks of one event loop that are sending to the same mailbox or topic."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    size: int = 0
    failure: BusError | None = None


class PostgresBus:
    """A `Bus` on PostgreSQL 13 or later, between processes on any number of machines.

    `Runtime(bus="postgresql://...")` makes one for you. It needs asyncio. Messages are rows, so
    they survive a restart of the server. Readers are woken through `LISTEN`, on one connection
    beside the pool. Where that is not available, as behind PgBouncer, the bus polls.

    Args:
        url: The server's URL, as for `PostgresStore`. These options apply to the bus alone:

            - `capacity` (default 1,024): The number of unread messages that a mailbox holds.
            - `patience` (2): The seconds for which a full mailbox may go unread. After that, its
              senders get `MailboxFull`.
            - `lease` (10): The seconds of silence after which a process counts as dead, and its
              messages go to other readers.
            - `attempts` (5): The number of readers that may fail on one message. After that, it
              is moved to the table `dead_letters`.

    Raises:
        UsageError: The URL is not valid.
        MissingExtra: The `postgres` extra is not installed.
    """

    def __init__(self, url: str) -> None:
        settings = self._settings = parse_url(url)
        client = self._client = Client(settings, BusError)
        self._nodes = PerLoop(lambda: Node(client, settings), library="asyncpg")
        self._sender_queues: PerLoop[dict[str, _SenderQueue]] = PerLoop(dict, library="asyncpg")

    def __repr__(self) -> str:
        return f"PostgresBus({self._settings.label!r}, schema={self._settings.schema!r})"

    async def send(self, receiver: str, message: Message) -> None:
        """Deliver a message to one reader of a mailbox. See `Bus.send`."""
        outcomes = await self._deliver(message.addressed(receiver=receiver), _id("m", receiver))
        if outcomes["stalled"]:
            raise MailboxFull(f"Mailbox {receiver!r} is full and is not being read.")
        if outcomes["unknown"]:
            raise UnknownReceiver(
                f"No mailbox {receiver!r} is open at {self._settings.label} in the schema "
                f"{self._settings.schema!r}. Start its agent in a process that uses the same bus."
            )

    async def publish(self, topic: str, message: Message) -> None:
        """Deliver a message to every current subscriber of a topic. See `Bus.publish`."""
        outcomes = await self._deliver(message.addressed(topic=topic), _id("t", topic))
        if outcomes["stalled"]:
            raise MailboxFull(
                f"{outcomes['stalled']} subscriber(s) of {topic!r} are full and are not being "
                "read. The others got the message."
            )

    def mailbox(
        self, name: str, *, capacity: int | None = None, transient: bool = False
    ) -> AbstractAsyncContextManager[Inbox]:
        """Open a mailbox for reading. See `Bus.mailbox`."""
        capacity = self._capacity(capacity)
        return self._nodes.get().open(
            name, box=_id("m", name), topic=None, capacity=capacity, is_private=transient
        )

    def subscribe(
        self, topic: str, *, capacity: int | None = None
    ) -> AbstractAsyncContextManager[Inbox]:
        """Subscribe to a topic. See `Bus.subscribe`."""
        capacity = self._capacity(capacity)
        return self._nodes.get().open(
            topic, box=None, topic=_id("t", topic), capacity=capacity, is_private=True
        )

    async def aclose(self) -> None:
        """Close this event loop's connections. Any later call reconnects."""
        await self._client.aclose()

    def _capacity(self, requested: int | None) -> int:
        if requested is not None and requested < 1:
            raise UsageError(f"A mailbox's capacity must be at least 1, but got {requested}.")
        return requested or self._settings.capacity

    async def _deliver(self, message: Message, destination: str) -> Counter[str]:
        """Offer a message until no box is merely full, and count the boxes by their outcomes."""
        settings, pause = self._settings, _FIRST_PAUSE
        content = (message.to_json(), *_refusal(message))
        boxes, topic = ([destination], None) if message.topic is None else (None, destination)
        outcomes: Counter[str] = Counter()
        async with self._turn(destination):
            while True:
                limits = (settings.patience, settings.lease, self._client.is_stable)
                reply = await self._client.call_once("bus_send", boxes, topic, *content, *limits)
                offers = json.loads(reply)
                await self._nodes.get().announce([reader for _, _, reader in offers if reader])
                outcomes.update(outcome for _, outcome, _ in offers)
                if not (boxes := [box for box, outcome, _ in offers if outcome == "full"]):
                    return outcomes
                await anyio.sleep(pause)
                pause = min(2 * pause, _MAX_PAUSE)

    @asynccontextmanager
    async def _turn(self, destination: str) -> AsyncIterator[None]:
        """Let one task at a time send to a destination, in order of arrival.

        The messages then keep their order, and a full mailbox is polled by only one sender.
        """
        queues = self._sender_queues.get()
        queue = queues.setdefault(destination, _SenderQueue())
        earlier_failure = queue.failure
        queue.size += 1
        try:
            async with queue.lock:
                if queue.failure is not earlier_failure:
                    # Otherwise each sender would wait out the same outage, one after another.
                    raise BusError(str(queue.failure))
                try:
                    yield
                except BusError as error:
                    queue.failure = error
                    raise
        finally:
            queue.size -= 1
            if not queue.size:
                del queues[destination]


def _id(kind: str, name: str) -> str:
    """Turn any name into ASCII text that is short enough for an index."""
    text = quote(name, safe="/:@")
    if len(text) > _MAX_ID_LENGTH:
        text = f"{text[:_MAX_ID_LENGTH]}#{hashlib.sha256(name.encode()).hexdigest()}"
    return f"{kind}:{text}"


def _refusal(message: Message) -> tuple[str, bytes] | tuple[None, None]:
    """Return where to send which reply if a request's mailbox closes before it is read."""
    if message.receiver is None or message.reply_to is None:
        return None, None
    reply = message.reply(
        "failure", {"error": f"{message.receiver!r} stopped before reading this."}
    )
    return _id("m", message.reply_to), reply.to_json()
