"""The answer that a router gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Candidate:
    """An agent that a task could go to.

    Attributes:
        agent: The agent's name.
        capability: The name of its capability that fits best, or None if it declares none.
        score: How well it fits, from 0 to 1. A request that fits no agent scores under 0.5.
        cost: The cost that the capability declares.
    """

    agent: str
    capability: str | None
    score: float
    cost: float


@dataclass(frozen=True, slots=True, kw_only=True)
class RouteDecision:
    """Where a task should go.

    Attributes:
        agent: The name of the chosen agent, or None if the router abstains.
        capability: The capability that matched. It is None if the router abstains, or if the agent
            was chosen by its description.
        confidence: The score of the first candidate, or 0 if there is none.
        threshold: The lowest score that the router would have accepted.
        reason: One line that explains the decision. It never quotes the prompt.
        candidates: The nearest agents, best first, whether or not one was chosen.
    """

    agent: str | None
    capability: str | None
    confidence: float
    threshold: float
    reason: str
    candidates: tuple[Candidate, ...]


def dump_route(route: RouteDecision) -> dict[str, Any]:
    data = {name: getattr(route, name) for name in RouteDecision.__slots__}
    data["candidates"] = [
        {name: getattr(each, name) for name in Candidate.__slots__} for each in route.candidates
    ]
    return data


def load_route(data: Mapping[str, Any]) -> RouteDecision:
    candidates = tuple(Candidate(**each) for each in data["candidates"])
    return RouteDecision(**{**data, "candidates": candidates})
