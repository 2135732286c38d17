"""Chooses the cheapest tier of model that should be able to do a task."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from agentkit import Model, ModelChoice, Task, Tier, UsageError
from agentkit.plugin import to_json

TIERS: tuple[Tier, ...] = get_args(Tier)
# Limits on the certainty of the route.
_UNFAMILIAR_BELOW = 0.5
_FAMILIAR_FROM = 0.7
_MAX_SHORT_TASK = 200  # Characters of prompt and data.


class Tiers:
    """Models by tier. A tier that has none is served by the next one up, or else by the highest."""

    def __init__(self, models: Mapping[Tier, ModelChoice] | Iterable[Model]) -> None:
        self._models: dict[Any, list[Model | str]] = {}
        if isinstance(models, Mapping):
            for tier, choice in models.items():
                self._models[tier] = [*choice] if isinstance(choice, list | tuple) else [choice]  # type: ignore[list-item]
        else:
            for model in models:
                self._models.setdefault(getattr(model, "tier", None), []).append(model)
        for tier in self._models:
            if tier not in TIERS:
                raise UsageError(
                    "models must map 'cheap', 'balanced' or 'premium' to a model, or list models "
                    f"that have one of those as their tier, but got the tier {tier!r}."
                )
        self.available = [tier for tier in TIERS if tier in self._models]
        """The tiers that have a model, cheapest first."""

    def choose(self, task: Task[Any], certainty: float, *, failures: int) -> Tier | None:
        """Return the tier for a task, raised by one for each answer that did not fit its schema."""
        if not self.available:
            return None
        size = len(task.prompt) + (len(to_json(task.data)) if task.data else 0)
        is_simple = (
            size <= _MAX_SHORT_TASK
            and len(list(task.tags)) <= 1
            and not (task.images or task.files)
        )
        if certainty < _UNFAMILIAR_BELOW:
            level = 2
        else:
            level = 0 if is_simple and certainty >= _FAMILIAR_FROM else 1
        high_enough = (tier for tier in TIERS[level + failures :] if tier in self._models)
        return next(high_enough, self.available[-1])

    def below(self, tier: Tier) -> Tier | None:
        position = self.available.index(tier)
        return self.available[position - 1] if position else None

    def above(self, tier: Tier) -> Tier | None:
        return next(iter(self.available[self.available.index(tier) + 1 :]), None)

    def models_from(self, tier: Tier) -> list[Model | str]:
        """Return the models of a tier, followed by those of the higher tiers as fallbacks."""
        tiers = self.available[self.available.index(tier) :]
        return [model for each in tiers for model in self._models[each]]

    @property
    def best(self) -> ModelChoice | None:
        return self._models[self.available[-1]] if self.available else None
