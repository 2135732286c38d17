"""The routes with their vectors, ready to be ranked against a request."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import anyio
import numpy as np

from agentkit import BaseAgent
from agentkit_blackboard._routing._background import BACKGROUND
from agentkit_blackboard._routing._decoys import ScriptSample, foreign_samples
from agentkit_blackboard._routing._follow_ups import REPLIES, Likeness
from agentkit_blackboard._routing._routes import Offer, Route, routes_of
from agentkit_blackboard._routing._scoring import Contrast, Decoys, Scorer
from agentkit_blackboard._routing._space import Embed, Space, Vectors, space_of

Corrections = Mapping[str, tuple[str, str | None]]
_MAX_TEXTS_WITHOUT_THREAD = 200


class RouteIndex:
    """Its routes never change, so concurrent runs and copies of a router share it."""

    def __init__(
        self, routes: Sequence[Route], space: Space, samples: Sequence[ScriptSample]
    ) -> None:
        self.space = space
        unreadable = [sample for sample in samples if sample.is_unreadable(space)]
        self.unreadable_scripts = [sample.script for sample in unreadable]
        self._replies: Contrast | None = None  # It is fitted once a conversation needs it.
        # Routes with the same texts are one class, so they tie exactly and do not compete.
        classes: dict[tuple[str, ...], list[Route]] = {}
        for route in sorted(routes, key=lambda route: route.cost):
            classes.setdefault(route.texts, []).append(route)
        self._classes = list(classes.values())
        self._scorer = Scorer(
            space.vectors,
            [space.rows(texts) for texts in classes],
            space.rows(BACKGROUND),
            [
                Decoys(space.vectors, space.rows(each.decoys), is_readable=each not in unreadable)
                for each in samples
                if each in unreadable or not each.may_be_english
            ],
        )

    def ranked(self, text: str, embedded: Vectors | None) -> Iterator[tuple[Route, float]]:
        """Yield every route with its score, best first. With no words to go on, all fit alike."""
        if embedded is None:
            order, scores = np.arange(len(self._classes)), np.ones(len(self._classes), np.float32)
        else:
            order, scores = self._scorer.rank(
                self.space.placed(embedded), self.space.row_of.get(text)
            )
        for position, score in zip(order, scores, strict=True):
            for route in self._classes[position]:
                yield route, round(float(score), 4)

    async def likeness(
        self, vector: Sequence[float], last_turn: Sequence[str], embed: Embed
    ) -> Likeness:
        """Compare a message with typical replies, and with the texts of the last turn."""
        space = self.space
        if self._replies is None:
            replies = space.placed_all(await embed(REPLIES), len(REPLIES))
            self._replies = Contrast(replies, space.vectors[space.rows(BACKGROUND)])
        message, like_last_turn = space.placed([vector]), 0.0
        if last_turn:
            turn = space.placed_all(await embed(last_turn), len(last_turn))
            like_last_turn = float((turn @ message).max())
        return Likeness(*self._replies.compare(message), like_last_turn)


async def build_index(
    offered: Sequence[tuple[BaseAgent[Any], Offer]],
    corrections: Corrections,
    embed: Embed,
    earlier: RouteIndex | None,
) -> RouteIndex:
    """Build an index. Only the texts that the earlier index lacks are embedded."""
    routes = [route for agent, offer in offered for route in routes_of(agent, offer)]
    texts = {*(text for route in routes for text in route.texts), *corrections}
    if len(texts) <= _MAX_TEXTS_WITHOUT_THREAD:
        samples = foreign_samples(texts)
    else:
        samples = await anyio.to_thread.run_sync(foreign_samples, texts, abandon_on_cancel=True)
    decoys = {decoy for sample in samples for decoy in sample.decoys}
    space = await space_of(texts | decoys, embed, earlier.space if earlier else None)

    def fit() -> RouteIndex:
        return RouteIndex(_corrected(routes, corrections, space), space, samples)

    if len(space.vectors) <= _MAX_TEXTS_WITHOUT_THREAD:
        return fit()
    return await anyio.to_thread.run_sync(fit, abandon_on_cancel=True)


def _corrected(routes: Sequence[Route], corrections: Corrections, space: Space) -> list[Route]:
    """Return the routes, with each correction as an example of one of them, and of no other."""
    by_agent: dict[str, list[int]] = {}
    for position, route in enumerate(routes):
        by_agent.setdefault(route.agent.name, []).append(position)
    gained: dict[int, list[str]] = {}
    for text, (agent, capability) in corrections.items():
        nearness = {
            position: float(space.cosines(text, routes[position].texts).max())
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
