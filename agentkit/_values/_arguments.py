"""Checks of users' arguments that the kernel and the plugins share."""

from inspect import signature

from agentkit._values._errors import UsageError


def check_count(value: object, what: str, *, minimum: int = 1) -> int:
    """Check that an argument is a whole number.

    Args:
        value: What the user gave.
        what: The argument's name, for the error message.
        minimum: The smallest number that is allowed.

    Returns:
        The number.

    Raises:
        UsageError: The value is not an `int`, or is less than `minimum`.
    """
    if type(value) is not int or value < minimum:
        raise UsageError(
            f"{what} must be a whole number of at least {minimum}, but got {value!r:.60}."
        )
    return value


def check_function(function: object, what: str, *parameters: str) -> None:
    """Check that a callback can be called, so that a mistake is reported where it is made.

    Args:
        function: What the user gave. If Python cannot read its signature, any callable passes.
        what: The argument's name, for the error message.
        *parameters: The names of the positional arguments that it will be called with.

    Raises:
        UsageError: It is not callable, or does not accept that many positional arguments.
    """
    call = f"({', '.join(parameters)})"
    if not callable(function):
        raise UsageError(f"{what} must be a function of {call}, but got {function!r:.60}.")
    try:
        declared = signature(function, follow_wrapped=False)
    except (ValueError, TypeError, NameError):  # It is a built-in, or has a deferred annotation.
        return
    try:
        declared.bind(*parameters)
    except TypeError:
        name = getattr(function, "__name__", None) or f"{function!r:.60}"
        raise UsageError(
            f"{what} is called with {call}, but {name} takes {declared}. Change its parameters."
        ) from None
