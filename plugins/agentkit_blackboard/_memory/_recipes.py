"""Compiles runs into a recipe: which tools to call, and where each argument comes from.

A recipe is JSON data. One that runs with no model belongs to one wording, and has a `pattern` of
words around the `slots` that hold its input. An `assisted` one gets its input from a model. A
`shared` one is used by a whole tenant, so it holds digests in place of what users said or saw.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agentkit import CallRecord, Task
from agentkit.plugin import digest, to_json
from agentkit_blackboard._memory._features import anonymized
from agentkit_blackboard._memory._rules import (
    Rule,
    fits,
    hide,
    is_complete,
    is_distinctive,
    leaves,
    refine,
    scalars,
    trace,
)
from agentkit_blackboard._memory._tokens import NUMBER, TOKEN, number_in

Recipe = dict[str, Any]
STABLE_AFTER = 3
DEPRECATED_AFTER = 2
_RELEARNT_AFTER = 2
_USERS_FOR_A_CONSTANT = 3
_MAX_CALLS = 20
_MAX_SCALARS = 500
_MAX_BYTES = 64_000
_MAX_PROMPT = 2000
_MAX_SLOT_WORDS = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Observation:
    """What an agent did with a task."""

    task: Task[Any]
    calls: Sequence[CallRecord]
    output: Any
    user: str
    """A digest of the user's id."""
    has_answer: bool
    is_example: bool
    """Whether it is fit to be copied: it was trusted, and all of its calls succeeded."""
    opened_session: bool
    decided_from: int = 0
    """How many of the calls a procedure made, before the agent took over."""

    @property
    def is_small(self) -> bool:
        task = self.task
        if (
            task.images
            or task.files
            or len(task.prompt) > _MAX_PROMPT
            or len(self.calls) > _MAX_CALLS
        ):
            return False
        run = [task.data, [[call.arguments, call.output] for call in self.calls], self.output]
        return len(to_json(run)) <= _MAX_BYTES and len(list(scalars(run, ""))) <= _MAX_SCALARS


def form(task: Task[Any]) -> Any:
    """Return what tasks must have in common if one wording is to serve them."""
    count = len(TOKEN.findall(task.prompt[:_MAX_PROMPT]))
    return [count, sorted(task.data), task.capability, list(task.tags), task.schema]


def tools_of(recipe: Recipe) -> list[str]:
    return [step["tool"] for step in recipe["steps"]]


def as_seen_by(recipe: Recipe, value: Any) -> Any:
    """Return an output or a task's data in the form that the recipe's rules describe."""
    return anonymized(value) if recipe.get("shared") else value


def inputs_for(recipe: Recipe, task: Task[Any]) -> dict[str, Any] | None:
    """Return the task's input, if its prompt has the recipe's words around slots of like shape."""
    if task.images or task.files or len(task.prompt) > _MAX_PROMPT:
        return None
    tokens = list(TOKEN.finditer(task.prompt))
    if _pattern(recipe, tokens) != recipe["pattern"]:
        return None
    spans = [(tokens[start].start(), tokens[stop - 1].end()) for start, stop in recipe["slots"]]
    words = [task.prompt[start:stop] for start, stop in spans]
    return {"words": words, "data": as_seen_by(recipe, task.data)}


