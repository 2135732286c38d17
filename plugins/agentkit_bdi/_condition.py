"""A running plan's `when`, looked at again on live beliefs, with the plan's own writes left out."""

from typing import TYPE_CHECKING, Any

import anyio

from agentkit import Context, PolicyDenied
from agentkit_bdi._beliefs import Belief, BeliefChange
from agentkit_bdi._choice import objection
from agentkit_bdi._watching import Reading, Watch

if TYPE_CHECKING:
    from agentkit_bdi._agent import BDIAgent
    from agentkit_bdi._goal import Goal
    from agentkit_bdi._plans import Plan


class Condition:
    """`outer` is that of the nearest plan above, since a sub-goal's writes are its writes too.

    The intention's context refers to this. A reference back would leave both to the collector.
    """

    __slots__ = (
        "_agent",
        "_behind",
        "_goal",
        "_own",
        "_plan",
        "_scope",
        "_stale",
        "_watch",
        "_writes",
        "lost",
        "outer",
        "reconsiders",
        "watched",
    )

    def __init__(
        self, agent: "BDIAgent", goal: "Goal", plan: "Plan", outer: "Condition | None"
    ) -> None:
        self._agent, self._goal, self._plan = agent, goal, plan
        self.outer = outer
        self.lost: str | None = None
        self.reconsiders = agent._reconsider if plan.reconsider is None else plan.reconsider
        self.watched: bool = self.reconsiders or (outer is not None and outer.watched)
        """Whether it, or one above it, is judged at each change."""
        self._own: dict[str, BeliefChange] = {}  # from before its first write to after its last
        self._watch: Watch | None = None
        self._writes = 0
        self._stale = False
        self._behind: Context[Any] | None = None  # of a plan that is not judged until it catches up

    @property
    def lost_above(self) -> bool:
        return self.outer is not None and bool(self.outer.lost or self.outer.lost_above)

    async def recheck(self) -> None:
        """Called just before an approved call, which the error voids."""
        await self._agent.beliefs.refresh()
        if self._objection() is not None:
            self.lost = "its condition ceased to hold while it waited for approval"
            raise PolicyDenied(
                f"The approval is void: the condition of plan {self._plan.name!r} no longer holds."
            )

    def follow(self, scope: anyio.CancelScope, ctx: Context[Any]) -> None:
        """Cancel `scope` when the condition ceases to hold, but not in what is only replayed."""
        self._scope, self._watch = scope, Watch(self._reconsider)
        self._objection()
        if ctx.replaying:
            self._behind = ctx
            ctx.after_replay(self.catch_up)

    def catch_up(self) -> bool:
        """Judge what changed while the run was suspended, and say whether that ends the plan."""
        if self._behind is not None:
            self._behind = None
            self._judge()
        return (self.outer is not None and self.outer.catch_up()) or self.lost is not None

    def unfollow(self) -> None:
        self._behind = None
        if self._watch is not None:
            self._agent._watches.follow(self._watch, None)
            self._watch = None

    def before_write(self) -> None:
        """If `watched`: listeners hear of a write before it is known to be ours, so judges wait."""
        condition: Condition | None = self
        while condition is not None:
            condition._writes += 1
            condition = condition.outer

    def after_write(self, change: BeliefChange | None) -> None:
        condition: Condition | None = self
        while condition is not None:
            if change is not None:
                last = condition._own.get(change.key)
                follows = last is not None and _stamp(last.new) == _stamp(change.old)
                condition._own[change.key] = (
                    BeliefChange(change.key, last.old, change.new) if last and follows else change
                )
            if self.watched:
                condition._writes -= 1
                if condition._stale:
                    condition._reconsider()
            condition = condition.outer

    def _reconsider(self, _: BeliefChange | None = None) -> None:
        self._stale = self._writes > 0
        if not self._stale and not (self._behind and self._behind.replaying):
            self._judge()

    def _judge(self) -> None:
        if self._watch is not None and self._objection() is not None:
            self.lost = "its condition ceased to hold"
            self._scope.cancel()

    def _objection(self) -> str | None:
        base = self._agent.beliefs
        instead = {
            key: change.old
            for key, change in self._own.items()
            if _stamp(base.belief(key)) == _stamp(change.new)
        }
        why = objection(self._plan, reading := Reading(base, instead), self._goal)
        if self._watch is not None:
            self._agent._watches.follow(self._watch, reading)
        return why


def _stamp(belief: Belief | None) -> int | None:
    return None if belief is None else belief.stamp
