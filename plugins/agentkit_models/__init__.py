"""Clients for model providers that use the HTTP APIs of OpenAI or Anthropic.

Usually a string such as `"ollama:qwen3"` is enough to name a model. Use these classes to set
options. One instance can be shared by agents and event loops, and does not need to be closed.
"""

from agentkit_models._anthropic import AnthropicMessages
from agentkit_models._chat import OpenAICompatible
from agentkit_models._embedder import OpenAIEmbedder
from agentkit_models._responses import OpenAIResponses

__all__ = ["AnthropicMessages", "OpenAICompatible", "OpenAIEmbedder", "OpenAIResponses"]
