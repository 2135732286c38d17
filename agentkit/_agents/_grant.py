"""The share of a caller's budgets that a remote child may spend."""

import math
from typing import Any

from agentkit._calls._state import Frame
from agentkit._guards._budget import dump_budget
from agentkit._guards._reservation import Reservation, Room
from agentkit._journal._journal import Record
from agentkit._values._usage import Usage, load_usage


class Grant:
    """Keyed budgets need none, since the child draws on them in the store."""

    def __init__(self, frame: Frame, child_id: str, record: Record) -> None:
        run = frame._run
        self._frame = frame
        self._local = [budget for budget in frame._terms.budgets if budget.key is None]
        self._reservation = Reservation(self._local, run.core.store, run.run_id, "")
        self._held = Usage()
        self._reported = load_usage(record["usage"]) if "usage" in record else Usage()
        run.budgets |= set(self._local)
        for budget in self._local if "usage" in record else ():
            if run.run_id not in budget._charged_runs:
                budget._add(self._reported)
            if "end" not in record:
                budget._charged_runs.add(child_id)

    async def hold(self) -> list[dict[str, Any]]:
        """Reserve the share, and return the child's budgets in their wire form."""
        terms = self._frame._terms
        keyed = [dump_budget(budget) for budget in terms.budgets if budget.key is not None]
        if not self._local:
            return keyed
        share = Room(0, 0)

        def claim(room: Room) -> tuple[float, float]:
            share.tokens, share.usd = (
                max(0, room.tokens * terms.share),
                max(0, room.usd * terms.share),
            )
            return share.tokens, share.usd

        await self._reservation.hold(claim)
        tokens = None if math.isinf(share.tokens) else int(share.tokens)
        usd = None if math.isinf(share.usd) else share.usd
        self._held = Usage(tokens or 0, usd=usd or 0.0, estimated=True)
        steps = [budget.step_tokens for budget in self._local if budget.step_tokens is not None]
        # The child's replay counts what it has spent before, so its caps include that.
        grant = {
            "tokens": None if tokens is None else tokens + self._reported.total_tokens,
            "usd": None if usd is None else usd + self._reported.usd,
            "step_tokens": min(steps, default=None),
        }
        return [grant, *keyed]

    async def release(self) -> None:
        self._held = Usage()
        await self._reservation.settle(None)

    async def settle(self, total: Usage | None, *, charged: bool = False) -> None:
        """Charge what the child has newly reported, or with no report the whole grant."""
        new = self._held
        if total is not None:
            before, self._reported = self._reported, total
            new = Usage(
                max(0, total.total_tokens - before.total_tokens), usd=max(0, total.usd - before.usd)
            )
        self._held = Usage()
        await self._reservation.settle(None if charged else new)
