"""Serve agents over HTTP, with a run API, event streams and AG-UI."""

from agentkit_http._app import create_app
from agentkit_http._caller import Caller

__all__ = ["Caller", "create_app"]
