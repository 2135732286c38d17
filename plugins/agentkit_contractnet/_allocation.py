"""Which bid wins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from agentkit import Task, UsageError


@dataclass(frozen=True, slots=True)
class Bid:
    """A worker's offer. `load` is how many of this coordinator's tasks it has now."""

    worker: str
    value: float
    load: int


Allocation = (
    Literal["best-bid", "first-claim", "no-repeat", "least-loaded"]
    | Callable[[Task[Any], Sequence[Bid]], Bid | str]
)
ORDERS: Mapping[str, Callable[[Bid, int], Any]] = {  # of a bid, and when its worker last won
    "best-bid": lambda bid, won: (bid.value, bid.load, won, bid.worker),
    "first-claim": lambda bid, won: 0,
    "no-repeat": lambda bid, won: (won, bid.value, bid.worker),
    "least-loaded": lambda bid, won: (bid.load, bid.value, won, bid.worker),
}


def allocate(
    allocation: Allocation, task: Task[Any], bids: Sequence[Bid], last_won: Mapping[str, int]
) -> tuple[Bid, str]:
    """The winner among `bids`, which are in order of arrival, and why in one line."""
    if isinstance(allocation, str):
        order = ORDERS[allocation]
        winner = min(bids, key=lambda bid: order(bid, last_won.get(bid.worker, 0)))
    else:
        chosen = allocation(task, bids)
        if (found := next((bid for bid in bids if chosen in (bid, bid.worker)), None)) is None:
            raise UsageError(f"allocation= must return one of its bids, not {chosen!r:.60}.")
        winner = found
    rivals = [f"{bid.worker} ({bid.value:g})" for bid in bids[:6] if bid is not winner][:5]
    rule = allocation if isinstance(allocation, str) else "the allocation function"
    over = f" over {', '.join(rivals)}" if rivals else ", unopposed"
    return winner, f"{winner.worker} ({winner.value:g}) wins by {rule}{over}."
