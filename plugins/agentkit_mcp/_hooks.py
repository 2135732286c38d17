"""Registers the protocol `mcp`, for `runtime.serve` and `agentkit serve --mcp`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agentkit import BaseAgent
from agentkit.plugin import hookimpl, require


@hookimpl
def register_servers() -> dict[str, Callable[..., Awaitable[None]]]:
    return {"mcp": _serve}


async def _serve(agents: Sequence[BaseAgent[Any]], address: str | None) -> None:
    require("mcp", extra="mcp")
    from agentkit_mcp._transports import serve

    await serve(agents, address)
