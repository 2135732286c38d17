"""State that belongs to one event loop in one process."""

import asyncio
import os
from collections.abc import Callable
from typing import Generic, TypeVar

from agentkit import UsageError

T = TypeVar("T")


class PerLoop(Generic[T]):
    """Holds one value for each event loop, and creates it on first use.

    A forked child gets values of its own, even on a loop that it inherited. It also keeps its
    parent's values, since the garbage collector would otherwise close the parent's connections.
    """

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._values: dict[tuple[int, asyncio.AbstractEventLoop], T] = {}

    def get(self) -> T:
        """Return the running loop's value."""
        key = _current_key()
        if key not in self._values:
            for process_id, loop in list(self._values):
                if process_id == key[0] and loop.is_closed():
                    self._values.pop((process_id, loop), None)
            self._values[key] = self._create()
        return self._values[key]

    def pop(self) -> T | None:
        """Remove and return the running loop's value, if it has one."""
        return self._values.pop(_current_key(), None) if self._values else None


def _current_key() -> tuple[int, asyncio.AbstractEventLoop]:
    try:
        return os.getpid(), asyncio.get_running_loop()
    except RuntimeError:
        raise UsageError(
            "The Redis store and bus run on asyncio only, as redis-py does. "
            "On trio, use sqlite:// or memory://."
        ) from None
