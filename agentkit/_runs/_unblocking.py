"""Trying each blocked run once in this process, whose code may match the run's journal."""

from contextlib import suppress

from agentkit._runs._polling import POLL_INTERVAL
from agentkit._runs._resumer import Resumer
from agentkit._runs._run import Run
from agentkit._runs._services import Services
from agentkit._storage._headers import is_blocked
from agentkit._storage._index import BLOCKED
from agentkit._storage._scanning import scan_all
from agentkit._values._errors import Conflict, DamagedRecord, NotFound

_SECONDS_PER_ENTRY = 0.002  # so that reading many blocked runs takes little of the time


class Unblocker:
    """Needs `auto_recover`, except for runs that are undoing and wait for their tools."""

    def __init__(self, services: Services, resumer: Resumer) -> None:
        self._services = services
        self._resumer = resumer
        self._tried: set[str] = set()  # keys of the index, which change when a run blocks anew

    def note_attempt(self, run: Run) -> None:
        if run.blocked_key is not None:
            self._tried.add(run.blocked_key)

    async def look(self) -> float:
        """Resume the runs that have not been tried here. Return the seconds until the next look."""
        tried_before, resumer = set(self._tried), self._resumer
        entries = await scan_all(self._services.store, BLOCKED)
        self._tried -= tried_before - {entry.key for entry in entries}
        for entry in entries:
            run = entry.value
            if entry.key in self._tried or not (resumer.auto_recover or "undoing" in run):
                continue
            if "parent" not in run:
                if resumer.can_resume(run):
                    await resumer.start_when_there_is_room(run["run"], is_blocked)
            elif resumer.has_running_agent(run["agent"]) and await self._renew_root(run["parent"]):
                self._tried.add(entry.key)
        return max(2 * POLL_INTERVAL, len(entries) * _SECONDS_PER_ENTRY)

    async def _renew_root(self, parent_id: str) -> bool:
        """Have every process try a child's root again, since only the root can resume the child."""
        headers = self._services.repository.headers
        with suppress(Conflict, DamagedRecord, NotFound):
            run_id, header, version = await headers.get_root(parent_id)
            if is_blocked(header):
                renewed, now = header.copy(), self._services.leases.clock.estimate()
                renewed["blocked"] = {"error": header["blocked"]["error"], "since": now}
                writes = headers.change(run_id, header, renewed, expect=version)
                await self._services.store.commit(writes)
                return True
        return False
