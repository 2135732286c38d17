"""A coordinator's settings, and the checks on the options of coordinators and workers."""

from dataclasses import dataclass
from datetime import timedelta
from inspect import iscoroutinefunction, signature

from agentkit import UsageError
from agentkit_contractnet._allocation import SORT_KEYS, Allocation


@dataclass(frozen=True, slots=True, kw_only=True)
class AuctionConfig:
    """How a coordinator holds its auctions. `Coordinator` documents the fields."""

    allocation: Allocation
    bid_window: float
    lease: float
    attempts: int
    max_bidders: int | None
    wait_for_best: bool
    workers: frozenset[str] | None

    def __post_init__(self) -> None:
        allocation = self.allocation
        is_rule = isinstance(allocation, str) and allocation in SORT_KEYS
        if not is_rule and (not callable(allocation) or iscoroutinefunction(allocation)):
            raise UsageError(
                f"allocation must be a sync function or one of {', '.join(SORT_KEYS)}, "
                f"but got {allocation!r:.60}."
            )
        if not is_rule:
            check_function("allocation", allocation, "task", "bids")
        if strangers := [each for each in self.workers or () if not isinstance(each, str)]:
            raise UsageError(
                f"workers= takes the ids of the workers, but got {strangers[0]!r:.60}. "
                "A worker joins when it is started, so you usually need not list it."
            )
        if not _is_positive(self.attempts):
            raise UsageError(f"attempts must be a number above 0, but got {self.attempts!r:.60}.")
        limit = self.max_bidders
        if limit is not None and (type(limit) is not int or limit < 1):
            raise UsageError(
                f"max_bidders must be a whole number of at least 1, but got {limit!r:.60}. "
                "To ask every worker, leave it out."
            )
        if not isinstance(self.wait_for_best, bool):
            raise UsageError(
                f"wait_for_best must be True or False, but got {self.wait_for_best!r:.60}. "
                "To limit the wait, give the task a timeout."
            )

    @property
    def patience(self) -> float:
        """The seconds to wait for an overdue answer before asking again, or asking others."""
        return max(self.bid_window, self.lease / 10)


def positive_seconds(option: str, value: float | timedelta) -> float:
    """Return a duration in seconds, or raise `UsageError` if it is not a positive one."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not _is_positive(seconds):
        raise UsageError(
            f"{option} must be a number above 0, in seconds, or a positive timedelta, "
            f"but got {value!r:.60}."
        )
    return seconds


def check_function(option: str, function: object, *parameters: str) -> None:
    """Raise `UsageError` unless an option is None, or a function that takes these arguments."""
    if function is None:
        return
    if not callable(function):
        raise UsageError(f"{option}= takes a function, but got {function!r:.60}.")
    try:
        declared = signature(function, follow_wrapped=False)
    except (ValueError, TypeError, NameError):  # It is a built-in, or has a deferred annotation.
        return
    try:
        declared.bind(*parameters)
    except TypeError:
        raise UsageError(
            f"{option}= is called with ({', '.join(parameters)}), but the function that was given "
            f"takes {declared}. Change its parameters."
        ) from None


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0
