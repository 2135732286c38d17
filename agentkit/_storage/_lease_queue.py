"""The order in which processes get a lease that several of them want."""

from contextlib import suppress

import anyio

from agentkit._ports._store import Check, Delete, Put, Store, Write
from agentkit._values._errors import Conflict, StoreError

# When a process releases a lease, its own next waiter may have waited longer than we have.
# This is how long that waiter gets to show up.
_HANDOVER_TIME = 0.05


def queue_is_empty(name: str) -> Check:
    """Return a condition that fails a commit if another process is waiting for the lease."""
    return Check(_queue_key(name), expect=0)


def _queue_key(name: str) -> str:
    return f"lease-queue/{name}"


class QueueTicket:
    """One waiter's place in the queue for a lease.

    The queue is one stored value, which maps each waiting process to the time at which its
    longest waiter arrived. The other waiters of a process queue in its memory.

    Args:
        store: Where the queue is kept.
        name: The name of the lease.
        holder: Identifies this process.
        arrived_at: When the waiter first asked for the lease, by the store's clock.
        patience: How long a free lease is left for an earlier waiter, which may have died.
    """

    def __init__(
        self, store: Store, name: str, holder: str, *, arrived_at: float, patience: float
    ) -> None:
        self._store = store
        self._key = _queue_key(name)
        self._holder = holder
        self._arrived_at = arrived_at
        self._patience = patience
        self._has_waited = False
        self._free_since: float | None = None
        self._version = 0

    async def take_turn(self, *, lease_is_free: bool) -> Write | None:
        """Join the queue if need be, and see whether it is this waiter's turn.

        Returns:
            The write that leaves the queue, to be committed with the claim of the lease,
            or None if the waiter must go on waiting.
        """
        waiters, version = await self._read()
        now = anyio.current_time()
        if not lease_is_free:
            self._free_since = None
        elif self._free_since is None or version != self._version:
            self._free_since = now
        self._version = version
        others = {holder: at for holder, at in waiters.items() if holder != self._holder}
        mine = (self._arrived_at, self._holder)
        ahead = sorted((at, holder) for holder, at in others.items() if (at, holder) < mine)
        free_for = 0.0 if self._free_since is None else now - self._free_since
        if lease_is_free and not ahead and (not self._has_waited or free_for >= _HANDOVER_TIME):
            return self._replace(others, version)
        if ahead and free_for > self._patience:
            del others[ahead[0][1]]  # the first in line is not coming
        self._has_waited = True
        if (updated := others | {self._holder: self._arrived_at}) != waiters:
            with suppress(Conflict):  # the next call tries again
                await self._store.commit([self._replace(updated, version)])
        return None

    async def leave(self) -> None:
        """Give up the place. If that fails, the next waiter skips it after `patience` seconds."""
        with anyio.move_on_after(self._patience, shield=True), suppress(StoreError):
            waiters, version = await self._read()
            if waiters.pop(self._holder, None) is not None:
                await self._store.commit([self._replace(waiters, version)])

    async def _read(self) -> tuple[dict[str, float], int]:
        entry = await self._store.get(self._key)
        return (entry.value, entry.version) if entry else ({}, 0)

    def _replace(self, waiters: dict[str, float], version: int) -> Write:
        if waiters:
            return Put(self._key, waiters, expect=version)
        return Delete(self._key, expect=version)
