"""The errors with which a goal ends when it is not achieved.

Errors are stored under the name of their module and class, so these must stay in this file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentkit import AgentkitError, HandedBack, LimitExceeded
from agentkit.plugin import safe_message

ENDS_THE_TASK = (LimitExceeded, HandedBack)
"""After one of these errors, no clean-up runs and no other plan is tried."""
_KEPT_AT_START, _KEPT_AT_END = 500, 1500


class GoalFailed(AgentkitError):
    """No plan achieved a goal. The error of the last plan that failed is the `__cause__`.

    Args:
        message: What went wrong, in full.
        goal: The name of the goal.
        causes: One line for each plan that was skipped or that failed.
        summary: The message without the text of arbitrary exceptions, which may hold secrets.
    """

    def __init__(
        self, message: str, *, goal: str = "", causes: Sequence[str] = (), summary: str = ""
    ) -> None:
        super().__init__(message)
        self.goal = goal
        self.causes = list(causes)
        self.summary = summary or message

    @property
    def safe_message(self) -> str:
        """What a model or an outside caller may be told, which is `summary`."""
        return self.summary


class NoPlan(GoalFailed):
    """The agent has no plan for the goal, or none of the goal's plans applies now."""


class GoalDropped(GoalFailed):
    """The goal was given up with `GoalQueue.drop`."""


class Interrupted(GoalDropped):
    """A plan was cut short. A replay would not be cut at the same place, so it reads `note`.

    The note has `kind`, which is "dropped", "lost", "late" or "timeout", and `why`. Its `below`
    lists the plans of sub-goals that were cut short too and have a clean-up, innermost first.
    """

    def __init__(self, note: dict[str, Any]) -> None:
        super().__init__(note["why"])
        self._note = note

    @property
    def note(self) -> dict[str, Any]:
        return self._note


@dataclass(frozen=True, slots=True)
class Failure:
    """What an explanation says of an error. The error's traceback would keep its run in memory."""

    text: str
    safe_text: str
    goal: str | None
    """The name of the goal that failed, if the error says that one did."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        try:
            text, safe_text = describe(error), describe_safely(error)
        except Exception:  # An error that cannot be printed must not stop the next plan.
            text = safe_text = type(error).__name__
        return cls(text, safe_text, error.goal if isinstance(error, GoalFailed) else None)


def describe(error: BaseException) -> str:
    """Describe an error in one line."""
    kind = type(error).__name__
    text = str(error) if isinstance(error, GoalFailed) else f"{kind}: {error}".removesuffix(": ")
    return shorten(text).rstrip(".")


def describe_safely(error: BaseException) -> str:
    """Describe an error in one line that an outside caller or a span may be given."""
    return shorten(safe_message(error)).rstrip(".")


def shorten(text: str) -> str:
    """Keep both ends of a long chain of causes, which say where it surfaced and where it began."""
    if len(text) <= _KEPT_AT_START + _KEPT_AT_END:
        return text
    return f"{text[:_KEPT_AT_START]} [...] {text[-_KEPT_AT_END:]}"
