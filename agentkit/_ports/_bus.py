"""The bus: named mailboxes and topics."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from agentkit._values._message import Message


class Inbox(Protocol):
    """The reading end of a mailbox or a subscription.

    A message counts as handled once its reader asks for the next, or leaves the block without
    an error. A bus that outlives the process delivers an unhandled mailbox message again.
    """

    async def receive(self) -> Message:
        """Wait for the next message. Cancelling the wait loses none."""

    def __aiter__(self) -> AsyncIterator[Message]: ...


class Bus(Protocol):
    """Carries messages in order, and drops none silently. Its failures are `BusError`."""

    async def send(self, receiver: str, message: Message) -> None:
        """Deliver to one reader of the mailbox.

        It raises `UnknownReceiver` if there is no such mailbox. It waits for room in a full
        one, and raises `MailboxFull` if its readers have stalled.
        """

    async def publish(self, topic: str, message: Message) -> None:
        """Deliver to every current subscriber, then raise `MailboxFull` if one had stalled."""

    def mailbox(
        self, name: str, *, capacity: int | None = None, transient: bool = False
    ) -> AbstractAsyncContextManager[Inbox]:
        """Read the mailbox `name`, sharing its messages with any other reader of that name.

        Unread messages wait for the next reader, unless the mailbox is `transient`: the address
        of one instance, which nobody will open again.
        """

    def subscribe(
        self, topic: str, *, capacity: int | None = None
    ) -> AbstractAsyncContextManager[Inbox]:
        """Read whatever is published on `topic` while the block is open."""

    async def aclose(self) -> None:
        """Release connections."""
