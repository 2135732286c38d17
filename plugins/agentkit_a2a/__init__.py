"""Call outside agents over A2A. With this plugin, `agentkit_http` also serves yours over A2A."""

from agentkit_a2a._agent import A2AAgent

__all__ = ["A2AAgent"]
