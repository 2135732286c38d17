"""The `agentkit runs` commands, which work on stored runs and their pending items."""

import getpass
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Annotated, Any, Literal, TypeVar

import anyio
import typer

from agentkit import DataError, Pending, Result, RunInfo, Runtime, SQLiteStore, UsageError
from agentkit._cli import _options as option
from agentkit._cli._process import CommandProcess
from agentkit._cli._program import load_program, new_runtime
from agentkit._cli._results import describe_pending, report_result, result_data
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
from agentkit.plugin import from_json, to_data

T = TypeVar("T")
runs = typer.Typer(help="List, answer, resume, cancel and prune the runs in a store.")

Status = Literal["running", "paused", "completed", "failed", "cancelled"]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
Item = Annotated[str, typer.Argument(metavar="ITEM", help="An id from `agentkit runs pending`.")]
By = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Record this name as the one who decided. The default is your login."
    ),
]


@runs.command("list")
def list_runs(
    status: Annotated[
        Status | None, typer.Option(help="List only the runs that have this status.")
    ] = None,
    agent: option.Agent = None,
    limit: option.Limit = 20,
    store: option.Store = None,
    as_json: option.Json = False,
) -> None:
    """List runs, newest first."""
    found = _with_runtime(
        store, lambda runtime: runtime.runs(status=status, agent=agent, limit=limit or None)
    )
    if as_json:
        for run in found:
            print_json(_run_data(run))
        return
    print_table(
        ("RUN", "STATUS", "AGENT", "STARTED", "TASK"),
        (
            (r.run_id, r.status, r.agent, format_time(r.started_at), shorten(r.task.prompt))
            for r in found
        ),
    )


@runs.command()
def show(run_id: RunId, store: option.Store = None, as_json: option.Json = False) -> None:
    """Show a run: its task, result, tool calls and questions."""
    run = _with_runtime(store, lambda runtime: runtime.inspect(run_id))
    result = run.result
    assert result is not None
    if as_json:
        details = {"calls": to_data(result.calls), "questions": to_data(run.questions)}
        print_json(result_data(result) | _run_data(run) | details)
        return
    done_by = f" (done by {result.agent})" if result.agent != run.agent else ""
    rows = [
        ("status", run.status),
        ("agent", run.agent + done_by),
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
        *(("call", f"{c.status}: {c.tool} {as_text(c.arguments)}") for c in result.calls),
        *(
            ("item", f"{item.id} {_describe_decision(item)}: {describe_pending(item)}")
            for item in run.questions
        ),
        ("output", result.output),
        ("error", result.error and format_error(result.error)),
    ]
    print_table(
        ("run", run.run_id), ((k, as_text(value)) for k, value in rows if value is not None)
    )


@runs.command()
def pending(store: option.Store = None, as_json: option.Json = False) -> None:
    """List the approvals and questions that are waiting for a person, oldest first."""
    items = _with_runtime(store, lambda runtime: runtime.pending())
    if as_json:
        for item in items:
            print_json(to_data(item))
        return
    print_table(
        ("ITEM", "KIND", "RUN", "QUESTION"),
        ((i.id, i.kind, i.run_id, describe_pending(i)) for i in items),
    )


@runs.command()
def approve(
    item: Item,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Call the tool with these arguments instead.")
    ] = None,
    by: By = None,
    store: option.Store = None,
) -> None:
    """Approve a pending call or question. A call whose outcome is unknown is made again."""
    changed = option.parse_json_object(arguments, "--arguments")
    _report_answer(
        _with_runtime(
            store, lambda runtime: runtime.approve(item, by=_decided_by(by), arguments=changed)
        )
    )


@runs.command()
def reject(
    item: Item,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Tell the agent why the call was rejected.")
    ] = None,
    by: By = None,
    store: option.Store = None,
) -> None:
    """Reject a pending call or question. A rejected call is not made."""
    _report_answer(
        _with_runtime(
            store, lambda runtime: runtime.reject(item, by=_decided_by(by), reason=reason)
        )
    )


