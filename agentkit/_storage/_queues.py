"""Moving runs into a queue, and out of it into one of its places.

A queue with `per=` is a separate line for each tenant or user. Such a line is called a lane. The
state of a lane is only its runs' headers, and the index entries that are computed from them.
"""

from collections.abc import Mapping
from itertools import count
from typing import Any

from agentkit._ports._store import Entry, Store
from agentkit._storage._header_store import HeaderStore, StoredHeader
from agentkit._storage._headers import QueueEntry, RunHeader
from agentkit._storage._index import PLACE, QUEUED, queue_position
from agentkit._storage._liveness import StoreClock
from agentkit._storage._scanning import read_page, scan_all
from agentkit._values._errors import Conflict
from agentkit._values._json import digest
from agentkit._values._limits import Queue

_AFTER_ANY_KEY = "~"


def queue_entry(queue: Queue, config: Mapping[str, Any]) -> QueueEntry:
    """Return what a header says about its queue. `config` has the run's tenant and user."""
    owner = [config.get("tenant_id")] if queue.per else []
    owner += [config.get("user_id")] if queue.per == "user_id" else []
    lane = digest([queue.name, *owner])
    return QueueEntry(name=queue.name, lane=lane, concurrency=queue.concurrency, since=0)


def lane_of(key: str) -> str:
    """Return the lane of an entry under `queued/`."""
    return key.split("/")[1]


def group_of(key: str) -> str:
    """Return the prefix that an entry shares with those of its lane that have the same agent."""
    return key.rpartition("/")[0] + "/"


class Queues:
    """The queues of a store."""

    def __init__(self, store: Store, headers: HeaderStore, clock: StoreClock) -> None:
        self._store = store
        self._headers = headers
        self._clock = clock
        self._last_turn = 0.0

    def join(self, header: RunHeader) -> RunHeader:
        """Return a header as it is stored while its run waits at the end of its queue."""
        self._last_turn = max(self._clock.estimate(), self._last_turn + 2e-6)
        queued = header.copy()
        queued["status"], queued["queue"] = "queued", header["queue"].copy()
        queued["queue"]["since"] = self._last_turn
        queued.pop("wake", None)
        return queued

    async def rejoin(self, stored: StoredHeader, needs: list[str]) -> RunHeader | None:
        """Put a paused run back into its queue. Return None if it has changed meanwhile."""
        queued = self.join(stored.header)
        if needs:
            queued["needs"] = needs
        return queued if await self._replace(stored, queued) else None

    async def first_runs(self, lane: str | None = None) -> list[Entry]:
        """Return the first waiting run of each agent, in one lane or in all of them."""
        prefix, after = QUEUED if lane is None else f"{QUEUED}{lane}/", None
        found: list[Entry] = []
        while page := await read_page(self._store, prefix, after, 1):
            found += page
            after = group_of(page[0].key) + _AFTER_ANY_KEY
        return found

    async def taken_places(self, lane: str) -> set[int]:
        entries = await scan_all(self._store, f"{PLACE}{lane}/")
        return {int(entry.key.rpartition("/")[2]) for entry in entries}

    async def admit(self, entry: Entry, taken: set[int]) -> RunHeader | None:
        """Give a waiting run a free place, which is added to `taken`, and store it as running.

        Returns:
            Its new header, or None if another process took the run or the place first.
        """
        stored = await self._headers.find(entry.value["run"])
        if stored is None or stored.header["status"] != "queued":
            return None
        if queue_position(stored.run_id, stored.header) != entry.key:
            return None
        running, place = stored.header.copy(), next(n for n in count() if n not in taken)
        running["status"], running["queue"] = "running", running["queue"].copy()
        running["queue"]["place"] = place
        if not await self._replace(stored, running):
            return None
        taken.add(place)
        return running

    async def _replace(self, stored: StoredHeader, header: RunHeader) -> bool:
        writes = self._headers.change(stored.run_id, stored.header, header, expect=stored.version)
        try:
            await self._store.commit(writes)
        except Conflict:
            return False
        return True
