"""Where an agent's goals run: it submits their runs, and starts other background work."""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup
from opentelemetry import trace

from agentkit import BaseAgent, NotFound, RunHandle, Runtime, Store, StoreError, UsageError
from agentkit.plugin import digest
from agentkit_bdi._root import RootGoal, task_of

Work = Callable[[], Awaitable[object]]


class Launcher:
    """Submits the runs of one agent's goals.

    Goals run on the runtime where the agent is started, or else where it was last given a task.
    """

    def __init__(self, agent: BaseAgent[Any]) -> None:
        self._agent = agent
        self._visited: Runtime | None = None
        self._tasks: TaskGroup | None = None

    @property
    def agent_name(self) -> str:
        return self._agent.name

    @property
    def is_started(self) -> bool:
        return self._tasks is not None

    @property
    def home(self) -> Runtime | None:
        """The runtime whose store the agent uses, even while it stands by or is stopping."""
        return self._visited if self._agent.state == "stopped" else self._agent.runtime

    @property
    def runtime(self) -> Runtime | None:
        """The runtime on which a goal can begin now."""
        if (state := self._agent.state) == "running":
            return self._agent.runtime
        return None if state == "draining" else self._visited

    @property
    def durable_store(self) -> Store | None:
        home = self.home
        return home.store if home is not None and home.durable else None

    def visit(self, runtime: Runtime | None) -> None:
        self._visited = runtime

    def start(self, tasks: TaskGroup) -> None:
        self._tasks = tasks

    def stop(self) -> None:
        self._tasks = self._visited = None

    # Background work

    def start_soon(self, work: Work) -> bool:
        """Start work that `Runtime.idle` waits for. Return False if no runtime is open."""
        if (home := self.home) is not None:
            with suppress(UsageError):
                home.start_soon(work)
                return True
        return False

    def start_while_running(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """Start work that ends when the agent stops. Nothing happens if it is not started."""
        if self._tasks is not None and not self._tasks.cancel_scope.cancel_called:
            self._tasks.start_soon(work)

    def call_later(self, delay: float, function: Callable[[], object]) -> None:
        """Call a function after a delay, unless the agent stops first or is not started."""

        async def wait_and_call() -> None:
            await anyio.sleep(delay)
            function()

        self.start_while_running(wait_and_call)

    # Runs

    def run_id_for(self, goal_id: str) -> str:
        """Return the id of a goal's own run. It is always the same, so the goal runs only once."""
        return "goal-" + digest([self._agent.name, goal_id])

    def submit(self, root: RootGoal) -> RunHandle[Any] | None:
        """Begin or join a goal's run. Return None if no runtime can take it now."""
        if (runtime := self.runtime) is None:
            return None
        span = trace.use_span(root.span or trace.INVALID_SPAN, record_exception=False)
        with suppress(UsageError), span:
            return runtime.submit(
                self._agent,
                task_of(root),
                cause=root.cause,
                auto_resume=True,
                stream=False,
                run_id=self.run_id_for(root.goal.id),
                timeout=None,  # The agent's timeout is applied as a `TimeLimit`.
            )
        return None

    def cancel_own_run(self, run_id: str) -> bool:
        """Cancel a run in the background, unless it is another agent's. Return False if unable."""

        async def cancel() -> None:
            with suppress(NotFound):
                run = await runtime.inspect(run_id, full=False)
                if run.agent == self._agent.name and run.parent_id is None:
                    await runtime.cancel(run_id)

        if (found := self.runtime) is None:
            return False
        runtime = found
        return self.start_soon(cancel)

    async def error_of(self, run_id: str) -> Exception | None:
        """Return the error with which a run has ended, even if its calls are still being undone."""
        home = self.home
        return None if home is None else (await home.inspect(run_id, full=False)).error

    async def may_still_run(self, run_id: str) -> bool:
        """Return False only if the store has the run, and it is over."""
        if (home := self.home) is not None:
            with suppress(NotFound, StoreError):
                return not (await home.inspect(run_id, full=False)).has_ended
        return True
