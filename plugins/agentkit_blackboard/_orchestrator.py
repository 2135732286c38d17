"""The orchestrator."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

from agentkit import AgentOptions, BaseAgent, Context, Embedder, NoRoute, Result, Task
from agentkit.plugin import to_data
from agentkit_blackboard._routing import RouteDecision, SemanticRouter


class Orchestrator(BaseAgent[Any]):
    """Hands each task to the agent whose capability fits it."""

    workflow = True

    def __init__(
        self,
        name: str,
        *,
        agents: Iterable[BaseAgent[Any]] = (),
        embedder: Embedder | str = "local",
        threshold: float | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, **options)
        self.router = SemanticRouter(agents, embedder=embedder, threshold=threshold)

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Result[Any]:
        async def decide() -> Any:
            return (await self.router.route(task, ctx=ctx)).to_data()

        with ctx.span("route") as span:
            route = RouteDecision.from_data(await ctx.step("route", decide))
            span.set_attribute("agentkit.reason", route.reason)
        if route.agent is None or (agent := self.router.get(route.agent)) is None:
            raise NoRoute(route.reason, candidates=to_data(route.candidates))
        return await ctx.delegate(agent, replace(task, capability=route.capability))
