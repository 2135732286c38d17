"""Registers the agent types `coordinator` and `worker`, their panels, and their eraser."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agentkit import BaseAgent, Runtime
from agentkit.plugin import DataOwner, Panel, hookimpl
from agentkit_contractnet._coordinator import Coordinator
from agentkit_contractnet._panels import coordinator_panels, worker_panels
from agentkit_contractnet._worker import Worker


@hookimpl
def register_agent_types() -> Mapping[str, Callable[..., BaseAgent[Any]]]:
    return {"coordinator": Coordinator, "worker": Worker}


@hookimpl
def register_erasers() -> list[Callable[[Runtime, DataOwner], Awaitable[None]]]:
    return [_forget_results]


@hookimpl
def register_panels(agent: BaseAgent[Any]) -> list[Panel] | None:
    if isinstance(agent, Coordinator):
        return coordinator_panels(agent)
    return worker_panels(agent) if isinstance(agent, Worker) else None


async def _forget_results(runtime: Runtime, owner: DataOwner) -> None:
    """The store holds only runs and workers' cards, but recent results are kept in memory too."""
    for agent in runtime.agents:
        if isinstance(agent, Coordinator | Worker):
            agent._forget(owner)  # noqa: SLF001
