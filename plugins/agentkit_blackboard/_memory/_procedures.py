"""Procedures, and how they are run."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

from agentkit import AgentkitError, BaseAgent, Context, LimitExceeded, Task, Tool, ToolError
from agentkit.plugin import safe_message, suspend_on_store_error
from agentkit_blackboard._memory._cases import Case, may_go_on
from agentkit_blackboard._memory._features import Features, features_of, task_features
from agentkit_blackboard._memory._recipes import (
    DEPRECATED_AFTER,
    STABLE_AFTER,
    Recipe,
    as_seen_by,
    inputs_for,
    known_from,
    tools_of,
)
from agentkit_blackboard._memory._rules import (
    Unexplained,
    fits,
    is_complete,
    leaves,
    produce,
    scalars,
    sources,
)
from agentkit_blackboard._safety._watch import TRANSPARENT

TOOL_PREFIX = "procedure_"
_ANY_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_GO_ON = "It stopped early. The calls that are listed have been made, so go on from there."


class Unfamiliar(ToolError):
    """A procedure met a case unlike those that it was learnt from, and stopped."""


class NeedsWording(Unfamiliar):
    """A procedure made all of its calls, but only the agent can put the answer into words."""


class Procedure:
    """A chain of tool calls that an agent was seen to repeat. `Experience.procedures` lists them.

    Attributes:
        name: Identifies it. It begins with the name of its last tool.
        agent: The name of the agent that it was learnt from.
        steps: The names of the tools that it calls, in order.
        successes: How often it has made all of its calls.
        failures: How often one of its calls failed where the agent then succeeded.
    """

    def __init__(self, _recipe: Recipe) -> None:
        self._recipe = _recipe
        self.name: str = _recipe["name"]
        self.agent: str = _recipe["agent"]
        self.steps: list[str] = tools_of(_recipe)
        self.successes: int = _recipe["successes"]
        self.failures: int = _recipe["failures"]

    @property
    def status(self) -> Literal["experimental", "stable", "deprecated"]:
        """It is stable after 3 successes. After 2 failures it is not used until learnt again."""
        if self.failures >= DEPRECATED_AFTER:
            return "deprecated"
        return "stable" if self.successes >= STABLE_AFTER else "experimental"

    def as_tool(self) -> Tool:
        """Return the chain as one tool, for an agent that also has the tools of its steps.

        Returns:
            A tool whose parameters are the values that came from the task. It returns the learnt
            answer if that always had one form, or else the last output. It raises `ToolError` if
            an output is unfamiliar, or where the agent was seen to choose between several ways.
        """
        recipe = self._recipe
        parameters = _parameters(recipe)

        async def run(arguments: Mapping[str, Any], ctx: Context[Any]) -> Any:
            walk = _Walk(recipe, _known_from_arguments(parameters, arguments))
            await _follow(ctx, [walk], recipe.get("cases"), {}, checks_ends=False)
            return walk.answer() if is_complete(recipe["answer"]) else ctx.calls[-1].output

        return Tool(
            self.name,
            handler=run,
            parameters=_schema(dict.fromkeys(parameters, _ANY_SCALAR)),
            description=f"Calls {', then '.join(self.steps)}.",
            idempotent=True,  # Calling it again is safe, because its own calls are in the journal.
        )

    def __repr__(self) -> str:
        return f"Procedure({self.name!r}, {self.status}, {' > '.join(self.steps)})"


class ProcedureAgent(BaseAgent[Any]):
    """Follows recipes with no model, under an agent's name, tools and guards.

    Args:
        agent: The agent that it stands in for.
        recipes: Those that match the task's wording. The outputs decide between them.
        cases_key: Where the agent's cases are stored. It is None in a run that release 0.1 began.
    """

    def __init__(
        self, agent: BaseAgent[Any], recipes: Sequence[Recipe], cases_key: str | None
    ) -> None:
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
        self._recipes = recipes
        self._cases_key = cases_key

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        walks = [_Walk(each, known_from(inputs_for(each, task) or {})) for each in self._recipes]
        features = task_features(task, with_words=True, shared=walks[0].is_shared)
        cases = await _read_cases(ctx, self._cases_key)
        walk = await _follow(ctx, walks, cases, features, checks_ends=True)
        if is_complete(walk.recipe["answer"]):
            return walk.answer()
        if cases is None:
            return ctx.calls[-1].output
        raise NeedsWording(f"Procedure {walk.recipe['name']!r} leaves the answer to its agent.")


def assisted_tool(agent: BaseAgent[Any], recipe: Recipe, task: Task[Any]) -> Tool:
    """Return the tool with which the agent's own model runs a recipe on this task."""
    parameters = _parameters(recipe)

    async def run(arguments: Mapping[str, Any], ctx: Context[Any]) -> dict[str, Any]:
        walk = _Walk(recipe, _known_from_arguments(parameters, arguments))
        features = task_features(task, with_words=False, shared=walk.is_shared)
        cases = await _read_cases(ctx, recipe["cases_key"])
        try:
            await _follow(ctx, [walk], cases, features, checks_ends=False)
        except LimitExceeded:
            raise
        except AgentkitError:
            return {"completed": False, "calls": walk.report, "note": _GO_ON}
        return {"completed": True, "calls": walk.report}

    # A parameter is described as the tool that takes it describes it.
    steps = [agent.tools.get(name) for name in reversed(tools_of(recipe))]
    declared = {
        name: schema
        for step in filter(None, steps)
        for name, schema in step.parameters.get("properties", {}).items()
        if schema.get("type") in _ANY_SCALAR["type"]
    }
    return Tool(
        TOOL_PREFIX + recipe["name"],
        handler=run,
        parameters=_schema({name: declared.get(name, _ANY_SCALAR) for name in parameters}),
        description=(
            f"Calls {', then '.join(tools_of(recipe))} in one step, and returns their outputs. "
            "Use it when the task needs all of these calls. If an output is unusual, it stops "
            "and lists the calls that it has made."
        ),
        idempotent=True,
        metadata={TRANSPARENT: True},
    )


