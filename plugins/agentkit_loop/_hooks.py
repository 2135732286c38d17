"""Registers the `loop` agent type, the `skills` command, and the eraser and the pruner."""

from collections.abc import Awaitable, Callable
from typing import Any

from agentkit import Runtime
from agentkit.plugin import Owner, hookimpl
from agentkit_loop._agent import LoopAgent
from agentkit_loop._erasure import erase, prune


@hookimpl
def register_agent_types() -> dict[str, Any]:
    return {"loop": LoopAgent}


@hookimpl
def register_commands(app: Any) -> None:
    from agentkit_loop._command import skills

    app.add_typer(skills, name="skills")


@hookimpl
def register_erasers() -> list[Callable[[Runtime, Owner], Awaitable[None]]]:
    return [erase]


@hookimpl
def register_pruners() -> list[Callable[[Runtime, float], Awaitable[None]]]:
    return [prune]
