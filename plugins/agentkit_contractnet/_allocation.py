"""The rules that decide which bid wins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from agentkit import Task, UsageError

_RIVALS_IN_A_REASON = 5


@dataclass(frozen=True, slots=True)
class Bid:
    """A worker's offer to do a task. An `allocation` function chooses among these.

    Attributes:
        worker: The worker's id.
        value: The number that the worker's `bid` function returned.
        load: How many of this coordinator's tasks the worker has now, including any that are
            waiting for it.
    """

    worker: str
    value: float
    load: int


Allocation = (
    Literal["best-bid", "first-claim", "no-repeat", "least-loaded"]
    | Callable[[Task[Any], Sequence[Bid]], Bid | str]
)

SORT_KEYS: Mapping[str, Callable[[Bid, int], Any]] = {
    "best-bid": lambda bid, last_won: (bid.value, bid.load, last_won, bid.worker),
    "first-claim": lambda bid, last_won: 0,
    "no-repeat": lambda bid, last_won: (last_won, bid.value, bid.worker),
    "least-loaded": lambda bid, last_won: (bid.load, bid.value, last_won, bid.worker),
}
"""For each built-in rule, the key by which the lowest bid wins."""


def allocate(
    allocation: Allocation, task: Task[Any], bids: Sequence[Bid], last_won: Callable[[str], int]
) -> tuple[Bid, str]:
    """Return the winning bid, and a sentence that says why it won.

    Args:
        allocation: The rule.
        task: The task that is being auctioned.
        bids: The bids, in order of arrival.
        last_won: Returns a number for a worker, which is higher if it has won more recently.

    Raises:
        UsageError: An allocation function returned something other than one of the bids.
    """
    if isinstance(allocation, str):
        rule: str = allocation
        sort_key = SORT_KEYS[allocation]
        winner = min(bids, key=lambda bid: sort_key(bid, last_won(bid.worker)))
    else:
        rule, winner = "the allocation function", _find_bid(allocation(task, bids), bids)
    rivals = [bid for bid in bids if bid is not winner][:_RIVALS_IN_A_REASON]
    ending = f" over {', '.join(map(_describe, rivals))}" if rivals else ", unopposed"
    return winner, f"{_describe(winner)} wins by {rule}{ending}."


def _find_bid(chosen: object, bids: Sequence[Bid]) -> Bid:
    for bid in bids:
        if chosen in (bid, bid.worker):
            return bid
    raise UsageError(
        "The allocation function must return one of the bids that it was given, or the id of "
        f"that bid's worker, but it returned {chosen!r:.60}."
    )


def _describe(bid: Bid) -> str:
    return f"{bid.worker} ({bid.value:g})"
