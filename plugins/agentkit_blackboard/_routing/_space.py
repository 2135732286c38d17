"""The vectors of a router's texts, each held once."""

from collections.abc import Awaitable, Callable, Iterable, Sequence, Set
from dataclasses import dataclass

import numpy as np
from anyio.lowlevel import checkpoint

from agentkit import ModelError
from agentkit_blackboard._routing._background import BACKGROUND
from agentkit_blackboard._routing._scoring import Array, normalised

Vectors = Sequence[Sequence[float]]
Embed = Callable[[Sequence[str]], Awaitable[Vectors]]
_BATCH = 512


@dataclass(frozen=True, slots=True)
class Space:
    """Unit vectors, measured from the mean of the background requests.

    What all texts share says nothing about any of them, so it is taken out.
    """

    origin: Array
    vectors: Array
    row_of: dict[str, int]

    def rows(self, texts: Iterable[str]) -> list[int]:
        return [self.row_of[text] for text in texts]

    def cosines(self, text: str, others: Iterable[str]) -> Array:
        found: Array = self.vectors[self.rows(others)] @ self.vectors[self.row_of[text]]
        return found

    def placed(self, embedded: Vectors) -> Array:
        """Return an embedder's answer for one text, as a vector of this space."""
        vector: Array = _matrix(embedded, 1, len(self.origin))[0] - self.origin
        vector /= max(float(vector @ vector) ** 0.5, 1e-3)
        return vector

    def placed_all(self, embedded: Vectors, count: int) -> Array:
        """Return an embedder's answer for `count` texts, as vectors of this space."""
        return normalised(_matrix(embedded, count, len(self.origin)) - self.origin)


async def space_of(texts: Set[str], embed: Embed, earlier: Space | None) -> Space:
    """Return the space of the texts and the background. Known texts are not embedded again."""
    texts = {*texts, *BACKGROUND}
    known = [text for text in earlier.row_of if text in texts] if earlier else []
    missing = sorted(texts.difference(known), key=lambda text: (len(text), text))
    row_of = {text: row for row, text in enumerate([*known, *missing])}
    vectors = None
    if earlier is not None:
        vectors = np.empty((len(texts), len(earlier.origin)), np.float32)
        for start in range(0, len(known), _BATCH):
            if start:
                await checkpoint()
            rows = earlier.rows(known[start : start + _BATCH])
            vectors[start : start + len(rows)] = earlier.vectors[rows]
    for start in range(0, len(missing), _BATCH):
        batch = missing[start : start + _BATCH]
        found = _matrix(await embed(batch), len(batch), None if vectors is None else len(vectors.T))
        if vectors is None:
            vectors = np.empty((len(texts), found.shape[1]), np.float32)
        vectors[len(known) + start :][: len(batch)] = found
    assert vectors is not None
    origin = earlier.origin if earlier else vectors[[row_of[t] for t in BACKGROUND]].mean(axis=0)
    for start in range(len(known), len(texts), _BATCH):
        if start > len(known):
            await checkpoint()
        fresh = vectors[start : start + _BATCH]
        fresh -= origin
        normalised(fresh)
    return Space(origin, vectors, row_of)


def _matrix(embedded: Vectors, count: int, width: int | None) -> Array:
    """Return an embedder's answer as rows of unit length."""
    try:
        matrix = np.asarray(embedded, np.float32)
    except (TypeError, ValueError) as error:
        raise ModelError(f"The embedder did not give vectors of one length: {error}") from None
    if matrix.ndim != 2 or matrix.shape != (count, width or matrix.shape[1] or 1):
        raise ModelError(
            f"The embedder gave an array of shape {matrix.shape} for {count} text(s). "
            "Each needs one vector, always of the same length."
        )
    lengths = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    if not np.isfinite(lengths).all():
        raise ModelError("The embedder gave a vector that holds NaN or infinity.")
    unit: Array = matrix / np.maximum(lengths, 1e-12)[:, None]
    return unit
