"""Checks of what users pass in."""

from agentkit import UsageError


def check_count(option: str, value: int, minimum: int = 0) -> int:
    """Return a whole number, or raise `UsageError` if it is not one or is too small."""
    if type(value) is not int or value < minimum:
        raise UsageError(
            f"{option} must be a whole number of at least {minimum}, but got {value!r:.60}."
        )
    return value
