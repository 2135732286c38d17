"""Tools that are known only once a connection has been made."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager

from agentkit._tools._tool import Tool

ListTools = Callable[[], Awaitable[Sequence[Tool]]]


class ToolSource(ABC):
    """Something that provides tools over a connection, and that can be listed in `tools=`.

    A runtime connects when an agent that lists the source first gets a task, and all of its runs
    share that connection. It disconnects when it closes. A runtime that is not open disconnects
    as soon as no run is using the source.
    """

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[ListTools]:
        """Open one connection to the source.

        Returns:
            An async context manager that holds the connection. The same task enters and leaves it.
            Its value is an async function that returns the current tools. That function is called
            before each task, also on a resume, and should reconnect if the connection was lost. If
            it raises, a new task fails with that error, and a resumed run stays open.
        """
