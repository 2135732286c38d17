"""When a person is asked: confidence, and a threshold that follows how things have gone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from agentkit import UsageError
from agentkit_blackboard._memory._episodes import Outcome

Level = Literal["manual", "supervised", "auto", "auto_aggressive"]
_WEIGHTS = 0.5, 0.35, 0.15  # routing, past success, strictness of the schema
_NEWCOMER = 0.75
_LEARNING_RATE = 0.2
_EASE, _TIGHTEN, _MAX_DRIFT = 0.02, 0.05, 0.3
_RECENT_TASKS = 10


@dataclass(frozen=True, slots=True)
class Autonomy:
    """A level, and the confidence below which `auto` asks a person, before that adapts."""

    level: Level = "auto"
    threshold: float = 0.6

    def __post_init__(self) -> None:
        if self.level not in get_args(Level):
            raise UsageError(
                f"autonomy is one of {', '.join(get_args(Level))}, not {self.level!r}."
            )
        if not (isinstance(self.threshold, int | float) and 0 <= self.threshold <= 1):
            raise UsageError(f"threshold is a confidence from 0 to 1, not {self.threshold!r}.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Assessment:
    routing: float
    success: float
    strictness: float
    threshold: float

    @property
    def confidence(self) -> float:
        parts = self.routing, self.success, self.strictness
        return sum(weight * part for weight, part in zip(_WEIGHTS, parts, strict=True))

    def __str__(self) -> str:
        return (
            f"Confidence is {self.confidence:.2f}, against a threshold of {self.threshold:.2f} "
            f"(routing {self.routing:.2f}, past success {self.success:.2f}, "
            f"schema strictness {self.strictness:.2f})."
        )


class TrackRecord:
    """How a user's tasks have gone. It reads and changes the JSON data that it is given."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    @property
    def kill_rate(self) -> float:
        recent: list[str] = self._data.get("recent", [])
        return recent.count("killed") / len(recent) if recent else 0.0

    def assess(
        self, autonomy: Autonomy, agent: str, routing: float, schema: Mapping[str, Any] | None
    ) -> Assessment:
        return Assessment(
            routing=routing,
            success=self._data.get("success", {}).get(agent, _NEWCOMER),
            strictness=strictness(schema),
            threshold=min(1.0, max(0.0, autonomy.threshold + self._data.get("drift", 0.0))),
        )

    def add(self, agent: str, outcome: Outcome, answer: str | None) -> None:
        """`answer` is what a person did: approved, modified, rejected, corrected, or nothing."""
        data, good = self._data, outcome == "completed" and answer != "corrected"
        data["recent"] = [*data.get("recent", []), outcome][-_RECENT_TASKS:]
        if outcome != "rejected":
            rate = data.setdefault("success", {}).get(agent, _NEWCOMER)
            data["success"][agent] = rate + _LEARNING_RATE * (good - rate)
        if not good or answer == "modified":
            change = _TIGHTEN
        else:  # asking turned out to be needless, or a tightened threshold slowly relaxes
            change = -_EASE if answer == "approved" or data.get("drift", 0.0) > 0 else 0.0
        data["drift"] = min(_MAX_DRIFT, max(-_MAX_DRIFT, data.get("drift", 0.0) + change))


def strictness(schema: Mapping[str, Any] | None) -> float:
    """How much of a wrong answer the schema would catch, from 0 to 1."""
    if not schema:
        return 0.0
    if "enum" in schema or "const" in schema:
        return 1.0
    if not (fields := schema.get("properties")):
        return 0.5 if schema.keys() - {"type", "title", "description"} else 0.25
    required = sum(name in schema.get("required", ()) for name in fields) / len(fields)
    return 0.4 + 0.4 * required + 0.2 * (schema.get("additionalProperties") is False)
