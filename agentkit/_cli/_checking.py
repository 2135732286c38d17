"""The `agentkit runs check` command."""

import time
from collections import Counter
from typing import Annotated

import typer

from agentkit import RunCheck, Store, UsageError
from agentkit._cli import _options as option
from agentkit._cli._opening import require_store
from agentkit._cli._process import CommandProcess
from agentkit._cli._program import load_program
from agentkit._cli._results import error_data
from agentkit._cli._shutdown import GracefulShutdown
from agentkit._cli._terminal import (
    EXIT_FAILED,
    counted,
    format_error,
    print_json,
    print_note,
    print_result,
)
from agentkit._values._errors import DamagedRecord

_SECONDS_BETWEEN_REPORTS = 2.0


def check(
    target: Annotated[
        str,
        typer.Argument(
            metavar="FILE.py[:AGENT,...]", help="The code that you are about to deploy."
        ),
    ],
    store: option.Store = None,
    as_json: option.Json = False,
) -> None:
    """Replay the open runs under new code, and fail if any of them would be blocked.

    This calls no tool or model and writes nothing, so it is safe on a store that is in use.
    """
    with CommandProcess(results_only=as_json) as process:
        program = load_program(target, store=store, bus=None, traces=None)
        runtime, report = require_store(program.runtime), _Report(as_json=as_json)

        async def work(_: GracefulShutdown) -> int:
            await program.check_store_by_reading()
            if await _is_empty(runtime.store):
                raise UsageError(
                    "This store is empty, so there is nothing to check. If you expected runs, "
                    "check the database, the schema or the prefix in the store's URL."
                )
            blocked = await runtime.check_runs(*program.chosen, on_check=report.add)
            report.print_summary()
            return EXIT_FAILED if blocked else 0

        process.run(runtime, work, grace=0, on_stopped=report.print_summary)


async def _is_empty(store: Store) -> bool:
    try:
        return not await store.list("", limit=1)
    except DamagedRecord:
        return False


class _Report:
    """Prints each run that would be blocked, and how far the check has come."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._counts: Counter[bool] = Counter()
        self._printed_at = time.monotonic()

    def add(self, check: RunCheck) -> None:
        self._counts[check.ok] += 1
        if self._as_json:
            fields = {name: getattr(check, name) for name in ("run_id", "agent", "version", "ok")}
            print_json(fields | {"error": check.error and error_data(check.error)})
        elif check.error is not None:
            version = f" {check.version}" if check.version else ""
            print_result(f"{check.run_id} ({check.agent}{version}): {format_error(check.error)}")
        if time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_REPORTS:
            self._printed_at = time.monotonic()
            print_note(f"Checked {counted(self._counts.total(), 'run')} so far...")

    def print_summary(self) -> None:
        checked, blocked = counted(self._counts.total(), "open run"), self._counts[False]
        print_note(f"Checked {checked}. {f'{blocked:,}' if blocked else 'None'} would be blocked.")
