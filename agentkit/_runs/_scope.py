"""Scopes, and the one way in which anything is recorded and replayed."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from opentelemetry.trace import Span

from agentkit._guards._budget import Amount
from agentkit._ports._store import Write
from agentkit._runs._agent import Agent
from agentkit._runs._config import RunConfig
from agentkit._runs._failures import as_failure
from agentkit._runs._run import Run, withdrawal_error
from agentkit._storage._journal import journal_too_large
from agentkit._storage._records import Record, UsageTotals, is_unfinished_child
from agentkit._storage._undo import UNDO_PATH
from agentkit._storage._usage import UsageRow, usage_entry
from agentkit._tools._registry import ToolRegistry
from agentkit._tracing._attributes import without_none
from agentkit._tracing._telemetry import UNTRACED, OperationSpan
from agentkit._values._error_codec import dump_error, error_trail, load_error
from agentkit._values._errors import Conflict
from agentkit._values._events import BASIC_TYPES, AllEvents, Event, MessageEnded, Observer
from agentkit._values._json import digest
from agentkit._values._task import Task
from agentkit._values._trust import Trust, lowest_trust
from agentkit._values._usage import load_usage

T = TypeVar("T")
log = logging.getLogger("agentkit")
_NEVER_KEPT_BACK = ("began", "child", "wait")
"""A record with one of these fields is stored even if the replay turns out to have diverged."""


class InvocationState(UsageTotals):
    """The totals and the trust of one agent on one task, which all of its scopes share."""

    __slots__ = (
        "added_tools",
        "agent",
        "guarded",
        "handoffs",
        "output_type",
        "own_timeout",
        "task",
        "trust",
    )

    def __init__(self, agent: Agent, trust: Trust, parent: "InvocationState | None") -> None:
        super().__init__(parent)
        self.agent = agent
        self.trust = trust
        self.added_tools: ToolRegistry | None = None
        """If the agent has sources of tools, this has their tools and the runtime's."""
        self.output_type: Any = None
        """The description of the output's type, if the agent has set one for this task."""
        self.own_timeout: float | None = None
        """The default timeout, if it applies to this task and the agent enforces it itself."""
        self.task: Task[Any]
        """What the agent was asked to do. It is set when the agent is invoked."""
        self.guarded: tuple[Any] | None = None
        """The value that the agent's output guard last returned."""
        self.handoffs = 0
        """How often the agent has handed this task off."""

    def lower_trust(self, trust: Trust) -> None:
        if trust != "trusted":
            self.trust = lowest_trust(self.trust, trust)


