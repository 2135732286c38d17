"""The callers in this process whose runs wait in a queue."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush

import anyio

from agentkit._runs._polling import POLL_INTERVAL
from agentkit._runs._run import Run
from agentkit._runs._services import Services
from agentkit._storage._header_store import StoredHeader
from agentkit._storage._headers import RESTING_STATUSES, RunHeader
from agentkit._storage._index import queue_position
from agentkit._storage._queues import group_of, lane_of
from agentkit._values._errors import UsageError
from agentkit._values._signal import Signal


@dataclass(slots=True, eq=False)
class _Caller:
    run: Run
    is_admitted: bool = False
    changed: Signal = field(default_factory=Signal)


class WaitingLine:
    """Holds each caller until its run gets a place here, or has gone on somewhere else.

    A waiting caller does not poll. The dispatcher, which reads the head of each queue anyway,
    says which runs have left it.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._callers: dict[str, list[_Caller]] = {}
        self._positions: dict[str, dict[str, list[tuple[str, str]]]] = {}  # heaps by lane and group

    @property
    def lanes(self) -> list[str]:
        return [*self._positions]

    async def rejoin(self, stored: StoredHeader, needs: list[str]) -> RunHeader | None:
        """Put a paused run back into its queue. Return None if it has changed meanwhile."""
        header = await self._services.repository.queues.rejoin(stored, needs)
        self._services.queue_changed(stored.header["queue"]["lane"])
        return header

    async def wait_for_place(self, run: Run, stored: StoredHeader) -> bool:
        """Wait until the run has a place here, has paused or ended elsewhere, or is stopped.

        Returns:
            False if the run changed before it could join the queue.
        """
        tasks = self._services.tasks
        if tasks.group is None:
            raise UsageError(
                f"Run {run.id!r} belongs to a queue, which needs an open runtime: "
                "use `async with Runtime()`."
            )
        header: RunHeader | None = stored.header
        if stored.header["status"] in RESTING_STATUSES:
            header = await self.rejoin(stored, run.request.objects_given())
        if header is None:
            return False
        self._callers.setdefault(run.id, []).append(caller := _Caller(run))
        try:
            with run.linked_cancel_scope():
                while header is not None and header["status"] in ("queued", "running"):
                    await self._wait_for_change(caller, header)
                    if caller.is_admitted:
                        break
                    header = await self._services.repository.find_header(run.id)
        finally:
            self._callers[run.id].remove(caller)
            if not self._callers[run.id]:
                del self._callers[run.id]
        return True

    async def _wait_for_change(self, caller: _Caller, header: RunHeader) -> None:
        if caller.is_admitted:
            return
        is_queued = header["status"] == "queued"
        if is_queued:
            key = queue_position(caller.run.id, header)
            groups = self._positions.setdefault(lane_of(key), {})
            heappush(groups.setdefault(group_of(key), []), (key, caller.run.id))
            self._services.queue_changed(lane_of(key))
        with self._services.tasks.not_working():
            with anyio.move_on_after(None if is_queued else POLL_INTERVAL / 2):
                await caller.changed.wait()

    def can_run_here(self, run_id: str) -> bool:
        """Return whether a caller here is ready to execute the run itself."""
        return self._caller_who_runs(run_id) is not None

    def admit(self, run_id: str) -> bool:
        """Tell a run's caller that it has a place. Return False if no caller here executes it."""
        if (caller := self._caller_who_runs(run_id)) is not None:
            caller.is_admitted = True
            caller.changed.notify()
        return caller is not None

    def _caller_who_runs(self, run_id: str) -> _Caller | None:
        for caller in self._callers.get(run_id, ()):
            request = caller.run.request
            # A process may submit runs for others, without having their agent started.
            is_for_others = request.in_background and not request.is_resume
            if request.agent.state == "running" or not is_for_others:
                return caller
        return None

    def note_heads(self, lane: str, heads: Mapping[str, str]) -> None:
        """Wake the callers whose runs have left a lane, given the first key of each group."""
        groups = self._positions.get(lane, {})
        for group, heap in [*groups.items()]:
            while heap and (group not in heads or heap[0][0] < heads[group]):
                self.note_change(heappop(heap)[1])
            if not heap:
                del groups[group]
        if not groups:
            self._positions.pop(lane, None)

    def note_change(self, run_id: str) -> None:
        """Have the callers of a run read its header again."""
        for caller in self._callers.get(run_id, ()):
            caller.changed.notify()
