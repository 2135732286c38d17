"""Reads a run's journal as a tree of steps, for a run that has no trace.

The keys of the records give the tree. A record has times only if somebody wanted all of the run's
events, as a run with `record_events=True` does.
"""

import re
from collections.abc import Mapping
from typing import Any

from agentkit._storage._headers import FINAL_STATUSES, RunHeader, StoredRun, run_info
from agentkit._storage._records import Record
from agentkit._storage._retry_journal import EARLIER_USAGE
from agentkit._values._json import digest, to_json
from agentkit._values._steps import StepRow, StepTree
from agentkit._values._usage import load_usage

_DELEGATION = re.compile(r"(.+):[0-9a-f]{20}#\d+")
_MODEL_CALL = re.compile(r"(interrupted-)?model(:[0-9a-f]{20})?#\d+")
_MAX_TEXT = 2000
_OPEN = ("unfinished", "waiting")


def tree_of_journal(run: StoredRun, children: Mapping[str, StoredRun]) -> StepTree:
    """Return the steps of a run, with those of the child runs in `children`, which is by id."""
    tree = _Tree(children)
    info, header = run_info(run.run_id, run.header), run.header
    root = tree.add(run.run_id, None, f"invoke_agent {info.agent}", info.status)
    root["attributes"] |= {"agentkit.run.id": run.run_id, "agentkit.run.root": run.run_id}
    _describe_agent(root, info.agent, header.get("end", {}))
    _set_times(root, info.started_at, info.updated_at if run.is_finished else None)
    tree.add_records(run, root)
    rows = tree.finish()
    origin = root["start"] or 0.0
    for row in rows:
        if row["start"] is not None:
            row["start"] -= origin
    return StepTree(id=run.run_id, origin=origin, source="journal", spans=rows)


class _Tree:
    """Collects rows, with their times in seconds since the epoch."""

    def __init__(self, children: Mapping[str, StoredRun]) -> None:
        self._children = children
        self._rows: dict[str, StepRow] = {}
        self._approvals: dict[tuple[str, str], Record] = {}  # by the run and the call's key

    def add(self, id: str, parent: StepRow | None, name: str, status: str) -> StepRow:
        row = self._rows[id] = StepRow(
            id=id,
            parent=parent["id"] if parent else None,
            name=name,
            start=None,
            duration=None,
            status=status,
            error=None,
            tokens=0,
            usd=0.0,
            attributes={},
            events=[],
            links=(),
        )
        return row

    def add_records(self, run: StoredRun, top: StepRow) -> None:
        """Add the steps in a run's journal below `top`."""
        owners = {"": top}  # for each scope, the row under which its steps go

        def owner_of(path: str) -> StepRow:
            if path not in owners:
                parent = owner_of(path.rpartition("/")[0])
                owners[path] = self._add_step(run, path, parent) or parent
            return owners[path]

        for key, record in run.records.items():
            if "item" in record and record["item"]["tool"] is not None:
                self._approvals[run.run_id, key.rpartition("/")[0]] = record["item"]
        for key in run.records:
            owner_of(key)

    def _add_step(self, run: StoredRun, path: str, parent: StepRow) -> StepRow | None:
        """Add the row for a record or a scope, unless it is only the library's bookkeeping."""
        name, record = path.rpartition("/")[2].replace("%2F", "/"), run.records.get(path, {})
        if "child" in record:
            self._add_child(record, parent)
            return None
        if "item" in record and record["item"]["id"] in self._rows:  # a child run's question
            return None
        if "decided" in record and _names_its_scope(path, record):
            return None
        if _names_its_scope(inner := f"{path}/ctx.decision#0", run.records.get(inner, {})):
            record = run.records[inner]
        item = self._approvals.get((run.run_id, path))
        if not record and item is not None and name.startswith(f"{item['tool']}:"):
            record = {"tool": item["tool"], "args": item["arguments"]}  # it has yet to begin
        row_id = record["item"]["id"] if "item" in record else f"{run.run_id}{path}"
        row = self.add(row_id, parent, name, "completed")
        if not _describe(row, name, record, run.header):
            del self._rows[row_id]
            return None
        if "times" in record and row["start"] is None:
            began, ended = record["times"]
            ended = began if "decided" in record else ended
            _set_times(row, began, None if row["status"] in _OPEN else ended)
        if record.get("error"):
            row["error"] = _error_text(record["error"])
        if "decided" in record and f"{path}/ctx.raised" in run.records:
            row["status"] = "failed"
        if row["status"] == "unfinished" and run.header["status"] != "running":
            row["status"] = "interrupted" if run.is_finished else "waiting"
        return row

    def _add_child(self, record: Record, stand_in: StepRow) -> None:
        stand_in["attributes"]["child run"] = record["child"]
        if (child := self._children.get(record["child"])) is not None:
            self.add_records(child, stand_in)
        elif "usage" in record:
            _set_usage(stand_in, record)

    def finish(self) -> list[StepRow]:
        """Give each row the usage of the rows below it, and stretch its time to cover theirs."""
        for row in reversed(self._rows.values()):
            if (parent := self._rows.get(row["parent"] or "")) is None:
                continue
            parent["tokens"] += row["tokens"]
            parent["usd"] += row["usd"]
            if row["start"] is not None:
                _cover(parent, row["start"], row["duration"])
        short_ids = {row_id: digest(row_id) for row_id in self._rows}
        for row in self._rows.values():
            row["id"], row["parent"] = short_ids[row["id"]], short_ids.get(row["parent"] or "")
        return [*self._rows.values()]


