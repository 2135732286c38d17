"""How often a tool is tried."""

import math
from dataclasses import dataclass
from datetime import timedelta

from agentkit._values._arguments import check_count
from agentkit._values._durations import check_duration, in_seconds
from agentkit._values._errors import (
    LimitExceeded,
    PolicyDenied,
    ToolCrashed,
    UsageError,
)

_LONGEST_DELAY = 86_400.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry:
    """Says when a failed tool call is tried again: `@tool(retry=Retry(on=ConnectionError))`.

    All attempts share one approval and one idempotency key. The delay between them is a durable
    sleep, so a long one pauses the run.

    Args:
        attempts: The most times to call the tool, including the first.
        delay: How long to wait before the second attempt.
        backoff: Each later delay is this many times the one before, up to one day.
        on: The error class or classes after which it is safe to call the tool again. It is
            required unless the tool is idempotent, where the default is any error other than a
            `PolicyDenied` or a `LimitExceeded`.

    Raises:
        UsageError: An argument is not valid.
    """

    attempts: int = 3
    delay: float | timedelta = 1.0
    backoff: float = 2.0
    on: type[Exception] | tuple[type[Exception], ...] | None = None

    def __post_init__(self) -> None:
        check_count(self.attempts, "attempts")
        check_duration(self.delay, "delay")
        if not (isinstance(self.backoff, int | float) and 1 <= self.backoff < math.inf):
            raise UsageError(f"backoff must be a number from 1 up, but got {self.backoff!r}.")
        kinds = self.on if isinstance(self.on, tuple) else (self.on,)
        are_errors = all(isinstance(each, type) and issubclass(each, Exception) for each in kinds)
        if self.on is not None and not (kinds and are_errors):
            raise UsageError(
                f"on must be an exception class or a tuple of them, but got {self.on!r:.60}."
            )


def is_retried(retry: Retry | None, error: Exception) -> bool:
    """Return whether a tool's `retry` names an error that its function raised."""
    if retry is None:
        return False
    if retry.on is None:
        return not isinstance(error, PolicyDenied | LimitExceeded)
    return isinstance(error.__cause__ if isinstance(error, ToolCrashed) else error, retry.on)


def delay_after(retry: Retry, failures: int) -> float:
    """Return how many seconds to wait after this many failed attempts."""
    delay = in_seconds(retry.delay)
    for _ in range(1, failures):
        delay = max(delay, min(delay * retry.backoff, _LONGEST_DELAY))
    return delay
