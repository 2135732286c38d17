"""Plans, and the index that finds those for a goal, a message or a change of belief."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from heapq import merge
from operator import attrgetter
from typing import Any

from agentkit import Capability, Message, UsageError
from agentkit.plugin import digest
from agentkit_bdi._belief import BeliefChange
from agentkit_bdi._beliefs import Beliefs
from agentkit_bdi._goal import Goal
from agentkit_bdi._watching import KeyIndex

AsyncStep = Callable[[Any], Awaitable[Any]]
"""A function of an `Intention`."""
BeliefCondition = Callable[[Beliefs], object]
_by_rank = attrgetter("rank")


@dataclass(slots=True, eq=False)
class Plan:
    """A way to achieve a goal. A plan with no `goal` is a reaction, which makes its own goals."""

    name: str
    steps: Sequence[AsyncStep]
    why: str = "it has no condition"
    """Why it is chosen, for explanations. This text is hashed into the agent's snapshot id."""
    goal: str | Callable[[Goal], object] | None = None
    when: Callable[[Beliefs, Goal], object] | None = None
    cleanup: "Plan | None" = None
    is_cleanup: bool = False
    reconsider: bool | None = None
    fallback_on: tuple[type[Exception], ...] | None = None
    """The errors after which the goal's next plan is tried. None means any."""
    aliases: Sequence[str] = ()
    """Its former names, under which open runs may have recorded it."""
    undo_on_failure: bool = False
    capability: Capability | None = None
    rank: int = 0
    """Its position among the plans, in the order in which they were declared."""
    is_unconditional: bool = field(init=False)
    """It has no `when` and no test of the goal, so choosing it needs no record."""
    # The remaining fields are for reactions.
    priority: float | None = None
    condition: BeliefCondition | None = None
    """A rule fires when this becomes true."""
    maintains: BeliefCondition | None = None
    retry_after: float = 1.0
    key_pattern: str | None = None
    change_kinds: tuple[str, ...] = ()
    accepts: Callable[[Message], object] | None = None
    topic: str | None = None
    interval: float | None = None

    def __post_init__(self) -> None:
        self.is_unconditional = self.when is None and not callable(self.goal)


class PlanIndex:
    """Holds plans, and finds the relevant ones without looking at the others."""

    def __init__(self) -> None:
        self.by_name: dict[str, Plan] = {}
        self.by_goal: dict[str, list[Plan]] = {}
        self.by_topic: dict[str | None, list[Plan]] = {}
        self.reactions: list[Plan] = []
        self.capabilities: dict[str, Capability] = {}
        self.has_cleanups = False
        self.digest = ""
        self._by_alias: dict[str, Plan] = {}
        self._by_predicate: list[Plan] = []
        self._by_belief: KeyIndex[Plan] = KeyIndex()
        self.unhandled_keys = self._by_belief.misses
        self._namesakes: dict[str, int] = {}

    def add(self, plan: Plan) -> None:
        self._give_unique_name(plan)
        for name in (plan.name, *plan.aliases):
            other = self.find(name)
            if other is not None or (name in plan.aliases and name == plan.name):
                raise UsageError(
                    f"Plans {(other or plan).name!r} and {plan.name!r} both go by the name "
                    f"{name!r}, so a recorded choice could mean either. Remove the alias."
                )
        self._by_alias |= dict.fromkeys(plan.aliases, plan)
        plan.rank = len(self.by_name)
        self.by_name[plan.name] = plan
        if isinstance(plan.goal, str):
            self.by_goal.setdefault(plan.goal, []).append(plan)
        else:
            (self.reactions if plan.goal is None else self._by_predicate).append(plan)
        if plan.accepts is not None:
            self.by_topic.setdefault(plan.topic, []).append(plan)
        if plan.key_pattern is not None:
            self._by_belief.add(plan, prefixes=[re.split(r"[*?\[]", plan.key_pattern)[0]])
        if (new := plan.capability) is not None:
            old = self.capabilities.setdefault(new.name, new)
            self.capabilities[new.name] = old if old is new else _merge_capabilities(old, new)
        self.has_cleanups |= plan.cleanup is not None
        self.digest = digest([self.digest, _hashed_facts(plan)])

    def find(self, name: str) -> Plan | None:
        """Return the plan that has this name now, or had it once."""
        return self.by_name.get(name) or self._by_alias.get(name)

    def for_goal(self, name: str, fallback: Plan | None) -> Sequence[Plan]:
        """Return the plans for a goal's name and those with a predicate, and then `fallback`."""
        plans = self.by_goal.get(name, ())
        if self._by_predicate:
            plans = [*merge(plans, self._by_predicate, key=_by_rank)]
        return plans if fallback is None else [*plans, fallback]

    def for_topic(self, topic: str | None) -> Sequence[Plan]:
        """Return the message handlers that may want a message on a topic, or a direct one."""
        for_any = self.by_topic.get(None, ())
        if topic is None:
            return for_any
        return [*merge(for_any, self.by_topic.get(topic, ()), key=_by_rank)]

    def for_change(self, change: BeliefChange) -> Sequence[Plan]:
        """Return the belief handlers that want a change, in their order."""
        if (candidates := self._by_belief.find(change.key)) is None:
            return ()
        return [
            plan
            for plan in sorted(candidates, key=_by_rank)
            if change.kind in plan.change_kinds and _matches(change.key, plan.key_pattern or "")
        ]

    def copy_to(self, other: "PlanIndex") -> None:
        for plan in self.by_name.values():
            other.add(replace(plan))

    def _give_unique_name(self, plan: Plan) -> None:
        wanted = plan.name
        while plan.name in self.by_name:
            self._namesakes[wanted] = self._namesakes.get(wanted, 1) + 1
            plan.name = f"{wanted}-{self._namesakes[wanted]}"
        if plan.cleanup is not None:
            plan.cleanup.name = f"{plan.name} clean-up"
            plan.cleanup.aliases = [f"{alias} clean-up" for alias in plan.aliases]


def _matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern)  # A key may have brackets of its own.


def _hashed_facts(plan: Plan) -> list[Any]:
    """Return what a plan adds to a snapshot id. New options may appear only when they are set."""
    goal = plan.goal if isinstance(plan.goal, str) else None
    facts: list[Any] = [plan.name, goal, plan.why, len(plan.steps), plan.topic, plan.interval]
    facts.append(repr(plan.capability))
    if plan.key_pattern is not None:
        facts.append([plan.key_pattern, *plan.change_kinds])
    if plan.fallback_on is not None:
        facts.append([kind.__qualname__ for kind in plan.fallback_on])
    return facts


def _merge_capabilities(old: Capability, new: Capability) -> Capability:
    """Two plans for one goal are one capability, which needs only the tools that both need."""
    return Capability(
        old.name,
        description=" ".join(dict.fromkeys(c.description for c in (old, new) if c.description)),
        examples=list(dict.fromkeys([*old.examples, *new.examples])),
        tags={*old.tags, *new.tags},
        cost=min(old.cost, new.cost),
        required_tools={*old.required_tools} & {*new.required_tools},
    )
