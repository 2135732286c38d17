"""The `agentkit runs retry` command."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Annotated, Any

import anyio
import typer

from agentkit import Budget, Runtime, UsageError
from agentkit._cli import _options as option
from agentkit._cli._opening import require_store
from agentkit._cli._process import CommandProcess
from agentkit._cli._program import load_program
from agentkit._cli._results import error_data, report_result, result_data
from agentkit._cli._shutdown import GracefulShutdown
from agentkit._cli._terminal import (
    EXIT_FAILED,
    EXIT_PAUSED,
    format_error,
    print_json,
    print_note,
    print_result,
)
from agentkit._runs._options import RetryOptions


def retry(
    target: Annotated[
        str, typer.Argument(metavar="FILE.py", help="The file that defines the runs' agents.")
    ],
    run_id: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="The failed run to retry.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Retry every failed run that matches the filters.")
    ] = False,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Include only the runs of this agent.")
    ] = None,
    user: option.UserFilter = None,
    tenant: option.TenantFilter = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Include only runs begun since then, such as 12h."),
    ] = None,
    error: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Include only runs whose error's class or text has this."
        ),
    ] = None,
    budget_tokens: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Give each run this budget instead.")
    ] = None,
    budget_usd: Annotated[
        float | None, typer.Option(min=0, metavar="USD", help="Give each run this budget instead.")
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="Retry this many runs at once.")
    ] = 8,
    store: option.Store = None,
    bus: option.Bus = None,
    traces: option.Traces = None,
    grace: option.Grace = 2,
    as_json: option.Json = False,
) -> None:
    """Continue failed runs as new runs. Calls that succeeded are not made again."""
    has_filter = any(each is not None for each in (agent, user, tenant, since, error))
    if (run_id is not None) == everything or (has_filter and not everything):
        raise UsageError("Name one run to retry, or add --all, with filters if you like.")
    earliest = option.parse_moment(since, "--since") or 0.0

    def options() -> RetryOptions:
        has_budget = budget_tokens is not None or budget_usd is not None
        return {"budget": Budget(tokens=budget_tokens, usd=budget_usd)} if has_budget else {}

    with CommandProcess(results_only=as_json) as process:
        program = load_program(target, store=store, bus=bus, traces=traces)
        runtime = require_store(program.runtime)

        async def retry_one(_: GracefulShutdown) -> int:
            await program.start()
            handle = await runtime.submit_retry(run_id or "", stream=False, **options())
            print_note(f"Run {run_id} continues as {handle.run_id}.")
            return report_result(await handle.result(), runtime, as_json=as_json)

        async def retry_all(shutdown: GracefulShutdown) -> int:
            await program.start()
            filters = {"agent": agent, "user_id": user, "tenant_id": tenant}
            queue = iter(
                [each async for each in _failed_runs(runtime, filters, earliest, error)][::-1]
            )
            counts: Counter[str] = Counter()

            async def worker() -> None:
                for failed_id in queue:
                    if shutdown.requested:
                        await anyio.sleep_forever()
                    counts[await _retry_and_report(runtime, failed_id, options(), as_json)] += 1

            async with anyio.create_task_group() as tasks:
                for _ in range(concurrency):
                    tasks.start_soon(worker)
            summary = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))
            print_note(f"{summary}." if summary else "No failed run matches.")
            if counts["failed"] or counts["refused"]:
                return EXIT_FAILED
            return EXIT_PAUSED if counts["paused"] else 0

        def report_stopped() -> None:
            print_note("Retries that were interrupted stay open. Continue them with `runs resume`.")

        work = retry_all if everything else retry_one
        process.run(runtime, work, grace=grace, on_stopped=report_stopped)


async def _failed_runs(
    runtime: Runtime, filters: dict[str, Any], earliest: float, error: str | None
) -> AsyncIterator[str]:
    """Yield the failed runs of the started agents that have not been retried, newest first."""
    names, after = {agent.name for agent in runtime.agents}, None
    while page := await runtime.runs(status="failed", roots_only=True, after=after, **filters):
        after = page[-1].run_id
        for run in page:
            if run.started_at < earliest:
                return
            has_error = error is None or error in f"{type(run.error).__name__}: {run.error}"
            if has_error and run.retried_as is None and run.agent in names:
                yield run.run_id


async def _retry_and_report(
    runtime: Runtime, failed_id: str, options: RetryOptions, as_json: bool
) -> str:
    """Retry one of many runs, print a line about it, and return its status or `refused`."""
    data: dict[str, Any]
    try:
        result = await (await runtime.submit_retry(failed_id, stream=False, **options)).result()
        data, error = result_data(result), result.error
    except UsageError as refusal:
        data, error = {"status": "refused", "run_id": None, "error": error_data(refusal)}, refusal
    if as_json:
        print_json({"retry_of": failed_id} | data)
    else:
        new_id = f" as {data['run_id']}" if data["run_id"] else ""
        why = f" ({format_error(error)})" if error else ""
        print_result(f"{failed_id}: {data['status']}{new_id}{why}")
    return str(data["status"])
