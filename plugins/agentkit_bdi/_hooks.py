"""Registers the agent type `bdi`, its console panels, and the eraser of what its agents store."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agentkit import BaseAgent, Runtime
from agentkit.plugin import DataOwner, Panel, hookimpl
from agentkit_bdi._agent import BDIAgent
from agentkit_bdi._erasure import erase
from agentkit_bdi._panels import panels_of


@hookimpl
def register_agent_types() -> Mapping[str, Callable[..., BaseAgent[Any]]]:
    return {"bdi": BDIAgent}


@hookimpl
def register_erasers() -> list[Callable[[Runtime, DataOwner], Awaitable[None]]]:
    return [erase]


@hookimpl
def register_panels(agent: BaseAgent[Any]) -> list[Panel] | None:
    return panels_of(agent) if isinstance(agent, BDIAgent) else None
