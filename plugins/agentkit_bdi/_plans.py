"""Plans, the ways to declare them, and the library that finds those for a goal."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from heapq import merge
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, get_args, overload

from agentkit import Capability, Message, Performative, UsageError
from agentkit.plugin import digest
from agentkit_bdi._beliefs import Beliefs
from agentkit_bdi._goal import Goal, seconds

if TYPE_CHECKING:
    from agentkit_bdi._intention import Intention

Step = Callable[["Intention"], Any]
StepT = TypeVar("StepT", bound=Step)
When = Callable[[Beliefs, Goal], object]


class ReactionOptions(TypedDict, total=False):
    name: str
    """Names it in explanations, spans and journals. By default, its function's name."""
    cleanup: Step
    """Runs after it fails or is dropped, but not after a pause or an unknown outcome."""
    priority: float


class PlanOptions(TypedDict, total=False):
    when: When
    """`when(beliefs, goal)` says whether the plan applies."""
    name: str
    cleanup: Step
    reconsider: bool
    """Drop its intention once `when` ceases to hold. By default, as the agent says."""
    description: str
    examples: Sequence[str]
    tags: Iterable[str]
    cost: float
    required_tools: Iterable[str]


@dataclass(slots=True, eq=False)
class Plan:
    name: str
    steps: Sequence[Callable[["Intention"], Awaitable[Any]]]
    goal: str | Callable[[Goal], object] | None = None
    when: When | None = None
    cleanup: "Plan | None" = None
    reconsider: bool | None = None
    capability: Capability | None = None
    role: str = "it has no condition"
    """Why it is chosen."""
    rank: int = 0
    is_cleanup: bool = False
    # What makes it a reaction:
    priority: float | None = None
    condition: Callable[[Beliefs], object] | None = None
    accepts: Callable[[Message], object] | None = None
    topic: str | None = None
    interval: float | None = None


class Declarations:
    """The decorators that a library and an agent both have."""

    def _add(self, plan: Plan) -> None:
        raise NotImplementedError

    @overload
    def plan(
        self, goal: str | Callable[[Goal], object], **options: Unpack[PlanOptions]
    ) -> Callable[[StepT], StepT]: ...
    @overload
    def plan(
        self,
        goal: str | Callable[[Goal], object],
        *,
        steps: Sequence[Step],
        **options: Unpack[PlanOptions],
    ) -> None: ...
    def plan(
        self,
        goal: str | Callable[[Goal], object],
        *,
        steps: Sequence[Step] | None = None,
        **options: Unpack[PlanOptions],
    ) -> Callable[[StepT], StepT] | None:
        """Declare a way to achieve the goals of a name, or those that a predicate accepts.

        It decorates a function, or takes `steps`, the last of which gives the output.
        """
        _check_options(options, PlanOptions.__optional_keys__)
        if not (isinstance(goal, str) and goal):
            check_predicate(goal, 'A plan\'s goal, unless it is a name as in @plan("deploy"),')
        traits: dict[str, Any] = {"goal": goal, "reconsider": options.get("reconsider")}
        if (when := options.get("when")) is not None:
            traits |= {"when": check_predicate(when, "when="), "role": "its condition holds"}
        if options.get("description") or options.get("examples"):
            if not isinstance(goal, str):
                raise UsageError("A plan that is described needs a goal's name, to be routed to.")
            about: dict[str, Any] = {k: v for k, v in options.items() if k in _ABOUT}
            traits["capability"] = Capability(goal, **about)
        if steps is None:
            return self._decorator(options, traits)
        if not steps:
            raise UsageError("A plan needs at least one step.")
        self._declare(goal if isinstance(goal, str) else "steps", steps, options, traits)
        return None

    def rule(
        self,
        condition: Callable[[Beliefs], object],
        *,
        reconsider: bool = False,
        **options: Unpack[ReactionOptions],
    ) -> Callable[[StepT], StepT]:
        """Run a function each time that `condition(beliefs)` becomes true.

        The values that the condition read are the goal's params. With `reconsider`, the
        function is dropped once the condition is false again.
        """
        check_predicate(condition, "A rule's condition")
        traits: dict[str, Any] = {"condition": condition, "role": "its condition became true"}
        if reconsider:
            traits |= {"when": lambda beliefs, _: condition(beliefs), "reconsider": True}
        return self._reaction(options, traits)

    def on(
        self,
        *,
        topic: str | None = None,
        performative: Performative | None = None,
        when: Callable[[Message], object] | None = None,
        **options: Unpack[ReactionOptions],
    ) -> Callable[[StepT], StepT]:
        """Run a function once for each message that fits. The agent subscribes to `topic`."""
        if performative not in (None, *get_args(Performative)):
            raise UsageError(f"{performative!r} is not one of {get_args(Performative)}.")
        if when is not None:
            check_predicate(when, "when=")

        def accepts(message: Message) -> object:
            return performative in (None, message.performative) and (not when or when(message))

        traits = {"accepts": accepts, "topic": topic, "role": "a message fits it"}
        return self._reaction(options, traits)

    def every(
        self, interval: float, **options: Unpack[ReactionOptions]
    ) -> Callable[[StepT], StepT]:
        """Run a function every `interval` seconds while started, unless its last run is open."""
        traits = {"interval": seconds(interval, "An interval"), "role": "its timer went off"}
        return self._reaction(options, traits)

    def _reaction(
        self, options: ReactionOptions, traits: dict[str, Any]
    ) -> Callable[[StepT], StepT]:
        _check_options(options, ReactionOptions.__optional_keys__)
        priority = Goal("reaction", priority=options.get("priority")).priority
        return self._decorator(options, traits | {"priority": priority})

    def _decorator(
        self, options: PlanOptions | ReactionOptions, traits: dict[str, Any]
    ) -> Callable[[StepT], StepT]:
        def declare(function: StepT) -> StepT:
            self._declare(getattr(function, "__name__", "plan"), [function], options, traits)
            return function

        return declare

    def _declare(
        self,
        name: str,
        steps: Sequence[Step],
        options: PlanOptions | ReactionOptions,
        traits: dict[str, Any],
    ) -> None:
        plan = Plan(options.get("name", name), [_awaitable(step) for step in steps], **traits)
        if (cleanup := options.get("cleanup")) is not None:
            chore = [_awaitable(cleanup)]
            plan.cleanup = Plan("", chore, role="the plan was given up", is_cleanup=True)
        self._add(plan)


