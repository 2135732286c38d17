"""Registers the `loop` agent type, its panels, the `skills` command, its eraser and its pruner."""

from collections.abc import Awaitable, Callable
from typing import Any

from agentkit import BaseAgent, Runtime
from agentkit.plugin import DataOwner, Panel, hookimpl
from agentkit_loop._agent import LoopAgent
from agentkit_loop._erasure import erase, prune
from agentkit_loop._panels import panels_of


@hookimpl
def register_agent_types() -> dict[str, Any]:
    return {"loop": LoopAgent}


@hookimpl
def register_commands(app: Any) -> None:
    from agentkit_loop._command import skills

    app.add_typer(skills, name="skills")


@hookimpl
def register_erasers() -> list[Callable[[Runtime, DataOwner], Awaitable[None]]]:
    return [erase]


@hookimpl
def register_pruners() -> list[Callable[[Runtime, float], Awaitable[None]]]:
    return [prune]


@hookimpl
def register_panels(agent: BaseAgent[Any]) -> list[Panel] | None:
    return panels_of(agent) if isinstance(agent, LoopAgent) else None
