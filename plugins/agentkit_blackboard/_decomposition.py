"""Splits a task that no single agent fits into sub-tasks, and carries them out."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

import anyio

from agentkit import (
    ChatMessage,
    Context,
    InvalidOutput,
    ModelChoice,
    ModelError,
    ModelRequest,
    NoRoute,
    Result,
    RunOptions,
    Task,
)
from agentkit.plugin import schema_errors, to_data, to_json
from agentkit_blackboard._config import OrchestratorConfig
from agentkit_blackboard._entries import TASK, BoardEntry
from agentkit_blackboard._json_replies import find_json, parse_json_reply
from agentkit_blackboard._ownership import TASK_METADATA, UserSpace
from agentkit_blackboard._routing import RoutingTable

Plan = Sequence[Mapping[str, Any]]
"""Steps with an `id`, a `prompt`, the ids that each `needs`, and perhaps `subtasks` of its own."""
MAX_SUBTASKS = 8
_MAX_OFFERS_SHOWN = 100
_STEP_SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "minLength": 1},
        "prompt": {"type": "string", "pattern": r"\S"},
        "needs": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["id", "prompt"],
}
_PLAN_SCHEMA = {
    "type": "object",
    "properties": {"subtasks": {"type": "array", "items": _STEP_SCHEMA, "maxItems": MAX_SUBTASKS}},
    "required": ["subtasks"],
}
_SPLIT = (
    f"Split the task into 2 to {MAX_SUBTASKS} sub-tasks, each of which one of these agents can do. "
    'Answer with JSON only: {"subtasks": [{"id": ..., "prompt": ..., "needs": [ids]}]}. A prompt '
    "must stand alone, and `needs` lists the sub-tasks whose results it takes. If the agents "
    "cannot do the task, give an empty list.\n\n"
)
_JOIN = "Answer the task from the results of its sub-tasks, with JSON that fits the schema only."
_CLAUSE_BREAK = re.compile(
    r"[.?!;,](?:\s|$)|[\n\u3002\uff01\uff0c\uff1b\uff1f]|\b(?:and|then|also|plus|und|et|y)\b", re.I
)
_MIN_CLAUSE_BYTES = 10


async def needs_several_agents(table: RoutingTable, ctx: Context[Any], task: Task[Any]) -> bool:
    """Return whether the clauses of a prompt, each taken alone, go to different agents."""
    clauses = [each.strip() for each in _CLAUSE_BREAK.split(task.prompt)]
    clauses = [each for each in clauses if len(each.encode()) >= _MIN_CLAUSE_BYTES]
    if len(clauses) < 2 or len(table.agents) < 2:
        return False
    agents = set()
    for clause in clauses[: 2 * MAX_SUBTASKS]:
        agents.add((await table.route(Task(clause, tags=task.tags), ctx))[0].agent)
    return len(agents - {None}) > 1


class Planner:
    """Asks a model for sub-tasks, and makes sure that each has a route before any begins."""

    def __init__(
        self, config: OrchestratorConfig, ctx: Context[Any], *, begun_by_0_1: bool
    ) -> None:
        assert config.planner is not None
        self._config = config
        self._model = config.planner
        self._ctx = ctx
        self._begun_by_0_1 = begun_by_0_1
        self.problem = ""
        """Why there is no plan."""

    async def plan(self, task: Task[Any], depth: int, *, has_route: bool) -> Plan | None:
        """Return the sub-tasks, or None if the model gives no plan that is worth running.

        Args:
            task: The task to split.
            depth: How many splits lie above it.
            has_route: An agent fits the whole task, so a plan needs at least two steps.

        Raises:
            NoRoute: A sub-task fits no agent, and there is nobody to ask about it.
        """
        steps = await self._ask(task)
        if steps is None or (len(steps) == 1 and (has_route or self._begun_by_0_1)):
            return None
        if self._begun_by_0_1:
            return steps
        routed = await self._ctx.record_read("route-steps", partial(self._routable, task, steps))
        errors: list[NoRoute] = []
        for step in (step for step, is_routed in zip(steps, routed, strict=True) if not is_routed):
            try:
                await self._split_further(task, step, depth + 1)
            except NoRoute as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return steps

    async def _split_further(self, task: Task[Any], step: dict[str, Any], depth: int) -> None:
        subtasks = None
        if depth < self._config.max_depth:
            subtask = replace(task, prompt=step["prompt"])
            subtasks = await self.plan(subtask, depth, has_route=False)
        if subtasks is not None:
            step["subtasks"] = subtasks
        elif not self._config.may_ask:
            raise NoRoute(
                f"No agent fits the step {step['id']!r} of the plan, so no step was run. "
                "Add an agent or an example for it, or set autonomy='auto' to ask a person."
            )

    async def _routable(self, task: Task[Any], steps: Plan) -> list[bool]:
        ctx, roster = self._ctx, self._config.roster
        table, routable = await roster.table_for(UserSpace.of(ctx)), []
        for step in steps:
            route, _ = await table.route(replace(task, prompt=step["prompt"]), ctx)
            entry = BoardEntry(
                position=0,
                task=None,
                kind=TASK,
                severity="info",
                trust=ctx.trust,
                author=self._config.name,
                content={"prompt": step["prompt"], "data": task.data},
                at=0.0,
            )
            wakes = any(trigger.wants(entry) for trigger in roster.triggers.values())
            routable.append(route.agent is not None or wakes)
        return routable

    async def _ask(self, task: Task[Any]) -> list[dict[str, Any]] | None:
        """Ask for a plan, and once more if the reply cannot be used."""
        offers = [
            f"- {agent.name}: {about}"
            for agent in self._config.roster.table.agents.values()
            for about in [c.description or c.name for c in agent.capabilities]
            or [agent.description]
        ]
        request = ModelRequest(
            system=_SPLIT + "\n".join(offers[:_MAX_OFFERS_SHOWN]),
            messages=[ChatMessage("user", _as_message(task))],
            output_schema=_PLAN_SCHEMA,
        )
        reply = (await self._ctx.call_model(self._model, request, quiet=True)).text
        try:
            return self._read(reply)
        except InvalidOutput as error:
            self.problem = f"The planner's reply could not be used. {error}"
            advice = ChatMessage("user", f"{error} Answer again, with the JSON only.")
        if self._begun_by_0_1:
            return None
        messages = [*request.messages, ChatMessage("assistant", reply or "(nothing)"), advice]
        with suppress(InvalidOutput, ModelError):  # `problem` already names the cause.
            again = replace(request, messages=messages)
            return self._read((await self._ctx.call_model(self._model, again, quiet=True)).text)
        return None

    def _read(self, reply: str) -> list[dict[str, Any]] | None:
        answer = parse_json_reply(reply) if self._begun_by_0_1 else _normalized(find_json(reply))
        if errors := schema_errors(_PLAN_SCHEMA, answer):
            raise InvalidOutput(f"The plan does not fit its schema: {'; '.join(errors)}.")
        steps: list[dict[str, Any]] = answer["subtasks"]
        needs = {step["id"]: step.get("needs", []) for step in steps}
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError:
            raise InvalidOutput("The sub-tasks need each other in a cycle.") from None
        if not len(steps) == len(needs) == len(order):
            raise InvalidOutput("Each id must be used once, and `needs` may list only those ids.")
        if not steps:
            self.problem = "The planner found no sub-tasks that the agents can do."
        return steps or None


async def carry_out(
    ctx: Context[Any], model: ModelChoice | None, task: Task[Any], plan: Plan
) -> Any:
    """Give each sub-task back to the orchestrator, as soon as those that it needs are done."""
    needed = {name for step in plan for name in step.get("needs", ())}
    last_steps = [step["id"] for step in plan if step["id"] not in needed]
    ended = {step["id"]: anyio.Event() for step in plan}
    results: dict[str, Result[Any]] = {}
    if not isinstance(given := task.data.get("inputs", {}), Mapping):
        given = {"inputs": given}

    async def run_step(step: Mapping[str, Any], branch: Context[Any]) -> None:
        needs = step.get("needs", ())
        for name in needs:
            await ended[name].wait()
        if all(name in results and results[name].ok for name in needs):
            found = {name: results[name].output for name in needs}
            inputs = {"inputs": {**given, **found}} if needs else {}
            subtask = replace(task, prompt=step["prompt"], data={**task.data, **inputs})
            if [step["id"]] != last_steps:
                subtask.output_schema = subtask.output_type = None
            options: RunOptions = {}
            if "subtasks" in step:
                current = ctx.metadata[TASK_METADATA]
                options["metadata"] = {TASK_METADATA: {**current, "plan": step["subtasks"]}}
            results[step["id"]] = await branch.delegate(ctx.agent, subtask, **options)
        ended[step["id"]].set()

    await ctx.gather(*(partial(run_step, step) for step in plan))
    ran = {name: results[name] for name in ended if name in results}
    outputs = {name: to_data(result.output) for name, result in ran.items() if result.ok}
    for result in ran.values():
        if not result.ok:
            return replace(result, output=outputs)
    if len(last_steps) == 1:
        return results[last_steps[0]]
    if task.schema is None or model is None:
        return outputs
    message = ChatMessage("user", f"{_as_message(task)}\n\nResults: {to_json(outputs).decode()}")
    request = ModelRequest(system=_JOIN, messages=[message], output_schema=task.schema)
    return find_json((await ctx.call_model(model, request, quiet=True)).text)


def _as_message(task: Task[Any]) -> str:
    return f"{task.prompt}\n\n{to_json(task.data).decode()}" if task.data else task.prompt


def _normalized(answer: Any) -> Any:
    """Repair the harmless ways in which a model departs from the schema of a plan."""
    steps = answer.get("subtasks") if isinstance(answer, dict) else answer
    if not (isinstance(steps, list) and all(isinstance(step, dict) for step in steps)):
        return answer
    repaired = []
    for number, step in enumerate(steps, 1):
        needs = step.get("needs")
        needs = needs if isinstance(needs, list) else [] if needs in (None, "") else [needs]
        name = number if step.get("id") is None else step["id"]
        repaired.append(
            {"id": str(name), "prompt": step.get("prompt"), "needs": [*map(str, needs)]}
        )
    return {"subtasks": repaired}
