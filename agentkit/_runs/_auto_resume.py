"""Resumes the runs that were submitted with `auto_resume=True`, once they have been answered."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import anyio

from agentkit._runs._handle import RunHandle
from agentkit._runs._manager import RunManager
from agentkit._runs._run import Run, run_cancelled
from agentkit._values._errors import AgentkitError, DamagedRecord, StoreError
from agentkit._values._signal import Signal

log = logging.getLogger("agentkit")
_POLL = 0.5


@dataclass(frozen=True, slots=True)
class _WatchedRun:
    agent_name: str
    item_ids: Sequence[str]


class AutoResumer:
    """Watches paused runs, and resumes one in the background when any of its items is answered."""

    def __init__(self, manager: RunManager) -> None:
        self._manager = manager
        self._services = manager.services
        self._watched: dict[str, _WatchedRun] = {}
        self._resuming: set[str] = set()
        self._must_search = False
        self._changed = Signal()
        manager.add_attempt_listener(self._after_attempt)
        manager.services.repository.add_cancel_listener(self._after_cancel)

    async def watch_for_answers(self) -> None:
        """Poll until cancelled, since other processes may answer, and items may expire."""
        while True:
            while not (self._watched or self._must_search):
                await self._changed.wait()
            await self.resume_answered()
            await anyio.sleep(max(_POLL, len(self._watched) / 1000))

    def search_store(self) -> None:
        """Have the store searched for runs that paused before an agent was started here."""
        self._must_search = self._services.durable
        self._changed.notify()

    async def resume_answered(self) -> None:
        """Resume the watched runs that have an answer. After an error, the next poll retries."""
        repository = self._services.repository
        try:
            if self._must_search:
                await self._adopt_paused_runs()
            if watched := [*self._watched.items()]:
                unanswered = {item.id for item in await repository.pending_items.unanswered()}
                for run_id, run in watched:
                    if not unanswered.issuperset(run.item_ids) and self._can_run(run.agent_name):
                        await self.resume_if_automatic(run_id)
        except AgentkitError as error:
            log.warning("Could not look for answers: %s", error)

    async def resume_if_automatic(self, run_id: str) -> None:
        """Resume a run that has an answer, if it resumes by itself and its agent is running."""
        manager = self._manager
        if self._services.tasks.group is None or manager.live_run(run_id) is not None:
            return
        try:
            header = await self._services.repository.find_header(run_id)
        except DamagedRecord as error:
            log.warning("Run %r cannot be resumed: %s", run_id, error)
            self._watched.pop(run_id, None)
            return
        except StoreError as error:
            log.warning("Could not look at run %r, and will try again: %s", run_id, error)
            self.search_store()
            return
        if header is None or header["status"] == "cancelled":
            if self._watched.pop(run_id, None) is not None:
                await manager.note_cancelled(run_id, run_cancelled(run_id))
            return
        is_waiting = run_id in self._watched or (
            header.get("auto") and header["status"] == "paused"
        )
        is_running = run_id in self._resuming or manager.live_run(run_id) is not None
        if is_waiting and not is_running and self._can_run(header["agent"]):
            self._watched.setdefault(run_id, _WatchedRun(header["agent"], header["pending"]))
            RunHandle(manager, manager.resume_request(run_id, header), keep_events=False)
            self._resuming.add(run_id)

    async def _adopt_paused_runs(self) -> None:
        self._must_search = False
        try:
            open_runs = await self._services.repository.open_runs()
        except BaseException:
            self._must_search = True
            raise
        for run_id, header in open_runs:
            is_waiting = header.get("auto") and header["status"] == "paused"
            if is_waiting and (agent := self._manager.agent_for(run_id, header)) is not None:
                self._manager.adopt(run_id, agent)
                self._watched.setdefault(run_id, _WatchedRun(agent.name, header["pending"]))
        self._changed.notify()

    def _can_run(self, agent_name: str) -> bool:
        return any(agent.state == "running" for agent in self._manager.agents_named(agent_name))

    def _after_attempt(self, run: Run) -> None:
        self._resuming.discard(run.id)
        if run.auto_resume and run.status == "paused":
            item_ids = [item.id for item in run.pending]
            self._watched[run.id] = _WatchedRun(run.request.agent.name, item_ids)
        elif run.status is not None or run.interruption is None:
            # If the store failed before the run was claimed, it is still paused, and is retried.
            self._watched.pop(run.id, None)
        if self._watched:
            self._changed.notify()

    async def _after_cancel(self, run_id: str, error: Exception) -> None:
        self._watched.pop(run_id, None)
