"""A run's header: the stored value that says what the run is and what state it is in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

from agentkit._ports._store import Entry, store_key
from agentkit._storage._records import Record, UsageTotals, questions_in
from agentkit._values._error_codec import load_error
from agentkit._values._errors import DamagedRecord
from agentkit._values._json import digest
from agentkit._values._pending import Pending
from agentkit._values._result import Result
from agentkit._values._task import Task
from agentkit._values._trust import Trust
from agentkit._values._waits import StoredWait, Wait, public_waits

RunStatus = Literal["queued", "running", "paused", "completed", "failed", "cancelled"]
WakeReason = Literal["event", "answer"]
"""An event is a timer or a signal. Any runtime acts on one, but only some act on an answer."""
REASONS: tuple[WakeReason, ...] = ("event", "answer")
FINAL_STATUSES = frozenset({"completed", "failed", "cancelled"})
TRACE_RECORD = "/trace"
"""The key of the record that holds the first attempt's span, which later attempts continue."""


class QueueEntry(TypedDict):
    """The queue that a run belongs to."""

    name: str
    lane: str
    concurrency: int
    since: float
    """When the run last joined the queue."""
    place: NotRequired[int]
    """The number of the place that it has while it is running."""


class RunHeader(TypedDict):
    """The stored form of a header. The names of the fields are part of the stored format."""

    agent: str
    task: dict[str, Any]
    terms: dict[str, Any]
    """The stored part of the run's `RunConfig`."""
    status: RunStatus
    started: float
    timeout: NotRequired[float | None]
    updated: NotRequired[float]
    elapsed: NotRequired[float]
    """How many seconds the run has been running, over all of its attempts."""
    trust: NotRequired[Trust]
    model: NotRequired[str | None]
    parent: NotRequired[str]
    """The caller, if this is a child run."""
    cause: NotRequired[str]
    """The run that submitted this one."""
    auto: NotRequired[bool]
    """The run is resumed in the background when its questions are answered."""
    needs: NotRequired[list[str]]
    """Which of `deps` and `model` the run was given as objects, which cannot be stored."""
    version: NotRequired[str]
    """The version of the agent that began the run."""
    events: NotRequired[bool]
    """The run records its events."""
    queue: NotRequired[QueueEntry]
    schedule: NotRequired[str]
    """The name of the schedule that started the run."""
    woken: NotRequired[bool]
    """The run was resumed in the background after a timer or a signal, so it has no caller."""
    remote: NotRequired[bool]
    """The agent is a stand-in from `Runtime.remote`."""
    pending: NotRequired[list[str]]
    """The ids of the items that a paused run waits for."""
    waits: NotRequired[list[StoredWait]]
    """Everything that a paused run waits for."""
    wake: NotRequired[dict[WakeReason, float]]
    """When the run is due to go on, for each reason."""
    end: NotRequired[Record]
    """The outcome of a finished run."""
    placeholder: NotRequired[bool]
    """The run was cancelled before this store knew of it, so that it can never begin."""


@dataclass(slots=True, kw_only=True)
class RunInfo:
    """A stored run. `Runtime.runs` lists them, and `Runtime.inspect` describes one in full.

    Attributes:
        run_id: The run's id.
        agent: The name of its agent.
        status: Its state. A run that is `running` may have lost its process: see
            `Runtime.recover`.
        task: What the agent was asked to do.
        user_id: The user that the run is for.
        tenant_id: The tenant that the run is for.
        session_id: The session that the run belongs to.
        parent_id: The run that started this one, by calling a remote agent or awarding a task.
        started_at: When it was submitted, in seconds since the epoch.
        updated_at: When it was last resumed, paused or ended, in seconds since the epoch.
        result: The result, or an unfinished run's totals so far. Only `Runtime.inspect` sets it.
        questions: Everything that people were asked, with their decisions. Only
            `Runtime.inspect` sets it.
        waiting_for: What a paused run is waiting for.
        error: Why the run failed or was cancelled.
        version: The `version` of the agent that began the run. Release 0.1 did not record it.
        queue: The name of the queue that the run was submitted to, if any.
        signals: The signals that were sent to the run, in order. Each is a dict with `name`,
            `payload`, `trust`, `at` and `consumed`. Only `Runtime.inspect` sets it.
        records_events: Whether the run records its events, so that `Runtime.watch` can read them.
        event_count: How many events it has recorded, apart from its result. Only
            `Runtime.inspect` sets it.
        metadata: The `metadata` that the run was given.
    """

    run_id: str
    agent: str
    status: RunStatus
    task: Task[Any]
    user_id: str | None
    tenant_id: str | None
    session_id: str | None
    parent_id: str | None
    started_at: float
    updated_at: float
    result: Result[Any] | None = None
    questions: Sequence[Pending] = ()
    waiting_for: Sequence[Wait] = ()
    error: Exception | None = None
    version: str | None = None
    queue: str | None = None
    signals: Sequence[dict[str, Any]] = ()
    records_events: bool = False
    event_count: int = 0
    metadata: Mapping[str, Any] = field(default_factory=dict)


