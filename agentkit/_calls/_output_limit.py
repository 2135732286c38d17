"""How long a model's answer may be under the run's budgets."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from agentkit._guards._budget import Amount, Budget
from agentkit._values._chat import ModelRequest
from agentkit._values._errors import BudgetExceeded, ContextOverflow, ModelError
from agentkit._values._usage import Price, Usage

# A request with no limit of its own could use everything, and then no other call could run beside
# it. So it takes a quarter of the free room, but at least _GENEROUS tokens if they are free.
# It waits for other calls rather than accept less than _SMALLEST. If its part is _AMPLE, which is
# as much as models can write, it is sent with no limit.
_SMALLEST = 4096
_GENEROUS = 16_384
_AMPLE = 128_000
_LIMIT_SETTINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class OutputLimit:
    """Chooses the limit on one answer. The call reserves enough for an answer of that length.

    Args:
        request: What is to be sent.
        model: The model, which may have a price and a limit of its own.
        budgets: The budgets that apply.
        model_maximum: The longest answer that the model can write, if that is known.

    Raises:
        BudgetExceeded: The request alone is past a budget's `step_tokens`.
    """

    def __init__(
        self,
        request: ModelRequest,
        model: object,
        budgets: Sequence[Budget],
        model_maximum: int | None,
    ) -> None:
        self._request = request
        self._price: Price | None = getattr(model, "price", None)
        self._input_tokens = request.estimate_tokens()
        settings = request.settings or {}
        self._in_settings = [name for name in _LIMIT_SETTINGS if type(settings.get(name)) is int]
        given = [request.max_tokens, *(settings[name] for name in self._in_settings)]
        self._requested: int | None = min(
            filter(None, given), default=getattr(model, "default_max_tokens", None)
        )
        self._longest = self._requested or model_maximum or _AMPLE
        self._chosen = self._longest
        step_limits = [budget.step_tokens for budget in budgets if budget.step_tokens is not None]
        self._step_tokens = min(step_limits, default=math.inf)
        if self._step_tokens <= self._input_tokens:
            raise BudgetExceeded(
                f"A step may take {self._step_tokens:,} tokens, and this request alone takes "
                f"about {self._input_tokens:,}."
            )

    def choose(self, remaining: Amount, unreserved: Amount) -> Amount:
        """Choose the limit, and return what the call could then cost.

        Args:
            remaining: What is left to spend.
            unreserved: The part of that which other calls have not reserved.

        Raises:
            BudgetExceeded: Not even the shortest answer fits in what is left.
        """
        limit = min(self._longest, self._affordable(remaining))
        limit = min(limit, self._step_tokens - self._input_tokens)
        if limit < 1:
            raise self._exceeded(remaining)
        if self._requested is None:
            free = self._affordable(unreserved)
            limit = min(limit, max(_SMALLEST, min(free, _GENEROUS), free / 4))
        self._chosen = int(limit)
        usage = Usage(self._input_tokens, self._chosen)
        return Amount(usage.total_tokens, self._price.cost(usage) if self._price else 0.0)

    def limited_request(self) -> ModelRequest:
        """Return the request, with the chosen limit if the answer could otherwise be longer."""
        if self._chosen == self._longest:
            return self._request
        settings = self._request.settings
        if settings and self._in_settings:
            settings = {**settings, **dict.fromkeys(self._in_settings, self._chosen)}
        return replace(self._request, max_tokens=self._chosen, settings=settings)

    def is_refused_as_too_high(self, error: ModelError) -> bool:
        """Return whether a provider refused the limit that was added, as beyond its model.

        The model's own maximum then keeps the answer within the budget, so no limit is needed.
        """
        was_added = self._requested is None and _SMALLEST < self._chosen < self._longest
        names_the_limit = re.search(
            rf"max_?\w*tokens|\b{self._chosen}\b", str(error), re.IGNORECASE
        )
        return was_added and error.status in (400, 422) and names_the_limit is not None

    def maximum_in(self, error: ModelError) -> int | None:
        """Return the model's longest answer, if the error that refused the limit states it."""
        numbers = map(int, re.findall(r"\b\d{4,6}\b", str(error)))
        maximum = max((number for number in numbers if number < self._chosen), default=0)
        return maximum if maximum >= _SMALLEST and not isinstance(error, ContextOverflow) else None

    def _affordable(self, room: Amount) -> float:
        """Return how many output tokens fit in `room`, besides the input."""
        tokens = room.tokens - self._input_tokens
        if self._price is None:
            return tokens
        usd = room.usd - self._input_tokens * self._price.input / 1e6
        if usd < 0:
            return 0
        return min(tokens, usd * 1e6 / self._price.output) if self._price.output else tokens

    def _exceeded(self, remaining: Amount) -> BudgetExceeded:
        if remaining.tokens - self._input_tokens < 1:
            return BudgetExceeded(
                f"The budget has {max(0, remaining.tokens):,.0f} tokens left, "
                f"and the request alone takes about {self._input_tokens:,}."
            )
        return BudgetExceeded(
            f"The budget has ${max(0, remaining.usd):.6f} left, which does not cover the request."
        )
