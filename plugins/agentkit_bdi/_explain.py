"""What became of a goal, in words and as data."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from agentkit.plugin import printable, to_data, to_json
from agentkit_bdi._errors import GoalFailed, describe
from agentkit_bdi._goal import Goal, Skipped

if TYPE_CHECKING:
    from agentkit_bdi._intention import Intention


def considered(goal: Goal) -> list[tuple[str, str]]:
    """A line for each plan: in full, and as far as an outside caller or a span may be told."""
    lines = []
    for each in goal._history:
        if isinstance(each, Skipped):
            start, ends = "was skipped", (f": {each.why}",) * 2
        elif each.state in ("failed", "dropped") and each.error is not None:
            full, safe = describe(each.error)
            start = "failed" if each.state == "failed" else "was dropped"
            ends = f": {full}", f": {safe}"
        else:
            start, ends = "was chosen", (f": {each._plan.role}",) * 2
        lines.append(
            (f"plan {each.plan!r} {start}{ends[0]}", f"plan {each.plan!r} {start}{ends[1]}")
        )
    return lines


def story(goal: Goal, indent: str = "") -> Iterator[str]:
    params = f" {to_json(goal.params).decode():.120}" if goal.params else ""
    told_below = goal.status == "failed" and goal._history
    why = f": {goal.reason}" if goal.reason and not told_below else ""
    yield printable(f"{indent}goal {goal.name:.80}{params}: {goal.status}{why}")
    for each in goal._history:
        if isinstance(each, Skipped):
            read = f" ({each.read})" if each.read else ""
            yield printable(f"{indent}  plan {each.plan}: skipped: {each.why}{read}")
            continue
        line = f"{indent}  plan {each.plan}: chosen as {each._plan.role}; {each.state}"
        yield printable(line + _cause(each))
        if each._forgotten:
            yield f"{indent}    ({each._forgotten} earlier sub-goals are not shown)"
        for child in each._children:
            yield from story(child, indent + "    ")


def _cause(it: "Intention") -> str:
    if it.error is None or it.state not in ("failed", "dropped"):
        return ""
    if isinstance(it.error, GoalFailed) and any(it.error.goal == g.name for g in it._children):
        return f": sub-goal {it.error.goal} was not achieved"
    return f": {describe(it.error)[0]}"


def goal_data(goal: Goal) -> dict[str, Any]:
    fields = ("id", "name", "params", "priority", "status", "reason", "depends_on", "run_id")
    return {name: to_data(getattr(goal, name)) for name in fields}


def intention_data(goal: Goal) -> Iterator[dict[str, Any]]:
    """The intentions under a goal that have not ended, outermost first."""
    for it in goal._history:
        if not isinstance(it, Skipped) and it.state in ("pending", "executing", "waiting"):
            whose = {"goal": goal.name, "run_id": goal.run_id}
            yield {"plan": it.plan, "state": it.state, "step": it.step, **whose}
            for child in it._children:
                yield from intention_data(child)
