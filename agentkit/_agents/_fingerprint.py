"""Hashing and copying an agent's configuration."""

from collections import deque
from collections.abc import Mapping
from copy import copy
from dataclasses import fields
from hashlib import blake2b
from typing import Any

from agentkit._guards._policy import Policy
from agentkit._runs._agent import agent_state, sources_of
from agentkit._tools._snapshot import hashed_form
from agentkit._tools._tool import Tool
from agentkit._values._names import former_name
from agentkit._values._task import Capability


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
        hashed = blake2b(text, digest_size=8).hexdigest()
        state.fingerprint = copy_containers(configuration, {}), hashed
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


def copy_containers(value: Any, seen: dict[int, Any]) -> Any:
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
                other[key] = copy_containers(item, seen)
    return seen[id(value)]
