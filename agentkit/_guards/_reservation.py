"""Holding room in several budgets at once, then settling what was really used."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import anyio

from agentkit._guards._budget import Budget
from agentkit._ports._store import Put, Store, Write, store_key
from agentkit._values._errors import BudgetExceeded, Conflict
from agentkit._values._json import new_id
from agentkit._values._usage import Price, Usage

DEFAULT_MAX_TOKENS = 4096
_LONGEST_HOLD = 600.0  # a dead process's reservation on a keyed budget lapses after this
_POLL = 0.05

Commit = Callable[[Sequence[Write]], Awaitable[object]]


@dataclass(slots=True)
class Room:
    """What is left of the tightest of some budgets."""

    tokens: float
    usd: float


Claim = Callable[[Room], tuple[float, float]]
"""Says how many tokens and dollars to hold, given the room that is unspent."""


class Reservation:
    """Room held in every one of `budgets`, or in none."""

    def __init__(self, budgets: Sequence[Budget], store: Store, run_id: str, attempt: str) -> None:
        self._local = [budget for budget in budgets if budget.key is None]
        self._keyed = [budget for budget in budgets if budget.key is not None]
        self._store = store
        self._owner = [run_id, attempt]
        self._id = new_id()
        self._held = False

    async def hold(self, claim: Claim) -> None:
        """Reserve, waiting while only other calls' reservations stand in the way."""
        while True:
            shared = await self._load()
            budgets = [*self._local, *(budget for budget, _ in shared)]
            tokens, usd = claim(room_in(budgets))
            blocked = next((b for b in budgets if not _fits(b, tokens, usd)), None)
            if blocked is None:
                left = anyio.current_effective_deadline() - anyio.current_time()
                until = time.time() + max(0.0, min(left, _LONGEST_HOLD))
                amounts = [0 if math.isinf(amount) else amount for amount in (tokens, usd)]
                for budget in budgets:
                    budget._held[self._id] = [*amounts, until, *self._owner]
                self._held = True
                try:
                    if shared:
                        await self._store.commit(_writes(shared))
                    return
                except Conflict:
                    self._release()
                    self._held = False
            elif blocked.key is None:
                await blocked._freed.wait()
            else:
                await anyio.sleep(_POLL)

    async def settle(self, usage: Usage | None, commit: Commit | None = None) -> None:
        """Give the room back and charge `usage`. Keyed budgets are written through `commit`."""
        held, self._held = self._held, False
        self._release()
        for budget in self._local if usage is not None else ():
            budget._add(usage)  # type: ignore[arg-type]
        if not self._keyed or not (held or usage):
            return
        with anyio.CancelScope(shield=True):
            while True:
                shared = await self._load()
                for budget, _ in shared:
                    budget._held.pop(self._id, None)
                    budget._add(usage or Usage())
                try:
                    await (commit or self._store.commit)(_writes(shared))
                except Conflict:
                    continue
                for mine, (seen, _) in zip(self._keyed, shared, strict=True):
                    mine.spent_tokens, mine.spent_usd = seen.spent_tokens, seen.spent_usd
                return

    def _release(self) -> None:
        for budget in self._local:
            if budget._held.pop(self._id, None) is not None:
                budget._freed.notify()

    async def _load(self) -> list[tuple[Budget, int]]:
        """A private copy of each keyed budget as the store has it, with its version."""
        loaded = []
        for budget in self._keyed:
            copy = Budget(tokens=budget.tokens, usd=budget.usd, key=budget.key)
            entry = await self._store.get(store_key("budget", budget.key))
            if entry is not None:
                copy.spent_tokens, copy.spent_usd = entry.value["tokens"], entry.value["usd"]
                budget.spent_tokens, budget.spent_usd = copy.spent_tokens, copy.spent_usd
                run_id, attempt = self._owner
                copy._held = {
                    name: hold
                    for name, hold in entry.value["held"].items()
                    if hold[2] > time.time() and (hold[3] != run_id or hold[4] == attempt)
                }
            loaded.append((copy, entry.version if entry else 0))
        return loaded


def _writes(shared: Sequence[tuple[Budget, int]]) -> list[Write]:
    return [
        Put(
            store_key("budget", budget.key),
            {"tokens": budget.spent_tokens, "usd": budget.spent_usd, "held": budget._held},
            expect=version,
        )
        for budget, version in shared
    ]


def _fits(budget: Budget, tokens: float, usd: float) -> bool:
    if not budget._held:
        return True
    room, holds = room_in([budget]), budget._held.values()
    return (
        tokens + sum(hold[0] for hold in holds) <= room.tokens
        and usd + sum(hold[1] for hold in holds) <= room.usd + 1e-12
    )


def room_in(budgets: Sequence[Budget]) -> Room:
    room = Room(math.inf, math.inf)
    for budget in budgets:
        if budget.tokens is not None:
            room.tokens = min(room.tokens, budget.tokens - budget.spent_tokens)
        if budget.usd is not None:
            room.usd = min(room.usd, budget.usd - budget.spent_usd)
    return room


def output_allowance(room: Room, wanted: int, input_tokens: int, price: Price | None) -> int:
    """How many of the `wanted` output tokens fit. It raises `BudgetExceeded` if none do."""
    allowed = min(wanted, room.tokens - input_tokens)
    if allowed < 1:
        raise BudgetExceeded(
            f"The budget has {max(0, room.tokens):,.0f} tokens left, "
            f"and the request alone takes about {input_tokens:,}."
        )
    if price is not None:
        left = room.usd - input_tokens * price.input / 1e6
        if price.output:
            allowed = min(allowed, left * 1e6 / price.output)
        if allowed < 1 or left < 0:
            raise BudgetExceeded(
                f"The budget has ${max(0, room.usd):.6f} left, which does not cover the request."
            )
    return int(allowed)
