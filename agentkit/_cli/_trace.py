"""`agentkit trace`."""

from pathlib import Path
from typing import Annotated

import typer

from agentkit import NotFound, TracedRun, TraceStore, UsageError, format_trace
from agentkit._cli import _options as option
from agentkit._cli._page import render_page
from agentkit._cli._terminal import moment, note, say, say_json, table


def trace(
    id: Annotated[
        str | None,
        typer.Argument(metavar="ID", help="A run's id, a trace's first digits, or `last`."),
    ] = None,
    traces: Annotated[
        Path, typer.Option(metavar="FILE", envvar="AGENTKIT_TRACES", help="The file of traces.")
    ] = Path("traces.db"),
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the trace, or the last, as a page.")
    ] = None,
    status: Annotated[str | None, typer.Option(help="Only runs of this status.")] = None,
    agent: option.Agent = None,
    limit: option.Limit = 20,
    prune: Annotated[
        str | None, typer.Option(metavar="AGE", help="Erase traces older than this, such as 30d.")
    ] = None,
    as_json: option.Json = False,
) -> None:
    """List traced runs, or show one trace as a tree or as a page."""
    if not traces.is_file():
        raise UsageError(f"There is no file {traces}. Record some runs with --traces {traces}.")
    store = TraceStore(traces)
    if prune is not None:
        if id or html or status or agent:
            raise UsageError("--prune goes by age alone, so it takes no ID, filter or --html.")
        say(f"Erased {store.prune(older_than=option.age(prune)):,} trace(s).")
        return
    if id is None and html is None:
        _list(store.runs(status=status, agent=agent, limit=limit or None), as_json)
        return
    if id is None or id == "last":
        if not (newest := store.runs(status=status, agent=agent, limit=1)):
            raise NotFound(f"There is no such run in {traces}.")
        id = newest[0].trace_id
    spans = store.trace(id)
    if html is not None:
        if html.exists() and html.samefile(traces):
            raise UsageError(f"--html names the page to write, and {html} holds the traces.")
        try:
            html.write_text(render_page(spans), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {html}: {error.strerror}.") from None
        note(f"Wrote {len(spans):,} span(s) to {html}.")
    elif as_json:
        for span in spans:
            say_json({name: getattr(span, name) for name in (*span.__slots__, "status")})
    else:
        say(format_trace(spans))


def _list(runs: list[TracedRun], as_json: bool) -> None:
    if as_json:
        for run in runs:
            say_json({name: getattr(run, name) for name in run.__slots__})
        return
    table(
        ("RUN", "STATUS", "AGENT", "STARTED", "SECONDS", "TOKENS", "USD", "CONFIG"),
        (
            (
                *(run.run_id, run.status, run.agent, moment(run.started_at)),
                *(f"{run.duration:.3f}", run.tokens, f"{run.usd:.6f}", run.snapshot_id),
            )
            for run in runs
        ),
    )
