"""Resuming stored runs in the background, with no caller to supply what they need."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio

from agentkit._runs._manager import RunManager
from agentkit._storage._headers import RESTING_STATUSES, RunHeader
from agentkit._storage._index import RunSummary
from agentkit._values._errors import DamagedRecord, StoreError
from agentkit._values._result import Result
from agentkit._values._signal import Signal

log = logging.getLogger("agentkit")
MAX_CONCURRENT_RESUMES = 100
RETRY_DELAY = 30.0
"""Seconds for which a run is left alone after this process could not even begin to resume it."""
_MAX_LOGGED_RUNS = 1000
_ADVICE = {"deps": "Runtime(deps_factory=...) or resume(deps=...)", "model": "resume(model=...)"}


class Resumer:
    """Decides whether this process can resume a run, and does so in a background task."""

    def __init__(self, manager: RunManager) -> None:
        self.auto_recover = manager.services.auto_recover
        """Whether runs that were answered or have lost their process are resumed too."""
        self._on_result: Callable[[Result[Any]], None] = lambda result: None
        self._manager = manager
        self._services = manager.services
        self._in_progress: set[str] = set()
        self._limited = 0  # how many of those count towards the limit
        self._one_ended = Signal()
        self._failed_at: dict[str, float] = {}
        self._logged: set[str] = set()
        self._agents_starting = 0

    def recover_automatically(self, *, on_result: Callable[[Result[Any]], None]) -> None:
        """Turn `auto_recover` on, and pass the result of every resume to `on_result`."""
        self.auto_recover, self._on_result = True, on_result

    @property
    def is_held_back(self) -> bool:
        return self._agents_starting > 0

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Resume nothing while agents are being started, since a run may need all of them."""
        self._agents_starting += 1
        try:
            yield
        finally:
            self._agents_starting -= 1

    def is_resuming(self, run_id: str) -> bool:
        return run_id in self._in_progress

    def has_running_agent(self, name: str) -> bool:
        agents = () if self.is_held_back else self._manager.agents_named(name)
        return any(agent.state == "running" for agent in agents)

    def can_resume(self, run: RunSummary) -> bool:
        """Return whether the run's agent is running here, and nothing that it needs is missing."""
        is_remote_call = run.get("remote", False) and self._manager.remembers(run["run"])
        return (is_remote_call or self.has_running_agent(run["agent"])) and self.can_supply(run)

    def can_supply(self, run: RunSummary) -> bool:
        """Return whether this process has the objects that the run was given, or log why not."""
        run_id, agents = run["run"], self._manager.agents_named(run["agent"])
        if (failed_at := self._failed_at.get(run_id)) is not None:
            if anyio.current_time() < failed_at + RETRY_DELAY:
                return False
            del self._failed_at[run_id]
        missing = self._manager.missing_objects(run_id, run.get("needs", ()))
        # Nobody else would resume the background work that an agent started for itself.
        if not missing or (run.get("auto") and any(agent.spawns for agent in agents)):
            return True
        if run_id not in self._logged and len(self._logged) < _MAX_LOGGED_RUNS:
            self._logged.add(run_id)
            log.warning(
                "Run %r is not resumed automatically here, because it was given %s as an object "
                "in another process. If that process has ended, use %s.",
                run_id,
                " and ".join(missing),
                _ADVICE[missing[-1]],
            )
        return False

    async def start_when_there_is_room(
        self, run_id: str, only_if: Callable[[RunHeader], bool]
    ) -> None:
        """Do what `start` does, once fewer than the limit of such runs are in progress."""
        while self._limited >= MAX_CONCURRENT_RESUMES:
            await self._one_ended.wait()
        self.start(run_id, only_if, is_limited=True)

    def start(
        self, run_id: str, only_if: Callable[[RunHeader], bool], *, is_limited: bool = False
    ) -> None:
        """Resume a run, provided that its header passes `only_if` when its lease is taken."""
        if run_id not in self._in_progress:
            self._services.tasks.start_soon(partial(self._resume, run_id, only_if, is_limited))
            self._in_progress.add(run_id)
            self._limited += is_limited

    async def _resume(
        self, run_id: str, only_if: Callable[[RunHeader], bool], is_limited: bool
    ) -> None:
        try:
            await self.resume(run_id, only_if, in_background=True)
        except Exception as error:
            log.warning("Run %r could not be resumed, and stays open: %r", run_id, error)
            if isinstance(error, DamagedRecord) or not isinstance(error, StoreError):
                self._failed_at[run_id] = anyio.current_time()
        finally:
            self._in_progress.remove(run_id)
            self._limited -= is_limited
            self._one_ended.notify()

    async def resume(
        self, run_id: str, only_if: Callable[[RunHeader], bool], *, in_background: bool
    ) -> None:
        """Make one attempt at a run. If it must wait for a place in a queue, only put it there."""
        manager = self._manager
        stored = await self._services.repository.headers.find(run_id)
        if stored is None or not only_if(stored.header):
            return
        if "queue" in stored.header and stored.header["status"] in RESTING_STATUSES:
            await manager.waiting_line.rejoin(stored, [])
            return
        request = await manager.unattended_request(run_id, stored.header)
        request.in_background, request.only_if = in_background, only_if
        run = manager.new_run(request)
        result = await manager.execute(run, wait=False)
        if isinstance(run.left_open_by, DamagedRecord):
            raise run.left_open_by
        log.info("Run %r was resumed in the background: %s.", run_id, run.status or "skipped")
        if run.status not in (None, "running"):
            self._on_result(result)
