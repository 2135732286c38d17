"""Durations, which callers may give in seconds or as a `timedelta`."""

from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")


def in_seconds(duration: T | timedelta) -> T | float:
    """Convert a `timedelta` to seconds, and return any other value unchanged."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration
