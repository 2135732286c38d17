"""A runtime's background tasks, and whether it has any work in progress."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import EventLoopToken, checkpoint, current_token

from agentkit._values._errors import UsageError
from agentkit._values._signal import Signal

T = TypeVar("T")
log = logging.getLogger("agentkit")

CURRENT_CONTEXT: ContextVar[Any] = ContextVar("agentkit_context", default=None)
"""The innermost `Context` or `InlineScope` of the running code. Background tasks have none."""

_caller_group: ContextVar[tuple[object, TaskGroup] | None] = ContextVar(
    "agentkit_task_group", default=None
)
_CALLS_PER_YIELD = 32
_TURNS_TO_SETTLE = 20


async def let_other_tasks_start() -> None:
    """Yield to the event loop often enough for tasks that are ready to begin their next call."""
    for _ in range(_TURNS_TO_SETTLE):
        await checkpoint()


class BackgroundTasks:
    """Starts background work, and counts all of the work that is in progress in a runtime."""

    def __init__(self) -> None:
        self.group: TaskGroup | None = None
        """The runtime's task group, while the runtime is open."""
        self.event_loop: EventLoopToken | None = None
        """The event loop on which the runtime is open."""
        self._in_progress = 0
        self._ended = 0
        self._work_ended = Signal()
        self._calls = 0

    def open(self, group: TaskGroup) -> None:
        self.group, self.event_loop = group, current_token()

    def close(self) -> None:
        self.group = self.event_loop = None

    def should_yield(self) -> bool:
        """Return True now and then, so that calls which never wait do not starve other tasks."""
        self._calls += 1
        return self._calls % _CALLS_PER_YIELD == 0

    def begin_work(self) -> None:
        self._in_progress += 1

    def end_work(self) -> None:
        self._in_progress -= 1
        self._ended += 1
        self._work_ended.notify()

    @contextmanager
    def not_working(self) -> Iterator[None]:
        """Do not count the caller's work as being in progress during a block."""
        self.end_work()
        try:
            yield
        finally:
            self.begin_work()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition that can become true only when some work ends."""
        while not condition():
            await self._work_ended.wait()

    async def wait_until_idle(self) -> None:
        while True:
            await self.wait_until(lambda: not self._in_progress)
            ended = self._ended
            await let_other_tasks_start()
            if not self._in_progress and self._ended == ended:
                return

    @property
    def can_start(self) -> bool:
        return self._current_group() is not None

    def start_soon(self, work: Callable[[], Awaitable[object]]) -> None:
        """Run `work` in the background, outside any run. If it raises, the error is logged."""
        if (group := self._current_group()) is None:
            raise UsageError("Background work needs an open runtime: use `async with Runtime()`.")
        group.start_soon(self._run, work)
        self.begin_work()

    async def run_with_own_group(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work` and any background work that it starts, in a runtime that is not open."""
        async with anyio.create_task_group() as group:
            token = _caller_group.set((self, group))
            try:
                return await work()
            except Exception as error:
                failure = error  # raised below, so that no exception group wraps it
            finally:
                _caller_group.reset(token)
        raise failure

    def _current_group(self) -> TaskGroup | None:
        if self.group is not None:
            return self.group
        owner, group = _caller_group.get() or (None, None)
        return group if owner is self else None

    async def _run(self, work: Callable[[], Awaitable[object]]) -> None:
        CURRENT_CONTEXT.set(None)
        try:
            await work()
        except Exception:
            log.exception("Background work failed")
        finally:
            self.end_work()
