"""A running plan's `when`, looked at again on live beliefs, with the plan's own writes left out."""

from typing import TYPE_CHECKING

from agentkit import PolicyDenied
from agentkit_bdi._beliefs import Belief, BeliefChange
from agentkit_bdi._choice import objection
from agentkit_bdi._watching import Reading, Watch

if TYPE_CHECKING:
    from agentkit_bdi._intention import Intention


class Condition:
    """`outer` is that of the nearest plan above, since a sub-goal's writes are its writes too."""

    __slots__ = ("_it", "_own", "_stale", "_watch", "_writes", "lost", "outer")

    def __init__(self, it: "Intention", outer: "Condition | None") -> None:
        self._it = it
        self.outer = outer
        self.lost: str | None = None
        self._own: dict[str, BeliefChange] = {}  # from before its first write to after its last
        self._watch: Watch | None = None
        self._writes = 0
        self._stale = False

    @property
    def lost_above(self) -> bool:
        return self.outer is not None and bool(self.outer.lost or self.outer.lost_above)

    async def recheck(self) -> None:
        """Called just before an approved call, which the error voids."""
        await self._it.agent.beliefs.refresh()
        if self._objection() is not None:
            self.lost = "its condition ceased to hold while it waited for approval"
            raise PolicyDenied(
                f"The approval is void: the condition of plan {self._it.plan!r} no longer holds."
            )

    def follow(self) -> None:
        """From now on, cut the intention short when the condition ceases to hold."""
        self._watch = Watch(self._reconsider)
        self._objection()

    def unfollow(self) -> None:
        if self._watch is not None:
            self._it.agent._watches.follow(self._watch, None)
            self._watch = None

    def before_write(self) -> None:
        """Listeners hear of a write before it is known to be our own, so judgement must wait."""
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
            condition._writes -= 1
            if condition._stale:
                condition._reconsider()
            condition = condition.outer

    def _reconsider(self, _: BeliefChange | None = None) -> None:
        self._stale = self._writes > 0
        if self._watch is not None and not self._stale and self._objection() is not None:
            self.lost = "its condition ceased to hold"
            self._it._interrupt()

    def _objection(self) -> str | None:
        it = self._it
        base = it.agent.beliefs
        instead = {
            key: change.old
            for key, change in self._own.items()
            if _stamp(base.belief(key)) == _stamp(change.new)
        }
        why = objection(it._plan, reading := Reading(base, instead), it.goal)
        if self._watch is not None:
            it.agent._watches.follow(self._watch, reading)
        return why


def _stamp(belief: Belief | None) -> int | None:
    return None if belief is None else belief.stamp
