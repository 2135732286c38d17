"""`agentkit run`."""

import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from agentkit import RunOptions, Task, UsageError
from agentkit._cli import _options as option
from agentkit._cli._batch import Batch
from agentkit._cli._input import read_lines
from agentkit._cli._process import Brake, execute
from agentkit._cli._program import Program, load
from agentkit._cli._results import ask_person, conclude
from agentkit._cli._terminal import note
from agentkit.plugin import new_id


def run(
    target: Annotated[str, typer.Argument(metavar="FILE.py:AGENT", help="The agent to run.")],
    task: Annotated[str | None, typer.Argument(metavar="TASK", help="The prompt.")] = None,
    data: Annotated[str | None, typer.Option(metavar="JSON", help="The task's data.")] = None,
    run_id: Annotated[
        str | None, typer.Option(metavar="ID", help="With a store, an id runs only once.")
    ] = None,
    input: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='Tasks, as lines of {"prompt": "..."}; - for stdin.'),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many lines run at once.")
    ] = 4,
    batch: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The batch to go on with; by default, the file's name."),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run afresh the lines that failed before.")
    ] = False,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The input's encoding.")] = "utf-8",
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For each task, instead of the agent's.")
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
    """Run one task, or a file of them."""
    if (task is None) == (input is None):
        raise UsageError("Give either a task or --input FILE.")
    if input is not None and (data or run_id):
        raise UsageError("With --input, `data` and `run_id` are fields of each line.")
    options = RunOptions(user_id=user, tenant_id=tenant, session_id=session)
    if timeout is not None:
        options["timeout"] = timeout
    if as_json:
        sys.stdout = sys.stderr  # what the agents print is not JSON
    program = load(target, store=store, bus=bus, traces=traces, one=True)
    if input is None:
        one: Task[Any] = Task(task or "", data=option.json_object(data, "--data") or {})
        _run_one(program, one, options | {"run_id": run_id or new_id()}, grace, as_json)
    name = f"{program.agent.name}/{batch or input.name}"
    lines = read_lines(input, encoding=encoding, batch=name, defaults=options)
    many = Batch(program, lines, concurrency=concurrency, retry=retry_failed, as_json=as_json)
    execute(program.runtime, many.run, grace=grace, stopped=many.stopped)


def _run_one(
    program: Program, task: Task[Any], options: RunOptions, grace: float, as_json: bool
) -> NoReturn:
    runtime, durable = program.runtime, program.runtime.durable

    async def work(_: Brake) -> int:
        await program.start()
        result = await runtime.submit(program.agent, task, stream=False, **options).result()
        # Without a store the run ends with this process, so it is now or never.
        while result.status == "paused" and not durable and sys.stdin.isatty():
            if not await ask_person(runtime, result.pending):
                break
            result = await runtime.resume(result.run_id)
        return conclude(result, runtime, as_json=as_json)

    def stopped() -> None:
        again = f" To go on, run the same command with --run-id {options['run_id']}"
        note("Interrupted." + again * durable)

    execute(runtime, work, grace=grace, stopped=stopped)
