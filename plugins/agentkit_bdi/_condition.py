"""Checks again whether a running plan still applies."""

from collections.abc import Iterator, Sequence
from typing import Any

import anyio

from agentkit import Context, PolicyDenied
from agentkit_bdi._belief import BeliefChange, stamp_of
from agentkit_bdi._beliefs import BeliefBase
from agentkit_bdi._choice import why_not_applicable
from agentkit_bdi._goal import Goal
from agentkit_bdi._plans import Plan
from agentkit_bdi._watching import Reading, Watch, Watches


class PlanCondition:
    """The `when` of a running plan, evaluated on live beliefs without the plan's own writes.

    Args:
        beliefs: The agent's beliefs.
        goal: What the plan is working on.
        plan: The plan.
        outer: The condition of the nearest plan above that has one. The writes of a sub-goal
            count as the writes of every plan above it.
        reconsider: Whether the agent reconsiders the plans that do not say.
    """

    __slots__ = (
        "_beliefs",
        "_goal",
        "_own_changes",
        "_plan",
        "_watcher",
        "is_reconsidered",
        "is_watched",
        "lost",
        "outer",
    )

    def __init__(
        self,
        beliefs: BeliefBase,
        goal: Goal,
        plan: Plan,
        outer: "PlanCondition | None",
        reconsider: bool,
    ) -> None:
        self.outer = outer
        self.lost: str | None = None
        """Why the plan has to be given up, if it does."""
        self.is_reconsidered = reconsider if plan.reconsider is None else plan.reconsider
        """The plan is given up as soon as this condition is false."""
        self.is_watched: bool = self.is_reconsidered or (outer is not None and outer.is_watched)
        """This condition is reconsidered, or one above it is."""
        self._beliefs, self._goal, self._plan = beliefs, goal, plan
        self._own_changes: dict[str, BeliefChange] = {}  # From before its first write to its last.
        self._watcher: _Watcher | None = None

    def chain(self) -> Iterator["PlanCondition"]:
        """Yield this condition and those above it, innermost first."""
        condition: PlanCondition | None = self
        while condition is not None:
            yield condition
            condition = condition.outer

    def evaluate(self) -> tuple[bool, Reading]:
        before_own_writes = {
            key: change.old
            for key, change in self._own_changes.items()
            if stamp_of(self._beliefs.belief(key)) == stamp_of(change.new)
        }
        reading = Reading(self._beliefs, before_own_writes)
        return why_not_applicable(self._plan, reading, self._goal) is None, reading

    def lose(self, why: str) -> None:
        self.lost = why

    # After a person has answered

    async def check_approval(self) -> None:
        """Void an approval if the plan no longer applies. The kernel calls this."""
        await self._beliefs.refresh()
        if not self.evaluate()[0]:
            raise self.void_approval()

    async def check_answer(self, ctx: Context[Any]) -> None:
        """Do the same after a question, for this plan and those above it."""
        conditions = [*self.chain()][::-1]
        await self._beliefs.refresh()

        def first_false() -> int | None:
            return next((n for n, each in enumerate(conditions) if not each.evaluate()[0]), None)

        if (position := ctx.record("recheck", first_false, optional=True)) is not None:
            raise conditions[min(position, len(conditions) - 1)].void_approval()

    def void_approval(self) -> PolicyDenied:
        self.lose("its condition ceased to hold while it waited for approval")
        return PolicyDenied(
            f"The approval is void, because the condition of plan {self._plan.name!r} "
            "no longer holds."
        )

    # Reconsidering at every change

    def watch(self, watches: Watches, scope: anyio.CancelScope, ctx: Context[Any]) -> None:
        """Cancel `scope` as soon as the condition is false."""
        self._watcher = _Watcher(self, watches, scope, ctx)

    def stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
            self._watcher = None

    def catch_up(self) -> bool:
        """Consider what changed while the run was paused, and return whether that ends a plan."""
        if self._watcher is not None:
            self._watcher.catch_up()
        return (self.outer is not None and self.outer.catch_up()) or self.lost is not None

    def begin_write(self) -> None:
        """Note that the plan is writing. Listeners hear of that before we know that it is ours."""
        if self._watcher is not None:
            self._watcher.hold()
        if self.outer is not None:
            self.outer.begin_write()

    def end_write(self, changes: Sequence[BeliefChange]) -> None:
        for change in changes:
            self.note_own(change)
        for condition in self.chain():
            condition.release_watcher()

    def release_watcher(self) -> None:
        if self._watcher is not None:
            self._watcher.release()

    def note_own(self, change: BeliefChange) -> None:
        """Note a write of the plan, which counts neither against it nor against those above it."""
        last = self._own_changes.get(change.key)
        is_sequel = last is not None and stamp_of(last.new) == stamp_of(change.old)
        whole = BeliefChange(change.key, last.old, change.new) if last and is_sequel else change
        self._own_changes[change.key] = whole
        if self.outer is not None:
            self.outer.note_own(change)


class _Watcher:
    """Evaluates a plan's condition after each change, except while the plan is only replaying."""

    def __init__(
        self,
        condition: PlanCondition,
        watches: Watches,
        scope: anyio.CancelScope,
        ctx: Context[Any],
    ) -> None:
        self._condition = condition
        self._watches = watches
        self._scope = scope
        self._watch: Watch | None = Watch(self._on_change)
        self._writes_in_progress = 0
        self._has_missed_a_change = False
        self._replay: Context[Any] | None = ctx if ctx.replaying else None
        watches.follow(self._watch, condition.evaluate()[1])
        if self._replay is not None:
            ctx.after_replay(condition.catch_up)

    def close(self) -> None:
        if self._watch is not None:
            self._watches.remove(self._watch)
        self._watch = self._replay = None

    def catch_up(self) -> None:
        if self._replay is not None:
            self._replay = None
            self._evaluate()

    def hold(self) -> None:
        self._writes_in_progress += 1

    def release(self) -> None:
        self._writes_in_progress -= 1
        if self._has_missed_a_change:
            self._on_change()

    def _on_change(self, _: BeliefChange | None = None) -> None:
        self._has_missed_a_change = self._writes_in_progress > 0
        if not self._has_missed_a_change and not (self._replay and self._replay.replaying):
            self._evaluate()

    def _evaluate(self) -> None:
        if self._watch is not None:
            holds, reading = self._condition.evaluate()
            self._watches.follow(self._watch, reading)
            if not holds:
                self._condition.lose("its condition ceased to hold")
                self._scope.cancel()
