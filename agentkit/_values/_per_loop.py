"""State that belongs to one asyncio event loop in one process."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from agentkit._values._errors import UsageError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")


class PerLoop(Generic[T]):
    """Holds one value, such as a connection, for each asyncio event loop.

    A forked child gets values of its own, even on a loop that it inherited. It also keeps its
    parent's values, since the garbage collector would otherwise close the parent's connections.

    Args:
        create: Makes a loop's value, when that loop first asks for it.
        library: The name of the library that needs asyncio, for the error on any other loop.
    """

    def __init__(self, create: Callable[[], T], *, library: str) -> None:
        from asyncio import get_running_loop  # A program on trio need not import asyncio.

        self._create = create
        self._library = library
        self._get_running_loop = get_running_loop
        self._values: dict[tuple[int, AbstractEventLoop], T] = {}

    def get(self) -> T:
        """Look up the running loop's value, or create it.

        Returns:
            The value.

        Raises:
            UsageError: No asyncio loop is running.
        """
        key = self._current_key()
        if key not in self._values:
            for process_id, loop in list(self._values):
                if process_id == key[0] and loop.is_closed():
                    self._values.pop((process_id, loop), None)
            self._values[key] = self._create()
        return self._values[key]

    def pop(self) -> T | None:
        """Remove the running loop's value.

        Returns:
            The value, or None if the loop has none.
        """
        return self._values.pop(self._current_key(), None) if self._values else None

    def _current_key(self) -> "tuple[int, AbstractEventLoop]":
        try:
            return os.getpid(), self._get_running_loop()
        except RuntimeError:
            raise UsageError(
                f"This store or bus runs on asyncio only, as {self._library} does. "
                "On trio, use sqlite:// or memory://."
            ) from None
