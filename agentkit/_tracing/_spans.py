"""Spans and runs as plain values, which is how the trace store keeps and returns them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.id_generator import IdGenerator


@dataclass(frozen=True, slots=True, kw_only=True)
class TracedSpan:
    """One span. Ids are in hex, and times in seconds since the epoch."""

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    started_at: float
    duration: float | None
    """None if it has not ended: it is still running, or its process was killed."""
    error: str | None
    attributes: Mapping[str, Any]
    events: Sequence[Mapping[str, Any]] = ()
    """Each has `name`, `at` and `attributes`."""
    links: Sequence[str] = ()
    """The ids of the traces that caused this one."""

    @property
    def status(self) -> str:
        """`completed`, `failed`, `paused`, `cancelled`, `interrupted` or `unfinished`."""
        if self.duration is None:
            return "unfinished"
        said = self.attributes.get("agentkit.status")
        if said == "running" or (said is None and self.attributes.get("agentkit.interrupted")):
            return "interrupted"
        return str(said or ("completed" if self.error is None else "failed"))

    @property
    def tokens(self) -> int:
        """A model call's own, or an agent's total."""
        prefix = "agentkit.total" if self._has_totals else "gen_ai.usage"
        counts = (self.attributes.get(f"{prefix}.{side}_tokens") for side in ("input", "output"))
        return sum(count for count in counts if isinstance(count, int))

    @property
    def usd(self) -> float:
        """A model call's own cost, or an agent's total."""
        key = "agentkit.total.cost_usd" if self._has_totals else "agentkit.cost_usd"
        return float(self.attributes.get(key, 0))

    @property
    def _has_totals(self) -> bool:
        return "agentkit.total.cost_usd" in self.attributes


@dataclass(frozen=True, slots=True, kw_only=True)
class TracedRun:
    """A run over all its attempts. `duration` leaves out the time for which it was paused."""

    run_id: str
    trace_id: str
    agent: str
    status: str
    started_at: float
    duration: float
    tokens: int
    usd: float
    snapshot_id: str | None
    """The hash of the agent's configuration, or the id that its author gave it."""
    error: str | None


def from_sdk(span: "ReadableSpan") -> TracedSpan:
    assert span.context is not None
    start, end, attributes = span.start_time or 0, span.end_time, dict(span.attributes or {})
    error = None
    if not span.status.is_ok:
        words = (attributes.get("error.type"), span.status.description)
        error = ": ".join(str(word) for word in words if word) or "error"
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


def run_of(attempts: Sequence[TracedSpan]) -> TracedRun:
    """A replay counts again what earlier attempts spent, so the largest total is the whole."""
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


def unseeded_ids() -> "IdGenerator":
    """The SDK's ids come from `random`, so after `random.seed` each process would repeat them."""
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

    class Unseeded(RandomIdGenerator):
        def generate_span_id(self) -> int:
            return int.from_bytes(os.urandom(8)) or 1

        def generate_trace_id(self) -> int:
            return int.from_bytes(os.urandom(16)) or 1

    return Unseeded()
