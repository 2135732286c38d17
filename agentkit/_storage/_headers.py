"""A run's header: the stored value that says what the run is and what state it is in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

from agentkit._ports._store import Entry, key_part
from agentkit._storage._records import Record, UsageTotals, questions_in
from agentkit._values._clock import has_come
from agentkit._values._error_codec import load_error
from agentkit._values._errors import DamagedRecord
from agentkit._values._json import digest
from agentkit._values._pending import Pending
from agentkit._values._result import Result
from agentkit._values._task import Task
from agentkit._values._trust import Trust
from agentkit._values._waits import StoredWait, Wait, public_waits

# A header never has the status `undoing`. `public_status` derives it from the field `undoing`.
RunStatus = Literal[
    "queued", "running", "paused", "blocked", "undoing", "completed", "failed", "cancelled"
]
"""The status of a stored run, as `RunInfo.status` gives it."""
WakeReason = Literal["event", "answer"]
"""An event is a timer or a signal. Any runtime acts on one, but only some act on an answer."""
REASONS: tuple[WakeReason, ...] = ("event", "answer")
FINAL_STATUSES = frozenset({"completed", "failed", "cancelled"})
RESTING_STATUSES = frozenset({"paused", "blocked"})
"""An open run with one of these has no process and no place in its queue."""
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


class Blockage(TypedDict):
    """Why a run cannot go on with the code that last tried it."""

    error: dict[str, Any]
    since: float
    """It stays the same until an attempt gets further, so that each process tries only once."""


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
    """The outcome of a run that is finished, or that has only its undoing left."""
    blocked: NotRequired[Blockage]
    undoing: NotRequired[RunStatus]
    """The run is still open only to undo its calls. Afterwards it gets this status."""
    erased: NotRequired[bool]
    """The run was cancelled in order to be erased, so nothing is undone."""
    retry_of: NotRequired[str]
    retried_as: NotRequired[str]
    origin: NotRequired[list[Any]]
    """For a retry, the id and the start time of the first run."""
    placeholder: NotRequired[bool]
    """The run was cancelled before this store knew of it, so that it can never begin."""


@dataclass(slots=True, kw_only=True)
class RunInfo:
    """A stored run. `Runtime.runs` lists them, and `Runtime.inspect` describes one in full.

    Attributes:
        run_id: The run's id.
        agent: The name of its agent.
        status: Its state. A run that is `running` may have lost its process: see
            `Runtime.recover`. A `blocked` run no longer matches its journal, and goes on once
            matching code resumes it. An `undoing` run has ended, but has calls left to undo.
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
        error: Why the run failed, was cancelled or is blocked.
        version: The `version` of the agent that began the run. Release 0.1 did not record it.
        queue: The name of the queue that the run was submitted to, if any.
        signals: The signals that were sent to the run, in order. Each is a dict with `name`,
            `payload`, `trust`, `at` and `consumed`. Only `Runtime.inspect` sets it.
        records_events: Whether the run records its events, so that `Runtime.watch` can read them.
        event_count: How many events it has recorded, apart from its result. Only
            `Runtime.inspect` sets it.
        metadata: The `metadata` that the run was given.
        retry_of: The failed run that this one continues, if `Runtime.retry` began it.
        retried_as: The run that continues this one, if it has been retried.
        after_restore: Whether `agentkit store restored` has marked the run, so that it treats each
            new call that is not idempotent as in doubt.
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
    retry_of: str | None = None
    retried_as: str | None = None
    after_restore: bool = False

    @property
    def has_ended(self) -> bool:
        """Whether the run is completed, failed or cancelled, so that nothing can resume it."""
        return self.status in FINAL_STATUSES


def run_info(run_id: str, header: RunHeader) -> RunInfo:
    config, end = header["terms"], header.get("end", {})
    error = header["blocked"]["error"] if header["status"] == "blocked" else end.get("error")
    return RunInfo(
        run_id=run_id,
        agent=header["agent"],
        status=public_status(header),
        task=Task.from_data(header["task"]),
        user_id=config.get("user_id"),
        tenant_id=config.get("tenant_id"),
        session_id=config.get("session_id"),
        parent_id=header.get("parent"),
        started_at=header["started"],
        updated_at=header.get("updated") or header["started"],
        waiting_for=public_waits(waits_in(header)),
        error=None if error is None else load_error(error),
        version=header.get("version"),
        queue=header["queue"]["name"] if "queue" in header else None,
        records_events=header.get("events", False) and "parent" not in header,
        metadata=config.get("metadata", {}),
        retry_of=header.get("retry_of"),
        retried_as=header.get("retried_as"),
        after_restore=config.get("after_restore", False),
    )


def public_status(header: RunHeader) -> RunStatus:
    """Return the status that users see. A run that is undoing also runs, pauses and so on."""
    return "undoing" if "undoing" in header else header["status"]


def as_undoing(ended: RunHeader, due_at: float) -> RunHeader:
    """Return the header of an ended run as it is while the run waits to have its calls undone."""
    header = ended.copy()
    header["undoing"], header["status"] = ended["status"], "paused"
    header["pending"], header["waits"], header["wake"] = [], [], {"event": due_at}
    header["needs"] = [name for name in ended.get("needs", ()) if name != "model"]
    header.pop("blocked", None)
    return header


def origin_of(run_id: str, header: RunHeader) -> list[Any]:
    """Return the id and the start time of the first run, which all of its retries share."""
    return header.get("origin") or [run_id, header["started"]]


def run_key(run_id: str) -> str:
    """Return the key whose value is the run's header, and whose log is its journal."""
    return "run/" + key_part(run_id)


def signal_buffer(run_id: str, header: RunHeader) -> str:
    """Return the id of a root run's signals, which a later run with the same id does not share."""
    return digest(origin_of(run_id, header))


def once_prefix(buffer: str) -> str:
    """Return where a root run, its children and its retries note their calls of `once` tools."""
    return f"once/{buffer}/"


def is_running(header: RunHeader) -> bool:
    return header["status"] == "running"


def is_blocked(header: RunHeader) -> bool:
    return header["status"] == "blocked"


def is_due(reason: WakeReason, now: float, header: RunHeader) -> bool:
    """Return whether a run is paused, or is yet to begin, and has this reason to go on."""
    is_waiting = header["status"] == "paused" or (
        header["status"] == "queued" and "queue" not in header
    )
    return is_waiting and has_come(header.get("wake", {}).get(reason, math.inf), now)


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
        """Return the result, with its output as JSON data.

        A blocked run counts as failed, and any other run that has no outcome yet as paused.
        """
        header, totals = self.header, UsageTotals.of(self.records.values())
        end, span = header.get("end", {}), self.records.get(TRACE_RECORD)
        questions = questions_in(self.records.values()) if header["status"] == "paused" else []
        status: Literal["completed", "failed", "paused"] = "paused"
        pending = [item for item in questions if item.id in header["pending"]]
        if is_blocked(header):
            end = end if "error" in end else {"error": header["blocked"]["error"]}
            status = "failed"
        elif pending:
            end = {}  # a run that is undoing has an outcome already
        elif "end" in header:
            status = "failed" if "error" in end else "completed"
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
            pending=pending,
            waiting_for=public_waits(waits_in(header)),
            trace_id=span["parent"].split("-")[1] if span else None,
        )
