"""Decides whether a procedure may take its next step, from what its agent did in earlier cases.

A recipe says how to make each call. The cases say when. Each is a run of the agent, with the
features of its task and outputs. At any step, the cases that made the recipe's calls so far either
went on as the recipe does, and are *examples*, or did something else, and are *branches*.

With no branch, a value that is only passed on may be new, and any other must be familiar. With a
branch, the agent has a rule here that could depend on any value, so examples must enclose them all.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise, product
from typing import Any

from agentkit import CallRecord
from agentkit_blackboard._memory._features import (
    PROMPT,
    STATUS_FIELDS,
    Feature,
    Features,
    features_of,
    rounded,
    task_features,
)
from agentkit_blackboard._memory._recipes import Observation, Recipe
from agentkit_blackboard._memory._rules import Rule, leaves_by_path, scalars, sources, value_digest
from agentkit_blackboard._memory._tokens import TOKEN, number_in

Case = dict[str, Any]
"""It has `tools`, their `arguments`, and the `features` of the task and of each output."""
Point = dict[tuple[str, int], Sequence[float]]
"""The bounds of each number, by its value's path and its place in that value."""

_MAX_CASES = 200
_MAX_FEATURES = 5000
_MAX_TOOLS = 21  # One more than a recipe can have, which is enough to tell a branch.
_MAX_DIMENSIONS = 6
_MIN_CASES_OF_A_COUNTER = 5
_MIN_PAIRS_OF_A_TREND = 10


def case_of(seen: Observation, *, assisted: bool, shared: bool) -> Case:
    """Describe a run up to its first failed call, after which a procedure would have stopped."""
    failures = (n + 1 for n, call in enumerate(seen.calls) if call.status != "completed")
    end = next(failures, None)
    calls = seen.calls[:end][:_MAX_TOOLS]
    case: Case = {
        "user": seen.user,
        "tools": [call.tool for call in calls],
        "answered": seen.has_answer and end is None,
        "decided_from": seen.decided_from,
        "is_example": seen.is_example and seen.is_small,
    }
    if seen.is_small:
        features = [task_features(seen.task, with_words=not assisted, shared=shared)]
        features += [features_of(c.output, str(n), shared=shared) for n, c in enumerate(calls)]
        case["features"] = [*map(rounded, features)] if shared else features
        case["arguments"] = list(_uncopied_arguments(seen, calls))
    return case


def without_details(case: Case) -> Case:
    """Return what is left of a case when its user is forgotten. It still counts as a branch."""
    kept = {name: case[name] for name in ("tools", "answered", "decided_from")}
    return kept | {"user": None, "is_example": False}


def with_case(cases: Sequence[Case], new: Case) -> list[Case]:
    """Add a case. To make room, drop the oldest of the commonest path, so that rare ones stay."""
    kept = [*cases, new]
    while len(kept) > _MAX_CASES or sum(map(_size, kept)) > _MAX_FEATURES:
        [(commonest, count)] = Counter(map(_path_of, kept)).most_common(1)
        if count == 1 and len(kept) <= _MAX_CASES:
            largest = max(kept, key=_size)
            kept[kept.index(largest)] = without_details(largest)
        else:
            kept.remove(next(case for case in kept if _path_of(case) == commonest))
    return kept


def may_go_on(recipe: Recipe, cases: Sequence[Case], features: Sequence[Features]) -> bool:
    """Return whether the agent would take the recipe's next step, as far as the cases show.

    Args:
        recipe: The recipe that is being followed. After its last call, the next step is to answer.
        cases: The agent's earlier cases, oldest first.
        features: Those of the task, which are empty if it is unknown, and of each output so far.
    """
    current = _merged(features)
    history = list(_history(recipe, [*_detours(recipe), *cases], current, len(features) - 1))
    examples = [seen for is_example, seen in history if is_example]
    history = [each for each in history if each[0] or not _is_explained(each[1], examples, current)]
    has_branch = len(history) > len(examples)
    if not (examples or has_branch) and "assisted" not in recipe:
        # Release 0.1 compiled it and kept no cases, so nothing says which words it has seen.
        return "<word>" not in recipe["pattern"]
    leaves = dict(_observed_leaves(recipe))
    if has_branch:
        return PROMPT in current and _is_enclosed(current, history, leaves)
    return bool(examples) and _is_familiar(recipe, current, history, leaves)


