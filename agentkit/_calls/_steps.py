"""Values and spend that an agent records, so that a replay sees the same ones."""

import inspect
import math
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from agentkit._guards._budget import Amount, set_spent, spent_of
from agentkit._runs._run import Run
from agentkit._runs._scope import Operation, Scope
from agentkit._storage._records import Record
from agentkit._values._codec import return_codec
from agentkit._values._errors import UsageError
from agentkit._values._events import DecisionEvent
from agentkit._values._json import to_data
from agentkit._values._limits import check_name
from agentkit._values._usage import Usage, dump_usage


class Step(Operation[Any]):
    """The result of a function, which may be async: `Context.step`."""

    def __init__(self, scope: Scope, name: str, function: Callable[[], Any], copy: bool) -> None:
        super().__init__(scope, scope.next_key(name))
        self.action, self.title = f"the step {name!r}", name
        self._function = function
        self._copy = copy
        try:
            is_annotated = copy and "return" in getattr(function, "__annotations__", ())
        except NameError:  # Python 3.14 evaluates the annotations here, and a name may be missing.
            is_annotated = True
        self._codec = return_codec(function) if is_annotated else None

    async def execute(self) -> Record:
        value = self._function()
        if inspect.isawaitable(value):
            value = await value
        if not self._copy:
            return {"value": value}
        return {"value": to_data(value) if self._codec is None else self._codec.dump(value)}

    def value(self) -> Any:
        data = self.record["value"]
        if not self._copy:
            return data
        return to_data(data) if self._codec is None else self._codec.load_or_keep(data)


class RecordedValue(Operation[Any]):
    """The result of a sync function: `Context.record`."""

    def __init__(
        self, scope: Scope, name: str, function: Callable[[], Any], copy: bool, optional: bool
    ) -> None:
        super().__init__(scope, scope.next_key(name))
        self.is_optional = optional
        self._function = function
        self._copy = copy

    def execute_now(self) -> Record:
        return {"value": to_data(self._function()) if self._copy else self._function()}

    def value(self) -> Any:
        return to_data(self.record["value"]) if self._copy else self.record["value"]


def patched(scope: Scope, name: str) -> bool:
    """Implement `Context.patched`: return False if older code has already passed this point."""
    check_name(name, "The name of a patch")

    def is_new_ground() -> bool:
        return scope.run.journal.first_skipped(scope.path) is None

    marker = RecordedValue(scope, f"ctx.patched:{name}", is_new_ground, copy=False, optional=True)
    return bool(scope.perform_now(marker))


class _Decision(Operation[None]):
    """Emits a `DecisionEvent`, and keeps what it says."""

    is_optional = True

    def __init__(self, scope: Scope, event: DecisionEvent) -> None:
        super().__init__(scope, scope.next_key("ctx.decision"))
        self.began_at = scope.run.services.leases.clock.estimate()
        self._event = event

    def execute_now(self) -> Record:
        self.scope.emit(event := self._event)
        decided = {"kind": event.kind, "choice": event.choice, "reason": event.reason}
        return {"decided": to_data(decided)}

    def value(self) -> None:
        return None


def report_decision(scope: Scope, kind: str, choice: str, reason: str) -> None:
    """Emit a `DecisionEvent`, unless nobody wants it or an earlier attempt has emitted it."""
    if scope.config.observers and scope.config.wants_all_events:
        event = DecisionEvent(**scope.event_source(), kind=kind, choice=choice, reason=reason)
        scope.perform_now(_Decision(scope, event))


class RecordedWait(Operation[Any]):
    """The result of a wait, during which the run may pause: `Context.record_wait`.

    It is stored like the note of an abandoned scope, which is how plugins recorded their waits
    in release 0.1. A plugin can therefore switch to this and still resume its old runs.
    """

    blocks_pause = checks_replay_first = stored_at_once = False

    def __init__(self, scope: Scope, name: str, wait: Callable[[], Awaitable[Any]]) -> None:
        super().__init__(scope, scope.next_key(name))
        self._wait = wait

    async def execute(self) -> Record:
        with self.scope.run.activity.waiting(self.scope.enclosing_calls):
            return {"abandoned": to_data(await self.scope.run.suspend_on_outage(self._wait()))}

    def value(self) -> Any:
        return to_data(self.record["abandoned"])


class Spend(Operation[None]):
    """Tokens or money that were spent outside the kernel's model calls: `Context.charge`."""

    def __init__(self, scope: Scope, tokens: int, usd: float) -> None:
        if not (0 <= tokens < math.inf and 0 <= usd < math.inf):
            raise UsageError(f"A charge must be a number from 0 up, but got {tokens=}, {usd=}.")
        super().__init__(scope, scope.next_key("charge"))
        self._usage = Usage(tokens, usd=usd)

    def execute_now(self) -> Record:
        run, budgets, amount = self.scope.run, self.scope.config.budgets, Amount.of(self._usage)
        if run.journal.has_unreplayed and run.journal.first_skipped(self.scope.path) is not None:
            self.is_optional = True  # changed code made it, so a rollback will not ask for it
        run.spending.charge(budgets, amount, self.key)
        self.scope.log_usage(None, dump_usage(self._usage), self.key)
        for budget in budgets:
            if budget.key is not None:  # show it in the budget even before it is stored
                set_spent(budget, spent_of(budget) + amount)
            if not run.services.accounts.account_of(budget).is_local:
                run.spending.update_later(budget)
        return {"usage": dump_usage(self._usage), "steps": 0}

    def value(self) -> None:
        return None


class Charge:
    """Await this to store a charge now. Otherwise it is stored before the run's next call."""

    __slots__ = ("_run",)

    def __init__(self, run: Run) -> None:
        self._run = run

    def __await__(self) -> Generator[Any, None, object]:
        return self._run.write_charges().__await__()
