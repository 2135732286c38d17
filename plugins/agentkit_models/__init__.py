"""Models and embedders behind HTTP, in the wire formats of OpenAI and Anthropic."""

from agentkit_models._anthropic import AnthropicMessages
from agentkit_models._chat import OpenAICompatible
from agentkit_models._embedder import OpenAIEmbedder
from agentkit_models._responses import OpenAIResponses

__all__ = ["AnthropicMessages", "OpenAICompatible", "OpenAIEmbedder", "OpenAIResponses"]
