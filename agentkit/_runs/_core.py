"""What the runs of one runtime share."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from agentkit._calls._middleware import Middleware
from agentkit._calls._state import CURRENT
from agentkit._calls._terms import Terms
from agentkit._journal._headers import run_key
from agentkit._journal._lease import Leases
from agentkit._journal._questions import forget_question
from agentkit._ports._store import Delete, Store, Write
from agentkit._tools._registry import ToolRegistry
from agentkit._tracing._telemetry import TelemetrySource
from agentkit._values._errors import Conflict, UsageError
from agentkit._values._events import Observer
from agentkit._values._signal import Signal
from agentkit._values._task import Task

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent
    from agentkit._agents._runtime import Runtime
    from agentkit._runs._root import Run

T = TypeVar("T")
log = logging.getLogger("agentkit")
_HOST: ContextVar[tuple["Core", TaskGroup] | None] = ContextVar("agentkit_host", default=None)
_MAX_REMEMBERED = 10_000


@dataclass(slots=True)
class Paused:
    """What a resume in this process needs and the store cannot hold."""

    agent: "BaseAgent[Any]"
    task: Task[Any] | None
    terms: Terms | None
    watched: Sequence[str]
    """The items whose answer resumes the run by itself. It is empty if a caller must."""


class Core:
    def __init__(
        self,
        runtime: "Runtime",
        store: Store,
        telemetry: TelemetrySource,
        *,
        private: bool,
        lease: float,
        keep_runs: int,
    ) -> None:
        self.runtime = runtime
        self.store = store
        self.private = private
        """The store is in memory, and no other runtime can reach it."""
        self.leases = Leases(store, ttl=lease, private=private)
        self.telemetry = telemetry
        self.deps: Any = None
        self.tools = ToolRegistry()
        self.middleware: tuple[Middleware, ...] = ()
        self.observers: tuple[Observer, ...] = ()
        self.tasks: TaskGroup | None = None
        self.closing: Exception | None = None
        self.live: dict[str, Run] = {}
        self.paused: dict[str, Paused] = {}
        self.leftovers: dict[str, list[Sequence[Write]]] = {}  # to erase with each run
        self.answered = Signal()
        self.initialized: list[BaseAgent[Any]] = []
        self._calls = 0
        self.busy = 0
        self.activity = 0
        self.changed = Signal()
        self._keep_runs = keep_runs
        self._finished: deque[tuple[str, Sequence[str]]] = deque()

    def turn_is_due(self) -> bool:
        """True for every 32nd call: those that never wait must not starve tasks or timeouts."""
        self._calls += 1
        return not self._calls % 32

    def leave(self) -> None:
        """Work that was counted in `busy` is over."""
        self.busy -= 1
        self.activity += 1
        self.changed.notify()

    def remember(self, run_id: str, paused: Paused) -> None:
        self.paused[run_id] = paused
        if paused.watched:
            self.answered.notify()
        if not self.private and len(self.paused) > _MAX_REMEMBERED:
            # Other processes finish runs that paused here, and never say so.
            with suppress(StopIteration):
                del self.paused[next(k for k, v in self.paused.items() if not v.watched)]

    async def retire(self, run_id: str, asked: Sequence[str] = ()) -> None:
        """Note that a run on a private store has finished, and erase the oldest such run."""
        self._finished.append((run_id, asked or ()))
        if len(self._finished) > self._keep_runs:
            run_id, asked = self._finished.popleft()
            erasure: list[Write] = [Delete(run_key(run_id))]
            for item in asked:
                erasure += forget_question(item)
            await self.store.commit(erasure)
            for writes in self.leftovers.pop(run_id, ()):
                try:
                    await self.store.commit(writes)
                except Conflict:
                    continue  # it has been used since, so it stays

    async def cancelled(self, run_ids: Sequence[str], error: Exception) -> None:
        """These runs were cancelled in the store."""
        for run_id in run_ids:
            if (live := self.live.get(run_id)) is not None:
                live.stop(error, resumable=False)
            elif self.private:
                await self.retire(run_id)
            if (paused := self.paused.pop(run_id, None)) is not None:
                await paused.agent.on_cancelled(run_id)

    def host(self) -> TaskGroup | None:
        if self.tasks is not None:
            return self.tasks
        core, tasks = _HOST.get() or (None, None)
        return tasks if core is self else None

    async def hosting(self, work: Callable[[], Awaitable[T]]) -> T:
        """With no open runtime to own background work, the caller waits for it."""
        async with anyio.create_task_group() as tasks:
            token = _HOST.set((self, tasks))
            try:
                return await work()
            except Exception as error:
                failure = error
            finally:
                _HOST.reset(token)
        raise failure

    def start_soon(self, work: Callable[[], Awaitable[object]]) -> None:
        if (tasks := self.host()) is None:
            raise UsageError("Background work needs an open runtime: use `async with Runtime()`.")
        tasks.start_soon(self._background, work)
        self.busy += 1

    async def _background(self, work: Callable[[], Awaitable[object]]) -> None:
        CURRENT.set(None)
        try:
            await work()
        except Exception:
            log.exception("Background work failed")
        finally:
            self.leave()