class Operation(Generic[T]):
    """Something that a run does once and records, such as a tool call or a step.

    A subclass says how to do the work and how to read the result from the record.
    `Scope.perform` decides whether the work is needed.

    Args:
        scope: The scope in which the work is done.
        key: The key of the record.
    """

    action = "do something new"
    """What the operation does, for the message of `ReplayDiverged`."""
    is_optional = False
    """A replay does not diverge if it never reaches what `save` has recorded."""
    began_at: float | None = None
    """When the work began, if its record is to have `times` for `_journal_tree.py`."""
    title: str | None = None
    """The name of a step or a model, which is recorded only together with the times."""
    has_hooks = False
    """`on_begin` and `on_end` are to be called."""
    blocks_pause: ClassVar[bool] = True
    """The run cannot pause while the work is in progress."""
    checks_replay_first: ClassVar[bool] = True
    """If False, the work may begin by replaying, and calls `Run.admit` itself before it acts."""
    stored_at_once: ClassVar[bool] = True
    """If False, the outcome is stored with the run's next commit."""
    is_always_stored: ClassVar[bool] = False
    """The outcome is stored even if the replay turns out to have diverged."""
    has_inner_records: ClassVar[bool] = False
    """The work may record other operations, under its own key."""

    def __init__(self, scope: "Scope", key: str) -> None:
        self.scope = scope
        self.key = key
        self.record: Record = {}
        """All that has been recorded, by this attempt or an earlier one."""

    def take_record(self) -> Record | None:
        """Take the operation's record from the journal, if an earlier attempt left one."""
        return self.scope.run.journal.take(self.key)

    def has_outcome(self) -> bool:
        """Return whether an earlier attempt's record is complete, and not just progress."""
        return True

    async def execute(self) -> Record | None:
        """Do the work, and return the fields to record, or None if it has recorded them itself."""
        raise NotImplementedError

    def execute_now(self) -> Record:
        """Do the work synchronously, and return the fields to record."""
        raise NotImplementedError

    def failure(self, error: Exception) -> Record:
        """Return the fields to record when the work has raised."""
        return {"error": dump_error(error)}

    def value(self) -> T:
        """Return what the caller gets, from the record. A replay therefore gives the same type."""
        raise NotImplementedError

    def recorded_error(self) -> Exception | None:
        if "conflict" in self.record:  # how release 0.1 recorded a failed write
            return Conflict(self.record["conflict"])
        return load_error(self.record["error"]) if "error" in self.record else None

    def on_begin(self) -> None:
        """Called before the work begins, if `has_hooks` is set. It is not called for a replay."""

    async def on_end(self, error: BaseException | None) -> None:
        """Called after the outcome is recorded or the work is cancelled, if `has_hooks` is set."""

    def with_times(self, fields: Record) -> Record:
        """Add to `fields` when the work first began, and the present time, if that is wanted."""
        if self.began_at is None:
            return fields
        began_at = self.record.get("times", [self.began_at])[0]
        times: Record = {"times": [began_at, self.scope.run.services.leases.clock.estimate()]}
        return fields | times | ({} if self.title is None else {"title": self.title})

    def save(self, fields: Record) -> None:
        """Add fields to the record. They are stored with the run's next commit."""
        scope = self.scope
        if self.began_at is not None:
            fields = self.with_times(fields)
        if scope.state.trust != "trusted":
            fields["trust"] = scope.state.trust
        if self.is_optional or scope.config.is_aside:
            fields["optional"] = True
        journal = scope.run.journal
        if journal.has_unreplayed and self._may_be_kept_back(fields):
            scope.run.add_record(scope.path, self.key, fields)
        else:
            journal.add(self.key, fields)
        self.record |= fields

    def _may_be_kept_back(self, fields: Record) -> bool:
        is_new = not self.record
        return is_new and not self.is_always_stored and fields.keys().isdisjoint(_NEVER_KEPT_BACK)

    async def commit(self, fields: Record, writes: Sequence[Write]) -> int:
        """Add fields to the record, in one commit with `writes`. On `Conflict` neither is made."""
        if self.scope.state.trust != "trusted":
            fields["trust"] = self.scope.state.trust
        if self.scope.config.is_aside:
            fields["optional"] = True
        revision = await self.scope.run.commit(writes, (self.key, fields))
        self.record |= fields
        return revision


