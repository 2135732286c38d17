"""Converts spans to the data that the trace viewer draws."""

from collections.abc import Sequence

from agentkit._tracing._spans import TracedSpan
from agentkit._values._steps import StepRow, StepTree


def tree_of_spans(spans: Sequence[TracedSpan]) -> StepTree:
    """Convert the spans of one trace, which are in the order in which they began."""
    origin = spans[0].started_at
    rows = [
        StepRow(
            id=span.span_id,
            parent=span.parent_id,
            name=span.name,
            start=span.started_at - origin,
            duration=span.duration,
            status=span.status,
            error=span.error,
            tokens=span.tokens,
            usd=span.usd,
            attributes={key: str(value) for key, value in span.attributes.items()},
            events=[
                (event["name"], {key: str(value) for key, value in event["attributes"].items()})
                for event in span.events
            ],
            links=span.links,
        )
        for span in spans
    ]
    return StepTree(id=spans[0].trace_id, origin=origin, source="trace", spans=rows)


def spans_of_run(spans: Sequence[TracedSpan], run_id: str) -> list[TracedSpan]:
    """Keep one run's spans and those below them. A trace can hold other users' runs too."""
    kept: dict[str | None, TracedSpan] = {}
    for span in spans:
        is_own = span.attributes.get("agentkit.run.id") == run_id
        is_other_root = span.attributes.get("agentkit.run.root", run_id) != run_id and (
            span.attributes["agentkit.run.root"] == span.attributes.get("agentkit.run.id")
        )
        if is_own or (span.parent_id in kept and not is_other_root):
            kept[span.span_id] = span
    return [*kept.values()]
