"""Reserving room in budgets before a call, and counting what was spent afterwards."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import reduce

import anyio

from agentkit._guards._budget import (
    UNLIMITED,
    ZERO,
    Account,
    Amount,
    Budget,
    budget_state,
    remaining_in,
    set_spent,
    spent_of,
)
from agentkit._values._errors import StoreError


class Reservation:
    """Room that is reserved in all of some budgets, or in none of them."""

    def __init__(self, accounts: Sequence[tuple[Budget, Account]]) -> None:
        self._accounts = accounts
        self._amounts: list[Amount] = []

    @property
    def amount(self) -> Amount:
        """How much is reserved."""
        return sum(self._amounts, ZERO)

    def unreserved(self) -> Amount:
        """Return how much is neither spent nor reserved, in the tightest of the budgets."""
        return _least(account.unreserved(budget) for budget, account in self._accounts)

    def available(self) -> Amount:
        """Return how much more could be reserved at once."""
        return _least(account.available(budget) for budget, account in self._accounts)

    async def acquire(self, choose: Callable[[Amount], Amount]) -> None:
        """Reserve room. If other calls have reserved it, wait until they finish.

        The caller must call `release` afterwards, even if this raises.

        Args:
            choose: Takes what is left to spend, and returns how much of that to reserve.
                It may raise `BudgetExceeded`.
        """
        for budget, account in self._accounts:
            await account.load(budget)
        while True:
            amount = choose(remaining_in(budget for budget, _ in self._accounts))
            for budget, account in self._accounts:
                if not account.has_room(budget, amount):
                    await account.wait_for_room(budget, amount)
                    break
            else:
                self.add(amount)
                if all([await account.publish(budget) for budget, account in self._accounts]):
                    return
                await self.release()  # another process took the room first

    def add(self, amount: Amount) -> None:
        """Reserve `amount` without checking that there is room."""
        self._amounts.append(amount)
        for _, account in self._accounts:
            account.reserve(amount)

    async def release(self) -> None:
        """Give back everything that is reserved."""
        amounts, self._amounts = self._amounts, []
        for _, account in self._accounts:
            for amount in amounts:
                account.release(amount)
        for budget, account in self._accounts:
            if amounts and budget.key is not None:
                # If this fails, the next update of the budget publishes the release.
                with anyio.CancelScope(shield=True), suppress(StoreError):
                    await account.publish(budget)


def _least(amounts: Iterable[Amount]) -> Amount:
    return reduce(Amount.at_most, amounts, UNLIMITED).not_negative()


class SpendMeter:
    """Charges a run's spend to the budgets that have no key, exactly once.

    A replay goes over spend that a budget object may have been charged already, or may not have
    been, if the object was made after a restart. So the meter remembers how much of the run's
    spend each budget has counted, and charges a replay only for what goes beyond that.

    Args:
        name: Identifies the run across its attempts.
        parent: For a child run, the meter of its caller, which the charges go through.
    """

    def __init__(self, name: str, parent: "SpendMeter | None" = None) -> None:
        self._name = name
        self._parent = parent
        self._seen: dict[Budget, Amount] = {}  # in this attempt, replayed or not
        self._counted: dict[Budget, Amount] = {}  # in all attempts

    def charge(self, budgets: Sequence[Budget], amount: Amount, *, replayed: bool) -> None:
        """Count spend against those of the budgets that have no key."""
        for budget in budgets:
            if budget.key is not None:
                continue
            if budget not in self._counted:
                self._counted[budget] = budget_state(budget).counted_runs.pop(self._name, ZERO)
            seen = self._seen[budget] = self._seen.get(budget, ZERO) + amount
            new = (seen - self._counted[budget]).not_negative() if replayed else amount
            self._counted[budget] += new
            if self._parent is None:
                set_spent(budget, spent_of(budget) + new)
            else:
                self._parent.charge([budget], new, replayed=replayed)

    def restart(self) -> None:
        """Begin another attempt at the child run, which replays its spend from the start."""
        self._seen.clear()

    def keep_for_resume(self) -> None:
        """Leave with each budget what it has counted, for the run's next attempt."""
        for budget, counted in self._counted.items():
            budget_state(budget).counted_runs[self._name] = counted
