"""Renders a trace as a self-contained HTML page."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from string import Template

from agentkit import TracedSpan
from agentkit._cli._terminal import strict_json


def render_page(spans: Sequence[TracedSpan]) -> str:
    """Return the HTML page for the spans of one trace.

    The spans are embedded as data, which the page's script shows as text. The page's content
    security policy lets no other script run.
    """
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    origin = spans[0].started_at
    rows = [
        {
            "id": span.span_id,
            "parent": span.parent_id,
            "name": span.name,
            "start": span.started_at - origin,
            "duration": span.duration,
            "status": span.status,
            "error": span.error,
            "tokens": span.tokens,
            "usd": span.usd,
            "attributes": {key: str(value) for key, value in span.attributes.items()},
            "events": [
                [event["name"], {key: str(value) for key, value in event["attributes"].items()}]
                for event in span.events
            ],
            "links": span.links,
        }
        for span in spans
    ]
    data = strict_json({"id": spans[0].trace_id, "origin": origin, "spans": rows})
    return Template(page).substitute(
        style=style,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),
    )
