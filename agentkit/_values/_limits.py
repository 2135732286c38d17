"""Limits that all processes on a store share: queues and rate limits."""

from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Literal

from agentkit._values._arguments import check_count
from agentkit._values._durations import check_duration
from agentkit._values._errors import UsageError
from agentkit._values._json import to_data

MAX_NAME_LENGTH = 200


@dataclass(frozen=True, slots=True)
class Queue:
    """Limits how many runs go on at once, in all processes together. See `Runtime.submit`.

    Runs begin in the order of submission. A paused run gives up its place, and when it wakes it
    goes ahead of the runs that have not begun.

    Args:
        name: Identifies the queue in the store.
        concurrency: How many of its runs may be running at once.
        per: With `"tenant_id"` or `"user_id"`, each tenant or user has a queue of its own, so
            that one's backlog does not delay another.

    Raises:
        UsageError: An argument is not valid.
    """

    name: str
    _: KW_ONLY
    concurrency: int
    per: Literal["tenant_id", "user_id"] | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "A queue's name")
        check_count(self.concurrency, "concurrency")
        if self.per not in (None, "tenant_id", "user_id"):
            raise UsageError(f"per must be None, 'tenant_id' or 'user_id', but got {self.per!r}.")


@dataclass(frozen=True, slots=True)
class RateLimit:
    """Limits how often tools or models are called, in all processes on a store together.

    A call that would exceed the limit waits for its turn. That does not pause its run, and does
    not count towards the run's timeout.

    Args:
        name: Identifies the limit in the store. Tools and models that use one name share it.
        calls: The most calls that may begin in any period of `per` seconds.
        per: The length of that period, in seconds or as a `timedelta`.

    Raises:
        UsageError: An argument is not valid.
    """

    name: str
    _: KW_ONLY
    calls: int
    per: float | timedelta

    def __post_init__(self) -> None:
        check_name(self.name, "A rate limit's name")
        check_count(self.calls, "calls")
        check_duration(self.per, "per", may_be_zero=False)


def check_name(value: object, what: str) -> None:
    """Raise `UsageError` unless the value is a short string that can be stored."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME_LENGTH:
        raise UsageError(
            f"{what} must be a string of 1 to {MAX_NAME_LENGTH} characters, but got {value!r:.60}."
        )
    to_data(value)