def run_info(run_id: str, header: RunHeader) -> RunInfo:
    config, end = header["terms"], header.get("end", {})
    return RunInfo(
        run_id=run_id,
        agent=header["agent"],
        status=header["status"],
        task=Task.from_data(header["task"]),
        user_id=config.get("user_id"),
        tenant_id=config.get("tenant_id"),
        session_id=config.get("session_id"),
        parent_id=header.get("parent"),
        started_at=header["started"],
        updated_at=header.get("updated") or header["started"],
        waiting_for=public_waits(waits_in(header)),
        error=load_error(end["error"]) if "error" in end else None,
        version=header.get("version"),
        queue=header["queue"]["name"] if "queue" in header else None,
        records_events=header.get("events", False),
        metadata=config.get("metadata", {}),
    )


def run_key(run_id: str) -> str:
    """Return the key whose value is the run's header, and whose log is its journal."""
    return "run/" + store_key(run_id)


def signal_buffer(run_id: str, header: RunHeader) -> str:
    """Return the id of a root run's signals, which a later run with the same id does not share."""
    return digest([run_id, header["started"]])


def is_running(header: RunHeader) -> bool:
    return header["status"] == "running"


def is_due(reason: WakeReason, now: float, header: RunHeader) -> bool:
    """Return whether a run is paused, or is yet to begin, and has this reason to go on."""
    is_waiting = header["status"] == "paused" or (
        header["status"] == "queued" and "queue" not in header
    )
    # The index of what is due has the time in whole microseconds.
    return is_waiting and header.get("wake", {}).get(reason, math.inf) <= now + 2e-6


def waits_in(header: RunHeader) -> list[StoredWait]:
    return header.get("waits", []) if header["status"] == "paused" else []


def wake_times(waits: Sequence[StoredWait], now: float) -> dict[WakeReason, float]:
    """Return when a run that pauses now is due to go on, if nothing arrives for it."""
    times: dict[WakeReason, float] = {}
    for wait in waits:
        if wait["until"] is not None:
            reason: WakeReason = "answer" if wait["kind"] == "person" else "event"
            times[reason] = max(now, min(wait["until"], times.get(reason, wait["until"])))
    return times


def header_in(entry: Entry) -> RunHeader:
    """Return a stored value as a header, or raise `DamagedRecord`."""
    if not _is_header(entry.value):
        raise DamagedRecord(entry.key, "it is not the header of a run")
    header: RunHeader = entry.value
    return header


def _is_header(value: Any) -> bool:
    """Return whether a stored value has the fields that every header has."""
    types: dict[str, Any] = {
        "agent": str,
        "task": dict,
        "terms": dict,
        "status": str,
        "started": int | float,
    }
    return (
        isinstance(value, dict)
        and all(isinstance(value.get(name), kind) for name, kind in types.items())
        and isinstance(value["task"].get("prompt"), str)
    )


@dataclass(slots=True)
class StoredRun:
    """A run as the store has it."""

    run_id: str
    header: RunHeader
    records: dict[str, Record]

    @property
    def is_finished(self) -> bool:
        return self.header["status"] in FINAL_STATUSES

    def result(self) -> Result[Any]:
        """Return the result, with its output as JSON data. An unfinished run counts as paused."""
        header, totals = self.header, UsageTotals.of(self.records.values())
        end, span = header.get("end", {}), self.records.get(TRACE_RECORD)
        questions = questions_in(self.records.values()) if header["status"] == "paused" else []
        status: Literal["completed", "failed", "paused"] = "paused"
        if self.is_finished:
            status = "completed" if header["status"] == "completed" else "failed"
        return Result(
            status=status,
            output=end.get("out"),
            error=load_error(end["error"]) if "error" in end else None,
            agent=end.get("by", header["agent"]),
            run_id=self.run_id,
            session_id=header["terms"].get("session_id"),
            usage=totals.usage,
            steps=totals.steps,
            calls=totals.calls,
            duration=header.get("elapsed", 0.0),
            trust=end.get("trust", "trusted"),
            pending=[item for item in questions if item.id in header["pending"]],
            waiting_for=public_waits(waits_in(header)),
            trace_id=span["parent"].split("-")[1] if span else None,
        )
