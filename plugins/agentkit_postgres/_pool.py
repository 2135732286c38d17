"""A bounded set of connections, which belongs to one event loop."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence
from itertools import count
from typing import Any

from agentkit.plugin import new_id
from agentkit_postgres._connection import Connection, connect, finish_or_cancel
from agentkit_postgres._url import Settings

TOO_MANY_CONNECTIONS = "53300"
# After the server has refused a connection, the pool does not grow for this many seconds.
_GROWTH_PAUSE = 10.0

Outcome = list[Any] | Exception
"""The rows of a statement, or its error."""


class Pool:
    """Opens connections as they are needed, up to the `pool_size` of the settings.

    A caller takes a slot, runs a statement as many times as it has to, and gives the slot back.
    The slot's name also identifies the row of `receipts` that the call may use.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        client = new_id()
        self._free_slots = [f"{client}:{number}" for number in range(settings.pool_size)]
        self._slot_count = asyncio.Semaphore(settings.pool_size)
        self._serials = count(1)
        self._idle: asyncio.LifoQueue[Connection] = asyncio.LifoQueue()
        self._tasks: dict[str, asyncio.Task[Outcome]] = {}  # The latest one of each slot in use.
        self._busy_count = 0
        self._refused_at = -math.inf
        self._is_closed = False
        self._closer: AsyncGenerator[None, None] | None = None

    async def take_slot(self) -> str:
        """Wait for a free slot. Callers are served in order of arrival."""
        if self._closer is None:
            self._closer = self._close_at_exit()
            await anext(self._closer)
        await self._slot_count.acquire()
        return self._free_slots.pop()

    def release_slot(self, slot: str) -> None:
        """Give a slot back, as soon as its statement has ended."""
        if (task := self._tasks.get(slot)) is not None and not task.done():
            task.add_done_callback(lambda _: self.release_slot(slot))
            return
        self._tasks.pop(slot, None)
        self._free_slots.append(slot)
        self._slot_count.release()

    def next_serial(self) -> int:
        """Return the number for a new receipt."""
        return next(self._serials)

    async def run(self, sql: str, arguments: Sequence[object], timeout: float) -> Outcome:
        """Run a statement once. If the caller is cancelled, the connection is closed."""
        try:
            async with asyncio.timeout(timeout):
                return await self._fetch(sql, arguments)
        except Exception as error:
            return error

    async def run_in_task(
        self, slot: str, sql: str, arguments: Sequence[object], timeout: float
    ) -> Outcome:
        """Run a statement once, in a task that goes on if the caller is cancelled.

        This costs more CPU than `run`, but a cancellation does not cost a connection.
        """

        async def run_until_closed() -> Outcome:
            try:
                return await self.run(sql, arguments, timeout)
            except asyncio.CancelledError:  # This must not look like a cancellation of the caller.
                return ConnectionError("the connection was closed")

        task = self._tasks[slot] = asyncio.create_task(run_until_closed())
        return await asyncio.shield(task)

    def close_idle(self) -> None:
        """Close the connections that are not in use."""
        while not self._idle.empty():
            self._idle.get_nowait().close()

    async def aclose(self) -> None:
        """Close the connections, after a short wait for the statements in progress."""
        self._is_closed = True
        if self._closer is not None:
            await self._closer.aclose()

    async def _fetch(self, sql: str, arguments: Sequence[object]) -> list[Any]:
        connection = await self._acquire()
        self._busy_count += 1
        try:
            return await connection.fetch(sql, arguments)
        except BaseException:
            connection.close()  # The statement may still be running, or the server may be gone.
            raise
        finally:
            self._busy_count -= 1
            if self._is_closed:
                connection.close()
            elif not connection.is_closed:
                self._idle.put_nowait(connection)

    async def _acquire(self) -> Connection:
        while True:
            must_share = self._busy_count and time.monotonic() < self._refused_at + _GROWTH_PAUSE
            if not self._idle.empty() or (must_share and not self._is_closed):
                if not (connection := await self._idle.get()).is_closed:
                    return connection
                continue
            try:
                return await connect(self._settings)
            except Exception as error:
                is_refusal = getattr(error, "sqlstate", None) == TOO_MANY_CONNECTIONS
                if (
                    not is_refusal
                    or self._is_closed
                    or not (self._busy_count or self._idle.qsize())
                ):
                    raise
                self._refused_at = time.monotonic()

    async def _close_at_exit(self) -> AsyncGenerator[None, None]:
        """Close the connections when the event loop ends, even if nobody calls `aclose`.

        asyncio finishes every suspended async generator before it closes a loop. After that, the
        loop's connections could no longer be closed.
        """
        try:
            yield
        finally:
            self._is_closed = True
            self.close_idle()
            await finish_or_cancel(list(self._tasks.values()))
