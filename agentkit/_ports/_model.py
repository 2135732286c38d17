"""Models and embedders."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from agentkit._values._chat import ModelRequest, ModelResponse

Tier = Literal["cheap", "balanced", "premium"]


class Model(Protocol):
    """A language model. Its failures are `ModelError`.

    These attributes are optional, and the kernel and plugins read them where they exist:
    `name`, `provider`, `base_url`, `price` (a `Price`), `tier` (a `Tier`), `latency` (seconds)
    and `context_window` (tokens).
    """

    async def complete(self, request: ModelRequest, /) -> ModelResponse: ...


class StreamingModel(Model, Protocol):
    """A model that can also hand over its text as it arrives."""

    async def stream(
        self, request: ModelRequest, on_text: Callable[[str], None], /
    ) -> ModelResponse:
        """Call `on_text` with each piece of text, then return the whole answer."""


class Embedder(Protocol):
    """Turns texts into vectors. `name`, `provider` and `base_url` are optional attributes."""

    async def embed(self, texts: Sequence[str], /) -> Sequence[Sequence[float]]:
        """One vector for each text, in order."""


ModelChoice = Model | str | Sequence[Model | str]
"""A model, a string such as `"ollama:qwen3"`, or several to be tried in turn."""


def model_name(model: object) -> str:
    return getattr(model, "name", None) or type(model).__name__
