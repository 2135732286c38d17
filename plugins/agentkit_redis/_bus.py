"""A bus on Redis Streams. `_bus.lua` describes the keys, and does the work on the server."""

import json
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from agentkit import BusError, Inbox, MailboxFull, Message, UnknownReceiver, UsageError
from agentkit.plugin import PerLoop, to_json
from agentkit_redis._client import Client
from agentkit_redis._node import Node
from agentkit_redis._sender_queue import SenderQueue
from agentkit_redis._url import parse_url


class RedisBus:
    """A `Bus` between processes on any number of machines. It needs asyncio.

    It uses two connections, however many mailboxes and subscriptions are open. It connects on
    first use, and again in a forked child.

    Args:
        url: The server's URL, as for `RedisStore`. These options apply to the bus alone:

            - `capacity` (default 1,024): The number of unread messages that a mailbox holds.
            - `patience` (2): The seconds for which a full mailbox may go unread. After that, its
              senders get `MailboxFull`.
            - `lease` (10): The seconds of silence after which a process counts as dead, and its
              messages go to other readers.
            - `attempts` (5): The number of readers that may fail on one message. After that, it
              is moved to the stream `{PREFIX}:set-aside`.

    Raises:
        UsageError: The URL is not valid.
        MissingExtra: The `redis` extra is not installed.
    """

    def __init__(self, url: str) -> None:
        settings = self._settings = parse_url(url)
        client = self._client = Client(settings, "_bus.lua", BusError)
        self._nodes = PerLoop(lambda: Node(client, settings), library="redis-py")
        self._sender_queues: PerLoop[dict[str, SenderQueue]] = PerLoop(dict, library="redis-py")

    def __repr__(self) -> str:
        return f"RedisBus({self._settings.label!r})"

    async def send(self, receiver: str, message: Message) -> None:
        """Deliver a message to one reader of a mailbox. See `Bus.send`."""
        box, text = f"m:{receiver}", message.addressed(receiver=receiver).to_json()
        outcome = "full"

        async def attempt() -> bool:
            nonlocal outcome
            outcome = str(await self._offer("send", box, text))
            return outcome != "full"

        if box in self._sender_queues.get() or not await attempt():
            await self._retry_in_queue(box, attempt)
        if outcome == "stalled":
            raise MailboxFull(f"Mailbox {receiver!r} is full and is not being read.")
        if outcome == "unknown":
            raise UnknownReceiver(
                f"No mailbox {receiver!r} is open at {self._settings.label} under the prefix "
                f"{self._settings.prefix!r}."
            )

    async def publish(self, topic: str, message: Message) -> None:
        """Deliver a message to every current subscriber of a topic. See `Bus.publish`."""
        text = message.addressed(topic=topic).to_json()
        stalled, *full_boxes = await self._offer("publish", topic, text)

        async def attempt() -> bool:
            nonlocal stalled, full_boxes
            reply = await self._offer("publish", topic, text, to_json(full_boxes))
            stalled, full_boxes = stalled + reply[0], reply[1:]
            return not full_boxes

        if full_boxes:
            await self._retry_in_queue(f"t:{topic}", attempt)
        if stalled:
            raise MailboxFull(
                f"{stalled} subscriber(s) of {topic!r} are full and are not being read. "
                "The others got the message."
            )

    def mailbox(
        self, name: str, *, capacity: int | None = None, transient: bool = False
    ) -> AbstractAsyncContextManager[Inbox]:
        """Open a mailbox for reading. See `Bus.mailbox`."""
        node = self._nodes.get()
        return node.open(
            name, is_topic=False, capacity=self._capacity(capacity), is_private=transient
        )

    def subscribe(
        self, topic: str, *, capacity: int | None = None
    ) -> AbstractAsyncContextManager[Inbox]:
        """Subscribe to a topic. See `Bus.subscribe`."""
        node = self._nodes.get()
        return node.open(topic, is_topic=True, capacity=self._capacity(capacity), is_private=True)

    async def aclose(self) -> None:
        """Close this event loop's connection. Any later call reconnects."""
        await self._client.aclose()

    def _capacity(self, requested: int | None) -> int:
        if requested is not None and requested < 1:
            raise UsageError(f"A mailbox's capacity must be at least 1, but got {requested}.")
        return requested or self._settings.capacity

    async def _offer(self, operation: str, destination: str, text: bytes, *more: bytes) -> Any:
        """Try once to send or publish a message, and return the script's reply."""
        common = self._nodes.get().common_arguments()
        patience_ms = int(self._settings.patience * 1000)
        reply = await self._client.call_once(
            operation, *common, destination, text, patience_ms, *more
        )
        return json.loads(reply)

    async def _retry_in_queue(
        self, destination: str, attempt: Callable[[], Awaitable[bool]]
    ) -> None:
        queues = self._sender_queues.get()
        queue = queues.setdefault(destination, SenderQueue())
        try:
            await queue.retry(attempt)
        finally:
            if queue.is_empty:
                del queues[destination]
