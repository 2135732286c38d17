"""A bus's presence on Redis: one heartbeat and one listening connection for all its readers."""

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
from agentkit_redis._inbox import RedisInbox
from agentkit_redis._link import MAX_PAUSE, Argument, Link
from agentkit_redis._url import Settings

log = logging.getLogger("agentkit")


class Node:
    """It belongs to one event loop, and has a task only while an inbox is open."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self._id = new_id()
        self._link = link
        self._settings = settings
        self._numbers = count(1)
        self._inboxes: dict[str, RedisInbox] = {}
        self._keeper: tuple[asyncio.Task[None], anyio.CancelScope] | None = None
        self._doubt = anyio.Event()  # set when Redis may not know what this node knows

    def header(self, *, judging: bool = True) -> tuple[Argument, ...]:
        """The arguments with which every operation begins."""
        settings, judging = self._settings, judging and self._link.steady
        return self._id, int(judging), int(settings.lease * 1000), settings.attempts

    async def call(self, operation: str, *arguments: Argument, retry: bool = True) -> Any:
        return await self._link.call(operation, *self.header(), *arguments, retry=retry)

    @asynccontextmanager
    async def open(
        self, name: str, *, topic: bool, capacity: int, private: bool
    ) -> AsyncIterator[RedisInbox]:
        reader = f"{self._id}:{next(self._numbers)}"
        inbox = self._inboxes[reader] = RedisInbox(
            self.call,
            lambda: self._doubt.set(),
            reader=reader,
            name=name,
            topic=topic,
            capacity=capacity,
            private=private,
        )
        failure = None
        try:
            await self.call("join", to_json(inbox.description))
            inbox.opened = True
            self._start()
            yield inbox
        except BaseException as error:
            failure = error
            raise
        finally:
            try:
                if inbox.opened or not isinstance(failure, BusError):
                    await inbox.close(failure)
            finally:
                del self._inboxes[reader]
                if not self._inboxes:
                    await self._stop()

    def _start(self) -> None:
        # Not in a task group: the blocks that share it overlap, and none encloses the others.
        # The last of them to end waits for it.
        if self._keeper is None:
            scope = anyio.CancelScope()
            task = asyncio.create_task(self._keep(scope), context=contextvars.Context())
            self._keeper = task, scope

    async def _stop(self) -> None:
        if self._keeper is not None:
            (task, scope), self._keeper = self._keeper, None
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])

    async def _keep(self, scope: anyio.CancelScope) -> None:
        with scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._listen)
                await self._beat()

    async def _beat(self) -> None:
        """Nothing here is retried as it stands, since the set of readers may have changed."""
        began, warned = anyio.current_time(), False
        while True:
            with anyio.move_on_after(self._settings.lease / 4):
                await self._doubt.wait()
            doubt, self._doubt = self._doubt.is_set(), anyio.Event()
            # A process that starts as an outage ends gives the others time to come back.
            header = self.header(judging=anyio.current_time() - began > 2 * MAX_PAUSE)
            try:
                expected = len(self._inboxes)
                known = await self._link.call("beat", *header, retry=False)
                if doubt or known != expected:
                    await self._restore()
                warned = False
            except BusError as error:
                if not warned:
                    log.warning("Mailboxes and subscriptions wait for Redis: %s", error)
                doubt = warned = True
                self._doubt.set()
            if doubt:
                await anyio.sleep(MAX_PAUSE)

    async def _restore(self) -> None:
        inboxes = dict(self._inboxes)
        steady = [i.description for i in inboxes.values() if i.opened and not i.closing]
        changing = [i.reader for i in inboxes.values() if i.closing or not i.opened]
        lost = await self.call("restore", to_json(steady), to_json(changing), retry=False)
        for inbox in (inboxes[reader.decode()] for reader in lost):
            if inbox.private:
                log.warning(
                    "%r may have missed messages: Redis lost its data, or took this process for "
                    "dead. It is open again.",
                    inbox.name,
                )
        self._ring_all()

    def _ring_all(self) -> None:
        for inbox in self._inboxes.values():
            inbox.ring()

    async def _listen(self) -> None:
        connection, patience = self._link.connection(), self._settings.lease
        while True:
            try:
                with anyio.fail_after(patience) as silence:
                    await connection.send_command(
                        "SUBSCRIBE", f"{self._link.prefix}bell:{self._id}"
                    )
                    await connection.read_response()
                    self._ring_all()  # for what was sent while nobody listened
                    while True:
                        if news := (await connection.read_response())[2]:
                            self._hear(news)
                        else:  # each heartbeat echoes here, so a dead connection shows
                            silence.deadline = anyio.current_time() + patience
            except Exception as error:
                log.debug("The bus listens again after %s", type(error).__name__)
                self._doubt.set()
            finally:
                with anyio.CancelScope(shield=True):
                    await connection.disconnect(nowait=True)
            await anyio.sleep(MAX_PAUSE)

    def _hear(self, news: bytes) -> None:
        reader, ticket, *entry = news.split(b" ", 3)
        if (inbox := self._inboxes.get(reader.decode())) is not None:
            inbox.ring(int(ticket), *entry)
