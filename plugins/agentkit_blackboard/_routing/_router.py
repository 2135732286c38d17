"""The public router."""

from collections.abc import Iterable
from typing import Any

from agentkit import BaseAgent, Embedder, Task, UsageError
from agentkit.plugin import current_context
from agentkit_blackboard._routing._decision import RouteDecision
from agentkit_blackboard._routing._table import DEFAULT_CANDIDATES, RoutingTable


class SemanticRouter:
    """Picks the agent whose capabilities are nearest to a task in meaning, or abstains.

    Nothing is loaded or embedded before the first call of `route`.

    Args:
        agents: The agents to choose from. Each is matched on the descriptions and examples of its
            capabilities, or on its own description if it declares none.
        embedder: An `Embedder`, or the name of one, such as `"local"` or `"lexical"`.
        threshold: The lowest score that is routed, from 0 to 1. The default is 0.5, and with 0 the
            router never abstains.

    Raises:
        UsageError: Two agents have the same name, or an argument has a bad value.
    """

    def __init__(
        self,
        agents: Iterable[BaseAgent[Any]] = (),
        embedder: Embedder | str = "local",
        *,
        threshold: float | None = None,
    ) -> None:
        self._table = RoutingTable(embedder, threshold)
        for agent in agents:
            self.add(agent)

    @property
    def agents(self) -> list[BaseAgent[Any]]:
        """The agents that it chooses from."""
        return list(self._table.agents.values())

    @property
    def threshold(self) -> float:
        """The lowest score that is routed. You can assign a new one."""
        return self._table.threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        self._table.threshold = value

    def add(self, agent: BaseAgent[Any]) -> None:
        """Route to one more agent, from the next task on.

        Args:
            agent: The agent. Only its own texts have to be embedded.

        Raises:
            UsageError: It is not an agent, or another agent has its name.
        """
        self._table.add(agent)

    def remove(self, name: str) -> None:
        """Stop routing to an agent. Its added examples count again if the name comes back.

        Args:
            name: The agent's name.

        Raises:
            NotFound: The router has no such agent.
        """
        self._table.remove(name)

    def add_example(self, agent: str, text: str, *, capability: str | None = None) -> None:
        """Say that a request, and those like it, belong to one agent and to no other.

        The example is kept in memory only. To store one, use `Orchestrator.correct`.

        Args:
            agent: The agent's name.
            text: The request.
            capability: The capability that it is an example of. The default is the nearest one.

        Raises:
            NotFound: There is no such agent or capability.
            UsageError: The text is empty.
        """
        self._table.add_example(agent, text, capability)

    async def route(
        self, task: str | Task[Any], *, limit: int = DEFAULT_CANDIDATES
    ) -> RouteDecision:
        """Rank the agents, and choose the first if it is near enough.

        The decision is not recorded, so inside a run call this within `ctx.step`.

        Args:
            task: A prompt or a `Task`. An agent must have the task's tags and its capability.
            limit: The most candidates to list.

        Returns:
            The decision. Its `agent` is None if no agent fits.

        Raises:
            UsageError: `limit` is less than 1.
            ModelError: The embedder failed, or its model could not be loaded.
        """
        if limit < 1:
            raise UsageError(f"limit must be at least 1, but got {limit!r}.")
        task = task if isinstance(task, Task) else Task(task)
        return (await self._table.route(task, current_context(), limit=limit))[0]


class SharedRouter(SemanticRouter):
    """The router that `Orchestrator.router` returns. It works on the orchestrator's own table."""

    def __init__(self, table: RoutingTable) -> None:
        self._table = table