class _Walk:
    """The progress of one recipe on one task."""

    def __init__(self, recipe: Recipe, known: dict[str, Any]) -> None:
        self.recipe = recipe
        self.is_shared: bool = recipe.get("shared", False)
        self.report: list[dict[str, Any]] = []
        """Each call so far, with its output or its error."""
        self._known = known

    @property
    def is_done(self) -> bool:
        return len(self.report) == len(self.recipe["steps"])

    def next_call(self) -> dict[str, Any] | None:
        """Return the next call's tool and arguments, or None if all calls have been made."""
        if self.is_done:
            return None
        step = self.recipe["steps"][len(self.report)]
        return {"tool": step["tool"], "arguments": self._produce(step["arguments"])}

    def take_output(self, call: Mapping[str, Any], output: Any) -> bool:
        """Take in an output, and return whether it is as the recipe expects."""
        index, seen = len(self.report), as_seen_by(self.recipe, output)
        is_expected = fits(self.recipe["steps"][index]["gives"], seen, self._known)
        self.report.append({**call, "output": output})
        self._known.update(scalars(seen, str(index)))
        return is_expected

    def answer(self) -> Any:
        return self._produce(self.recipe["answer"])

    def unfamiliar(self) -> Unfamiliar:
        return Unfamiliar(f"Procedure {self.recipe['name']!r} has not seen a case like this.")

    def _produce(self, rule: dict[str, Any]) -> Any:
        try:
            return produce(rule, self._known)
        except Unexplained:
            raise self.unfamiliar() from None


async def _follow(
    ctx: Context[Any],
    walks: Sequence[_Walk],
    cases: Sequence[Case] | None,
    task: Features,
    *,
    checks_ends: bool,
) -> _Walk:
    """Make calls for as long as the recipes that still fit agree, and return one that is done.

    Args:
        ctx: The context to call the tools in.
        walks: The recipes to follow.
        cases: What the agent did before, or None to go by the recipes alone.
        task: The features of the task.
        checks_ends: If False, the caller has decided to begin, and judges the last output itself.

    Raises:
        Unfamiliar: The agent might not take the next step.
    """
    features, first = [task], walks[0]
    while True:
        if cases is not None and (checks_ends or len(features) > 1):
            # The cases can change before a replay, so the decision is recorded.
            allowed = ctx.record("familiar", partial(_allowed, walks, cases, features))
            walks = [walk for walk, is_allowed in zip(walks, allowed, strict=True) if is_allowed]
        calls = [walk.next_call() for walk in walks]
        if not calls or any(each != calls[0] for each in calls):
            raise first.unfamiliar()
        if (call := calls[0]) is None:
            return walks[0]
        try:
            await ctx.call_tool(call["tool"], call["arguments"])
        except AgentkitError as error:
            walks[0].report.append({**call, "error": safe_message(error)})
            raise
        made = next(each for each in reversed(ctx.calls) if each.tool == call["tool"])
        call = {**call, "arguments": made.arguments}  # An approver may have changed them.
        features.append(features_of(made.output, str(len(features) - 1), shared=first.is_shared))
        walks = [walk for walk in walks if walk.take_output(call, made.output)]
        if not checks_ends and first.is_done:
            return first
        if cases is not None and made.edited_arguments is not None:
            raise first.unfamiliar()


def _allowed(walks: Sequence[_Walk], cases: Sequence[Case], features: list[Features]) -> list[bool]:
    return [may_go_on(walk.recipe, cases, features) for walk in walks]


async def _read_cases(ctx: Context[Any], key: str | None) -> Sequence[Case] | None:
    if key is None:
        return None
    async with suspend_on_store_error():
        entry = await ctx.runtime.store.get(key)
    return entry.value if entry else []


def _parameters(recipe: Recipe) -> dict[str, list[str]]:
    """Return the paths of the input that a recipe uses, named for the first argument they feed."""
    parameters: dict[str, list[str]] = {}
    named: set[str] = set()
    rules = [*(step["arguments"] for step in recipe["steps"]), recipe["answer"]]
    for name, leaf in (found for rule in rules for found in leaves(rule, "value")):
        for paths in sources(leaf):
            if new := [path for path in paths if path.startswith("in/") and path not in named]:
                parameters[f"{name}_{len(parameters)}" if name in parameters else name] = new
                named.update(new)
    return parameters


def _known_from_arguments(
    parameters: Mapping[str, Sequence[str]], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    return {path: arguments[name] for name, paths in parameters.items() for path in paths}


def _schema(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
