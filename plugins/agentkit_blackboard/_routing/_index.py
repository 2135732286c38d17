"""The routes with their vectors, ready to be ranked against a request."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import anyio
import numpy as np

from agentkit import BaseAgent, ModelError
from agentkit_blackboard._routing._background import BACKGROUND
from agentkit_blackboard._routing._routes import Offer, Route, routes_of
from agentkit_blackboard._routing._scoring import Array, Scorer

Vectors = Sequence[Sequence[float]]
Embed = Callable[[Sequence[str]], Awaitable[Vectors]]
Corrections = Mapping[str, tuple[str, str | None]]
_BATCH = 512
_INLINE = 200  # so few texts are fitted in a moment, with no thread


class RouteIndex:
    """It never changes, so concurrent runs and copies of a router share it."""

    def __init__(self, routes: Sequence[Route], vectors: Mapping[str, Array]) -> None:
        self.vectors = vectors
        # Routes with the same texts are one class, so they tie exactly and do not compete.
        classes: dict[tuple[str, ...], list[Route]] = {}
        for route in sorted(routes, key=lambda route: route.cost):
            classes.setdefault(route.texts, []).append(route)
        self._classes = list(classes.values())
        self._width = len(next(iter(vectors.values())))
        self._scorer = Scorer(
            [[vectors[text] for text in texts] for texts in classes],
            [vectors[text] for text in BACKGROUND],
        )

    def ranked(self, embedded: Vectors | None) -> Iterator[tuple[Route, float]]:
        """Every route with its score, best first. With no words to go on, all fit alike."""
        if embedded is None:
            order, scores = np.arange(len(self._classes)), np.ones(len(self._classes), np.float32)
        else:
            order, scores = self._scorer.rank(_matrix(embedded, 1, self._width)[0])
        for position, score in zip(order, scores, strict=True):
            for route in self._classes[position]:
                yield route, round(float(score), 4)


async def build_index(
    offered: Sequence[tuple[BaseAgent[Any], Offer]],
    corrections: Corrections,
    embed: Embed,
    earlier: RouteIndex | None,
) -> RouteIndex:
    """Only the texts that the earlier index lacks are embedded."""
    routes = [route for agent, offer in offered for route in routes_of(agent, offer)]
    texts = dict.fromkeys(
        [*(text for route in routes for text in route.texts), *corrections, *BACKGROUND]
    )
    known = earlier.vectors if earlier else {}
    vectors = {text: known[text] for text in texts if text in known}
    width = earlier._width if earlier else None
    missing = sorted(texts.keys() - known.keys(), key=lambda text: (len(text), text))
    for start in range(0, len(missing), _BATCH):
        batch = missing[start : start + _BATCH]
        matrix = _matrix(await embed(batch), len(batch), width)
        width = matrix.shape[1]
        vectors.update(zip(batch, matrix, strict=True))

    def fit() -> RouteIndex:
        return RouteIndex(_corrected(routes, corrections, vectors), vectors)

    if len(texts) <= _INLINE:
        return fit()
    return await anyio.to_thread.run_sync(fit, abandon_on_cancel=True)


def _corrected(
    routes: Sequence[Route], corrections: Corrections, vectors: Mapping[str, Array]
) -> list[Route]:
    """The routes with each correction as an example of one of them, and of no other."""
    by_agent: dict[str, list[int]] = {}
    for position, route in enumerate(routes):
        by_agent.setdefault(route.agent.name, []).append(position)
    gained: dict[int, list[str]] = {}
    for text, (agent, capability) in corrections.items():
        nearness = {
            position: max(float(vectors[text] @ vectors[own]) for own in routes[position].texts)
            for position in by_agent.get(agent, ())
            if capability in (None, routes[position].name)
        }
        if nearness:
            gained.setdefault(max(nearness, key=nearness.__getitem__), []).append(text)
    moved = {text for texts in gained.values() for text in texts}
    return [
        replace(
            route, examples=(*(t for t in route.examples if t not in moved), *gained.get(i, ()))
        )
        for i, route in enumerate(routes)
    ]


def _matrix(embedded: Vectors, count: int, width: int | None) -> Array:
    """An embedder's answer as rows of unit length."""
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
