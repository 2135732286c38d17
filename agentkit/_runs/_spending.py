"""Spend that does not come from a model call of this run."""

import math
from collections.abc import Generator
from typing import Any

from agentkit._calls._state import Frame, RunState
from agentkit._values._errors import UsageError
from agentkit._values._usage import Usage, dump_usage


class Charge:
    """Await it to write keyed budgets now. Otherwise that precedes the next call."""

    __slots__ = ("_run",)

    def __init__(self, run: RunState) -> None:
        self._run = run

    def __await__(self) -> Generator[Any, None, object]:
        return self._run.commit().__await__()


def charge(frame: Frame, tokens: int, usd: float) -> Charge:
    if not (0 <= tokens < math.inf and 0 <= usd < math.inf):
        raise UsageError(f"A charge is a number from 0 up, not tokens={tokens!r}, usd={usd!r}.")
    run, key = frame._run, frame._key("charge")
    if (record := run.journal.earlier.pop(key, None)) is not None:
        frame._recount([record])
        return Charge(run)
    usage, budgets = Usage(tokens, usd=usd), frame._terms.budgets
    run.journal.add(key, {"usage": (spent := dump_usage(usage)), "steps": 0})
    frame._work.add_usage(spent, 0)
    run.budgets |= set(budgets)
    for budget in budgets:
        budget._add(usage)
    if keyed := [budget for budget in budgets if budget.key is not None]:
        run.unsettled.append((keyed, usage))
    return Charge(run)
