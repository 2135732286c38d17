"""Many tasks through one agent, a bounded number at a time."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Self

import anyio

from agentkit import Result, Task, UsageError
from agentkit.plugin import Signal

Tasks = Iterable[str | Task[Any]] | AsyncIterable[str | Task[Any]]


class _Results:
    def __init__(self) -> None:
        self.done: dict[int, Result[Any] | Exception | None] = {}  # None marks the end
        self.read = 0
        self.arrival, self.room = Signal(), Signal()

    def put(self, position: int, outcome: Result[Any] | Exception | None) -> None:
        self.done[position] = outcome
        self.arrival.notify()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result[Any]:
        while self.read not in self.done:
            await self.arrival.wait()
        if (outcome := self.done[self.read]) is None:
            raise StopAsyncIteration
        del self.done[self.read]
        self.read += 1
        self.room.notify()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@asynccontextmanager
async def mapped(
    run: Callable[[Any], Awaitable[Result[Any]]], tasks: Tasks, limit: int
) -> AsyncIterator[AsyncIterator[Result[Any]]]:
    if limit < 1 or isinstance(tasks, str):
        raise UsageError("map() takes a collection of tasks, and a limit of at least 1.")
    results, begun = _Results(), 0

    async def one(position: int, task: str | Task[Any]) -> None:
        try:
            results.put(position, await run(task))
        except Exception as error:
            results.put(position, error)

    async def begin(task: str | Task[Any]) -> None:
        nonlocal begun
        group.start_soon(one, begun, task)
        begun += 1
        while begun - results.read >= limit:
            await results.room.wait()

    async def feed() -> None:
        try:
            if isinstance(tasks, AsyncIterable):
                async for task in tasks:
                    await begin(task)
            else:
                for task in tasks:
                    await begin(task)
        except Exception as error:
            results.put(begun, error)
            results.put(begun + 1, None)
        else:
            results.put(begun, None)

    failure = None
    async with anyio.create_task_group() as group:
        group.start_soon(feed)
        try:
            yield results
        except Exception as error:  # raised below, so that no group wraps it
            failure = error
        group.cancel_scope.cancel()
    if failure is not None:
        raise failure
