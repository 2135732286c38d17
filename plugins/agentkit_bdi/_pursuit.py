"""Pursues a goal: chooses a plan, executes it, cleans up after a failure, and chooses again."""

import glob
import logging
import math
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled
from opentelemetry.trace import get_current_span

from agentkit import (
    AgentkitError,
    Context,
    DepthExceeded,
    HandedBack,
    InvalidArguments,
    LimitExceeded,
    Policy,
    Result,
    RunOptions,
    RunTimeout,
    UnknownTool,
    UsageError,
)
from agentkit.plugin import blame_record, block_run, recorded_name, undo_on_failure
from agentkit_bdi._choice import PlanIsGone, choose
from agentkit_bdi._condition import PlanCondition
from agentkit_bdi._errors import GoalDropped, describe
from agentkit_bdi._execution import Continuation, Execution, GoalRun
from agentkit_bdi._explain import goal_failure, plan_outcomes, why_chosen
from agentkit_bdi._goal import (
    Attempt,
    Continued,
    Goal,
    label_of,
    link_dependencies,
    replace_goal,
    state_of,
)
from agentkit_bdi._intention import Intention
from agentkit_bdi._plans import Plan
from agentkit_bdi._queue import wait_for_end
from agentkit_bdi._stack import is_stack_deep, on_fresh_stack

log = logging.getLogger("agentkit")
MAX_DEPTH = 128
GRACE_PERIOD = 10.0
"""How many seconds the clean-ups get after a caller's timeout has ended the whole run."""
_GOALS_PER_YIELD = 64
_LEVELS_PER_STACK_CHECK = 8
_UNFINISHED = object()
_MISTAKES = (UsageError, UnknownTool, InvalidArguments)
_ENDS_THE_TASK = (LimitExceeded, HandedBack)
"""After one of these errors, no clean-up runs and no other plan is tried."""
_NO_OPTIONS: RunOptions = {}


class Interrupted(GoalDropped):
    """A plan was cut short. A replay would not be cut at the same place, so it reads `note`.

    The note has `kind`, which is "dropped", "lost", "late" or "timeout", and `why`. Its `below`
    lists the plans of sub-goals that were cut short too and have a clean-up, innermost first.
    """

    def __init__(self, note: dict[str, Any]) -> None:
        super().__init__(note["why"])
        self._note = note

    @property
    def note(self) -> dict[str, Any]:
        return self._note


