"""How a child run in another process spends from budgets that exist only in its caller's.

The caller reserves a small share of its budgets for the child. When the child needs more, it
reports what it has spent, gives back the rest of its share, and asks for a new one. It also gives
back a share that it is not using, since another call may be waiting for that room. A budget
with a key needs none of this, because the child draws on it through the store.
"""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from agentkit._guards._budget import (
    UNLIMITED,
    ZERO,
    Account,
    Amount,
    Budget,
    budget_state,
    dump_budget,
    remaining_in,
    spent_of,
)
from agentkit._guards._reservation import Reservation, SpendMeter
from agentkit._runs._scope import Scope

_MAX_SHARE = Amount(tokens=32_000, usd=0.5)
_SHARE_OF_UNRESERVED = 0.25
_RETRY_DELAY = 0.05


class ChildBudget:
    """The caller's side: it grants shares, and charges the budgets for what the child reports."""

    def __init__(self, scope: Scope, child_id: str) -> None:
        self.meter = SpendMeter(child_id, parent=scope.run.spending.meter)
        self._budgets = [budget for budget in scope.config.budgets if budget.key is None]
        self._keyed = [budget for budget in scope.config.budgets if budget.key is not None]
        accounts = [(budget, budget_state(budget).account) for budget in self._budgets]
        self._share = Reservation(accounts)
        self._requested = Reservation(accounts)
        self._reported = ZERO

    def grant(self) -> tuple[list[dict[str, Any]], list[float] | None]:
        """Reserve a first share.

        Returns:
            The child's budgets in their stored form, and the share, if there is one. The share
            belongs to the first budget, which stands for all of the caller's that have no key.
        """
        keyed = [dump_budget(budget) for budget in self._keyed]
        if not self._budgets:
            return keyed, None
        self._reserve_spare_room()
        grant = self._describe()
        step_limits = [b.step_tokens for b in self._budgets if b.step_tokens is not None]
        budget = {**grant["limits"], "step_tokens": min(step_limits, default=None)}
        return [budget, *keyed], grant["share"]

    async def extend(self, request: dict[str, Any], patience: float) -> dict[str, Any]:
        """Answer the child's request for more, waiting at most `patience` seconds for room."""
        self.count(Amount(*request["spent"]))
        await self.release()
        in_use, wanted = Amount(*request["reserved"]), Amount(*request["wanted"])
        if in_use != ZERO:
            self._share.add(in_use)
        with anyio.move_on_after(patience):
            await self._requested.acquire(lambda left: wanted.at_most(left - in_use).not_negative())
            if request["wants_spare"]:
                self._reserve_spare_room()
        return self._describe()

    def count(self, total: Amount) -> None:
        """Charge the budgets for whatever part of the child's total spend is new."""
        self._reported = total
        self.meter.restart()
        self.meter.charge(self._budgets, total, replayed=True)

    def charge_whole_share(self) -> None:
        """Assume that a child which never reported has spent all that it was allowed to."""
        self.count(self._reported + self._share.amount + self._requested.amount)

    async def release(self) -> None:
        await self._share.release()
        await self._requested.release()

    def _reserve_spare_room(self) -> None:
        free = self._share.available()
        share = Amount(free.tokens * _SHARE_OF_UNRESERVED, free.usd * _SHARE_OF_UNRESERVED)
        share = share.at_most(_MAX_SHARE)
        self._share.add(Amount(int(share.tokens), share.usd))

    def _describe(self) -> dict[str, Any]:
        # The child's replay counts what it has spent before, so both numbers include that.
        limit = (self._reported + remaining_in(self._budgets)).not_negative()
        share = self._reported + self._share.amount + self._requested.amount
        limits = {
            "tokens": None if math.isinf(limit.tokens) else int(limit.tokens),
            "usd": None if math.isinf(limit.usd) else limit.usd,
        }
        return {"limits": limits, "share": share.to_data()}


class GrantedAccount(Account):
    """The child's side: it keeps the child within its share, and asks the caller for more.

    Args:
        share: How much the child may spend in all, until it asks again.
        ask_caller: Sends a request to `ChildBudget.extend`, and returns the answer. It returns
            None if the caller is gone.
    """

    is_local = False

    def __init__(
        self,
        share: Amount,
        ask_caller: Callable[[dict[str, Any]], Awaitable[dict[str, Any] | None]],
    ) -> None:
        super().__init__()
        self._share: Amount | None = share
        self._ask_caller = ask_caller
        self._is_asking = False

    def detach(self) -> None:
        """Stop asking the caller. Runs that the child submitted may still hold the budget."""
        self._share = None
        self._released.notify()

    def available(self, budget: Budget) -> Amount:
        return self._unused_share(budget).at_most(self.unreserved(budget))

    def _unused_share(self, budget: Budget) -> Amount:
        if self._share is None:
            return UNLIMITED
        share = Amount(
            math.inf if budget.tokens is None else self._share.tokens,
            math.inf if budget.usd is None else self._share.usd,
        )
        return share - spent_of(budget) - self.reserved

    def has_room(self, budget: Budget, amount: Amount) -> bool:
        if self._share is None:
            return super().has_room(budget, amount)
        return amount == ZERO or amount.fits_in(self.available(budget))

    async def wait_for_room(self, budget: Budget, amount: Amount) -> None:
        if self._share is None or self._is_asking:
            await self._released.wait()
            return
        await self._ask(budget, amount, wants_spare=True)
        await (checkpoint() if self.has_room(budget, amount) else anyio.sleep(_RETRY_DELAY))

    async def publish(self, budget: Budget) -> bool:
        """Report spend that went past the share, and learn what is now left of the budget."""
        while self._share is not None and not ZERO.fits_in(self._unused_share(budget)):
            if self._is_asking:
                await self._released.wait()
            else:
                await self._ask(budget, ZERO, wants_spare=True)
                break
        return True

    async def return_unused_share(self, budget: Budget) -> None:
        """Tell the caller exactly what is in use, unless it knows that already."""
        is_exact = self._share == spent_of(budget) + self.reserved
        if self._share is not None and not (is_exact or self._is_asking):
            await self._ask(budget, ZERO, wants_spare=False)

    async def _ask(self, budget: Budget, wanted: Amount, *, wants_spare: bool) -> None:
        spent, self._is_asking = spent_of(budget), True
        self._share = spent + self.reserved  # the rest goes back, even if no answer comes
        request = {
            "spent": spent.to_data(),
            "reserved": self.reserved.to_data(),
            "wanted": wanted.to_data(),
            "wants_spare": wants_spare,
        }
        try:
            answer = await self._ask_caller(request)
            if answer is not None and self._share is not None:
                budget.tokens, budget.usd = answer["limits"]["tokens"], answer["limits"]["usd"]
                self._share = Amount(*answer["share"])
        finally:
            self._is_asking = False
            self._released.notify()
