"""What an agent reports about itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from agentkit._values._task import Capability


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentConfig:
    """The settings of an agent that `BaseAgent.configure` can change.

    Attributes:
        timeout: How many seconds a run may take, or None for no limit.
        debug: Whether the events of its runs are logged, at the DEBUG level.
    """

    timeout: float | None
    debug: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentStats:
    """Counts of an agent's runs and delegations that have ended in this process.

    Attributes:
        runs: How many have ended.
        successes: How many of them completed.
        failures: How many of them failed.
        success_rate: The share that completed, from 0 to 1.
        average_duration: Their mean duration, in seconds.
    """

    runs: int
    successes: int
    failures: int
    success_rate: float
    average_duration: float


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentInfo:
    """A description of an agent at one moment.

    Attributes:
        name: The agent's name.
        version: The version that its author gave it.
        description: What it does.
        capabilities: What it declares that it can do.
        tools: The names of its tools.
        config: Its current settings.
        snapshot_id: Identifies its configuration.
        stats: Counts of its runs in this process.
    """

    name: str
    version: str
    description: str
    capabilities: Sequence[Capability]
    tools: Sequence[str]
    config: AgentConfig
    snapshot_id: str
    stats: AgentStats
