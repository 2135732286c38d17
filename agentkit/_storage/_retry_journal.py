"""Making the journal of a retry from the journal of a run that failed.

The retry replays up to the failure and goes on from there. So this finds the call whose error ended
the run, and takes that error out of its record and out of the records of the delegates around it.
What the run did after the failure, such as cleaning up, must not get in the way if the call now
succeeds. Tool calls, finished delegations and parallel branches among that are kept as optional
records, so that they are not done again. The rest is dropped, and its usage still counts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from agentkit._storage._headers import TRACE_RECORD
from agentkit._storage._records import Record, UsageTotals, merge_batches
from agentkit._storage._undo import UNDO_PATH, is_inside
from agentkit._values._error_codec import error_label, load_error
from agentkit._values._errors import (
    InvalidOutput,
    LimitExceeded,
    ModelError,
    OutcomeUnknown,
    Rejected,
    RunTimeout,
    SignalTimeout,
)
from agentkit._values._json import digest
from agentkit._values._usage import dump_usage

EARLIER_USAGE = "/ctx.earlier-usage"
"""The key of the record that adds up the usage of the records that retries have dropped."""
_SET_BY_UNDOING = ("undo", "undo_tries", "found")
_OUTCOME_OF_CALL = ("status", "out", "error", "raw", "found", "reconciled")


class RetryJournal:
    """The records with which a retry begins.

    Args:
        key: The key of the failed run's journal.
        batches: The items of that journal's log.
        end: The failed run's outcome.
        child_id: Returns the id that the child run of a scope has in the retry.
    """

    def __init__(
        self, key: str, batches: Sequence[Any], end: Record, child_id: Callable[[str], str]
    ) -> None:
        self.records = merge_batches(key, batches)
        writes = _without_repetitions(each for batch in batches for each in batch)
        keys = [record_key for record_key, _ in writes]
        self._last_write: dict[str, int] = {}
        for position, (record_key, fields) in enumerate(writes):
            # Undoing adds to a record long after its work ended, which must not count as its end.
            is_undoing = "began" not in fields and not fields.keys().isdisjoint(_SET_BY_UNDOING)
            if not is_undoing or record_key not in self._last_write:
                self._last_write[record_key] = position
        self._began: dict[str, int] = {}  # when anything was first written at or under a path
        for position, record_key in enumerate(keys):
            for path in (record_key, *_enclosing(record_key)):
                self._began.setdefault(path, position)
        self._dropped = UsageTotals()
        for each in [*self.records]:
            if each in (TRACE_RECORD, EARLIER_USAGE) or is_inside(each, [UNDO_PATH]):
                self._drop(each)
        self._reopen_failure(end)
        self._reopen_unfinished(child_id)
        if self._dropped.steps or self._dropped.usage.total_tokens or self._dropped.usage.usd:
            usage, steps = dump_usage(self._dropped.usage), self._dropped.steps
            self.records[EARLIER_USAGE] = {"usage": usage, "steps": steps, "optional": True}

    # Finding the call that failed

    def _reopen_failure(self, end: Record) -> None:
        """Follow the error down to where it arose, and reopen everything on the way."""
        path, labels, errors = "", _labels_of(end), _errors_of(end)
        chain: list[str] = []
        while (key := self._culprit_in(path, labels, errors, chain)) is not None:
            chain.append(key)
            record = self.records[key]
            path = key.rpartition("/")[0] if "raised" in record else key
            labels, errors = _labels_of(record), _errors_of(record) or errors
        if not chain or not _is_work(self.records[chain[-1]]):
            self._loosen_tail(path)
        if chain:
            self._forget_what_followed(chain[-1], path)
            # A scope's own record says only that it was cut short.
            for key in sorted({*chain, path, *_enclosing(chain[-1])}, reverse=True):
                if key in self.records:
                    self._reopen(key)

    def _culprit_in(
        self, path: str, labels: list[str], errors: list[Exception], chain: list[str]
    ) -> str | None:
        """Return the key of the latest record in a scope that accounts for the scope's error."""
        keys = [key for key in self._open_keys_in(path) if key not in chain]
        for key in reversed(keys):
            if (own := _labels_of(self.records[key])) and own[0] in labels:
                return key
        # The error was raised by the agent's code, perhaps about the last answer that it got.
        if any(isinstance(error, OutcomeUnknown) for error in errors):
            return next((k for k in keys[::-1] if self.records[k].get("status") == "unknown"), None)
        answers = (
            key for key in keys[::-1] if _is_work(self.records[key]) or _is_agent(self.records[key])
        )
        last = next(answers, None)
        return last if last is not None and _is_objected_to(self.records[last], errors) else None

    def _open_keys_in(self, path: str) -> list[str]:
        """Return a scope's keys in the order of their ends, but none inside work that succeeded."""
        succeeded = {key for key, record in self.records.items() if _has_succeeded(record)}
        keys = (key for key in self.records if key.startswith(path + "/"))
        keys = (key for key in keys if succeeded.isdisjoint(_enclosing(key)))
        return sorted(keys, key=self._last_write.__getitem__)

    # Changing the records

    def _loosen_tail(self, path: str) -> None:
        """Let the retry skip what a scope recorded after its last call, as it was failing."""
        scopes_with_work = {
            scope
            for key, record in self.records.items()
            if _is_work(record)
            for scope in _enclosing(key)
        }
        for key in reversed(self._open_keys_in(path)):
            record = self.records[key]
            if _is_work(record) or (_has_succeeded(record) and key in scopes_with_work):
                return
            record["optional"] = True

    def _forget_what_followed(self, failed: str, path: str) -> None:
        """Deal with the work that began after a failure, in its own scope and those around it."""
        failed_at, enclosing = self._last_write[failed], {"", *_enclosing(failed)}
        later: dict[str, list[str]] = {}
        for key in self.records:
            outermost = [each for each in (key, *_enclosing(key)) if each not in enclosing][-1:]
            if outermost and self._began[outermost[0]] > failed_at and key != path:
                later.setdefault(outermost[0], []).append(key)
        parallel = self._branches_beside(enclosing)
        for work, keys in later.items():
            is_kept = work in parallel or _has_succeeded(self.records.get(work, {}))
            is_kept = is_kept or any(_may_have_effect(self.records[key]) for key in keys)
            for key in keys:
                if is_kept:
                    self.records[key]["optional"] = True
                else:
                    self._drop(key)

    def _branches_beside(self, scopes: set[str]) -> set[str]:
        """Return the paths of all branches of the gathers that any of these scopes is in."""
        found: set[str] = set()
        for key, record in self.records.items():
            if "branches" in record:
                gathering_scope = key.rsplit("/", 2)[0]
                paths = {f"{gathering_scope}/{name}" for name in record["branches"]}
                found |= set() if paths.isdisjoint(scopes) else paths
        return found

    def _reopen(self, key: str) -> None:
        record = self.records[key]
        if "tool" in record:
            self._reopen_call(key, record)
        elif "child" not in record and "ended" not in record:
            self._drop(key)
            if "abandoned" in record and "raised" in record:  # a wait that is to begin afresh
                for inner in [each for each in self.records if each.startswith(key + "/")]:
                    self._drop(inner)

    def _reopen_call(self, key: str, record: Record) -> None:
        raw = record.get("raw") or {}
        is_unknown = record.get("status") == "unknown" or raw.get("unknown")
        is_unknown = is_unknown or ("once" in record and "error" in raw and not raw["may_repeat"])
        for name in _OUTCOME_OF_CALL:
            record.pop(name, None)
        if "out" in raw:  # only middleware failed, so the tool's own output stands
            record["raw"] = raw
        elif not is_unknown and record.get("began"):
            record["settled"] = record["began"]
            record["earlier_retries"] = len(record.get("retries", ()))
        for inner in [each for each in self.records if each.rpartition("/")[0] == key]:
            if (self.records[inner].get("decision") or {}).get("action") == "reject":
                self._drop(inner)
        inner_keys = [each for each in self.records if each.startswith(key + "/")]
        if (
            "raw" in record
            or is_unknown
            or any(_may_have_effect(self.records[k]) for k in inner_keys)
        ):
            return
        # It had no effect, so corrected code is free to make another call instead.
        for each in (key, *inner_keys):
            self.records[each]["optional"] = True
        if not record.get("began"):
            del self.records[key]

    def _reopen_unfinished(self, child_id: Callable[[str], str]) -> None:
        """Have open questions asked again, and child runs that did not succeed continued."""
        continued: list[str] = []
        for key, record in [*self.records.items()]:
            path = key.rpartition("/")[0]
            # A continued child asks for itself, also about whatever its loss left in doubt.
            if "item" in record and ("decision" not in record or is_inside(key, continued)):
                self._drop(key)
            elif "child" in record and path not in self.records:
                if "end" in record and not record["end"].get("error"):
                    continue
                continued.append(path)
                # The child may have been cancelled before it began to continue an earlier one.
                record["continues"] = [record["child"], *record.get("continues", ())]
                record["child"] = child_id(path)
                for name in ("end", "error", "taken"):
                    record.pop(name, None)

    def _drop(self, key: str) -> None:
        if "usage" in (record := self.records.pop(key)):
            self._dropped.add({"usage": record["usage"], "steps": record.get("steps", 1)})


