"""What this plugin registers."""

from collections.abc import Callable, Mapping
from typing import Any

from agentkit import BaseAgent, Embedder
from agentkit.plugin import hookimpl
from agentkit_blackboard._orchestrator import Orchestrator
from agentkit_blackboard._routing import EMBEDDERS


@hookimpl
def register_agent_types() -> Mapping[str, Callable[..., BaseAgent[Any]]]:
    return {"orchestrator": Orchestrator}


@hookimpl
def register_embedders() -> Mapping[str, Callable[[str], Embedder]]:
    return EMBEDDERS
