"""The commands to run after a store has been restored from a backup."""

from typing import Annotated

import typer

from agentkit import Runtime, UsageError
from agentkit._agents._base import manager_of
from agentkit._cli import _options as option
from agentkit._cli._opening import with_runtime
from agentkit._cli._terminal import EXIT_FAILED, counted, print_note, print_result
from agentkit._storage._restoring import clear_mark, mark_restored, marked_runs


def restored(store: option.Store = None) -> None:
    """Run this after restoring a backup, before you start any process on the store.

    The backup does not know what its runs did after it was taken. From now on they treat each new
    call that is not idempotent as in doubt, until you run `agentkit runs clear`.
    """

    async def mark(runtime: Runtime) -> int:
        return await mark_restored(runtime.store, manager_of(runtime).services.repository.headers)

    print_result(f"Marked {counted(with_runtime(store, mark), 'run')}.")
    print_note(
        "Their new calls appear in `agentkit runs pending`. Once a run has caught up with what "
        "really happened, run `agentkit runs clear RUN`."
    )


def clear(
    run_ids: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="The runs to clear.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Clear every marked run.")] = False,
    store: option.Store = None,
) -> int:
    """Let runs that `agentkit store restored` has marked make new calls without asking."""
    if everything == bool(run_ids):
        raise UsageError("Name the runs to clear, or add --all, but not both.")

    async def clear_marks(runtime: Runtime) -> tuple[int, int]:
        headers, cleared = manager_of(runtime).services.repository.headers, 0
        wanted = run_ids or await marked_runs(runtime.store)
        for run_id in wanted:
            try:
                await clear_mark(runtime.store, headers, run_id)
                cleared += 1
            except UsageError as error:
                print_note(f"error: {error}")
        return cleared, len(wanted)

    cleared, wanted = with_runtime(store, clear_marks)
    print_result(f"Cleared {counted(cleared, 'run')}. Open questions still need their answers.")
    return 0 if cleared == wanted else EXIT_FAILED
