"""Pursuing a goal: choose a plan, attempt it, clean up after a failure, and choose again."""

import logging
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit import AgentkitError, Context, LimitExceeded, Result
from agentkit.plugin import suggest
from agentkit_bdi import _intention
from agentkit_bdi._choice import choose
from agentkit_bdi._condition import Condition
from agentkit_bdi._errors import GoalDropped, GoalFailed, NoPlan, describe, shorten
from agentkit_bdi._explain import considered
from agentkit_bdi._goal import Goal, Skipped, link
from agentkit_bdi._plans import Plan
from agentkit_bdi._scheduler import ending

if TYPE_CHECKING:
    from agentkit_bdi._agent import BDIAgent
    from agentkit_bdi._intention import Intention

log = logging.getLogger("agentkit")
_UNFINISHED = object()


class _Cut(GoalDropped):
    """An attempt was cut short, which a replay learns from `note`."""

    def __init__(self, note: dict[str, Any]) -> None:
        super().__init__(note["why"])
        self._note = note


def pursue(agent: "BDIAgent", ctx: Context[Any], goal: Goal) -> Awaitable[Any]:
    return _traced(agent, ctx, goal) if goal._traced else _pursue(agent, ctx, goal)


async def pursue_all(agent: "BDIAgent", ctx: Context[Any], goals: Sequence[Goal]) -> list[Any]:
    """One's failure cancels no other, since that would leave its tools in doubt."""
    if not goals:
        return []
    link(goals, {})
    slot, left = goals[0]._slot, len(goals)
    errors: dict[Goal, Exception] = {}

    async def branch(goal: Goal, scope: Context[Any]) -> None:
        nonlocal left
        try:
            for need in goal._needs:
                await ending(need, slot)
                if need.status != "achieved":
                    goal.status, goal.reason = "dropped", f"{need._label!r} was not achieved"
                    return
            await pursue(agent, scope, goal)
        except Exception as error:
            errors[goal] = error
        finally:
            goal._stir()
            left -= 1
            if slot is not None and left:
                slot.step_aside()

    if slot is not None:
        slot.working += len(goals) - 1
    await ctx.gather(*(partial(branch, g) for g in sorted(goals, key=lambda g: -g.priority)))
    if failures := [errors[goal] for goal in goals if goal in errors]:
        raise next((e for e in failures if isinstance(e, LimitExceeded)), failures[0])
    return [goal.output for goal in goals]


async def _traced(agent: "BDIAgent", ctx: Context[Any], goal: Goal) -> Any:
    with ctx.span(f"goal {goal._label}", {"agentkit.goal.priority": goal.priority}) as span:
        try:
            return await _pursue(agent, ctx, goal)
        finally:
            why = "; ".join(safe for _, safe in considered(goal)) or "no plan is for it"
            span.set_attributes({"agentkit.goal.status": goal.status, "agentkit.reason": why})


async def _pursue(agent: "BDIAgent", ctx: Context[Any], goal: Goal) -> Any:
    history: list[Intention | Skipped] = []
    goal.status, goal.reason, goal._history = "active", None, history
    if goal.deadline is not None and goal._due is None:
        goal._due = anyio.current_time() + goal.deadline
    plans, last = agent.plans._relevant(goal), None
    if agent._fallback is not None and not goal._reaction:
        plans = [*plans, agent._fallback]
    try:
        if goal._dropped and not ctx.replaying:  # a replay may have clean-ups to finish
            raise _dropped(goal, goal._dropped)
        while True:
            if (plan := choose(ctx, agent.beliefs, goal, plans, history)) is None:
                raise _failure(agent, goal, last)
            history.append(it := _intention.Intention(agent, goal, plan, ctx))
            calls = len(ctx.calls)
            try:
                goal.output = await (_attempt_traced(it) if goal._traced else _attempt(it))
            except LimitExceeded:
                raise
            except Exception as error:
                await _recover(ctx, it, error, calls, history)
                plans, last = _without(plans, plan), error
            else:
                goal.status = "achieved"
                return goal.output
    except Exception as error:
        goal.status = "dropped" if goal._dropped else "failed"
        goal.reason = goal._dropped or describe(error)[0]
        raise
    except BaseException:
        if not ctx.suspending:
            goal.status, goal.reason = "dropped", "it was cut short"
        raise


def _without(plans: Sequence[Plan], tried: Plan) -> list[Plan]:
    return [plan for plan in plans if plan is not tried]


async def _attempt_traced(it: "Intention") -> Any:
    with it.ctx.span(f"plan {it.plan}", {"agentkit.reason": it._plan.role}):
        return await _attempt(it)


async def _attempt(it: "Intention") -> Any:
    ctx, goal, plan = it.ctx, it.goal, it._plan
    condition = None if plan.when is None else it._condition
    with ctx:
        try:
            if (note := ctx.abandoned()) is not None:
                raise _Cut(note)
            # Only now that it has its scope, or a replay could give that to a sibling.
            if goal._parent is not None and it.agent._turn_is_due() and not plan.is_cleanup:
                await anyio.lowlevel.checkpoint()
            try:
                if not plan.is_cleanup and (
                    goal._parent is None or goal._due or (condition and condition.reconsiders)
                ):
                    output = await _interruptible(it, condition)
                elif goal._slot is None and len(plan.steps) == 1:
                    it.state = "executing"
                    output = await plan.steps[0](it)
                else:
                    output = await _steps(it)
                if type(output) is Result:  # the plan passes on the work of a delegate
                    goal._result, output = output, output.unwrap()
            except Exception as error:
                if not (condition and condition.lost) or isinstance(error, LimitExceeded):
                    raise
                output = _UNFINISHED
            if output is _UNFINISHED or (condition is not None and condition.lost):
                ctx.abandon(note := _note(it, condition.lost if condition else None))
                raise _Cut(note)
            it.state, it.output = "completed", output
            return output
        except Exception as error:
            it.state, it.error = "dropped" if type(error) is _Cut else "failed", error
            raise
        except BaseException:
            it.state = "waiting" if ctx.suspending else "dropped"
            raise
        finally:
            it._condition = it._beliefs = None  # they would keep it in a cycle


