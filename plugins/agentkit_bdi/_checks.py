"""Checks of what users pass in, so that a mistake is reported where it is made."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from agentkit import UsageError
from agentkit.plugin import check_function, positive_seconds, suggest


def check_timeout(value: float | timedelta | None) -> float | None:
    """Return the timeout of a wait in seconds. It may be 0, which looks once, or None."""
    if value is None:
        return None
    return 0 if value in (0, timedelta(0)) else positive_seconds(value, "timeout")


def check_priority(value: object) -> float:
    if not isinstance(value, int | float) or value != value:
        raise UsageError(f"priority must be a number, but got {value!r:.60}.")
    return value


def check_options(given: Iterable[str], known: frozenset[str]) -> None:
    if unknown := set(given) - known:
        raise UsageError(f"There is no option {min(unknown)!r}. {suggest(min(unknown), known)}")


def accepts_arguments(function: Callable[..., Any], count: int) -> bool:
    """Return whether a function can be called with that many positional arguments."""
    try:
        check_function(function, "The function", *["argument"] * count)
    except UsageError:
        return False
    return True


def check_callback(function: Any, what: str, *parameters: str) -> None:
    """Refuse what cannot be called with these arguments, or would not run when it is called."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(
            f"{what} must return its result, but {_name_of(function)} uses `yield`, "
            "so its body would never run."
        )
    check_function(function, what, *parameters)


def check_sync_function(function: Any, what: str, *parameters: str) -> None:
    """Check a callback whose result is not awaited, such as a condition."""
    if inspect.iscoroutinefunction(function) or (
        callable(function) and inspect.iscoroutinefunction(type(function).__call__)
    ):
        raise UsageError(
            f"{what} must be a plain function, not async, but {_name_of(function)} is async. "
            "Do the waiting in a plan, and keep what it finds as a belief."
        )
    check_callback(function, what, *parameters)


def _name_of(function: object) -> str:
    return getattr(function, "__name__", None) or f"{function!r:.60}"


def warn_if_never_equal(given: object, stored: object, what: str) -> None:
    """Warn if JSON turned part of a value into something that looks alike and is not equal."""
    if (change := _find_lookalike(given, stored)) is None:
        return
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    kind, becomes = change
    warnings.warn(
        f"{what} holds {kind}, which is stored as {becomes}. It will never be equal to {kind} in "
        f"a comparison, so give {becomes} and compare it with {becomes}.",
        stacklevel=level,
    )


def _find_lookalike(given: Any, stored: Any) -> tuple[str, str] | None:
    if isinstance(given, tuple):
        return "a tuple", "a list"
    if isinstance(given, set | frozenset):
        return "a set", "a list"
    if isinstance(given, Mapping) and isinstance(stored, dict):
        if any(isinstance(key, int | float) for key in given):
            return "a key that is a number", "a string"
        pairs = zip(given.values(), stored.values(), strict=False)
    elif isinstance(given, list) and isinstance(stored, list):
        pairs = zip(given, stored, strict=False)
    else:
        return None
    return next(filter(None, (_find_lookalike(*pair) for pair in pairs)), None)
