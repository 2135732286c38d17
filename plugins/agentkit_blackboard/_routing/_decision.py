"""What a router answers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Candidate:
    """An agent, with the capability of it that fits best. `score` runs from 0 to 1."""

    agent: str
    capability: str | None
    score: float
    cost: float


@dataclass(frozen=True, slots=True, kw_only=True)
class RouteDecision:
    """Where a task should go. `agent` is None when the router abstains."""

    agent: str | None
    capability: str | None
    """None also when the agent was chosen on its description."""
    confidence: float
    """The score of the first candidate, or 0 if there is none."""
    threshold: float
    reason: str
    """One line of names and scores. It never quotes the prompt."""
    candidates: tuple[Candidate, ...]
    """The nearest agents, best first, whether or not one was chosen."""

    def _to_data(self) -> dict[str, Any]:
        return {**asdict(self), "candidates": [asdict(each) for each in self.candidates]}

    @staticmethod
    def _from_data(data: Mapping[str, Any]) -> "RouteDecision":
        candidates = tuple(Candidate(**each) for each in data["candidates"])
        return RouteDecision(**{**data, "candidates": candidates})