class PlanLibrary(Declarations):
    """Plans, rules, message plans and timers, which any number of agents may share."""

    def __init__(self) -> None:
        self._named: dict[str, Plan] = {}
        self._by_goal: dict[str, list[Plan]] = {}
        self._by_predicate: list[Plan] = []
        self._by_topic: dict[str | None, list[Plan]] = {}
        self._reactions: list[Plan] = []
        self._capabilities: dict[str, Capability] = {}
        self._namesakes: dict[str, int] = {}
        self._digest = ""

    def _add(self, plan: Plan) -> None:
        wanted = plan.name
        while plan.name in self._named:
            self._namesakes[wanted] = self._namesakes.get(wanted, 1) + 1
            plan.name = f"{wanted}-{self._namesakes[wanted]}"
        plan.rank = len(self._named)
        self._named[plan.name] = plan
        if plan.cleanup is not None:
            plan.cleanup.name = f"{plan.name} clean-up"
        if isinstance(plan.goal, str):
            self._by_goal.setdefault(plan.goal, []).append(plan)
        else:
            (self._reactions if plan.goal is None else self._by_predicate).append(plan)
        if plan.accepts is not None:
            self._by_topic.setdefault(plan.topic, []).append(plan)
        if (new := plan.capability) is not None:
            old = self._capabilities.setdefault(new.name, new)
            self._capabilities[new.name] = old if old is new else _either(old, new)
        goal = plan.goal if isinstance(plan.goal, str) else None
        facts = [plan.name, goal, plan.role, len(plan.steps), plan.topic, plan.interval, repr(new)]
        self._digest = digest([self._digest, facts])

    def _relevant(self, goal: Goal) -> Sequence[Plan]:
        """The plans that may be for `goal`, in the order declared."""
        if goal._reaction is not None:
            return [self._named[goal._reaction]] if goal._reaction in self._named else []
        named = self._by_goal.get(goal.name, ())
        return _in_order(named, self._by_predicate) if self._by_predicate else named

    def _listening(self, topic: str | None) -> Sequence[Plan]:
        anywhere = self._by_topic.get(None, ())
        return anywhere if topic is None else _in_order(anywhere, self._by_topic.get(topic, ()))

    def _copy(self) -> "PlanLibrary":
        other = PlanLibrary()
        for plan in self._named.values():
            other._add(replace(plan))
        return other


_ABOUT = ("description", "examples", "tags", "cost", "required_tools")


def _in_order(first: Sequence[Plan], second: Sequence[Plan]) -> list[Plan]:
    return list(merge(first, second, key=attrgetter("rank")))


def _either(old: Capability, new: Capability) -> Capability:
    """Two plans for one goal are one capability, which needs only the tools that both need."""
    return Capability(
        old.name,
        description=" ".join(dict.fromkeys(c.description for c in (old, new) if c.description)),
        examples=list(dict.fromkeys([*old.examples, *new.examples])),
        tags={*old.tags, *new.tags},
        cost=min(old.cost, new.cost),
        required_tools={*old.required_tools} & {*new.required_tools},
    )


def _check_options(options: Iterable[str], known: frozenset[str]) -> None:
    if unknown := set(options) - known:
        raise UsageError(f"There is no option {min(unknown)!r}. Known: {', '.join(sorted(known))}.")


def check_predicate(function: Any, what: str) -> Any:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"{what} is a plain function, not async, that returns true or false.")
    return function


def _awaitable(step: Step) -> Callable[["Intention"], Awaitable[Any]]:
    if inspect.iscoroutinefunction(step):
        return step
    if not callable(step):
        raise UsageError(f"A plan's step is a function of an Intention, not {step!r:.60}.")

    async def call(it: "Intention") -> Any:
        output = step(it)
        return await output if inspect.isawaitable(output) else output

    return call
