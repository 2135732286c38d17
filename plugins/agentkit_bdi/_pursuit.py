"""Pursues a goal: chooses a plan, has it executed, and chooses again if it fails."""

import math
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any

import anyio

from agentkit import Context, DepthExceeded, RunOptions
from agentkit.plugin import InlineScope, block_run, redo_on_retry
from agentkit_bdi._choice import PlanIsGone, choose
from agentkit_bdi._errors import ENDS_THE_TASK, describe
from agentkit_bdi._execution import Continuation, Execution, GoalRun
from agentkit_bdi._executor import Executor
from agentkit_bdi._explain import goal_dropped, goal_failure, plan_outcomes, why_chosen
from agentkit_bdi._goal import Goal, label_of, link_dependencies, replace_goal, state_of
from agentkit_bdi._plans import Plan
from agentkit_bdi._queue import wait_for_end
from agentkit_bdi._recovery import Recovery, with_rejections
from agentkit_bdi._stack import is_stack_deep, on_fresh_stack

MAX_DEPTH = 128
_DEPTHS_AT_WHICH_TO_CHECK_THE_STACK = frozenset(range(7, MAX_DEPTH, 8))
_NO_OPTIONS: RunOptions = {}


class Pursuit:
    """Pursues one top-level goal and all of its sub-goals, during one attempt at its run."""

    def __init__(self, run: GoalRun, executor: Executor, ctx: Context[Any]) -> None:
        self._run = run
        self._ctx = ctx
        self._parts, self._root, self._slot = run.parts, run.root, run.slot
        self._run_id, self._root_id = ctx.run_id, run.root.goal.id
        self._calls = ctx.calls
        self._executor = executor
        has_cleanups = run.parts.plans.has_cleanups
        self._callers_deadline = anyio.current_effective_deadline() if has_cleanups else math.inf

    async def pursue(self, *, is_nested: bool) -> Any:
        """Return the top-level goal's output, or the `Result` of a delegate that achieved it.

        Args:
            is_nested: The run is already inside a plan, of this agent or of another.
        """
        state_of(self._root.goal).begin_afresh()
        scope, goal = InlineScope(self._ctx), self._root.goal
        if is_nested and is_stack_deep():
            output = await on_fresh_stack(partial(self._achieve, scope, goal, None))
        else:
            output = await self._achieve(scope, goal, None)
        return self._executor.delegates_result or output

    # Sub-goals

    def achieve(self, parent: Execution, goal: Goal) -> Awaitable[Any]:
        _adopt(parent, goal)
        if goal.depends_on:
            link_dependencies([goal], {})
        if parent.depth in _DEPTHS_AT_WHICH_TO_CHECK_THE_STACK and is_stack_deep():
            return on_fresh_stack(partial(self._achieve, parent, goal, parent))
        return self._achieve(parent, goal, parent)

    async def achieve_all(self, parent: Execution, goals: list[Goal]) -> list[Any]:
        """Pursue goals at once. A failure cancels no other goal, as its tools would be in doubt."""
        if not goals:
            return []
        for goal in goals:
            _adopt(parent, goal)
        link_dependencies(goals, {})
        errors: dict[Goal, Exception] = {}
        unfinished = len(goals)

        async def branch(goal: Goal, ctx: Context[Any]) -> None:
            nonlocal unfinished
            try:
                if await self._wait_for_needs(goal):
                    await self._achieve(InlineScope(ctx), goal, parent)
            except Exception as error:
                errors[goal] = error
            finally:
                unfinished -= 1
                if unfinished:  # The last branch hands its share of the slot back to the parent.
                    self._slot.remove_branch()

        self._slot.add_branches(len(goals) - 1)
        by_priority = sorted(goals, key=lambda goal: -goal.priority)
        gather = partial(parent.ctx.gather, *(partial(branch, goal) for goal in by_priority))
        await (on_fresh_stack(gather) if len(goals) == 1 and is_stack_deep() else gather())
        if failures := [errors[goal] for goal in goals if goal in errors]:
            raise next((e for e in failures if isinstance(e, ENDS_THE_TASK)), failures[0])
        return [goal.output for goal in goals]

    async def _wait_for_needs(self, goal: Goal) -> bool:
        """Wait for the goals that this one depends on. If one is not achieved, drop this one."""
        for need in state_of(goal).needs:
            await wait_for_end(need, self._slot)
            if need.status != "achieved":
                state_of(goal).end("dropped", f"{label_of(need)!r} was not achieved")
                return False
        return True

    # Choosing plans

    async def _achieve(self, scope: InlineScope, goal: Goal, parent: Execution | None) -> Any:
        state, parts, options, last_error = state_of(goal), self._parts, _NO_OPTIONS, None
        state.activate(self._run_id, self._root_id)
        try:
            if parent is None:
                due, plans = self._root.due, self._plans_for_root(goal)
            else:
                due = None if goal.deadline is None else anyio.current_time() + goal.deadline
                plans = parts.plans.for_goal(goal.name, parts.fallback)
            while plan := choose(scope, parts.reader, goal, plans):
                execution = Execution(scope, self._run, self, goal, plan, parent, due, options)
                if not scope.is_quiet:
                    execution.ctx.report_decision("plan", plan.name, why_chosen(goal, plan))
                state.add_attempt(execution.attempt)
                earlier_calls = len(self._calls)
                try:
                    if plan.undo_on_failure:
                        output = await self._executor.execute_or_undo(execution)
                    else:
                        output = await self._executor.execute(execution)
                except ENDS_THE_TASK:
                    raise
                except Exception as error:
                    recovery = Recovery(self._executor, scope, execution, parent, earlier_calls)
                    options = await recovery.recover(error, options)
                    plans, last_error = _without(plan, plans), error
                    continue
                except BaseException:
                    if parent is None and anyio.current_time() >= self._callers_deadline:
                        recovery = Recovery(self._executor, scope, execution, None, earlier_calls)
                        await recovery.clean_up_late()
                    raise
                if type(output) is not Continuation:
                    state.achieve(output)
                    if parent is not None and len(state.history) == 1:
                        parent.attempt.summarise(goal, execution.attempt)
                    return output
                replace_goal(goal, output.goal)
                goal, last_error = output.goal, None
                plans = parts.plans.for_goal(goal.name, parts.fallback)
                if len(self._calls) > earlier_calls:
                    options = with_rejections(scope.ctx, earlier_calls, options)
                await self._run.next_step(scope)
            reaction = self._root.origin.reaction if parent is None else None
            if reaction and scope.ctx.replaying and not state.history:
                raise PlanIsGone(reaction)
            failure = goal_failure(goal, parts.plans, last_error)
            if last_error is None and plans:  # No plan applied, so a retry looks again.
                redo_on_retry(scope.ctx, "choice", failure)
            raise failure
        except PlanIsGone as gone:
            await block_run(scope.ctx, f"The journal has the plan {gone.args[0]!r}, which is gone.")
        except Exception as error:
            dropped = self._root.drop_reason if parent is None else None
            state.end("dropped" if dropped else "failed", dropped or describe(error))
            raise
        except BaseException:
            if not self._ctx.suspending:
                state.end("dropped", "it was cut short")
            raise

    def _plans_for_root(self, goal: Goal) -> Sequence[Plan]:
        root, parts = self._root, self._parts
        if root.drop_reason and not self._ctx.replaying:  # A replay may have clean-ups to finish.
            raise goal_dropped(goal, root.drop_reason)
        if root.origin.reaction is None:
            return parts.plans.for_goal(goal.name, parts.fallback)
        return [] if (plan := parts.plans.find(root.origin.reaction)) is None else [plan]


