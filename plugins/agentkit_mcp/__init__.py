"""Use an MCP server's tools in your agents, or offer your agents as an MCP server."""

from agentkit_mcp._server import mcp_server
from agentkit_mcp._tools import mcp_tools

__all__ = ["mcp_server", "mcp_tools"]
