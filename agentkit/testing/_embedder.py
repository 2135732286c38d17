"""An embedder that needs no model."""

import math
import re
from collections.abc import Sequence

from agentkit.plugin import digest


class FakeEmbedder:
    """An embedder that gives similar vectors to texts that share words.

    A text gets the same vector in every process.

    Args:
        dimensions: The length of each vector.

    Attributes:
        name: The embedder's name in traces.
        provider: The provider's name in traces.
    """

    name = "fake"
    provider = "agentkit.testing"

    def __init__(self, *, dimensions: int = 256) -> None:
        self._dimensions = dimensions

    async def embed(self, texts: Sequence[str], /) -> list[list[float]]:
        """Turn texts into vectors.

        Args:
            texts: The texts.

        Returns:
            One vector for each text, in order.
        """
        return [self._vector(text) for text in texts]

    def _vector(self, text: str) -> list[float]:
        counts = [0.0] * self._dimensions
        for word in re.findall(r"\w+", text.casefold()):
            counts[int(digest(word), 16) % self._dimensions] += 1
        length = math.hypot(*counts) or 1.0
        return [count / length for count in counts]
