"""Leases give a run, a session or an agent's name to one process at a time.

A lease is a stored value that names its holder. The holder makes each of its commits conditional
on the version of that value, so once the lease has been taken over, it can write nothing more.
Leases are not renewed one by one. Each runtime keeps one heartbeat that covers all of its leases.
"""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from itertools import islice
from typing import NamedTuple

import anyio

from agentkit._ports._store import Check, Delete, Entry, Put, Store, Write
from agentkit._storage._lease_queue import QueueTicket, queue_is_empty
from agentkit._storage._liveness import HolderWatch, Liveness, StoreClock, heartbeat_key
from agentkit._storage._scanning import scan_all
from agentkit._values._errors import Conflict, LeaseLost, StoreError
from agentkit._values._json import new_id
from agentkit._values._signal import Signal

log = logging.getLogger("agentkit")
_PREFIX = "lease/"
_MAX_QUEUE_POLL = 0.1
_LEASES_PER_CHECK = 200
_MAX_RETRIED_RELEASES = 100  # in one heartbeat, which must not be late after a long outage


class Lease:
    """A lease that this runtime holds, or once held."""

    __slots__ = ("key", "on_lost", "version")

    def __init__(self, key: str) -> None:
        self.key = key
        self.version = 0
        """The version of the stored value. It stays 0 on a private store, which stores none."""
        self.on_lost: Callable[[], None] | None = None
        """Called if the heartbeat finds that another process has taken the lease."""

    def still_held(self) -> Check:
        """Return a condition that fails a commit if the lease has been taken over."""
        return Check(self.key, expect=self.version)


class StoredLease(NamedTuple):
    """A lease as the store has it."""

    name: str
    version: int
    holder: str
    expires_at: float
    ttl: float


