"""Which plan to try next. The choice is recorded, since beliefs move on and a replay must not."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from agentkit import Context, Trust
from agentkit.plugin import lowest_trust
from agentkit_bdi._beliefs import Beliefs
from agentkit_bdi._goal import Goal, Skipped
from agentkit_bdi._plans import Plan
from agentkit_bdi._watching import Reading


def choose(
    ctx: Context[Any], beliefs: Beliefs, goal: Goal, plans: Sequence[Plan], history: list[Any]
) -> Plan | None:
    """The first of `plans` that applies. Those that were passed over are added to `history`."""
    if not plans:
        return None
    if (first := plans[0]).when is None and not callable(first.goal):
        return first
    made = ctx.record("choice", partial(_consider, beliefs, goal, plans), copy=False)
    return first if made == first.name else _chosen(ctx, made, plans, history)


def _chosen(ctx: Context[Any], made: Any, plans: Sequence[Plan], history: list[Any]) -> Plan | None:
    whole: Any = (made, "trusted", ()) if type(made) is str else made
    name, trust, skipped = whole
    ctx.lower_trust(trust)
    known = {each.plan for each in history}
    history += [Skipped(*each) for each in skipped if each[0] not in known]
    return next((plan for plan in plans if plan.name == name), None)


def objection(plan: Plan, reading: Reading, goal: Goal) -> str | None:
    """Why the plan's condition does not hold, if it does not."""
    try:
        return None if plan.when is None or plan.when(reading, goal) else "its condition is false"
    except Exception as error:
        return f"its condition raised {type(error).__name__}"


def _consider(beliefs: Beliefs, goal: Goal, plans: Sequence[Plan]) -> Any:
    skipped: list[list[str]] = []
    trust: Trust = "trusted"
    for plan in plans:
        try:
            if callable(plan.goal) and not plan.goal(goal):
                continue
        except Exception as error:
            skipped.append([plan.name, f"its test of the goal raised {type(error).__name__}", ""])
            continue
        why = objection(plan, reading := Reading(beliefs), goal)
        if reading.trust != "trusted":
            trust = lowest_trust(trust, reading.trust)
        if why is None:
            return [plan.name, trust, skipped] if skipped or trust != "trusted" else plan.name
        skipped.append([plan.name, why, str(reading)])
    return [None, trust, skipped]
