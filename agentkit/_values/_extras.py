"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any

from agentkit._values._errors import MissingExtra


def require(module: str, *, extra: str) -> Any:
    """Import `module`, or raise an error that names the extra which brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs the {extra!r} extra ({error.name} is not installed). "
            f"In a clone of agentkit, run: pip install '.[{extra}]'"
        ) from error