def _names_its_scope(key: str, record: Record) -> bool:
    """Return whether this is a decision whose scope holds the work that was chosen, as a plan's."""
    scope, _, name = key.rpartition("/")
    if "decided" not in record or name != "ctx.decision#0":
        return False
    return bool(scope.rpartition("/")[2].rpartition("#")[0] == record["decided"]["choice"])


def _describe(row: StepRow, name: str, record: Record, header: RunHeader) -> bool:
    """Fill in a row from its record, and return False if the record is not worth showing."""
    if "tool" in record:
        _describe_tool_call(row, record)
    elif "item" in record:
        _describe_question(row, record, header)
    elif "wait" in record:
        _describe_wait(row, record, header)
    elif "decided" in record:
        row["name"] = "{kind} {choice}".format_map(record["decided"])
        _add_text(row, {"agentkit.reason": record["decided"]["reason"] or None})
    elif _MODEL_CALL.fullmatch(name) and "value" not in record and "out" not in record and record:
        _describe_model_call(row, name, record)
    elif "usage" in record:
        is_inherited = f"/{name}" == EARLIER_USAGE
        row["name"] = "charge for calls before the retry" if is_inherited else "charge"
        _set_usage(row, record)
    elif "title" in record:
        row["name"], row["status"] = f"step {record['title']}", _status_of(record)
        _add_text(row, {"output": record.get("value")})
    elif (match := _DELEGATION.fullmatch(name)) and ("out" in record or not record):
        row["name"] = f"invoke_agent {match[1]}"
        row["status"] = _status_of(record) if record else "unfinished"
        _describe_agent(row, match[1], record)
    else:
        return False
    return True


def _describe_agent(row: StepRow, name: str, outcome: Record) -> None:
    row["attributes"]["gen_ai.agent.name"] = name
    _add_text(row, {"output": outcome.get("out")})
    if outcome.get("error"):
        row["error"] = _error_text(outcome["error"])


def _describe_tool_call(row: StepRow, record: Record) -> None:
    row["name"], row["status"] = (
        f"execute_tool {record['tool']}",
        record.get("status", "unfinished"),
    )
    details = {
        "arguments": record.get("used", record.get("args")),
        "arguments before the edit": record["args"] if record.get("edited") else None,
        "output": record.get("out"),
        "undo": record.get("undo"),
    }
    _add_text(row, details)


def _describe_model_call(row: StepRow, name: str, record: Record) -> None:
    row["name"] = f"chat {record.get('title') or record.get('model') or ''}".strip()
    row["status"] = "interrupted" if name.startswith("interrupted") else _status_of(record)
    calls = "\n".join(f"{tool} {arguments}" for _, tool, arguments, *_ in record.get("asks", ()))
    _add_text(row, {"output": record.get("text") or None, "tool calls": calls or None})
    _set_usage(row, record)


def _describe_question(row: StepRow, record: Record, header: RunHeader) -> None:
    item, decision = record["item"], record.get("decision")
    row["name"] = f"wait for a person ({item['kind'].replace('_', ' ')})"
    _add_text(row, {"agentkit.reason": item["reason"]})
    _set_times(row, item["created_at"], decision["at"] if decision else None)
    if decision:
        _add_text(row, {"answer": decision["action"], "answered by": decision.get("by")})
    else:
        row["status"] = _waiting_status(header)


def _describe_wait(row: StepRow, record: Record, header: RunHeader) -> None:
    signal = record["wait"]["name"]
    row["name"] = "wait for a timer" if signal is None else f"wait for the signal {signal}"
    if "signal" in record or "error" in record:
        row["status"] = _status_of(record)
        _add_text(row, {"signal": record.get("signal")})
    else:
        row["status"] = _waiting_status(header)


def _waiting_status(header: RunHeader) -> str:
    return "cancelled" if header["status"] in FINAL_STATUSES else "waiting"


def _status_of(record: Record) -> str:
    return "failed" if record.get("error") else "completed"


def _error_text(error: Mapping[str, Any]) -> str:
    return f"{re.split('[.:]', error['type'])[-1]}: {error['text'][:_MAX_TEXT]}"


def _add_text(row: StepRow, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if value is not None:
            text = value if isinstance(value, str) else to_json(value).decode()
            is_long = len(text) > _MAX_TEXT
            row["attributes"][name] = f"{text[:_MAX_TEXT]} [cut short]" if is_long else text


def _set_usage(row: StepRow, record: Record) -> None:
    if "usage" in record:
        usage = load_usage(record["usage"])
        row["tokens"], row["usd"] = usage.total_tokens, usage.usd


def _set_times(row: StepRow, began: float, ended: float | None) -> None:
    row["start"], row["duration"] = began, None if ended is None else max(0.0, ended - began)


def _cover(row: StepRow, start: float, duration: float | None) -> None:
    """Stretch a row over a step inside it. A resumed task knows only of its latest attempt."""
    if row["start"] is None:
        row["start"] = start if row["status"] != "completed" else None
        return
    end = None
    if row["duration"] is not None:
        end = max(row["start"] + row["duration"], start + (duration or 0.0))
    _set_times(row, min(row["start"], start), end)
