"""Offers the A2A server to the HTTP plugin, which calls this hook itself."""

from collections.abc import Callable
from typing import Any

from agentkit.plugin import hookimpl, require


@hookimpl(optionalhook=True)
def register_http_protocols() -> dict[str, Callable[[], Any]]:
    return {"a2a": _load}


def _load() -> Any:
    require("a2a", extra="a2a")
    require("sse_starlette", extra="a2a")
    from agentkit_a2a._endpoint import respond

    return respond
