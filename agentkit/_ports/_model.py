"""The protocols of language models and embedders."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from agentkit._values._chat import ModelRequest, ModelResponse

Tier = Literal["cheap", "balanced", "premium"]
"""A model's class of cost and quality, for agents that choose among models."""


class Model(Protocol):
    """A language model.

    These attributes are optional, and the kernel and plugins read them where they exist:
    `name`, `provider`, `base_url`, `price` (a `Price`), `tier` (a `Tier`), `latency` (seconds),
    `context_window` (tokens) and `default_max_tokens` (the limit that the model puts on its answer
    when a request sets none, which a budget then leaves alone if it can).
    """

    async def complete(self, request: ModelRequest, /) -> ModelResponse:
        """Send a request to the model, and return its complete answer.

        Args:
            request: The conversation, the tools and the settings.

        Raises:
            ModelError: The call failed.
        """


class StreamingModel(Model, Protocol):
    """A model that can also hand over its text as it arrives."""

    async def stream(
        self, request: ModelRequest, on_text: Callable[[str], None], /
    ) -> ModelResponse:
        """Send a request to the model, and report its text as it arrives.

        Args:
            request: The request.
            on_text: Called with each new piece of the answer's text.

        Returns:
            The complete answer.

        Raises:
            ModelError: The call failed.
        """


class Embedder(Protocol):
    """Turns texts into vectors. `name`, `provider` and `base_url` are optional attributes."""

    async def embed(self, texts: Sequence[str], /) -> Sequence[Sequence[float]]:
        """Turn texts into vectors.

        Args:
            texts: The texts to embed.

        Returns:
            One vector for each text, in the same order.
        """


ModelChoice = Model | str | Sequence[Model | str]
"""A model, a string such as `"ollama:qwen3"`, or a sequence of those to try in turn."""


def model_name(model: object) -> str:
    """Return the name of a model or an embedder, or that of its class if it has none."""
    return getattr(model, "name", None) or type(model).__name__
