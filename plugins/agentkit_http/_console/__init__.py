"""The operator's web console. The source of the files in `static/` is in `frontend/`."""

from fastapi import FastAPI

from agentkit import TraceStore
from agentkit.plugin import Inspector
from agentkit_http._console import _files, _routes
from agentkit_http._gateway import Gateway


def add_console(app: FastAPI, gateway: Gateway, traces: TraceStore | None) -> None:
    """Serve the console at `/console`. Its routes are its own, and are no part of the API."""
    app.state.inspector = Inspector(gateway.service.runtime, traces=traces)
    app.include_router(_routes.router, include_in_schema=False)
    app.include_router(_files.router, include_in_schema=False)
