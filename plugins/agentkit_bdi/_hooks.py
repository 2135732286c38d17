"""Registers the agent type `bdi`."""

from collections.abc import Callable, Mapping
from typing import Any

from agentkit import BaseAgent
from agentkit.plugin import hookimpl
from agentkit_bdi._agent import BDIAgent


@hookimpl
def register_agent_types() -> Mapping[str, Callable[..., BaseAgent[Any]]]:
    return {"bdi": BDIAgent}
