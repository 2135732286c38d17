"""Serve agents on standard input and output, or over HTTP."""

import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import Any

import anyio
import uvicorn
from anyio.lowlevel import current_token
from mcp import stdio_server
from mcp.server import Server
from mcp.server.transport_security import TransportSecuritySettings

from agentkit import BaseAgent, UsageError
from agentkit.plugin import listen_tcp
from agentkit_mcp._server import AgentService

log = logging.getLogger("agentkit")
_LOCAL_NAMES = ("127.0.0.1", "localhost", "[::1]")


async def serve(agents: Sequence[BaseAgent[Any]], address: str | None) -> None:
    """Serve on `address`, or on standard input and output if it is None, until cancelled."""
    service = AgentService(agents)
    server = service.create_server("agentkit")
    transport = _StdioTransport(server) if address is None else _HTTPTransport(server, address)

    async def run() -> None:
        # Without the shield, calls would be cancelled before `service.stop()`, and would take
        # their runs with them.
        with anyio.CancelScope(shield=True):
            await transport.run()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        try:
            await anyio.sleep_forever()
        finally:
            service.stop()
            transport.stop()


class _StdioTransport:
    def __init__(self, server: Server[Any]) -> None:
        self._server = server
        self._scope = anyio.CancelScope()

    def stop(self) -> None:
        self._scope.cancel()

    async def run(self) -> None:
        with self._scope, _input_lines() as lines:
            async with stdio_server(stdin=lines) as (read, write):
                try:
                    options = self._server.create_initialization_options()
                    await self._server.run(read, write, options)
                finally:
                    # Flush what agents printed while it is still redirected to standard error.
                    sys.stdout.flush()


@contextmanager
def _input_lines() -> Iterator[Any]:
    """Yield a stream of the lines on standard input, which a daemon thread reads.

    The SDK's own reader cannot be cancelled, so an idle client would keep the server from stopping.
    """
    send, receive = anyio.create_memory_object_stream[str]()
    token, original_stdin = current_token(), os.dup(0)
    source = open(os.dup(0), encoding="utf-8", errors="replace")  # noqa: SIM115

    def forward_lines() -> None:
        with source, suppress(Exception):  # Sending fails once the server has stopped.
            try:
                for line in source:
                    anyio.from_thread.run(send.send, line, token=token)
            finally:
                anyio.from_thread.run_sync(send.close, token=token)

    # A tool's child process inherits standard input, and must not read the client's requests.
    with open(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)
    threading.Thread(target=forward_lines, name="agentkit-mcp-input", daemon=True).start()
    try:
        with send, receive:
            yield receive
    finally:
        os.dup2(original_stdin, 0)
        os.close(original_stdin)


def transport_security(host: str, bound: str) -> TransportSecuritySettings:
    """Return settings that keep the pages of other web sites from calling the server.

    The SDK checks headers by default only on 127.0.0.1, localhost and ::1.

    Args:
        host: The name or address that the user gave.
        bound: The IP address that the server listens on.
    """
    address = ip_address(bound)
    names = [f"[{name}]" if ":" in name else name for name in (host, bound)]
    if address.is_loopback or address.is_unspecified:
        names += _LOCAL_NAMES
    hosts = [name + port for name in names for port in ("", ":*")]
    return TransportSecuritySettings(
        allowed_hosts=hosts,
        allowed_origins=[f"http://{allowed}" for allowed in hosts],
        # Other machines may know this one by any name. Browsers always send an Origin with a
        # POST request, so checking that is enough.
        validate_host=address.is_loopback,
    )


class _HTTPTransport(uvicorn.Server):
    def __init__(self, server: Server[Any], address: str) -> None:
        host, _, port = address.rpartition(":")
        if not port.strip("0"):  # Nothing would tell the user which port was taken.
            raise UsageError(f"{address!r} is not an address. Write one such as 127.0.0.1:8000.")
        self._socket = listen_tcp(address)
        bound = self._socket.getsockname()[0]
        if not ip_address(bound).is_loopback:
            log.warning(
                "Anyone who can reach %s can run these agents, because there is no login.", address
            )
        security = transport_security(host.strip("[]") or bound, bound)
        app = server.streamable_http_app(transport_security=security)
        super().__init__(
            uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1)
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the application, instead of installing uvicorn's handlers."""
        yield

    def stop(self) -> None:
        self.should_exit = True

    async def run(self) -> None:  # type: ignore[override]
        with self._socket:
            await self.serve([self._socket])
