"""A lock for objects that several event loops may use in turn."""

from agentkit.plugin import Signal


class Lock:
    """An async lock that is not tied to an event loop, and never yields when it is free."""

    __slots__ = ("_released",)

    def __init__(self) -> None:
        self._released: Signal | None = None

    async def __aenter__(self) -> None:
        while self._released is not None:
            await self._released.wait()
        self._released = Signal()

    async def __aexit__(self, *_: object) -> None:
        released, self._released = self._released, None
        if released is not None:
            released.notify()
