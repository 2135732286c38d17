"""Resumes the runs that were submitted with `auto_resume=True`, once they have been answered."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import anyio

from agentkit._runs._agent import Agent
from agentkit._runs._handle import start_in_background
from agentkit._runs._manager import RunManager
from agentkit._runs._run import Run, run_cancelled
from agentkit._storage._headers import RunHeader
from agentkit._values._errors import DamagedRecord, StoreError
from agentkit._values._signal import Signal

log = logging.getLogger("agentkit")
_POLL = 0.5


@dataclass(frozen=True, slots=True)
class _WatchedRun:
    agent_name: str
    item_ids: Sequence[str]


class AutoResumer:
    """Watches paused runs, and resumes one in the background when any of its items is answered.

    It watches the runs that paused in this runtime, and adopts those that were already paused in
    the store when their agent was started here.
    """

    def __init__(self, manager: RunManager) -> None:
        self._manager = manager
        self._services = manager.services
        self._watched: dict[str, _WatchedRun] = {}
        self._resuming: set[str] = set()
        self._found: dict[str, RunHeader] | None = None  # in the store, and not adopted yet
        self._must_adopt = False
        self._agents_starting = 0
        self._changed = Signal()
        manager.add_attempt_listener(self._after_attempt)
        manager.services.repository.add_cancel_listener(self._after_cancel)

    async def watch_for_answers(self) -> None:
        """Poll until cancelled, since other processes may answer, and items may expire."""
        while True:
            while not (self._watched or self._must_adopt):
                await self._changed.wait()
            await self.resume_answered()
            await anyio.sleep(max(_POLL, len(self._watched) / 1000))

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Resume nothing while agents are being started, since a run may need all of them."""
        self._agents_starting += 1
        try:
            yield
        finally:
            self._agents_starting -= 1

    def adopt_runs_of(self, agent: Agent) -> None:
        """Note that an agent has begun to run here, and may have paused runs in the store."""
        if agent.spawns:  # it may be taking over from an instance that ran until just now
            self._found = None
        self._must_adopt = self._services.durable
        self._changed.notify()

    async def resume_answered(self) -> None:
        """Resume the watched runs that have an answer. After an error, the next poll retries."""
        try:
            if self._must_adopt and not self._agents_starting:
                await self._adopt_paused_runs()
            if watched := [*self._watched.items()]:
                items = await self._services.repository.pending_items.unanswered()
                unanswered = {item.id for item in items}
                for run_id, run in watched:
                    if not unanswered.issuperset(run.item_ids) and self._can_run(run.agent_name):
                        await self.resume_if_automatic(run_id)
        except Exception as error:
            log.warning("Could not look for answers: %r", error)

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
            self._found, self._must_adopt = None, True
            self._changed.notify()
            return
        if header is None or header["status"] == "cancelled":
            if self._watched.pop(run_id, None) is not None:
                await manager.note_cancelled(run_id, run_cancelled(run_id))
            return
        if run_id not in self._watched and _waits_to_be_resumed(header):
            self._adopt(run_id, header, even_with_objects=False)
        is_running = run_id in self._resuming or manager.live_run(run_id) is not None
        if run_id in self._watched and not is_running and self._can_run(header["agent"]):
            start_in_background(manager, manager.resume_request(run_id, header), keep_events=False)
            self._resuming.add(run_id)

    async def _adopt_paused_runs(self) -> None:
        if self._found is None:
            runs = await self._services.repository.open_runs()
            self._found = {run_id: h for run_id, h in runs if _waits_to_be_resumed(h)}
        self._must_adopt = False
        for run_id, header in [*self._found.items()]:
            if (agent := self._manager.agent_for(run_id, header)) is not None:
                del self._found[run_id]
                # Nobody else resumes the background work that an agent started for itself.
                self._adopt(run_id, header, even_with_objects=agent.spawns)

    def _adopt(self, run_id: str, header: RunHeader, *, even_with_objects: bool) -> None:
        agent = self._manager.agent_for(run_id, header)
        if agent is None or run_id in self._watched:
            return
        if header.get("has_objects") and not even_with_objects:
            log.warning(
                "Run %r is not resumed automatically here, because it was given deps or a model "
                "object in another process. If that process has ended, call resume() with them.",
                run_id,
            )
            return
        self._manager.adopt(run_id, agent)
        self._watched[run_id] = _WatchedRun(agent.name, header["pending"])
        self._changed.notify()

    def _can_run(self, agent_name: str) -> bool:
        agents = () if self._agents_starting else self._manager.agents_named(agent_name)
        return any(agent.state == "running" for agent in agents)

    def _after_attempt(self, run: Run) -> None:
        self._resuming.discard(run.id)
        if run.status == "paused" and run.auto_resume:
            item_ids = [item.id for item in run.pending]
            self._watched[run.id] = _WatchedRun(run.request.agent.name, item_ids)
            self._changed.notify()
        elif run.status is not None or run.left_open_by is None:
            # If the store failed before the run was claimed, it is still paused, and is retried.
            self._watched.pop(run.id, None)

    async def _after_cancel(self, run_id: str, error: Exception) -> None:
        self._watched.pop(run_id, None)


def _waits_to_be_resumed(header: RunHeader) -> bool:
    return header.get("auto", False) and header["status"] == "paused"
