"""One connection to the server, which may be a direct one or go through a pooler."""

import asyncio
import os
import ssl
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import anyio

from agentkit.plugin import new_id
from agentkit_postgres._schema import ensure_schema
from agentkit_postgres._url import Settings

if TYPE_CHECKING:
    import asyncpg
    from asyncpg.prepared_stmt import PreparedStatement

_FINISH_TIMEOUT = 2.0
_DESCRIBE_SESSION = "SELECT pg_backend_pid(), current_setting('default_transaction_isolation')"


class Connection:
    """Runs one statement at a time, each in a transaction of its own. `connect` makes them."""

    def __init__(self, driver: "asyncpg.Connection", *, is_direct: bool, isolation: str) -> None:
        self._driver = driver
        self.is_direct = is_direct
        """False behind a pooler, where prepared statements and LISTEN cannot be relied on."""
        self._isolation = isolation
        self._statements: dict[str, PreparedStatement] = {}

    @property
    def is_closed(self) -> bool:
        return self._driver.is_closed()

    async def fetch(self, sql: str, arguments: Sequence[object]) -> list[Any]:
        """Run a statement and return its rows. After any error, close the connection."""
        if self._isolation == "read committed":
            return await self._fetch(sql, arguments)
        # The functions take a lock and then read. At a stricter level, they would read what was
        # there before they got the lock.
        await self._driver.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        rows = await self._fetch(sql, arguments)
        await self._driver.execute("COMMIT")
        return rows

    async def listen(
        self, channel: str, on_payload: Callable[[str], None], on_closed: Callable[[], None]
    ) -> None:
        """Pass on the channel's notifications, for as long as the connection is open."""
        self._driver.add_termination_listener(lambda _: on_closed())
        await self._driver.add_listener(channel, lambda *details: on_payload(str(details[-1])))

    def close(self) -> None:
        """Close the connection at once, without waiting for the server."""
        self._driver.terminate()

    async def _fetch(self, sql: str, arguments: Sequence[object]) -> list[Any]:
        if not self.is_direct:
            return await self._driver.fetch(sql, *arguments)
        if sql not in self._statements:
            # Without a name, asyncpg would have the server parse it again for every call.
            self._statements[sql] = await self._driver.prepare(sql, name=f"agentkit_{new_id()}")
        return await self._statements[sql].fetch(*arguments)


async def connect(settings: Settings) -> Connection:
    """Open a connection, and create the schema if it is missing."""
    import asyncpg

    for option, path in settings.tls_files.items():
        if not os.access(path, os.R_OK):  # The driver's own error does not name the file.
            raise ValueError(f"the file {path!r}, which {option} names, is missing or unreadable")
    driver = await asyncpg.connect(
        settings.dsn,
        ssl=ssl.create_default_context() if settings.use_system_certificates else None,
        timeout=settings.connect_timeout or settings.timeout,
        statement_cache_size=0,  # Until we know that there is no pooler, prepare nothing.
    )
    try:
        ((process_id, isolation),) = await driver.fetch(_DESCRIBE_SESSION)
        await ensure_schema(driver, settings.schema)
    except BaseException:
        driver.terminate()
        raise
    # A pooler greets each client with a made-up process id.
    is_direct = process_id == driver.get_server_pid() and not settings.pgbouncer
    return Connection(driver, is_direct=is_direct, isolation=isolation)


async def finish_or_cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Give tasks that use the server a moment to finish, and then cancel them.

    asyncpg logs errors if it is cancelled while it connects, so that is only a last resort.
    """
    if tasks:
        with anyio.CancelScope(shield=True):
            _, unfinished = await asyncio.wait(tasks, timeout=_FINISH_TIMEOUT)
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
