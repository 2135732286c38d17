"""Rate limits. The store keeps the times of a limit's latest calls, in a ring of `calls` keys."""

from contextlib import suppress
from weakref import WeakValueDictionary

import anyio

from agentkit._ports._store import Put, Store, store_key
from agentkit._storage._liveness import StoreClock
from agentkit._values._durations import in_seconds
from agentkit._values._errors import Conflict
from agentkit._values._limits import RateLimit


class RateLimits:
    """Counts calls against the rate limits of a store."""

    def __init__(self, store: Store, clock: StoreClock) -> None:
        self._store = store
        self._clock = clock
        self._lines: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    def line_for(self, limit: RateLimit) -> anyio.Lock:
        """Return the lock on which this process's callers wait, so that only the first one asks."""
        return self._lines.setdefault(limit.name, anyio.Lock(fast_acquire=True))

    async def count_call(self, limit: RateLimit) -> float:
        """Count a call and return 0 if it may begin now. Otherwise return the seconds to wait."""
        key = store_key("rate", limit.name)
        while True:
            counter = await self._store.get(key)
            position = counter.value % limit.calls if counter else 0
            oldest = await self._store.get(f"{key}/{position}")
            now = await self._clock.wall_time()
            if oldest and (seconds := float(oldest.value) + in_seconds(limit.per) - now) > 0:
                return seconds
            with suppress(Conflict):
                advance = Put(key, position + 1, expect=counter.version if counter else 0)
                await self._store.commit([advance, Put(f"{key}/{position}", now)])
                return 0