class Pursuit:
    """Pursues one top-level goal and all of its sub-goals, during one attempt at its run."""

    def __init__(self, run: GoalRun, ctx: Context[Any]) -> None:
        self._run = run
        self._ctx = ctx
        self._parts, self._root, self._slot = run.parts, run.root, run.slot
        self._run_id, self._root_id = ctx.run_id, run.root.goal.id
        self._is_traced = get_current_span().is_recording()
        self._top_scope: anyio.CancelScope | None = None  # Around the top-level goal's plan.
        self._cleanups_in_progress = 0
        self._goal_count = 0
        self._delegates_result: Result[Any] | None = None
        has_cleanups = run.parts.plans.has_cleanups
        self._callers_deadline = anyio.current_effective_deadline() if has_cleanups else math.inf

    async def pursue(self, *, is_nested: bool) -> Any:
        """Return the top-level goal's output, or the `Result` of a delegate that achieved it.

        Args:
            is_nested: The run is already inside a plan, of this agent or of another.
        """
        work = partial(self._achieve, self._ctx, self._root.goal, None)
        output = await (on_fresh_stack(work) if is_nested and is_stack_deep() else work())
        return self._delegates_result or output

    def interrupt(self) -> None:
        """Cut the running plans short. A clean-up may finish first, and then calls this again."""
        if self._top_scope is not None and not self._cleanups_in_progress:
            self._top_scope.cancel()

    # Sub-goals

    def achieve(self, parent: Execution, goal: Goal) -> Awaitable[Any]:
        self._adopt(parent, goal)
        if goal.depends_on:
            link_dependencies([goal], {})
        if (
            parent.depth % _LEVELS_PER_STACK_CHECK == _LEVELS_PER_STACK_CHECK - 1
            and is_stack_deep()
        ):
            return on_fresh_stack(partial(self._achieve, parent.ctx, goal, parent))
        return self._achieve(parent.ctx, goal, parent)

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
                    await self._achieve(ctx, goal, parent)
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
            raise next((e for e in failures if isinstance(e, _ENDS_THE_TASK)), failures[0])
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

    def _achieve(self, ctx: Context[Any], goal: Goal, parent: Execution | None) -> Awaitable[Any]:
        return (self._try_plans_in_span if self._is_traced else self._try_plans)(ctx, goal, parent)

    async def _try_plans(self, ctx: Context[Any], goal: Goal, parent: Execution | None) -> Any:
        state, root = state_of(goal), self._root
        state.activate(self._run_id, self._root_id)
        if parent is None:
            due, plans = root.due, self._plans_for(goal, root.origin.reaction)
        else:
            due = None if goal.deadline is None else anyio.current_time() + goal.deadline
            plans = self._plans_for(goal, None)
        options, last_error = _NO_OPTIONS, None
        try:
            if parent is None and root.drop_reason and not ctx.replaying:
                raise _dropped(goal, root.drop_reason)  # A replay may have clean-ups to finish.
            while (plan := choose(ctx, self._parts.beliefs, goal, plans)) is not None:
                execution = self._prepare(ctx, goal, plan, parent, due, options)
                earlier_calls = len(ctx.calls)
                try:
                    output = await self._execute(execution)
                except _ENDS_THE_TASK:
                    raise
                except Exception as error:
                    options = await self._recover(
                        ctx, execution, parent, error, earlier_calls, options
                    )
                    plans, last_error = [each for each in plans if each is not plan], error
                    continue
                except BaseException:
                    if parent is None and anyio.current_time() >= self._callers_deadline:
                        await self._clean_up_late(ctx, execution, earlier_calls)
                    raise
                if type(output) is not Continuation:
                    state.achieve(output)
                    return output
                replace_goal(goal, output.goal)
                goal, plans, last_error = output.goal, self._plans_for(output.goal, None), None
                if len(ctx.calls) > earlier_calls:
                    options = _with_rejections(ctx, earlier_calls, options)
                await self._next_step(ctx)
            if not parent and root.origin.reaction and ctx.replaying and not state.history:
                raise PlanIsGone(root.origin.reaction)
            failure = self._failure(goal, last_error)
            if last_error is None and plans:  # No plan applied, so a retry looks again.
                blame_record(ctx, "choice", failure)
            raise failure
        except PlanIsGone as gone:
            await block_run(ctx, f"The journal has the plan {gone.args[0]!r}, which is gone.")
        except Exception as error:
            dropped = root.drop_reason if parent is None else None
            state.end("dropped" if dropped else "failed", dropped or describe(error))
            raise
        except BaseException:
            if not ctx.suspending:
                state.end("dropped", "it was cut short")
            raise

    def _plans_for(self, goal: Goal, reaction: str | None) -> Sequence[Plan]:
        plans, fallback = self._parts.plans, self._parts.fallback
        if reaction is not None:
            return [] if (plan := plans.find(reaction)) is None else [plan]
        relevant = plans.for_goal(goal.name)
        return relevant if fallback is None else [*relevant, fallback]

    def _prepare(
        self,
        ctx: Context[Any],
        goal: Goal,
        plan: Plan,
        parent: Execution | None,
        due: float | None,
        options: RunOptions,
    ) -> Execution:
        """Open the scope in which a plan runs, and add the plan to the goal's history."""
        condition, depth = (None, 0) if parent is None else (parent.condition, parent.depth + 1)
        name = recorded_name(ctx, [plan.name, *plan.aliases]) if plan.aliases else plan.name
        if plan.when is None:
            scope = ctx.scope(name, **options)
        else:
            condition = PlanCondition(self._parts.beliefs, goal, plan, condition)
            scope = ctx.scope(name, recheck=condition.check_approval, **options)
        state = state_of(goal)
        scope.report_decision(
            "plan", plan.name, why_chosen(goal, plan) if state.history else plan.why
        )
        attempt = state.add_attempt(plan.name, plan.why)
        return Execution(self._run, goal, plan, attempt, scope, condition, depth, due)

    # Executing a plan

    def _execute(self, execution: Execution) -> Awaitable[Any]:
        if execution.plan.undo_on_failure:
            return self._run_plan_or_undo_it(execution)
        return (self._run_plan_in_span if self._is_traced else self._run_plan)(execution)

    async def _run_plan_or_undo_it(self, execution: Execution) -> Any:
        async with undo_on_failure(execution.ctx):
            return await (self._run_plan_in_span if self._is_traced else self._run_plan)(execution)

    async def _run_plan(self, execution: Execution) -> Any:
        ctx, plan, attempt = execution.ctx, execution.plan, execution.attempt
        condition = None if plan.when is None else execution.condition
        with ctx:
            try:
                if (note := ctx.abandoned()) is not None:
                    raise Interrupted(note)
                # Yield only now that the plan has its scope, which a sibling could otherwise take.
                self._goal_count += 1
                if not self._goal_count % _GOALS_PER_YIELD and execution.depth:
                    await checkpoint()
                try:
                    if execution.depth and not execution.due and not self._reconsiders(plan):
                        output = await self._run_steps(execution)
                    else:
                        output = await self._run_interruptibly(execution)
                    if type(output) is Result:  # The plan passes on the work of a delegate.
                        self._delegates_result = None if execution.depth else output
                        output = output.unwrap()
                except Exception as error:
                    self._delegates_result = None
                    if not (condition and condition.lost) or isinstance(error, _ENDS_THE_TASK):
                        raise
                    output = _UNFINISHED
                if output is _UNFINISHED or (condition is not None and condition.lost):
                    self._delegates_result = None
                    raise self._abandon(execution, *self._why_interrupted(execution))
            except Exception as error:
                attempt.end("dropped" if type(error) is Interrupted else "failed", error)
                raise
            except BaseException:
                attempt.end("waiting" if ctx.suspending else "dropped", None)
                raise
        attempt.state = "completed"
        return output

    async def _run_steps(self, execution: Execution) -> Any:
        it, attempt, slot = Intention(execution, self), execution.attempt, self._slot
        for position, step in enumerate(execution.plan.steps):
            if position:
                attempt.state, attempt.step = "pending", position
                await self._next_step(execution.ctx)
            elif not slot.may_act:
                await self._run.wait_for_turn(execution.ctx)
            attempt.state = "executing"
            it.output = await step(it)
            if type(it.output) is Continuation:
                break
            if execution.continuation is not None:
                raise UsageError(
                    f"Plan {execution.plan.name!r} called continue_with() and did not return the "
                    "result. Write `return it.continue_with(...)`."
                )
        if not slot.may_act:  # A suspended goal does not end.
            await self._run.wait_for_turn(execution.ctx)
        return it.output

    async def _next_step(self, ctx: Context[Any]) -> None:
        await self._slot.next_step()
        if not self._slot.may_act:
            await self._run.wait_for_turn(ctx)

    def _reconsiders(self, plan: Plan) -> bool:
        if plan.when is None:
            return False
        return self._parts.reconsider if plan.reconsider is None else plan.reconsider

    async def _run_interruptibly(self, execution: Execution) -> Any:
        """Run the steps, unless a drop, a deadline, the timeout or a belief cuts them short."""
        limit, plan, is_top = self._run.limit, execution.plan, not execution.depth
        condition = execution.condition if self._reconsiders(plan) else None
        due = math.inf if execution.due is None else execution.due
        scope = anyio.CancelScope(deadline=due)
        with limit.outranked_by(execution.due):
            try:
                if is_top:
                    self._top_scope = scope
                    limit.enforce(scope, due)
                with scope:
                    if condition is not None:
                        condition.watch(self._parts.watches, scope, execution.ctx)
                    if is_top and self._root.drop_reason and not plan.is_cleanup:
                        execution.ctx.after_replay(self.interrupt)
                    return await self._run_steps(execution)
                return _UNFINISHED
            finally:
                if is_top:
                    self._top_scope = None
                    limit.stop_enforcing()
                if condition is not None:
                    condition.stop_watching()

    def _why_interrupted(self, execution: Execution) -> tuple[str, str]:
        plan, condition = execution.plan, execution.condition
        if not execution.depth and self._root.drop_reason and not plan.is_cleanup:
            return "dropped", self._root.drop_reason
        if plan.when is not None and condition is not None and condition.lost:
            return "lost", condition.lost
        if execution.due is not None and (execution.depth or not self._run.limit.has_run_out):
            return "late", f"its deadline of {execution.goal.deadline:g} s passed"
        return "timeout", f"it did not finish in {self._run.limit.seconds:g} s"

    def _abandon(self, execution: Execution, kind: str, why: str) -> Interrupted:
        note = {"kind": kind, "why": why, "below": self._cleanups_below(execution.attempt)}
        execution.ctx.abandon(note)
        return Interrupted(note)

    def _cleanups_below(self, attempt: Attempt) -> list[Any]:
        """Return the plans that were cut short with this one and have a clean-up."""
        found: list[Any] = []
        for goal in attempt.sub_goals:
            history = state_of(goal).history
            last = history[-1] if history else None
            if isinstance(last, Attempt) and last.state == "dropped" and last.error is None:
                found += self._cleanups_below(last)
                plan = self._parts.plans.by_name.get(last.plan)
                if plan is not None and plan.cleanup is not None:
                    latest = next((e for e in history[::-1] if isinstance(e, Continued)), goal)
                    found.append([plan.name, latest.name, latest.params])
        return found

    # After a plan has failed

    async def _recover(
        self,
        ctx: Context[Any],
        failed: Execution,
        parent: Execution | None,
        error: Exception,
        earlier_calls: int,
        options: RunOptions,
    ) -> RunOptions:
        """Clean up after a plan, and raise if no other plan may be tried.

        Returns:
            The options for the scopes of the goal's other plans.
        """
        if not isinstance(error, AgentkitError) or isinstance(error, _MISTAKES):
            name = self._parts.agent.name
            log.warning("Plan %r of agent %r raised", failed.plan.name, name, exc_info=error)
        note = error.note if isinstance(error, Interrupted) else {}
        if note.get("kind") == "dropped":
            self._parts.agenda.note_dropped(self._root, note["why"])
        elif note.get("kind") == "late" and parent is None and self._slot.is_suspended:
            self._slot.drop()  # The goal is over, so its clean-ups must not wait for a resume.
        timeout = self._timeout(failed.goal, note["why"]) if note.get("kind") == "timeout" else None
        options = _with_rejections(ctx, earlier_calls, options)
        for plan, goal, above in [
            *self._plans_below(failed, note),
            (failed.plan, failed.goal, parent),
        ]:
            if plan.cleanup is not None and not _tool_in_doubt(ctx, earlier_calls):
                chore = self._prepare_cleanup(ctx, failed, plan.cleanup, goal, above, options)
                await self._clean_up(chore, timeout or error)
        self._check_may_go_on(ctx, failed, parent, timeout or error, earlier_calls)
        return options

    def _plans_below(
        self, failed: Execution, note: dict[str, Any]
    ) -> list[tuple[Plan, Goal, Execution | None]]:
        """A replay never reaches the sub-goals that were cut short, so new goals stand in."""
        found: list[tuple[Plan, Goal, Execution | None]] = []
        for plan_name, goal_name, params in note.get("below", ()):
            if (plan := self._parts.plans.find(plan_name)) is not None:
                goal = Goal(goal_name, params=params)
                goal.prompt = failed.goal.prompt
                state_of(goal).activate(self._run_id, self._root_id)
                found.append((plan, goal, None))
        return found

    def _prepare_cleanup(
        self,
        ctx: Context[Any],
        failed: Execution,
        cleanup: Plan,
        goal: Goal,
        above: Execution | None,
        options: RunOptions,
    ) -> Execution:
        attempt = state_of(failed.goal).add_attempt(cleanup.name, cleanup.why)
        scope = ctx.scope(recorded_name(ctx, [cleanup.name, *cleanup.aliases]), **options)
        condition = None if above is None else above.condition
        return Execution(self._run, goal, cleanup, attempt, scope, condition, failed.depth, None)

    async def _clean_up(self, chore: Execution, cause: Exception) -> None:
        chore.cause = cause
        if not chore.depth:
            self._run.limit.allow_cleanup()
        self._cleanups_in_progress += 1
        try:
            await self._execute(chore)
        except _ENDS_THE_TASK:
            raise
        except Exception:
            log.warning("Plan %r failed", chore.plan.name, exc_info=True)
        finally:
            self._cleanups_in_progress -= 1
            self._delegates_result = None
        if self._root.drop_reason and not chore.ctx.replaying:
            self.interrupt()
            await checkpoint_if_cancelled()

    async def _clean_up_late(self, ctx: Context[Any], cut: Execution, earlier_calls: int) -> None:
        """Run the clean-ups although a caller's timeout has cancelled the run."""
        if ctx.suspending or not (cut.plan.cleanup or self._cleanups_below(cut.attempt)):
            return
        error = self._abandon(cut, "timeout", "its caller's timeout passed")
        cut.attempt.end("dropped", error)
        no_pauses: RunOptions = {"approver": lambda item: False}  # The run cannot be resumed.
        with anyio.move_on_after(GRACE_PERIOD, shield=True), suppress(AgentkitError):
            await self._recover(ctx, cut, None, error, earlier_calls, no_pauses)

    def _check_may_go_on(
        self,
        ctx: Context[Any],
        failed: Execution,
        parent: Execution | None,
        error: Exception,
        earlier_calls: int,
    ) -> None:
        """Raise the goal's error if none of its other plans may be tried."""
        goal, due, root, limit = failed.goal, failed.due, self._root, self._run.limit
        kind = error.note["kind"] if isinstance(error, Interrupted) else None
        if dropped := ctx.record("dropped", lambda: root.drop_reason if parent is None else None):
            self._parts.agenda.note_dropped(root, dropped)
            raise _dropped(goal, dropped)
        in_doubt = _tool_in_doubt(ctx, earlier_calls)
        if isinstance(failed.attempt.error, Interrupted) and isinstance(error, RunTimeout):
            raise error
        if parent is None and ctx.record("timed out", lambda: limit.has_run_out, optional=True):
            raise self._timeout(goal, f"it did not finish in {limit.seconds or 0:g} s")
        if in_doubt:
            raise self._stop_trying(failed, error, f"{in_doubt!r} is in doubt")
        above = () if parent is None or parent.condition is None else parent.condition.chain()
        if kind == "late" or any(condition.lost for condition in above):
            raise self._failure(goal, error)
        if due is not None and ctx.record("late", lambda: anyio.current_time() >= due):
            raise self._failure(goal, error, f"its deadline of {goal.deadline:g} s passed")
        allowed = failed.plan.fallback_on
        if allowed is not None and not (isinstance(error, allowed) or (allowed and kind == "lost")):
            what = "anything" if not allowed else type(error).__name__
            raise self._stop_trying(failed, error, f"its fallback_on does not allow {what}")

    def _stop_trying(self, failed: Execution, error: Exception, why: str) -> Exception:
        failed.attempt.add_note(line := f"no other plan was tried, as {why}")
        return self._failure(failed.goal, error, line)

    def _failure(self, goal: Goal, last: Exception | None, *more: str) -> Exception:
        error = goal_failure(goal, self._parts.plans, last, *more)
        error.__cause__ = None if isinstance(last, Interrupted) else last
        return error

    def _timeout(self, goal: Goal, why: str) -> RunTimeout:
        return RunTimeout(
            f"Goal {label_of(goal)!r} of agent {self._parts.agent.name!r} timed out: {why}. "
            "If it needs longer, give the agent a timeout or the goal a deadline."
        )

    # Tracing

    async def _try_plans_in_span(
        self, ctx: Context[Any], goal: Goal, parent: Execution | None
    ) -> Any:
        change = self._root.origin.change if parent is None else None
        attributes = {
            "agentkit.goal.priority": goal.priority,
            "agentkit.belief.change": change and change.kind,
        }
        with ctx.span(f"goal {label_of(goal)}", attributes) as span:
            try:
                return await self._try_plans(ctx, goal, parent)
            finally:
                why = "; ".join(plan_outcomes(goal, safely=True)) or "no plan is for it"
                span.set_attributes({"agentkit.goal.status": goal.status, "agentkit.reason": why})
                if state_of(goal).was_suspended:
                    span.set_attribute("agentkit.goal.was_suspended", True)

    async def _run_plan_in_span(self, execution: Execution) -> Any:
        plan = execution.plan
        attributes: dict[str, Any] = {"agentkit.reason": plan.why}
        if plan.fallback_on is not None:
            attributes["agentkit.plan.fallback_on"] = [kind.__name__ for kind in plan.fallback_on]
        with execution.ctx.span(f"plan {plan.name}", attributes) as span:
            output = await self._run_plan(execution)
            if type(output) is Continuation:
                span.set_attribute("agentkit.plan.continued_with", output.goal.name)
            return output


def _tool_in_doubt(ctx: Context[Any], earlier_calls: int) -> str | None:
    """This is recorded, because a replay lists the calls of parallel goals in another order."""
    calls = ctx.calls[earlier_calls:]
    return ctx.record("doubt", lambda: next((call.tool for call in calls if call.in_doubt), None))


def _with_rejections(ctx: Context[Any], earlier_calls: int, options: RunOptions) -> RunOptions:
    """Add a policy by which the tools that a person has just rejected need approval."""

    def rejected_tools() -> list[str]:
        return sorted({call.tool for call in ctx.calls[earlier_calls:] if call.rejected})

    if not (tools := ctx.record("rejected", rejected_tools, optional=True)):
        return options
    earlier = options.get("policy")
    patterns = {*map(glob.escape, tools), *getattr(earlier, "approval_tools", ())}
    return {**options, "policy": Policy(approval_tools=patterns)}


def _dropped(goal: Goal, why: str) -> GoalDropped:
    return GoalDropped(f"Goal {label_of(goal)!r} was dropped: {why}.", goal=goal.name)
