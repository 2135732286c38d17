"""What the web console shows of a loop agent."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from agentkit.plugin import Panel, PanelQuery
from agentkit_loop._agent import LoopAgent


def panels_of(agent: LoopAgent[Any]) -> list[Panel]:
    return [
        Panel("Skills", partial(_skills, agent), empty="It has no skills.", is_tenant_safe=True),
        Panel("Instructions", partial(_instructions, agent), is_tenant_safe=True),
    ]


def _skills(agent: LoopAgent[Any], _: PanelQuery) -> Iterator[dict[str, object]]:
    for skill in agent.skills:
        yield {
            "skill": skill.name,
            "description": skill.summary,
            "tools": ", ".join(skill.tools.names()) or None,
            "instructions": skill.instructions,
        }


def _instructions(agent: LoopAgent[Any], _: PanelQuery) -> list[str]:
    if callable(agent.instructions):
        return ["A function writes the instructions for each turn."]
    return [agent.instructions or "It has no instructions."]
