"""One attempt at a run, from taking its lease to storing how it ended."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled, current_token

from agentkit._ports._store import Write
from agentkit._runs._activity import Activity
from agentkit._runs._claiming import ClaimedRun, RunClaimer
from agentkit._runs._divergence import diverged, skipped_record
from agentkit._runs._files import RunFiles
from agentkit._runs._recording import Recorder
from agentkit._runs._request import RunRequest
from agentkit._runs._services import Services
from agentkit._runs._spending import Spending
from agentkit._storage._event_log import EventLog
from agentkit._storage._header_store import StoredHeader
from agentkit._storage._headers import (
    FINAL_STATUSES,
    RESTING_STATUSES,
    TRACE_RECORD,
    RunHeader,
    RunStatus,
    StoredRun,
    as_undoing,
    origin_of,
    run_key,
    signal_buffer,
    wake_times,
)
from agentkit._storage._index import blocked_key
from agentkit._storage._journal import Journal, journal_too_large
from agentkit._storage._leases import lease_lost
from agentkit._storage._records import JournalReader, Record, questions_in
from agentkit._storage._repository import Claim
from agentkit._storage._undo import UNDO_PATH
from agentkit._values._error_codec import dump_error
from agentkit._values._errors import (
    Conflict,
    RunCancelled,
    RunPaused,
    RunTimeout,
    StoreError,
    UsageError,
    run_cancelled,
)
from agentkit._values._events import AllEvents, PausedEvent
from agentkit._values._json import new_id
from agentkit._values._pending import Pending
from agentkit._values._trust import lowest_trust
from agentkit._values._waits import StoredWait, wait_for_person

T = TypeVar("T")
CATCH_UP_TIME = 2.0  # how long a replay waits for concurrent code to reach its records


class Run:
    """One attempt at a run. It owns the lease, the cancellation, the waits and the status.

    `claim` begins the attempt and `close` ends it. In between, `stop` unwinds the agent's code
    by cancelling it, so that `except Exception` cannot mistake a pause or an outage for a failure.
    """

    # CPython gives an object with more than 30 attributes a large dict, unless it has slots.
    __slots__ = (
        "_after_replay",
        "_asked",
        "_calls_waiting_for_replay",
        "_claim",
        "_claimer",
        "_header",
        "_is_blocked",
        "_is_stopping",
        "_is_suspended",
        "_journal_readers",
        "_may_undo",
        "_other_cancel_scopes",
        "_stop_error",
        "_withdrawn",
        "activity",
        "asyncio_loop",
        "blocked_key",
        "calls_with_doubt",
        "cancel_scope",
        "elapsed_before",
        "first_span",
        "id",
        "is_root",
        "is_undoing",
        "journal",
        "left_open_by",
        "now",
        "pending",
        "recorder",
        "request",
        "root_id",
        "services",
        "spending",
        "status",
        "telemetry",
        "timeout",
        "trust",
        "undo_follows",
        "waits",
    )

    def __init__(self, services: Services, request: RunRequest) -> None:
        self.services = services
        self.request = request
        self.id = request.run_id or new_id()
        self.root_id = request.root_id or self.id
        self.is_root = request.parent_id is None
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
        self.blocked_key: str | None = None
        """If the attempt ended as blocked, the key under which the run is indexed for that."""
        self.is_undoing = request.undo is not None
        """Whether this attempt only undoes calls, and does not call the agent."""
        self.undo_follows = False
        """The run has ended, and is stored as open so that another attempt undoes its calls."""
        if request.config.session_id is None:
            request.config.session_id = new_id()
        self._claimer = RunClaimer(services, request, self.id)
        self._header = self._claimer.new_header
        # These two attributes are set when the run has been claimed.
        self._claim: Claim
        self.spending: Spending
        self.recorder: Recorder | None = None
        self._journal_readers: dict[tuple[str, float], JournalReader] = {}
        # Stopping
        self._stop_error: Exception | None = None
        self._is_suspended = False
        self._is_blocked = False
        self._may_undo = True
        self._is_stopping = False  # it was stopped, or it has ended
        self._other_cancel_scopes: list[anyio.CancelScope] = []
        # Calls and waits
        self.activity = Activity(self.now)
        self.waits: dict[str, StoredWait] = {}
        """Everything that the run is waiting for, by id."""
        self.pending: list[Pending] = []
        """The items that the run is waiting for."""
        self.calls_with_doubt: set[str] = set()
        """The keys of the tool calls that contain a call whose outcome is unknown."""
        self._calls_waiting_for_replay = 0
        self._asked: list[Pending] = []
        self._withdrawn: list[Pending] = []
        self._after_replay: dict[str, list[Callable[[], object]]] = {}

    @property
    def started_at(self) -> float:
        """When the first attempt began. It tells this run from a pruned one with the same id."""
        return self._header["started"]

    @property
    def first_id(self) -> str:
        """The id of the run that this one is a retry of, at any remove, or else its own."""
        return str(origin_of(self.id, self._header)[0])

    @property
    def retry_of(self) -> str | None:
        return self._header.get("retry_of")

    @property
    def signal_buffer(self) -> str:
        """The id of the signals that are sent to this run's root."""
        return self.request.signal_buffer or signal_buffer(self.id, self._header)

    @property
    def files(self) -> RunFiles:
        config = self.request.config
        return RunFiles(self.services.repository, self.id, config.tenant_id, config.user_id)

    @property
    def task_has_files(self) -> bool:
        return self._claimer.task_has_files

    @property
    def queue_lane(self) -> str | None:
        return self._claimer.queue_lane

    def journal_reader(self, of: StoredHeader) -> JournalReader:
        """Return this attempt's reader of a stored journal, which may be the run's own."""
        identity = of.run_id, of.header["started"]  # a deleted run's id can be used again
        if identity not in self._journal_readers:
            self._journal_readers[identity] = JournalReader(self.services.store, run_key(of.run_id))
        return self._journal_readers[identity]

    # Beginning the attempt

    async def claim(self, *, wait: bool) -> StoredRun | None:
        """Take the run's lease and read its journal.

        Args:
            wait: Whether to wait if another process is running it.

        Returns:
            The stored run if it has already ended, and otherwise None.

        Raises:
            RunConflict: The id belongs to a run with another agent, task, user or tenant.
            LeaseLost: Another process is running it, and `wait` is false. Or the run no longer
                passes the request's `only_if`.
            NeedsPlace: The run must wait in its queue first.
            AgentStopped: The runtime closed first.
        """
        claimed = await self._claimer.claim(wait=wait)
        if not isinstance(claimed, ClaimedRun):
            return claimed
        try:
            self._begin(claimed)
        except BaseException:
            await self.services.leases.release(claimed.claim.lease)
            raise
        return None

    def _begin(self, claimed: ClaimedRun) -> None:
        claim, records, event_state = claimed
        header, lease = claim.stored.header, claim.lease
        if header is not self._header:
            self._restore_limits(header)
        self._claim, self._header = claim, header
        self.spending = Spending(
            self.id, header, self.journal, self.services.accounts, self.request.meter
        )
        self.is_undoing |= "undoing" in header
        if records:
            self.first_span = records.pop(TRACE_RECORD, {}).get("parent")
            self._asked = questions_in(records.values())
            if "undoing" in header:
                records = {k: record for k, record in records.items() if k.startswith(UNDO_PATH)}
        self.journal.begin(lease, records)
        if self.services.durable:
            lease.on_lost = lambda: self.stop(lease_lost(lease.key), resumable=True)
        if header.get("events"):
            self._record_events(event_state)

    def _restore_limits(self, stored: RunHeader) -> None:
        """Take over the trust that the run began with, and the time that it has left."""
        self.trust = lowest_trust(self.trust, stored.get("trust", "trusted"))
        if self.is_root:  # a child run gets its time anew from its caller
            self.timeout, self.elapsed_before = stored["timeout"], stored.get("elapsed", 0.0)
        if "undoing" in stored:
            self.timeout = None

    def _record_events(self, stored_state: Any) -> None:
        services, config = self.services, self.request.config
        notify = partial(services.feed.notify, self.id)
        log = self.journal.events = EventLog(
            self.id,
            self.started_at,
            stored_state,
            services.leases.clock,
            notify,
            is_root=self.is_root,
        )
        on_outage = partial(self.stop, resumable=True)
        self.recorder = Recorder(log, self.journal, services, on_outage)
        config.observers += (AllEvents(self.recorder, is_internal=True),)
        config.streaming = services.repository.has_events = True

    # Stopping

    @property
    def suspending(self) -> bool:
        """Whether the run is unwinding in order to go on later."""
        parent = self.request.parent
        return self._is_suspended or (parent is not None and parent.suspending)

    @property
    def stop_error(self) -> Exception | None:
        """Why the run was stopped, unless that was for a pause."""
        return self._stop_error

    def stop(self, error: Exception | None, *, resumable: bool) -> None:
        """Unwind the run. If it is stopped more than once, the first reason counts.

        Args:
            error: What the caller is told, or None for a pause.
            resumable: Whether the run stays open.
        """
        if self._stop_error is None and not self._is_suspended:
            is_unfinished_undo = "undoing" in self._header and self._may_undo
            self._stop_error, self._is_suspended = error, resumable or is_unfinished_undo
        self._is_stopping = True
        self.cancel_scope.cancel()
        for scope in self._other_cancel_scopes:
            scope.cancel()

    def block(self, error: Exception) -> None:
        """Stop the run and leave it open, because this process's code cannot go on with it."""
        self._is_blocked |= self._stop_error is None and not self._is_suspended
        self.stop(error, resumable=True)

    async def diverge(self, problem: str) -> NoReturn:
        """Block the run from inside. `problem` is a sentence that says what does not match."""
        self.block(error := diverged(self.id, problem))
        await self.abort(error, resumable=True)

    def block_if_unreplayed(self, path: str, instead: str) -> None:
        """Block the run if a scope has ended before its replay reached all of its records."""
        if (key := self.journal.first_unreplayed(path)) is not None:
            problem = skipped_record(key, self.journal.peek(key) or {}, instead)
            self.block(diverged(self.id, problem))

    def forgo_undo(self) -> None:
        """Let the run end without undoing anything, because it is about to be erased."""
        self._may_undo = False

    def stop_for_shutdown(self, error: Exception) -> None:
        """Leave the run open because its owner is going away, and stop waiting for its lease."""
        self.stop(error, resumable=True)
        self._claimer.stop_waiting(error)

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
        if error is None and self.journal.has_unreplayed:
            self.block_if_unreplayed("", "finished")
        elif error is not None and "undoing" in self._header:
            self.block(error)
        if self._is_blocked:
            return "blocked", self._stop_error
        if self._is_suspended:
            return "paused" if self._stop_error is None else "running", self._stop_error
        if self._stop_error is not None:
            is_cancelled = isinstance(self._stop_error, RunCancelled)
            return "cancelled" if is_cancelled else "failed", self._stop_error
        return "completed" if error is None else "failed", error

    def decide_status_when_cancelled(self) -> tuple[RunStatus, Exception | None]:
        """Return the status and the error when the task that awaits the run is cancelled."""
        goes_on_later = self.request.in_background or "undoing" in self._header
        self._is_suspended |= goes_on_later and self._stop_error is None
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
            or self.spending.stale_budgets
            or self._after_replay
            or self.services.is_read_only
        ):
            await self._catch_up(path, action)

    def admit_now(self) -> bool:
        """Allow an instant call after the replay, or return False if it must await `admit`."""
        services = self.services
        if (
            self._is_stopping
            or self.spending.stale_budgets
            or self._after_replay
            or services.durable
            or services.is_read_only
            or (self.request.parent is not None and self.suspending)
        ):
            return False
        self.activity.ended_calls += 1
        return True

    async def _catch_up(self, path: str, action: str) -> None:
        if self.services.is_read_only:
            await self._end_check(path, action)
        if self.cancel_scope.cancel_called:
            if self._is_blocked and self._stop_error is not None:
                raise self._stop_error
            return  # shielded clean-up code may still record what it does
        if self.spending.stale_budgets:
            await self.write_charges()
        if self.journal.is_full:
            await self.abort(journal_too_large(), resumable=False)
        if self.journal.unreplayed_count:
            await self._wait_for_replay(path, action)
            self.journal.release_held()
        if self._after_replay:
            for scope in [each for each in self._after_replay if f"{path}/".startswith(f"{each}/")]:
                for callback in self._after_replay.pop(scope):
                    callback()
            await checkpoint_if_cancelled()

    async def _end_check(self, path: str, action: str) -> NoReturn:
        """Stop instead of doing something new, once the other branches have been replayed too."""
        give_up_at, left = math.inf, None
        while self.journal.unreplayed_count and not self._is_stopping:
            if left != (left := self.journal.unreplayed_count):
                give_up_at = self.now() + CATCH_UP_TIME
            # A call of another branch that is still waiting may be about to diverge.
            if self.now() >= give_up_at and not self._calls_waiting_for_replay:
                break
            await self._wait_for_replay(path, action)
            await anyio.sleep(0.01)
        await self.abort(
            RunPaused("The replay has reached the end of the journal."), resumable=True
        )

    @property
    def has_reached_end_of_journal(self) -> bool:
        """Whether a read-only attempt was stopped because it had nothing more to replay."""
        return isinstance(self._stop_error, RunPaused)

    def add_record(self, path: str, key: str, fields: Record) -> None:
        """Queue fields that code in the scope `path` has recorded, perhaps during a replay."""
        if self.journal.has_unreplayed and self.journal.first_skipped(path) is not None:
            # The code has changed. If it is rolled back, the old code will not ask for this.
            is_new = not self.journal.has_records_for(key)
            self.journal.hold(key, fields | {"optional": True} if is_new else fields)
        else:
            self.journal.add(key, fields)

    def call_after_replay(self, path: str, callback: Callable[[], object]) -> None:
        """Have `callback` called just before the next new call in a scope."""
        self._after_replay.setdefault(path, []).append(callback)

    def leave_scope(self, path: str) -> None:
        if self.journal.has_unreplayed:
            self.journal.leave_scope(path)
        if self._after_replay:
            self._after_replay.pop(path, None)

    async def _wait_for_replay(self, path: str, action: str) -> None:
        """Give concurrent code time to reach the records that come before something new."""
        journal = self.journal
        left, waited, delay = journal.unreplayed_count, 0.0, 0.0
        while (skipped := journal.first_skipped(path)) is not None:
            if journal.unreplayed_count < left:
                left, waited = journal.unreplayed_count, 0.0
            if waited >= CATCH_UP_TIME:
                record = journal.peek(skipped) or {}
                await self.diverge(skipped_record(skipped, record, f"went on to {action}"))
            self._calls_waiting_for_replay += 1
            try:
                with self.activity.holding_timeouts():  # a timeout would end a run that must block
                    await anyio.sleep(delay)
            finally:
                self._calls_waiting_for_replay -= 1
            waited, delay = waited + delay, min(0.1, delay * 2 + 0.0005)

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

    async def write_charges(self) -> None:
        """Store the charges to keyed budgets now, and read those budgets' new totals."""
        self._check_not_ended()
        await self.suspend_on_outage(self.spending.write_charges())

    # Calls and waits

    def ended_calls(self, enclosing_calls: Sequence[str]) -> int | None:
        """Return how many calls have ended, or None if any is active besides the enclosing ones."""
        is_busy = self.activity.active_calls > len(enclosing_calls) or self.waits
        return None if is_busy else self.activity.ended_calls

    def note_question(self, item: Pending) -> None:
        """Note that an item is listed in the store, so that it is withdrawn when the run ends."""
        self._asked.append(item)

    @contextmanager
    def waiting_for(self, waits: Sequence[StoredWait], items: Sequence[Pending]) -> Iterator[None]:
        """List what a branch waits for during a block. If the run pauses, it stays listed."""
        waits = [*waits, *map(wait_for_person, items)]
        self.waits |= {wait["id"]: wait for wait in waits}
        self.pending += items
        try:
            yield
        except BaseException:
            if not self.suspending:  # the waiting code was cancelled, so nobody needs an answer
                self._withdrawn += items
            raise
        finally:
            if not self.suspending:
                self.pending = [item for item in self.pending if item not in items]
                for wait in waits:
                    self.waits.pop(wait["id"], None)

    @asynccontextmanager
    async def hold_lease(self, name: str, enclosing_calls: Sequence[str]) -> AsyncIterator[None]:
        """Hold a lease besides the run's own. The run's commits fail if it is lost."""
        leases, tasks = self.services.leases, self.services.tasks

        @contextmanager
        def while_waiting() -> Iterator[None]:
            self.activity.end_call()
            try:
                with self.activity.waiting(enclosing_calls):
                    yield
            finally:
                self.activity.begin_call()

        self.activity.begin_call()
        try:
            acquiring = leases.acquire(name, in_order=True, while_waiting=while_waiting)
            lease = await self.suspend_on_outage(acquiring)
        finally:
            self.activity.end_call()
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

    async def close(
        self,
        status: RunStatus,
        outcome: Record,
        last_records: Mapping[str, Record],
        duration: float,
        *,
        can_undo: bool,
    ) -> None:
        """Store how the attempt ended, and release the lease in the same commit.

        Args:
            status: How the attempt ended.
            outcome: The agent's output or error.
            last_records: Records for that same commit, which are left out unless the run ends.
            duration: How many seconds the attempt took.
            can_undo: Whether the run has made calls which could be undone.

        Raises:
            StoreError: The ending was not stored, so the run stays open.
        """
        try:
            if status in FINAL_STATUSES:
                self.journal.release_held()
            if self.spending.stale_budgets or self.journal.has_unwritten_charges:
                with anyio.CancelScope(shield=True):
                    await self.spending.write_last_charges()
            if status in FINAL_STATUSES:
                for record in self.journal.unfinished_children:
                    await self.cancel_child(record, RunCancelled("The task's caller has ended."))
                if can_undo and self._may_undo and self.is_root and not self.is_undoing:
                    with anyio.CancelScope(shield=True):
                        await self.journal.commit()
                        self.undo_follows = await self.services.repository.is_undo_due(
                            self.id, self._header, last_records
                        )
                for key, fields in last_records.items():
                    self.journal.add(key, fields)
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
            if self.recorder is not None:
                await self.recorder.children.copy_last(record["child"])

    async def _store_ending(self, status: RunStatus, outcome: Record, duration: float) -> None:
        repository, header = self.services.repository, self._header.copy()
        self.status = header["status"] = status
        self._is_stopping = True
        header["updated"] = self.services.leases.clock.estimate()
        if status != "blocked":  # trying a blocked run again and again must not use up its timeout
            header["elapsed"] = self.elapsed_before + duration - self.activity.time_stood_still
        if status == "blocked" and self._stop_error is not None:
            since = header["blocked"]["since"] if "blocked" in header else header["updated"]
            header["blocked"] = {"error": dump_error(self._stop_error), "since": since}
            self.blocked_key = blocked_key(self.id, header)
        elif status != "running":
            header.pop("blocked", None)
        if status in FINAL_STATUSES:
            if (ends_as := header.pop("undoing", None)) is not None and status == "completed":
                self.status = header["status"] = ends_as
            else:
                header["end"] = outcome
            withdrawn = self._asked
        else:
            waited_for = header["pending"] = [item.id for item in self.pending]
            withdrawn = [item for item in self._withdrawn if item.id not in waited_for]
        if status == "paused":
            header["waits"] = [*self.waits.values()]
            header["wake"] = wake_times(header["waits"], header["updated"])
        if self.recorder is not None:
            pause = PausedEvent(agent=header["agent"], run_id=self.id, pending=self.pending)
            is_pause = status in RESTING_STATUSES and self.is_root  # a child's is its caller's too
            self.recorder.close(pause if is_pause else None, has_ended=status in FINAL_STATUSES)
        if self.undo_follows:  # other processes leave it alone at first, so that this one goes on
            header = as_undoing(header, header["updated"] + self.services.leases.ttl)
            self.status = header["status"]
        is_finished = False
        try:
            await self.journal.close(repository, self._claim, header, withdrawn)
            is_finished = self.status in FINAL_STATUSES
        finally:
            if not is_finished or self.status == "failed":  # it may be resumed or retried
                self.spending.keep_for_resume()
        if is_finished:
            await repository.note_finished(self.id, self._asked, header.get("parent"))


def _running_asyncio_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:  # it is trio
        return None


def withdrawal_error(*, timed_out: bool) -> Exception:
    """Return the error with which a child run ends when its caller gives up on it."""
    if timed_out:
        return RunTimeout("The task's caller ran out of time.")
    return RunCancelled("The caller cancelled the task.")
