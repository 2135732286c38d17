"""Registers the protocol `http`, for `runtime.serve` and `agentkit serve --http`."""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agentkit import BaseAgent, TraceStore, UsageError
from agentkit.plugin import hookimpl, require


@hookimpl
def register_servers() -> dict[str, Callable[..., Awaitable[None]]]:
    return {"http": _serve}


async def _serve(
    agents: Sequence[BaseAgent[Any]],
    address: str | None,
    *,
    token: str | None = None,
    on_listening: Callable[[str], None] | None = None,
    traces: TraceStore | None = None,
) -> None:
    require("fastapi", extra="http")
    require("uvicorn", extra="http")
    from agentkit_http._server import serve

    if not agents:
        raise UsageError("There is no agent to serve. Start one first, or pass agents.")
    if address is None:
        raise UsageError("Serving over HTTP needs an address, such as 127.0.0.1:8000.")
    if not (token := (token or os.environ.get("AGENTKIT_TOKEN", "")).strip()):
        raise UsageError("Serving over HTTP needs a token. Pass token=, or set AGENTKIT_TOKEN.")
    await serve(agents, address, token, on_listening, traces)
