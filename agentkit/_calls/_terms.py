"""What work inherits from whoever asked for it. It can only be narrowed on the way down."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from agentkit._guards._budget import Budget, dump_budget, for_one_run, load_budget
from agentkit._guards._policy import Policy
from agentkit._ports._model import ModelChoice
from agentkit._values._errors import UsageError
from agentkit._values._events import Observer
from agentkit._values._json import to_data
from agentkit._values._pending import Approver

if TYPE_CHECKING:
    from agentkit._calls._middleware import Middleware

ModelOverride = ModelChoice | Callable[[ModelChoice], ModelChoice]
Recheck = Callable[[], Awaitable[None] | None]
_STORED = ("user_id", "tenant_id", "session_id", "session_named", "audit_id", "metadata", "depth")


@dataclass(slots=True)
class Terms:
    user_id: str | None = None
    tenant_id: str | None = None
    session_id: str | None = None
    session_named: bool = False
    audit_id: str | None = None
    metadata: Mapping[str, Any] | None = None
    depth: int = 0
    policies: tuple[Policy, ...] = ()
    budgets: tuple[Budget, ...] = ()
    # The rest lives only in this process.
    deps: Any = None
    approver: Approver | None = None
    middleware: "tuple[Middleware, ...]" = ()
    observers: tuple[Observer, ...] = ()
    streaming: bool = False
    model: ModelOverride | None = None
    share: float = 1.0
    """The part of the budget that a remote child is granted: less than all among siblings."""

    def copy(self) -> "Terms":
        return Terms(
            self.user_id,
            self.tenant_id,
            self.session_id,
            self.session_named,
            self.audit_id,
            self.metadata,
            self.depth,
            self.policies,
            self.budgets,
            self.deps,
            self.approver,
            self.middleware,
            self.observers,
            self.streaming,
            self.model,
            self.share,
        )

    def add_policies(self, policies: Policy | Iterable[Policy]) -> None:
        for policy in _several(policies, Policy, "policy"):
            if policy not in self.policies:
                self.policies += (policy,)

    def add_budgets(self, budgets: Budget | Iterable[Budget]) -> None:
        for budget in _several(budgets, Budget, "budget"):
            if budget.key is not None:
                budget = self._tighter(budget)
            if budget not in self.budgets:
                self.budgets += (budget,)

    def add_default_budgets(self, defaults: Budget | Iterable[Budget]) -> None:
        """Work that an agent causes in itself stays under the one copy of its default."""
        for default in _several(defaults, Budget, "budget"):
            if all(budget._origin is not default for budget in self.budgets):
                self.add_budgets(for_one_run(default))

    def _tighter(self, new: Budget) -> Budget:
        """Two budgets with one key are one account, which must be charged once."""
        old = next((budget for budget in self.budgets if budget.key == new.key), None)
        if old is None:
            return new
        self.budgets = tuple(budget for budget in self.budgets if budget is not old)
        caps = {
            name: min((c for b in (old, new) if (c := getattr(b, name)) is not None), default=None)
            for name in ("tokens", "usd", "step_tokens")
        }
        same = all(getattr(new, name) == cap for name, cap in caps.items())
        return new if same else Budget(**caps, key=new.key)

    def dump(self) -> dict[str, Any]:
        data = {name: value for name in _STORED if (value := getattr(self, name))}
        if self.policies:
            data["policies"] = to_data(self.policies)
        if self.budgets:
            data["budgets"] = [dump_budget(budget) for budget in self.budgets]
        return data

    def restore(self, data: Mapping[str, Any]) -> None:
        """Take the ids from stored terms, and add their policies and budgets."""
        for name in _STORED:
            if name in data:
                setattr(self, name, data[name])
        self.session_named = data.get("session_named", False)
        # A limit that only a later release knows must not be passed over, as `rebuilt` would.
        self.add_policies([Policy(**policy) for policy in data.get("policies", ())])
        given, self.budgets = self.budgets, ()
        self.add_budgets([*map(load_budget, data.get("budgets", ())), *given])


def picks_model(override: object) -> bool:
    """Whether it is a function that picks a model, and not a model."""
    return callable(override) and not hasattr(override, "complete")


def _several(value: Any, kind: type, option: str) -> Iterable[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, kind) for item in items):
        raise UsageError(f"{option}= takes a {kind.__name__} or a list of them, not {value!r}.")
    return items
