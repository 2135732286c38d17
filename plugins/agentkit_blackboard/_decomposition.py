"""A task that no one agent fits, split by a model into sub-tasks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

import anyio

from agentkit import (
    BaseAgent,
    ChatMessage,
    Context,
    DataError,
    InvalidOutput,
    ModelChoice,
    ModelRequest,
    Result,
    Task,
)
from agentkit.plugin import from_json, schema_errors, to_data, to_json

Plan = Sequence[Mapping[str, Any]]
MAX_SUBTASKS = 8
_OFFERS_SHOWN = 100
_SUBTASK = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "minLength": 1},
        "prompt": {"type": "string", "pattern": r"\S"},
        "needs": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["id", "prompt"],
}
_PLAN = {
    "type": "object",
    "properties": {"subtasks": {"type": "array", "items": _SUBTASK, "maxItems": MAX_SUBTASKS}},
    "required": ["subtasks"],
}
_SPLIT = (
    f"Split the task into 2 to {MAX_SUBTASKS} sub-tasks, each of which one of these agents can do. "
    'Answer with JSON only: {"subtasks": [{"id": ..., "prompt": ..., "needs": [ids]}]}. A prompt '
    "must stand alone, and `needs` lists the sub-tasks whose results it takes. If the agents "
    "cannot do the task, give an empty list.\n\n"
)
_JOIN = "Answer the task from the results of its sub-tasks, with JSON that fits the schema only."


async def split(
    ctx: Context[Any], model: ModelChoice, task: Task[Any], agents: Iterable[BaseAgent[Any]]
) -> Plan | None:
    """The sub-tasks, or None if the model gives no plan that can be run."""
    offers = [
        f"- {agent.name}: {about}"
        for agent in agents
        for about in [c.description or c.name for c in agent.capabilities] or [agent.description]
    ]
    request = ModelRequest(
        system=_SPLIT + "\n".join(offers[:_OFFERS_SHOWN]),
        messages=[ChatMessage("user", _stated(task))],
        output_schema=_PLAN,
    )
    try:
        answer = _json_in((await ctx.call_model(model, request, quiet=True)).text)
    except InvalidOutput:
        return None
    if schema_errors(_PLAN, answer):
        return None
    plan: Plan = answer["subtasks"]
    needs = {part["id"]: part.get("needs", []) for part in plan}
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError:
        return None
    return plan if 1 < len(plan) == len(needs) == len(order) else None


async def carry_out(ctx: Context[Any], model: ModelChoice, task: Task[Any], plan: Plan) -> Any:
    """Give each sub-task back to the orchestrator, as soon as those that it needs are done."""
    needed = {name for part in plan for name in part.get("needs", ())}
    last = [part["id"] for part in plan if part["id"] not in needed]
    ended = {part["id"]: anyio.Event() for part in plan}
    results: dict[str, Result[Any]] = {}
    if not isinstance(given := task.data.get("inputs", {}), Mapping):
        given = {"inputs": given}

    async def do(part: Mapping[str, Any], slot: Context[Any]) -> None:
        needs = part.get("needs", ())
        for name in needs:
            await ended[name].wait()
        if all(name in results and results[name].ok for name in needs):
            found = {name: results[name].output for name in needs}
            inputs = {"inputs": {**given, **found}} if needs else {}
            subtask = replace(task, prompt=part["prompt"], data={**task.data, **inputs})
            if [part["id"]] != last:
                subtask.output_schema = subtask.output_type = None
            results[part["id"]] = await slot.delegate(ctx.agent, subtask)
        ended[part["id"]].set()

    await ctx.gather(*(partial(do, part) for part in plan))
    ran = {name: results[name] for name in ended if name in results}
    outputs = {name: to_data(result.output) for name, result in ran.items() if result.ok}
    for result in ran.values():
        if not result.ok:
            return replace(result, output=outputs)
    if len(last) == 1:
        return results[last[0]]
    if task.schema is None:
        return outputs
    said = f"{_stated(task)}\n\nResults: {to_json(outputs).decode()}"
    request = ModelRequest(
        system=_JOIN, messages=[ChatMessage("user", said)], output_schema=task.schema
    )
    return _json_in((await ctx.call_model(model, request, quiet=True)).text)


def _stated(task: Task[Any]) -> str:
    return f"{task.prompt}\n\n{to_json(task.data).decode()}" if task.data else task.prompt


def _json_in(text: str) -> Any:
    try:
        return from_json(text.strip().removeprefix("```json").strip("`"))
    except DataError as error:
        raise InvalidOutput(f"The model did not answer with JSON. {error}") from None
