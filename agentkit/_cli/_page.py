"""Renders a trace as a self-contained HTML page.

`page.js` and `page.css` are built from `frontend/`, where the web console has the same viewer.
"""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from string import Template

from agentkit import TracedSpan
from agentkit._cli._terminal import strict_json
from agentkit._tracing._step_tree import tree_of_spans


def render_page(spans: Sequence[TracedSpan]) -> str:
    """Return the HTML page for the spans of one trace.

    The spans are embedded as data, which the page's script shows as text. The page's content
    security policy lets no other script run.
    """
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    data = strict_json(tree_of_spans(spans))
    return Template(page).substitute(
        style=style,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),
    )
