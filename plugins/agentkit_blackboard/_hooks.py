"""What this plugin registers."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agentkit import BaseAgent, Embedder, Runtime
from agentkit.plugin import DataOwner, Panel, hookimpl
from agentkit_blackboard._erasure import erase, prune
from agentkit_blackboard._orchestrator import Orchestrator
from agentkit_blackboard._panels import panels_of
from agentkit_blackboard._routing import EMBEDDERS


@hookimpl
def register_agent_types() -> Mapping[str, Callable[..., BaseAgent[Any]]]:
    return {"orchestrator": Orchestrator}


@hookimpl
def register_embedders() -> Mapping[str, Callable[[str], Embedder]]:
    return EMBEDDERS


@hookimpl
def register_erasers() -> list[Callable[[Runtime, DataOwner], Awaitable[None]]]:
    return [erase]


@hookimpl
def register_pruners() -> list[Callable[[Runtime, float], Awaitable[None]]]:
    return [prune]


@hookimpl
def register_panels(agent: BaseAgent[Any]) -> list[Panel] | None:
    return panels_of(agent) if isinstance(agent, Orchestrator) else None
