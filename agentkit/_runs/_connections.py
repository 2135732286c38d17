"""A runtime's connections to sources of tools."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import Context

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from agentkit._runs._detached import start_detached
from agentkit._tools._source import ListTools, ToolSource
from agentkit._tools._tool import Tool
from agentkit._values._errors import ToolError, first_error

log = logging.getLogger("agentkit")
_Key = tuple[int, EventLoopToken]


class SourceConnections:
    """Holds one connection for each source and event loop, which runs share."""

    def __init__(self) -> None:
        self._connections: dict[_Key, Connection] = {}
        self._kept_on: EventLoopToken | None = None

    def open(self) -> None:
        """Keep this event loop's connections between runs, from now until `close`."""
        self._kept_on = current_token()

    async def close(self) -> None:
        """Close the connections that were kept. One that is in use closes when its users end."""
        loop, self._kept_on = self._kept_on, None
        idle = [key for key, each in self._connections.items() if key[1] == loop and not each.users]
        if idle:
            async with anyio.create_task_group() as tasks:
                for key in idle:
                    tasks.start_soon(self._connections.pop(key).close)

    @asynccontextmanager
    async def use(self, source: ToolSource) -> AsyncIterator["Connection"]:
        """Share the connection to a source during a block, and begin one if there is none."""
        key = id(source), current_token()
        connection = self._connections.get(key)
        if connection is None or connection.has_ended:
            connection = self._connections[key] = Connection(source)
        connection.users += 1
        try:
            yield connection
        finally:
            connection.users -= 1
            if not connection.users and key[1] != self._kept_on:
                if self._connections.get(key) is connection:
                    del self._connections[key]
                await connection.close()


class Connection:
    """Keeps a source connected in a task of its own, which can outlast the run that began it."""

    def __init__(self, source: ToolSource) -> None:
        self.users = 0
        self._source = source
        self._list_tools: ListTools | None = None
        self._error: BaseException | None = None
        self._connecting = anyio.CancelScope()
        self._settled = anyio.Event()
        self._released = anyio.Event()
        self._ended = anyio.Event()
        Context().run(start_detached, self._hold)  # it is not part of the run or of its trace

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    async def list_tools(self) -> Sequence[Tool]:
        """Wait for the connection, and return the source's current tools."""
        await self._settled.wait()
        if self._list_tools is None:
            raise self._error or ToolError("The connection to a source of tools was cancelled.")
        return await self._list_tools()

    async def close(self) -> None:
        """Disconnect, and wait until that is done, even if the caller has been cancelled."""
        self._released.set()
        if self._list_tools is None:
            self._connecting.cancel()
        with anyio.CancelScope(shield=True):
            await self._ended.wait()

    async def _hold(self) -> None:
        try:
            with self._connecting:
                async with self._source.connect() as self._list_tools:
                    self._settled.set()
                    await self._released.wait()
        except Exception as error:
            self._error = first_error(error)
            if self._settled.is_set():
                log.exception("The connection to a source of tools failed")
        finally:
            self._settled.set()
            self._ended.set()
