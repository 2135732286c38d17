"""The totals of an agent's work, counted live or rebuilt from records."""

from collections.abc import Iterable

from agentkit._journal._journal import Record
from agentkit._values._result import CallRecord
from agentkit._values._usage import Usage, load_usage


class Tally:
    """Whatever is added here is added to the tallies of the delegating agents too."""

    __slots__ = ("calls", "parent", "steps", "usage")

    def __init__(self, parent: "Tally | None" = None) -> None:
        self.parent = parent
        self.usage = Usage()
        self.steps = 0
        self.calls: list[CallRecord] = []

    def add_usage(self, usage: Usage, steps: int) -> None:
        tally: Tally | None = self
        while tally is not None:
            tally.usage += usage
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
                usage = load_usage(record["usage"])
                self.add_usage(usage, record.get("steps", 1))
                total += usage
            if "tool" in record:
                self.add_call(call_record(record))
            for call in record.get("calls", ()):
                self.add_call(CallRecord(**call))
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
