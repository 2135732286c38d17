"""The Model Context Protocol, both ways: servers' tools for agents, and agents as a server."""

from agentkit_mcp._server import mcp_server
from agentkit_mcp._tools import mcp_tools

__all__ = ["mcp_server", "mcp_tools"]
