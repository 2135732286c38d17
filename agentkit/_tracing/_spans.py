"""Spans and runs as plain values, in the form that the trace store keeps and returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.id_generator import IdGenerator


@dataclass(frozen=True, slots=True, kw_only=True)
class TracedSpan:
    """One span of a trace.

    Attributes:
        trace_id: The id of its trace, in hex.
        span_id: Its own id, in hex.
        parent_id: The id of its parent span, or None if it is the root.
        name: Its name, such as `execute_tool pay`.
        started_at: When it began, in seconds since the epoch.
        duration: The seconds it took, or None if it is still running or its process was killed.
        error: The type and the message of its error, or None if it did not fail.
        attributes: Its OpenTelemetry attributes.
        events: Its events. Each has `name`, `at` and `attributes`.
        links: The ids of the traces that caused this one.
    """

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    started_at: float
    duration: float | None
    error: str | None
    attributes: Mapping[str, Any]
    events: Sequence[Mapping[str, Any]] = ()
    links: Sequence[str] = ()

    @property
    def status(self) -> str:
        """One of `completed`, `failed`, `paused`, `cancelled`, `interrupted` and `unfinished`."""
        if self.duration is None:
            return "unfinished"
        status = self.attributes.get("agentkit.status")
        if status == "running" or (status is None and self.attributes.get("agentkit.interrupted")):
            return "interrupted"
        return str(status or ("completed" if self.error is None else "failed"))

    @property
    def tokens(self) -> int:
        """The tokens of a model call, or the total of an agent and its delegates."""
        prefix = "agentkit.total" if self._has_totals else "gen_ai.usage"
        counts = (self.attributes.get(f"{prefix}.{side}_tokens") for side in ("input", "output"))
        return sum(count for count in counts if isinstance(count, int))

    @property
    def usd(self) -> float:
        """The cost in US dollars of a model call, or the total of an agent and its delegates."""
        key = "agentkit.total.cost_usd" if self._has_totals else "agentkit.cost_usd"
        return float(self.attributes.get(key, 0))

    @property
    def _has_totals(self) -> bool:
        return "agentkit.total.cost_usd" in self.attributes


@dataclass(frozen=True, slots=True, kw_only=True)
class TracedRun:
    """A summary of one run, over all the times that it was started or resumed.

    Attributes:
        run_id: The run's id.
        trace_id: The id of its trace, in hex.
        agent: The name of its agent.
        status: The `TracedSpan.status` of its latest attempt.
        started_at: When it first began, in seconds since the epoch.
        duration: The seconds that it ran, without the time for which it was paused.
        tokens: The tokens that it used.
        usd: Its cost in US dollars.
        snapshot_id: The hash of the agent's configuration, or the id that its author gave it.
        error: The error of its latest attempt, or None.
    """

    run_id: str
    trace_id: str
    agent: str
    status: str
    started_at: float
    duration: float
    tokens: int
    usd: float
    snapshot_id: str | None
    error: str | None


def from_sdk_span(span: "ReadableSpan") -> TracedSpan:
    """Copy a span of the OpenTelemetry SDK, which may still be open."""
    assert span.context is not None
    start, end, attributes = span.start_time or 0, span.end_time, dict(span.attributes or {})
    error = None
    if not span.status.is_ok:
        parts = (attributes.get("error.type"), span.status.description)
        error = ": ".join(str(part) for part in parts if part) or "error"
    return TracedSpan(
        trace_id=f"{span.context.trace_id:032x}",
        span_id=f"{span.context.span_id:016x}",
        parent_id=None if span.parent is None else f"{span.parent.span_id:016x}",
        name=span.name,
        started_at=start / 1e9,
        duration=None if end is None else (end - start) / 1e9,
        error=error,
        attributes=attributes,
        events=[
            {"name": e.name, "at": e.timestamp / 1e9, "attributes": dict(e.attributes or {})}
            for e in span.events
        ],
        links=[f"{link.context.trace_id:032x}" for link in span.links],
    )


def summarize_run(attempts: Sequence[TracedSpan]) -> TracedRun:
    """Summarize a run from the root spans of its attempts, oldest first.

    Each attempt's totals include what earlier attempts spent, so the largest is the run's total.
    """
    first, last = attempts[0], attempts[-1]
    return TracedRun(
        run_id=first.attributes["agentkit.run.id"],
        trace_id=first.trace_id,
        agent=first.attributes["gen_ai.agent.name"],
        status=last.status,
        started_at=first.started_at,
        duration=sum(attempt.duration or 0 for attempt in attempts),
        tokens=max(attempt.tokens for attempt in attempts),
        usd=max(attempt.usd for attempt in attempts),
        snapshot_id=last.attributes.get("agentkit.agent.snapshot_id"),
        error=last.error,
    )


def unseeded_id_generator() -> "IdGenerator":
    """Return a generator of span and trace ids that does not use the `random` module.

    The SDK's own does, so every process that calls `random.seed` would repeat the same ids.
    """
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

    class UnseededIdGenerator(RandomIdGenerator):
        def generate_span_id(self) -> int:
            return int.from_bytes(os.urandom(8)) or 1

        def generate_trace_id(self) -> int:
            return int.from_bytes(os.urandom(16)) or 1

    return UnseededIdGenerator()
