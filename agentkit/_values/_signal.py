"""Waiting for a change, at no cost while nobody waits."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

import anyio
from anyio.lowlevel import EventLoopToken, current_token

T = TypeVar("T")
Event = asyncio.Event | anyio.Event


def new_event() -> Event:
    """An event to wait on at once. On asyncio, anyio's wrapper would double what a wait costs."""
    try:
        return asyncio.Event() if asyncio.current_task() else anyio.Event()
    except RuntimeError:  # trio
        return anyio.Event()


class Tokens:
    """anyio's `current_token`, which is slow, asked once for an asyncio loop."""

    __slots__ = ("_last",)

    def __init__(self) -> None:
        self._last: EventLoopToken | None = None

    def current(self) -> EventLoopToken:
        token = self._last
        if token is None or token.native_token is not asyncio._get_running_loop():
            token = self._last = current_token()
        return token


def shielded() -> anyio.CancelScope:
    """`CancelScope(shield=True)`, which anyio would initialise twice."""
    return anyio.move_on_after(None, shield=True)


class Signal:
    """Wakes whoever waits now. Unlike an event, it can be used again, and on any event loop."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = new_event()
        await self._event.wait()


class UnboundedQueue(Generic[T]):
    """An unbounded queue whose writer never waits."""

    __slots__ = ("_arrival", "items")

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self._arrival = Signal()

    def put(self, item: T) -> None:
        self.items.append(item)
        self._arrival.notify()

    async def get(self) -> T:
        while not self.items:
            await self._arrival.wait()
        return self.items.popleft()
