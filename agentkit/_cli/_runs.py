"""`agentkit runs`: the runs on a store, and the questions that they ask."""

import getpass
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

import anyio
import typer

from agentkit import DataError, Pending, RunInfo, Runtime, SQLiteStore, UsageError
from agentkit._cli import _options as option
from agentkit._cli._process import Brake, execute, owned
from agentkit._cli._program import load
from agentkit._cli._results import conclude, question, result_data
from agentkit._cli._terminal import as_text, brief, explain, moment, note, say, say_json, table
from agentkit.plugin import from_json, to_data

T = TypeVar("T")
runs = typer.Typer(help="List, answer, resume, cancel and prune the runs on a store.")

Status = Literal["running", "paused", "completed", "failed", "cancelled"]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
Item = Annotated[str, typer.Argument(metavar="ITEM", help="An id from `agentkit runs pending`.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides; by default, you.")]


@runs.command("list")
def list_runs(
    status: Annotated[Status | None, typer.Option(help="Only runs of this status.")] = None,
    agent: option.Agent = None,
    limit: option.Limit = 20,
    store: option.Store = None,
    as_json: option.Json = False,
) -> None:
    """List runs, newest first."""
    found = _on(store, lambda rt: rt.runs(status=status, agent=agent, limit=limit or None))
    if as_json:
        for run in found:
            say_json(_run_data(run))
        return
    table(
        ("RUN", "STATUS", "AGENT", "STARTED", "TASK"),
        ((r.run_id, r.status, r.agent, moment(r.started_at), brief(r.task.prompt)) for r in found),
    )


@runs.command()
def show(run_id: RunId, store: option.Store = None, as_json: option.Json = False) -> None:
    """Show a run: its task, result, tool calls and questions."""
    run = _on(store, lambda runtime: runtime.inspect(run_id))
    result = run.result
    assert result is not None
    if as_json:
        details = {"calls": to_data(result.calls), "questions": to_data(run.questions)}
        say_json(result_data(result) | _run_data(run) | details)
        return
    rows = [
        ("status", run.status),
        ("agent", run.agent + f" (done by {result.agent})" * (result.agent != run.agent)),
        ("task", run.task.prompt),
        ("data", run.task.data or None),
        ("user", run.user_id),
        ("tenant", run.tenant_id),
        ("session", run.session_id),
        ("parent", run.parent_id),
        ("trace", result.trace_id),
        ("started", moment(run.started_at)),
        ("took", f"{result.duration:.2f} s"),
        ("spent", f"{result.usage.total_tokens:,} tokens, ${result.usage.usd:.6f}"),
        *(("call", f"{c.status}: {c.tool} {as_text(c.arguments)}") for c in result.calls),
        *(("item", f"{item.id} {_standing(item)}: {question(item)}") for item in run.questions),
        ("output", result.output),
        ("error", result.error and explain(result.error)),
    ]
    table(("run", run.run_id), ((k, as_text(value)) for k, value in rows if value is not None))


@runs.command()
def pending(store: option.Store = None, as_json: option.Json = False) -> None:
    """List what waits for a person, oldest first."""
    items = _on(store, lambda runtime: runtime.pending())
    if as_json:
        for item in items:
            say_json(to_data(item))
        return
    table(
        ("ITEM", "KIND", "RUN", "QUESTION"), ((i.id, i.kind, i.run_id, question(i)) for i in items)
    )


@runs.command()
def approve(
    item: Item,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Call the tool with these instead.")
    ] = None,
    by: By = None,
    store: option.Store = None,
) -> None:
    """Let a call go ahead. One that is in doubt runs again."""
    changed = option.json_object(arguments, "--arguments")
    _answered(_on(store, lambda rt: rt.approve(item, by=_who(by), arguments=changed)))


@runs.command()
def reject(
    item: Item,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="The agent is told.")] = None,
    by: By = None,
    store: option.Store = None,
) -> None:
    """Refuse a call."""
    _answered(_on(store, lambda runtime: runtime.reject(item, by=_who(by), reason=reason)))


@runs.command()
def resolve(
    item: Item,
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="What it returned, as JSON.")],
    by: By = None,
    store: option.Store = None,
) -> None:
    """Say that a call in doubt did happen, and what it returned."""
    try:
        value = from_json(output)
    except DataError as error:
        raise UsageError(f"OUTPUT: {error}. Text needs quotes of its own: '\"paid\"'") from None
    _answered(_on(store, lambda runtime: runtime.resolve(item, value, by=_who(by))))


@runs.command()
def resume(
    target: Annotated[str, typer.Argument(metavar="FILE.py", help="Where the run's agent is.")],
    run_id: RunId,
    store: option.Store = None,
    bus: option.Bus = None,
    traces: option.Traces = None,
    grace: option.Grace = 2,
    as_json: option.Json = False,
) -> None:
    """Go on with a paused or interrupted run."""
    if as_json:
        sys.stdout = sys.stderr
    program = load(target, store=store, bus=bus, traces=traces)
    runtime = _existing(program.runtime)

    async def work(_: Brake) -> int:
        await program.start()
        result = await owned(runtime, lambda: runtime.resume(run_id))
        return conclude(result, runtime, as_json=as_json)

    execute(runtime, work, grace=grace, stopped=lambda: note("Interrupted. It can be resumed."))


@runs.command()
def cancel(run_id: RunId, store: option.Store = None) -> None:
    """End a run for good, in whichever process it is."""
    if not _on(store, lambda runtime: runtime.cancel(run_id)):
        raise UsageError(f"Run {run_id!r} is already over.")
    say(f"Cancelled {run_id}.")


@runs.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 12h or 30d.")],
    store: option.Store = None,
) -> None:
    """Erase finished runs. Sessions, memory and beliefs stay."""
    seconds = option.age(older_than)
    say(f"Erased {_on(store, lambda runtime: runtime.prune(older_than=seconds)):,} run(s).")


def _on(store: str | None, action: Callable[[Runtime], Awaitable[T]]) -> T:
    async def main() -> T:
        async with _existing(Runtime(store=store or "memory://")) as runtime:
            return await action(runtime)

    return anyio.run(main)


def _existing(runtime: Runtime) -> Runtime:
    """A slip in the path must not make an empty store, and report that nothing waits."""
    if not runtime.durable:
        raise UsageError("Name the store with --store or AGENTKIT_STORE: sqlite:///agents.db")
    if isinstance(runtime.store, SQLiteStore) and not os.path.exists(runtime.store.path):
        raise UsageError(f"There is no store at {runtime.store.path}.")
    return runtime


def _run_data(run: RunInfo) -> dict[str, Any]:
    names = ("run_id", "status", "agent", "user_id", "tenant_id", "session_id", "parent_id")
    times = {"started_at": run.started_at, "updated_at": run.updated_at}
    return {name: getattr(run, name) for name in names} | times | {"task": run.task.to_data()}


def _standing(item: Pending) -> str:
    if (decision := item.decision) is None:
        return "waits"
    past = {"approve": "approved", "reject": "rejected", "resolve": "resolved"}[decision.action]
    return f"{past}{f' by {decision.by}' if decision.by else ''} at {moment(decision.at)}"


def _answered(item: Pending) -> None:
    say(f"{item.id} {_standing(item)}: {question(item)}")
    note(f"`agentkit serve` goes on with it, as does `agentkit runs resume FILE.py {item.run_id}`.")


def _who(by: str | None) -> str | None:
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None