# Sorting cases into examples and branches


def _history(
    recipe: Recipe, cases: Sequence[Case], current: Features, stage: int
) -> Iterator[tuple[bool, Features]]:
    """Yield each case that reached this stage, with whether it is an example, and its features."""
    steps = recipe["steps"]
    for case in cases:
        tools = case["tools"]
        if case["decided_from"] > stage or len(tools) < stage:
            continue
        if not all(_made_call(case, index, steps[index]) for index in range(stage)):
            continue
        if len(tools) == stage and not case["answered"]:
            continue  # It failed here, so what the agent would have done is unknown.
        features = _merged(case.get("features", ())[: stage + 1])
        if stage == len(steps):
            goes_on = len(tools) == stage
        else:
            goes_on = len(tools) > stage and _made_call(case, stage, steps[stage])
        if goes_on:
            if case["is_example"]:
                yield True, features
        elif stage or _is_comparable(features.get(PROMPT), current.get(PROMPT)):
            yield False, features


def _is_comparable(prompt: Feature | None, current: Feature | None) -> bool:
    """Other words explain another first call, unless the agent may have judged a number."""
    if prompt is None or current is None:
        return False
    return prompt.shape == current.shape or bool(prompt.numbers and current.numbers)


def _made_call(case: Case, index: int, step: Mapping[str, Any]) -> bool:
    if case["tools"][index] != step["tool"]:
        return False
    if "arguments" not in case:
        return True
    made, leaves = case["arguments"][index], dict(leaves_by_path(step["arguments"], ""))
    return made.keys() == leaves.keys() and all(
        made[path] is None
        or "text" in leaf
        or ("value" in leaf and made[path] == value_digest(leaf["value"]))
        for path, leaf in leaves.items()
    )


def _uncopied_arguments(seen: Observation, calls: Sequence[CallRecord]) -> Iterator[dict[str, Any]]:
    """Yield the arguments of each call by path: None for a copied value, or else its digest."""
    prompt = seen.task.prompt.casefold()
    known = [*map(number_in, TOKEN.findall(prompt)), *(v for _, v in scalars(seen.task.data, ""))]
    for call in calls:
        yield {
            path: None
            if value in known or (isinstance(value, str) and value.casefold() in prompt)
            else value_digest(value)
            for path, value in scalars(call.arguments, "")
        }
        known += [value for _, value in scalars(call.output, "")]


def _detours(recipe: Recipe) -> Iterator[Case]:
    """Yield the branches that release 0.1 kept in the recipe itself."""
    for detour in recipe.get("detours", ()):
        calls = detour["calls"]
        outputs = [features_of(output, str(n), shared=False) for n, (_, output) in enumerate(calls)]
        yield {
            "tools": [tool for tool, _ in calls],
            "features": [{PROMPT: Feature("text", "", "", [[0, 0]])}, *outputs],
            "answered": True,
            "decided_from": 0,
            "is_example": False,
        }


def _is_explained(branch: Features, examples: Sequence[Features], current: Features) -> bool:
    """Return whether a branch had another status, or another kind of output, than all examples."""
    for path, feature in current.items():
        is_telling = path.isdigit() or path.rpartition("/")[2] in STATUS_FIELDS
        differs = is_telling and path in branch and branch[path].shape != feature.shape
        if differs and all(path in each and each[path].shape == feature.shape for each in examples):
            return True
    return False


# Comparing the current values with the examples


def _is_familiar(
    recipe: Recipe,
    current: Features,
    history: Sequence[tuple[bool, Features]],
    leaves: Mapping[str, Rule],
) -> bool:
    """With no branch, check each value alone against the examples."""
    arguments = (leaves_by_path(step["arguments"], "") for step in recipe["steps"])
    passed_on = {p for each in arguments for _, leaf in each for s in sources(leaf) for p in s}
    for path, feature in current.items():
        # The recipe's own rules check what is constant or copied. A model has read its own task.
        if leaves.get(path) or (recipe.get("assisted") and path.startswith("in/")):
            continue
        seen = [features[path] for _, features in history if path in features]
        if path in passed_on:
            if all(each.kind != feature.kind for each in seen):
                return False
            continue
        if not (seen := [each for each in seen if each.shape == feature.shape]):
            return False
        for place, (low, high) in enumerate(feature.numbers if path != PROMPT else ()):
            bounds = [each.numbers[place] for each in seen]
            is_within = min(b[1] for b in bounds) <= low and high <= max(b[0] for b in bounds)
            if not (is_within or _is_counter([(True, b) for b in bounds], low)):
                return False
    return True


