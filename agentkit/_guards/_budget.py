"""Limits on tokens and money, and the accounts that track what is reserved against them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from agentkit._ports._store import Entry, Store, store_key
from agentkit._values._errors import UsageError
from agentkit._values._json import new_id
from agentkit._values._signal import Signal
from agentkit._values._usage import Usage

_USD_TOLERANCE = 1e-12  # sums of floats are not exact

# A run that is resumed in this process draws on the same object as before, if it still exists.
_budgets_by_id: "WeakValueDictionary[str, Budget]" = WeakValueDictionary()


@dataclass(frozen=True, slots=True)
class Amount:
    """A number of tokens and of US dollars. Infinity means that there is no limit."""

    tokens: float = 0
    usd: float = 0.0

    @classmethod
    def of(cls, usage: Usage) -> "Amount":
        return cls(usage.total_tokens, usage.usd)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.usd + other.usd)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens - other.tokens, self.usd - other.usd)

    def fits_in(self, limit: "Amount") -> bool:
        return self.tokens <= limit.tokens and self.usd <= limit.usd + _USD_TOLERANCE

    def at_most(self, limit: "Amount") -> "Amount":
        return Amount(min(self.tokens, limit.tokens), min(self.usd, limit.usd))

    def not_negative(self) -> "Amount":
        return Amount(max(0, self.tokens), max(0.0, self.usd))

    def to_data(self) -> list[float]:
        return [self.tokens, self.usd]


ZERO = Amount()
UNLIMITED = Amount(math.inf, math.inf)


class Budget:
    """A limit on what runs may spend. All runs that are given this object share it.

    A model call that the budget cannot cover fails with `BudgetExceeded`. The size of a call's
    input is an estimate, so each call can overshoot the limit by the error of that estimate.

    Args:
        tokens: The most input and output tokens, in all. None means no limit.
        usd: The most US dollars, in all. Every model that is called then needs a price.
        step_tokens: The most tokens for each model call.
        key: Keeps the spend in the store under this name, so that it is shared by every process and
            survives a restart. Put the period in the key, as in `"acme/2026-12"`.

    Attributes:
        spent_tokens: The tokens that have been spent. With a `key`, this is the value that was last
            read from the store. It is 0 on a new object until a run uses the budget or you call
            `refresh`.
        spent_usd: The US dollars that have been spent. It is updated like `spent_tokens`.

    Raises:
        UsageError: A limit is negative or is not a number.
    """

    def __init__(
        self,
        *,
        tokens: int | None = None,
        usd: float | None = None,
        step_tokens: int | None = None,
        key: str | None = None,
    ) -> None:
        for name, limit in (("tokens", tokens), ("usd", usd), ("step_tokens", step_tokens)):
            if limit is not None and not (isinstance(limit, int | float) and 0 <= limit < math.inf):
                raise UsageError(
                    f"A budget's {name} must be a number from 0 up, but got {limit!r}."
                )
        self.tokens = tokens
        self.usd = usd
        self.step_tokens = step_tokens
        self.key = key
        self.spent_tokens = 0
        self.spent_usd = 0.0
        self._state = BudgetState()

    @property
    def used(self) -> float:
        """The fraction that has been spent, of the limit that is closest to being reached."""
        pairs = ((self.spent_tokens, self.tokens), (self.spent_usd, self.usd))
        fractions = (spent / limit if limit else 1.0 for spent, limit in pairs if limit is not None)
        return max(fractions, default=0.0)

    async def refresh(self, store: Store) -> None:
        """Update `spent_tokens` and `spent_usd` from the store, if the budget has a `key`.

        Call this before you report the spend after a restart, or when other processes share the
        budget. Runs read the store by themselves, so the limit holds without it.

        Args:
            store: The store of the runtimes that use the budget, such as `runtime.store`.

        Raises:
            StoreError: The store could not be read.
        """
        if self.key is None:
            return
        while True:
            stored = await read_stored_spend(store, self.key)
            # Another process may have added the charges to the total between the two reads.
            latest = await store.get(budget_key(self.key))
            if (latest.version if latest else 0) == stored.version:
                set_spent(self, stored.spent)
                return

    def __repr__(self) -> str:
        options = ((name, getattr(self, name)) for name in ("tokens", "usd", "step_tokens", "key"))
        return f"Budget({', '.join(f'{k}={v!r}' for k, v in options if v is not None)})"


class Account:
    """Tracks how much of a budget is reserved by calls that are in progress.

    This class serves a budget that exists in one process. Subclasses serve a budget that is
    shared through the store, and the share that a remote child run gets from its caller.
    """

    is_local = True
    """No other process needs to know what is spent."""

    def __init__(self) -> None:
        self.reserved = ZERO
        self._reservations = 0
        self._released = Signal()

    def unreserved(self, budget: Budget) -> Amount:
        """Return how much of `budget` is neither spent nor reserved."""
        return remaining_in([budget]) - self.reserved

    def available(self, budget: Budget) -> Amount:
        """Return how much of what is unreserved can be had without asking another process."""
        return self.unreserved(budget)

    def has_room(self, budget: Budget, amount: Amount) -> bool:
        """Return whether `amount` can be reserved right now."""
        return not self._reservations or amount.fits_in(self.unreserved(budget))

    def reserve(self, amount: Amount) -> None:
        self.reserved += amount
        self._reservations += 1

    def release(self, amount: Amount) -> None:
        self._reservations -= 1
        self.reserved = self.reserved - amount if self._reservations else ZERO
        self._released.notify()

    async def wait_for_room(self, budget: Budget, amount: Amount) -> None:
        """Wait until it is worth asking `has_room` again."""
        await self._released.wait()

    async def load(self, budget: Budget) -> None:
        """Bring the budget's spend up to date, if it is kept somewhere else."""

    async def publish(self, budget: Budget) -> bool:
        """Tell other processes what is reserved here, and return whether it all still fits."""
        return True


