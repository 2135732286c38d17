"""The tokens that model calls use, and their price."""

from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(slots=True)
class Usage:
    """The tokens and money that model calls have used. Two of these can be added with `+`.

    Args:
        input_tokens: The tokens that were sent, including those read from or written to a cache.
        output_tokens: The tokens that were generated, including reasoning tokens.
        cache_read_tokens: The input tokens that were read from the provider's cache.
        cache_write_tokens: The input tokens that were written to the provider's cache.
        reasoning_tokens: The output tokens that were spent on reasoning.
        usd: The cost in US dollars.
        estimated: Whether some of these figures are estimates, and not a provider's report.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    _: KW_ONLY
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usd: float = 0.0
    estimated: bool = False

    @property
    def total_tokens(self) -> int:
        """The sum of the input and output tokens."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            cache_read_tokens=self.cache_read_tokens + other.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            usd=self.usd + other.usd,
            estimated=self.estimated or other.estimated,
        )


def dump_usage(usage: Usage) -> list[Any]:
    """Convert usage to the compact list in which journals store it."""
    return [
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
        usage.usd,
        usage.estimated,
    ]


def load_usage(data: list[Any]) -> Usage:
    """Rebuild usage from what `dump_usage` returned, or from a sum of such lists."""
    return Usage(
        data[0],
        data[1],
        cache_read_tokens=data[2],
        cache_write_tokens=data[3],
        reasoning_tokens=data[4],
        usd=data[5],
        estimated=data[6] > 0,
    )


@dataclass(frozen=True, slots=True)
class Price:
    """A model's prices, in US dollars per million tokens.

    Args:
        input: The price of input tokens.
        output: The price of output tokens.
        cache_read: The price of input tokens that are read from a cache. The default is `input`.
        cache_write: The price of input tokens that are written to a cache. The default is `input`.
    """

    input: float
    output: float
    _: KW_ONLY
    cache_read: float | None = None
    cache_write: float | None = None

    def cost(self, usage: Usage) -> float:
        """Work out what some tokens cost at these prices.

        Args:
            usage: The tokens. Its own `usd` is ignored.

        Returns:
            The cost in US dollars.
        """
        # The input includes the cached tokens. If a model leaves them out, they are still charged.
        input_tokens = max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens)
        total = input_tokens * self.input + usage.output_tokens * self.output
        if self.cache_read is not None:
            total += usage.cache_read_tokens * (self.cache_read - self.input)
        if self.cache_write is not None:
            total += usage.cache_write_tokens * (self.cache_write - self.input)
        return total / 1e6
