"""Turns changes of belief and the passing of time into goals.

This is where rules, belief handlers, maintained conditions and timers fire. A condition is looked
at again only when a belief that it read has changed.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import anyio

from agentkit import DepthExceeded, Message, Store, Trust, Write
from agentkit.plugin import current_context, digest, lowest_trust
from agentkit_bdi._agenda import Agenda
from agentkit_bdi._belief import (
    Belief,
    BeliefChange,
    dump_change,
    load_change,
    same_value,
    stamp_of,
)
from agentkit_bdi._beliefs import BeliefBase, call_when_complete
from agentkit_bdi._cascade import Cascade
from agentkit_bdi._goal import Goal
from agentkit_bdi._launcher import Launcher
from agentkit_bdi._plans import BeliefCondition, Plan, PlanIndex
from agentkit_bdi._root import Cause, Origin, RootGoal, current_activity
from agentkit_bdi._stored import storage_of
from agentkit_bdi._watching import Reading, Watch, Watches

log = logging.getLogger("agentkit")
CURRENT_MESSAGE: ContextVar[Message | None] = ContextVar("agentkit_bdi_message", default=None)
"""The message whose content the calling code is writing to the beliefs."""
Firing = dict[str, Any]
"""A rule or a belief handler that has fired, in the form in which a journal stores it."""
_OVERLOADED = 100  # With this many open goals, a handler may be slow only because of the others.


class _ConditionWatch(Watch):
    """Watches the condition of a rule, or a condition that is maintained."""

    __slots__ = ("condition", "holds", "is_resting", "plan")

    def __init__(self, plan: Plan, condition: BeliefCondition, reactions: "Reactions") -> None:
        super().__init__(partial(reactions.reconsider, self))
        self.plan = plan
        self.condition = condition
        self.holds = False
        self.is_resting = False
        """It is maintained, and waits for `retry_after` to pass."""


class Reactions:
    """Fires one agent's reactions.

    Args:
        beliefs: What the conditions read.
        plans: Holds the reactions. More may be declared at any time.
        watches: The index of conditions, which running plans use too.
        agenda: Takes the goals.
        launcher: Runs the timers.
        is_paced: The agent acts only in ticks, so its handlers cannot run away.
    """

    def __init__(
        self,
        beliefs: BeliefBase,
        plans: PlanIndex,
        watches: Watches,
        agenda: Agenda,
        launcher: Launcher,
        *,
        is_paced: bool,
    ) -> None:
        self._beliefs = beliefs
        self._storage = storage_of(beliefs)
        self._plans = plans
        self._watches = watches
        self._agenda = agenda
        self._launcher = launcher
        self._is_paced = is_paced
        self._maintained: dict[str, _ConditionWatch] = {}
        self._armed = self._timed = 0  # How many of the reactions have been looked at.
        self._is_loading = False
        self._unwatch = beliefs.watch(self._hear)
        agenda.add_end_listener(self._on_goal_ended)
        if self._storage is not None:
            self._storage.add_commit_hook(self, self._writes_for_firings)

    def close(self) -> None:
        """Stop listening to the beliefs, which may outlive this object."""
        self._unwatch()
        if self._storage is not None:
            self._storage.remove_commit_hook(self)

    # Putting reactions in force

    def arm(self, loaded: frozenset[str] = frozenset()) -> None:
        """Put in force the reactions that have been declared since the last call.

        Args:
            loaded: The beliefs that have just come from the store. A rule that is true because of
                them does not fire, since it fired before the restart.
        """
        reactions = self._plans.reactions
        while self._armed < len(reactions):
            plan, self._armed = reactions[self._armed], self._armed + 1
            if plan.condition is not None:
                self._arm_rule(_ConditionWatch(plan, plan.condition, self), loaded)
            elif plan.maintains is not None:
                watch = self._maintained[plan.name] = _ConditionWatch(plan, plan.maintains, self)
                self._maintain(watch, None)
        while self._timed < len(reactions) and self._launcher.is_started:
            plan, self._timed = reactions[self._timed], self._timed + 1
            if plan.interval is not None:
                self._launcher.start_while_running(partial(self._repeat, plan, plan.interval))

    def start(self) -> None:
        """Start the timers again, which ended when the agent last stopped."""
        self._timed = 0
        for watch in self._maintained.values():
            self._retry(watch, None)
        self.arm()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Fire nothing for changes in this block, which only bring in stored beliefs."""
        self._is_loading = True
        try:
            yield
        finally:
            self._is_loading = False

    def _arm_rule(self, watch: _ConditionWatch, loaded: frozenset[str]) -> None:
        reading = self._evaluate(watch)
        if watch.holds:
            scanned = {k: b for prefix in reading.prefixes for k, b in reading.scan(prefix).items()}
            stamps = {key: stamp_of(belief) for key, belief in (scanned | reading.keys).items()}
            if loaded.isdisjoint(stamps):
                self.fire(_rule_firing(watch.plan, reading, stamps), None)

    # Reacting to a change

    def _hear(self, change: BeliefChange) -> None:
        key = change.key
        if key not in self._watches.unwatched_keys or key not in self._plans.unhandled_keys:
            call_when_complete(self._on_change, change)

    def _on_change(self, change: BeliefChange) -> None:
        for watch in self._watches.affected_by(change.key):
            watch.wake(change)
        for firing in self._handler_firings(change):
            self._fire_for(firing, change)

    def reconsider(self, watch: _ConditionWatch, change: BeliefChange) -> None:
        """Evaluate a condition again, because a belief that it read has changed."""
        if watch.plan.maintains is not None:
            self._maintain(watch, self._current_cause())
            return
        held, reading = watch.holds, self._evaluate(watch)
        if watch.holds and not held:
            self._fire_for(_rule_firing(watch.plan, reading, _identity(change)), change)

    def _handler_firings(self, change: BeliefChange) -> Sequence[Firing]:
        plans, old, new = self._plans.for_change(change), change.old, change.new
        if not plans or (old is not None and new is not None and same_value(old.value, new.value)):
            return ()
        return [_handler_firing(plan, change) for plan in plans]

    def _fire_for(self, firing: Firing, change: BeliefChange) -> None:
        if self._is_loading:
            return
        is_learning = self._storage is not None and self._storage.is_learning
        if is_learning and change.new and change.new.source == self._launcher.agent_name:
            return  # A plan in another process wrote it, and fires this under its own policy.
        self.fire(firing, self._current_cause())

    def _current_cause(self) -> Cause:
        if self._storage is not None and self._storage.is_learning:
            return None
        return current_context() or CURRENT_MESSAGE.get()

    def _evaluate(self, watch: _ConditionWatch) -> Reading:
        reading = Reading(self._beliefs)
        try:
            watch.holds = bool(watch.condition(reading))
        except Exception:
            name = watch.plan.name
            log.warning("The condition of %r raised, so it counts as false", name, exc_info=True)
            watch.holds = False
        self._watches.follow(watch, reading)
        return reading

    # Firing

    def fire(self, firing: Firing, cause: Cause) -> RootGoal | None:
        """Turn a firing into a goal, unless that has been done, and return the goal."""
        if (root := self._goal_for(firing, cause)) is None:
            return None
        is_known = self._agenda.get(root.goal.id) is not None
        return self._agenda.accept_once(root) if is_known else self._accept(root)

    def foresee(self, changes: Sequence[BeliefChange]) -> list[Firing]:
        """Return what will fire once some changes are made, so that it can be stored with them."""
        changes = [change for change in changes if change.new is not change.old]
        after: Mapping[str, Belief | None] = {change.key: change.new for change in changes}
        firings: list[Firing] = []
        seen: set[Watch] = set()
        for change in changes:
            for watch in self._watches.affected_by(change.key):
                if isinstance(watch, _ConditionWatch) and watch not in seen:
                    seen.add(watch)
                    firings += _foresee_rule(watch, Reading(self._beliefs, after), change)
            firings += self._handler_firings(change)
        return firings

    def _writes_for_firings(self, store: Store, changes: Sequence[BeliefChange]) -> list[Write]:
        """Store what a write from outside a plan fires, in the same commit as that write."""
        if store is not self._launcher.durable_store:
            return []
        roots = (self._goal_for(firing, self._current_cause()) for firing in self.foresee(changes))
        return [self._agenda.backlog.write_for(root) for root in roots if root is not None]

    def _goal_for(self, firing: Firing, cause: Cause) -> RootGoal | None:
        if (plan := self._plans.by_name.get(firing["rule"])) is None:
            return None  # It fired under older code.
        goal = Goal(plan.name, params=firing["params"], priority=plan.priority, id=firing["id"])
        origin = Origin(
            reaction=plan.name,
            message=cause if isinstance(cause, Message) else None,
            change=load_change(firing["change"]) if "change" in firing else None,
            trust=firing["trust"],
        )
        return RootGoal(goal, origin, cause)

    def _accept(self, root: RootGoal) -> RootGoal:
        """Give a goal to the agenda, unless handlers have been waking each other for too long."""
        name, activity = root.goal.name, current_activity()
        root.cascade = Cascade((name,))
        if activity is not None and activity.root.cascade is not None and not self._is_paced:
            is_overloaded = self._agenda.open_count > _OVERLOADED
            elapsed = 0 if is_overloaded else anyio.current_time() - activity.began_at
            root.cascade = activity.root.cascade.wake(name, elapsed)
            try:
                activity.root.cascade.check(name)
            except DepthExceeded as error:
                self._agenda.refuse(root, error)
                return root
        return self._agenda.accept_once(root)

    # Maintained conditions

    def _maintain(self, watch: _ConditionWatch, cause: Cause) -> None:
        reading, plan = self._evaluate(watch), watch.plan
        running = self._agenda.open_reaction(plan.name)
        if watch.holds:
            if running is not None:
                self._agenda.achieve_unbegun(running)
        elif running is None and not watch.is_resting and not self._is_loading:
            goal = Goal(plan.name, params=_values_read(reading), priority=plan.priority)
            root = RootGoal(goal, Origin(reaction=plan.name, trust=reading.trust), cause)
            if not self._accept(root).is_closed:
                self._agenda.backlog.save(root)  # After a restart it must not run a second time.

    def _on_goal_ended(self, root: RootGoal, error: Exception | None, trust: Trust) -> None:
        watch = self._maintained.get(root.origin.reaction or "")
        if watch is not None and not watch.holds and self._launcher.is_started:
            watch.is_resting = True
            retry = partial(self._retry, watch, None if root.is_erased else root.cause)
            self._launcher.call_later(watch.plan.retry_after, retry)

    def _retry(self, watch: _ConditionWatch, cause: Cause) -> None:
        watch.is_resting = False
        self._maintain(watch, cause)

    # Timers

    async def _repeat(self, plan: Plan, interval: float) -> None:
        due = anyio.current_time()
        while True:
            await anyio.sleep_until(due := max(due + interval, anyio.current_time()))
            if self._agenda.open_reaction(plan.name) is None:
                goal = Goal(plan.name, priority=plan.priority)
                self._agenda.accept([RootGoal(goal, Origin(reaction=plan.name))])