class Leases:
    """The leases of one runtime.

    Args:
        store: Where the leases are kept.
        ttl: How many seconds of silence it takes before others may take this runtime's leases.
        private: No other runtime can reach the store, so the leases are kept in memory only.
    """

    def __init__(self, store: Store, *, ttl: float, private: bool) -> None:
        self.holder = new_id()
        """Identifies this runtime."""
        self.ttl = ttl
        self._store = store
        self.clock = StoreClock(store)
        self._private = private
        self._held: dict[str, Lease] = {}  # including those that are still being claimed
        self._local_waiters: dict[str, deque[anyio.Event]] = {}
        self._deferred: list[Lease] = []  # to be released in the next release's commit
        self._failed_releases: dict[Lease, None] = {}
        self._watches: dict[str, HolderWatch] = {}
        self._claimed = Signal()

    def is_held_here(self, name: str) -> bool:
        return _PREFIX + name in self._held

    def watch(self, holder: str) -> HolderWatch:
        """Return an object that tells whether the runtime `holder` is alive."""
        return HolderWatch(self._store, self.clock, holder)

    # Taking leases

    def acquire_locally(self, name: str) -> Lease | None:
        """Take a lease against this runtime's own tasks only. Return None if one of them has it."""
        lease = Lease(_PREFIX + name)
        return lease if self._held.setdefault(lease.key, lease) is lease else None

    async def acquire_if_free(self, name: str, writes: Sequence[Write] = ()) -> Lease | None:
        """Take a lease that nobody holds, in one commit with `writes`. Return None on conflict."""
        if (lease := self.acquire_locally(name)) is None:
            return None
        try:
            if self._private:
                await self._store.commit(writes)
            else:
                await self._claim(lease, 0, writes)
        except Conflict:
            self._hand_over(lease)
            return None
        except BaseException:
            self._hand_over(lease)
            raise
        return lease

    async def acquire_unless_alive(self, name: str) -> Lease | None:
        """Take a lease that is free or whose holder is dead. Return None if the holder is alive."""
        if (lease := self.acquire_locally(name)) is None:
            return None
        try:
            if self._private or await self._claim_when_free(lease, give_up_if_alive=True):
                return lease
        except BaseException:
            self._hand_over(lease)
            raise
        self._hand_over(lease)
        return None

    async def acquire(
        self,
        name: str,
        *,
        in_order: bool = False,
        while_waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Lease:
        """Take a lease, waiting until its holder releases it or dies.

        Args:
            name: What the lease is for.
            in_order: Serve waiters in order of arrival across processes, and not only here.
            while_waiting: Makes a context manager that is entered if the lease is not free.
        """
        arrived_at = time.time()
        with ExitStack() as stack:
            lease = self.acquire_locally(name)
            has_waited = lease is None
            if lease is None:
                stack.enter_context(while_waiting())
                lease = await self._wait_locally(_PREFIX + name)
            if self._private:
                return lease
            ticket = None
            try:
                with suppress(Conflict):
                    await self._claim(lease, 0, [queue_is_empty(name)] if in_order else ())
                    return lease
                if not has_waited:
                    stack.enter_context(while_waiting())
                if in_order:
                    arrived_at += await self.clock.offset()
                    ticket = QueueTicket(
                        self._store, name, self.holder, arrived_at=arrived_at, patience=self.ttl / 3
                    )
                await self._claim_when_free(lease, ticket=ticket)
                return lease
            except BaseException:
                try:
                    if ticket is not None:
                        await ticket.leave()
                finally:
                    self._hand_over(lease)
                raise

    async def _wait_locally(self, key: str) -> Lease:
        """Queue behind the tasks of this runtime that hold the lease or are waiting for it."""
        turn = anyio.Event()
        waiters = self._local_waiters.setdefault(key, deque())
        waiters.append(turn)
        try:
            await turn.wait()
        except BaseException:
            if turn.is_set():
                self._hand_over(self._held[key])
            else:
                waiters.remove(turn)
            raise
        return self._held[key]

    async def _claim_when_free(
        self, lease: Lease, *, give_up_if_alive: bool = False, ticket: QueueTicket | None = None
    ) -> bool:
        watch: HolderWatch | None = None
        for delay in self._poll_delays(_MAX_QUEUE_POLL if ticket else self.ttl):
            entry = await self._store.get(lease.key)
            stored = None if entry is None else self._parse(entry)
            conditions: list[Write] = []
            # A stored lease in our own name is one that we failed to release.
            is_free = stored is None or stored.holder == self.holder
            if stored is not None and not is_free:
                if watch is None or watch.holder != stored.holder:
                    watch = self.watch(stored.holder)
                state = await _check(watch, [stored])
                if state == "alive" and give_up_if_alive:
                    break
                is_free, conditions = state == "dead", [watch.still_silent()]
            if ticket is not None:
                leave_queue = await ticket.take_turn(lease_is_free=is_free)
                is_free = leave_queue is not None
                conditions += [leave_queue] if leave_queue else []
            if is_free:
                with suppress(Conflict):
                    await self._claim(lease, stored.version if stored else 0, conditions)
                    return True
            await anyio.sleep(delay)
        return False

    async def _claim(self, lease: Lease, version: int, writes: Sequence[Write]) -> None:
        value = [self.holder, await self.clock.now() + self.ttl, self.ttl]
        try:
            with anyio.CancelScope(shield=True):
                claim = Put(lease.key, value, expect=version)
                lease.version = await self._store.commit([claim, *writes])
        except BaseException as error:
            if not isinstance(error, Conflict):  # the commit may have been made all the same
                self._failed_releases[lease] = None
            raise
        finally:
            self._claimed.notify()

    def _poll_delays(self, longest: float) -> Iterator[float]:
        delay = 0.005
        while True:
            yield delay
            delay = min(delay * 2, self.ttl / 12, longest)

    def _parse(self, entry: Entry) -> StoredLease:
        holder, expires_at, *rest = entry.value  # release 0.1 did not store the ttl
        name = entry.key.removeprefix(_PREFIX)
        return StoredLease(name, entry.version, holder, expires_at, rest[0] if rest else self.ttl)

    # Releasing leases

    async def release(
        self, lease: Lease, writes: Sequence[Write] = (), *, after_conflict: Sequence[Write] = ()
    ) -> None:
        """Give up a lease, in one commit with `writes`.

        If the store fails, the heartbeat releases the lease later. If `writes` conflict, the
        commit is made with `after_conflict` instead.

        Raises:
            LeaseLost: There are `writes`, and the lease had been taken over. Nothing was written.
            StoreError: There are `writes`, and the store failed.
        """
        try:
            try:
                await self._commit_release(lease, writes)
            except Conflict as conflict:
                if conflict.key == lease.key or not after_conflict:
                    raise
                await self._commit_release(lease, after_conflict)
        except Conflict as conflict:
            if conflict.key != lease.key:
                self._failed_releases[lease] = None
            if writes:
                raise lease_lost(conflict.key) from None
        except StoreError:
            self._failed_releases[lease] = None
            if writes:
                raise
        finally:
            self._hand_over(lease)

    async def _commit_release(self, lease: Lease, writes: Sequence[Write]) -> None:
        if lease.version:
            with anyio.CancelScope(shield=True):
                await self._commit_with_deferred([_deletion(lease), *writes])
        elif writes:
            await self._store.commit(writes)

    def defer_release(self, lease: Lease) -> None:
        """Give up a lease in the commit of the next `release`, which saves a sync to disk.

        The caller must see that `release_deferred` is called soon, in case there is no other.
        """
        self._deferred.append(lease)

    async def release_deferred(self) -> None:
        if self._deferred:
            await self.release(self._deferred.pop())

    async def _commit_with_deferred(self, writes: Sequence[Write]) -> None:
        deferred, self._deferred = self._deferred, []
        try:
            await self._store.commit([*writes, *map(_deletion, deferred)])
        except BaseException as error:
            self._failed_releases |= dict.fromkeys(deferred)
            if not (deferred and isinstance(error, Conflict)):
                raise
            # One of the leases was lost. Release them separately, so that the others are not hurt.
            await self._retry_releases()
            await self._store.commit(writes)
        finally:
            for lease in deferred:
                self._hand_over(lease)

    async def _retry_releases(self) -> None:
        for lease in [*islice(reversed(self._failed_releases), _MAX_RETRIED_RELEASES)]:
            version = lease.version
            if not version and (entry := await self._store.get(lease.key)):
                is_ours = self._parse(entry).holder == self.holder and lease.key not in self._held
                version = entry.version if is_ours else 0
            if version:
                with suppress(Conflict):  # it has been taken over
                    await self._store.commit([Delete(lease.key, expect=version)])
            self._failed_releases.pop(lease, None)

    def _hand_over(self, lease: Lease) -> None:
        """Let the next task of this runtime that wants the lease go on. It writes nothing."""
        if self._held.get(lease.key) is not lease:
            return
        if waiters := self._local_waiters.get(lease.key):
            self._held[lease.key] = Lease(lease.key)
            waiters.popleft().set()
        else:
            del self._held[lease.key]
            self._local_waiters.pop(lease.key, None)

    # The heartbeat

    async def keep_alive(self) -> None:
        """Keep the heartbeat going whenever a lease is held, until cancelled."""
        try:
            while True:
                if not (self._held or self._failed_releases):
                    await self._claimed.wait()
                await anyio.sleep(self.ttl / 3)
                try:
                    await self._beat()
                except StoreError as error:
                    log.warning("The heartbeat failed, so leases may be lost: %s", error)
        finally:
            with anyio.move_on_after(self.ttl, shield=True):
                try:
                    await self._retry_releases()
                    await self._store.commit([Delete(heartbeat_key(self.holder))])
                except StoreError as error:
                    log.debug("The heartbeat could not be deleted, and will expire: %s", error)

    async def _beat(self) -> None:
        await self._retry_releases()
        held = [lease for lease in self._held.values() if lease.version]
        if held:
            expires_at = await self.clock.now() + self.ttl
            await self._store.commit([Put(heartbeat_key(self.holder), expires_at)])
        # A lease that is released meanwhile fails its batch, so the batches are kept small.
        # The next heartbeat must not be late, and a lost lease also shows at its next commit.
        with anyio.move_on_after(self.ttl / 3):
            for start in range(0, len(held), _LEASES_PER_CHECK):
                await self._report_lost(held[start : start + _LEASES_PER_CHECK])

    async def _report_lost(self, leases: Sequence[Lease]) -> None:
        """Call `on_lost` for each of these leases that another process has taken."""
        while leases := [lease for lease in leases if self._held.get(lease.key) is lease]:
            try:
                await self._store.commit([lease.still_held() for lease in leases])
                return
            except Conflict as conflict:
                lost = next(lease for lease in leases if lease.key == conflict.key)
                leases = [lease for lease in leases if lease is not lost]
                if self._held.get(lost.key) is lost and lost.on_lost is not None:
                    lost.on_lost()

    # Cleaning up after other processes

    async def held_by_others(self) -> dict[str, list[StoredLease]]:
        """Return the stored leases of all other runtimes, by holder."""
        by_holder: defaultdict[str, list[StoredLease]] = defaultdict(list)
        for entry in await scan_all(self._store, _PREFIX):
            if (stored := self._parse(entry)).holder != self.holder:
                by_holder[stored.holder].append(stored)
        self._watches = {name: self._watches.get(name) or self.watch(name) for name in by_holder}
        return dict(by_holder)

    async def delete_if_dead(self, leases: Sequence[StoredLease], *, wait: bool) -> bool:
        """Delete some leases of one holder if it is dead, and return whether it is.

        With `wait`, watch the holder until that is known. Otherwise look only once.
        """
        holder = leases[0].holder
        watch = self._watches.get(holder) or self.watch(holder)
        delays = self._poll_delays(self.ttl)
        state = await _check(watch, leases)  # a sign of life since an earlier call may be old
        while wait and state != "dead":
            await anyio.sleep(next(delays))
            if (state := await _check(watch, leases)) == "alive":
                break
        if state != "dead":
            return False
        for lease in leases:
            with suppress(Conflict):
                deletion = Delete(_PREFIX + lease.name, expect=lease.version)
                await self._store.commit([deletion, watch.still_silent()])
        return True


async def _check(watch: HolderWatch, leases: Sequence[StoredLease]) -> Liveness:
    newest = max(leases, key=lambda lease: lease.version)
    return await watch.check(newest.version, expires_at=newest.expires_at, ttl=newest.ttl)


def _deletion(lease: Lease) -> Delete:
    return Delete(lease.key, expect=lease.version)


def lease_lost(key: str) -> LeaseLost:
    return LeaseLost(f"Another process took over {key!r}, so this one has stopped.")
