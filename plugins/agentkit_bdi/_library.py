"""The decorators that declare plans and reactions, and the library that agents can share."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypedDict, TypeVar, Unpack, get_args, overload

from agentkit import Capability, Message, Performative, UsageError
from agentkit.plugin import positive_seconds
from agentkit_bdi._belief import ChangeKind
from agentkit_bdi._beliefs import Beliefs
from agentkit_bdi._checks import (
    accepts_arguments,
    check_callback,
    check_options,
    check_priority,
    check_sync_function,
)
from agentkit_bdi._goal import DEFAULT_PRIORITY, Goal
from agentkit_bdi._intention import Intention
from agentkit_bdi._plans import AsyncStep, Plan, PlanIndex

Step = Callable[[Intention], Any]
StepT = TypeVar("StepT", bound=Step)
When = Callable[[Beliefs, Goal], object] | Callable[[Beliefs], object]
_CAPABILITY_OPTIONS = ("description", "examples", "tags", "cost", "required_tools")


class ReactionOptions(TypedDict, total=False):
    """The keyword options of `rule`, `on_belief`, `maintain`, `on` and `every`."""

    name: str
    """Names the handler and its goals. The default is the function's name."""
    cleanup: Step
    """A function of an `Intention` that runs after the handler fails, times out or is dropped."""
    aliases: Sequence[str]
    """Its former names, which runs that are open during a deploy may have recorded."""
    undo_on_failure: bool
    """If it fails or is dropped, undo each of its calls whose tool has an `undo`."""
    priority: float
    """The priority of the handler's goals. The default is 5."""


class PlanOptions(TypedDict, total=False):
    """The keyword options of `plan`."""

    when: When
    """`when(beliefs, goal)` or `when(beliefs)` says whether the plan applies."""
    fallback_on: type[Exception] | Sequence[type[Exception]]
    """The errors after which the goal's next plan is tried. The default is any error."""
    name: str
    """Names the plan in explanations, spans and journals. The default is the function's name."""
    cleanup: Step
    """A function of an `Intention` that runs after the plan fails, times out or is dropped."""
    aliases: Sequence[str]
    """Its former names, which runs that are open during a deploy may have recorded."""
    undo_on_failure: bool
    """If it fails or is dropped, undo each of its calls whose tool has an `undo`."""
    reconsider: bool
    """Drop the running plan as soon as `when` is false. The default is the agent's setting."""
    description: str
    """What the goal is for. It makes the goal a capability, which routers and auctions match."""
    examples: Sequence[str]
    """Requests that the goal serves. They make the goal a capability too."""
    tags: Iterable[str]
    """The tags of that capability."""
    cost: float
    """The cost of that capability."""
    required_tools: Iterable[str]
    """The tools that the agent must have in order to offer that capability."""


