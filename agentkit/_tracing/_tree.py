"""Formats a trace as a tree of plain text."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from agentkit._tracing._spans import TracedSpan, from_sdk_span

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

# These characters move the cursor, begin an escape sequence, reorder a line or cannot be encoded.
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep: str = "") -> str:
    """Make untrusted text safe to show in a terminal.

    Args:
        text: The text.
        keep: The control characters to leave as they are, such as a newline.

    Returns:
        The text, with each other control character written as an escape such as `\\x1b`.
    """

    def escape(match: re.Match[str]) -> str:
        return match[0] if match[0] in keep else ascii(match[0])[1:-1]

    return _CONTROL.sub(escape, text)


def format_trace(spans: "Iterable[TracedSpan | ReadableSpan]") -> str:
    """Format spans as a tree of plain text.

    Args:
        spans: Spans from `TraceStore.trace` or from the OpenTelemetry SDK. They may belong to
            several traces, and be in any order. A span whose parent is missing is shown as a root.

    Returns:
        A line for each span with its duration, tokens and cost, followed by its reason and error.
    """
    plain = [span if isinstance(span, TracedSpan) else from_sdk_span(span) for span in spans]
    known = {span.span_id for span in plain}
    children: defaultdict[str | None, list[TracedSpan]] = defaultdict(list)
    for span in sorted(plain, key=lambda span: span.started_at):
        children[span.parent_id if span.parent_id in known else None].append(span)

    lines = []
    stack = [(span, "", "") for span in reversed(children[None])]
    while stack:
        span, branch, indent = stack.pop()
        below = children.pop(span.span_id, [])
        lines.append(branch + _summary(span))
        # An error is shown only at the span where it began, not at each one that it passed through.
        inherited = any(child.error == span.error for child in below)
        for note in (span.attributes.get("agentkit.reason"), None if inherited else span.error):
            if note:
                lines.append(f"{indent}{'│' if below else ' '}    {note}")
        for child in reversed(below):
            marker, padding = ("└─ ", "   ") if child is below[-1] else ("├─ ", "│  ")
            stack.append((child, indent + marker, indent + padding))
    return "\n".join(map(printable, lines))


def _summary(span: TracedSpan) -> str:
    parts = [span.name]
    if (seconds := span.duration) is not None:
        parts.append(f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s")
    if span.tokens:
        parts.append(f"{span.tokens:,} tokens")
    if span.usd:
        parts.append(f"${span.usd:.6f}")
    if span.status != "completed":
        parts.append(f"[{span.status}]")
    return "  ".join(parts)
