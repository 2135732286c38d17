"""The observer's judgement, as a pure function of what it measures."""

import math
from dataclasses import dataclass, fields
from typing import Literal, get_args

from agentkit import AgentkitError, UsageError

Action = Literal["continue", "pause", "kill", "reset", "downgrade_model", "escalate_human"]


class TaskKilled(AgentkitError):
    """The observer stopped the task."""

    @property
    def safe_message(self) -> str:
        return str(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """How a task stands. Counts of calls are those of the agent that is at work."""

    budget_used: float = 0.0
    """The spent fraction of the tightest budget."""
    iterations: int = 0
    """The turns that agents have already taken on the task."""
    steps: int = 0
    """The task's model calls."""
    repeats: int = 0
    """How many of the last 20 tool calls had the newest one's tool, arguments and outcome."""
    errors: int = 0
    """How many of the last 10 tool calls failed or were denied."""
    kill_rate: float = 0.0
    """The fraction of the user's last 10 tasks that were killed."""
    confidence: float = 1.0
    """The confidence that the task began with, less a tenth of it for each of `errors`."""
    elapsed: float = 0.0
    """Seconds since the task began or was resumed."""
    idle: float = 0.0
    """Seconds with no call in flight and no wait for a person."""
    can_downgrade: bool = True
    can_reset: bool = True


@dataclass(frozen=True, slots=True)
class Verdict:
    """What the observer decided, and why."""

    action: Action
    reason: str = ""

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise UsageError(f"An action is one of {get_args(Action)}, not {self.action!r}.")


@dataclass(frozen=True, kw_only=True)
class Metacognition:
    """Limits on a running task, of which `None` turns one off. Override `decide` for your own."""

    max_iterations: int | None = 10
    max_repeats: int | None = 8
    max_errors: int | None = 6
    reset_kill_rate: float | None = 0.5
    downgrade_at: float | None = 0.75
    min_confidence: float | None = 0.3
    max_idle: float | None = 30.0
    deadline: float | None = None

    def __post_init__(self) -> None:
        for field in fields(Metacognition):
            limit = getattr(self, field.name)
            if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
                unit = " of seconds" if field.name in ("max_idle", "deadline") else ""
                raise UsageError(f"{field.name} is a number{unit} above 0, or None, not {limit!r}.")

    def decide(self, metrics: Metrics) -> Verdict:
        """The gravest thing that the metrics call for."""
        m = metrics
        if m.budget_used >= 1:
            return Verdict("kill", "The budget is spent.")
        if _reached(m.elapsed, self.deadline):
            return Verdict("kill", f"The deadline of {self.deadline:g} s has passed.")
        if _reached(m.iterations, self.max_iterations):
            return Verdict("kill", f"Agents have taken {m.iterations} turns without finishing.")
        if _reached(m.errors, self.max_errors):
            spike = f"{m.errors} of the latest tool calls failed"
            if m.can_reset and _reached(m.kill_rate, self.reset_kill_rate):
                return Verdict("reset", f"{spike}, and {m.kill_rate:.0%} of tasks were killed.")
            return Verdict("kill", f"{spike}.")
        if _reached(m.repeats, self.max_repeats):
            return Verdict("kill", f"One call was made {m.repeats} times, with the same outcome.")
        if m.can_downgrade and _reached(m.budget_used, self.downgrade_at):
            return Verdict("downgrade_model", f"{m.budget_used:.0%} of the budget is spent.")
        if _reached(m.idle, self.max_idle):
            return Verdict("pause", f"Nothing has happened for {m.idle:.0f} s.")
        if self.min_confidence is not None and m.confidence < self.min_confidence:
            return Verdict("escalate_human", f"Confidence has fallen to {m.confidence:.2f}.")
        return Verdict("continue")


def _reached(value: float, limit: float | None) -> bool:
    return limit is not None and value >= limit
