"""How long a model's answer may be under the run's budgets."""

from collections.abc import Sequence
from dataclasses import replace

from agentkit._guards._budget import Amount, Budget
from agentkit._values._chat import ModelRequest
from agentkit._values._errors import BudgetExceeded, ModelError
from agentkit._values._usage import Price, Usage

EXPECTED_OUTPUT_TOKENS = 4096
"""What is reserved for the answer to a request that sets no limit of its own."""
AMPLE_OUTPUT_TOKENS = 128_000
"""If the budgets leave room for an answer this long, a request is sent with no limit added."""
_LIMIT_SETTINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class OutputLimit:
    """Works out what to reserve for one request, and what limit to send with it.

    Raises:
        BudgetExceeded: The request alone is past a budget's `step_tokens`.
    """

    def __init__(
        self, request: ModelRequest, price: Price | None, budgets: Sequence[Budget]
    ) -> None:
        self._request = request
        self._price = price
        self._input_tokens = request.estimate_tokens()
        settings = request.settings or {}
        self._in_settings = {
            name: limit for name in _LIMIT_SETTINGS if type(limit := settings.get(name)) is int
        }
        self._requested = min(
            filter(None, [request.max_tokens, *self._in_settings.values()]), default=None
        )
        step_limits = [budget.step_tokens for budget in budgets if budget.step_tokens is not None]
        self._step_tokens = min(step_limits, default=float("inf"))
        if self._step_tokens <= self._input_tokens:
            raise BudgetExceeded(
                f"A step may take {self._step_tokens:,} tokens, and this request alone takes "
                f"about {self._input_tokens:,}."
            )

    def amount_to_reserve(self, remaining: Amount) -> Amount:
        """Return what the call is expected to cost, or raise `BudgetExceeded` if nothing fits."""
        output = min(self._requested or EXPECTED_OUTPUT_TOKENS, self._affordable(remaining))
        if output >= 1:
            usage = Usage(self._input_tokens, int(output))
            return Amount(usage.total_tokens, self._price.cost(usage) if self._price else 0.0)
        if remaining.tokens - self._input_tokens < 1:
            raise BudgetExceeded(
                f"The budget has {max(0, remaining.tokens):,.0f} tokens left, "
                f"and the request alone takes about {self._input_tokens:,}."
            )
        raise BudgetExceeded(
            f"The budget has ${max(0, remaining.usd):.6f} left, which does not cover the request."
        )

    def limited_request(self, room: Amount) -> ModelRequest:
        """Return the request, with a lower limit on its answer only if `room` requires that."""
        affordable = self._affordable(room)
        if affordable >= (self._requested or AMPLE_OUTPUT_TOKENS):
            return self._request
        limit = max(1, int(affordable))
        settings = self._request.settings
        if settings and self._in_settings:
            settings = {**settings, **dict.fromkeys(self._in_settings, limit)}
        return replace(self._request, max_tokens=limit, settings=settings)

    def _affordable(self, room: Amount) -> float:
        """Return how many output tokens fit in `room` and in a step."""
        tokens = min(room.tokens, self._step_tokens) - self._input_tokens
        if self._price is None:
            return tokens
        usd = room.usd - self._input_tokens * self._price.input / 1e6
        if usd < 0:
            return 0
        # The small addition makes up for rounding, when `room` is what was reserved for the call.
        return min(tokens, usd * 1e6 / self._price.output + 1e-6) if self._price.output else tokens


def is_limit_above_maximum(error: ModelError, asked: ModelRequest, sent: ModelRequest) -> bool:
    """Return whether a provider refused the limit that we added, as more than its model can write.

    The model's own maximum then keeps the answer within the budget, so no limit is needed.
    """
    was_added = asked.max_tokens is None and asked.settings is sent.settings
    is_large = (sent.max_tokens or 0) > EXPECTED_OUTPUT_TOKENS
    return was_added and is_large and error.status in (400, 422) and "token" in str(error).lower()