async def _interruptible(it: "Intention", condition: Condition | None) -> Any:
    """The steps, unless a drop, the deadline or a change of belief cuts them short."""
    goal = it.goal
    scope = anyio.move_on_after(goal._due and goal._due - anyio.current_time())
    try:
        with scope as it._scope:
            if condition is not None and condition.reconsiders:
                condition.follow(scope, it.ctx)
            if goal._dropped:
                it.ctx.after_replay(it._interrupt)
            return await _steps(it)
        return _UNFINISHED
    finally:
        it._scope = None
        if condition is not None:
            condition.unfollow()


async def _steps(it: "Intention") -> Any:
    slot = it.goal._slot
    if slot is not None and not slot.going:
        await slot.acquire()
    for number, step in enumerate(it._plan.steps):
        if number:
            it.state, it.step = "pending", number
            await (anyio.lowlevel.checkpoint() if slot is None else slot.next_step())
        it.state = "executing"
        it.output = await step(it)
    return it.output


def _note(it: "Intention", lost: str | None) -> dict[str, Any]:
    goal = it.goal
    why = goal._dropped or lost or f"its deadline of {goal.deadline:g} s passed"
    kind = "dropped" if goal._dropped else "lost" if lost else "late"
    return {"kind": kind, "why": why, "below": _unwound(it)}


def _unwound(it: "Intention") -> list[Any]:
    """The plans that were cut short with this one and have a clean-up, innermost first."""
    found: list[Any] = []
    for goal in it._children:
        last = goal._history[-1] if goal._history else None
        if isinstance(last, _intention.Intention) and last.state == "dropped" and not last.error:
            found += _unwound(last)
            found += [[last.plan, goal.name, goal.params]] if last._plan.cleanup else []
    return found


async def _recover(
    ctx: Context[Any],
    it: "Intention",
    error: Exception,
    calls: int,
    history: "list[Intention | Skipped]",
) -> None:
    """Clean up after a plan. It raises if no other plan may be tried."""
    agent, goal = it.agent, it.goal
    if not isinstance(error, AgentkitError):
        log.warning("Plan %r of agent %r raised", it.plan, agent.name, exc_info=error)
    note = error._note if isinstance(error, _Cut) else {}
    if note.get("kind") == "dropped":
        goal._dropped = note["why"]
    # New goals stand for the sub-goals that were cut short, which a replay does not reach.
    below = note.get("below", ())
    chores = [(agent.plans._named[p], Goal._like(name, given, it)) for p, name, given in below]
    for plan, whose in [*chores, (it._plan, goal)]:
        if plan.cleanup is not None and not _in_doubt(ctx, calls):
            history.append(chore := _intention.Intention(agent, whose, plan.cleanup, ctx))
            chore.error = error
            await _clean_up(chore)
    if dropped := ctx.record("dropped", lambda: goal._dropped):
        goal._dropped = dropped
        raise _dropped(goal, dropped)
    if tool := _in_doubt(ctx, calls):
        raise _failure(agent, goal, error, f"no other plan was tried, as {tool!r} is in doubt")
    if note.get("kind") == "late" or (goal._parent and _condition_lost(goal._parent)):
        raise _failure(agent, goal, error)
    if goal._due and ctx.record("late", lambda: anyio.current_time() >= (goal._due or 0)):
        raise _failure(agent, goal, error, f"its deadline of {goal.deadline:g} s passed")


async def _clean_up(chore: "Intention") -> None:
    top = chore.goal._top
    top._cleaning += 1
    try:
        await (_attempt_traced(chore) if top._traced else _attempt(chore))
    except LimitExceeded:
        raise
    except Exception:
        log.warning("Plan %r failed", chore.plan, exc_info=True)
    finally:
        top._cleaning -= 1
    if top._dropped and not chore.ctx.replaying:
        top._interrupt()
        await checkpoint_if_cancelled()


def _condition_lost(it: "Intention") -> bool:
    return it._condition is not None and bool(it._condition.lost or it._condition.lost_above)


def _in_doubt(ctx: Context[Any], since: int) -> str | None:
    """Recorded, because parallel goals' calls are listed in another order on a replay."""
    return ctx.record(
        "doubt", lambda: next((c.tool for c in ctx.calls[since:] if c.in_doubt), None)
    )


def _dropped(goal: Goal, why: str) -> GoalDropped:
    return GoalDropped(f"Goal {goal._label!r} was dropped: {why}.", goal=goal.name)


def _failure(agent: "BDIAgent", goal: Goal, last: Exception | None, *more: str) -> GoalFailed:
    lines = [*considered(goal), *((line, line) for line in more)]
    if not lines:
        hint = suggest(goal.name, agent.plans._by_goal)
        return NoPlan(f"No plan is for the goal {goal._label!r}. {hint}", goal=goal.name)
    causes, safe = [full for full, _ in lines], [safe for _, safe in lines]
    start = f"Goal {goal._label!r} failed" if last else f"No plan applies to {goal._label!r}"
    error = (GoalFailed if last else NoPlan)(
        f"{start}: {shorten('; '.join(causes))}.",
        goal=goal.name,
        causes=causes,
        summary=f"{start}: {shorten('; '.join(safe))}.",
    )
    error.__cause__ = None if isinstance(last, _Cut) else last
    return error
