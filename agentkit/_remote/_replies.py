"""The runtime's own mailbox, where replies and cancellations arrive."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskStatus

from agentkit._backends._memory_bus import MemoryInbox
from agentkit._ports._bus import Bus
from agentkit._runs._agent import Agent
from agentkit._runs._background import CURRENT_CONTEXT
from agentkit._runs._manager import RunManager
from agentkit._runs._run import withdrawal_error
from agentkit._values._errors import BusError, RunTimeout, UsageError
from agentkit._values._json import new_id
from agentkit._values._message import Message, as_request
from agentkit._values._signal import Signal, UnboundedQueue

log = logging.getLogger("agentkit")
TASK_PROTOCOL = "agentkit.task"
CANCEL_PROTOCOL = "agentkit.cancel"
BUSY = {"busy": True}
"""The content of a reply which says that a task is still in the mailbox of a live agent."""
RECONNECT_DELAY = 1.0
"""Seconds between tries to reopen a mailbox after the bus has failed."""
_MAX_UNCONFIRMED_TASKS = 128
_MAILBOX_CAPACITY = 100_000  # a burst of tasks is answered by a burst of replies


class LocalTask(NamedTuple):
    """Tells a caller that its task has reached an agent of its own runtime, so it runs the task."""

    agent: Agent
    on_finished: Callable[[], object]


class Conversation:
    """A conversation in which somebody in this runtime is waiting for replies.

    It is listed in `waiting`, under its id, for the length of a `with` block.
    """

    __slots__ = ("_id", "_waiting", "is_task", "receiver", "replies")

    def __init__(
        self, waiting: dict[str, "Conversation"], id_: str, receiver: str, is_task: bool
    ) -> None:
        self._waiting = waiting
        self._id = id_
        self.receiver = receiver
        self.is_task = is_task
        self.replies: UnboundedQueue[Message | LocalTask] = UnboundedQueue()

    def __enter__(self) -> Self:
        if self._waiting.setdefault(self._id, self) is not self:
            raise UsageError(f"A request of conversation {self._id!r} is already waiting.")
        return self

    def __exit__(self, *_: object) -> None:
        del self._waiting[self._id]
        for unread in self.replies.items:
            if isinstance(unread, LocalTask):
                unread.on_finished()


class TaskWindow:
    """Limits how many of this runtime's tasks may be waiting in one agent's mailbox.

    The others wait here, where they cost nothing and are not sent again and again.
    """

    def __init__(self) -> None:
        self.slots = anyio.Semaphore(_MAX_UNCONFIRMED_TASKS, fast_acquire=True)
        self.last_confirmed_at = -math.inf
        """When the agent last took a task. That shows those still waiting that it is alive."""


class ReplyMailbox:
    """Reads the runtime's mailbox, and hands each reply to whoever is waiting for it."""

    def __init__(self, manager: RunManager, bus: Bus) -> None:
        self.address = f"runtime-{manager.services.leases.holder}"
        self.bus = bus
        self._manager = manager
        self._conversations: dict[str, Conversation] = {}
        self._windows: WeakValueDictionary[str, TaskWindow] = WeakValueDictionary()
        self._is_open = False
        self._opening: Signal | None = None

    async def open(self) -> None:
        """Open the mailbox if it is not open. A runtime that gets no replies never opens it."""
        while self._opening is not None:
            await self._opening.wait()
        if self._is_open:
            return
        if (group := self._manager.services.tasks.group) is None:
            raise UsageError("Requests need an open runtime: use `async with Runtime()`.")
        done = self._opening = Signal()
        try:
            await group.start(self._read)
        finally:
            self._opening = None
            done.notify()

    def window_for(self, receiver: str) -> TaskWindow:
        if (window := self._windows.get(receiver)) is None:
            window = self._windows[receiver] = TaskWindow()
        return window

    def find(self, conversation_id: str | None) -> Conversation | None:
        return self._conversations.get(conversation_id or "")

    def expect_replies(
        self, conversation_id: str, receiver: str, *, is_task: bool = False
    ) -> Conversation:
        """Collect the replies in a conversation during a block. The mailbox must be open."""
        return Conversation(self._conversations, conversation_id, receiver, is_task)

    async def request(self, receiver: str, message: Message, timeout: float | None) -> Message:
        """Send a message and return its reply, or raise `RunTimeout`."""
        if not self._is_open:
            await self.open()
        conversation_id = message.conversation_id or new_id()
        with self.expect_replies(conversation_id, receiver) as conversation:
            await self.bus.send(receiver, as_request(message, conversation_id, self.address))
            reply: Message | LocalTask | None = None
            if timeout is None:
                reply = await conversation.replies.get()
            else:
                with anyio.move_on_after(timeout):
                    reply = await conversation.replies.get()
            if not isinstance(reply, Message):
                raise RunTimeout(f"{receiver!r} did not reply in {timeout:g} s.")
            return reply

    def fail_requests(self, receiver: str | None) -> None:
        """Answer the requests that are waiting for an agent that has stopped, or for any agent."""
        for conversation_id, conversation in self._conversations.items():
            if not conversation.is_task and receiver in (None, conversation.receiver):
                failure = Message(
                    "failure",
                    sender=conversation.receiver,
                    content={"error": f"{conversation.receiver!r} stopped before it replied."},
                    conversation_id=conversation_id,
                )
                conversation.replies.put(failure)

    async def _read(self, task_status: TaskStatus[None]) -> None:
        CURRENT_CONTEXT.set(None)
        try:
            while True:
                try:
                    async with self.bus.mailbox(
                        self.address, capacity=_MAILBOX_CAPACITY, transient=True
                    ) as inbox:
                        if not self._is_open:
                            self._is_open = True
                            task_status.started()
                        if isinstance(inbox, MemoryInbox):
                            await inbox.pass_to(self._dispatch)
                        while True:
                            self._dispatch(await inbox.receive())
                except BusError as error:
                    if not self._is_open:
                        raise
                    log.error("The runtime lost its bus, and will retry: %s", error)
                    await anyio.sleep(RECONNECT_DELAY)
        finally:
            self._is_open = False

    def _dispatch(self, message: Message) -> None:
        if message.protocol == CANCEL_PROTOCOL:
            if (run := self._manager.live_run(message.conversation_id or "")) is not None:
                timed_out = message.content == {"timed_out": True}
                run.stop(withdrawal_error(timed_out=timed_out), resumable=False)
            return
        conversation_ids = [message.conversation_id]
        if message.protocol == TASK_PROTOCOL and isinstance(message.content, dict):
            conversation_ids += message.content.get("also", ())  # one heartbeat for many tasks
        for conversation_id in conversation_ids:
            if (conversation := self.find(conversation_id)) is not None:
                conversation.replies.put(message)
            else:
                log.debug("A reply came after its asker had gone: %s", conversation_id)


async def send_reply(bus: Bus, message: Message) -> None:
    """Send a reply. If the asker has gone or the bus fails, that is only logged."""
    try:
        if message.receiver:
            await bus.send(message.receiver, message)
    except BusError as error:
        log.info("A reply to %r was not delivered: %s", message.receiver, error)
