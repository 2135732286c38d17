"""Budgets with a key, which all processes share through the store."""

import math
import time
from typing import Any, NamedTuple

import anyio

from agentkit._guards._budget import (
    ZERO,
    Account,
    Amount,
    Budget,
    budget_key,
    budget_state,
    charge_prefix,
    read_stored_spend,
    remaining_in,
    set_spent,
)
from agentkit._ports._store import Delete, Put, Store
from agentkit._storage._leases import Leases
from agentkit._storage._liveness import HolderWatch
from agentkit._values._errors import Conflict, StoreError
from agentkit._values._json import new_id
from agentkit._values._signal import Signal

_POLL = 0.05
_MAX_AGE = 1.0  # how old our view of a budget may be when a call is sized by it
_MAX_RESERVATION_TIME = 600.0  # in case its holder died, or failed to store its release
_MAX_IDLE_ACCOUNTS = 1000


def charge_write(key: str, amount: Amount) -> Put:
    """Return the write that charges `amount` to the budget with this key."""
    return Put(charge_prefix(key) + new_id(), amount.to_data())


class _StoredReservation(NamedTuple):
    tokens: float
    usd: float
    expires_at: float
    ttl: Any
    """The length of the holder's leases. Release 0.1 stored a run id here."""
    holder: str


