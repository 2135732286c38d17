"""Durations, which callers may give in seconds or as a `timedelta`, and moments."""

import math
from datetime import datetime, timedelta
from sys import float_info
from typing import TypeVar

from agentkit._values._errors import UsageError

T = TypeVar("T")


def in_seconds(duration: T | timedelta) -> T | float:
    """Convert a `timedelta` to seconds, and return any other value unchanged."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def positive_seconds(duration: object, what: str) -> float:
    """Check an argument such as a timeout or an interval, and convert it to seconds.

    Args:
        duration: What the user gave: a number of seconds, which may be infinite, or a `timedelta`.
        what: The argument's name, for the error message.

    Returns:
        The number of seconds.

    Raises:
        UsageError: The value is not a duration, or is not above 0.
    """
    seconds = in_seconds(duration)
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise UsageError(
            f"{what} must be a number of seconds above 0, or such a timedelta, "
            f"but got {duration!r:.60}."
        )
    return seconds


def check_duration(duration: object, what: str, *, may_be_zero: bool = True) -> float:
    """Return a duration in seconds, or raise `UsageError` if it is negative or not finite."""
    seconds = in_seconds(duration)
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if is_number and 0 <= seconds <= float_info.max and (seconds or may_be_zero):  # type: ignore[operator]
        return float(seconds)  # type: ignore[arg-type]
    least = "from 0 up" if may_be_zero else "above 0"
    raise UsageError(
        f"{what} must be a number of seconds {least}, or such a timedelta, but got {duration!r}."
    )


def check_moment(moment: object, what: str) -> float:
    """Return a moment in seconds since the epoch, or raise `UsageError` if it is ambiguous."""
    if isinstance(moment, datetime):
        if moment.utcoffset() is None:
            raise UsageError(
                f"{what} needs a datetime with a time zone, but got {moment!r}. "
                "Give it one, for example with tzinfo=datetime.UTC."
            )
        return moment.timestamp()
    if isinstance(moment, int | float) and math.isfinite(moment):
        return moment
    raise UsageError(f"{what} must be a datetime or seconds since the epoch, but got {moment!r}.")
