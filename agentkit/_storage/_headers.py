"""A run's header: the stored value that says what the run is and what state it is in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

from agentkit._storage._records import Record, UsageTotals
from agentkit._values._error_codec import load_error
from agentkit._values._pending import Pending
from agentkit._values._result import Result
from agentkit._values._task import Task
from agentkit._values._trust import Trust

RunStatus = Literal["running", "paused", "completed", "failed", "cancelled"]
FINAL_STATUSES = frozenset({"completed", "failed", "cancelled"})
TRACE_RECORD = "/trace"
"""The key of the record that holds the first attempt's span, which later attempts continue."""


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
    has_objects: NotRequired[bool]
    """Such a run was given `deps` or a model object, which only its own process has."""
    remote: NotRequired[bool]
    """The agent is a stand-in from `Runtime.remote`."""
    pending: NotRequired[list[str]]
    """The ids of the items that a paused run waits for."""
    end: NotRequired[Record]
    """The outcome of a finished run."""
    placeholder: NotRequired[bool]
    """The run was cancelled before this store knew of it, so that it can never begin."""


@dataclass(slots=True, kw_only=True)
class RunInfo:
    """A stored run. One that is `running` may have lost its process: see `Runtime.recover`.

    Attributes:
        run_id: The run's id.
        agent: The name of the agent that the run was started on.
        status: The run's stored status.
        task: The task that the run was given.
        user_id: The user that the run is for.
        tenant_id: The tenant that the run is for.
        session_id: The session that the run belongs to.
        started_at: When the run began, in seconds since the epoch.
        updated_at: When its stored state last changed, in seconds since the epoch.
    """

    run_id: str
    agent: str
    status: RunStatus
    task: Task[Any]
    user_id: str | None
    tenant_id: str | None
    session_id: str | None
    parent_id: str | None
    """The run that started this one, by calling a remote agent or awarding a task."""
    started_at: float
    updated_at: float
    result: Result[Any] | None = None
    """The result, or an unfinished run's totals so far. Only `Runtime.inspect` sets it."""
    questions: Sequence[Pending] = ()
    """Everything that people were asked, with their decisions. Only `Runtime.inspect` sets it."""


def run_info(run_id: str, header: RunHeader) -> RunInfo:
    config = header["terms"]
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
    )


def is_header(value: Any) -> bool:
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
            trace_id=span["parent"].split("-")[1] if span else None,
        )
