"""Finding out whether open runs could go on under this code: `Runtime.check_runs`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from agentkit._ports._store import Entry, Store, Write
from agentkit._runs._agent import Agent
from agentkit._runs._config import RunConfig
from agentkit._runs._manager import RunManager
from agentkit._runs._request import RunRequest
from agentkit._storage._headers import FINAL_STATUSES, RunHeader
from agentkit._values._errors import NotFound, StoreError
from agentkit._values._task import Task

_CONCURRENCY = 200  # A run that diverges waits for a moment, in case its branches catch up.


@dataclass(frozen=True, slots=True, kw_only=True)
class RunCheck:
    """What `Runtime.check_runs` found out about one open run.

    Attributes:
        run_id: The run's id.
        agent: The name of its agent.
        version: The `version` of the agent that began the run, if that was recorded.
        error: The `ReplayDiverged` with which the run would be blocked, or the error that kept it
            from being checked. It is None if the code matches the journal.
    """

    run_id: str
    agent: str
    version: str | None
    error: Exception | None

    @property
    def ok(self) -> bool:
        """Whether the run can go on under this code."""
        return self.error is None


class ReadOnlyStore:
    """Reads from a store, and discards every write."""

    def __init__(self, store: Store) -> None:
        self.get, self.read = store.get, store.read
        self._store = store

    async def list(
        self, prefix: str, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Entry]:
        return await self._store.list(prefix, after=after, limit=limit)

    async def commit(self, writes: Sequence[Write]) -> int:
        return 1

    async def aclose(self) -> None:
        """Do nothing, because the store belongs to another runtime."""


async def check_open_runs(
    manager: RunManager, agents: Mapping[str, Agent], report: Callable[[RunCheck], object]
) -> None:
    """Replay the agents' open runs with the manager of a read-only runtime, and report on each."""
    agents = {name: manager.services.copy_for_check(agent) for name, agent in agents.items()}
    slots = anyio.Semaphore(_CONCURRENCY, fast_acquire=True)

    async def check(run_id: str, header: RunHeader) -> None:
        try:
            error = await _replay(manager, agents[header["agent"]], run_id, header)
            version = header.get("version")
            report(RunCheck(run_id=run_id, agent=header["agent"], version=version, error=error))
        finally:
            slots.release()

    outage: StoreError | None = None
    async with anyio.create_task_group() as tasks:
        try:
            async for run_id, header in manager.services.repository.open_runs():
                is_over = header["status"] in FINAL_STATUSES or "undoing" in header
                if header["agent"] in agents and not (is_over or header.get("remote")):
                    await slots.acquire()
                    tasks.start_soon(check, run_id, header)
        except StoreError as error:
            outage = error  # raised below, so that no exception group wraps it
    if outage is not None:
        raise outage


async def _replay(
    manager: RunManager, agent: Agent, run_id: str, header: RunHeader
) -> Exception | None:
    owner: Any = {name: header["terms"].get(name) for name in ("user_id", "tenant_id")}
    try:
        request = RunRequest(
            agent, Task.from_data(header["task"]), RunConfig(**owner), run_id, None
        )
        request.is_resume, request.parent_id = True, header.get("parent")
        await manager.build_deps(request, header)
        run = manager.new_run(request)
        try:
            result = await manager.execute(run)
        except NotFound:  # it has ended and been deleted meanwhile
            return None
    except Exception as error:
        return error
    is_unchecked = run.was_interrupted_by(result.error) and not run.has_reached_end_of_journal
    return result.error if is_unchecked else None