class Scope:
    """A part of a run with its own records: an agent's task, a tool call, or a branch.

    Args:
        run: The attempt that the scope belongs to.
        path: The prefix of its records' keys. It is empty for the root scope.
        config: The configuration that holds inside it.
        state: The totals and trust of the agent that it belongs to.
        enclosing_calls: The keys of the tool calls that it is inside.
        inside_tool: The name of one of those tools that is not idempotent, if there is one.
    """

    __slots__ = (
        "config",
        "counts",
        "enclosing_calls",
        "given_key",
        "inside_tool",
        "model_calls",
        "path",
        "run",
        "state",
    )

    def __init__(
        self,
        run: Run,
        path: str,
        config: RunConfig,
        state: InvocationState,
        enclosing_calls: tuple[str, ...] = (),
        inside_tool: str | None = None,
    ) -> None:
        self.run = run
        self.path = path
        self.config = config
        self.state = state
        self.enclosing_calls = enclosing_calls
        self.inside_tool = inside_tool
        self.given_key: str | None = None
        """The idempotency key, if it is not the one that follows from the path."""
        self.model_calls: list[Any] = []
        """The model calls that are in progress in this scope."""
        self.counts: dict[str, int] = {}
        """How often each name has been used for a record or an inner scope."""

    @property
    def added_tools(self) -> ToolRegistry:
        """The tools that the agent has besides its own, from sources and from plugins."""
        return self.state.added_tools or self.run.services.tools

    @property
    def idempotency_key(self) -> str:
        config = self.config
        return self.given_key or digest(
            [config.tenant_id, config.user_id, self.run.first_id, self.path]
        )

    def peek_key(self, name: str) -> str:
        """Return the key that the next operation called `name` would get."""
        name = name.replace("/", "%2F")
        return f"{self.path}/{name}#{self.counts.get(name, 0)}"

    def next_key(self, name: str) -> str:
        """Allocate the key of the next operation called `name`."""
        if "/" in name:
            name = name.replace("/", "%2F")
        occurrence = self.counts.get(name, 0)
        self.counts[name] = occurrence + 1
        return f"{self.path}/{name}#{occurrence}"

    def last_key(self, name: str) -> str:
        """Return the key of the latest operation called `name`."""
        name = name.replace("/", "%2F")
        return f"{self.path}/{name}#{self.counts[name] - 1}"

    def branch(self, name: str, config: RunConfig | None = None) -> "Scope":
        """Open a scope inside this one. The caller must call its `leave` when it is done."""
        run, path = self.run, self.next_key(name)
        if run.journal.has_unreplayed:
            run.journal.enter_scope(path)
        return Scope(
            run, path, config or self.config, self.state, self.enclosing_calls, self.inside_tool
        )

    def leave(self, error: object = None) -> None:
        """Close the scope. If it ends with an error, note that for a retry."""
        run = self.run
        if isinstance(error, Exception) and not run.suspending and run.status is None:
            if not run.journal.has_records_for(key := f"{self.path}/ctx.raised"):
                run.add_record(self.path, key, {"raised": error_trail(error), "optional": True})
            run.journal.take(key)
        run.leave_scope(self.path)

    def aside(self, path: str, *, idempotency_key: str | None = None) -> "Scope":
        """Return a scope for work that a replay does not enter, such as an undo."""
        config = self.config.copy()
        config.is_aside = True
        scope = Scope(self.run, path, config, self.state, self.enclosing_calls, self.inside_tool)
        scope.given_key = idempotency_key
        return scope

    def span(self, name: str, attributes: Mapping[str, Any]) -> AbstractContextManager[Span]:
        """Return a span, which is free if nothing is recording."""
        if (telemetry := self.run.telemetry) is None:
            return UNTRACED
        return OperationSpan(telemetry, name, without_none(attributes))

    def new_context(self) -> Any:
        """Return a public `Context` for this scope."""
        return self.run.services.new_context(self)

    def emit(self, event: Event | MessageEnded) -> None:
        config = self.config
        if event.depth is None and config.wants_all_events:
            event.depth = config.depth - config.handoffs
        notify_observers(config.observers, event)

    def event_source(self) -> dict[str, Any]:
        """Return the fields that say where an event of this scope comes from."""
        return {"agent": self.state.agent.name, "run_id": self.run.root_id}

    def log_usage(self, model: str | None, usage: list[Any], key: str, position: int = 0) -> None:
        """Count usage for `Runtime.usage`, in the same commit as the record `key`."""
        run, services, config = self.run, self.run.services, self.config
        now, agent = services.leases.clock.estimate(), self.state.agent.name
        row = UsageRow(now, config.tenant_id, config.user_id, agent, model, usage)
        if services.durable:
            run.journal.add_usage(key, usage_entry(row, [run.id, key, position]))
        else:
            services.repository.usage.add(row)

    # Recording and replaying

    async def perform(self, operation: Operation[T]) -> T:
        """Return the operation's recorded outcome, or else do the work and record its outcome.

        An error is an outcome too, and a replay raises it again. A pause, a cancellation and a
        store outage stop the run instead of raising, and are never recorded.
        """
        run, journal = self.run, self.run.journal
        was_replaying = journal.has_unreplayed
        if was_replaying:
            if self.replay(operation):
                return operation.value()
            if operation.has_inner_records:
                journal.enter_scope(operation.key)
        if operation.blocks_pause:
            run.activity.begin_call()
        if self.config.observers and self.config.wants_all_events:
            operation.began_at = run.services.leases.clock.estimate()
        ended_with: BaseException | None = None
        try:
            if operation.has_hooks:
                operation.on_begin()
            if operation.checks_replay_first or (
                run.services.is_read_only and not operation.has_inner_records
            ):
                await run.admit(self.path, operation.action)
            try:
                outcome, error = await operation.execute(), None
            except BaseException as raised:
                if (error := self._recordable_error(raised)) is None:
                    if isinstance(raised, Exception):  # no agent may act on an unrecorded error
                        await checkpoint_if_cancelled()
                    raise
                outcome = operation.failure(error)
            if outcome is not None:
                operation.save(outcome)
                if journal.needs_flush and operation.stored_at_once:
                    await run.commit()
            if error is not None:
                raise error
        except BaseException as raised:
            ended_with = raised
            raise
        finally:
            operation.scope.count(operation.record)
            if was_replaying and operation.has_inner_records:
                journal.leave_scope(operation.key)
            if operation.blocks_pause:
                run.activity.end_call()
            if operation.has_hooks:
                await operation.on_end(ended_with)
        return operation.value()

    def perform_now(self, operation: Operation[T]) -> T:
        """Perform an operation synchronously. Its outcome is stored before the next effect."""
        if self.run.journal.has_unreplayed and self.replay(operation):
            return operation.value()
        try:
            operation.save(operation.execute_now())
        except Exception as raised:
            if self._recordable_error(raised) is not None:
                operation.save(operation.failure(raised))
            raise
        operation.scope.state.add(operation.record)
        if self.run.journal.is_full:
            self.run.stop(error := journal_too_large(), resumable=False)
            raise error  # Code that never awaits would not notice the cancellation.
        return operation.value()

    def replay(self, operation: Operation[Any]) -> bool:
        """Load the operation's record, and return whether it holds an outcome.

        If it does, this restores the usage and trust of the work, and raises its recorded error.
        """
        journal = self.run.journal
        if (record := operation.take_record()) is None:
            return False
        operation.record = record
        if not operation.has_outcome():
            return False
        if operation.has_inner_records:
            operation.scope.restore(journal.take_under(operation.key).values())
        operation.scope.restore([record])
        operation.scope.state.lower_trust(record.get("trust", "trusted"))
        if (error := operation.recorded_error()) is not None:
            raise error
        return True

    def _recordable_error(self, raised: BaseException) -> Exception | None:
        """Return the error to record, or None if the work was interrupted and did not fail."""
        if self.run.suspending or self.run.status is not None:
            return None
        return raised if isinstance(raised, Exception) else as_failure(raised)

    def count(self, record: Record) -> None:
        """Add a record to the totals, and note the tools inside which it leaves a call in doubt."""
        calls = self.state.calls
        earlier = len(calls)
        self.state.add(record)
        if self.enclosing_calls and any(call.in_doubt for call in calls[earlier:]):
            self.run.calls_with_doubt.update(self.enclosing_calls)

    def restore(self, records: Iterable[Record]) -> None:
        """Count recorded work in the totals, and in the budgets that have not counted it yet."""
        for record in records:
            self.count(record)
            if "usage" in record and self.config.budgets:
                amount = Amount.of(load_usage(record["usage"]))
                self.run.spending.meter.charge(self.config.budgets, amount, replayed=True)

    def skip_unreplayed(self) -> None:
        """Count the records in this scope that its code will not reach, since it was cut short."""
        self.restore(self.run.journal.take_under(self.path).values())

    async def settle_unreplayed(self) -> None:
        """Skip the unreplayed records, after cancelling their child runs and reading those.

        Raises:
            StoreError: The store failed.
        """
        # The records of an undo stay, since the undo may have to go on from them.
        run, records = self.run, self.run.journal.take_under(self.path, but=UNDO_PATH)
        for key, record in records.items():
            if is_unfinished_child(record):
                error = withdrawal_error(timed_out=False)
                with anyio.CancelScope(shield=True):
                    await run.cancel_child(record, error)
                    fields = await run.services.repository.read_child_totals(record)
                fields["end"] = {"error": dump_error(error), "by": record.get("to", "")}
                run.journal.add(key, fields)
                records[key] = record | fields
        self.restore(records.values())


def notify_observers(observers: Sequence[Observer], event: Event | MessageEnded) -> None:
    for observer in observers:
        try:
            if event.type in BASIC_TYPES or isinstance(observer, AllEvents):
                observer(event)  # type: ignore[arg-type]
        except Exception:
            log.exception("An observer failed on a %s event", event.type)
