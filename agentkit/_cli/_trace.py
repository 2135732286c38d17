"""The `agentkit trace` command."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from agentkit import NotFound, TracedRun, TracedSpan, TraceStore, UsageError, format_trace
from agentkit._cli import _options as option
from agentkit._cli._page import render_page
from agentkit._cli._terminal import format_time, print_json, print_note, print_result, print_table


def trace(
    id: Annotated[
        str | None,
        typer.Argument(
            metavar="ID",
            help="The trace to show: a run id, the first digits of a trace id, or `last`.",
        ),
    ] = None,
    traces: Annotated[
        Path,
        typer.Option(metavar="FILE", envvar="AGENTKIT_TRACES", help="Read traces from this file."),
    ] = Path("traces.db"),
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write the trace to this HTML file. Without an ID, write the last trace.",
        ),
    ] = None,
    status: Annotated[
        str | None, typer.Option(help="List only the runs that have this status.")
    ] = None,
    agent: option.Agent = None,
    limit: option.Limit = 20,
    prune: Annotated[
        str | None, typer.Option(metavar="AGE", help="Erase traces older than this, such as 30d.")
    ] = None,
    as_json: option.Json = False,
) -> None:
    """List traced runs, or show one trace as a tree or as an HTML page."""
    if not traces.is_file():
        raise UsageError(f"There is no file {traces}. Record some runs with --traces {traces}.")
    store = TraceStore(traces)
    if prune is not None:
        if id or html or status or agent:
            raise UsageError(
                "--prune selects traces only by age. Leave out the ID, filters and --html."
            )
        print_result(f"Erased {store.prune(older_than=option.parse_age(prune)):,} trace(s).")
        return
    if id is None and html is None:
        _print_runs(store.runs(status=status, agent=agent, limit=limit or None), as_json)
        return
    if id is None or id == "last":
        if not (newest := store.runs(status=status, agent=agent, limit=1)):
            raise NotFound(
                f"There is no matching run in {traces}. Use `agentkit trace` to list its runs."
            )
        id = newest[0].trace_id
    spans = store.trace(id)
    if html is not None:
        if html.exists() and html.samefile(traces):
            raise UsageError(
                f"{html} holds the traces, and --html would overwrite it. Name another file."
            )
        try:
            html.write_text(render_page(spans), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {html}: {error.strerror}.") from None
        print_note(f"Wrote {len(spans):,} span(s) to {html}.")
    elif as_json:
        for span in spans:
            print_json(_fields_of(span) | {"status": span.status})
    else:
        print_result(format_trace(spans))


def _fields_of(record: TracedRun | TracedSpan) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _print_runs(runs: list[TracedRun], as_json: bool) -> None:
    if as_json:
        for run in runs:
            print_json(_fields_of(run))
        return
    print_table(
        ("RUN", "STATUS", "AGENT", "STARTED", "SECONDS", "TOKENS", "USD", "CONFIG"),
        (
            (
                run.run_id,
                run.status,
                run.agent,
                format_time(run.started_at),
                f"{run.duration:.3f}",
                run.tokens,
                f"{run.usd:.6f}",
                run.snapshot_id,
            )
            for run in runs
        ),
    )
