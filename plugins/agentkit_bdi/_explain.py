"""Says what became of a goal, in words and as data."""

from collections.abc import Iterator
from typing import Any

from agentkit.plugin import printable, suggest, to_data, to_json
from agentkit_bdi._errors import (
    GoalDropped,
    GoalFailed,
    Interrupted,
    NoPlan,
    shorten,
)
from agentkit_bdi._goal import Attempt, Continued, Goal, Skipped, Summary, label_of, state_of
from agentkit_bdi._plans import Plan, PlanIndex


def explanation(goal: Goal) -> str:
    """Return a goal's tree as text, with why each plan was chosen, skipped or failed."""
    return "\n".join(map(printable, _goal_lines(goal, "")))


def _summary_lines(summary: Summary, indent: str) -> Iterator[str]:
    name, params, plan, why, sub_goals = summary
    yield f"{indent}goal {_title(name, params)}: achieved"
    yield f"{indent}  plan {plan}: chosen as {why}; completed"
    for goal in sub_goals:
        yield from _goal_lines(goal, indent + "    ")


def _goal_lines(goal: Goal | Summary, indent: str) -> Iterator[str]:
    if isinstance(goal, tuple):
        yield from _summary_lines(goal, indent)
        return
    state = state_of(goal)
    is_told_below = goal.status == "failed" and state.history
    why = f": {goal.reason}" if goal.reason and not is_told_below else ""
    yield f"{indent}goal {_title(goal.name, goal.params)}: {goal.status}{why}"
    indent += "  "
    yield from (f"{indent}({note})" for note in state.notes)
    if state.forgotten:
        yield f"{indent}({state.forgotten} earlier lines are not shown)"
    for entry in state.history:
        if isinstance(entry, Skipped):
            read = f" ({entry.read})" if entry.read else ""
            yield f"{indent}plan {entry.plan}: skipped: {entry.why}{read}"
        elif isinstance(entry, Continued):
            yield f"{indent}continued with goal {_title(entry.name, entry.params)}"
        else:
            yield from _attempt_lines(entry, indent)


def _attempt_lines(attempt: Attempt, indent: str) -> Iterator[str]:
    yield f"{indent}plan {attempt.plan}: chosen as {attempt.why}; {attempt.state}{_cause(attempt)}"
    indent += "  "
    if attempt.forgotten:
        yield f"{indent}({attempt.forgotten} earlier sub-goals are not shown)"
    for goal in attempt.sub_goals:
        yield from _goal_lines(goal, indent)
    yield from (f"{indent}({note})" for note in attempt.notes)


def _title(name: str, params: dict[str, Any] | None) -> str:
    return f"{name:.80} {to_json(params).decode():.120}" if params else f"{name:.80}"


def _cause(attempt: Attempt) -> str:
    if (failure := attempt.failure) is None:
        return ""
    if any(failure.goal == goal.name for goal in attempt.whole_sub_goals):
        return f": sub-goal {failure.goal} was not achieved"
    return f": {failure.text}"


def plan_outcomes(goal: Goal, *, safely: bool) -> list[str]:
    """Return one line for each plan that was considered.

    Args:
        goal: The goal.
        safely: Say only what an outside caller or a span may be told.
    """
    lines = []
    for entry in state_of(goal).latest_history():
        if isinstance(entry, Skipped):
            outcome = f"was skipped: {entry.why}"
        elif entry.failure is None:
            outcome = f"was chosen: {entry.why}"
        else:
            why = entry.failure.safe_text if safely else entry.failure.text
            outcome = f"{'failed' if entry.state == 'failed' else 'was dropped'}: {why}"
        lines.append(f"plan {entry.plan!r} {outcome}")
    return lines


def why_chosen(goal: Goal, plan: Plan) -> str:
    """Say why a plan is next, and what became of the earlier ones. Outsiders may read this."""
    return shorten("; ".join([plan.why, *plan_outcomes(goal, safely=True)]))


def goal_failure(goal: Goal, plans: PlanIndex, last: Exception | None, *more: str) -> GoalFailed:
    """Return the error of a goal that has no plan left.

    Args:
        goal: The goal.
        plans: The agent's plans, for a suggestion.
        last: The error of the last plan that was tried, or None if none was.
        *more: Further lines for the message.
    """
    label, causes = label_of(goal), [*plan_outcomes(goal, safely=False), *more]
    if not causes:
        hint = suggest(goal.name, plans.by_goal)
        return NoPlan(f"No plan is for the goal {label!r}. {hint}", goal=goal.name)
    start = f"No plan applies to {label!r}" if last is None else f"Goal {label!r} failed"
    safe_causes = [*plan_outcomes(goal, safely=True), *more]
    error = (NoPlan if last is None else GoalFailed)(
        f"{start}: {shorten('; '.join(causes))}.",
        goal=goal.name,
        causes=causes,
        summary=f"{start}: {shorten('; '.join(safe_causes))}.",
    )
    error.__cause__ = None if isinstance(last, Interrupted) else last
    return error


def goal_dropped(goal: Goal, why: str) -> GoalDropped:
    return GoalDropped(f"Goal {label_of(goal)!r} was dropped: {why}.", goal=goal.name)


def goal_data(goal: Goal) -> dict[str, Any]:
    fields = ("id", "name", "params", "priority", "status", "reason", "depends_on", "run_id")
    return {name: to_data(getattr(goal, name)) for name in fields}


def intention_data(goal: Goal) -> Iterator[dict[str, Any]]:
    """Yield the plans under a goal that have not ended, outermost first."""
    for entry in state_of(goal).latest_history():
        if isinstance(entry, Attempt) and entry.state in ("pending", "executing", "waiting"):
            progress = {"plan": entry.plan, "state": entry.state, "step": entry.step}
            yield progress | {"goal": goal.name, "run_id": goal.run_id}
            for sub_goal in entry.whole_sub_goals:
                yield from intention_data(sub_goal)
