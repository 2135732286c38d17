"""Compiling runs into a recipe: which tools, in what order, and where each argument comes from."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from agentkit import CallRecord, DataError, Task
from agentkit.plugin import digest, from_json, to_json
from agentkit_blackboard._memory._rules import (
    Rule,
    distinctive,
    fits,
    leaves,
    refine,
    scalars,
    trace,
)

Recipe = dict[str, Any]
STABLE_AFTER, DEPRECATED_AFTER = 3, 2
_TOKEN = re.compile(r"\w+(?:[-.@/:+]\w+)*|\S")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_MAX_CALLS, _MAX_SCALARS, _MAX_BYTES, _MAX_PROMPT, _MAX_SLOT_WORDS = 20, 500, 64_000, 2000, 8
_DETOURS_KEPT = 5


def form(task: Task[Any]) -> Any:
    """What tasks must share if one recipe is to serve them."""
    count = len(_TOKEN.findall(task.prompt[:_MAX_PROMPT]))
    return [count, sorted(task.data), task.capability, list(task.tags), task.schema]


def inputs_for(recipe: Recipe, task: Task[Any]) -> dict[str, Any] | None:
    """The task's input, if its prompt has the recipe's words around slots of the same shapes."""
    if task.images or len(task.prompt) > _MAX_PROMPT:
        return None
    tokens = list(_TOKEN.finditer(task.prompt))
    if _pattern(tokens, recipe["slots"]) != recipe["pattern"]:
        return None
    spans = [(tokens[start].start(), tokens[stop - 1].end()) for start, stop in recipe["slots"]]
    return {"words": [task.prompt[start:stop] for start, stop in spans], "data": task.data}


def known_from(inputs: Mapping[str, Any]) -> dict[str, Any]:
    known = dict(scalars(inputs, "in"))
    for index, word in enumerate(inputs["words"]):
        if _NUMBER.fullmatch(word):
            with suppress(DataError):  # 007 is a name
                known[f"in/numbers/{index}"] = from_json(word)
    return known


def small_enough(task: Task[Any], calls: Sequence[CallRecord], output: Any) -> bool:
    if task.images or len(task.prompt) > _MAX_PROMPT or len(calls) > _MAX_CALLS:
        return False
    run = [task.data, [[call.arguments, call.output] for call in calls], output]
    return len(to_json(run)) <= _MAX_BYTES and len(list(scalars(run, ""))) <= _MAX_SCALARS


def draft(
    agent: str, task: Task[Any], calls: Sequence[CallRecord], output: Any, *, opened: bool
) -> Recipe:
    """The recipe of a single run. It is fit for use only if nothing in it could be a constant."""
    tokens = list(_TOKEN.finditer(task.prompt))
    used = {str(v) for call in calls for _, v in scalars(call.arguments, "")}
    slots = _slots(task.prompt, tokens, used)
    recipe: Recipe = {"agent": agent, "slots": slots, "pattern": _pattern(tokens, slots)}
    inputs = inputs_for(recipe, task) or {}
    known, steps = known_from(inputs), list[dict[str, Any]]()
    for index, call in enumerate(calls):
        arguments, gives = trace(call.arguments, known), trace(call.output, known)
        steps.append({"tool": call.tool, "arguments": arguments, "gives": gives})
        known.update(scalars(call.output, str(index)))
    recipe |= {"inputs": trace(inputs, {}), "steps": steps, "answer": trace(output, known)}

    made = [leaf for rule in (*_arguments(recipe), recipe["answer"]) for _, leaf in leaves(rule)]
    if general := all("from" in leaf for leaf in made):
        passed = {str(leaf["value"]) for leaf in made if distinctive(leaf["value"])}
        seen = [
            leaf for r in (recipe["inputs"], *(s["gives"] for s in steps)) for _, leaf in leaves(r)
        ]
        for leaf in (*made, *seen):
            if str(leaf["value"]) in passed:
                del leaf["value"]
    name = f"{calls[-1].tool[:40]}_{digest([agent, form(task), recipe['pattern']])[:8]}"
    recipe |= {"name": name, "general": general, "opened": opened}
    return recipe | {"successes": 0, "failures": 0, "detours": []}


def revise(
    recipe: Recipe,
    inputs: Mapping[str, Any],
    calls: Sequence[CallRecord],
    output: Any,
    *,
    opened: bool,
) -> None:
    """Take in another run that the agent itself made of a task that the recipe matches."""
    if [call.tool for call in calls] != [step["tool"] for step in recipe["steps"]]:
        detour = {"inputs": inputs, "calls": [[call.tool, call.output] for call in calls]}
        recipe["detours"] = [*recipe["detours"], detour][-_DETOURS_KEPT:]
    else:
        known = known_from(inputs)
        recipe["general"] |= not fits(recipe["inputs"], inputs, {})
        recipe["opened"] |= opened
        recipe["inputs"] = refine(recipe["inputs"], inputs, {})
        for index, (step, call) in enumerate(zip(recipe["steps"], calls, strict=True)):
            step["arguments"] = refine(step["arguments"], call.arguments, known)
            step["gives"] = refine(step["gives"], call.output, known)
            known.update(scalars(call.output, str(index)))
        recipe["answer"] = refine(recipe["answer"], output, known)
    if any(_would_miss(recipe, detour) for detour in recipe["detours"]):
        recipe["failures"] = max(recipe["failures"], DEPRECATED_AFTER)


def is_compiled(recipe: Recipe) -> bool:
    """What seems constant within a conversation may have come from its earlier turns."""
    made = [leaf for rule in _arguments(recipe) for _, leaf in leaves(rule)]
    shown = recipe["opened"] or all("from" in leaf for leaf in made)
    return recipe["general"] and shown and all(made)


def _arguments(recipe: Recipe) -> list[Rule]:
    return [step["arguments"] for step in recipe["steps"]]


def _would_miss(recipe: Recipe, detour: Mapping[str, Any]) -> bool:
    """Whether the recipe would go straight on where the agent was seen to turn off."""
    if not fits(recipe["inputs"], detour["inputs"], {}):
        return False
    known = known_from(detour["inputs"])
    for index, (step, call) in enumerate(zip(recipe["steps"], detour["calls"], strict=False)):
        if step["tool"] != call[0]:
            break
        if not fits(step["gives"], call[1], known):
            return False
        known.update(scalars(call[1], str(index)))
    return True


def _slots(prompt: str, tokens: Sequence[re.Match[str]], used: set[str]) -> list[list[int]]:
    """The runs of tokens that were passed to a tool, longest first."""
    slots, start = [], 0
    while start < len(tokens):
        stops = range(min(len(tokens), start + _MAX_SLOT_WORDS), start, -1)
        text = {stop: prompt[tokens[start].start() : tokens[stop - 1].end()] for stop in stops}
        stop = next((stop for stop in stops if text[stop] in used), None)
        if stop is not None:
            slots.append([start, stop])
        start = stop or start + 1
    return slots


def _pattern(tokens: Sequence[re.Match[str]], slots: Sequence[Sequence[int]]) -> list[str]:
    inside = {at for start, stop in slots for at in range(start, stop)}
    return [_shape(t[0]) if at in inside else t[0].casefold() for at, t in enumerate(tokens)]


def _shape(token: str) -> str:
    if _NUMBER.fullmatch(token):
        return "<number>"
    if any(map(str.isdigit, token)):
        return "<id>"
    return "<word>" if any(map(str.isalpha, token)) else token
