"""The options of an orchestrator, in the form in which its runners use them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from agentkit import BaseAgent, ModelChoice
from agentkit_blackboard._autonomy import Autonomy
from agentkit_blackboard._roster import Roster
from agentkit_blackboard._safety._contracts import Contract, Keys
from agentkit_blackboard._safety._metacognition import Metacognition
from agentkit_blackboard._tiers import Tiers


@dataclass(slots=True, kw_only=True)
class OrchestratorConfig:
    """The options as they stood when a task began. `Orchestrator` documents them."""

    name: str
    roster: Roster
    model: ModelChoice | None
    tiers: Tiers
    max_depth: int
    retries: int
    examples: int
    max_episodes: int | None
    procedures: bool | Literal["assisted"]
    procedure_scope: Literal["user", "tenant"]
    context_tokens: int
    parallel: bool
    critic: BaseAgent[Any] | None
    observer: Metacognition
    autonomy: Autonomy
    contracts: Mapping[str, Contract]
    signing_keys: Keys

    @property
    def planner(self) -> ModelChoice | None:
        """The model that splits tasks."""
        return self.model or self.tiers.best

    @property
    def may_ask(self) -> bool:
        """Whether the orchestrator ever asks a person."""
        return self.autonomy.level != "auto_aggressive"

    @property
    def is_supervised(self) -> bool:
        """Whether a person approves every task and every answer."""
        return self.autonomy.level in ("manual", "supervised")

    def contract_for(self, agent: str) -> Contract | None:
        """Return an agent's contract. The one under `"*"` covers only the orchestrator's agents."""
        if agent in self.contracts or "*" not in self.contracts:
            return self.contracts.get(agent)
        is_critic = self.critic is not None and agent == self.critic.name
        return self.contracts["*"] if is_critic or self.roster.knows(agent) else None
