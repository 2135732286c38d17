"""Giving the free places in queues to the runs that wait for them."""

import math
from collections import defaultdict

import anyio

from agentkit._ports._store import Entry
from agentkit._runs._polling import POLL_INTERVAL
from agentkit._runs._resumer import Resumer
from agentkit._runs._services import Services
from agentkit._runs._waiting_line import WaitingLine
from agentkit._storage._headers import is_running
from agentkit._storage._queues import group_of, lane_of
from agentkit._storage._scanning import Cursor

_TIME_FOR_OTHERS = 4 * POLL_INTERVAL
_IDLE_PER_SWEEP = 10  # so that sweeping many lanes takes at most a tenth of the time


class Dispatcher:
    """Starts queued runs. It serves a lane at once when something in this process has changed it,
    and sweeps all lanes from time to time for the changes of other processes.
    """

    def __init__(self, services: Services, resumer: Resumer, line: WaitingLine) -> None:
        self._services = services
        self._queues = services.repository.queues
        self._resumer = resumer
        self._line = line
        self._changed_lanes: dict[str, None] = {}
        self._next_sweep_at = -math.inf
        self._left_for_others: dict[str, tuple[str, float]] = {}  # by group: a key, and since when

    def note_change(self, lane: str | None) -> None:
        """Have the next look serve this lane, or all of them."""
        if lane is None:
            self._next_sweep_at = -math.inf
        else:
            self._changed_lanes[lane] = None

    async def look(self) -> float:
        """Start the runs that can have a place, and return the seconds until the next look."""
        changed, self._changed_lanes = self._changed_lanes, {}
        if (began := anyio.current_time()) < self._next_sweep_at:
            for lane in changed:
                await self._serve(lane, await self._queues.first_runs(lane))
        else:
            self._next_sweep_at = began
            await self._sweep()
            if self._next_sweep_at == began:  # otherwise another sweep was asked for meanwhile
                now = anyio.current_time()
                interval = max(POLL_INTERVAL, (now - began) * _IDLE_PER_SWEEP)
                self._next_sweep_at = now + min(interval, 10 * POLL_INTERVAL)
        time_left = max(0.0, self._next_sweep_at - anyio.current_time())
        return time_left if self._services.durable else math.inf

    async def _sweep(self) -> None:
        lanes: defaultdict[str, list[Entry]] = defaultdict(list, {x: [] for x in self._line.lanes})
        first_runs = await self._queues.first_runs()
        for entry in first_runs:
            lanes[lane_of(entry.key)].append(entry)
        for group in self._left_for_others.keys() - {group_of(each.key) for each in first_runs}:
            del self._left_for_others[group]
        for lane, entries in lanes.items():
            await self._serve(lane, entries)

    async def _serve(self, lane: str, first_runs: list[Entry]) -> None:
        self._line.note_heads(lane, {group_of(entry.key): entry.key for entry in first_runs})
        if not first_runs:
            return
        taken = await self._queues.taken_places(lane)
        heads = {
            Cursor(self._services.store, group_of(entry.key), entry.key, first_page=2): entry
            for entry in first_runs
        }
        given_up: set[Cursor] = set()
        while heads:
            group, entry = min(heads.items(), key=lambda head: head[1].key.rpartition("/")[2])
            run_id = entry.value["run"]
            if len(taken) >= entry.value["limit"]:
                return
            if self._line.can_run_here(run_id) or self._resumer.can_resume(entry.value):
                if await self._queues.admit(entry, taken) is None:
                    return  # another process is serving this lane
                if not self._line.admit(run_id):
                    self._resumer.start(run_id, is_running)
            elif group not in given_up and not self._is_abandoned(entry):
                return  # it is first, so the place is left for a process that can run it
            elif self._resumer.has_running_agent(entry.value["agent"]):
                given_up.add(group)  # but this process may have the objects of a later one
            else:
                del heads[group]
                continue
            if (following := await anext(group, None)) is None:
                del heads[group]
            else:
                heads[group] = following

    def _is_abandoned(self, entry: Entry) -> bool:
        """Return whether other processes have had enough time to give a free place to this run."""
        now, group = anyio.current_time(), group_of(entry.key)
        if self._left_for_others.get(group, ("", 0))[0] != entry.key:
            self._left_for_others[group] = entry.key, now
        return (
            not self._services.durable or now - self._left_for_others[group][1] > _TIME_FOR_OTHERS
        )
