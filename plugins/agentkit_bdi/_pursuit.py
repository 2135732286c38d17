"""Pursues a goal: chooses a plan, has it executed, and chooses again if it fails."""

import math
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any

import anyio

from agentkit import Context, DepthExceeded, RunOptions
from agentkit.plugin import InlineScope, blame_record, block_run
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
_LEVELS_PER_STACK_CHECK = 8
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
        work = partial(self._achieve, InlineScope(self._ctx), self._root.goal, None)
        output = await (on_fresh_stack(work) if is_nested and is_stack_deep() else work())
        return self._executor.delegates_result or output

    # Sub-goals

    def achieve(self, parent: Execution, goal: Goal) -> Awaitable[Any]:
        self._adopt(parent, goal)
        if goal.depends_on:
            link_dependencies([goal], {})
        if (
            parent.depth % _LEVELS_PER_STACK_CHECK == _LEVELS_PER_STACK_CHECK - 1
            and is_stack_deep()
        ):
            return on_fresh_stack(partial(self._achieve, parent, goal, parent))
        return self._achieve(parent, goal, parent)

    async def achieve_all(self, parent: Execution, goals: list[Goal]) -> list[Any]:
        """Pursue goals at once. A failure cancels no other goal, as its tools would be in doubt."""
        if not goals:
            return []
        for goal in goals:
            self._adopt(parent, goal)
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

    def _adopt(self, parent: Execution, goal: Goal) -> None:
        if parent.depth >= MAX_DEPTH:
            raise DepthExceeded(
                f"Sub-goals nest more than {MAX_DEPTH} deep at {goal.name!r}. To repeat a goal, "
                "use `return it.continue_with(...)` or a loop."
            )
        goal.prompt = parent.goal.prompt
        parent.attempt.add_sub_goal(goal)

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
        state, root, run = state_of(goal), self._root, self._run
        state.activate(self._run_id, self._root_id)
        if parent is None:
            condition, depth, due, reaction = None, 0, root.due, root.origin.reaction
        else:
            condition, depth, reaction = parent.condition, parent.depth + 1, None
            due = None if goal.deadline is None else anyio.current_time() + goal.deadline
        plans, options, last_error = self._plans_for(goal, reaction), _NO_OPTIONS, None
        try:
            if parent is None and root.drop_reason and not scope.ctx.replaying:
                raise goal_dropped(goal, root.drop_reason)  # A replay may have clean-ups to finish.
            while (plan := choose(scope, run.parts.reader, goal, plans)) is not None:
                why = None if scope.is_quiet else why_chosen(goal, plan)
                attempt = state.add_attempt(plan.name, plan.why)
                execution = Execution(
                    scope, run, self, goal, plan, attempt, condition, depth, due, options
                )
                if why is not None:
                    execution.ctx.report_decision("plan", plan.name, why)
                earlier_calls = len(self._calls)
                try:
                    output = await self._executor.execute(execution)
                except ENDS_THE_TASK:
                    raise
                except Exception as error:
                    recovery = Recovery(self._executor, scope, execution, parent, earlier_calls)
                    options = await recovery.recover(error, options)
                    plans, last_error = [each for each in plans if each is not plan], error
                    continue
                except BaseException:
                    if parent is None and anyio.current_time() >= self._callers_deadline:
                        recovery = Recovery(self._executor, scope, execution, None, earlier_calls)
                        await recovery.clean_up_late()
                    raise
                if type(output) is not Continuation:
                    state.achieve(output)
                    return output
                replace_goal(goal, output.goal)
                goal, plans, last_error = output.goal, self._plans_for(output.goal, None), None
                if len(self._calls) > earlier_calls:
                    options = with_rejections(scope.ctx, earlier_calls, options)
                await run.next_step(scope)
            if reaction and scope.ctx.replaying and not state.history:
                raise PlanIsGone(reaction)
            failure = goal_failure(goal, self._parts.plans, last_error)
            if last_error is None and plans:  # No plan applied, so a retry looks again.
                blame_record(scope.ctx, "choice", failure)
            raise failure
        except PlanIsGone as gone:
            await block_run(scope.ctx, f"The journal has the plan {gone.args[0]!r}, which is gone.")
        except Exception as error:
            dropped = root.drop_reason if parent is None else None
            state.end("dropped" if dropped else "failed", dropped or describe(error))
            raise
        except BaseException:
            if not self._ctx.suspending:
                state.end("dropped", "it was cut short")
            raise

    def _plans_for(self, goal: Goal, reaction: str | None) -> Sequence[Plan]:
        plans, fallback = self._parts.plans, self._parts.fallback
        if reaction is not None:
            return [] if (plan := plans.find(reaction)) is None else [plan]
        relevant = plans.for_goal(goal.name)
        return relevant if fallback is None else [*relevant, fallback]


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
