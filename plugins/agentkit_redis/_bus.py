"""The bus on Redis Streams. `_bus.lua` has the keys, and all that happens on the server."""

import asyncio
import json
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio

from agentkit import BusError, Inbox, MailboxFull, Message, UnknownReceiver, UsageError
from agentkit.plugin import to_json
from agentkit_redis._link import Link, running_loop
from agentkit_redis._node import Node
from agentkit_redis._url import parse_url

_ROOM_POLL = 0.02


class RedisBus:
    """A `Bus` between processes on any number of machines. It needs asyncio.

    `url` is as for `RedisStore`, with the options `capacity`, `patience`, `lease` and `attempts`
    too. It uses two connections, however many mailboxes and subscriptions are open.
    """

    def __init__(self, url: str) -> None:
        self._settings = parse_url(url)
        self._link = Link(self._settings, "_bus.lua", BusError)
        self._nodes: dict[asyncio.AbstractEventLoop, Node] = {}

    def __repr__(self) -> str:
        return f"RedisBus({self._settings.label!r})"

    async def send(self, receiver: str, message: Message) -> None:
        text = message.addressed(receiver=receiver).to_json()
        while (outcome := await self._offer("send", "m:" + receiver, text)) == "full":
            await anyio.sleep(_ROOM_POLL)
        if outcome == "stalled":
            raise MailboxFull(f"Mailbox {receiver!r} is full and is not being read.")
        if outcome == "unknown":
            raise UnknownReceiver(
                f"No mailbox {receiver!r} is open at {self._settings.label} under the prefix "
                f"{self._settings.prefix!r}."
            )

    async def publish(self, topic: str, message: Message) -> None:
        text = message.addressed(topic=topic).to_json()
        refused, *full = await self._offer("publish", topic, text)
        while full:
            await anyio.sleep(_ROOM_POLL)
            stalled, *full = await self._offer("publish", topic, text, to_json(full))
            refused += stalled
        if refused:
            raise MailboxFull(
                f"{refused} subscriber(s) of {topic!r} are full and are not being read. "
                "The others got the message."
            )

    def mailbox(
        self, name: str, *, capacity: int | None = None, transient: bool = False
    ) -> AbstractAsyncContextManager[Inbox]:
        return self._node().open(
            name, topic=False, capacity=self._room(capacity), private=transient
        )

    def subscribe(
        self, topic: str, *, capacity: int | None = None
    ) -> AbstractAsyncContextManager[Inbox]:
        return self._node().open(topic, topic=True, capacity=self._room(capacity), private=True)

    async def aclose(self) -> None:
        await self._link.aclose()

    def _room(self, capacity: int | None) -> int:
        if capacity is not None and capacity < 1:
            raise UsageError(f"A mailbox's capacity must be at least 1, not {capacity}.")
        return capacity or self._settings.capacity

    def _node(self) -> Node:
        loop = running_loop()
        if loop not in self._nodes:
            kept = {other: node for other, node in self._nodes.items() if not other.is_closed()}
            self._nodes = kept | {loop: Node(self._link, self._settings)}
        return self._nodes[loop]

    async def _offer(self, operation: str, destination: str, text: bytes, *more: bytes) -> Any:
        header, patience = self._node().header(), int(self._settings.patience * 1000)
        reply = await self._link.call_once(operation, *header, destination, text, patience, *more)
        return json.loads(reply)
