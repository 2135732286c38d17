"""One attempt at a run, from taking its lease to storing how it ended."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled, current_token

from agentkit._guards._budget import Amount, Budget
from agentkit._guards._reservation import SpendMeter
from agentkit._ports._store import Write
from agentkit._runs._agent import Agent, agent_state
from agentkit._runs._background import let_other_tasks_start
from agentkit._runs._config import RunConfig
from agentkit._runs._services import Services
from agentkit._storage._headers import (
    FINAL_STATUSES,
    TRACE_RECORD,
    RunHeader,
    RunStatus,
    StoredRun,
)
from agentkit._storage._journal import Journal, journal_too_large
from agentkit._storage._leases import Lease, lease_lost
from agentkit._storage._records import Record, questions_in
from agentkit._storage._repository import run_key
from agentkit._storage._shared_budgets import charge_write
from agentkit._values._errors import (
    Conflict,
    ReplayDiverged,
    RunCancelled,
    RunConflict,
    RunTimeout,
    StoreError,
    UsageError,
)
from agentkit._values._json import new_id, same_data
from agentkit._values._pending import Pending
from agentkit._values._signal import Signal
from agentkit._values._task import Task
from agentkit._values._trust import Trust, lowest_trust

T = TypeVar("T")
_CATCH_UP_TIME = 2.0  # how long a replay waits for concurrent code to reach its records


@dataclass(slots=True)
class RunRequest:
    """What somebody asks to have run."""

    agent: Agent
    task: Task[Any]
    config: RunConfig
    run_id: str | None
    timeout: float | None
    trust: Trust = "trusted"
    is_resume: bool = False
    in_background: bool = False
    """No caller waits for the run, so it is shielded from cancellation. To interrupt it, its
    owner calls `Run.stop_for_shutdown`, and it stays open."""
    auto_resume: bool = False
    on_stored: Callable[[], None] | None = None
    """Called once the store has the run."""
    cause_id: str | None = None
    trace_link: str | None = None
    """The span that caused this run, in another trace."""
    # The remaining fields are for a child run.
    parent_id: str | None = None
    root_id: str | None = None
    trace_parent: str | None = None
    parent: "Run | None" = None
    """The caller, if it runs the child in its own task."""
    parent_deadline: float = math.inf
    meter: SpendMeter | None = None


class Run:
    """One attempt at a run. It owns the lease, the cancellation, the waits and the status.

    `claim` begins the attempt and `close` ends it. In between, `stop` unwinds the agent's code
    by cancelling it, so that `except Exception` cannot mistake a pause or an outage for a failure.
    """

    def __init__(self, services: Services, request: RunRequest) -> None:
        self.services = services
        self.request = request
        self.id = request.run_id or new_id()
        self.root_id = request.root_id or self.id
        self.journal = Journal(services.store, self.id, durable=services.durable)
        self.telemetry = services.telemetry.current()
        self.cancel_scope = anyio.CancelScope()
        self.asyncio_loop = _running_asyncio_loop()
        self.now = anyio.current_time if self.asyncio_loop is None else self.asyncio_loop.time
        """Returns the time by the event loop's clock."""
        self.trust = request.trust
        """The trust with which the run begins."""
        self.timeout = request.timeout
        self.status: RunStatus | None = None
        """How the attempt ended. It is None until then."""
        self.left_open_by: Exception | None = None
        """The error that kept the run from being claimed, or its end from being stored."""
        self.elapsed_before = 0.0
        """How many seconds of the timeout earlier attempts used."""
        self.first_span: str | None = None
        """The trace context of the run's first attempt, if that was an earlier one."""
        if request.config.session_id is None:
            request.config.session_id = new_id()
        self._header = self._new_header()
        self._meter = request.meter
        # Stopping
        self._stop_error: Exception | None = None
        self._is_suspended = False
        self._is_stopping = False  # it was stopped, or it has ended
        self._closing_error: Exception | None = None
        self._lease_wait: anyio.CancelScope | None = None
        self._other_cancel_scopes: list[anyio.CancelScope] = []
        # Calls and waits
        self._active_calls = 0
        self._ended_calls = 0
        self._waiting_calls: Counter[str] | None = None
        self._calls_changed = Signal()
        self.pending: list[Pending] = []
        """The items that the run is waiting for."""
        self._asked: list[str] = []
        self._withdrawn: list[str] = []
        self._after_replay: dict[str, list[Callable[[], object]]] = {}
        self._budgets_to_update: list[Budget] = []

    @property
    def started_at(self) -> float:
        """When the first attempt began. It tells this run from a pruned one with the same id."""
        return self._header["started"]

    @property
    def auto_resume(self) -> bool:
        return self._header.get("auto", False)

    @property
    def meter(self) -> SpendMeter:
        if self._meter is None:
            self._meter = SpendMeter(f"{self.id}@{self.started_at}")
        return self._meter

    # Beginning the attempt

    async def claim(self, *, wait: bool) -> StoredRun | None:
        """Take the run's lease and read its journal.

        Args:
            wait: Whether to wait if another process is running it.

        Returns:
            The stored run if it has already ended, and otherwise None.

        Raises:
            RunConflict: The id belongs to a run with another agent, task, user or tenant.
            LeaseLost: Another process is running it, and `wait` is false.
            AgentStopped: The runtime closed first.
        """
        if not self.request.is_resume and (lease := await self._create()) is not None:
            self._begin(lease, {})
            return None
        repository, leases = self.services.repository, self.services.leases
        header = await self._read_header()
        if header is None or header["status"] not in FINAL_STATUSES:
            if header is not None and self.request.on_stored is not None:
                self.request.on_stored()
            lease = await self._acquire_lease(wait)
            try:
                header = await self._read_header()  # its last owner may have finished it
                if header is None or header["status"] not in FINAL_STATUSES:
                    self._begin(lease, await self._reopen(lease, header))
                    return None
            except BaseException:
                await leases.release(lease)
                raise
            await leases.release(lease)
        return await repository.load(self.id, header)

    def _new_header(self) -> RunHeader:
        request = self.request
        header: RunHeader = {
            "agent": request.agent.name,
            "task": request.task.to_data(),
            "terms": request.config.dump(),
            "status": "running",
            "started": time.time(),
            "timeout": request.timeout,
        }
        if request.trust != "trusted":
            header["trust"] = request.trust
        if isinstance(request.config.model, str):
            header["model"] = request.config.model
        if request.parent_id is not None:
            header["parent"] = request.parent_id
        if request.cause_id is not None:
            header["cause"] = request.cause_id
        if request.auto_resume:
            header["auto"] = True
            if request.config.deps is not None or not isinstance(request.config.model, str | None):
                header["has_objects"] = True
        if agent_state(request.agent).is_remote:
            header["remote"] = True
        return header

    async def _create(self) -> Lease | None:
        repository, is_new_id = self.services.repository, self.request.run_id is None
        try:
            return await repository.create(self.id, self._header, is_new_id=is_new_id)
        except anyio.get_cancelled_exc_class():
            # asyncio's own cancellation passes through shields, so the run may have been stored.
            if not self.request.in_background:
                with anyio.CancelScope(shield=True), suppress(StoreError):
                    header = await repository.find_header(self.id)
                    if header is not None and header["started"] == self.started_at:
                        await repository.cancel(self.id, run_cancelled(self.id))
            raise

    async def _read_header(self) -> RunHeader | None:
        """Return the stored header, after checking that it is of the run that was asked for."""
        stored, given = await self.services.repository.find_header(self.id), self._header
        if stored is None or stored.get("placeholder"):
            return stored
        for what, is_same in (
            ("agent", stored["agent"] == given["agent"]),
            ("task", same_data(stored["task"], given["task"])),
            ("user", stored["terms"].get("user_id") == given["terms"].get("user_id")),
            ("tenant", stored["terms"].get("tenant_id") == given["terms"].get("tenant_id")),
        ):
            if not is_same:
                raise RunConflict(f"Run id {self.id!r} was used with another {what}. Use a new id.")
        return stored

    async def _acquire_lease(self, wait: bool) -> Lease:
        leases, key = self.services.leases, run_key(self.id)
        if self._closing_error is None:
            with anyio.CancelScope() as self._lease_wait:
                lease = await (leases.acquire(key) if wait else leases.acquire_unless_alive(key))
                if lease is not None:
                    return lease
        raise self._closing_error or lease_lost(key)

    async def _reopen(self, lease: Lease, stored: RunHeader | None) -> dict[str, Record]:
        """Restore what the run began with, mark it as running, and return its journal."""
        if stored is not None:
            config = self.request.config
            # A child run gets its budgets and its time anew from its caller.
            is_child = self.request.parent_id is not None
            config.restore(stored["terms"] | {"budgets": []} if is_child else stored["terms"])
            config.model = config.model or stored.get("model")
            stored["model"] = config.model if isinstance(config.model, str) else None
            stored["status"], stored["updated"] = "running", time.time()
            self._header = stored
            self.trust = lowest_trust(self.trust, stored.get("trust", "trusted"))
            if not is_child:
                self.timeout, self.elapsed_before = stored["timeout"], stored.get("elapsed", 0.0)
        repository = self.services.repository
        return await repository.reopen(self.id, self._header, lease, exists=stored is not None)

    def _begin(self, lease: Lease, records: dict[str, Record]) -> None:
        if records:
            self.first_span = records.pop(TRACE_RECORD, {}).get("parent")
            self._asked = [item.id for item in questions_in(records.values())]
        self.journal.begin(lease, records)
        if self.services.durable:
            lease.on_lost = lambda: self.stop(lease_lost(lease.key), resumable=True)

    # Stopping

    @property
    def suspending(self) -> bool:
        """Whether the run is unwinding in order to go on later."""
        parent = self.request.parent
        return self._is_suspended or (parent is not None and parent.suspending)

    def stop(self, error: Exception | None, *, resumable: bool) -> None:
        """Unwind the run. If it is stopped more than once, the first reason counts.

        Args:
            error: What the caller is told, or None for a pause.
            resumable: Whether the run stays open.
        """
        if self._stop_error is None and not self._is_suspended:
            self._stop_error, self._is_suspended = error, resumable
        self._is_stopping = True
        self.cancel_scope.cancel()
        for scope in self._other_cancel_scopes:
            scope.cancel()

    def stop_for_shutdown(self, error: Exception) -> None:
        """Leave the run open because its owner is going away, and stop waiting for its lease."""
        self._closing_error = error
        self.stop(error, resumable=True)
        if self._lease_wait is not None:
            self._lease_wait.cancel()

    async def abort(self, error: Exception, *, resumable: bool) -> NoReturn:
        """Stop the run from inside, with an error that no agent can catch."""
        self.stop(error, resumable=resumable)
        await checkpoint()
        raise error  # this is reached only in code that is shielded from cancellation

    async def suspend_on_outage(self, store_call: Awaitable[T]) -> T:
        """Await a call to the runtime's store. If the store fails, stop and leave the run open."""
        try:
            return await store_call
        except Conflict:
            raise
        except StoreError as error:
            await self.abort(error, resumable=True)

    @contextmanager
    def linked_cancel_scope(self) -> Iterator[None]:
        """Enter a cancel scope that `stop` cancels too, for work outside the run's own task."""
        self._other_cancel_scopes.append(scope := anyio.CancelScope())
        if self.cancel_scope.cancel_called:
            scope.cancel()
        try:
            with scope:
                yield
        finally:
            self._other_cancel_scopes.remove(scope)

    def leave_open(self, error: Exception) -> None:
        """Note that claiming or closing the run failed, which leaves it open."""
        self.left_open_by = error

    def was_interrupted_by(self, error: Exception | None) -> bool:
        """Return whether `error` says only that this attempt broke off, with the run still open."""
        if error is None:
            return False
        is_suspension = self._is_suspended and error is self._stop_error
        return is_suspension or error is self.left_open_by

    def decide_status(self, error: Exception | None) -> tuple[RunStatus, Exception | None]:
        """Return the status and the error with which the attempt ends.

        Args:
            error: What the agent raised, if anything. A reason to stop the run outranks it.
        """
        if self._is_suspended:
            return "paused" if self._stop_error is None else "running", self._stop_error
        if self._stop_error is not None:
            is_cancelled = isinstance(self._stop_error, RunCancelled)
            return "cancelled" if is_cancelled else "failed", self._stop_error
        if error is None and (skipped := self.journal.first_unreplayed()) is not None:
            error = self._diverged(skipped, "finished")
        return "completed" if error is None else "failed", error

    def decide_status_when_cancelled(self) -> tuple[RunStatus, Exception | None]:
        """Return the status and the error when the task that awaits the run is cancelled."""
        self._is_suspended |= self.request.in_background and self._stop_error is None
        if self.suspending:
            return "running", None
        if self._stop_error is None and anyio.current_time() >= self.request.parent_deadline:
            return "cancelled", withdrawal_error(timed_out=True)
        return "cancelled", self._stop_error or run_cancelled(self.id)

    # Doing something new

    async def admit(self, path: str, action: str) -> None:
        """Allow something new to happen in a scope, unless the replay has diverged.

        Args:
            path: The scope.
            action: What is about to happen, for an error message, such as "call a model".
        """
        if self.services.tasks.should_yield():
            await checkpoint()
        if self._is_stopping or self.request.parent is not None:
            self._check_not_ended()
            if self._stop_error is not None or self.suspending:
                await checkpoint_if_cancelled()
        journal = self.journal
        if (
            journal.has_unreplayed
            or journal.is_full
            or self._budgets_to_update
            or self._after_replay
        ):
            await self._catch_up(path, action)

    async def _catch_up(self, path: str, action: str) -> None:
        if self.cancel_scope.cancel_called:
            return  # shielded clean-up code may still record what it does
        if self._budgets_to_update:
            await self.write_charges()
        if self.journal.is_full:
            await self.abort(journal_too_large(), resumable=False)
        if self.journal.unreplayed_count:
            await self._wait_for_replay(path, action)
        if self._after_replay:
            for scope in [each for each in self._after_replay if f"{path}/".startswith(f"{each}/")]:
                for callback in self._after_replay.pop(scope):
                    callback()
            await checkpoint_if_cancelled()

    def call_after_replay(self, path: str, callback: Callable[[], object]) -> None:
        """Have `callback` called just before the next new call in a scope."""
        self._after_replay.setdefault(path, []).append(callback)

    def leave_scope(self, path: str) -> None:
        self.journal.leave_scope(path)
        self._after_replay.pop(path, None)

    async def _wait_for_replay(self, path: str, action: str) -> None:
        """Give concurrent code time to reach the records that come before something new."""
        journal = self.journal
        left, waited, delay = journal.unreplayed_count, 0.0, 0.0
        while (skipped := journal.first_skipped(path)) is not None:
            if journal.unreplayed_count < left:
                left, waited = journal.unreplayed_count, 0.0
            if waited >= _CATCH_UP_TIME:
                await self.abort(self._diverged(skipped, f"went on to {action}"), resumable=False)
            await anyio.sleep(delay)
            waited, delay = waited + delay, min(0.1, delay * 2 + 0.0005)

    def _diverged(self, skipped: str, instead: str) -> ReplayDiverged:
        record = self.journal.peek(skipped) or {}
        call = f"{record['tool']}({record['args']}) at " if "tool" in record else ""
        return ReplayDiverged(
            f"Run {self.id!r} recorded {call}{skipped}, but its replay skipped that and "
            f"{instead}. Wrap values that vary, such as times and random choices, in ctx.step."
        )

    def _check_not_ended(self) -> None:
        if self.status is not None:
            raise UsageError(f"Run {self.id!r} has ended, so its context can no longer be used.")

    async def commit(
        self, writes: Sequence[Write] = (), record: tuple[str, Record] | None = None
    ) -> int:
        """Commit to the journal. If the store fails, the run stops and stays open."""
        self._check_not_ended()
        return await self.suspend_on_outage(self.journal.commit(writes, record))

    async def flush(self) -> None:
        """Store the queued records now, if a crash could lose them."""
        if self.journal.needs_flush:
            await self.commit()

    async def show_progress(self) -> None:
        """Let readers of a private store see the records that are otherwise written later."""
        if not self.services.durable:
            await self.journal.commit()

    # Spending

    def charge(self, budgets: Sequence[Budget], amount: Amount, record_key: str) -> None:
        """Charge new spend. A keyed budget is charged in the same commit as the spend's record."""
        self.meter.charge(budgets, amount, replayed=False)
        if keyed := [budget for budget in budgets if budget.key is not None]:
            self.journal.add_charges(record_key, [charge_write(b.key or "", amount) for b in keyed])

    def update_budget_later(self, budget: Budget) -> None:
        """Have a budget that other processes share brought up to date before the next call."""
        self._budgets_to_update.append(budget)

    async def update_budgets(self) -> None:
        if self._budgets_to_update:
            await self.write_charges()

    async def write_charges(self) -> None:
        """Store the charges to keyed budgets now, and read those budgets' new totals."""
        self._check_not_ended()
        await self.suspend_on_outage(self._write_charges())

    async def _write_charges(self) -> None:
        await self.journal.commit()
        budgets, self._budgets_to_update = dict.fromkeys(self._budgets_to_update), []
        for budget in budgets:
            with suppress(StoreError):  # the charge is stored, and the next update will see it
                await self.services.accounts.account_of(budget).publish(budget)

    # Calls and waits

    def begin_call(self) -> None:
        """Note that a call is in progress. The run cannot pause until it ends."""
        self._active_calls += 1

    def end_call(self) -> None:
        self._active_calls -= 1
        self._ended_calls += 1
        if self._waiting_calls is not None:
            self._calls_changed.notify()

    def activity(self, enclosing_calls: Sequence[str]) -> int | None:
        """Return how many calls have ended, or None if any is active besides the enclosing ones."""
        is_busy = self._active_calls > len(enclosing_calls) or self.pending
        return None if is_busy else self._ended_calls

    @contextmanager
    def allow_pause(self, enclosing_calls: Sequence[str]) -> Iterator[None]:
        """Let the run pause during this block, even though the block is inside these tool calls."""
        if self._waiting_calls is None:
            self._waiting_calls = Counter()
        self._waiting_calls.update(enclosing_calls)
        self._calls_changed.notify()
        try:
            yield
        finally:
            if enclosing_calls and not self.suspending:
                self._waiting_calls -= Counter(enclosing_calls)

    def note_question(self, item: Pending) -> None:
        """Note that an item is listed in the store, so that it is withdrawn when the run ends."""
        self._asked.append(item.id)

    async def wait(self, items: Sequence[Pending], enclosing_calls: Sequence[str]) -> NoReturn:
        """Wait for something outside the run. Once all of its branches are waiting, it pauses."""
        self.pending += items
        try:
            with self.allow_pause(enclosing_calls):
                while True:
                    while self._has_working_calls():
                        await self._calls_changed.wait()
                    ended = self._ended_calls
                    await let_other_tasks_start()
                    if self._ended_calls == ended and not self._has_working_calls():
                        self.stop(None, resumable=True)
                        await anyio.sleep_forever()
        finally:
            if not self.suspending:  # the waiting code was cancelled, so nobody needs an answer
                self.pending = [item for item in self.pending if item not in items]
                self._withdrawn += [item.id for item in items]

    def _has_working_calls(self) -> bool:
        return self._active_calls > len(self._waiting_calls or ())

    @asynccontextmanager
    async def hold_lease(self, name: str, enclosing_calls: Sequence[str]) -> AsyncIterator[None]:
        """Hold a lease besides the run's own. The run's commits fail if it is lost."""
        leases, tasks = self.services.leases, self.services.tasks

        @contextmanager
        def while_waiting() -> Iterator[None]:
            self.end_call()
            try:
                with self.allow_pause(enclosing_calls):
                    yield
            finally:
                self.begin_call()

        self.begin_call()
        try:
            acquiring = leases.acquire(name, in_order=True, while_waiting=while_waiting)
            lease = await self.suspend_on_outage(acquiring)
        finally:
            self.end_call()
        self.journal.require_lease(lease)
        try:
            yield
        finally:
            self.journal.stop_requiring_lease(lease)
            if self.services.durable and tasks.event_loop == current_token():
                leases.defer_release(lease)  # if the run ends now, one commit releases both
                tasks.start_soon(leases.release_deferred)
            else:
                await leases.release(lease)

    # Ending the attempt

    async def close(self, status: RunStatus, outcome: Record, duration: float) -> None:
        """Store how the attempt ended, and release the lease in the same commit.

        Raises:
            StoreError: The ending was not stored, so the run stays open.
        """
        try:
            if self._budgets_to_update or self.journal.has_unwritten_charges:
                # A child's result tells its caller about the budgets that have no key.
                self._budgets_to_update = [b for b in self._budgets_to_update if b.key is not None]
                with anyio.CancelScope(shield=True):
                    await self._write_charges()
            if status in FINAL_STATUSES:
                for record in self.journal.unfinished_children:
                    await self.cancel_child(record, RunCancelled("The task's caller has ended."))
        except BaseException:
            with suppress(StoreError):
                await self._store_ending("running", outcome, duration)
            raise
        await self._store_ending(status, outcome, duration)

    async def cancel_child(self, record: Record, error: Exception) -> None:
        """End a child run in the store, provided that this attempt still owns the run."""
        with anyio.CancelScope(shield=True):
            repository = self.services.repository
            await repository.cancel_child(self.id, record, error, self.journal.ownership())

    async def _store_ending(self, status: RunStatus, outcome: Record, duration: float) -> None:
        repository, header = self.services.repository, self._header
        self.status = header["status"] = status
        self._is_stopping = True
        header["updated"], header["elapsed"] = time.time(), self.elapsed_before + duration
        if status in FINAL_STATUSES:
            header["end"] = outcome
            withdrawn = self._asked
        else:
            waited_for = header["pending"] = [item.id for item in self.pending]
            withdrawn = [item_id for item_id in self._withdrawn if item_id not in waited_for]
        is_finished = False
        try:
            await self.journal.close(repository, header, withdrawn)
            is_finished = status in FINAL_STATUSES
        finally:
            if not is_finished and self._meter is not None and self.request.meter is None:
                self._meter.keep_for_resume()
        if is_finished:
            await repository.note_finished(self.id, self._asked)


def _running_asyncio_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:  # it is trio
        return None


def run_cancelled(run_id: str) -> RunCancelled:
    return RunCancelled(f"Run {run_id!r} was cancelled.")


def withdrawal_error(*, timed_out: bool) -> Exception:
    """Return the error with which a child run ends when its caller gives up on it."""
    if timed_out:
        return RunTimeout("The task's caller ran out of time.")
    return RunCancelled("The caller cancelled the task.")
