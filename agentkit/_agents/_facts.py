"""What an agent reports about itself, and the hash of its configuration."""

from collections import deque
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields
from hashlib import blake2b
from typing import Any

from agentkit._guards._policy import Policy
from agentkit._runs._agent import agent_state, sources_of
from agentkit._tools._snapshot import hashed_form
from agentkit._tools._tool import Tool
from agentkit._values._names import former_name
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


def fingerprint(agent: Any) -> str:
    """Return the hash of a `BaseAgent`'s configuration, which is its default snapshot id.

    Stored procedures are keyed by this hash. So the text that is hashed must stay the same for
    the same agent in every release, including the order of its parts.
    """
    state = agent_state(agent)
    configuration = [
        (type(agent).__qualname__, agent.name, agent.version, agent.description, agent.timeout),
        [*map(_tool_configuration, agent.tools), *(type(s).__name__ for s in sources_of(agent))],
        state.capabilities,
        agent.policy,
        agent.budget,
        agent.settings(),
    ]
    # Every traced run asks for the hash, so it is computed again only after a change.
    if configuration != state.fingerprint[0]:
        text = repr(_without_defaults(configuration)).encode(errors="replace")
        state.fingerprint = isolated(configuration, {}), blake2b(text, digest_size=8).hexdigest()
    return state.fingerprint[1]


def _tool_configuration(tool: Tool) -> tuple[Any, ...]:
    return (
        former_name(tool.name),
        hashed_form(tool.description),
        hashed_form(tool.parameters),
        bool(tool.approval),
        tool.idempotent,
        tool.untrusted,
        tool.sensitive,
    )


def _without_defaults(value: Any) -> Any:
    """Leave out the options that are not set, so that a new option does not change the hash."""
    if isinstance(value, Mapping):
        return {name: item for name, item in value.items() if item is not None}
    if isinstance(value, Capability | Policy):
        items = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: item for field, item in items if item != field.default}
    if isinstance(value, list | tuple):
        return [_without_defaults(item) for item in value]
    return value


def isolated(value: Any, seen: dict[int, Any]) -> Any:
    """Copy the dicts, lists, sets and deques in `value`, at any depth, and share all else.

    Args:
        value: The value to copy.
        seen: The copies made so far, by the id of their original. Pass an empty dict.
    """
    if not isinstance(value, dict | list | set | deque):
        return value
    if id(value) not in seen:
        other: Any = copy(value)
        seen[id(value)] = other
        if not isinstance(value, set):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                other[key] = isolated(item, seen)
    return seen[id(value)]
