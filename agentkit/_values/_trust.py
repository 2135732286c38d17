"""How far a value can be believed."""

from typing import Literal

Trust = Literal["untrusted", "verified", "trusted"]
RANK: dict[str, int] = {"untrusted": 0, "verified": 1, "trusted": 2}


def lowest_trust(first: Trust, second: Trust) -> Trust:
    """The lower of two levels."""
    return first if RANK[first] <= RANK[second] else second
