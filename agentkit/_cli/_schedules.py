"""The `agentkit schedules` commands."""

from dataclasses import fields
from typing import Annotated

import typer

from agentkit import ScheduleInfo
from agentkit._cli import _options as option
from agentkit._cli._opening import with_runtime
from agentkit._cli._terminal import format_time, print_json, print_result, print_table, shorten

schedules = typer.Typer()


@schedules.callback(invoke_without_command=True)
def list_schedules(
    context: typer.Context, store: option.Store = None, as_json: option.Json = False
) -> None:
    """List the schedules in a store, or remove one."""
    context.obj = store
    if context.invoked_subcommand is not None:
        return
    found = with_runtime(store, lambda runtime: runtime.schedules())
    if as_json:
        for schedule in found:
            data = {field.name: getattr(schedule, field.name) for field in fields(schedule)}
            print_json(data | {"task": schedule.task.to_data()})
        return
    print_table(("SCHEDULE", "AGENT", "WHEN", "NEXT", "LAST RUN", "TASK"), map(_row, found))


@schedules.command()
def remove(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")],
    store: Annotated[
        # This has no environment variable, which would outrank a --store before `remove`.
        str | None, typer.Option(metavar="URL", help="Use this store instead of AGENTKIT_STORE.")
    ] = None,
) -> None:
    """Remove a schedule. A run that it has already started goes on."""
    with_runtime(store or context.obj, lambda runtime: runtime.unschedule(name))
    print_result(f"Removed the schedule {name}.")


def _row(schedule: ScheduleInfo) -> tuple[str, ...]:
    when = f"{schedule.cron} ({schedule.timezone})"
    if schedule.every is not None:
        when = f"every {option.format_age(schedule.every)}"
    return (
        schedule.name,
        schedule.agent,
        when,
        format_time(schedule.next_at),
        schedule.last_run_id or "-",
        shorten(schedule.task.prompt),
    )
