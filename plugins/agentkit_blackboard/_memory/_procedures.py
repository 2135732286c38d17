"""Procedures: recipes that are fit for use, how they are run, and where they are kept."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from agentkit import BaseAgent, CallRecord, Context, Put, Task, Tool, ToolError, Write
from agentkit.plugin import digest
from agentkit_blackboard._memory._recipes import (
    DEPRECATED_AFTER,
    STABLE_AFTER,
    Recipe,
    draft,
    form,
    inputs_for,
    is_compiled,
    known_from,
    revise,
    small_enough,
)
from agentkit_blackboard._memory._rules import Unexplained, complete, fits, leaves, produce, scalars
from agentkit_blackboard._scope import Scope
from agentkit_blackboard._writing import write

_RECIPES_OF_A_FORM = 16


class Unfamiliar(ToolError):
    """A procedure met a case unlike those that it was compiled from, and stopped."""


class Procedure:
    """A chain of an agent's tools that runs with no model, from `Experience.procedures`."""

    def __init__(self, _recipe: Recipe) -> None:
        self._recipe = recipe = _recipe
        self.name: str = recipe["name"]
        self.agent: str = recipe["agent"]
        self.steps: list[str] = [step["tool"] for step in recipe["steps"]]
        self.successes: int = recipe["successes"]
        self.failures: int = recipe["failures"]

    @property
    def status(self) -> Literal["experimental", "stable", "deprecated"]:
        if self.failures >= DEPRECATED_AFTER:
            return "deprecated"
        return "stable" if self.successes >= STABLE_AFTER else "experimental"

    def as_tool(self) -> Tool:
        """The chain as one tool, for an agent that also has the tools of its steps."""
        parameters = self._parameters()

        async def run(arguments: Mapping[str, Any], ctx: Context[Any]) -> Any:
            known = {path: arguments[name] for name in parameters for path in parameters[name]}
            return await self._follow(known, ctx)

        scalar = {"type": ["string", "number", "boolean", "null"]}
        schema = {
            "type": "object",
            "properties": dict.fromkeys(parameters, scalar),
            "required": list(parameters),
            "additionalProperties": False,
        }
        about = f"Calls {', then '.join(self.steps)}."
        # Calling it again is safe, because the calls of its steps are in the journal.
        return Tool(self.name, handler=run, parameters=schema, description=about, idempotent=True)

    def __repr__(self) -> str:
        return f"Procedure({self.name!r}, {self.status}, {' > '.join(self.steps)})"

    def _parameters(self) -> dict[str, list[str]]:
        """The paths of the input that it uses, by the name of the first argument they feed."""
        parameters: dict[str, list[str]] = {}
        named: set[str] = set()
        rules = [*(step["arguments"] for step in self._recipe["steps"]), self._recipe["answer"]]
        for name, leaf in (found for rule in rules for found in leaves(rule, "value")):
            for paths in (leaf.get("from", ()), *leaf.get("text", ())[1::2]):
                if fresh := [p for p in paths if p.startswith("in/") and p not in named]:
                    parameters[f"{name}_{len(parameters)}" if name in parameters else name] = fresh
                    named.update(fresh)
        return parameters

    async def _follow(self, known: dict[str, Any], ctx: Context[Any]) -> Any:
        output = None
        try:
            for index, step in enumerate(self._recipe["steps"]):
                await ctx.call_tool(step["tool"], produce(step["arguments"], known))
                output = ctx.calls[-1].output  # as JSON data, which is what the rules know
                if not fits(step["gives"], output, known):
                    raise Unexplained
                known.update(scalars(output, str(index)))
            answer = self._recipe["answer"]
            return produce(answer, known) if complete(answer) else output
        except Unexplained:
            raise Unfamiliar(f"Procedure {self.name!r} has not seen a case like this.") from None


class StandIn(BaseAgent[Any]):
    """Runs a procedure under an agent's name, tools and guards."""

    def __init__(self, agent: BaseAgent[Any], procedure: Procedure) -> None:
        super().__init__(
            agent.name,
            version=agent.version,
            tools=agent.tools,
            timeout=agent.timeout,
            budget=agent.budget,
            policy=agent.policy,
            approver=agent.approver,
        )
        self.output_type = agent.output_type
        self._procedure = procedure

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        inputs = inputs_for(self._procedure._recipe, task) or {}
        return await self._procedure._follow(known_from(inputs), ctx)


class ProcedureBook:
    """A user's recipes. Those for one agent and one form of task share a key."""

    def __init__(self, scope: Scope, ctx: Context[Any] | None) -> None:
        self._scope, self._ctx = scope, ctx

    async def compiled(self) -> list[Recipe]:
        entries = await self._scope.store.list(self._scope.key("procedures") + "/")
        return [recipe for entry in entries for recipe in entry.value if is_compiled(recipe)]

    async def find(self, agent: BaseAgent[Any], task: Task[Any]) -> Recipe | None:
        """The recipe to run for a task. The caller records the choice."""
        entry = await self._scope.store.get(self._key(agent, task))
        for recipe in entry.value if entry else ():
            if (inputs := inputs_for(recipe, task)) is not None:
                usable = is_compiled(recipe) and recipe["failures"] < DEPRECATED_AFTER
                return recipe if usable and fits(recipe["inputs"], inputs, {}) else None
        return None

    async def learn(
        self,
        agent: BaseAgent[Any],
        task: Task[Any],
        calls: Sequence[CallRecord],
        output: Any,
        *,
        opened: bool,
    ) -> None:
        """Take in a run that the agent itself completed, and that `opened` its session or not."""

        def change(recipes: list[Recipe]) -> None:
            for recipe in recipes:
                if (inputs := inputs_for(recipe, task)) is not None:
                    return revise(recipe, inputs, calls, output, opened=opened)
            if len(calls) > 1:
                if len(recipes) == _RECIPES_OF_A_FORM:
                    recipes.remove(min(recipes, key=lambda r: r["successes"] + r["failures"]))
                recipes.append(draft(agent.name, task, calls, output, opened=opened))

        if small_enough(task, calls, output):
            await self._change(agent, task, change)

    async def count(self, agent: BaseAgent[Any], task: Task[Any], name: str, *, ok: bool) -> None:
        def change(recipes: list[Recipe]) -> None:
            for recipe in recipes:
                recipe["successes" if ok else "failures"] += recipe["name"] == name

        await self._change(agent, task, change)

    def _key(self, agent: BaseAgent[Any], task: Task[Any]) -> str:
        """An agent whose tools or instructions change starts afresh."""
        return self._scope.key("procedures", digest([agent.snapshot_id, form(task)]))

    async def _change(
        self, agent: BaseAgent[Any], task: Task[Any], change: Callable[[list[Recipe]], None]
    ) -> None:
        store, key = self._scope.store, self._key(agent, task)

        async def changing() -> tuple[None, Sequence[Write]]:
            entry = await store.get(key)
            recipes = entry.value if entry else []
            change(recipes)
            return None, [
                Put(key, recipes, expect=entry.version if entry else 0)
            ] if recipes else []

        await write(store, key, self._ctx, changing)
