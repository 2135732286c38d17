"""Rules: each fires when its condition becomes true, and wakes only for the keys that it read."""

import logging
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from agentkit import Context, Message
from agentkit.plugin import current_context, digest
from agentkit_bdi._beliefs import BeliefChange
from agentkit_bdi._goal import Goal
from agentkit_bdi._plans import Plan
from agentkit_bdi._watching import Reading, Watch

if TYPE_CHECKING:
    from agentkit_bdi._agent import BDIAgent

log = logging.getLogger("agentkit")
PERCEIVING: ContextVar[Message | None] = ContextVar("agentkit_bdi_message", default=None)
Firing = dict[str, Any]


class _Rule(Watch):
    __slots__ = ("holds", "plan")
    plan: Plan
    holds: bool


class Rules:
    __slots__ = ("_agent", "quiet")

    def __init__(self, agent: "BDIAgent") -> None:
        self._agent = agent
        self.quiet = False
        """Stored beliefs are being loaded. What was true before a restart has fired already."""

    def arm(self, plan: Plan, loaded: set[str]) -> None:
        """Watch a rule. If it holds now it fires, unless that is by the `loaded` beliefs."""
        rule = _Rule(lambda change: self._revisit(rule, change))
        rule.plan = plan
        rule.holds, reading = self._evaluate(plan, None)
        self._agent._watches.follow(rule, reading)
        if rule.holds:
            read = {k: b for p in reading.prefixes for k, b in reading.scan(p).items()}
            stamps = {key: b and b.stamp for key, b in {**read, **reading.keys}.items()}
            if loaded.isdisjoint(stamps):
                self.fire(self._firing(plan, reading, stamps), None)

    def foresee(self, change: BeliefChange) -> list[Firing]:
        """The firings that a change will cause once it is made."""
        firings = []
        for rule in self._agent._watches.concerned(change.key):
            if isinstance(rule, _Rule) and not rule.holds and change.new is not change.old:
                holds, reading = self._evaluate(rule.plan, change)
                firings += [self._firing(rule.plan, reading, _identity(change))] if holds else []
        return firings

    def fire(self, firing: Firing, cause: Context[Any] | Message | None) -> Goal:
        plan = self._agent.plans._named[firing["rule"]]
        goal = Goal(plan.name, params=firing["params"], priority=plan.priority, id=firing["id"])
        goal._reaction, goal._trust = plan.name, firing["trust"]
        goal._message = cause if isinstance(cause, Message) else None
        return self._agent.goals._adopt(goal, cause)

    def _revisit(self, rule: _Rule, change: BeliefChange) -> None:
        agent, held = self._agent, rule.holds
        rule.holds, reading = self._evaluate(rule.plan, None)
        agent._watches.follow(rule, reading)
        if not rule.holds or held or self.quiet:
            return
        cause = current_context() or PERCEIVING.get()
        if getattr(agent.beliefs, "_catching_up", False):
            if change.new is not None and change.new.source == agent.name:
                return  # a plan in another process wrote it, and fires the rule under its own terms
            cause = None
        self.fire(self._firing(rule.plan, reading, _identity(change)), cause)

    def _evaluate(self, plan: Plan, after: BeliefChange | None) -> tuple[bool, Reading]:
        reading = Reading(self._agent.beliefs, {after.key: after.new} if after else None)
        try:
            return bool(plan.condition and plan.condition(reading)), reading
        except Exception as error:
            log.warning("The condition of rule %r raised %r, so it is false", plan.name, error)
            return False, reading

    def _firing(self, plan: Plan, reading: Reading, occasion: object) -> Firing:
        return {
            "rule": plan.name,
            "id": digest([plan.name, occasion]),
            "params": {key: belief.value for key, belief in reading.keys.items() if belief},
            "trust": reading.trust,
        }


def _identity(change: BeliefChange) -> list[Any]:
    return [change.key, change.old and change.old.stamp, change.new and change.new.stamp]
