"""Charging what one attempt spends to the budgets of its run."""

from collections.abc import Sequence
from contextlib import suppress

from agentkit._guards._budget import Amount, Budget
from agentkit._guards._reservation import SpendMeter
from agentkit._storage._headers import RunHeader, origin_of
from agentkit._storage._journal import Journal
from agentkit._storage._shared_budgets import BudgetAccounts, charge_write
from agentkit._values._errors import StoreError


class Spending:
    """Charges one attempt's spend, and keeps the budgets that processes share up to date.

    Args:
        run_id: The run's id.
        header: The run's stored header.
        journal: The attempt's journal, whose commits carry the charges to keyed budgets.
        accounts: The runtime's accounts of keyed budgets.
        callers_meter: The meter to use, if the run is a child that runs in its caller's task.
    """

    def __init__(
        self,
        run_id: str,
        header: RunHeader,
        journal: Journal,
        accounts: BudgetAccounts,
        callers_meter: SpendMeter | None,
    ) -> None:
        self._run_id = run_id
        self._header = header
        self._journal = journal
        self._accounts = accounts
        self._meter = callers_meter
        self._owns_meter = callers_meter is None
        self.stale_budgets: list[Budget] = []
        """The budgets that must be brought up to date before the run's next call."""

    @property
    def meter(self) -> SpendMeter:
        if self._meter is None:
            self._meter = SpendMeter("{}@{}".format(*origin_of(self._run_id, self._header)))
        return self._meter

    def charge(self, budgets: Sequence[Budget], amount: Amount, record_key: str) -> None:
        """Charge new spend. A keyed budget is charged in the same commit as the spend's record."""
        self.meter.charge(budgets, amount, replayed=False)
        if writes := [charge_write(b.key, amount) for b in budgets if b.key is not None]:
            self._journal.add_charges(record_key, writes)

    def update_later(self, budget: Budget) -> None:
        """Have a budget that other processes share brought up to date before the next call."""
        self.stale_budgets.append(budget)

    async def write_charges(self) -> None:
        """Store the charges to keyed budgets, and bring the stale budgets up to date."""
        await self._journal.commit()
        budgets, self.stale_budgets = dict.fromkeys(self.stale_budgets), []
        for budget in budgets:
            with suppress(StoreError):  # the charge is stored, and the next update will see it
                await self._accounts.account_of(budget).publish(budget)

    async def write_last_charges(self) -> None:
        """Store the charges when the attempt ends, and update only the keyed budgets."""
        # A child's result tells its caller about the budgets that have no key.
        self.stale_budgets = [budget for budget in self.stale_budgets if budget.key is not None]
        await self.write_charges()

    def keep_for_resume(self) -> None:
        """Remember what was charged, so that a later attempt's replay does not charge it again."""
        if self._meter is not None and self._owns_meter:
            self._meter.keep_for_resume()
