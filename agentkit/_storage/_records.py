"""Journal records, and the totals that are computed from them.

A record is a JSON object. Readers recognise it by these fields, which are part of the stored
format, so a new kind of record must not use them for anything else:

- `usage` and `steps`: what a model call, a charge or a child run spent.
- `tool`: a tool call.
- `calls`: the tool calls of a child run.
- `item`: a question to a person.
- `child`: the id of a child run. Once the child has ended, the record also has `end`.
- `wait`: a timer or a wait for a signal. Once it is over, the record also has `signal`.
- `undo_scope`: the path of work that is to be undone if it fails. See `_undo.py`.
- `raised`: the errors with which a scope ended, from which a retry finds the call that failed.
- `decided`: a route, a plan or an award, with its reason.
- `times` and `title`: when the work began and ended, and its name, if all events were wanted.
- `error`: what the operation raised. Release 0.1 recorded a failed write as `conflict`.
- `trust`: the trust of the scope after the operation, unless it is fully trusted.
- `optional`: a replay may skip the record.
"""

from collections.abc import Iterable
from typing import Any

from agentkit._ports._store import Store
from agentkit._values._error_codec import load_error
from agentkit._values._errors import DamagedRecord, Rejected
from agentkit._values._json import digest, load_dataclass, to_data
from agentkit._values._pending import Pending, load_pending
from agentkit._values._result import CallRecord
from agentkit._values._usage import Usage, dump_usage, load_usage

Record = dict[str, Any]


async def read_records(store: Store, key: str) -> dict[str, Record]:
    """Read a journal, and return its records by key in the order in which they were begun.

    The stored log is a list of batches of `[key, fields]`. A later batch adds fields to a record.
    """
    return merge_batches(key, await store.read(key))


def merge_batches(key: str, batches: Iterable[Any]) -> dict[str, Record]:
    """Return the records of the journal under `key`, given the items of its log."""
    return _add_batches({}, key, batches)


def _add_batches(records: dict[str, Record], key: str, batches: Iterable[Any]) -> dict[str, Record]:
    try:
        for batch in batches:
            for record_key, fields in batch:
                records.setdefault(record_key, {}).update(fields)
    except (TypeError, ValueError):
        raise DamagedRecord(key, "its log is not the journal of a run") from None
    return records


class JournalReader:
    """Looks records up in a journal that may be growing, and reads each batch only once."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self._records: dict[str, Record] = {}
        self._batch_count = 0

    async def find(self, record_key: str) -> Record | None:
        """Return a record as it is stored now."""
        start = self._batch_count
        batches = await self._store.read(self._key, start=start)
        new = batches[self._batch_count - start :]  # another task may have added some meanwhile
        _add_batches(self._records, self._key, new)
        self._batch_count += len(new)
        return dict(self._records[record_key]) if record_key in self._records else None


class UsageTotals:
    """The usage, model calls and tool calls of an agent, including those of its delegates.

    Args:
        parent: The totals of the agent that delegated to this one, which also get every addition.
    """

    __slots__ = ("_usages", "calls", "parent", "steps")

    def __init__(self, parent: "UsageTotals | None" = None) -> None:
        self.parent = parent
        self._usages: list[list[Any]] = []  # as they are recorded, and not added up yet
        self.steps = 0
        self.calls: list[CallRecord] = []

    @classmethod
    def of(cls, records: Iterable[Record]) -> "UsageTotals":
        totals = cls()
        for record in records:
            totals.add(record)
        return totals

    @property
    def usage(self) -> Usage:
        if not self._usages:
            return Usage()
        if len(self._usages) > 1:
            self._usages = [[*map(sum, zip(*self._usages, strict=True))]]
        return load_usage(self._usages[0])

    def add(self, record: Record) -> None:
        """Count a record of any kind."""
        if "usage" in record:
            self._add_usage(record["usage"], record.get("steps", 1))
        if "tool" in record and ("status" in record or record.get("began")):
            self._add_call(call_record(record))
        if "calls" in record:
            for call in record["calls"]:
                self._add_call(load_dataclass(CallRecord, call))

    def replace_call(self, old: CallRecord, new: CallRecord) -> None:
        """Bring a counted call up to date, if there is one like `old`, after it has been undone."""
        if call := next((each for each in reversed(self.calls) if each == old), None):
            call.undo, call.reconciled = new.undo, new.reconciled

    def _add_usage(self, usage: list[Any], steps: int) -> None:
        totals: UsageTotals | None = self
        while totals is not None:
            totals._usages.append(usage)  # noqa: SLF001 - it is of this class
            totals.steps += steps
            totals = totals.parent

    def _add_call(self, call: CallRecord) -> None:
        totals: UsageTotals | None = self
        while totals is not None:
            totals.calls.append(call)
            totals = totals.parent


def call_record(record: Record) -> CallRecord:
    """Describe a tool call from its record. One that began and has no outcome is `unknown`."""
    return CallRecord(
        tool=record["tool"],
        arguments=record["used" if "used" in record else "args"],
        status=record.get("status") or ("unknown" if is_in_doubt(record) else "failed"),
        agent=record["agent"],
        idempotent=record.get("idempotent", False),
        output=record.get("out"),
        error=record["error"]["text"] if record.get("error") else None,
        edited_arguments=record.get("edited"),
        retries=record.get("retries", []),
        reconciled=record.get("reconciled"),
        undo=undo_state(record) if "undo" in record else None,
        rejected=record.get("status") == "denied" and _is_rejection(record.get("error")),
    )


def _is_rejection(error: dict[str, Any] | None) -> bool:
    return error is not None and isinstance(load_error(error), Rejected)


def is_in_doubt(record: Record) -> bool:
    """Return whether the latest attempt at a tool call began, and is not known to have failed."""
    return bool(record.get("began", 0) > record.get("settled", 0))


def known_outcome(record: Record) -> Record | None:
    """Return what a tool's function gave: `out`, `error`, or neither if it has yet to run.

    Returns:
        None if the call is in doubt.
    """
    if own := record.get("found") or record.get("raw"):
        return None if own.get("unknown") else dict(own)
    if record.get("status") == "completed":
        return {"out": record["out"]}
    if not is_in_doubt(record):
        return {}
    return {"error": record["error"]} if record.get("status") == "failed" else None


def undo_state(record: Record) -> Any:
    """Return `CallRecord.undo` for a call. One that is known to have failed has nothing to undo."""
    if (state := record.get("undo")) != "available":
        return state
    outcome = known_outcome(record)
    return state if outcome is None or "out" in outcome else None


def child_run_id(parent_id: str, parent_started_at: float, path: str) -> str:
    """Return the id of the child run that the scope at `path` starts."""
    return "child-" + digest([parent_id, parent_started_at, path])


def child_totals(usage: Usage, steps: int, calls: Iterable[CallRecord]) -> Record:
    """Return the fields in which a caller records the totals of a child run."""
    # The calls are converted one by one, since together they may be past the limit for a value.
    return {"usage": dump_usage(usage), "steps": steps, "calls": [*map(_dump_call, calls)]}


def _dump_call(call: CallRecord) -> Record:
    return {name: to_data(getattr(call, name)) for name in CallRecord.__dataclass_fields__}


def is_unfinished_child(record: Record) -> bool:
    """Return whether the record is of a child run whose end the caller has not seen."""
    return "child" in record and "end" not in record


def questions_in(records: Iterable[Record]) -> list[Pending]:
    """Return the questions among the records, each with its decision if that is recorded."""
    return [
        load_pending(record["item"] | {"decision": record.get("decision")})
        for record in records
        if "item" in record
    ]