class SharedAccount(Account):
    """This runtime's view of one keyed budget.

    The store holds one reservation for each runtime, which is the sum of its calls' reservations.
    Calls that need an update at the same time share one, so the cost of a call does not grow
    with the number of concurrent runs.
    """

    is_local = False

    def __init__(self, store: Store, leases: Leases, key: str) -> None:
        super().__init__()
        self._store = store
        self._leases = leases
        self._key = key
        self._spent = ZERO
        self._others: dict[str, _StoredReservation] = {}
        self._watches: dict[str, HolderWatch] = {}
        self._dead: list[_StoredReservation] = []
        self._first_seen: dict[_StoredReservation, float] = {}
        self._waiting_line: anyio.Lock | None = None
        self._has_unpublished_change = False
        self._updated_at = -math.inf
        self._updates_begun = self._updates_ended = 0
        self._update_error: StoreError | None = None
        self._update_ended = Signal()

    @property
    def is_idle(self) -> bool:
        return not self._reservations and self._updates_begun == self._updates_ended

    def unreserved(self, budget: Budget) -> Amount:
        elsewhere = sum((Amount(each.tokens, each.usd) for each in self._others.values()), ZERO)
        return remaining_in([budget]) - self.reserved - elsewhere

    def has_room(self, budget: Budget, amount: Amount) -> bool:
        return not (self._reservations or self._others) or amount.fits_in(self.unreserved(budget))

    def reserve(self, amount: Amount) -> None:
        super().reserve(amount)
        self._has_unpublished_change = True

    def release(self, amount: Amount) -> None:
        super().release(amount)
        self._has_unpublished_change = True

    async def wait_for_room(self, budget: Budget, amount: Amount) -> None:
        if self._waiting_line is None:
            self._waiting_line = anyio.Lock()
        async with self._waiting_line:  # only the first in line is woken, and only it polls
            set_spent(budget, self._spent)
            if self.has_room(budget, amount):
                return
            with anyio.move_on_after(_POLL) as polling:
                await self._released.wait()
            if polling.cancelled_caught:
                await self._find_dead_holders()
            await self.publish(budget)

    async def load(self, budget: Budget) -> None:
        if abs(time.time() - self._updated_at) > _MAX_AGE:
            await self._join_update()
        set_spent(budget, self._spent)

    async def publish(self, budget: Budget) -> bool:
        await self._join_update()
        set_spent(budget, self._spent)
        return ZERO.fits_in(self.unreserved(budget))

    async def _join_update(self) -> None:
        """Wait for an update that begins after this call, and run it if no other task does."""
        wanted = self._updates_begun + 1
        while self._updates_ended < wanted:
            if self._updates_begun > self._updates_ended:
                await self._update_ended.wait()
                continue
            self._updates_begun += 1
            try:
                with anyio.CancelScope(shield=True):  # other tasks depend on it
                    await self._update()
                self._updates_ended, self._update_error = self._updates_begun, None
            except StoreError as error:
                self._updates_ended, self._update_error = self._updates_begun, error
            finally:
                # If asyncio cancelled this task, a waiting one makes the update instead.
                self._updates_begun = self._updates_ended
                self._update_ended.notify()
        if self._update_error is not None:
            raise self._update_error

    async def _update(self) -> None:
        """Add the stored charges to the total, and store this runtime's reservation."""
        # A call stores its charge before it releases its reservation. Taking the reservations
        # first means that each call is counted in at least one of the two.
        reserved, holder = self.reserved, self._leases.holder
        changed, self._has_unpublished_change = self._has_unpublished_change, False
        try:
            while True:
                stored = await read_stored_spend(self._store, self._key)
                now = await self._leases.clock.now()
                found = {k: _StoredReservation(*v) for k, v in stored.reservations.items()}
                others = {
                    name: each
                    for name, each in found.items()
                    if name != holder and not self._has_lapsed(each, now)
                }
                expires_at, ttl = now + _MAX_RESERVATION_TIME, self._leases.ttl
                mine = _StoredReservation(reserved.tokens, reserved.usd, expires_at, ttl, holder)
                held = others if reserved == ZERO else others | {holder: mine}
                if changed or stored.charges or held.keys() != stored.reservations.keys():
                    value = {"tokens": stored.spent.tokens, "usd": stored.spent.usd, "held": held}
                    total = Put(budget_key(self._key), value, expect=stored.version)
                    try:
                        await self._store.commit([total, *(Delete(c.key) for c in stored.charges)])
                    except Conflict:
                        continue
                self._spent, self._others, self._updated_at = stored.spent, others, time.time()
                self._first_seen = {each: self._first_seen[each] for each in others.values()}
                self._dead.clear()
                return
        except BaseException:
            self._has_unpublished_change |= changed
            raise

    def _has_lapsed(self, reservation: _StoredReservation, now: float) -> bool:
        first_seen = self._first_seen.setdefault(reservation, now)
        # Without a shared clock, its expiry is by a clock that may be far from ours.
        is_shared = self._leases.clock.is_shared
        expires_at = reservation.expires_at if is_shared else first_seen + _MAX_RESERVATION_TIME
        return expires_at <= now or reservation in self._dead

    async def _find_dead_holders(self) -> None:
        """Note the reservations of dead processes, which the next update drops."""
        self._watches = {
            name: self._watches.get(name) or self._leases.watch(each.holder)
            for name, each in self._others.items()
        }
        for each, watch in [*zip(self._others.values(), self._watches.values(), strict=True)]:
            ttl = self._leases.ttl if isinstance(each.ttl, str) else each.ttl
            if await watch.check(each.expires_at, expires_at=math.inf, ttl=ttl) == "dead":
                self._dead.append(each)


class BudgetAccounts:
    """Finds the account of any budget, for one runtime."""

    def __init__(self, store: Store, leases: Leases) -> None:
        self._store = store
        self._leases = leases
        self._shared: dict[str, SharedAccount] = {}

    def account_of(self, budget: Budget) -> Account:
        if (key := budget.key) is None:
            return budget_state(budget).account
        # The dictionary is kept in order of last use.
        account = self._shared.pop(key, None) or SharedAccount(self._store, self._leases, key)
        self._shared[key] = account
        if len(self._shared) > _MAX_IDLE_ACCOUNTS:
            oldest = next(iter(self._shared))
            if not (evicted := self._shared.pop(oldest)).is_idle:
                self._shared[oldest] = evicted
        return account
