"""How a goal can end without being achieved.

AgentkitError
└── GoalFailed
    ├── NoPlan
    └── GoalDropped
"""

from collections.abc import Sequence

from agentkit import AgentkitError
from agentkit.plugin import safe_message

_HEAD, _TAIL = 500, 1500


class GoalFailed(AgentkitError):
    """No plan achieved `goal`. `causes` has a line for each plan that was skipped or that failed.

    The error of the last plan to fail is the `__cause__`.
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
        return self.summary


class NoPlan(GoalFailed):
    """No plan is for the goal, or none of them applies now."""


class GoalDropped(GoalFailed):
    """The goal was given up."""


def describe(error: BaseException) -> tuple[str, str]:
    """An error in one line: in full, and as far as an outside caller or a span may be told."""
    kind = type(error).__name__
    full = str(error) if isinstance(error, GoalFailed) else f"{kind}: {error}".removesuffix(": ")
    return shorten(full).rstrip("."), shorten(safe_message(error)).rstrip(".")


def shorten(text: str) -> str:
    """Keep the two ends of a chain of causes: where it surfaced, and where it began."""
    return text if len(text) <= _HEAD + _TAIL else f"{text[:_HEAD]} [...] {text[-_TAIL:]}"
