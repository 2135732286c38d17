"""Chooses the next plan to try. The choice is recorded, since a replay must make the same one."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from agentkit import Trust
from agentkit.plugin import InlineScope, lowest_trust, peek_record
from agentkit_bdi._beliefs import Beliefs
from agentkit_bdi._goal import Goal, Skipped, state_of
from agentkit_bdi._plans import Plan
from agentkit_bdi._watching import Reading

log = logging.getLogger("agentkit")


class PlanIsGone(Exception):
    """The journal has a plan that the agent no longer has. The argument is its name."""


def choose(scope: InlineScope, beliefs: Beliefs, goal: Goal, plans: Sequence[Plan]) -> Plan | None:
    """Return the first plan that applies, and add those that were skipped to the goal's history."""
    if not plans:
        return None
    first = plans[0]
    is_decided = first.is_unconditional
    if not scope.is_quiet and scope.ctx.replaying and (upcoming := peek_record(scope.ctx)):
        # The plans may have been added to or reordered since, so the journal decides.
        name, value = upcoming
        if name == "choice":
            name = value[0] if isinstance(value, list) else value
            is_decided &= not _is_for(goal, _named(plans, name))
        elif _is_for(goal, plan := _named(plans, name)):
            return plan
    if is_decided:
        return first  # There is nothing to decide, and so nothing to record.
    if scope.is_quiet:
        choice = scope.note("choice", _decide(beliefs, goal, plans))
    else:
        choice = scope.ctx.record("choice", partial(_decide, beliefs, goal, plans), copy=False)
    if choice == first.name:
        return first
    whole: Any = (choice, "trusted", ()) if type(choice) is str else choice
    name, trust, skipped = whole
    if trust != "trusted":
        scope.ctx.lower_trust(trust)
    state_of(goal).add_skipped(Skipped(*each) for each in skipped)
    if name is not None and _named(plans, name) is None:
        raise PlanIsGone(name)
    return _named(plans, name)


def _named(plans: Sequence[Plan], name: object) -> Plan | None:
    return next((plan for plan in plans if name == plan.name or name in plan.aliases), None)


def _is_for(goal: Goal, plan: Plan | None) -> bool:
    """Return whether a plan was declared for this goal's name.

    A plan that serves several goals may have been chosen for the next one, and not for this.
    """
    return plan is not None and plan.goal == goal.name


def why_not_applicable(plan: Plan, reading: Reading, goal: Goal) -> str | None:
    """Return why a plan's condition does not hold, or None if it does."""
    try:
        return None if plan.when is None or plan.when(reading, goal) else "its condition is false"
    except Exception as error:
        log.warning("The condition of plan %r raised, so it is false", plan.name, exc_info=True)
        return f"its condition raised {type(error).__name__}"


def _decide(beliefs: Beliefs, goal: Goal, plans: Sequence[Plan]) -> Any:
    """Return `[name, trust, skipped]`, or only the name if there is no more to say."""
    skipped: list[list[str]] = []
    trust: Trust = "trusted"
    for plan in plans:
        try:
            if callable(plan.goal) and not plan.goal(goal):
                continue
        except Exception as error:
            log.warning("Plan %r raised in its test of the goal", plan.name, exc_info=True)
            skipped.append([plan.name, f"its test of the goal raised {type(error).__name__}", ""])
            continue
        why = why_not_applicable(plan, reading := Reading(beliefs), goal)
        if reading.trust != "trusted":
            trust = lowest_trust(trust, reading.trust)
        if why is None:
            return [plan.name, trust, skipped] if skipped or trust != "trusted" else plan.name
        skipped.append([plan.name, why, str(reading)])
    return [None, trust, skipped]