def _foresee_rule(watch: _ConditionWatch, after: Reading, change: BeliefChange) -> list[Firing]:
    try:
        fires = watch.plan.condition is not None and not watch.holds and watch.condition(after)
    except Exception:  # This is logged when the change is made.
        return []
    return [_rule_firing(watch.plan, after, _identity(change))] if fires else []


def _rule_firing(plan: Plan, reading: Reading, occasion: object) -> Firing:
    """The id depends only on the occasion, so every process that sees it makes the same goal."""
    return {
        "rule": plan.name,
        "id": digest([plan.name, occasion]),
        "params": _values_read(reading),
        "trust": reading.trust,
    }


def _handler_firing(plan: Plan, change: BeliefChange) -> Firing:
    trust: Trust = "trusted"
    for belief in filter(None, (change.old, change.new)):
        trust = lowest_trust(trust, belief.trust)
    return {
        "rule": plan.name,
        "id": digest([plan.name, _identity(change)]),
        "params": {"key": change.key, "kind": change.kind, "value": change.value},
        "trust": trust,
        "change": dump_change(change),
    }


def _values_read(reading: Reading) -> dict[str, Any]:
    return {key: belief.value for key, belief in reading.keys.items() if belief is not None}


def _identity(change: BeliefChange) -> list[Any]:
    return [change.key, stamp_of(change.old), stamp_of(change.new)]
