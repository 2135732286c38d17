"""Prints the results of a batch, and its summary."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from agentkit import AgentkitError, Result, Usage
from agentkit._cli._input import Line
from agentkit._cli._results import describe_pause, error_data, result_data
from agentkit._cli._terminal import (
    as_text,
    counted,
    format_error,
    print_json,
    print_note,
    print_result,
)


@dataclass(frozen=True, slots=True)
class NotRun:
    """The outcome of a valid line that was not started."""

    status: Literal["waiting", "skipped"]
    reason: str | None = None


Outcome = Result[Any] | AgentkitError | NotRun


class BatchReport:
    """Prints outcomes in the order of the input, as soon as that order allows, and keeps totals."""

    def __init__(self, lines: list[Line], *, as_json: bool) -> None:
        self.status_counts: Counter[str] = Counter()
        self.waiting_for: set[str] = set()
        """The kinds of waits that the paused lines have."""
        self._lines = lines
        self._as_json = as_json
        self._unprinted: dict[int, Outcome] = {}
        self._next_index = 0
        self._stored_count = 0
        self._outdated_count = 0
        self._warnings: set[str] = set()
        self._total_usage = Usage()
        self._earlier_usage = Usage()

    @property
    def unfinished_count(self) -> int:
        """The number of lines whose outcome has not been printed."""
        return len(self._lines) - self.status_counts.total()

    @property
    def has_usage(self) -> bool:
        """Whether the lines have spent anything, now or earlier."""
        return bool(self._total_usage.total_tokens or self._total_usage.usd)

    def add_outcome(self, index: int, outcome: Outcome) -> None:
        """Take the outcome of the line at `index`, and print all that are now in order."""
        self._unprinted[index] = outcome
        while self._next_index in self._unprinted:
            self._print_line(self._next_index)
            self._next_index += 1

    def add_usage(self, total: Usage, *, earlier: Usage) -> None:
        """Count a run's `total` usage, of which an earlier command spent `earlier`."""
        self._total_usage += total
        self._earlier_usage += earlier

    def add_stored(self, warning: str | None) -> None:
        """Count a result that came from the store. Each distinct warning is printed once."""
        self._stored_count += 1
        if warning is not None:
            self._outdated_count += 1
            if warning not in self._warnings:
                self._warnings.add(warning)
                print_note(f"warning: {warning}")

    def print_remaining(self) -> None:
        """Print the outcomes that were held back by an unfinished line."""
        for index in sorted(self._unprinted):
            self._print_line(index)

    def print_summary(self) -> None:
        """Print how many lines ended in each way, and what they spent."""
        counts = self.status_counts + Counter(unfinished=self.unfinished_count)
        text = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))
        if self._stored_count:
            outdated = f", {self._outdated_count:,} of them possibly outdated"
            text += f" ({self._stored_count:,} from the store"
            text += f"{outdated})" if self._outdated_count else ")"
        if self.has_usage:
            text += f"; {self._describe_spend()}"
        print_note(f"{text}." if text else "The input has no tasks.")

    def _describe_spend(self) -> str:
        total, earlier = self._total_usage, self._earlier_usage

        def amount(tokens: int, usd: float) -> str:
            # A model without a price reports no cost, and "$0" would suggest that it is free.
            cost = f", ${usd:,.{6 if 0 < usd < 0.01 else 4}f}" if total.usd else ""
            return counted(tokens, "token") + cost

        tokens = max(0, total.total_tokens - earlier.total_tokens)
        text = "spent about " if total.estimated else "spent "
        text += amount(tokens, max(0.0, round(total.usd - earlier.usd, 9)))
        if earlier.total_tokens or earlier.usd:
            text += f" (and {amount(earlier.total_tokens, earlier.usd)} earlier)"
        return text

    def _print_line(self, index: int) -> None:
        line, outcome = self._lines[index], self._unprinted.pop(index)
        if isinstance(outcome, Result):
            data = result_data(outcome)
            notes = describe_pause(outcome)
            self.waiting_for |= {wait.kind for wait in outcome.waiting_for}
            if outcome.error is not None:
                notes.append(f"error: {format_error(outcome.error)}")
        elif isinstance(outcome, NotRun):
            data = {"status": outcome.status, "output": None, "error": None}
            notes = [outcome.reason] if outcome.reason else []
        else:
            data = {"status": "failed", "output": None, "error": error_data(outcome)}
            notes = [f"error: {format_error(outcome)}"]
        self.status_counts[data["status"]] += 1
        for note in notes:
            print_note(f"line {line.number}: {note}")
        if self._as_json:
            print_json({"line": line.number} | ({} if line.id is None else {"id": line.id}) | data)
        elif data["status"] == "completed":
            print_result(f"{line.number}: {as_text(data['output'])}".replace("\n", "\n   "))
