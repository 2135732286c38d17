"""Look up prices and context windows in genai-prices, if it is installed."""

from collections.abc import Mapping
from typing import Any

from agentkit import Price, Usage


class PriceListing:
    """One model's entry in the catalogue that ships with genai-prices. Nothing is downloaded."""

    def __init__(self, name: str, base_url: str) -> None:
        self._name = name
        self._base_url = base_url
        found = self._calculate(Usage())
        rates = [
            _rate(getattr(found.model_price, f"{unit}_mtok", None))
            for unit in ("input", "output", "cache_read", "cache_write")
        ]
        self.price = Price(rates[0] or 0, rates[1] or 0, cache_read=rates[2], cache_write=rates[3])
        self.context_window: int | None = found.model.context_window

    @classmethod
    def find(cls, name: str, base_url: str) -> "PriceListing | None":
        """Return a model's entry, or None if it has none or genai-prices is not installed."""
        # A local server is never listed, so skip the slow import for it.
        if not base_url.startswith("https://"):
            return None
        try:
            return cls(name, base_url)
        except (ImportError, LookupError):
            return None

    def cost(self, usage: Usage) -> float:
        """Return the cost in US dollars, using any rates that depend on prompt size or time."""
        try:
            return float(self._calculate(usage).total_price)
        except ValueError:  # The token counts are inconsistent, which must not fail the call.
            return self.price.cost(usage)

    def _calculate(self, usage: Usage) -> Any:
        import genai_prices

        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return genai_prices.calc_price(counts, self._name, provider_api_url=self._base_url)


def reported_cost(usage: Mapping[str, Any]) -> float:
    """Return the cost in a reply's `usage`, as OpenRouter reports it, or 0 if it is not known."""
    cost = _amount(usage.get("cost"))
    if not usage.get("is_byok"):
        return cost
    # With the user's own upstream key, `cost` is only OpenRouter's fee.
    upstream = _amount((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    return cost + upstream if upstream else 0.0


def _amount(value: object) -> float:
    return float(value) if isinstance(value, int | float) and value > 0 else 0.0


def _rate(listed: Any) -> float | None:
    return None if listed is None else float(getattr(listed, "base", listed))
