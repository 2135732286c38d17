"""Lets a goal's own limits outrank the default timeout of a run that a caller begins.

The kernel fixes a run's timeout when the run begins, and it then cannot be stopped or extended. So
when nobody has chosen a timeout, the run gets none, and the agent applies the default itself.
"""

from collections.abc import AsyncIterator, Generator
from contextlib import AbstractAsyncContextManager
from dataclasses import fields
from typing import Any, TypeVar, Unpack, overload

from agentkit import AgentOptions, BaseAgent, Event, Result, RunOptions, Task

T = TypeVar("T")


class UntimedTask(Task[Any]):
    """A task whose run has no timeout, because the agent is to apply its default."""

    __slots__ = ()


class AppliesOwnTimeout(BaseAgent[Any]):
    """An agent that applies its default timeout itself."""

    def __init__(self, name: str, **options: Unpack[AgentOptions]) -> None:
        is_chosen = "timeout" in options or hasattr(self, "timeout")
        super().__init__(name, **options)
        self._default_timeout = None if is_chosen else self.timeout

    @property
    def _has_default_timeout(self) -> bool:
        # A timeout that is set later is another object, even if it is the same number.
        return self.timeout is not None and self.timeout is self._default_timeout

    def _can_apply_timeout(self) -> bool:
        """Return whether all of the agent's work on a task is covered by its own time limit."""
        raise NotImplementedError

    def _untimed(
        self, task: str | Task[Any], options: RunOptions
    ) -> tuple[str | Task[Any], RunOptions]:
        if "timeout" in options or not (self._has_default_timeout and self._can_apply_timeout()):
            return task, options
        if isinstance(task, str):
            task = UntimedTask(task)
        elif type(task) is Task:
            task = UntimedTask(**{field.name: getattr(task, field.name) for field in fields(task)})
        else:
            return task, options
        return task, {**options, "timeout": None}

    @overload
    async def run(self, task: str, **options: Unpack[RunOptions]) -> Result[Any]: ...
    @overload
    async def run(self, task: Task[T], **options: Unpack[RunOptions]) -> Result[T]: ...
    async def run(self, task: str | Task[Any], **options: Unpack[RunOptions]) -> Result[Any]:
        task, options = self._untimed(task, options)
        return await super().run(task, **options)

    @overload
    def run_sync(self, task: str, **options: Unpack[RunOptions]) -> Result[Any]: ...
    @overload
    def run_sync(self, task: Task[T], **options: Unpack[RunOptions]) -> Result[T]: ...
    def run_sync(self, task: str | Task[Any], **options: Unpack[RunOptions]) -> Result[Any]:
        task, options = self._untimed(task, options)
        return super().run_sync(task, **options)

    def stream(
        self, task: str | Task[Any], **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        task, options = self._untimed(task, options)
        return super().stream(task, **options)

    def stream_sync(
        self, task: str | Task[Any], **options: Unpack[RunOptions]
    ) -> Generator[Event, None, None]:
        task, options = self._untimed(task, options)
        return super().stream_sync(task, **options)
