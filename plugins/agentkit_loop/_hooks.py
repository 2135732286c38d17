"""Registers the `loop` agent type and the `skills` command."""

from typing import Any

from agentkit.plugin import hookimpl
from agentkit_loop._agent import LoopAgent


@hookimpl
def register_agent_types() -> dict[str, Any]:
    return {"loop": LoopAgent}


@hookimpl
def register_commands(app: Any) -> None:
    from agentkit_loop._command import skills

    app.add_typer(skills, name="skills")
