"""What an agent reports about itself, and how its state is copied."""

from collections import deque
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from agentkit._guards._policy import Policy
from agentkit._values._task import Capability

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentConfig:
    timeout: float | None
    debug: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentStats:
    """Runs and delegations that have ended in this process. Durations are in seconds."""

    runs: int
    successes: int
    failures: int
    success_rate: float
    average_duration: float


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentInfo:
    name: str
    version: str
    description: str
    capabilities: Sequence[Capability]
    tools: Sequence[str]
    config: AgentConfig
    snapshot_id: str
    stats: AgentStats


def fingerprint(agent: "BaseAgent[Any]") -> str:
    life = agent._agentkit
    tools = [
        (
            t.name,
            t.description,
            t.parameters,
            bool(t.approval),
            t.idempotent,
            t.untrusted,
            t.sensitive,
        )
        for t in agent.tools
    ]
    facts = (type(agent).__qualname__, agent.name, agent.version, agent.description, agent.timeout)
    shape = (facts, tools, life.capabilities, agent.policy, agent.budget, agent.settings())
    if shape != life.fingerprint[0]:  # comparing is quicker than hashing
        text = repr([*map(_chosen, shape)]).encode(errors="replace")
        life.fingerprint = tuple(isolated([*shape], {})), blake2b(text, digest_size=8).hexdigest()
    return life.fingerprint[1]


def _chosen(value: Any) -> Any:
    """Stored data is keyed by the hash, so an option that a release adds must not change it."""
    if isinstance(value, Mapping):
        return {name: each for name, each in value.items() if each is not None}
    if isinstance(value, Capability | Policy):
        pairs = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: each for field, each in pairs if each != field.default}
    return [*map(_chosen, value)] if isinstance(value, list | tuple) else value


def isolated(value: Any, seen: dict[int, Any]) -> Any:
    """A copy of the built-in containers in `value`, however nested, sharing all else."""
    if not isinstance(value, dict | list | set | deque):
        return value
    if id(value) not in seen:
        other: Any = copy(value)
        seen[id(value)] = other
        if not isinstance(value, set):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                other[key] = isolated(item, seen)
    return seen[id(value)]
