"""Leases: one holder at a time for a run, a session, an award or a name.

A lease is a stored value that names its holder, and its version fences the holder's writes.
Holders do not renew each lease: a runtime keeps one heartbeat that vouches for all of its own.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

import anyio

from agentkit._ports._store import Check, Delete, Put, Store, Write
from agentkit._values._errors import Conflict, LeaseLost, StoreError
from agentkit._values._json import new_id
from agentkit._values._signal import Signal

log = logging.getLogger("agentkit")


class Lease:
    """A lease that is, or was, held here."""

    __slots__ = ("key", "on_lost", "queue", "version")

    def __init__(self, key: str) -> None:
        self.key = key
        self.version = 0  # stays 0 on a private store, where nothing is written
        self.on_lost: Callable[[], None] | None = None
        self.queue: deque[anyio.Event] | None = None


class Leases:
    """The leases of one runtime. Its own contenders queue in order, with no polling."""

    def __init__(self, store: Store, *, ttl: float, private: bool) -> None:
        self.holder = new_id()
        self.ttl = ttl
        self._store = store
        self._private = private
        self._held: dict[str, Lease] = {}
        self._leaving: list[Lease] = []
        self._unreleased: dict[Lease, None] = {}
        self._wake = Signal()

    async def acquire(self, name: str, *, wait: bool = True) -> Lease | None:
        """Take the lease, from a dead holder if need be.

        Without `wait`, give up as soon as the holder is seen to be alive.
        """
        key = "lease/" + name
        lease = Lease(key)
        if (ahead := self._held.setdefault(key, lease)) is not lease:
            if not wait:
                return None
            turn = anyio.Event()
            queue = ahead.queue = deque() if ahead.queue is None else ahead.queue
            queue.append(turn)
            try:
                await turn.wait()
            except BaseException:
                if turn.is_set():
                    self._pass_on(self._held[key])
                else:
                    queue.remove(turn)
                raise
            lease = self._held[key]
        try:
            if self._private or await self._take(lease, wait):
                return lease
        except BaseException:
            await self.release(lease)
            raise
        self._pass_on(lease)
        return None

    def hold(self, name: str) -> Lease | None:
        """Take a lease against this runtime's own contenders. A private store has no others."""
        lease = Lease("lease/" + name)
        return lease if self._held.setdefault(lease.key, lease) is lease else None

    async def try_acquire(self, name: str, also: Sequence[Write] = ()) -> Lease | None:
        """Take a lease that nobody holds, in one commit with `also`. It never waits."""
        if (lease := self.hold(name)) is None:
            return None
        try:
            if not self._private:
                await self._write(lease, 0, also)
            elif also:
                await self._store.commit(also)
        except Conflict:
            self._pass_on(lease)
            return None
        except BaseException:
            await self.release(lease)
            raise
        return lease

    async def release(self, lease: Lease, also: Sequence[Write] = ()) -> None:
        """Give the lease up, in one commit with `also`, which fails if it was already lost."""
        try:
            if not lease.version:
                if also:
                    await self._store.commit(also)
                return
            with anyio.CancelScope(shield=True):
                await self._commit_with_leaving([_deletion(lease), *also])
        except Conflict as conflict:
            if conflict.key != lease.key:
                self._unreleased[lease] = None
            if also:
                raise lost(conflict.key) from None
        except StoreError:
            self._unreleased[lease] = None
            if also:
                raise
        finally:
            self._pass_on(lease)

    def let_go(self, lease: Lease) -> None:
        """Give the lease up in the commit of the next `release`, or of `sweep`."""
        self._leaving.append(lease)

    async def sweep(self) -> None:
        if self._leaving:
            await self.release(self._leaving.pop())

    async def _commit_with_leaving(self, writes: Sequence[Write]) -> None:
        leaving, self._leaving = self._leaving, []
        try:
            await self._store.commit([*writes, *map(_deletion, leaving)])
        except BaseException as error:
            self._unreleased |= dict.fromkeys(leaving)
            if not (leaving and isinstance(error, Conflict)):
                raise
            await self._delete_unreleased()  # apart, so that neither can fail the other
            await self._store.commit(writes)
        finally:
            for lease in leaving:
                self._pass_on(lease)

    async def keep_alive(self) -> None:
        """Beat while any lease is held, and tell holders whose leases were taken."""
        try:
            while True:
                if not (self._held or self._unreleased):
                    await self._wake.wait()
                await anyio.sleep(self.ttl / 3)
                try:
                    await self._beat()
                except StoreError as error:
                    log.warning("The heartbeat failed, so leases may be lost: %s", error)
        finally:
            with anyio.move_on_after(self.ttl, shield=True):
                try:
                    await self._store.commit([Delete("alive/" + self.holder)])
                except StoreError as error:
                    log.debug("The heartbeat is left to lapse: %s", error)

    async def _delete_unreleased(self) -> None:
        """The newest few: after a long outage, all of them would hold up the heartbeat."""
        for stale in [*islice(reversed(self._unreleased), 100)]:
            if not (version := stale.version) and (entry := await self._store.get(stale.key)):
                ours = entry.value[0] == self.holder and stale.key not in self._held
                version = entry.version if ours else 0
            with suppress(Conflict):  # it was taken over
                if version:
                    await self._store.commit([Delete(stale.key, expect=version)])
            self._unreleased.pop(stale, None)

    async def _beat(self) -> None:
        await self._delete_unreleased()
        held = {key: lease for key, lease in self._held.items() if lease.version}
        if held:
            await self._store.commit([Put("alive/" + self.holder, time.time() + self.ttl)])
        while held:
            try:
                await self._store.commit([Check(k, expect=v.version) for k, v in held.items()])
                return
            except Conflict as conflict:
                lease = held.pop(conflict.key)
                if self._held.get(lease.key) is lease and lease.on_lost is not None:
                    lease.on_lost()
                held = {k: v for k, v in held.items() if self._held.get(k) is v}

    async def _take(self, lease: Lease, wait: bool) -> bool:
        seen, since, pause, expect = None, 0.0, 0.005, 0
        while True:
            try:
                await self._write(lease, expect, ())
                return True
            except Conflict:
                expect = 0
            while entry := await self._store.get(lease.key):
                holder, until = entry.value
                beat = await self._store.get(f"alive/{holder}")
                signs = (entry.version, beat and beat.version)
                if signs != seen:
                    if seen is not None and not wait:
                        return False
                    seen, since = signs, anyio.current_time()
                # Clocks may disagree, so a holder that is watched in silence is dead too.
                if (
                    holder == self.holder
                    or max(until, beat.value if beat else 0) < time.time()
                    or anyio.current_time() - since > self.ttl
                ):
                    expect = entry.version
                    break
                await anyio.sleep(pause)
                pause = min(pause * 2, self.ttl / 12)

    async def _write(self, lease: Lease, expect: int, also: Sequence[Write]) -> None:
        claim = Put(lease.key, [self.holder, time.time() + self.ttl], expect=expect)
        try:
            with anyio.CancelScope(shield=True):
                lease.version = await self._store.commit([claim, *also])
        except BaseException as error:
            if not isinstance(error, Conflict):  # the claim may have landed unseen
                self._unreleased[lease] = None
            raise
        finally:
            self._wake.notify()

    def _pass_on(self, lease: Lease) -> None:
        if self._held.get(lease.key) is not lease:
            return
        if lease.queue:
            following = self._held[lease.key] = Lease(lease.key)
            following.queue = lease.queue
            lease.queue.popleft().set()
        else:
            del self._held[lease.key]


def _deletion(lease: Lease) -> Delete:
    return Delete(lease.key, expect=lease.version)


def lost(key: str) -> LeaseLost:
    return LeaseLost(f"Another process took over {key!r}, so this one has stopped.")