class Declarations:
    """The decorators that both `BDIAgent` and `PlanLibrary` have."""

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
        """Declare a way to achieve a goal. A goal's plans are tried in the order of declaration.

        Use it as a decorator on a function of an `Intention`. What the function returns is the
        goal's output. If it raises, the goal's next plan is tried.

        Args:
            goal: The goal's name, or a function that says whether a `Goal` is for this plan.
            steps: Functions of an `Intention` to run in order, instead of one decorated function.
                Each finds the previous one's value in `it.output`.
            **options: The plan's options.

                - `when`: A function of `(beliefs, goal)` or of `(beliefs)` that says whether the
                  plan applies. If it raises, the plan does not apply and a warning is logged.
                - `fallback_on`: The error class or classes after which the next plan is tried.
                  Any other error fails the goal, and with `()` no other plan is ever tried.
                  A sub-goal that fails raises `GoalFailed`. The default is any error.
                - `cleanup`: A function of an `Intention` that runs after the plan fails, times
                  out or is dropped. It finds the cause in `it.error`.
                - `reconsider`: Drop the running plan as soon as `when` is false. The default is
                  the agent's setting.
                - `name`: Names the plan in explanations, spans and journals. The default is the
                  function's name.
                - `aliases`: The plan's former names, so that open runs survive a renaming.
                - `undo_on_failure`: If the plan fails or is dropped, undo each of its calls whose
                  tool has an `undo`, before its clean-up runs and the next plan is tried.
                - `description`, `examples`: Either makes the goal a `Capability`, which routers
                  and auctions can match. `tags`, `cost` and `required_tools` are passed to it.

        Returns:
            The decorator, or None if `steps` was given.

        Raises:
            UsageError: An option is wrong, or a function cannot be called with its arguments.
        """
        check_options(options, PlanOptions.__optional_keys__)
        if not (isinstance(goal, str) and goal):
            what = 'The goal of a plan, unless it is a name as in @plan("deploy"),'
            check_sync_function(goal, what, "goal")
        fields: dict[str, Any] = {"goal": goal, "reconsider": options.get("reconsider")}
        if (when := options.get("when")) is not None:
            fields |= {"when": _as_plan_condition(when), "why": "its condition holds"}
        if (errors := options.get("fallback_on")) is not None:
            fields["fallback_on"] = _as_error_classes(errors)
        if options.get("description") or options.get("examples"):
            fields["capability"] = _as_capability(goal, options)
        if steps is None:
            return self._decorator(options, fields)
        if not isinstance(steps, Iterable) or not (steps := list(steps)):
            raise UsageError(f"steps must be a list of at least one step, but got {steps!r:.60}.")
        self._declare(goal if isinstance(goal, str) else "steps", steps, options, fields)
        return None

    def rule(
        self,
        condition: Callable[[Beliefs], object],
        *,
        reconsider: bool = False,
        **options: Unpack[ReactionOptions],
    ) -> Callable[[StepT], StepT]:
        """Run a function each time that a condition on beliefs becomes true.

        It also runs at the start if the initial beliefs make the condition true. The beliefs that
        the condition read by key are in `it.goal.params`.

        Args:
            condition: A function of the beliefs. If it raises, it counts as false.
            reconsider: Drop the running function as soon as the condition is false again.
            **options: `name`, `priority` and `cleanup`, as for a plan and a goal.

        Returns:
            A decorator for a function of an `Intention`.

        Raises:
            UsageError: An option is wrong, or a function cannot be called with its arguments.
        """
        check_sync_function(condition, "A rule's condition", "beliefs")
        fields: dict[str, Any] = {"condition": condition, "why": "its condition became true"}
        if reconsider:
            fields |= {"when": _as_plan_condition(condition, with_goal=False), "reconsider": True}
        return self._reaction(options, fields)

    def on_belief(
        self,
        pattern: str,
        *,
        change: ChangeKind | Sequence[ChangeKind] | None = None,
        **options: Unpack[ReactionOptions],
    ) -> Callable[[StepT], StepT]:
        """Run a function once for each change to a belief. It finds the change in `it.change`.

        An initial belief is not a change, and neither is writing the value that a belief has.

        Args:
            pattern: A key, or a shell-style pattern of keys such as `"gold.*"`.
            change: "added", "updated" or "removed", or a list of these. The default is all three.
            **options: `name`, `priority` and `cleanup`, as for a plan and a goal.

        Returns:
            A decorator for a function of an `Intention`.

        Raises:
            UsageError: An argument is wrong, or a function cannot be called with its arguments.
        """
        if not isinstance(pattern, str) or not pattern:
            raise UsageError(
                f'on_belief() takes a key or a pattern such as "gold.*", but got {pattern!r:.60}. '
                "To react to a condition, use rule()."
            )
        kinds = _as_change_kinds(change)
        fields = {"key_pattern": pattern, "change_kinds": kinds, "why": "a belief changed"}
        return self._reaction(options, fields)

    def maintain(
        self,
        condition: Callable[[Beliefs], object],
        *,
        retry_after: float | timedelta = 1.0,
        **options: Unpack[ReactionOptions],
    ) -> Callable[[StepT], StepT]:
        """Keep a condition true, by running a function whenever it is false.

        If the condition is still false when the function has ended or failed, it runs again, for
        as long as the agent is started. It never runs twice at the same time.

        Args:
            condition: A function of the beliefs. If it raises, it counts as false.
            retry_after: How many seconds to wait before the function runs again.
            **options: `name`, `priority` and `cleanup`, as for a plan and a goal.

        Returns:
            A decorator for a function of an `Intention`.

        Raises:
            UsageError: An argument is wrong, or a function cannot be called with its arguments.
        """
        check_sync_function(condition, "The condition to maintain", "beliefs")
        fields = {
            "maintains": condition,
            "retry_after": positive_seconds(retry_after, "retry_after"),
            "why": "the condition that it maintains is false",
        }
        return self._reaction(options, fields)

    def on(
        self,
        *,
        topic: str | None = None,
        performative: Performative | None = None,
        when: Callable[[Message], object] | None = None,
        **options: Unpack[ReactionOptions],
    ) -> Callable[[StepT], StepT]:
        """Run a function once for each message that fits. It finds the message in `it.message`.

        Args:
            topic: Take only the messages on this topic, to which the agent then subscribes.
            performative: Take only the messages of this kind, such as "inform".
            when: A function of the message that says whether to take it.
            **options: `name`, `priority` and `cleanup`, as for a plan and a goal.

        Returns:
            A decorator for a function of an `Intention`.

        Raises:
            UsageError: An argument is wrong, or a function cannot be called with its arguments.
        """
        if topic is not None and (not isinstance(topic, str) or not topic):
            raise UsageError(f"topic must be a non-empty string, but got {topic!r:.60}.")
        if performative not in (None, *get_args(Performative)):
            known = ", ".join(get_args(Performative))
            raise UsageError(f"performative must be one of {known}, but got {performative!r}.")
        if when is not None:
            check_sync_function(when, "when=", "message")

        def accepts(message: Message) -> object:
            return performative in (None, message.performative) and (not when or when(message))

        fields = {"accepts": accepts, "topic": topic, "why": "a message fits it"}
        return self._reaction(options, fields)

    def every(
        self, interval: float | timedelta, **options: Unpack[ReactionOptions]
    ) -> Callable[[StepT], StepT]:
        """Run a function at regular intervals while the agent is started.

        A turn is skipped if the function's previous run has not ended.

        Args:
            interval: The seconds from one turn to the next.
            **options: `name`, `priority` and `cleanup`, as for a plan and a goal.

        Returns:
            A decorator for a function of an `Intention`.

        Raises:
            UsageError: An argument is wrong, or a function cannot be called with its arguments.
        """
        fields = {"interval": positive_seconds(interval, "interval"), "why": "its timer went off"}
        return self._reaction(options, fields)

    def _reaction(
        self, options: ReactionOptions, fields: dict[str, Any]
    ) -> Callable[[StepT], StepT]:
        check_options(options, ReactionOptions.__optional_keys__)
        given = options.get("priority")
        priority = DEFAULT_PRIORITY if given is None else check_priority(given)
        return self._decorator(options, fields | {"priority": priority})

    def _decorator(
        self, options: PlanOptions | ReactionOptions, fields: dict[str, Any]
    ) -> Callable[[StepT], StepT]:
        def declare(function: StepT) -> StepT:
            self._declare(getattr(function, "__name__", "plan"), [function], options, fields)
            return function

        return declare

    def _declare(
        self,
        default_name: str,
        steps: Sequence[Step],
        options: PlanOptions | ReactionOptions,
        fields: dict[str, Any],
    ) -> None:
        if not isinstance(name := options.get("name", default_name), str) or not name:
            raise UsageError(f"name must be a non-empty string, but got {name!r:.60}.")
        plan = Plan(name, [_as_async(step, "A plan or a handler") for step in steps], **fields)
        plan.aliases = aliases = options.get("aliases", ())
        if not (isinstance(aliases, list | tuple) and all(isinstance(n, str) for n in aliases)):
            raise UsageError(f"aliases must be a list of names, but got {aliases!r:.60}.")
        plan.undo_on_failure = bool(options.get("undo_on_failure"))
        if (cleanup := options.get("cleanup")) is not None:
            step = _as_async(cleanup, "cleanup=")
            plan.cleanup = Plan("", [step], why="the plan was given up", is_cleanup=True)
        self._add(plan)


