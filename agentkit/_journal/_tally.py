"""The totals of an agent's work, counted live or rebuilt from records."""

from collections.abc import Iterable
from operator import add
from typing import Any

from agentkit._journal._journal import Record
from agentkit._values._json import load_dataclass
from agentkit._values._result import CallRecord
from agentkit._values._usage import Usage, dump_usage, load_usage

_UNSPENT = dump_usage(Usage())


class Tally:
    """Whatever is added here is added to the tallies of the delegating agents too."""

    __slots__ = ("calls", "parent", "spent", "steps")

    def __init__(self, parent: "Tally | None" = None) -> None:
        self.parent = parent
        self.spent = _UNSPENT
        self.steps = 0
        self.calls: list[CallRecord] = []

    @property
    def usage(self) -> Usage:
        return load_usage(self.spent)

    def add_usage(self, usage: list[Any], steps: int) -> None:
        """`usage` is in the journal's form."""
        tally: Tally | None = self
        while tally is not None:
            tally.spent = usage if tally.spent is _UNSPENT else [*map(add, tally.spent, usage)]
            tally.steps += steps
            tally = tally.parent

    def add_call(self, call: CallRecord) -> None:
        tally: Tally | None = self
        while tally is not None:
            tally.calls.append(call)
            tally = tally.parent

    def add_records(self, records: Iterable[Record]) -> Usage:
        """Count the records, and return the usage among them."""
        total = Usage()
        for record in records:
            if "usage" in record:
                self.add_usage(record["usage"], record.get("steps", 1))
                total += load_usage(record["usage"])
            if "tool" in record:
                self.add_call(call_record(record))
            for call in record.get("calls", ()):
                self.add_call(load_dataclass(CallRecord, call))
        return total


def call_record(record: Record) -> CallRecord:
    return CallRecord(
        record["tool"],
        record["used" if "used" in record else "args"],
        record.get("status", "unknown" if record.get("began") else "denied"),
        record["agent"],
        record.get("idempotent", False),
        record.get("out"),
        record["error"]["text"] if record.get("error") else None,
    )
