"""Runs many tasks at once. With a store, a batch can be stopped and continued later."""

from collections import defaultdict
from contextlib import suppress
from itertools import count
from typing import Any

import anyio

from agentkit import (
    AgentkitError,
    Budget,
    BudgetExceeded,
    NotFound,
    Result,
    RunHandle,
    RunInfo,
    RunOptions,
    Task,
    Usage,
    UsageError,
)
from agentkit._cli._history import BatchHistory
from agentkit._cli._input import Line
from agentkit._cli._program import Program
from agentkit._cli._report import BatchReport, NotRun, Outcome
from agentkit._cli._results import how_to_continue
from agentkit._cli._shutdown import GracefulShutdown
from agentkit._cli._terminal import EXIT_FAILED, EXIT_PAUSED, counted, print_note, progress_bar
from agentkit.plugin import had_effect

_UNSUCCESSFUL = ("failed", "cancelled")
_USAGE_LOOKUP_SECONDS = 1.0


class Batch:
    """Runs the lines of an input file.

    Args:
        program: The program whose first chosen agent gets the tasks.
        lines: The lines to run.
        name: Identifies the batch in the store.
        concurrency: How many lines may run at once.
        retry_failed: Retry the lines that failed or were cancelled in an earlier command.
        budget: The budget that all lines share, if there is one.
        as_json: Print each outcome as JSON.
    """

    def __init__(
        self,
        program: Program,
        lines: list[Line],
        *,
        name: str,
        concurrency: int,
        retry_failed: bool,
        budget: Budget | None,
        as_json: bool,
    ) -> None:
        self._program = program
        self._runtime = program.runtime
        self._lines = lines
        self._name = name
        self._concurrency = concurrency
        self._retry_failed = retry_failed
        self._budget = budget
        self._report = BatchReport(lines, as_json=as_json)
        self._history: BatchHistory | None = None
        self._session_locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._paused_lines: dict[str, Line] = {}  # The keys are sessions.
        self._budget_refused_a_call = False
        self._started = False

    async def run(self, shutdown: GracefulShutdown) -> int:
        """Run the lines, and return the exit code."""
        await self._program.start()
        if self._runtime.durable:
            self._history = await BatchHistory.record(self._program, self._name)
        self._started = True
        queue = enumerate(self._lines)

        async def worker() -> None:
            for index, line in queue:
                if shutdown.requested:
                    await anyio.sleep_forever()
                try:
                    outcome = await self._run_in_turn(line)
                except AgentkitError as error:
                    outcome = error
                self._report.add_outcome(index, outcome)
                advance_bar()

        with progress_bar(len(self._lines)) as advance_bar:
            async with anyio.create_task_group() as tasks:
                for _ in range(min(self._concurrency, len(self._lines))):
                    tasks.start_soon(worker)
        counts = self._report.status_counts
        if counts["failed"] or counts["skipped"]:
            return EXIT_FAILED
        return EXIT_PAUSED if counts["paused"] else 0

    def report_stopped(self) -> None:
        """Print the results that are ready, and say how to continue."""
        self._report.print_remaining()
        if not self._report.unfinished_count:
            return
        if self._runtime.durable:
            print_note("The batch was interrupted. Run the same command to continue it.")
        else:
            print_note("The batch was interrupted. Only a batch with --store can be continued.")

    def report_totals(self, *, output_closed: bool) -> None:
        """Say what is left to do, and end with the summary."""
        report, counts = self._report, self._report.status_counts
        # Like other commands in front of `head`, stay quiet unless there is something to know.
        is_notable = report.has_usage or report.unfinished_count
        if not self._started or (output_closed and not is_notable):
            return
        if counts["paused"]:
            print_note(how_to_continue(self._runtime, report.waiting_for, "run this command again"))
        if counts["skipped"]:
            skipped = counted(counts["skipped"], "line")
            advice = "Give a larger budget, and add --store to be able to continue a batch."
            if self._runtime.durable:
                advice = "Run the command again to continue, with --retry-failed for failed lines."
            print_note(f"The budget did not cover the batch, so it skipped {skipped}. {advice}")
        report.print_summary()

    async def _run_in_turn(self, line: Line) -> Outcome:
        """Run a line once the earlier lines of its session have finished."""
        if not isinstance(line.options.get("session_id"), str):
            return await self._run_line(line)
        session = repr([line.options.get(name) for name in ("tenant_id", "user_id", "session_id")])
        async with self._session_locks[session]:
            if (paused := self._paused_lines.get(session)) is not None:
                return NotRun("waiting", f"waiting for line {paused.number} of its session")
            outcome = await self._run_line(line)
            if isinstance(outcome, Result) and outcome.status == "paused":
                self._paused_lines[session] = line
            return outcome

    async def _run_line(self, line: Line) -> Outcome:
        if not isinstance(line.task, Task):
            return line.task
        options, stored, handle, unused_id = line.options.copy(), None, None, None
        if self._runtime.durable and isinstance(run_id := options["run_id"], str):
            stored, unused_id = await self._latest_run(run_id)
            options["run_id"] = run_id if stored is None else stored.run_id
        is_finished = stored is not None and stored.has_ended
        goes_again = self._retry_failed and stored is not None and stored.status in _UNSUCCESSFUL
        if (goes_again or not is_finished) and self._is_out_of_budget():
            return NotRun("skipped")
        if goes_again and stored is not None:
            if (handle := await self._retry(stored, options)) is not None:
                is_finished = False
            elif not _could_repeat_an_effect(stored):
                options["run_id"], stored, is_finished = unused_id, None, False
        earlier_usage = stored.result.usage if stored and stored.result else Usage()
        if handle is None:
            handle = self._runtime.submit(self._program.agent, line.task, stream=False, **options)
        try:
            result = await handle.result()
        except anyio.get_cancelled_exc_class():
            await self._count_interrupted(handle.run_id, earlier_usage)
            raise
        self._report.add_usage(result.usage, earlier=earlier_usage)
        if stored is not None and is_finished:
            warning = self._history.warning_for(stored.started_at) if self._history else None
            self._report.add_stored(warning)
        elif self._was_refused_by_budget(result):
            self._budget_refused_a_call = True
        return result

    def _is_out_of_budget(self) -> bool:
        """Return whether a new line would only fail, perhaps after some of its tools have run."""
        return self._budget is not None and (self._budget_refused_a_call or self._budget.used >= 1)

    def _was_refused_by_budget(self, result: Result[Any]) -> bool:
        # The error does not name its budget, and an agent's own budget fails only one line.
        has_own_budget = any(agent.budget for agent in self._program.agents)
        return isinstance(result.error, BudgetExceeded) and not has_own_budget

    async def _count_interrupted(self, run_id: str, earlier_usage: Usage) -> None:
        """Count what an unfinished line has spent, while the runtime is still open."""
        with anyio.move_on_after(_USAGE_LOOKUP_SECONDS, shield=True), suppress(AgentkitError):
            if (result := (await self._runtime.inspect(run_id)).result) is not None:
                self._report.add_usage(result.usage, earlier=earlier_usage)

    async def _latest_run(self, first_id: str) -> tuple[RunInfo | None, str]:
        """Return a line's latest stored run, if it has any, and the id with which to begin afresh.

        A line that is run afresh gets the ids `ID.2`, `ID.3` and so on.
        """
        stored, numbers = await self._find_run(first_id), count(2)
        unused_id = f"{first_id}.{next(numbers)}"
        while stored is not None and stored.status in _UNSUCCESSFUL:
            if (later := await self._find_run(stored.retried_as or unused_id)) is None:
                break
            if later.run_id == unused_id:
                unused_id = f"{first_id}.{next(numbers)}"
            stored = later
        return stored, unused_id

    async def _retry(self, stored: RunInfo, options: RunOptions) -> RunHandle[Any] | None:
        """Continue a line's run under this command's limits, or return None if it cannot be."""
        limits: Any = {"budget": options.get("budget")}
        limits |= {name: options.get(name) for name in ("timeout", "model") if options.get(name)}
        try:
            return await self._runtime.submit_retry(stored.run_id, stream=False, **limits)
        except UsageError:  # It was cancelled or undone, or its session has moved on.
            return None

    async def _find_run(self, run_id: str) -> RunInfo | None:
        try:
            return await self._runtime.inspect(run_id)
        except NotFound:
            return None


def _could_repeat_an_effect(run: RunInfo) -> bool:
    calls = run.result.calls if run.result else ()
    return any(had_effect(call) and call.undo != "done" for call in calls)
