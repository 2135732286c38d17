"""Registers the agent types `coordinator` and `worker`."""

from collections.abc import Callable, Mapping
from typing import Any

from agentkit import BaseAgent
from agentkit.plugin import hookimpl
from agentkit_contractnet._coordinator import Coordinator
from agentkit_contractnet._worker import Worker


@hookimpl
def register_agent_types() -> Mapping[str, Callable[..., BaseAgent[Any]]]:
    return {"coordinator": Coordinator, "worker": Worker}
