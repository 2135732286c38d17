"""Who gets a task: the router's choice, as far as a person agrees with it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from agentkit import Context, Decision, NoRoute, Rejected, Task, UsageError
from agentkit_blackboard._autonomy import TrackRecord
from agentkit_blackboard._roster import store_correction
from agentkit_blackboard._routing import Candidate, RouteDecision
from agentkit_blackboard._scope import Scope

if TYPE_CHECKING:
    from agentkit_blackboard._orchestrator import Orchestrator


@dataclass(slots=True, kw_only=True)
class Assignment:
    task: Task[Any]
    candidates: list[Candidate]
    """The agent to give it to, then those to try if its answers fail verification."""
    confidence: float
    answer: str | None = None
    """What a person said, if one was asked: approved, modified, rejected, or corrected."""
    refusal: Exception | None = None


async def assign(
    desk: "Orchestrator",
    ctx: Context[Any],
    task: Task[Any],
    route: RouteDecision,
    past: TrackRecord,
) -> Assignment:
    """The route has candidates. If it chose none of them, a person is asked about the nearest."""
    named = task.capability is not None  # then there was nothing to guess
    first, *rest = [replace(c, score=1.0) if named else c for c in route.candidates]
    assessment = past.assess(desk.autonomy, first.agent, first.score, task.schema)
    level, sure = desk.autonomy.level, assessment.confidence >= assessment.threshold
    if route.agent is not None and (level == "auto_aggressive" or (level == "auto" and sure)):
        others = [each for each in rest if each.score >= route.threshold]
        return Assignment(task=task, candidates=[first, *others], confidence=assessment.confidence)

    proposed = {"agent": first.agent, "capability": first.capability}
    question = f"Give this task to {first.agent!r}? {route.reason} {assessment}"
    assignment, changes = await _ask(ctx, task, f"{question} Autonomy is {level}.", proposed)
    if assignment.refusal is not None:
        return replace(assignment, candidates=[first])
    chosen = first
    if "agent" in changes:
        name = str(changes["agent"])
        if not ctx.record("known", lambda: name in desk.router._agents):
            raise NoRoute(f"The answer names no agent: {name!r}. {desk._roster.hint(name)}")
        chosen = next((c for c in rest if c.agent == name), Candidate(name, None, 0.0, 0.0))
    chosen = replace(chosen, capability=changes.get("capability", chosen.capability))
    if (wanted := changes.get("capability")) is not None:
        offers = desk._roster.chosen(chosen.agent).capabilities
        if not ctx.record("offered", lambda: any(offer.name == wanted for offer in offers)):
            raise NoRoute(f"The answer names no capability of {chosen.agent!r}: {wanted!r:.60}.")
    if (chosen != first or route.agent is None) and "prompt" not in changes:
        scope = Scope.of(ctx, desk.name)
        await store_correction(scope, ctx, task.prompt, chosen.agent, chosen.capability)
    assignment.candidates = [chosen]
    return assignment


async def assign_to_woken(desk: "Orchestrator", ctx: Context[Any], task: Task[Any]) -> Assignment:
    """A task that has no route, and wakes agents. Nothing was guessed, so `auto` asks nobody."""
    if (level := desk.autonomy.level) not in ("manual", "supervised"):
        return Assignment(task=task, candidates=[], confidence=1.0)
    question = f"Give this task to the agents that it wakes? Autonomy is {level}."
    return (await _ask(ctx, task, question, {}))[0]


async def _ask(
    ctx: Context[Any], task: Task[Any], question: str, choice: Mapping[str, Any]
) -> tuple[Assignment, dict[str, Any]]:
    """The task as a person lets it go, with no candidates yet, and all that they changed."""
    proposed = {**choice, "prompt": task.prompt, "data": task.data}
    decision = await ctx.ask(question, arguments=proposed)
    assignment = Assignment(task=task, candidates=[], confidence=1.0, answer="approved")
    if decision.action != "approve":
        why = f": {decision.reason}" if decision.reason else "."
        refusal = Rejected(f"The task was rejected{why}")
        return replace(assignment, answer="rejected", refusal=refusal), {}
    if changes := changes_in(decision, proposed):
        assignment.answer = "modified"
        prompt, data = changes.get("prompt", task.prompt), changes.get("data", task.data)
        assignment.task = replace(task, prompt=prompt, data=data)
    return assignment, changes


def changes_in(decision: Decision, proposed: Mapping[str, Any]) -> dict[str, Any]:
    given = decision.arguments or {}
    if unknown := given.keys() - proposed.keys():
        raise UsageError(f"An answer can change {', '.join(proposed)}, but not {min(unknown)!r}.")
    return {key: value for key, value in given.items() if value != proposed[key]}
