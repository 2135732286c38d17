"""How a run ended."""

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

T = TypeVar("T", default=Any)
_PLAIN = ("status", "agent", "run_id", "session_id", "steps", "duration", "trust", "trace_id")


@dataclass(slots=True)
class CallRecord:
    """A tool call of a run. `arguments` and `output` are JSON data.

    A `denied` call never began. An `unknown` one began, and may have had its effect.
    """

    tool: str
    arguments: dict[str, Any]
    status: Literal["completed", "failed", "denied", "unknown"]
    agent: str
    idempotent: bool = False
    output: Any = None
    error: str | None = None
    edited_arguments: dict[str, Any] | None = None
    """The arguments that the call ran with, if an approver changed them."""

    @property
    def in_doubt(self) -> bool:
        """Whether doing the work again could repeat an effect that nobody can see."""
        return self.status == "unknown" and not self.idempotent


def had_effect(call: CallRecord) -> bool:
    """Whether another agent that starts the task afresh could repeat what this call did."""
    return call.status != "denied" and not call.idempotent


@dataclass(slots=True, kw_only=True)
class Result(Generic[T]):
    """The outcome of a run or a delegation. Its totals include all that it delegated."""

    status: Literal["completed", "failed", "paused"]
    output: T
    """On a failure, whatever the agent had so far, or else None."""
    agent: str
    """Who did the work: for an orchestrator or a coordinator, the agent that it chose."""
    run_id: str
    session_id: str | None = None
    error: Exception | None = None
    usage: Usage = field(default_factory=Usage)
    steps: int = 0
    """The number of model calls."""
    calls: Sequence[CallRecord] = ()
    duration: float = 0.0
    trust: Trust = "trusted"
    pending: Sequence[Pending] = ()
    trace_id: str | None = None

    @property
    def ok(self) -> bool:
        return self.status == "completed"

    @property
    def tools_used(self) -> list[str]:
        """The names of the tools that began, once each, in order of first use."""
        return list(dict.fromkeys(call.tool for call in self.calls if call.status != "denied"))

    def unwrap(self) -> T:
        """The output of a completed run. Otherwise it raises the error, or `RunPaused`."""
        if self.error is not None:
            raise self.error
        if self.status == "paused":
            waits = "; ".join(f"{item.id} ({item.reason})" for item in self.pending)
            raise RunPaused(f"Run {self.run_id!r} waits for a person: {waits}")
        return self.output

    def to_data(self) -> dict[str, Any]:
        """The result as JSON data."""
        return {
            **{name: getattr(self, name) for name in _PLAIN},
            "output": to_data(self.output),
            "error": self.error and dump_error(self.error),
            "usage": to_data(self.usage),
            "calls": [to_data(call) for call in self.calls],
            "pending": to_data(self.pending),
        }

    @staticmethod
    def from_data(data: dict[str, Any]) -> "Result[Any]":
        return Result(
            **{name: data[name] for name in _PLAIN},
            output=data["output"],
            error=data["error"] and load_error(data["error"]),
            usage=load_dataclass(Usage, data["usage"]),
            calls=[load_dataclass(CallRecord, call) for call in data["calls"]],
            pending=[load_pending(item) for item in data["pending"]],
        )
