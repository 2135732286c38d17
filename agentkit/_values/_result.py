"""The result of a run, and the record of its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import RunPaused
from agentkit._values._json import load_dataclass, to_data
from agentkit._values._pending import Pending, load_pending
from agentkit._values._trust import Trust
from agentkit._values._usage import Usage
from agentkit._values._waits import Wait

T = TypeVar("T", default=Any)
_JSON_FIELDS = ("status", "agent", "run_id", "session_id", "steps", "duration", "trust", "trace_id")


@dataclass(slots=True)
class CallRecord:
    """A tool call that a run made or tried to make. `Result.calls` lists them.

    Attributes:
        tool: The tool's name.
        arguments: The arguments that the call ran with, or was refused with, as JSON data.
        status: How the call ended. A `denied` call never began. An `unknown` call began, and may
            or may not have had its effect.
        agent: The name of the agent that made the call.
        idempotent: Whether the tool is safe to run again.
        output: What the tool returned, as JSON data.
        error: The error's message, if the call did not complete.
        edited_arguments: The arguments that an approver gave, if they are not those that were
            asked for. Middleware may have changed them further.
        retries: The error of each attempt after which the tool's `retry` tried again.
        reconciled: What the tool's `reconcile` last found: the call was `executed` or
            `not executed`, or the function `failed`. It is None if it was not asked.
        undo: None unless the tool has an `undo` and the call may have taken effect. It is
            `available` until the call is undone, and then `done`. If the undo `failed` or its
            outcome is `unknown`, a person is asked. It is `skipped` if the call turned out to
            have had no effect, or a person said to leave it.
        rejected: Whether the call was `denied` because an approver said no, and not by a policy.
    """

    tool: str
    arguments: dict[str, Any]
    status: Literal["completed", "failed", "denied", "unknown"]
    agent: str
    idempotent: bool = False
    output: Any = None
    error: str | None = None
    edited_arguments: dict[str, Any] | None = None
    retries: Sequence[str] = field(default_factory=list)
    reconciled: Literal["executed", "not executed", "failed"] | None = None
    undo: Literal["available", "unknown", "failed", "done", "skipped"] | None = None
    rejected: bool = False

    @property
    def in_doubt(self) -> bool:
        """Whether it is unknown if the call had its effect, and it is not safe to repeat."""
        return self.status == "unknown" and not self.idempotent


def had_effect(call: CallRecord) -> bool:
    """Return whether starting the task again could repeat an effect of this call.

    Args:
        call: One of a result's `calls`.

    Returns:
        True if the call began and its tool is not idempotent, even if the call failed.
    """
    return call.status != "denied" and not call.idempotent


@dataclass(slots=True, kw_only=True)
class Result(Generic[T]):
    """The outcome of a run or a delegation. Its totals include the work that it delegated.

    Attributes:
        status: Whether the run completed, failed, or paused to wait for something.
        output: The agent's answer. After a failure, it is what the agent had so far, or None.
        agent: The name of the agent that did the work. For an orchestrator or a coordinator, this
            is the agent that it chose.
        run_id: The id with which to inspect, resume or cancel the run.
        session_id: The session that the run belongs to, if it has one.
        error: Why the run failed, or None.
        usage: The tokens and money that were spent.
        steps: The number of model calls.
        calls: The tool calls that were made.
        duration: The seconds that the work took.
        trust: The lowest trust of anything that the run has read.
        pending: The items that a paused run waits for.
        trace_id: The id of the run's OpenTelemetry trace, if it was traced.
        waiting_for: Everything that a paused run waits for: people, timers and signals.
    """

    status: Literal["completed", "failed", "paused"]
    output: T
    agent: str
    run_id: str
    session_id: str | None = None
    error: Exception | None = None
    usage: Usage = field(default_factory=Usage)
    steps: int = 0
    calls: Sequence[CallRecord] = ()
    duration: float = 0.0
    trust: Trust = "trusted"
    pending: Sequence[Pending] = ()
    trace_id: str | None = None
    waiting_for: Sequence[Wait] = ()

    @property
    def ok(self) -> bool:
        """Whether the run completed."""
        return self.status == "completed"

    @property
    def tools_used(self) -> list[str]:
        """The names of the tools that began, once each, in order of first use."""
        return list(dict.fromkeys(call.tool for call in self.calls if call.status != "denied"))

    def unwrap(self) -> T:
        """Return the output of a completed run.

        Raises:
            RunPaused: The run is paused.
            Exception: The run failed with this error.
        """
        if self.error is not None:
            raise self.error
        if self.status == "paused":
            waits = "; ".join(f"{item.id} ({item.reason})" for item in self.pending)
            if self.pending:
                raise RunPaused(f"Run {self.run_id!r} waits for a person: {waits}")
            raise RunPaused(
                f"Run {self.run_id!r} waits for a timer or a signal. "
                "Use `await runtime.wait(run_id)` to get its result."
            )
        return self.output

    def to_data(self) -> dict[str, Any]:
        """Return the result as JSON data."""
        return {
            **{name: getattr(self, name) for name in _JSON_FIELDS},
            "output": to_data(self.output),
            "error": None if self.error is None else dump_error(self.error),
            "usage": to_data(self.usage),
            "calls": [to_data(call) for call in self.calls],
            "pending": to_data(self.pending),
            "waiting_for": to_data(self.waiting_for),
        }

    @staticmethod
    def from_data(data: dict[str, Any]) -> "Result[Any]":
        """Rebuild a result from JSON data.

        Args:
            data: What `to_data` returned.

        Returns:
            The result. Its output is JSON data, even if the original had a type of its own.
        """
        return Result(
            **{name: data[name] for name in _JSON_FIELDS},
            output=data["output"],
            error=data["error"] and load_error(data["error"]),
            usage=load_dataclass(Usage, data["usage"]),
            calls=[load_dataclass(CallRecord, call) for call in data["calls"]],
            pending=[load_pending(item) for item in data["pending"]],
            waiting_for=[Wait(**wait) for wait in data.get("waiting_for", ())],
        )


def failed_result(agent: str, run_id: str, error: Exception) -> Result[Any]:
    """Return the result of a run about which nothing is known but its error."""
    return Result(status="failed", output=None, error=error, agent=agent, run_id=run_id)
