"""Makes the web application. FastAPI is imported only when `create_app` is called."""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from agentkit import BaseAgent, Runtime, TraceStore, UsageError
from agentkit.plugin import check_count, check_function, positive_seconds, require
from agentkit_http._caller import MayAnswer, may_answer_by_default

if TYPE_CHECKING:
    from fastapi import FastAPI

    from agentkit_http._gateway import Authenticate


def create_app(
    runtime: Runtime,
    *,
    agents: Iterable[BaseAgent[Any]],
    authenticate: "Authenticate",
    may_answer: MayAnswer | None = None,
    allow_origins: Iterable[str] = (),
    max_body_size: int = 1024 * 1024,
    max_open_runs: int | None = None,
    max_streams: int | None = None,
    keep_alive: float | timedelta = 15.0,
    traces: TraceStore | None = None,
) -> "FastAPI":
    """Create an ASGI application that serves agents. Run it alone, or mount it in your own.

    If it runs alone, it opens the runtime at start-up, unless that is open already. If you mount
    it, open the runtime in your own application's lifespan.

    Args:
        runtime: The runtime that holds the runs.
        agents: The agents that any caller can start. They are started on the runtime.
        authenticate: A sync or async function that takes Starlette's `Request`, and returns a
            `Caller`. If it returns None, the reply has status 401.
        may_answer: A sync or async function that takes a `Caller` and a `Pending` item that they
            can see, and returns whether they may answer it. By default operators answer any item,
            and other callers answer only items of kind `external`.
        allow_origins: The other origins whose pages may use the server, such as
            `"https://app.example.com"`. `"*"` allows all of them, without cookies.
        max_body_size: A request whose body has more bytes than this gets status 413.
        max_open_runs: A caller who has started this many unfinished runs through this process
            gets status 429. The default is 100, or 10,000 for an operator.
        max_streams: The same for a caller's open event streams, with the same defaults.
        keep_alive: The seconds between the comments that keep an idle stream open.
        traces: Where the runtime keeps its spans. With it, the console at `/console` also shows the
            timing of runs that do not record their events.

    Returns:
        A FastAPI application.

    Raises:
        UsageError: An option is not valid, or two agents have the same name.
        MissingExtra: The `http` extra is not installed.
    """
    require("fastapi", extra="http")
    require("ag_ui", extra="http")
    from agentkit_http._assembly import assemble
    from agentkit_http._console import add_console
    from agentkit_http._gateway import Gateway
    from agentkit_http._service import RunService

    may_answer = may_answer or may_answer_by_default
    check_function(authenticate, "authenticate", "request")
    check_function(may_answer, "may_answer", "caller", "item")
    limits = {
        "max_body_size": max_body_size,
        "max_open_runs": max_open_runs,
        "max_streams": max_streams,
    }
    for name, limit in limits.items():
        if limit is not None:
            check_count(limit, name)
    seconds = positive_seconds(keep_alive, "keep_alive")
    if not isinstance(traces, TraceStore | None):
        raise UsageError(f"traces must be a TraceStore, but got {traces!r:.60}.")
    service = RunService(runtime, _checked_agents(agents), may_answer, max_open_runs)
    gateway = Gateway(service, authenticate, max_streams=max_streams, keep_alive=seconds)
    origins = _checked_origins(allow_origins)
    app = assemble(gateway, allow_origins=origins, max_body_size=max_body_size)
    add_console(app, gateway, traces)
    return app


def _checked_agents(agents: Iterable[BaseAgent[Any]]) -> list[BaseAgent[Any]]:
    named: dict[str, BaseAgent[Any]] = {}
    for agent in agents:
        if not isinstance(agent, BaseAgent):
            raise UsageError(f"agents must be a list of agents, but it holds {agent!r:.60}.")
        if named.setdefault(agent.name, agent) is not agent:
            raise UsageError(f"Two of the agents are named {agent.name!r}. Rename one.")
    return [*named.values()]


def _checked_origins(origins: Iterable[str]) -> list[str]:
    if isinstance(origins, str):
        raise UsageError(f"allow_origins takes a list of origins. Write [{origins!r}].")
    for origin in (checked := [*origins]):
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise UsageError(
                f"{origin!r} is not an origin. Write one such as 'https://app.example.com', "
                "with no path and no slash at the end."
            )
    return checked
