"""What model calls use, and what that costs."""

from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(slots=True)
class Usage:
    """Tokens and money. Input includes cached tokens, and output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    _: KW_ONLY
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usd: float = 0.0
    estimated: bool = False
    """Some of this was not reported by a provider."""

    @property
    def total_tokens(self) -> int:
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
    usage = Usage(data[0], data[1])
    usage.cache_read_tokens, usage.cache_write_tokens = data[2], data[3]
    usage.reasoning_tokens, usage.usd, usage.estimated = data[4], data[5], data[6] > 0
    return usage


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars per million tokens. Cached tokens cost as input unless priced apart."""

    input: float
    output: float
    _: KW_ONLY
    cache_read: float | None = None
    cache_write: float | None = None

    def cost(self, usage: Usage) -> float:
        """The cost of `usage` in US dollars."""
        total = usage.input_tokens * self.input + usage.output_tokens * self.output
        if self.cache_read is not None:
            total += usage.cache_read_tokens * (self.cache_read - self.input)
        if self.cache_write is not None:
            total += usage.cache_write_tokens * (self.cache_write - self.input)
        return total / 1e6
