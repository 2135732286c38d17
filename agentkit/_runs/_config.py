"""The configuration that work inherits from its caller. On the way down it can only be narrowed."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import compress
from operator import attrgetter
from typing import Any

from agentkit._guards._budget import (
    Budget,
    budget_for_one_run,
    budget_state,
    dump_budget,
    load_budget,
)
from agentkit._guards._policy import Policy
from agentkit._ports._model import ModelChoice
from agentkit._values._errors import UsageError
from agentkit._values._events import AllEvents, Observer
from agentkit._values._json import to_data
from agentkit._values._pending import Approver

ModelOverride = ModelChoice | Callable[[ModelChoice], ModelChoice]
Recheck = Callable[[], Awaitable[None] | None]
AnyMiddleware = Callable[[Any, Any], Awaitable[Any]]

_STORED = (
    *("user_id", "tenant_id", "session_id", "session_named", "audit_id", "metadata", "depth"),
    *("handoffs", "handed_by", "text_guards", "answer_guards", "external_tools", "after_restore"),
)
_stored_values = attrgetter(*_STORED)
_INHERITED = (
    *("user_id", "tenant_id", "audit_id", "metadata", "policies", "budgets"),
    "after_restore",
)


@dataclass(slots=True)
class RunConfig:
    """Who a run is for, what it may do and spend, and who is watching it.

    Scopes share one object until one of them needs a change, and then that scope makes a copy.
    """

    user_id: str | None = None
    tenant_id: str | None = None
    session_id: str | None = None
    session_named: bool = False
    """Whether a caller chose the session id."""
    audit_id: str | None = None
    metadata: Mapping[str, Any] | None = None
    depth: int = 0
    """How many delegations lead here."""
    handoffs: int = 0
    """How many of those were handoffs."""
    handed_by: Sequence[str] = ()
    """The agents that can be handed the conversation back, the first of them first."""
    text_guards: int = 0
    """How many guards the text of a model has yet to pass before listeners may see it."""
    answer_guards: int = 0
    """How many of those check this very answer, since only handoffs lie between them and it."""
    external_tools: Sequence[Mapping[str, Any]] = ()
    """The `ToolSpec`s, as JSON data, of the tools that the run's caller runs."""
    after_restore: bool = False
    """The store was restored from a backup, so a new call may have been made already."""
    policies: tuple[Policy, ...] = ()
    budgets: tuple[Budget, ...] = ()
    # The remaining fields are never stored or sent to another process.
    deps: Any = None
    approver: Approver | None = None
    middleware: tuple[AnyMiddleware, ...] = ()
    observers: tuple[Observer, ...] = ()
    rechecks: tuple[Recheck, ...] = ()
    """Functions that are called just before an approved call, and may void the approval."""
    streaming: bool = False
    is_aside: bool = False
    """This is work that a replay does not enter, such as an undo, so its records are optional."""
    model: ModelOverride | None = None

    @property
    def wants_all_events(self) -> bool:
        return any(isinstance(observer, AllEvents) for observer in self.observers)

    def copy(self) -> "RunConfig":
        return RunConfig(*_field_values(self))

    def for_submitted_run(self) -> "RunConfig":
        """Return what a separate run inherits when this one submits it."""
        names = (*_INHERITED, "deps", "approver", "model")
        return RunConfig(**{name: getattr(self, name) for name in names})

    def add_policies(self, policies: Policy | Iterable[Policy]) -> None:
        for policy in _one_or_several(policies, Policy, "policy"):
            if policy not in self.policies:
                self.policies += (policy,)

    def add_budgets(self, budgets: Budget | Iterable[Budget]) -> None:
        for budget in _one_or_several(budgets, Budget, "budget"):
            if budget.key is not None:
                budget = self._merge_with_same_key(budget)
            if budget not in self.budgets:
                self.budgets += (budget,)

    def add_default_budgets(self, defaults: Budget | Iterable[Budget]) -> None:
        """Add an agent's default budgets. An agent that calls itself stays under the same copy."""
        for default in _one_or_several(defaults, Budget, "budget"):
            if all(budget_state(budget).copied_from is not default for budget in self.budgets):
                self.add_budgets(budget_for_one_run(default))

    def _merge_with_same_key(self, new: Budget) -> Budget:
        """Two budgets with one key must be charged once, so keep one with the lower limits."""
        old = next((budget for budget in self.budgets if budget.key == new.key), None)
        if old is None:
            return new
        self.budgets = tuple(budget for budget in self.budgets if budget is not old)
        limits: dict[str, Any] = {}
        for name in ("tokens", "usd", "step_tokens"):
            values = [getattr(old, name), getattr(new, name)]
            limits[name] = min((value for value in values if value is not None), default=None)
        is_lower = all(getattr(new, name) == limit for name, limit in limits.items())
        return new if is_lower else Budget(**limits, key=new.key)

    def dump(self) -> dict[str, Any]:
        """Return the fields that can be stored, as JSON data."""
        values = _stored_values(self)
        data = dict(compress(zip(_STORED, values, strict=True), values))  # without empty fields
        if self.policies:
            data["policies"] = to_data(self.policies)
        if self.budgets:
            data["budgets"] = [dump_budget(budget) for budget in self.budgets]
        return data

    def restore(self, data: Mapping[str, Any]) -> None:
        """Take the ids from what `dump` returned, and add its policies and budgets."""
        for name in _STORED:
            if name in data:
                setattr(self, name, data[name])
        self.session_named = data.get("session_named", False)
        # An unknown field raises here on purpose. It is a limit from a later release.
        self.add_policies([Policy(**policy) for policy in data.get("policies", ())])
        given, self.budgets = self.budgets, ()
        self.add_budgets([*map(load_budget, data.get("budgets", ())), *given])


_field_values = attrgetter(*(field.name for field in fields(RunConfig)))


def inherited_part(dumped: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a dumped configuration that a message passes on to the run it causes."""
    return {name: dumped[name] for name in _INHERITED if name in dumped}


def is_model_picker(override: object) -> bool:
    """Return whether a `model=` option is a function that picks a model, and not a model."""
    return callable(override) and not hasattr(override, "complete")


def _one_or_several(value: Any, kind: type, option: str) -> Iterable[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, kind) for item in items):
        raise UsageError(f"{option}= takes a {kind.__name__} or a list of them, but got {value!r}.")
    return items
