"""A run's header: the stored value that says what it is and how it stands."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from agentkit._journal._journal import Record, read_records
from agentkit._journal._questions import forget_question
from agentkit._journal._tally import Tally
from agentkit._ports._store import Delete, Put, Store, Write, store_key
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import Conflict
from agentkit._values._json import load_dataclass
from agentkit._values._pending import Decision, Pending, load_pending
from agentkit._values._result import Result
from agentkit._values._task import Task

Header = dict[str, Any]
RunStatus = Literal["running", "paused", "completed", "failed", "cancelled"]
TRACE = "/trace"  # the record that holds the first attempt's span, which later ones continue
FINAL = frozenset({"completed", "failed", "cancelled"})


@dataclass(slots=True, kw_only=True)
class RunInfo:
    """A stored run. A `running` one may have lost its process: see `Runtime.recover`."""

    run_id: str
    agent: str
    status: RunStatus
    task: Task[Any]
    user_id: str | None
    tenant_id: str | None
    session_id: str | None
    parent_id: str | None
    """The run that made this one by a remote delegation or an award."""
    started_at: float
    updated_at: float
    result: Result[Any] | None = None
    """From `inspect` only: the result, or for an unfinished run its totals so far."""
    questions: Sequence[Pending] = ()
    """From `inspect` only: all that people were asked, each with its `decision` if it has one."""


def run_key(run_id: str) -> str:
    """Holds the header as its value and the journal as its log."""
    return "run/" + store_key(run_id)


def open_key(run_id: str) -> str:
    """Exists while the run is unfinished, so that recovery reads no finished ones."""
    return store_key("open", run_id)


def run_info(run_id: str, header: Header) -> RunInfo:
    terms = header["terms"]
    return RunInfo(
        run_id=run_id,
        agent=header["agent"],
        status=header["status"],
        task=Task.from_data(header["task"]),
        user_id=terms.get("user_id"),
        tenant_id=terms.get("tenant_id"),
        session_id=terms.get("session_id"),
        parent_id=header.get("parent"),
        started_at=header["started"],
        updated_at=header.get("updated") or header["started"],
    )


def stored_result(run_id: str, header: Header, records: dict[str, Record]) -> Result[Any]:
    tally = Tally()
    tally.add_records(records.values())
    end, status = header.get("end", {}), header["status"]
    return Result(
        status="completed" if status == "completed" else "failed" if status in FINAL else "paused",
        output=end.get("out"),
        error=load_error(end["error"]) if "error" in end else None,
        agent=end.get("by", header["agent"]),
        run_id=run_id,
        session_id=header["terms"].get("session_id"),
        usage=tally.usage,
        steps=tally.steps,
        calls=tally.calls,
        duration=header.get("elapsed", 0.0),
        trust=end.get("trust", "trusted"),
        trace_id=records[TRACE]["parent"].split("-")[1] if TRACE in records else None,
    )


def questions_in(records: dict[str, Record]) -> list[Pending]:
    items = []
    for record in records.values():
        if "item" in record:
            items.append(item := load_pending(record["item"]))
            item.decision = (
                load_dataclass(Decision, record["decision"]) if "decision" in record else None
            )
    return items


def unanswered(records: dict[str, Record]) -> list[Write]:
    """Writes that withdraw the open questions of a run that is over."""
    items = questions_in(records)
    return [Delete(store_key("pending", item.id)) for item in items if item.decision is None]


def erasure(run_id: str, records: dict[str, Record]) -> list[Write]:
    """Writes that remove a finished run from the store."""
    questions = [write for item in questions_in(records) for write in forget_question(item.id)]
    return [Delete(run_key(run_id)), *questions]


async def cancel_tree(
    store: Store, run_id: str, error: Exception, *, unborn: Header | None = None
) -> list[str]:
    """End a run and its child runs from outside, fencing off their owners. Returns those ended.

    With `unborn`, a run that has not begun is stored as cancelled, so that it never will.
    """
    key = run_key(run_id)
    while True:
        entry = await store.get(key)
        header = unborn if entry is None else entry.value
        if header is None or header.get("status") in FINAL:
            return []
        end = {"status": "cancelled", "updated": time.time(), "end": {"error": dump_error(error)}}
        with suppress(Conflict):
            ending = Put(key, header | end, expect=entry.version if entry else 0)
            await store.commit([ending, Delete("lease/" + key), Delete(open_key(run_id))])
            break
    records, ended = await read_records(store, key), [run_id]
    if writes := unanswered(records):
        await store.commit(writes)
    for record in records.values():
        if "child" in record:
            ended += await cancel_tree(store, record["child"], error)
    return ended
