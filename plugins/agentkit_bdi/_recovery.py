"""What happens after a plan has failed: its clean-ups, and whether another plan may be tried."""

import glob
import logging
from contextlib import suppress
from typing import Any

import anyio

from agentkit import (
    AgentkitError,
    Context,
    InvalidArguments,
    OutcomeUnknown,
    Policy,
    RunOptions,
    RunTimeout,
    UnknownTool,
    UsageError,
)
from agentkit.plugin import InlineScope, block_if_unreplayed
from agentkit_bdi._errors import GoalFailed, Interrupted
from agentkit_bdi._execution import Execution
from agentkit_bdi._executor import Executor
from agentkit_bdi._explain import goal_dropped, goal_failure
from agentkit_bdi._goal import Goal, label_of, state_of
from agentkit_bdi._plans import Plan

log = logging.getLogger("agentkit")
GRACE_PERIOD = 10.0
"""How many seconds the clean-ups get after a caller's timeout has ended the whole run."""
_MISTAKES = (UsageError, UnknownTool, InvalidArguments)


class Recovery:
    """Deals with one plan that has failed or was cut short.

    Args:
        executor: Executes the clean-ups.
        scope: The scope in which the goal's plans are tried.
        failed: The plan.
        parent: The plan above it, unless its goal is the top-level one.
        earlier_calls: How many of `ctx.calls` were made before the plan began.
    """

    def __init__(
        self,
        executor: Executor,
        scope: InlineScope,
        failed: Execution,
        parent: Execution | None,
        earlier_calls: int,
    ) -> None:
        self._executor = executor
        self._scope, self._ctx = scope, scope.ctx
        self._failed = failed
        self._parent = parent
        self._earlier_calls = earlier_calls
        self._run, self._parts = failed.run, failed.run.parts

    async def recover(self, error: Exception, options: RunOptions) -> RunOptions:
        """Clean up after the plan, and raise if no other plan may be tried.

        Returns:
            The options for the scopes of the goal's other plans.
        """
        failed, slot = self._failed, self._run.slot
        if not isinstance(error, Interrupted):  # Changed code must not lead to another plan.
            await block_if_unreplayed(failed.ctx, error)
        if not isinstance(error, AgentkitError) or isinstance(error, _MISTAKES):
            name = self._parts.agent.name
            log.warning("Plan %r of agent %r raised", failed.plan.name, name, exc_info=error)
        note = error.note if isinstance(error, Interrupted) else {}
        if note.get("kind") == "dropped":
            self._parts.agenda.note_dropped(self._run.root, note["why"])
        elif note.get("kind") == "late" and self._parent is None and slot.is_suspended:
            slot.drop()  # The goal is over, so its clean-ups must not wait for a resume.
        cause = self._timeout(note["why"]) if note.get("kind") == "timeout" else error
        options = with_rejections(self._ctx, self._earlier_calls, options)
        own = failed.plan, failed.goal, self._parent
        for plan, goal, above in [*self._plans_below(note), own]:
            if plan.cleanup is not None and not self._tool_in_doubt():
                await self._clean_up(plan.cleanup, goal, above, cause, options)
        self._check_may_go_on(cause)
        return options

    async def clean_up_late(self) -> None:
        """Run the clean-ups although a caller's timeout has cancelled the run."""
        cut, executor = self._failed, self._executor
        if self._ctx.suspending or not (cut.plan.cleanup or executor.cleanups_below(cut.attempt)):
            return
        error = executor.abandon(cut, "timeout", "its caller's timeout passed")
        cut.fail(error)
        no_pauses: RunOptions = {"approver": lambda item: False}  # The run cannot be resumed.
        with anyio.move_on_after(GRACE_PERIOD, shield=True), suppress(AgentkitError):
            await self.recover(error, no_pauses)

    def _plans_below(self, note: dict[str, Any]) -> list[tuple[Plan, Goal, Execution | None]]:
        """A replay never reaches the sub-goals that were cut short, so new goals stand in."""
        found: list[tuple[Plan, Goal, Execution | None]] = []
        for plan_name, goal_name, params in note.get("below", ()):
            if (plan := self._parts.plans.find(plan_name)) is not None:
                goal = Goal(goal_name, params=params)
                goal.prompt = self._failed.goal.prompt
                state_of(goal).activate(self._ctx.run_id, self._run.root.goal.id)
                found.append((plan, goal, None))
        return found

    async def _clean_up(
        self, plan: Plan, goal: Goal, above: Execution | None, cause: Exception, options: RunOptions
    ) -> None:
        failed = self._failed
        chore = Execution(
            self._scope, self._run, failed.sub_goals, goal, plan, above, None, options
        )
        chore.error, chore.depth = cause, failed.depth
        state_of(failed.goal).add_attempt(chore.attempt)
        await self._executor.clean_up(chore)

    def _check_may_go_on(self, error: Exception) -> None:
        """Raise the goal's error if none of its other plans may be tried."""
        ctx, failed, parent, plans = self._ctx, self._failed, self._parent, self._parts.plans
        goal, due, root, limit = failed.goal, failed.due, self._run.root, self._run.limit
        kind = error.note["kind"] if isinstance(error, Interrupted) else None
        if dropped := ctx.record("dropped", lambda: root.drop_reason if parent is None else None):
            self._parts.agenda.note_dropped(root, dropped)
            raise goal_dropped(goal, dropped)
        in_doubt = self._tool_in_doubt()
        if isinstance(failed.error, Interrupted) and isinstance(error, RunTimeout):
            raise error
        if parent is None and ctx.record("timed out", lambda: limit.has_run_out, optional=True):
            raise self._timeout(f"it did not finish in {limit.seconds or 0:g} s")
        if in_doubt:
            raise self._stop_trying(error, f"{in_doubt!r} is in doubt")
        above = () if parent is None or parent.condition is None else parent.condition.chain()
        if kind == "late" or any(condition.lost for condition in above):
            raise goal_failure(goal, plans, error)
        if due is not None and ctx.record("late", lambda: anyio.current_time() >= due):
            raise goal_failure(goal, plans, error, f"its deadline of {goal.deadline:g} s passed")
        allowed = failed.plan.fallback_on
        if allowed is not None and not (isinstance(error, allowed) or (allowed and kind == "lost")):
            what = "anything" if not allowed else type(error).__name__
            raise self._stop_trying(error, f"its fallback_on does not allow {what}")

    def _tool_in_doubt(self) -> str | None:
        """This is recorded, because a replay lists the calls of parallel goals in another order."""
        return self._ctx.record("doubt", self._find_doubt)

    def _find_doubt(self) -> str | None:
        """Name the tool in doubt. If the doubt is about a lost agent's task, name the plan."""
        calls = self._ctx.calls[self._earlier_calls :]
        if tool := next((call.tool for call in calls if call.in_doubt), None):
            return tool
        error: BaseException | None = self._failed.error
        while isinstance(error, GoalFailed):
            error = error.__cause__
        if not isinstance(error, OutcomeUnknown):
            return None
        # An idempotent tool can raise this error too, and then it is safe to go on.
        is_safe = any(call.status == "unknown" and call.error == str(error) for call in calls)
        return None if is_safe else self._failed.plan.name

    def _stop_trying(self, error: Exception, why: str) -> Exception:
        self._failed.attempt.add_note(line := f"no other plan was tried, as {why}")
        return goal_failure(self._failed.goal, self._parts.plans, error, line)

    def _timeout(self, why: str) -> RunTimeout:
        label, agent_name = label_of(self._failed.goal), self._parts.agent.name
        return RunTimeout(
            f"Goal {label!r} of agent {agent_name!r} timed out: {why}. "
            "If it needs longer, give the agent a timeout or the goal a deadline."
        )


def with_rejections(ctx: Context[Any], earlier_calls: int, options: RunOptions) -> RunOptions:
    """Add a policy by which the tools that a person has just rejected need approval."""

    def rejected_tools() -> list[str]:
        return sorted({call.tool for call in ctx.calls[earlier_calls:] if call.rejected})

    if not (tools := ctx.record("rejected", rejected_tools, optional=True)):
        return options
    earlier = options.get("policy")
    patterns = {*map(glob.escape, tools), *getattr(earlier, "approval_tools", ())}
    return {**options, "policy": Policy(approval_tools=patterns)}
