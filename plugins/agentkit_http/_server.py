"""Serves the application with uvicorn, to operators who have a token."""

import hmac
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import anyio
import uvicorn
from fastapi import Request

from agentkit import BaseAgent, TraceStore
from agentkit.plugin import listen_tcp
from agentkit_http._app import create_app
from agentkit_http._caller import Caller

_CLOSING_SECONDS = 1


async def serve(
    agents: Sequence[BaseAgent[Any]],
    address: str,
    token: str,
    on_listening: Callable[[str], None] | None,
    traces: TraceStore | None,
) -> None:
    """Serve until cancelled. The runs that are in progress then go on."""
    operator, expected = Caller(operator=True), token.encode(errors="surrogateescape")

    def authenticate(request: Request) -> Caller | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), expected)
        return operator if is_right and scheme.lower() == "bearer" else None

    app = create_app(agents[0].runtime, agents=agents, authenticate=authenticate, traces=traces)
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=_CLOSING_SECONDS,
    )
    server = _Server(config)

    async def run(listener: socket.socket) -> None:
        with anyio.CancelScope(shield=True):  # uvicorn must close its connections itself
            await server.serve([listener])

    with listen_tcp(address) as listener:
        if on_listening is not None:
            host, port = listener.getsockname()[:2]
            on_listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run, listener)
            try:
                await anyio.sleep_forever()
            finally:
                app.state.gateway.stop()
                server.should_exit = True


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the application, instead of installing uvicorn's handlers."""
        yield
