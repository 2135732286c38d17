"""The observer's verdict, as a pure function of what it measures."""

import math
from dataclasses import dataclass, fields
from typing import Literal, get_args

from agentkit import AgentkitError, UsageError

Action = Literal["continue", "pause", "kill", "reset", "downgrade_model", "escalate_human"]


class TaskKilled(AgentkitError):
    """The observer stopped the task, because it made no progress. The message says how."""

    @property
    def safe_message(self) -> str:
        """The whole message, which quotes nothing that a model or a tool said."""
        return str(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """How a task stands, as the observer measures it.

    A tool call is *new* if this turn has had no call with the same tool, arguments and outcome.

    Attributes:
        budget_used: The share of the tightest budget that is spent.
        iterations: The turns that the two busiest agents have taken on the task. A turn counts as
            a third if none of that agent's other turns had the same outcome.
        steps: The task's model calls.
        repeats: How often the latest tool call has been made, with the same outcome, since the
            last new call.
        errors: The failures since the last new call that succeeded. Calls that were asked for
            together count as one. So does each entry of severity `"error"` or `"critical"`.
        kill_rate: The share of the user's last 10 tasks that were killed.
        confidence: The confidence that the task began with, less a tenth of it for each error.
        elapsed: The seconds since the task began or was resumed.
        idle: The seconds with no call in progress and no wait for a person, a timer or a signal.
        can_downgrade: Whether there is a cheaper tier of model to switch to.
        can_reset: Whether the task could start over without repeating an effect.
    """

    budget_used: float = 0.0
    iterations: int = 0
    steps: int = 0
    repeats: int = 0
    errors: int = 0
    kill_rate: float = 0.0
    confidence: float = 1.0
    elapsed: float = 0.0
    idle: float = 0.0
    can_downgrade: bool = True
    can_reset: bool = True


@dataclass(frozen=True, slots=True)
class Verdict:
    """What the observer decided.

    Args:
        action: One of `"continue"`, `"pause"`, `"kill"`, `"reset"`, `"downgrade_model"` and
            `"escalate_human"`.
        reason: Why. It is posted on the board, and is shown to a person who is asked.

    Raises:
        UsageError: The action is unknown.
    """

    action: Action
    reason: str = ""

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise UsageError(
                f"action must be one of {', '.join(get_args(Action))}, but got {self.action!r}."
            )


@dataclass(frozen=True, kw_only=True)
class Metacognition:
    """The observer, which stops work that makes no progress. `None` turns a limit off.

    `Metrics` says how each quantity is measured. For rules of your own, override `decide`.

    Args:
        max_iterations: Kill the task when agents have gone round for this many turns.
        max_repeats: Kill it when one call has had the same outcome this often, with nothing new.
        max_errors: Kill it after this many failures with no progress between them.
        reset_kill_rate: After such failures, start over instead, once, if at least this share of
            the user's last 10 tasks were killed.
        downgrade_at: Switch to a cheaper tier of model once this share of a budget is spent.
        min_confidence: Ask a person before the next tool call if confidence falls below this.
        max_idle: Ask a person after this many seconds in which nothing has happened.
        deadline: Kill the task after this many seconds. The time starts again at a resume.

    Raises:
        UsageError: A limit is neither a number above 0 nor None.
    """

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
                raise UsageError(
                    f"{field.name} must be a number{unit} above 0, or None, but got {limit!r}."
                )

    def decide(self, metrics: Metrics) -> Verdict:
        """Judge a task. This is called before each turn and each call, and on a timer.

        Args:
            metrics: How the task stands.

        Returns:
            The most serious verdict that the metrics call for.
        """
        if metrics.budget_used >= 1:
            return Verdict("kill", "The budget is spent.")
        if _reached(metrics.elapsed, self.deadline):
            return Verdict("kill", f"The deadline of {self.deadline:g} s has passed.")
        if _reached(metrics.iterations, self.max_iterations):
            return Verdict(
                "kill", f"Agents have taken {metrics.iterations} turns without finishing."
            )
        if _reached(metrics.errors, self.max_errors):
            spike = f"There were {metrics.errors} errors with no progress between them"
            if metrics.can_reset and _reached(metrics.kill_rate, self.reset_kill_rate):
                return Verdict(
                    "reset", f"{spike}, and {metrics.kill_rate:.0%} of tasks were killed."
                )
            return Verdict("kill", f"{spike}.")
        if _reached(metrics.repeats, self.max_repeats):
            return Verdict(
                "kill", f"One call was made {metrics.repeats} times, with the same outcome."
            )
        if metrics.can_downgrade and _reached(metrics.budget_used, self.downgrade_at):
            return Verdict("downgrade_model", f"{metrics.budget_used:.0%} of the budget is spent.")
        if _reached(metrics.idle, self.max_idle):
            return Verdict("pause", f"Nothing has happened for {metrics.idle:.0f} s.")
        if self.min_confidence is not None and metrics.confidence < self.min_confidence:
            return Verdict("escalate_human", f"Confidence has fallen to {metrics.confidence:.2f}.")
        return Verdict("continue")


def is_stuck(observer: Metacognition, metrics: Metrics) -> bool:
    """Return whether the current turn has reached a limit on its own errors or repeats."""
    has_errors = _reached(metrics.errors, observer.max_errors)
    return has_errors or _reached(metrics.repeats, observer.max_repeats)


def _reached(value: float, limit: float | None) -> bool:
    return limit is not None and value >= limit