def _without_repetitions(writes: Iterable[tuple[str, Record]]) -> list[tuple[str, Record]]:
    """Keep the first of equal writes. After a lost reply, a journal has some of them twice."""
    first: dict[str, tuple[str, Record]] = {}
    for write in writes:
        first.setdefault(digest(write), write)
    return [*first.values()]


def _enclosing(key: str) -> Iterator[str]:
    """Yield the paths of the scopes around a record, innermost first, but not the root's."""
    while key := key.rpartition("/")[0]:
        yield key


def _error_in(record: Record) -> Record | None:
    error: Record | None = (
        record.get("error") or record.get("interrupted") or record.get("end", {}).get("error")
    )
    return error


def _labels_of(record: Record) -> list[str]:
    """Return the label of a record's error, followed by those of the errors that led to it."""
    labels, error = [*record.get("raised", ())], _error_in(record)
    while error is not None:
        labels.append(error_label(error))
        error = error.get("cause")
    return [*labels, *record.get("trail", ())]


def _errors_of(record: Record) -> list[Exception]:
    errors, error = [], _error_in(record)
    while error is not None:
        errors.append(load_error(error))
        error = error.get("cause")
    return errors


def _is_objected_to(record: Record, errors: list[Exception]) -> bool:
    """Return whether an agent's own error is its reaction to the answer that a record holds."""
    kinds: tuple[type[Exception], ...] = ()
    if _is_agent(record) or "child" in record:
        is_limit = any(isinstance(error, LimitExceeded | RunTimeout) for error in errors)
        return _error_in(record) is not None and not is_limit
    if "item" in record:
        kinds = (Rejected,) if (record.get("decision") or {}).get("action") == "reject" else ()
    elif "wait" in record:
        kinds = (InvalidOutput,) if record.get("signal") else (SignalTimeout,)
    elif "tool" not in record:
        kinds = (InvalidOutput, ModelError)
    return any(isinstance(error, kinds) for error in errors)


def _is_agent(record: Record) -> bool:
    """Return whether a record is of a delegation."""
    return "out" in record and "tool" not in record


def _is_work(record: Record) -> bool:
    """Return whether a record is of a tool, a model, a child run, a question or a wait."""
    is_model_call = "usage" in record and record.get("steps", 1) > 0
    return is_model_call or not record.keys().isdisjoint(("tool", "child", "item", "wait"))


def _has_succeeded(record: Record) -> bool:
    return "out" in record and "error" not in record


def _may_have_effect(record: Record) -> bool:
    return bool(record.get("began")) or "child" in record