class PlanLibrary(Declarations):
    """Plans and reactions that any number of agents can share: `BDIAgent(name, plans=library)`.

    It has the same decorators as an agent. Each agent keeps its own beliefs and goals.
    """

    def __init__(self) -> None:
        self._index = PlanIndex()

    def _add(self, plan: Plan) -> None:
        self._index.add(plan)


def index_of(library: PlanLibrary) -> PlanIndex:
    """Return the index behind a library, which is not part of the public API."""
    return library._index  # noqa: SLF001


def _as_plan_condition(when: Any, *, with_goal: bool = True) -> Callable[[Beliefs, Goal], object]:
    """Return a function of `(beliefs, goal)`, whichever of the two forms `when` has."""
    if callable(when) and accepts_arguments(when, 1):
        with_goal = with_goal and _takes_goal(when)
    check_sync_function(when, "when=", *(("beliefs", "goal") if with_goal else ("beliefs",)))
    condition: Callable[..., object] = when
    return condition if with_goal else lambda beliefs, _: condition(beliefs)


def _takes_goal(when: Callable[..., object]) -> bool:
    """In `lambda beliefs, limit=limit: ...`, the second parameter is not meant for the goal."""
    if not accepts_arguments(when, 2):
        return False
    try:
        parameters = [*inspect.signature(when, follow_wrapped=False).parameters.values()]
    except (ValueError, TypeError, NameError):
        return True
    return len(parameters) < 2 or any(
        parameters[1].default is x for x in (None, inspect.Parameter.empty)
    )


def _as_error_classes(given: Any) -> tuple[type[Exception], ...]:
    classes = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in classes):
        raise UsageError(
            f"fallback_on takes an exception class or a tuple of them, but got {given!r:.60}."
        )
    return tuple(sorted(classes, key=lambda kind: kind.__qualname__))


def _as_change_kinds(given: Any) -> tuple[str, ...]:
    known = get_args(ChangeKind)
    if given is None:
        return known
    kinds = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
    if not kinds or not all(kind in known for kind in kinds):
        raise UsageError(
            f"change must be one of {', '.join(known)}, or a list of them, but got {given!r:.60}."
        )
    return tuple(kind for kind in known if kind in kinds)


def _as_capability(goal: object, options: PlanOptions) -> Capability:
    if not isinstance(goal, str):
        raise UsageError(
            "A plan with a description or examples needs a goal's name, not a function, "
            "because the name becomes the name of its capability."
        )
    given: dict[str, Any] = {k: v for k, v in options.items() if k in _CAPABILITY_OPTIONS}
    return Capability(goal, **given)


def _as_async(step: Step, what: str) -> AsyncStep:
    check_callback(step, what, "intention")
    if inspect.iscoroutinefunction(step):
        return step

    async def call(it: Intention) -> Any:
        output = step(it)
        return await output if inspect.isawaitable(output) else output

    return call