class TracedPursuit(Pursuit):
    """A pursuit that gives each goal a span."""

    async def _achieve(self, scope: InlineScope, goal: Goal, parent: Execution | None) -> Any:
        change = self._root.origin.change if parent is None else None
        attributes = {
            "agentkit.goal.priority": goal.priority,
            "agentkit.belief.change": change and change.kind,
        }
        with self._ctx.span(f"goal {label_of(goal)}", attributes) as span:
            try:
                return await super()._achieve(scope, goal, parent)
            finally:
                why = "; ".join(plan_outcomes(goal, safely=True)) or "no plan is for it"
                span.set_attributes({"agentkit.goal.status": goal.status, "agentkit.reason": why})
                if state_of(goal).was_suspended:
                    span.set_attribute("agentkit.goal.was_suspended", True)


def _adopt(parent: Execution, goal: Goal) -> None:
    if parent.depth >= MAX_DEPTH:
        raise DepthExceeded(
            f"Sub-goals nest more than {MAX_DEPTH} deep at {goal.name!r}. To repeat a goal, "
            "use `return it.continue_with(...)` or a loop."
        )
    goal.prompt = parent.goal.prompt
    parent.attempt.add_sub_goal(goal)


def _without(plan: Plan, plans: Sequence[Plan]) -> Sequence[Plan]:
    return [each for each in plans if each is not plan]
