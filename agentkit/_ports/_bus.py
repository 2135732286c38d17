"""The protocol of a bus, which carries messages to named mailboxes and to topics."""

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
        """Wait for the next message. No message is lost if the wait is cancelled."""

    def __aiter__(self) -> AsyncIterator[Message]: ...


class Bus(Protocol):
    """Carries messages in order, and never drops one silently. It raises `BusError` if it fails."""

    async def send(self, receiver: str, message: Message) -> None:
        """Deliver a message to one reader of a mailbox. If the mailbox is full, wait for room.

        Args:
            receiver: The mailbox's name.
            message: The message. The reader gets a copy.

        Raises:
            UnknownReceiver: No mailbox of that name is open.
            MailboxFull: The mailbox is full, and its readers have stopped reading.
            DataError: The content cannot be written as JSON, or is too large.
        """

    async def publish(self, topic: str, message: Message) -> None:
        """Deliver a message to every current subscriber of a topic, waiting for room if need be.

        Args:
            topic: The topic's name. It need not have any subscribers.
            message: The message. The subscribers get a copy.

        Raises:
            MailboxFull: A subscriber is full and has stopped reading. The others got the message.
            DataError: The content cannot be written as JSON, or is too large.
        """

    def mailbox(
        self, name: str, *, capacity: int | None = None, transient: bool = False
    ) -> AbstractAsyncContextManager[Inbox]:
        """Open a mailbox for reading. Readers that open the same name share its messages.

        Args:
            name: The mailbox's name.
            capacity: The number of unread messages that it holds. None means the bus's default.
            transient: Whether to discard unread messages when the mailbox closes, because nobody
                will open it again. Otherwise they wait for the next reader.

        Returns:
            A context manager that gives the inbox, and closes it at the end of the block.

        Raises:
            UsageError: The capacity is less than 1.
        """

    def subscribe(
        self, topic: str, *, capacity: int | None = None
    ) -> AbstractAsyncContextManager[Inbox]:
        """Subscribe to the messages that are published on a topic.

        Args:
            topic: The topic's name.
            capacity: The number of unread messages to hold. None means the bus's default.

        Returns:
            A context manager that gives the inbox, and unsubscribes at the end of the block.

        Raises:
            UsageError: The capacity is less than 1.
        """

    async def aclose(self) -> None:
        """Close the bus's connections."""
