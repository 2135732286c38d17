"""Decides when to ask a person, from a confidence and a threshold that adapts to past tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from agentkit import UsageError
from agentkit_blackboard._memory._episodes import Outcome
from agentkit_blackboard._routing import Candidate

Level = Literal["manual", "supervised", "auto", "auto_aggressive"]
Feedback = Literal["approved", "modified", "rejected", "corrected"]
"""What a person did when asked about a task. `corrected` means that they changed its answer."""

_ROUTING_WEIGHT, _SUCCESS_WEIGHT, _STRICTNESS_WEIGHT = 0.5, 0.35, 0.15
_INITIAL_SUCCESS_RATE = 0.75
_LEARNING_RATE = 0.2
_THRESHOLD_FALL, _THRESHOLD_RISE, _MAX_DRIFT = 0.02, 0.05, 0.3
_RECENT_TASKS = 10
# A route is certain by its score and by its lead over the next agent. These were fitted to the
# scores of right and wrong routes, of which few exceed 0.7.
_ROUTING_LINE = 0.5
_CERTAINTY_AT_LINE = 0.6
_CERTAINTY_SLOPE = 1.5


@dataclass(frozen=True, slots=True)
class Autonomy:
    """How much an orchestrator does without asking a person.

    Args:
        level: `"manual"` asks before a task is given out, before every tool call, and before the
            answer is released. `"supervised"` asks only about the task and the answer. `"auto"`
            asks about a task when confidence is under the threshold. `"auto_aggressive"` never
            asks, though a tool's own approval still applies.
        threshold: The confidence, from 0 to 1, under which `"auto"` asks. It adapts to each user.

    Raises:
        UsageError: The level is unknown, or the threshold is not between 0 and 1.
    """

    level: Level = "auto"
    threshold: float = 0.6

    def __post_init__(self) -> None:
        if self.level not in get_args(Level):
            raise UsageError(
                f"autonomy must be one of {', '.join(get_args(Level))}, but got {self.level!r}."
            )
        if not (isinstance(self.threshold, int | float) and 0 <= self.threshold <= 1):
            raise UsageError(f"threshold must be a number from 0 to 1, but got {self.threshold!r}.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Assessment:
    """The confidence that an agent will do a task well, and its parts."""

    routing: float
    success: float
    strictness: float
    threshold: float

    @property
    def confidence(self) -> float:
        return (
            _ROUTING_WEIGHT * self.routing
            + _SUCCESS_WEIGHT * self.success
            + _STRICTNESS_WEIGHT * self.strictness
        )

    def __str__(self) -> str:
        return (
            f"Confidence is {self.confidence:.2f}, against a threshold of {self.threshold:.2f} "
            f"(routing {self.routing:.2f}, past success {self.success:.2f}, "
            f"schema strictness {self.strictness:.2f})."
        )


class TrackRecord:
    """How a user's tasks have gone. It reads and updates the JSON data that it is given."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    @property
    def kill_rate(self) -> float:
        recent: list[str] = self._data.get("recent", [])
        return recent.count("killed") / len(recent) if recent else 0.0

    def assess(
        self, autonomy: Autonomy, agent: str, certainty: float, schema: Mapping[str, Any] | None
    ) -> Assessment:
        return Assessment(
            routing=certainty,
            success=self._data.get("success", {}).get(agent, _INITIAL_SUCCESS_RATE),
            strictness=_strictness(schema),
            threshold=min(1.0, max(0.0, autonomy.threshold + self._data.get("drift", 0.0))),
        )

    def add(self, agent: str, outcome: Outcome, feedback: Feedback | None) -> None:
        data, succeeded = self._data, outcome == "completed" and feedback != "corrected"
        data["recent"] = [*data.get("recent", []), outcome][-_RECENT_TASKS:]
        if outcome != "rejected":
            rate = data.setdefault("success", {}).get(agent, _INITIAL_SUCCESS_RATE)
            data["success"][agent] = rate + _LEARNING_RATE * (succeeded - rate)
        drift = data.get("drift", 0.0)
        if not succeeded or feedback == "modified":
            drift += _THRESHOLD_RISE
        elif feedback == "approved" or drift > 0:
            # Either the question was needless, or a raised threshold is slowly coming back down.
            drift -= _THRESHOLD_FALL
        data["drift"] = min(_MAX_DRIFT, max(-_MAX_DRIFT, drift))


def route_certainty(candidates: Sequence[Candidate]) -> float:
    """Return how certain it is that the first candidate is the right agent, from 0 to 1."""
    score = candidates[0].score
    if score < _ROUTING_LINE:
        return score
    runner_up = candidates[1].score if len(candidates) > 1 else 0.0
    evidence = (score - _ROUTING_LINE) + max(0.0, score - runner_up)
    return min(1.0, _CERTAINTY_AT_LINE + _CERTAINTY_SLOPE * evidence)


def _strictness(schema: Mapping[str, Any] | None) -> float:
    """Estimate how much of a wrong answer the schema would catch, from 0 to 1."""
    if not schema:
        return 0.0
    if "enum" in schema or "const" in schema:
        return 1.0
    if not (fields := schema.get("properties")):
        return 0.5 if schema.keys() - {"type", "title", "description"} else 0.25
    required = sum(name in schema.get("required", ()) for name in fields) / len(fields)
    return 0.4 + 0.4 * required + 0.2 * (schema.get("additionalProperties") is False)
