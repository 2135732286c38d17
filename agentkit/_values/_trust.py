"""How far a value can be believed."""

from typing import Literal

Trust = Literal["untrusted", "verified", "trusted"]
TRUST_RANK: dict[str, int] = {"untrusted": 0, "verified": 1, "trusted": 2}


def lowest_trust(first: Trust, second: Trust) -> Trust:
    """The lower of two levels."""
    return first if TRUST_RANK[first] <= TRUST_RANK[second] else second
