"""The cheapest model that should do."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from agentkit import Model, ModelChoice, Task, Tier, UsageError
from agentkit.plugin import to_json

TIERS: tuple[Tier, ...] = get_args(Tier)
_UNFAMILIAR, _FAMILIAR = 0.5, 0.7  # routing confidence
_SHORT = 200  # characters of prompt and data


class Tiers:
    """Models by tier. A tier that has none is served by the next one up, or else the highest."""

    def __init__(self, models: Mapping[Tier, ModelChoice] | Iterable[Model]) -> None:
        self.models: dict[Any, ModelChoice] = {}
        if isinstance(models, Mapping):
            self.models.update(models)
        else:
            for model in models:  # those of one tier are tried in turn
                self.models.setdefault(getattr(model, "tier", None), []).append(model)  # type: ignore[union-attr]
        if self.models.keys() - set(TIERS):
            raise UsageError(
                "models= maps cheap, balanced and premium to models, or lists models with a tier."
            )
        self._order = [tier for tier in TIERS if tier in self.models]

    def choose(self, task: Task[Any], routing: float, *, failures: int) -> Tier | None:
        """The tier for a task, one higher for each answer that has failed verification."""
        if not self._order:
            return None
        size = len(task.prompt) + (len(to_json(task.data)) if task.data else 0)
        simple = size <= _SHORT and len(list(task.tags)) <= 1 and not task.images
        level = 2 if routing < _UNFAMILIAR else 0 if simple and routing >= _FAMILIAR else 1
        return next((t for t in TIERS[level + failures :] if t in self.models), self._order[-1])

    def below(self, tier: Tier) -> Tier:
        return self._order[max(0, self._order.index(tier) - 1)]

    @property
    def best(self) -> ModelChoice | None:
        return self.models[self._order[-1]] if self._order else None