@runs.command()
def resolve(
    item: Item,
    output: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="The output of the call, as JSON.")
    ],
    by: By = None,
    store: option.Store = None,
) -> None:
    """Record that a call with an unknown outcome did happen, and what it returned."""
    try:
        value = from_json(output)
    except DataError as error:
        raise UsageError(
            f"Cannot read OUTPUT {shorten(output)!r}. {error}. "
            "A JSON string needs double quotes inside the shell's quotes, as in '\"paid\"'."
        ) from None
    _report_answer(
        _with_runtime(store, lambda runtime: runtime.resolve(item, value, by=_decided_by(by)))
    )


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
    """Continue a paused or interrupted run."""
    with CommandProcess(results_only=as_json) as process:
        program = load_program(target, store=store, bus=bus, traces=traces)
        runtime = _require_store(program.runtime)

        async def work(_: GracefulShutdown) -> int:
            await program.start()
            result = await _resume_in_background(runtime, run_id)
            return report_result(result, runtime, as_json=as_json)

        def report_stopped() -> None:
            print_note("The run was interrupted. Run the same command to continue it.")

        process.run(runtime, work, grace=grace, on_stopped=report_stopped)


@runs.command()
def cancel(run_id: RunId, store: option.Store = None) -> None:
    """Cancel a run permanently, even if another process is running it."""
    if not _with_runtime(store, lambda runtime: runtime.cancel(run_id)):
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
    store: option.Store = None,
) -> None:
    """Erase finished runs. Sessions, memory and beliefs are kept."""
    seconds = option.parse_age(older_than)
    count = _with_runtime(store, lambda runtime: runtime.prune(older_than=seconds))
    print_result(f"Erased {count:,} run(s).")


async def _resume_in_background(runtime: Runtime, run_id: str) -> Result[Any]:
    """Resume a run in a task that the runtime owns.

    Cancelling a direct caller of `resume` would cancel the run permanently. This way, the run
    stays open when the command is interrupted.
    """
    outcome: Future[Result[Any]] = Future()
    done = anyio.Event()

    async def resume_run() -> None:
        try:
            outcome.set_result(await runtime.resume(run_id))
        except Exception as error:
            outcome.set_exception(error)
        done.set()

    runtime.start_soon(resume_run)
    await done.wait()
    return outcome.result()


def _with_runtime(store: str | None, action: Callable[[Runtime], Awaitable[T]]) -> T:
    """Open a runtime on an existing store, and return the result of `action`."""

    async def main() -> T:
        async with _require_store(new_runtime(store)) as runtime:
            return await action(runtime)

    return anyio.run(main)


def _require_store(runtime: Runtime) -> Runtime:
    """Return the runtime if its store exists, or raise `UsageError`.

    Otherwise a mistyped path would create an empty store, and nothing would seem to be pending.
    """
    if not runtime.durable:
        raise UsageError(
            "This command needs a store. "
            "Name the store with --store or AGENTKIT_STORE, such as sqlite:///agents.db."
        )
    if isinstance(runtime.store, SQLiteStore) and not os.path.exists(runtime.store.path):
        raise UsageError(
            f"There is no store at {runtime.store.path}. Check the path in the store's URL."
        )
    return runtime


def _run_data(run: RunInfo) -> dict[str, Any]:
    names = ("run_id", "status", "agent", "user_id", "tenant_id", "session_id", "parent_id")
    times = {"started_at": run.started_at, "updated_at": run.updated_at}
    return {name: getattr(run, name) for name in names} | times | {"task": run.task.to_data()}


def _describe_decision(item: Pending) -> str:
    if (decision := item.decision) is None:
        return "waits"
    verb = {"approve": "approved", "reject": "rejected", "resolve": "resolved"}[decision.action]
    by = f" by {decision.by}" if decision.by else ""
    return f"{verb}{by} at {format_time(decision.at)}"


def _report_answer(item: Pending) -> None:
    print_result(f"{item.id} {_describe_decision(item)}: {describe_pending(item)}")
    print_note(
        f"To continue the run, use `agentkit runs resume FILE.py {item.run_id}`. "
        "If `agentkit serve` is running, it does that by itself."
    )


def _decided_by(by: str | None) -> str | None:
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):  # In a container, the user may have no name.
        return None