def known_from(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scalars of an input by path. A word that spells a number is known as both."""
    known = dict(scalars(inputs, "in"))
    for index, word in enumerate(inputs["words"]):
        if (number := number_in(word)) is not None:
            known[f"in/numbers/{index}"] = number
    return known


def is_compiled(recipe: Recipe) -> bool:
    """Return whether every argument is explained well enough for the recipe to be run."""
    rules = [step["arguments"] for step in recipe["steps"]]
    # What seems constant within a conversation may have come from its earlier turns.
    has_no_constant = all("from" in leaf for rule in rules for _, leaf in leaves(rule))
    is_general = recipe["general"] and (recipe["opened"] or has_no_constant)
    return is_general and all(map(is_complete, rules))


def is_usable(recipe: Recipe) -> bool:
    return is_compiled(recipe) and recipe["failures"] < DEPRECATED_AFTER


def can_share(seen: Observation) -> bool:
    """The keys of an object inside an argument could be a user's data, and cannot be hidden."""
    values = [value for call in seen.calls for value in call.arguments.values()]
    return not any(map(_has_object, values))


def takes_all_from_task(seen: Observation) -> bool:
    """Return whether every argument of a run's first call appears in its own task."""
    first = replace(seen, calls=seen.calls[:1])
    return len(_inputs_of({"assisted": True}, first)["data"]) == len(_argument_values(first))


def draft(agent: str, seen: Observation, *, assisted: bool, shared: bool) -> Recipe:
    """Return the recipe of one run. It can be used at once only if it has no constant."""
    recipe: Recipe = {"agent": agent, "assisted": assisted, "shared": shared, "pattern": None}
    if not assisted:
        tokens = list(TOKEN.finditer(seen.task.prompt))
        recipe["slots"] = _slots(seen.task.prompt, tokens, _argument_values(seen))
        recipe["pattern"] = _pattern(recipe, tokens)
    inputs = _inputs_of(recipe, seen)
    known, steps = known_from(inputs), list[dict[str, Any]]()
    for index, call in enumerate(seen.calls):
        output = as_seen_by(recipe, call.output)
        arguments, gives = trace(call.arguments, known), trace(output, known)
        steps.append({"tool": call.tool, "arguments": arguments, "gives": gives})
        known.update(scalars(output, str(index)))
    keeps_answer = not (assisted or (shared and _has_object(seen.output)))
    answer = trace(seen.output, known) if keeps_answer else {}
    recipe |= {"inputs": trace(inputs, {}), "steps": steps, "answer": answer}

    produced = [step["arguments"] for step in steps] + ([answer] if keeps_answer else [])
    made = [leaf for rule in produced for _, leaf in leaves(rule)]
    if is_general := all("from" in leaf for leaf in made):
        # A distinctive value that was passed on is surely input, and not a constant.
        passed = {str(leaf["value"]) for leaf in made if is_distinctive(leaf["value"])}
        for leaf in (*made, *(leaf for rule in _observed(recipe) for _, leaf in leaves(rule))):
            if str(leaf["value"]) in passed:
                del leaf["value"]
    identity = digest([agent, form(seen.task), recipe["pattern"], tools_of(recipe)])
    recipe |= {"name": f"{seen.calls[-1].tool[:40]}_{identity[:8]}", "general": is_general}
    recipe |= {"opened": seen.opened_session, "successes": 0, "failures": 0}
    _protect(recipe, seen.user)
    return recipe


def revise(recipe: Recipe, seen: Observation) -> None:
    """Take in another run that called the recipe's tools in the same order."""
    inputs = _inputs_of(recipe, seen)
    known = known_from(inputs)
    recipe["general"] |= not fits(recipe["inputs"], inputs, {})
    recipe["opened"] |= seen.opened_session
    recipe["inputs"] = refine(recipe["inputs"], inputs, {})
    for index, (step, call) in enumerate(zip(recipe["steps"], seen.calls, strict=True)):
        output = as_seen_by(recipe, call.output)
        step["arguments"] = refine(step["arguments"], call.arguments, known)
        step["gives"] = refine(step["gives"], output, known)
        known.update(scalars(output, str(index)))
    recipe["answer"] = refine(recipe["answer"], seen.output, known)
    if recipe["failures"] >= DEPRECATED_AFTER:
        recipe["confirmations"] = recipe.get("confirmations", 0) + 1
        if recipe["confirmations"] >= _RELEARNT_AFTER:
            recipe |= {"successes": 0, "failures": 0, "confirmations": 0}
    _protect(recipe, seen.user)


def _protect(recipe: Recipe, user: str) -> None:
    """Hide what a shared recipe may not hold. What has never varied was the same for all users."""
    if not recipe.get("shared"):
        return
    recipe["users"] = list(dict.fromkeys([*recipe.get("users", ()), user]))[:_USERS_FOR_A_CONSTANT]
    rules = _observed(recipe)
    if len(recipe["users"]) < _USERS_FOR_A_CONSTANT:
        rules += [recipe["answer"], *(step["arguments"] for step in recipe["steps"])]
    for rule in rules:
        hide(rule)


def _observed(recipe: Recipe) -> list[Rule]:
    """Return the rules for the values that a procedure only reads."""
    return [recipe["inputs"], *(step["gives"] for step in recipe["steps"])]


def _inputs_of(recipe: Recipe, seen: Observation) -> dict[str, Any]:
    if not recipe.get("assisted"):
        return inputs_for(recipe, seen.task) or {}
    # The input is the arguments whose values appear in the task, under their own names.
    tokens = TOKEN.findall(seen.task.prompt)
    numbers = [number for token in tokens if (number := number_in(token)) is not None]
    given = [*numbers, *(value for _, value in scalars(seen.task.data, ""))]
    words, parameters = f" {' '.join(tokens)} ".casefold(), dict[str, Any]()
    for index, call in enumerate(seen.calls):
        for path, value in scalars(call.arguments, ""):
            phrase = " ".join(TOKEN.findall(value)).casefold() if isinstance(value, str) else ""
            if value is not None and (value in given or (phrase and f" {phrase} " in words)):
                name = path[1:].replace("/", "_")
                parameters[name if parameters.get(name, value) == value else f"{name}_{index}"] = (
                    value
                )
    return {"words": [], "data": parameters}


def _argument_values(seen: Observation) -> list[Any]:
    return [value for call in seen.calls for _, value in scalars(call.arguments, "")]


def _has_object(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_has_object, value)))


def _slots(prompt: str, tokens: Sequence[re.Match[str]], used: Sequence[Any]) -> list[list[int]]:
    """Return the ranges of tokens that were passed to a tool. The longest range wins."""
    texts = set(map(str, used))
    numbers = {value for value in used if type(value) in (int, float)}
    slots, start = [], 0
    while start < len(tokens):
        stops = range(min(len(tokens), start + _MAX_SLOT_WORDS), start, -1)
        spans = ((stop, prompt[tokens[start].start() : tokens[stop - 1].end()]) for stop in stops)
        stop = next((n for n, text in spans if text in texts or number_in(text) in numbers), None)
        if stop is not None:
            slots.append([start, stop])
        start = stop or start + 1
    return slots


def _pattern(recipe: Recipe, tokens: Sequence[re.Match[str]]) -> list[str]:
    in_slot = {position for start, stop in recipe["slots"] for position in range(start, stop)}
    words = [_shape(t[0]) if n in in_slot else t[0].casefold() for n, t in enumerate(tokens)]
    return [digest(words)] if recipe.get("shared") else words


def _shape(token: str) -> str:
    if NUMBER.fullmatch(token):
        return "<number>"
    if any(map(str.isdigit, token)):
        return "<id>"
    return "<word>" if any(map(str.isalpha, token)) else token
