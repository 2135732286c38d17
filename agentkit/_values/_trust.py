"""Trust levels, which say how far the source of a value can be believed."""

from typing import Literal

Trust = Literal["untrusted", "verified", "trusted"]
"""How far the source of a value can be believed, from lowest to highest.

A run's trust is the lowest of everything that it has read.
"""
TRUST_RANK: dict[str, int] = {"untrusted": 0, "verified": 1, "trusted": 2}


def lowest_trust(first: Trust, second: Trust) -> Trust:
    """Return the lower of two trust levels.

    Args:
        first: A trust level. From lowest to highest, they are untrusted, verified and trusted.
        second: Another trust level.
    """
    return first if TRUST_RANK[first] <= TRUST_RANK[second] else second
