"""Caps on tokens and money."""

import math
from typing import Any
from weakref import WeakValueDictionary

from agentkit._ports._store import Store, store_key
from agentkit._values._errors import UsageError
from agentkit._values._json import new_id
from agentkit._values._signal import Signal
from agentkit._values._usage import Usage

_alive: "WeakValueDictionary[str, Budget]" = WeakValueDictionary()


class Budget:
    """A cap on what runs may spend. Every run that is given this object draws on it.

    `step_tokens` caps each model call. With a `key`, the spend lives in the store and is shared
    by every process; put the period in the key, as in `"acme/2026-12"`.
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
                raise UsageError(f"A budget's {name} must be a number from 0 up, not {limit!r}.")
        self.tokens = tokens
        self.usd = usd
        self.step_tokens = step_tokens
        self.key = key
        self.spent_tokens = 0
        """With a `key`, this and `spent_usd` are as last seen in the store: see `refresh`."""
        self.spent_usd = 0.0
        self._id: str | None = None
        self._origin: Budget | None = None  # the agent's default that this is a copy of
        self._held: dict[str, list[Any]] = {}  # reservation id: [tokens, usd, ...]
        self._freed = Signal()
        self._charged_runs: set[str] = set()  # unfinished runs whose spend so far is counted

    @property
    def used(self) -> float:
        """The fraction that is spent of whichever cap is nearer."""
        pairs = ((self.spent_tokens, self.tokens), (self.spent_usd, self.usd))
        return max((s / cap if cap else 1.0 for s, cap in pairs if cap is not None), default=0.0)

    async def refresh(self, store: Store) -> None:
        """Read the spend of a budget with a `key` from the store."""
        if self.key is not None and (entry := await store.get(store_key("budget", self.key))):
            self.spent_tokens, self.spent_usd = entry.value["tokens"], entry.value["usd"]

    def __repr__(self) -> str:
        options = ((name, getattr(self, name)) for name in ("tokens", "usd", "step_tokens", "key"))
        return f"Budget({', '.join(f'{k}={v!r}' for k, v in options if v is not None)})"

    def _add(self, usage: Usage) -> None:
        self.spent_tokens += usage.total_tokens
        self.spent_usd += usage.usd


def for_one_run(default: Budget) -> Budget:
    """An agent's default budget caps each run, unless it has a key."""
    if default.key is not None:
        return default
    copy = Budget(tokens=default.tokens, usd=default.usd, step_tokens=default.step_tokens)
    copy._origin = default
    return copy


def dump_budget(budget: Budget) -> dict[str, Any]:
    data: dict[str, Any] = {
        "tokens": budget.tokens,
        "usd": budget.usd,
        "step_tokens": budget.step_tokens,
    }
    if budget.key is not None:
        return data | {"key": budget.key}
    if budget._id is None:
        budget._id = new_id()
        _alive[budget._id] = budget
    return data | {"id": budget._id, "spent": [budget.spent_tokens, budget.spent_usd]}


def load_budget(data: dict[str, Any]) -> Budget:
    """The same object if it is alive in this process, and otherwise one with what was left."""
    if (alive := _alive.get(data.get("id", ""))) is not None:
        return alive
    budget = Budget(**{name: data.get(name) for name in ("tokens", "usd", "step_tokens", "key")})
    budget.spent_tokens, budget.spent_usd = data.get("spent", (0, 0.0))
    if "id" in data:
        budget._id = data["id"]
        _alive[data["id"]] = budget
    return budget
