"""A coordinator's settings, and the checks on the options of coordinators and workers."""

from dataclasses import dataclass
from inspect import iscoroutinefunction

from agentkit import UsageError
from agentkit.plugin import check_count, check_function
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
            check_function(allocation, "allocation=", "task", "bids")
        if strangers := [each for each in self.workers or () if not isinstance(each, str)]:
            raise UsageError(
                f"workers= takes the ids of the workers, but got {strangers[0]!r:.60}. "
                "A worker joins when it is started, so you usually need not list it."
            )
        if not (isinstance(self.attempts, int | float) and self.attempts > 0):
            raise UsageError(f"attempts must be a number above 0, but got {self.attempts!r:.60}.")
        if self.max_bidders is not None:
            check_count(self.max_bidders, "max_bidders")
        if not isinstance(self.wait_for_best, bool):
            raise UsageError(
                f"wait_for_best must be True or False, but got {self.wait_for_best!r:.60}. "
                "To limit the wait, give the task a timeout."
            )

    @property
    def patience(self) -> float:
        """The seconds to wait for an overdue answer before asking again, or asking others."""
        return max(self.bid_window, self.lease / 10)


def check_optional_function(function: object, what: str, *parameters: str) -> None:
    """Raise `UsageError` unless an option is None, or a function that takes these arguments."""
    if function is not None:
        check_function(function, what, *parameters)
