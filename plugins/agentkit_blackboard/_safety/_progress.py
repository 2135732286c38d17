"""Measures whether a turn is getting anywhere, from its tool calls and its entries."""

from collections import Counter
from collections.abc import Sequence

from agentkit import CallRecord
from agentkit.plugin import digest


class Progress:
    """Counts the repeats and the errors since the last sign of progress.

    A call is *new* if no earlier call of the turn had its tool, arguments and outcome. A new call
    ends a run of repeats. If it succeeded, it also ends a run of errors.

    Args:
        first_call: How many calls were made before the turn began.
    """

    def __init__(self, first_call: int) -> None:
        self.repeats = 0
        self.errors = 0
        self._next_call = first_call
        self._seen: set[str] = set()
        self._since_new: Counter[str] = Counter()
        self._batch_of: dict[int, int] = {}
        self._failed_batch: int | None = None

    def add_batch(self, start: int, count: int) -> None:
        """Note that `count` calls from position `start` were asked for together.

        None of them could take the failure of another into account, so they fail as one.
        """
        for position in range(start, start + count):
            self._batch_of.setdefault(position, start)

    def is_in_batch(self, position: int) -> bool:
        return position in self._batch_of

    def add_error_entry(self) -> None:
        self.errors += 1

    def update(self, calls: Sequence[CallRecord]) -> None:
        """Take in the calls that have ended since the last update."""
        for position in range(self._next_call, len(calls)):
            call = calls[position]
            key = digest([call.tool, call.arguments, call.status, call.output, call.error])
            if is_new := key not in self._seen:
                self._seen.add(key)
                self._since_new.clear()
            self._since_new[key] += 1
            self.repeats = self._since_new[key]
            if call.status != "completed":
                batch = self._batch_of.get(position, position)
                self.errors += batch != self._failed_batch
                self._failed_batch = batch
            elif is_new:
                self.errors = 0
        self._next_call = len(calls)