@dataclass(slots=True)
class BudgetState:
    """What the kernel keeps about a budget."""

    account: Account = field(default_factory=Account)
    id: str | None = None
    copied_from: Budget | None = None
    """The agent's default budget, if this is the copy that was made for one run."""
    counted_runs: dict[str, Amount] = field(default_factory=dict)
    """What each unfinished run has spent so far. Its replay must not be charged that again."""


def budget_state(budget: Budget) -> BudgetState:
    """Return the kernel's state of a budget, which is not part of the public API."""
    return budget._state  # noqa: SLF001


def spent_of(budget: Budget) -> Amount:
    return Amount(budget.spent_tokens, budget.spent_usd)


def set_spent(budget: Budget, spent: Amount) -> None:
    budget.spent_tokens, budget.spent_usd = spent.tokens, spent.usd  # type: ignore[assignment]


def remaining_in(budgets: Iterable[Budget]) -> Amount:
    """Return what is left to spend under all of the budgets. It is negative if one is overspent."""
    tokens = usd = math.inf
    for budget in budgets:
        if budget.tokens is not None:
            tokens = min(tokens, budget.tokens - budget.spent_tokens)
        if budget.usd is not None:
            usd = min(usd, budget.usd - budget.spent_usd)
    return Amount(tokens, usd)


def budget_for_one_run(default: Budget) -> Budget:
    """Copy an agent's default budget, which limits each run separately unless it has a key."""
    if default.key is not None:
        return default
    copy = Budget(tokens=default.tokens, usd=default.usd, step_tokens=default.step_tokens)
    budget_state(copy).copied_from = default
    return copy


def dump_budget(budget: Budget) -> dict[str, Any]:
    """Return the budget as JSON data, for a run's header or a message."""
    limits = {"tokens": budget.tokens, "usd": budget.usd, "step_tokens": budget.step_tokens}
    if budget.key is not None:
        return {**limits, "key": budget.key}
    state = budget_state(budget)
    if state.id is None:
        state.id = new_id()
        _budgets_by_id[state.id] = budget
    return {**limits, "id": state.id, "spent": spent_of(budget).to_data()}


def load_budget(data: dict[str, Any]) -> Budget:
    """Return the dumped object if this process still has it, or else a budget like it."""
    if (existing := _budgets_by_id.get(data.get("id", ""))) is not None:
        return existing
    budget = Budget(**{name: data.get(name) for name in ("tokens", "usd", "step_tokens", "key")})
    set_spent(budget, Amount(*data.get("spent", ())))
    if "id" in data:
        budget_state(budget).id = data["id"]
        _budgets_by_id[data["id"]] = budget
    return budget


@dataclass(slots=True)
class StoredSpend:
    """A keyed budget as the store has it.

    A run charges the budget by storing the charge under a key of its own, in the same commit as
    the journal record of the spend. That write cannot conflict with another run's. Whoever next
    updates the budget adds the charges to the total and deletes them.
    """

    spent: Amount
    """The total, including `charges`."""
    charges: Sequence[Entry]
    reservations: dict[str, list[Any]]
    version: int


def budget_key(key: str) -> str:
    return store_key("budget", key)


def charge_prefix(key: str) -> str:
    return f"{budget_key(key)}/charge/"


async def read_stored_spend(store: Store, key: str) -> StoredSpend:
    entry = await store.get(budget_key(key))
    charges = await store.list(charge_prefix(key))
    value: Any = entry.value if entry else {"tokens": 0, "usd": 0.0, "held": {}}
    spent = sum((Amount(*each.value) for each in charges), Amount(value["tokens"], value["usd"]))
    return StoredSpend(spent, charges, value["held"], entry.version if entry else 0)
