"""The routes that a set of agents offers, and the texts that stand for each."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from agentkit import BaseAgent, Capability

Offer = tuple[str, Sequence[Capability]]
"""An agent's description and capabilities, as they were at one moment."""
_SEPARATORS = re.compile(r"[-_.]+|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True, slots=True)
class Route:
    """A capability of an agent, or the agent as a whole if it declares none."""

    agent: BaseAgent[Any]
    capability: Capability | None
    description: str
    examples: tuple[str, ...]

    @property
    def name(self) -> str | None:
        return self.capability.name if self.capability else None

    @property
    def cost(self) -> float:
        return self.capability.cost if self.capability else 0.0

    @property
    def texts(self) -> tuple[str, ...]:
        """The description, then the examples."""
        return (self.description, *self.examples)

    def admits(self, tags: Iterable[str], wanted: str | None) -> bool:
        """Return whether it passes a task's filters, and the agent has the tools that it needs."""
        if (capability := self.capability) is None:
            return not tags and wanted is None
        return (
            wanted in (None, capability.name)
            and all(tag in capability.tags for tag in tags)
            and (not capability.required_tools or _has_tools(self.agent, capability))
        )


def routes_of(agent: BaseAgent[Any], offer: Offer) -> Iterator[Route]:
    about, capabilities = offer[0].strip(), offer[1]
    if not capabilities:
        yield Route(agent, None, about or _in_words(agent.name), ())
    for capability in capabilities:
        examples = tuple(dict.fromkeys(filter(None, map(str.strip, capability.examples))))
        description = capability.description.strip() or _in_words(capability.name)
        if about and not examples and not capability.description.strip():
            description = f"{description}: {about}"  # A bare name says too little.
        yield Route(agent, capability, description, examples)


def _has_tools(agent: BaseAgent[Any], capability: Capability) -> bool:
    """Return whether the agent has a capability's tools, or can get them by loading a skill."""
    if agent.has_capability(capability):
        return True
    skills = getattr(agent, "skills", None)
    owners = [agent, *(skills if isinstance(skills, Iterable) else ())]
    return all(
        any(name in getattr(owner, "tools", ()) for owner in owners)
        for name in capability.required_tools
    )


def _in_words(name: str) -> str:
    return _SEPARATORS.sub(" ", name).strip() or name
