"""A trace as a tree of plain text."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from agentkit._tracing._spans import TracedSpan, from_sdk

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

# What moves the cursor, begins an escape sequence, reorders a line, or cannot be encoded.
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep: str = "") -> str:
    """`text` with control characters, except those in `keep`, spelled out as `\\x1b` is."""
    return _CONTROL.sub(lambda found: c if (c := found[0]) in keep else ascii(c)[1:-1], text)


def format_trace(spans: "Iterable[TracedSpan | ReadableSpan]") -> str:
    """A line for each span, with its time, tokens and cost, and under it its reason and error.

    The spans may be of several traces, in any order. One whose parent is missing is a root.
    """
    plain = [span if isinstance(span, TracedSpan) else from_sdk(span) for span in spans]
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
        # An error is told once, where it began, and not by each span that it passed through.
        inherited = any(child.error == span.error for child in below)
        for note in (span.attributes.get("agentkit.reason"), None if inherited else span.error):
            if note:
                lines.append(f"{indent}{'│' if below else ' '}    {note}")
        for place, child in enumerate(reversed(below)):
            fork, rail = ("├─ ", "│  ") if place else ("└─ ", "   ")
            stack.append((child, indent + fork, indent + rail))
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
