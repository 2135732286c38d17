"""Reduce a failing scenario to a small one that fails in the same way."""

import math
import time
from dataclasses import replace

from tests.simulator.scenario import AGENTS, Node
from tests.simulator.simulation import simulate

NUDGES = 24  # How many other places are tried for a fault when a smaller tree no longer fails.
MAX_NUDGED = 300  # How many such scenarios are tried in all, since few of them fail.


def shrink(scenario, kind, simulate=simulate, seconds=math.inf):
    """Return the outcome of the smallest scenario with this kind of violation found in time."""
    deadline = time.monotonic() + seconds

    def first_failure(candidates):
        for position, candidate in enumerate(candidates):
            if time.monotonic() > deadline:
                break
            outcome = simulate(candidate)
            if any(violation.kind == kind for violation in outcome.violations):
                return position, outcome
        return None

    best, start, allowance = simulate(scenario), 0, iter(range(MAX_NUDGED))
    while True:
        # What did not help last time seldom helps now, so it is tried last.
        smaller = list(simplifications(best.scenario))
        if found := first_failure(smaller[start:] + smaller[:start]):
            start = (min(start, len(smaller)) + found[0]) % len(smaller)
        else:
            nudged = (moved for candidate in smaller for moved in with_fault_moved(candidate))
            found = first_failure(moved for moved, _ in zip(nudged, allowance, strict=False))
        if found is None:
            return best
        best = found[1]


def simplifications(scenario):
    for faults in without_one(scenario.faults):
        yield replace(scenario, faults=faults)
    for root in simpler_nodes(scenario.root):
        yield replace(scenario, root=root)
    yield from without_one_option(scenario)
    for position, fault in enumerate(scenario.faults):
        for simpler in without_one_option(fault):
            yield replace(scenario, faults=replaced(scenario.faults, position, simpler))


def simpler_nodes(node):
    """Yield simpler nodes that can stand in the place of this one, the boldest changes first."""
    if node.kind in AGENTS:
        yield from (each for each in node.walk() if each is not node and each.kind in AGENTS)
        if node.kind != "function":
            tools = tuple(each for each in node.walk() if each.kind == "tool")
            yield Node("function", node.name, children=tools[:1])
    elif node.kind in ("delegate", "gather", "subgoal"):
        yield from (each for each in node.walk() if each.kind == "tool")
    if len(node.children) > 1 or node.kind in ("function", "loop", "plan", "branch"):
        for children in without_one(node.children):
            yield replace(node, children=children)
    for position, child in enumerate(node.children):
        for simpler in simpler_nodes(child):
            yield replace(node, children=replaced(node.children, position, simpler))
    yield from without_one_option(node)


def with_fault_moved(scenario):
    """A smaller tree has other operations, so its last fault may have to strike elsewhere."""
    if scenario.faults:
        *others, last = scenario.faults
        places = [round((step + 0.5) / NUDGES, 3) for step in range(NUDGES)]
        for at in sorted(places, key=lambda place: abs(place - last.at)):
            yield replace(scenario, faults=(*others, replace(last, at=at)))


def without_one(items):
    return [items[:position] + items[position + 1 :] for position in range(len(items))]


def without_one_option(part):
    for name in part.options:
        yield replace(part, options={k: v for k, v in part.options.items() if k != name})


def replaced(items, position, item):
    return (*items[:position], item, *items[position + 1 :])
