"""The connection on which a node hears that messages have arrived."""

import asyncio
import logging
import time
from collections.abc import Callable

import anyio

from agentkit_postgres._client import MAX_PAUSE
from agentkit_postgres._connection import Connection, connect, finish_or_cancel
from agentkit_postgres._url import Settings

log = logging.getLogger("agentkit")


class Listener:
    """Listens to the notifications of one node, if the connection allows that.

    Args:
        settings: The server's address and the URL's options.
        node: The node's id.
        on_reader: Called with the id of a reader for which there is a message.
        on_change: Called when listening begins or ends. Notifications may have been missed.
    """

    def __init__(
        self,
        settings: Settings,
        node: str,
        on_reader: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._channel = f"agentkit_{node}"
        self._on_reader = on_reader
        self._on_change = on_change
        self._heard_at: float | None = None

    @property
    def is_working(self) -> bool:
        """Whether a notification has arrived on the present connection."""
        return self._heard_at is not None

    async def run(self) -> None:
        """Listen until cancelled, and reconnect after any failure. Behind a pooler, return."""
        pause = MAX_PAUSE
        while not self._settings.pgbouncer:
            opening = asyncio.create_task(self._connect())
            try:
                connection = await asyncio.shield(opening)
                if not connection.is_direct:
                    return
                pause = MAX_PAUSE
                await self._listen(connection)
            except Exception as error:
                log.debug("The bus is reconnecting its listener after %s.", type(error).__name__)
            finally:
                await finish_or_cancel([opening])
                if not opening.cancelled() and opening.exception() is None:
                    opening.result().close()
            await anyio.sleep(pause)
            pause = min(2 * pause, self._settings.lease)

    async def _connect(self) -> Connection:
        async with asyncio.timeout(self._settings.timeout):
            return await connect(self._settings)

    async def _listen(self, connection: Connection) -> None:
        """Listen until the connection closes or falls silent."""
        closed, lease = asyncio.Event(), self._settings.lease
        try:
            with anyio.fail_after(self._settings.timeout):
                await connection.listen(self._channel, self._on_payload, closed.set)
            self._on_change()
            # Every heartbeat sends a notification, so silence means that the connection is dead.
            while not closed.is_set():
                with anyio.move_on_after(lease):
                    await closed.wait()
                if self._heard_at is None or time.monotonic() - self._heard_at > lease:
                    return
        finally:
            self._heard_at = None
            self._on_change()

    def _on_payload(self, reader: str) -> None:
        self._heard_at = time.monotonic()
        if reader:
            self._on_reader(reader)
