"""Runs many tasks, a bounded number at a time, and gives their results in order."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Self

import anyio
from anyio.abc import TaskGroup

from agentkit import Result, Task, UsageError
from agentkit.plugin import Signal

Tasks = Iterable[str | Task[Any]] | AsyncIterable[str | Task[Any]]
RunTask = Callable[[Any], Awaitable[Result[Any]]]


class _OrderedResults:
    """Begins tasks as its reader makes room, and iterates over their results."""

    def __init__(self, run: RunTask, limit: int, group: TaskGroup) -> None:
        self._run = run
        self._limit = limit
        self._group = group
        self._outcomes: dict[int, Result[Any] | Exception | None] = {}  # None marks the end.
        self._begun = self._read = 0
        self._arrival = Signal()
        self._room = Signal()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result[Any]:
        while self._read not in self._outcomes:
            await self._arrival.wait()
        if (outcome := self._outcomes[self._read]) is None:
            raise StopAsyncIteration
        del self._outcomes[self._read]
        self._read += 1
        self._room.notify()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def begin_all(self, tasks: Tasks) -> None:
        """Begin each task. If the source raises, the reader gets that after the earlier results."""
        try:
            if isinstance(tasks, AsyncIterable):
                async for task in tasks:
                    await self._begin(task)
            else:
                for task in tasks:
                    await self._begin(task)
        except Exception as error:
            self._put(self._begun, error)
            self._begun += 1
        self._put(self._begun, None)

    async def _begin(self, task: str | Task[Any]) -> None:
        self._group.start_soon(self._run_task, self._begun, task)
        self._begun += 1
        while self._begun - self._read >= self._limit:
            await self._room.wait()

    async def _run_task(self, position: int, task: str | Task[Any]) -> None:
        try:
            self._put(position, await self._run(task))
        except Exception as error:
            self._put(position, error)

    def _put(self, position: int, outcome: Result[Any] | Exception | None) -> None:
        self._outcomes[position] = outcome
        self._arrival.notify()


@asynccontextmanager
async def map_tasks(
    run: RunTask, tasks: Tasks, limit: int
) -> AsyncIterator[AsyncIterator[Result[Any]]]:
    """Implement `Coordinator.map`, which documents it."""
    if isinstance(tasks, str):
        raise UsageError(f"map() takes a collection of tasks. Write [{tasks!r:.60}].")
    if limit < 1:
        raise UsageError(f"The limit of map() must be at least 1, but got {limit!r}.")
    failure = None
    async with anyio.create_task_group() as group:
        results = _OrderedResults(run, limit, group)
        group.start_soon(results.begin_all, tasks)
        try:
            yield results
        except Exception as error:  # It is raised below, so that no exception group wraps it.
            failure = error
        group.cancel_scope.cancel()
    if failure is not None:
        raise failure