def _is_enclosed(
    current: Features, history: Sequence[tuple[bool, Features]], leaves: Mapping[str, Rule]
) -> bool:
    """With a branch, the examples that have the same forms must enclose all numbers together."""
    alike = [
        (is_example, _point(features))
        for is_example, features in history
        if features.keys() == current.keys()
        and all(features[path].form == feature.form for path, feature in current.items())
    ]
    here, axes = _point(current), []
    for axis, (number, _) in here.items():
        if leaves.get(axis[0]):  # All examples have this number, or it is a copy of another.
            if not sources(leaves[axis[0]]):
                alike = [each for each in alike if each[1][axis][0] <= number <= each[1][axis][1]]
        elif not _is_counter([(is_example, point[axis]) for is_example, point in alike], number):
            axes.append(axis)
    examples = [point for is_example, point in alike if is_example]
    branches = [point for is_example, point in alike if not is_example]
    # If the examples also enclose a branch, the agent decides by something that is not seen here.
    return _encloses(examples, here, axes) and not any(
        _encloses(examples, b, axes) for b in branches
    )


def _encloses(examples: Sequence[Point], point: Point, axes: Sequence[tuple[str, int]]) -> bool:
    """Return whether there is an example in every direction from a point.

    Take any rule that sets limits on the numbers, joined by "and" or "or". If it would refuse the
    point, then it would also have refused the example that lies further out in its direction.
    """
    independent: list[tuple[str, int]] = []
    for axis in axes:
        if not any(_move_together([*examples, point], axis, other) for other in independent):
            independent.append(axis)
        elif not _encloses(examples, point, [axis]):
            return False
    if len(independent) > _MAX_DIMENSIONS:
        return False
    directions: set[tuple[int, ...]] = set()
    for example in examples:
        sides = (_sides(example[axis], point[axis]) for axis in independent)
        directions.update(product(*sides))
    return len(directions) == 1 << len(independent)


def _sides(bounds: Sequence[float], of: Sequence[float]) -> list[int]:
    """Return on which sides of a number another surely lies. An equal one lies on both."""
    return [side for side, holds in ((-1, bounds[1] <= of[0]), (1, bounds[0] >= of[1])) if holds]


def _move_together(points: Sequence[Point], axis: tuple[str, int], other: tuple[str, int]) -> bool:
    """Return whether two numbers are in step, like a price and its tax, and so count as one."""
    trends: Counter[bool] = Counter()
    for first, second in combinations(points, 2):
        if change := (first[axis][0] - second[axis][0]) * (first[other][0] - second[other][0]):
            trends[change > 0] += 1
            if len(trends) > 1:
                return False
    return trends.total() >= _MIN_PAIRS_OF_A_TREND


def _is_counter(history: Sequence[tuple[bool, Sequence[float]]], number: float) -> bool:
    """Return whether a number has risen in every case, and examples came before and after all."""
    if len(history) < _MIN_CASES_OF_A_COUNTER or not (history[0][0] and history[-1][0]):
        return False
    return all(a < b for a, b in pairwise([*(bounds[0] for _, bounds in history), number]))


def _observed_leaves(recipe: Recipe) -> Iterator[tuple[str, Rule]]:
    if not recipe.get("assisted"):
        yield from leaves_by_path(recipe["inputs"], "in")
    for index, step in enumerate(recipe["steps"]):
        yield from leaves_by_path(step["gives"], str(index))


def _merged(stages: Sequence[Mapping[str, Sequence[Any]]]) -> Features:
    return {path: Feature(*fields) for stage in stages for path, fields in stage.items()}


def _point(features: Features) -> Point:
    return {
        (path, place): bounds
        for path, feature in features.items()
        for place, bounds in enumerate(feature.numbers)
    }


def _path_of(case: Case) -> tuple[Any, ...]:
    return (*case["tools"], case["answered"], case["is_example"])


def _size(case: Case) -> int:
    return sum(map(len, case.get("features", ())))
