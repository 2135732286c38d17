"""Checks of what users pass in, so that a mistake is reported where it is made."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from agentkit import UsageError
from agentkit.plugin import suggest


def check_duration(value: object, what: str) -> float:
    """Return a positive duration in seconds. `what` names it in the error."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise UsageError(
            f"{what} must be a number of seconds above 0 or a timedelta, but got {value!r:.60}."
        )
    return seconds


def check_timeout(value: float | timedelta | None) -> float | None:
    """Return the timeout of a wait in seconds. It may be 0, which looks once, or None."""
    if value is None:
        return None
    return 0 if value in (0, timedelta(0)) else check_duration(value, "timeout")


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
        signature = inspect.signature(function, follow_wrapped=False)
    except (ValueError, TypeError, NameError):  # It is a built-in, or has a deferred annotation.
        return True
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def check_function(function: Any, what: str, *parameters: str) -> None:
    """Refuse what cannot be called with these arguments, or would not run when it is called."""
    call = f"({', '.join(parameters)})"
    if not callable(function):
        raise UsageError(f"{what} must be a function of {call}, but got {function!r:.60}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(
            f"{what} must return its result, but {_name_of(function)} uses `yield`, "
            "so its body would never run."
        )
    if not accepts_arguments(function, len(parameters)):
        signature = inspect.signature(function, follow_wrapped=False)
        raise UsageError(
            f"{what} is called with {call}, but {_name_of(function)} takes {signature}. "
            "Change its parameters."
        )


def check_sync_function(function: Any, what: str, *parameters: str) -> None:
    """`check_function`, for a function whose result is not awaited, such as a condition."""
    if inspect.iscoroutinefunction(function) or (
        callable(function) and inspect.iscoroutinefunction(type(function).__call__)
    ):
        raise UsageError(
            f"{what} must be a plain function, not async, but {_name_of(function)} is async. "
            "Do the waiting in a plan, and keep what it finds as a belief."
        )
    check_function(function, what, *parameters)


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
