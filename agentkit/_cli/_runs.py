"""The `agentkit runs` commands, which work on stored runs."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from agentkit import CallRecord, RunInfo, RunStatus, Runtime, Trust, UsageError, WaitKind
from agentkit._cli import _answers, _checking, _restoring, _retrying
from agentkit._cli import _options as option
from agentkit._cli._opening import require_store, with_runtime
from agentkit._cli._paging import print_page
from agentkit._cli._process import CommandProcess
from agentkit._cli._program import load_program
from agentkit._cli._results import (
    describe_decision,
    describe_pending,
    describe_wait,
    error_data,
    report_result,
    result_data,
)
from agentkit._cli._shutdown import GracefulShutdown
from agentkit._cli._terminal import (
    as_text,
    format_error,
    format_time,
    print_json,
    print_note,
    print_result,
    print_table,
    shorten,
)
from agentkit.plugin import to_data

runs = typer.Typer(help="Work on the runs in a store: list, answer, check, retry and more.")

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]


@runs.command("list")
def list_runs(
    status: Annotated[
        RunStatus | None, typer.Option(help="List only the runs that have this status.")
    ] = None,
    agent: option.Agent = None,
    user: option.UserFilter = None,
    tenant: option.TenantFilter = None,
    session: Annotated[
        str | None, typer.Option(metavar="ID", help="List only the runs of this session.")
    ] = None,
    waiting_for: Annotated[
        WaitKind | None, typer.Option(help="List only the paused runs that wait for this.")
    ] = None,
    roots_only: Annotated[bool, typer.Option("--roots-only", help="Leave out child runs.")] = False,
    limit: option.Limit = 20,
    after: Annotated[
        str | None, typer.Option(metavar="RUN", help="Begin the page after this run.")
    ] = None,
    store: option.Store = None,
    as_json: option.Json = False,
) -> None:
    """List runs, newest first."""
    print_page(
        store,
        lambda runtime, count: runtime.runs(
            status=status,
            agent=agent,
            user_id=user,
            tenant_id=tenant,
            session_id=session,
            waiting_for=waiting_for,
            roots_only=roots_only,
            limit=count,
            after=after,
        ),
        limit=limit,
        noun="runs",
        header=("RUN", "STATUS", "AGENT", "STARTED", "TASK"),
        row=_run_row,
        data=_run_data if as_json else None,
    )


@runs.command()
def show(run_id: RunId, store: option.Store = None, as_json: option.Json = False) -> None:
    """Show a run: its task, what it waits for, its tool calls, questions, signals and result."""
    run = with_runtime(store, lambda runtime: runtime.inspect(run_id))
    result = run.result
    assert result is not None
    if as_json:
        details = {"calls": to_data(result.calls), "questions": to_data(run.questions)}
        details["signals"] = list(run.signals)
        print_json(result_data(result) | _run_data(run) | details)
        return
    done_by = f" (done by {result.agent})" if result.agent != run.agent else ""
    is_undo_stuck = run.status == "undoing" and str(run.error) != str(result.error or run.error)
    answered = {item.id for item in run.questions if item.decision is not None}
    waits = [
        f"a resume, since item {wait.name} has been answered"
        if wait.kind == "person" and wait.name in answered
        else describe_wait(wait)
        for wait in run.waiting_for
    ]
    rows = [
        ("status", run.status),
        *(("waits for", wait) for wait in waits),
        ("agent", run.agent + done_by),
        ("version", run.version),
        ("retry of", run.retry_of),
        ("retried as", run.retried_as),
        ("restored", "its new calls count as in doubt" if run.after_restore else None),
        ("queue", run.queue),
        ("task", run.task.prompt),
        ("data", run.task.data or None),
        ("user", run.user_id),
        ("tenant", run.tenant_id),
        ("session", run.session_id),
        ("parent", run.parent_id),
        ("trace", result.trace_id),
        ("started", format_time(run.started_at)),
        ("took", f"{result.duration:.2f} s"),
        ("spent", f"{result.usage.total_tokens:,} tokens, ${result.usage.usd:.6f}"),
        *(row for call in result.calls for row in _call_rows(call)),
        *(
            ("item", f"{item.id} {describe_decision(item)}: {describe_pending(item)}")
            for item in run.questions
        ),
        *(("signal", _describe_signal(sent)) for sent in run.signals),
        ("output", result.output),
        ("error", result.error and format_error(result.error)),
        ("blocked", format_error(run.error) if run.error and is_undo_stuck else None),
    ]
    print_table(
        ("run", run.run_id), ((k, as_text(value)) for k, value in rows if value is not None)
    )


runs.command()(_answers.pending)
runs.command()(_answers.approve)
runs.command()(_answers.reject)
runs.command()(_answers.resolve)
runs.command()(_checking.check)
runs.command()(_retrying.retry)
runs.command()(_restoring.clear)


@runs.command()
def signal(
    run_id: RunId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that the run waits for.")],
    payload: Annotated[
        str, typer.Argument(metavar="[PAYLOAD]", help="The payload, as JSON.")
    ] = "null",
    key: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Ignore the signal if the run has had one with this key."),
    ] = None,
    trust: Annotated[Trust, typer.Option(help="How far the payload can be trusted.")] = "trusted",
    store: option.Store = None,
) -> None:
    """Send a signal to a run. It is stored, so the run need not be waiting for it yet."""
    value = option.parse_json(payload, "PAYLOAD")

    async def send(runtime: Runtime) -> list[str | None]:
        waits = (await runtime.inspect(run_id)).waiting_for
        await runtime.signal(run_id, name, value, key=key, trust=trust)
        return [wait.name for wait in waits if wait.kind == "signal"]

    awaited = with_runtime(store, send)
    print_result(f"Sent the signal {name!r} to {run_id}.")
    if awaited and name not in awaited:
        names = " and ".join(map(repr, dict.fromkeys(awaited)))
        print_note(f"warning: The run is waiting for {names}, so this signal stays in its buffer.")


@runs.command()
def resume(
    target: Annotated[
        str, typer.Argument(metavar="FILE.py", help="The file that defines the run's agent.")
    ],
    run_id: RunId,
    store: option.Store = None,
    bus: option.Bus = None,
    traces: option.Traces = None,
    grace: option.Grace = 2,
    as_json: option.Json = False,
) -> None:
    """Continue a paused, blocked or interrupted run."""
    with CommandProcess(results_only=as_json) as process:
        program = load_program(target, store=store, bus=bus, traces=traces)
        runtime = require_store(program.runtime)

        async def work(_: GracefulShutdown) -> int:
            await program.start()
            # Interrupting a direct call of `resume` would cancel the run permanently.
            handle = await runtime.submit_resume(run_id, stream=False)
            return report_result(await handle.result(), runtime, as_json=as_json)

        def report_stopped() -> None:
            print_note("The run was interrupted. Run the same command to continue it.")

        process.run(runtime, work, grace=grace, on_stopped=report_stopped)


@runs.command()
def cancel(run_id: RunId, store: option.Store = None) -> None:
    """Cancel a run permanently, even if another process is running it."""
    if not with_runtime(store, lambda runtime: runtime.cancel(run_id)):
        raise UsageError(f"Run {run_id!r} is already over, so it cannot be cancelled.")
    print_result(f"Cancelled {run_id}.")


@runs.command()
def prune(
    older_than: Annotated[
        str,
        typer.Option(
            metavar="AGE",
            help="Erase the runs that ended longer ago than this, such as 12h or 30d.",
        ),
    ],
    sessions: Annotated[
        bool,
        typer.Option("--sessions", help="Also erase the sessions and boards that are that idle."),
    ] = False,
    store: option.Store = None,
) -> None:
    """Erase finished runs. Memory, beliefs and the record of usage are kept."""
    seconds = option.parse_age(older_than)
    count = with_runtime(
        store, lambda runtime: runtime.prune(older_than=seconds, sessions=sessions)
    )
    print_result(f"Erased {count:,} run(s).")


def _run_row(run: RunInfo) -> tuple[str, ...]:
    return run.run_id, run.status, run.agent, format_time(run.started_at), shorten(run.task.prompt)


def _run_data(run: RunInfo) -> dict[str, Any]:
    names = ("run_id", "status", "agent", "user_id", "tenant_id", "session_id", "parent_id")
    return {name: getattr(run, name) for name in names} | {
        "started_at": run.started_at,
        "updated_at": run.updated_at,
        "task": run.task.to_data(),
        "waiting_for": to_data(run.waiting_for),
        "error": run.error and error_data(run.error),
        "version": run.version,
        "queue": run.queue,
        "retry_of": run.retry_of,
        "retried_as": run.retried_as,
        "after_restore": run.after_restore,
    }


def _call_rows(call: CallRecord) -> list[tuple[str, str | None]]:
    return [
        ("call", f"{call.status}: {call.tool} {as_text(call.arguments)}"),
        *(("  retried", f"after {shorten(error, 200)}") for error in call.retries),
        ("  reconciled", call.reconciled),
        ("  undo", call.undo),
    ]


def _describe_signal(sent: Mapping[str, Any]) -> str:
    state = "consumed" if sent["consumed"] else "buffered"
    return f"{state}: {sent['name']} {shorten(sent['payload'], 200)} at {format_time(sent['at'])}"
