"""The runtime's own address, where replies and cancellations arrive."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskStatus

from agentkit._calls._state import CURRENT, Frame
from agentkit._ports._bus import Bus
from agentkit._runs._core import Core
from agentkit._values._errors import BusError, RunCancelled, RunTimeout, UsageError
from agentkit._values._json import new_id
from agentkit._values._message import Message
from agentkit._values._signal import Signal, UnboundedQueue

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent

log = logging.getLogger("agentkit")
TASK = "agentkit.task"
RETRY = 1.0  # seconds between tries to reopen a mailbox after the bus has failed
CANCEL = "agentkit.cancel"


class Exchange:
    """A conversation that somebody here waits on."""

    __slots__ = ("caller", "feed", "receiver")

    def __init__(self, receiver: str, caller: Frame | None) -> None:
        self.receiver = receiver
        self.caller = caller
        self.feed: UnboundedQueue[Message | BaseAgent[Any]] = UnboundedQueue()
        """Replies, or the agent itself if a task reached one of this runtime."""


class Replies:
    def __init__(self, core: Core, bus: Bus) -> None:
        self.address = f"runtime-{core.leases.holder}"
        self.exchanges: dict[str, Exchange] = {}
        self._core = core
        self._bus = bus
        self._open = False
        self._opening: Signal | None = None

    async def open(self) -> None:
        """Open the mailbox on first use, so that a runtime which needs none costs nothing."""
        while self._opening is not None:
            await self._opening.wait()
        if self._open:
            return
        if self._core.tasks is None:
            raise UsageError("Requests need an open runtime: use `async with Runtime()`.")
        done = self._opening = Signal()
        try:
            await self._core.tasks.start(self._read)
        finally:
            self._opening = None
            done.notify()

    @asynccontextmanager
    async def exchange(
        self, conversation: str, receiver: str, caller: Frame
    ) -> AsyncIterator[Exchange]:
        await self.open()
        exchange = self.exchanges[conversation] = Exchange(receiver, caller)
        try:
            yield exchange
        finally:
            del self.exchanges[conversation]

    async def request(self, receiver: str, message: Message, timeout: float | None) -> Message:
        if not self._open:
            await self.open()
        conversation = message.conversation_id or new_id()
        exchange = Exchange(receiver, None)
        if self.exchanges.setdefault(conversation, exchange) is not exchange:
            raise UsageError(f"A request of conversation {conversation!r} is already waiting.")
        try:
            asked = replace(message, conversation_id=conversation, reply_to=self.address)
            await self._bus.send(receiver, asked)
            reply: Any = None
            if timeout is None:
                reply = await exchange.feed.get()
            else:
                with anyio.move_on_after(timeout):
                    reply = await exchange.feed.get()
            if reply is None:
                raise RunTimeout(f"{receiver!r} did not reply in {timeout:g} s.")
            return reply  # type: ignore[no-any-return]
        finally:
            del self.exchanges[conversation]

    def fail_requests(self, receiver: str | None) -> None:
        """Answer the requests that wait on an agent which has stopped, or on anyone."""
        for conversation, exchange in self.exchanges.items():
            if exchange.caller is None and receiver in (None, exchange.receiver):
                content = {"error": f"{exchange.receiver!r} stopped before it replied."}
                exchange.feed.put(
                    Message(
                        "failure",
                        sender=exchange.receiver,
                        content=content,
                        conversation_id=conversation,
                    )
                )

    async def _read(self, task_status: TaskStatus[None]) -> None:
        CURRENT.set(None)
        try:
            while True:
                try:
                    async with self._bus.mailbox(self.address, transient=True) as inbox:
                        if not self._open:
                            self._open = True
                            task_status.started()
                        while True:
                            self._dispatch(await inbox.receive())
                except BusError as error:
                    if not self._open:
                        raise
                    log.error("The runtime lost its bus, and will retry: %s", error)
                    await anyio.sleep(RETRY)
        finally:
            self._open = False

    def _dispatch(self, message: Message) -> None:
        conversation = message.conversation_id or ""
        if message.protocol == CANCEL:
            if (run := self._core.live.get(conversation)) is not None:
                run.stop(RunCancelled("The caller cancelled the task."), resumable=False)
        elif (exchange := self.exchanges.get(conversation)) is not None:
            exchange.feed.put(message)
        else:
            log.debug("A reply came after its asker had gone: %s", conversation)


async def tell(bus: Bus, message: Message) -> None:
    """Send a reply. The asker may be gone, which is no fault of whoever replies."""
    try:
        if message.receiver:
            await bus.send(message.receiver, message)
    except BusError as error:
        log.info("A reply to %r was not delivered: %s", message.receiver, error)
