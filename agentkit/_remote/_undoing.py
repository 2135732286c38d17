"""Undoing calls, newest first. A child run's calls are undone by a task to its own agent.

This works from the stored records and not from a replay. Each step is stored in the record of the
call that it is about, so an attempt that was interrupted is simply made again.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal

import anyio

from agentkit._calls._questions import ask
from agentkit._calls._reconciling import reconcile
from agentkit._calls._tool_files import load_files
from agentkit._calls._tool_function import call_hook
from agentkit._ports._store import Append
from agentkit._remote._calling import RemoteCall
from agentkit._remote._replies import ReplyMailbox
from agentkit._runs._manager import RunManager
from agentkit._runs._run import withdrawal_error
from agentkit._runs._scope import Scope
from agentkit._storage._headers import run_key
from agentkit._storage._records import (
    Record,
    UsageTotals,
    child_totals,
    is_unfinished_child,
    known_outcome,
    undo_state,
)
from agentkit._storage._retries import find_run_to_continue
from agentkit._storage._undo import LEFT_TO_UNDO, UNDO_PATH, has_work_to_undo, is_inside
from agentkit._tools._tool import Tool, tools_with_undo
from agentkit._values._errors import NotFound, OutcomeUnknown
from agentkit._values._json import digest, to_data
from agentkit._values._pending import Decision
from agentkit._values._result import Result
from agentkit._values._task import Task

log = logging.getLogger("agentkit")
_REMOTE_LEASE = 30.0
_CHOICES = "Approve to try the undo again, resolve if it has been done, or reject to leave it."


class Undoer:
    """Undoes calls for the runs of one runtime."""

    def __init__(self, parts: Callable[[], tuple[RunManager, ReplyMailbox]]) -> None:
        self._parts = parts

    async def undo_calls(self, scope: Scope) -> None:
        """Undo the calls inside a scope of a run that goes on afterwards."""
        await scope.run.commit()
        undoing = _Undoing(scope, scope.run.id, *self._parts())
        records = await undoing.read_records(scope.path)
        await undoing.undo(records, {key: True for key in records if is_inside(key, [scope.path])})

    async def undo_run(self, scope: Scope) -> Any:
        """Undo what is due in a root run, or what the caller of a child run asks for.

        Returns:
            The calls of the run that was undone, as its caller records them.
        """
        run, wanted = scope.run, scope.run.request.undo or {"runs": [scope.run.id], "all": False}
        repository = run.services.repository
        target = await run.suspend_on_outage(
            find_run_to_continue(repository.headers, wanted["runs"])
        )
        if target is None:
            raise NotFound(
                f"The run {wanted['runs'][0]!r} has been deleted, so its calls are not known."
            )
        undoing = _Undoing(scope, target.run_id, *self._parts())
        records = await undoing.read_records("")
        due = await run.suspend_on_outage(repository.records_to_undo(records))
        await undoing.undo(records, dict.fromkeys(records, True) if wanted["all"] else due)
        totals = UsageTotals.of(records.values())
        return None if run.is_root else child_totals(totals.usage, 0, totals.calls)["calls"]


class _Undoing:
    """One pass over the journal of the run `target_id`, made by the run that `scope` is in."""

    def __init__(
        self, scope: Scope, target_id: str, manager: RunManager, mailbox: ReplyMailbox
    ) -> None:
        self._scope = scope.aside(UNDO_PATH)
        self._scope.config.budgets = ()
        self._run = scope.run
        self._target_id = target_id
        self._manager = manager
        self._mailbox = mailbox

    async def read_records(self, path: str) -> dict[str, Record]:
        """Read the journal, after ending the child runs in a scope so that they call no more."""
        run, repository = self._run, self._run.services.repository
        header = await run.suspend_on_outage(repository.get_header(self._target_id))
        records = (await run.suspend_on_outage(repository.load(self._target_id, header))).records
        for key, record in records.items():
            if (
                is_unfinished_child(record)
                and is_inside(key, [path])
                and not is_inside(key, [UNDO_PATH])
            ):
                await run.suspend_on_outage(
                    run.cancel_child(record, withdrawal_error(timed_out=False))
                )
                record |= await run.suspend_on_outage(repository.read_child_totals(record))
        return records

    async def undo(self, records: Mapping[str, Record], keys: Mapping[str, bool]) -> None:
        """Undo what the records with these keys have left to undo, and update the records."""
        keys = {key: is_whole for key, is_whole in keys.items() if has_work_to_undo(records[key])}
        tools = {key: await self._find_tool(records[key]) for key in keys if "tool" in records[key]}
        self._run.activity.begin_call()
        try:
            for key, tool in tools.items():
                if known_outcome(records[key]) is None:
                    await self._settle(key, records[key], tool)
            for key in reversed(keys):
                if key in tools:
                    await self._undo_call(key, records[key], tools[key])
                else:
                    await self._undo_child(key, records[key], is_whole=keys[key])
        finally:
            self._run.activity.end_call()

    async def _find_tool(self, record: Record) -> Tool:
        """Return the tool of a call, or block the run until a process that has it goes on."""
        name, state = record["tool"], self._scope.state
        if (tool := self._run.services.undoable_calls.get(record["key"])) is not None:
            return tool
        agents = [state.agent] if state.agent.name == record["agent"] else []
        agents += self._manager.agents_named(record["agent"])
        for tools in (*(agent.tools for agent in agents), self._scope.added_tools):
            if (tool := tools.get(name)) is not None and tool.undo is not None:
                return tool
        named = {t.undo: t for t in [*tools_with_undo] if name in (t.name, *t.aliases)}
        if len(named) == 1:
            return named.popitem()[1]
        problem = "several different tools" if named else "no tool"
        error = NotFound(
            f"Run {self._run.root_id!r} must undo a call of {name!r}, but this process has "
            f"{problem} of that name with an undo. Start the agent {record['agent']!r}, with "
            "that tool among its tools."
        )
        log.warning("%s", error)
        self._run.block(error)
        await self._run.abort(error, resumable=True)

    # A tool call

    async def _settle(self, key: str, record: Record, tool: Tool) -> None:
        """Find out whether a call that is in doubt took effect."""
        found, path = {}, self._path(key, "doubt")
        if tool.reconcile is not None and self._run.journal.peek(path) is None:
            found = await reconcile(self._scope, tool, record, UNDO_PATH, has_ended=False)
        fields = {name: value for name, value in found.items() if name == "reconciled"}
        if found.get("reconciled", "failed") == "failed":
            decision = await self._ask(
                path,
                record,
                f"Tool {tool.name!r} may or may not have had its effect, and its work must be "
                "undone. If it did, resolve this with its output, or approve to undo it without "
                "one. If it did not, reject.",
                about="call",
            )
            found = {"out": decision.output} if decision else {}
        fields |= {"found": {"out": found["out"]}} if "out" in found else {"undo": "skipped"}
        await self._update(key, record, fields)

    async def _undo_call(self, key: str, record: Record, tool: Tool) -> None:
        is_unrecorded = self._scope.config.after_restore and "undo_after_restore" not in record
        if is_unrecorded and undo_state(record) == "available":
            await self._update(key, record, {"undo": "unknown", "undo_after_restore": True})
        while (state := undo_state(record)) in LEFT_TO_UNDO:
            tries = record.get("undo_tries", 0)
            if state != "available":
                what = "may or may not have been made"
                if state == "failed":
                    what = f"failed with {record['undo_error']}"
                reason = f"The undo of a call of {tool.name!r} {what}. {_CHOICES}"
                decision = await self._ask(self._path(key, f"ask#{tries}"), record, reason)
                if decision.action != "approve":
                    await self._update(key, record, {"undo": "done" if decision else "skipped"})
                    return
            await self._run.admit(UNDO_PATH, f"undo {tool.name}")
            # No timeout cuts an undo short. If the whole run is stopped, its outcome is unknown.
            await anyio.lowlevel.checkpoint_if_cancelled()
            with anyio.CancelScope(shield=True), self._run.linked_cancel_scope():
                await self._update(key, record, {"undo": "unknown", "undo_tries": tries + 1})
                await self._update(key, record, await self._call_undo(key, record, tool))
            await anyio.lowlevel.checkpoint_if_cancelled()

    async def _call_undo(self, key: str, record: Record, tool: Tool) -> Record:
        assert tool.undo is not None
        path, own_key = (
            self._path(key, f"try#{record['undo_tries']}"),
            digest([record["key"], "undo"]),
        )
        scope = self._scope.aside(path, idempotency_key=own_key)
        scope.inside_tool, scope.enclosing_calls = tool.name, (*scope.enclosing_calls, UNDO_PATH)
        arguments = to_data(record.get("used", record["args"]))
        try:
            output = await load_files(scope, tool, (known_outcome(record) or {}).get("out"))
            with scope.span(f"undo {tool.name}", {"gen_ai.tool.name": tool.name}):
                await call_hook(scope, tool, tool.undo, arguments, output)
        except Exception as error:
            if self._run.suspending:
                raise
            log.exception("The undo of tool %r raised", tool.name)
            state = "unknown" if isinstance(error, OutcomeUnknown) else "failed"
            return {"undo": state, "undo_error": type(error).__name__}
        return {"undo": "done"}

    # A child run

    async def _undo_child(self, key: str, record: Record, *, is_whole: bool) -> None:
        wanted = {"runs": [record["child"], *record.get("continues", ())], "all": is_whole}
        while True:
            path = self._path(key, f"try#{(tries := record.get('undo_tries', 0))}")
            result = await self._send_undo(path, record["to"], wanted)
            if result.ok:
                await self._update(key, record, {"calls": result.output, "undo_tries": tries + 1})
                return
            reason = f"Agent {record['to']!r} could not undo its calls: {result.error} {_CHOICES}"
            decision = await self._ask(self._path(key, f"ask#{tries}"), record, reason)
            fields: Record = {"undo_tries": tries + 1}
            if decision.action != "approve":
                state = "done" if decision else "skipped"
                fields["calls"] = [
                    call | {"undo": state} if call.get("undo") in LEFT_TO_UNDO else call
                    for call in record["calls"]
                ]
                fields["end"] = record.get("end") or {"by": record["to"]}  # so that they stand
            await self._update(key, record, fields)
            if decision.action != "approve":
                return

    async def _send_undo(self, path: str, agent: str, wanted: Record) -> Result[Any]:
        scope = self._scope.aside(path)
        scope.enclosing_calls = (*scope.enclosing_calls, UNDO_PATH)
        call = RemoteCall(
            scope,
            Task("Undo the calls of an earlier task."),
            name=agent,
            lease=_REMOTE_LEASE,
            mailbox=self._mailbox,
            manager=self._manager,
            undo=wanted,
        )
        result: Result[Any] = await call.result()
        return result

    # Recording

    def _path(self, key: str, name: str) -> str:
        return f"{UNDO_PATH}/{digest([self._target_id, key])}/{name}"

    async def _ask(
        self, path: str, record: Record, reason: str, *, about: Literal["call", "undo"] = "undo"
    ) -> Decision:
        return await ask(
            self._scope,
            path,
            "in_doubt",
            reason,
            tool=record.get("tool"),
            arguments=record.get("used", record.get("args")),
            undoing=about,
            enclosing_calls=(*self._scope.enclosing_calls, UNDO_PATH),
        )

    async def _update(self, key: str, record: Record, fields: Record) -> None:
        """Store fields in a record of the target's journal, and show them in this run's totals."""
        if self._target_id == self._run.id:
            self._run.journal.add(key, fields)
            await self._run.commit()
        else:
            await self._run.commit([Append(run_key(self._target_id), [[[key, fields]]])])
        before = UsageTotals.of([record]).calls
        record |= fields
        for old, new in zip(before, UsageTotals.of([record]).calls, strict=False):
            self._scope.state.replace_call(old, new)
