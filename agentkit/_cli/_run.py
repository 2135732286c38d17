"""The `agentkit run` command."""

import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from agentkit import Budget, RunOptions, Task, UsageError
from agentkit._cli import _options as option
from agentkit._cli._batch import Batch
from agentkit._cli._input import read_lines
from agentkit._cli._process import CommandProcess
from agentkit._cli._program import Program, load_program
from agentkit._cli._results import ask_person, report_result
from agentkit._cli._shutdown import GracefulShutdown
from agentkit._cli._terminal import print_note
from agentkit.plugin import new_id


def run(
    target: Annotated[str, typer.Argument(metavar="FILE.py:AGENT", help="The agent to run.")],
    task: Annotated[
        str | None, typer.Argument(metavar="TASK", help="The prompt of a single task.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="JSON", help="Pass this JSON object as the task's data.")
    ] = None,
    run_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Name the run. With a store, each id runs only once."),
    ] = None,
    input: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help='Run a batch of tasks from JSON Lines or CSV. Each needs a "prompt". '
            "Use - for standard input.",
        ),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="Run this many lines of a batch at once.")
    ] = 4,
    batch: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Name the batch in the store. With a new name, every line runs again. "
            "The default is the file's name.",
        ),
    ] = None,
    retry_failed: Annotated[
        bool,
        typer.Option("--retry-failed", help="Retry the lines of the batch that failed earlier."),
    ] = False,
    encoding: Annotated[
        str, typer.Option(metavar="NAME", help="Read the input in this encoding, such as cp1252.")
    ] = "utf-8",
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Stop a task that takes longer than this. The default is the agent's timeout.",
        ),
    ] = None,
    budget_tokens: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Spend at most this many tokens in total."),
    ] = None,
    budget_usd: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="DOLLARS",
            help="Spend at most this many US dollars in total. Each model needs a price.",
        ),
    ] = None,
    user: option.User = None,
    tenant: option.Tenant = None,
    session: option.Session = None,
    store: option.Store = None,
    bus: option.Bus = None,
    traces: option.Traces = None,
    grace: option.Grace = 2,
    as_json: option.Json = False,
) -> None:
    """Run one task, or a batch of tasks from a file."""
    if task is None and input is None:
        raise UsageError("Give a task after the program's name, or a batch with --input FILE.")
    if task is not None and input is not None:
        raise UsageError("Give either a task or --input FILE, but not both.")
    if input is not None and (data or run_id):
        raise UsageError(
            "--data and --run-id cannot be used with --input. "
            "In a batch, `data` and `run_id` are fields of each line."
        )
    options = RunOptions(user_id=user, tenant_id=tenant, session_id=session)
    if timeout is not None:
        options["timeout"] = timeout
    budget = None
    if budget_tokens is not None or budget_usd is not None:
        budget = options["budget"] = Budget(tokens=budget_tokens, usd=budget_usd)

    with CommandProcess(results_only=as_json) as process:
        program = load_program(target, store=store, bus=bus, traces=traces, single_agent=True)
        if input is None:
            task_data = option.parse_json_object(data, "--data") or {}
            options["run_id"] = run_id or new_id()
            _run_task(process, program, Task(task or "", data=task_data), options, grace, as_json)
        name = f"{program.agent.name}/{batch or input.name}"
        runner = Batch(
            program,
            read_lines(input, encoding=encoding, batch=name, defaults=options),
            name=name,
            concurrency=concurrency,
            retry_failed=retry_failed,
            budget=budget,
            as_json=as_json,
        )
        process.run(
            program.runtime,
            runner.run,
            grace=grace,
            on_stopped=runner.report_stopped,
            on_exit=lambda: runner.report_totals(output_closed=process.output_closed),
        )


def _run_task(
    process: CommandProcess,
    program: Program,
    task: Task[Any],
    options: RunOptions,
    grace: float,
    as_json: bool,
) -> NoReturn:
    runtime = program.runtime

    async def work(_: GracefulShutdown) -> int:
        await program.start()
        result = await runtime.submit(program.agent, task, stream=False, **options).result()
        # Without a store the run ends with this process, so a person can answer only now.
        while result.status == "paused" and not runtime.durable and sys.stdin.isatty():
            if not await ask_person(runtime, result.pending):
                break
            result = await runtime.resume(result.run_id)
        return report_result(result, runtime, as_json=as_json)

    def report_stopped() -> None:
        message = "The run was interrupted."
        if runtime.durable:
            message += f" To continue it, run the same command with --run-id {options['run_id']}"
        print_note(message)

    process.run(runtime, work, grace=grace, on_stopped=report_stopped)
