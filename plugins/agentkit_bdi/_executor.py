"""Executes plans step by step, and cuts them short when it has to."""

import logging
import math
from typing import Any

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from agentkit import Result, UsageError
from agentkit.plugin import undo_on_failure
from agentkit_bdi._errors import ENDS_THE_TASK, Interrupted
from agentkit_bdi._execution import Continuation, Execution, GoalRun
from agentkit_bdi._goal import Attempt, Continued, state_of
from agentkit_bdi._intention import Intention

log = logging.getLogger("agentkit")
_UNFINISHED = object()


class Executor:
    """Executes the plans and the clean-ups of one top-level goal and of its sub-goals."""

    def __init__(self, run: GoalRun) -> None:
        self.delegates_result: Result[Any] | None = None
        """The `Result` that the top-level goal's plan has passed on, if it did."""
        self._run = run
        self._should_yield = run.parts.should_yield
        self._top_scope: anyio.CancelScope | None = None  # Around the top-level goal's plan.
        self._cleanups_in_progress = 0

    async def clean_up(self, chore: Execution) -> None:
        """Execute a clean-up, which a drop does not cut short. If it fails, that is only logged."""
        if not chore.depth:
            self._run.limit.allow_cleanup()
        self._cleanups_in_progress += 1
        try:
            await self.execute(chore)
        except ENDS_THE_TASK:
            raise
        except Exception:
            log.warning("Plan %r failed", chore.plan.name, exc_info=True)
        finally:
            self._cleanups_in_progress -= 1
            self.delegates_result = None
        if self._run.root.drop_reason and not chore.ctx.replaying:
            self.interrupt()
            await checkpoint_if_cancelled()

    def interrupt(self) -> None:
        """Cut the running plans short. A clean-up may finish first, and then calls this again."""
        if self._top_scope is not None and not self._cleanups_in_progress:
            self._top_scope.cancel()

    # Running a plan

    async def execute_or_undo(self, execution: Execution) -> Any:
        """Execute a plan that has `undo_on_failure`, and undo its calls if it fails."""
        async with undo_on_failure(execution.ctx):
            return await self.execute(execution)

    async def execute(self, execution: Execution) -> Any:
        """Return what a plan returns, or raise `Interrupted` or the plan's own error."""
        plan, attempt, slot = execution.plan, execution.attempt, self._run.slot
        condition = None if plan.when is None else execution.condition
        execution.enter()
        try:
            if not execution.is_quiet and (note := execution.ctx.abandoned()) is not None:
                raise Interrupted(note)
            # Yield only now that the plan has its scope, which a sibling could otherwise take.
            if execution.depth and self._should_yield():
                await checkpoint()
            try:
                if (
                    not execution.depth
                    or execution.due
                    or (condition and condition.is_reconsidered)
                ):
                    output = await self._run_interruptibly(execution)
                elif len(plan.steps) > 1 or not slot.may_act:
                    output = await self._run_steps(execution)
                else:  # An ordinary sub-goal's plan is one call of a function.
                    attempt.state = "executing"
                    output = await plan.steps[0](Intention(execution))
                    if execution.continuation is not None:
                        _check_continuation(execution, output)
                    if not slot.may_act:
                        await self._run.wait_for_turn(execution.ctx)
                if type(output) is Result:  # The plan passes on the work of a delegate.
                    self.delegates_result = None if execution.depth else output
                    output = output.unwrap()
            except Exception as error:
                self.delegates_result = None
                if not (condition and condition.lost) or isinstance(error, ENDS_THE_TASK):
                    raise
                output = _UNFINISHED
            if output is _UNFINISHED or (condition is not None and condition.lost):
                self.delegates_result = None
                raise self.abandon(execution, *self._why_interrupted(execution))
        except BaseException as error:
            if isinstance(error, Exception):
                execution.fail(error)
            else:
                attempt.end("waiting" if execution.ctx.suspending else "dropped", None)
            execution.leave(error)
            raise
        attempt.state = "completed"
        execution.leave()
        return output

    async def _run_steps(self, execution: Execution) -> Any:
        it, attempt, slot = Intention(execution), execution.attempt, self._run.slot
        for position, step in enumerate(execution.plan.steps):
            if position:
                attempt.state, attempt.step = "pending", position
                await self._run.next_step(execution)
            elif not slot.may_act:
                await self._run.wait_for_turn(execution.ctx)
            attempt.state = "executing"
            it.output = await step(it)
            if type(it.output) is Continuation:
                break
            if execution.continuation is not None:
                _check_continuation(execution, it.output)
        if not slot.may_act:  # A suspended goal does not end.
            await self._run.wait_for_turn(execution.ctx)
        return it.output

    # Cutting a plan short

    async def _run_interruptibly(self, execution: Execution) -> Any:
        """Run the steps, unless a drop, a deadline, the timeout or a belief cuts them short."""
        limit, plan, is_top = self._run.limit, execution.plan, not execution.depth
        own = None if plan.when is None else execution.condition
        condition = own if own is not None and own.is_reconsidered else None
        due = math.inf if execution.due is None else execution.due
        with limit.outranked_by(execution.due), anyio.CancelScope(deadline=due) as scope:
            try:
                if is_top:
                    self._top_scope = scope
                    limit.enforce(scope, due)
                if condition is not None:
                    condition.watch(self._run.parts.watches, scope, execution.ctx)
                if is_top and self._run.root.drop_reason and not plan.is_cleanup:
                    execution.ctx.after_replay(self.interrupt)
                return await self._run_steps(execution)
            finally:
                if is_top:
                    self._top_scope = None
                    limit.stop_enforcing()
                if condition is not None:
                    condition.stop_watching()
        return _UNFINISHED

    def _why_interrupted(self, execution: Execution) -> tuple[str, str]:
        plan, condition = execution.plan, execution.condition
        if not execution.depth and self._run.root.drop_reason and not plan.is_cleanup:
            return "dropped", self._run.root.drop_reason
        if plan.when is not None and condition is not None and condition.lost:
            return "lost", condition.lost
        if execution.due is not None and (execution.depth or not self._run.limit.has_run_out):
            return "late", f"its deadline of {execution.goal.deadline:g} s passed"
        return "timeout", f"it did not finish in {self._run.limit.seconds:g} s"

    def abandon(self, execution: Execution, kind: str, why: str) -> Interrupted:
        note = {"kind": kind, "why": why, "below": self.cleanups_below(execution.attempt)}
        execution.ctx.abandon(note)
        return Interrupted(note)

    def cleanups_below(self, attempt: Attempt) -> list[Any]:
        """Return the plans that were cut short with this one and have a clean-up."""
        found: list[Any] = []
        for goal in attempt.whole_sub_goals:
            history = state_of(goal).history
            last = history[-1] if history else None
            if isinstance(last, Attempt) and last.state == "dropped" and last.failure is None:
                found += self.cleanups_below(last)
                plan = self._run.parts.plans.by_name.get(last.plan)
                if plan is not None and plan.cleanup is not None:
                    latest = next((e for e in history[::-1] if isinstance(e, Continued)), goal)
                    found.append([plan.name, latest.name, latest.params])
        return found


class TracedExecutor(Executor):
    """An executor that gives each plan a span."""

    async def execute(self, execution: Execution) -> Any:
        plan = execution.plan
        attributes: dict[str, Any] = {"agentkit.reason": plan.why}
        if plan.fallback_on is not None:
            attributes["agentkit.plan.fallback_on"] = [kind.__name__ for kind in plan.fallback_on]
        with execution.ctx.span(f"plan {plan.name}", attributes) as span:
            output = await super().execute(execution)
            if type(output) is Continuation:
                span.set_attribute("agentkit.plan.continued_with", output.goal.name)
            return output


def _check_continuation(execution: Execution, output: object) -> None:
    if type(output) is not Continuation:
        raise UsageError(
            f"Plan {execution.plan.name!r} called continue_with() and did not return the "
            "result. Write `return it.continue_with(...)`."
        )
