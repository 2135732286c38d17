"""Registers the agent types `coordinator` and `worker`, and the eraser of their results."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agentkit import BaseAgent, Runtime
from agentkit.plugin import Owner, hookimpl
from agentkit_contractnet._coordinator import Coordinator
from agentkit_contractnet._worker import Worker


@hookimpl
def register_agent_types() -> Mapping[str, Callable[..., BaseAgent[Any]]]:
    return {"coordinator": Coordinator, "worker": Worker}


@hookimpl
def register_erasers() -> list[Callable[[Runtime, Owner], Awaitable[None]]]:
    return [_forget_results]


async def _forget_results(runtime: Runtime, owner: Owner) -> None:
    """The store holds only runs and workers' cards, but recent results are kept in memory too."""
    for agent in runtime.agents:
        if isinstance(agent, Coordinator | Worker):
            agent._forget(owner)  # noqa: SLF001
