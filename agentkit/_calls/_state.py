"""The live state of a run, which its contexts share."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import anyio
from anyio.abc import AsyncBackend
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from agentkit._calls._terms import Recheck, Terms
from agentkit._guards._budget import Budget
from agentkit._guards._reservation import Reservation
from agentkit._journal._journal import NOTHING, Journal, Record, too_large
from agentkit._journal._tally import Tally
from agentkit._ports._store import Write
from agentkit._tools._signature import InjectedContext
from agentkit._values._errors import (
    Conflict,
    ReplayDiverged,
    StoreError,
    UsageError,
)
from agentkit._values._events import Event, Observer
from agentkit._values._pending import Pending
from agentkit._values._signal import Signal
from agentkit._values._trust import TRUST_RANK, Trust
from agentkit._values._usage import Usage

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent
    from agentkit._runs._core import Core

log = logging.getLogger("agentkit")
CURRENT: "ContextVar[Any]" = ContextVar("agentkit_context", default=None)
_NO_BUDGETS: frozenset[Budget] = frozenset()
_CATCH_UP = 2.0  # how long a replay waits for concurrent code to reach its records


class RunState:
    """One attempt at a run."""

    __slots__ = (
        "active",
        "activity",
        "after_replay",
        "asked",
        "backend",
        "budgets",
        "changed",
        "core",
        "ended",
        "fatal",
        "journal",
        "nonce",
        "parent",
        "parked",
        "pending",
        "root_id",
        "run_id",
        "scope",
        "suspended",
        "telemetry",
        "unsettled",
        "withdrawn",
    )

    def __init__(
        self,
        core: "Core",
        run_id: str,
        journal: Journal,
        nonce: float,
        backend: type[AsyncBackend],
        deadline: float,
    ) -> None:
        self.core = core
        self.run_id = self.root_id = run_id
        self.nonce = nonce  # tells this run from an earlier, pruned one of the same id
        self.journal = journal
        self.telemetry = core.telemetry.current()
        self.backend = backend  # anyio's functions would each look for it again
        self.scope = backend.create_cancel_scope(deadline=deadline)
        self.parent: RunState | None = None  # the caller, while it runs this child in its own task
        self.fatal: Exception | None = None
        self.suspended = False
        self.ended = False
        self.active = 0  # calls in flight
        self.activity = 0
        self.changed: Signal | None = None  # made by the first call that parks
        self.parked: Counter[str] | None = None  # calls that wait for a person, or enclose one
        self.pending: list[Pending] = []
        self.asked: list[str] = []
        self.withdrawn: Sequence[str] = ()  # items whose call was cut short as it waited
        self.after_replay: dict[str, list[Callable[[], object]]] = NOTHING  # by scope
        self.budgets = _NO_BUDGETS
        self.unsettled: list[tuple[Sequence[Budget], Usage]] = []

    @property
    def suspending(self) -> bool:
        """Whether the run is unwinding in order to go on later."""
        return self.suspended or (self.parent is not None and self.parent.suspending)

    def stop(self, error: Exception | None, *, resumable: bool) -> None:
        """Unwind the run. The first reason given stands."""
        if self.fatal is None and not self.suspended:
            self.fatal, self.suspended = error, resumable
        self.scope.cancel()

    async def abort(self, error: Exception, *, resumable: bool) -> NoReturn:
        """End the run with an error that no agent can catch and work around."""
        self.stop(error, resumable=resumable)
        await checkpoint()
        raise error  # reached only under a shield

    def leave(self) -> None:
        """A call that was counted in `active` is over."""
        self.active -= 1
        self.activity += 1
        if self.changed is not None:
            self.changed.notify()

    async def commit(
        self, writes: Sequence[Write] = (), also: tuple[str, Record] | None = None
    ) -> int:
        if self.ended:
            raise UsageError(f"Run {self.run_id!r} has ended, so its context can do no more.")
        try:
            while self.unsettled:
                budgets, usage = self.unsettled.pop()
                reservation = Reservation(
                    budgets, self.core.store, self.run_id, self.core.leases.holder
                )
                await reservation.settle(usage, self.journal.commit)
            return await self.journal.commit(writes, also)
        except Conflict:
            raise
        except StoreError as error:
            await self.abort(error, resumable=True)

    async def admit(self, scope: str, what: str) -> None:
        """Let something new happen in `scope`, unless the replay has left its recorded path."""
        if self.ended:
            raise UsageError(f"Run {self.run_id!r} has ended, so its context can do no more.")
        journal = self.journal
        if self.core.turn_is_due():
            await self.backend.checkpoint()
        full = len(journal.queued) > journal.room
        if not (full or self.unsettled or journal.earlier or self.after_replay):
            return
        if self.scope.cancel_called:
            return
        if self.unsettled:
            await self.commit()
        if full:
            await self.abort(too_large(), resumable=False)
        if journal.earlier:
            await self._catch_up(scope, what)
        if self.after_replay:
            for above in [path for path in self.after_replay if f"{scope}/".startswith(f"{path}/")]:
                for callback in self.after_replay.pop(above):
                    callback()
            await checkpoint_if_cancelled()

    async def _catch_up(self, scope: str, what: str) -> None:
        journal = self.journal
        left, waited, pause = len(journal.earlier), 0.0, 0.0
        while journal.earlier and (missed := next(journal.skipped(scope), None)):
            if len(journal.earlier) < left:
                left, waited = len(journal.earlier), 0.0
            if waited >= _CATCH_UP:
                await self.abort(self.diverged(missed, f"went on to {what}"), resumable=False)
            await anyio.sleep(pause)
            waited, pause = waited + pause, min(0.1, pause * 2 + 0.0005)

    def diverged(self, missed: str, instead: str) -> ReplayDiverged:
        record = self.journal.earlier[missed]
        was = f"{record['tool']}({record['args']}) at " if "tool" in record else ""
        return ReplayDiverged(
            f"Run {self.run_id!r} recorded {was}{missed}, but its replay skipped that and "
            f"{instead}. Wrap values that vary, such as times and random choices, in ctx.step."
        )


class Work(Tally):
    """One agent at work on one task. `parent` is the work that delegated it."""

    __slots__ = ("agent", "trust")

    def __init__(self, agent: "BaseAgent[Any]", trust: Trust, parent: "Work | None") -> None:
        Tally.__init__(self, parent)
        self.agent = agent
        self.trust = trust

    def lower_trust(self, trust: Trust) -> None:
        if TRUST_RANK[trust] < TRUST_RANK[self.trust]:
            self.trust = trust


class Frame(InjectedContext):
    """A scope of a run, as the chain sees it. `Context` is its public face."""

    __slots__ = (
        "_counts",
        "_enclosing",
        "_models",
        "_path",
        "_rechecks",
        "_run",
        "_terms",
        "_token",
        "_work",
    )

    def __init__(
        self,
        run: RunState,
        terms: Terms,
        work: Work,
        path: str,
        enclosing: tuple[str, ...],
        rechecks: tuple[Recheck, ...],
    ) -> None:
        self._run = run
        self._terms = terms
        self._work = work
        self._path = path
        self._enclosing = enclosing  # the keys of the tool calls that this scope is inside
        self._rechecks = rechecks  # called just before an approved call
        self._counts: dict[str, int] = {}
        self._models: list[Any] | None = None  # model calls in flight in this scope

    def _key(self, name: str) -> str:
        """The key of the next thing called `name` in this scope."""
        if "/" in name:
            name = name.replace("/", "%2F")
        occurrence = self._counts.get(name, 0)
        self._counts[name] = occurrence + 1
        return f"{self._path}/{name}#{occurrence}"

    def _emit(self, event: Event) -> None:
        emit(self._terms.observers, event)

    def _recount(self, records: Sequence[Record]) -> None:
        """Count replayed work, in the totals and in the budgets that have not yet seen it."""
        usage = self._work.add_records(records)
        run = self._run
        for budget in self._terms.budgets:
            if budget.key is None:
                run.budgets |= {budget}
                if run.run_id not in budget._charged_runs:
                    budget._add(usage)


def emit(observers: Sequence[Observer], event: Event) -> None:
    for observer in observers:
        try:
            observer(event)
        except Exception:
            log.exception("An observer failed on a %s event", event.type)
