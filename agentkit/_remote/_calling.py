"""The caller's side of a child run."""

import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import anyio

from agentkit._calls._messaging import bus_span
from agentkit._calls._questions import Question, ask
from agentkit._guards._budget import Amount
from agentkit._remote._child_budget import ChildBudget
from agentkit._remote._replies import (
    BUSY,
    CANCEL_PROTOCOL,
    TASK_PROTOCOL,
    Conversation,
    LocalTask,
    ReplyMailbox,
    send_reply,
)
from agentkit._runs._agent import Agent
from agentkit._runs._manager import RunManager
from agentkit._runs._recording import without_recorder
from agentkit._runs._request import RunRequest
from agentkit._runs._run import withdrawal_error
from agentkit._runs._scope import Operation, Scope, notify_observers
from agentkit._runs._waiting import outcome_of, wait
from agentkit._storage._event_log import UnfinishedMessages
from agentkit._storage._headers import FINAL_STATUSES
from agentkit._storage._records import (
    Record,
    UsageTotals,
    child_run_id,
    child_totals,
    is_unfinished_child,
)
from agentkit._storage._signals import StoredSignal
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import (
    AgentLost,
    AgentStopped,
    BusError,
    Conflict,
    DataError,
    MailboxFull,
    OutcomeUnknown,
    RunCancelled,
    RunTimeout,
    StoreError,
    UnknownReceiver,
)
from agentkit._values._events import load_event
from agentkit._values._json import to_data
from agentkit._values._message import Message
from agentkit._values._pending import Pending, load_pending
from agentkit._values._result import Result, failed_result, had_effect
from agentkit._values._task import Task
from agentkit._values._waits import StoredWait


class _NoResult(Exception):
    """The child did not report a result, so the store must be asked what it did."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


class RemoteCall(Operation[Record]):
    """A task that is sent over the bus. Its value is the record's `end`.

    The child's id comes from the caller's path, so sending the task again joins the same run.
    The record holds that id, then the child's totals as last known, and finally how it ended.

    Args:
        scope: The scope of the agent that stands in for the remote one.
        task: What to send.
        name: The remote agent's name.
        lease: How many seconds the remote agent may be silent.
        mailbox: Where replies arrive.
        manager: The manager of the caller's runtime.
        undo: If the task is only to undo an earlier child run, the value of `RunRequest.undo`.
    """

    blocks_pause = checks_replay_first = stored_at_once = False
    has_inner_records = True

    def __init__(
        self,
        scope: Scope,
        task: Task[Any],
        *,
        name: str,
        lease: float,
        mailbox: ReplyMailbox,
        manager: RunManager,
        undo: Record | None = None,
    ) -> None:
        super().__init__(scope, scope.path + "/child")
        self._run = run = scope.run
        self._task = task
        self._name = name
        self._lease = lease
        self._mailbox = mailbox
        self._manager = manager
        self._undo = undo
        self._id = child_run_id(run.id, run.started_at, scope.path)
        self._deadline = anyio.current_effective_deadline()
        self._beat = min(lease, run.services.leases.ttl) / 4
        self._budget = ChildBudget(scope, self._id)
        self._decisions: dict[str, Any] = {}  # the answers to the child's questions
        self._child_waits: list[StoredWait] = []  # what the child last paused on
        self._outcomes: dict[str, StoredSignal | None] = {}  # of the waits among those that ended
        self._child_address: str | None = None  # of the runtime that took the task
        # Observers get the child's events as they happen. A record of events copies stored ones.
        self._observers = without_recorder(scope.config.observers)
        self._messages = UnfinishedMessages()  # that those observers have seen a part of
        self._recorded = None if run.recorder is None else run.recorder.children

    async def result(self) -> Any:
        """Return the child's `Result`, or the output that a person gave for a lost child."""
        end = await self.scope.perform(self)
        self.scope.state.lower_trust(end.get("trust", "trusted"))
        error = load_error(end["error"]) if end.get("error") else None
        if error is not None and "doubt" in end:
            return await self._ask_what_happened(end["doubt"], error)
        return Result(
            status="failed" if error else "completed",
            output=end.get("out"),
            error=error,
            agent=end.get("by", self._name),
            run_id=self._id,
        )

    def has_outcome(self) -> bool:
        return "end" in self.record or "error" in self.record

    def value(self) -> Record:
        end: Record = self.record["end"]
        return end

    async def execute(self) -> None:
        try:
            if self.record:
                await self._continue_earlier_attempt()
            while "end" not in self.record:
                items = await self._run_child()
                if "end" not in self.record:
                    await self._wait_with_child(items)
        except BaseException:
            if is_unfinished_child(self.record) and not self._run.suspending:
                await self._withdraw(timed_out=anyio.current_time() >= self._deadline)
            raise
        finally:
            await self._budget.release()

    async def _continue_earlier_attempt(self) -> None:
        run = self._run
        self._budget.count(Amount.of(UsageTotals.of([self.record]).usage))
        relayed = [r for r in run.journal.take_under(self.key).values() if "item" in r]
        self._decisions = {r["item"]["id"]: r["decision"] for r in relayed if "decision" in r}
        run.activity.begin_call()
        try:
            header = await run.suspend_on_outage(run.services.repository.find_header(self._id))
            if header is not None and header["status"] in FINAL_STATUSES:
                ended = RunCancelled("The task was cancelled.")
                await run.suspend_on_outage(self._end_from_store(ended))
                return
        finally:
            run.activity.end_call()
        await self._relay([load_pending(r["item"]) for r in relayed if "decision" not in r])

    # Waiting on behalf of the child

    async def _wait_with_child(self, items: list[Pending]) -> None:
        """Return once the child has something new to go on with. The run may pause meanwhile."""
        new_items = [item for item in items if item.id not in self._decisions]
        unanswered = await self._relay(new_items)
        if len(unanswered) < len(new_items):
            return
        waits = [each for each in self._child_waits if each["kind"] != "person"]
        while not await self._end_waits(waits):
            calls = self.scope.enclosing_calls
            await wait(self._run, calls, waits, unanswered if waits else unanswered or items)

    async def _end_waits(self, waits: list[StoredWait]) -> bool:
        """Note the outcomes of the child's timers and signals, and return whether there are any."""
        run, self._outcomes = self._run, {}
        run.activity.begin_call()
        try:
            for each in waits:
                while each["id"] not in self._outcomes and (outcome := await outcome_of(run, each)):
                    with suppress(Conflict):
                        await run.commit(outcome.writes)
                        self._outcomes[each["id"]] = outcome.signal
        finally:
            run.activity.end_call()
        return bool(self._outcomes)

    async def _relay(self, items: list[Pending]) -> list[Pending]:
        """Make the child's questions the caller's too, and return those that have no answer."""
        unanswered = []
        for item in items:
            question = Question(self.scope, f"{self.key}/{item.id}", item, is_relayed=True)
            if (decision := await self.scope.perform(question)) is None:
                unanswered.append(item)
            else:
                self._decisions[item.id] = to_data(decision)
        return unanswered

    async def _ask_what_happened(self, tools: list[str], error: Exception) -> Any:
        decision = await ask(
            self.scope,
            self.scope.next_key("ask:in_doubt"),
            "in_doubt",
            f"Agent {self._name!r} was lost after it began {', '.join(dict.fromkeys(tools))}. "
            "Doing its task again could repeat that.",
            arguments={"agent": self._name, "task": self._task.to_data(), "tools": tools},
        )
        if decision.action == "resolve":
            return decision.output
        if decision.action == "approve":
            raise error
        raise OutcomeUnknown(f"Agent {self._name!r} was lost, and its task's outcome is unknown.")

    # Sending the task

    async def _run_child(self) -> list[Pending]:
        """Have the child run until it ends or pauses, and return the items that it paused on."""
        run = self._run
        run.activity.begin_call()
        try:
            await run.admit(self.scope.path, f"call the remote agent {self._name!r}")
            self._deadline = anyio.current_effective_deadline()  # waiting may have moved it
            await self._mailbox.open()
            if is_first := not self.record:
                self.save({"child": self._id, "to": self._name})
            if self._recorded is None:
                await run.flush()
            else:
                self._recorded.begin(self._id)
                await run.commit()
            try:
                with self._recorded.following(self._id) if self._recorded else nullcontext():
                    result = await self._send_and_await_result(is_first)
            except _NoResult as no_result:
                if (pause := await run.suspend_on_outage(self._read_pause(no_result))) is None:
                    await run.suspend_on_outage(self._end_from_store(no_result.reason))
                    return []
                result = pause
            self._child_address = None
            await run.suspend_on_outage(self._copy_events(has_ended=result.status != "paused"))
            self._record_result(result)
            await self._budget.release()
            return list(result.pending)
        finally:
            run.activity.end_call()
            self._reset_messages()

    async def _send_and_await_result(self, is_first: bool) -> Result[Any]:
        with self._mailbox.expect_replies(self._id, self._name, is_task=True) as replies:
            answer = await self._send_until_answered(replies, is_first)
        if isinstance(answer, Result):
            return answer
        try:
            return await self._run_here(answer.agent)
        finally:
            answer.on_finished()

    def _task_message(self) -> Message:
        run, config = self._run, self.scope.config
        budgets, share = self._budget.grant()
        time_left = anyio.current_effective_deadline() - anyio.current_time()
        content = {
            "task": self._task.to_data(),
            "run_id": self._id,
            "parent": run.id,
            "root": run.root_id,
            "timeout": None if math.isinf(time_left) else max(time_left, 0.001),
            "beat": self._beat,
            "shared_beat": True,
            "stream": config.streaming and bool(self._observers),
            "all_events": config.wants_all_events,
            "event_log": None if self._recorded is None else self._recorded.log_id,
            "decisions": self._decisions,
            "outcomes": self._outcomes,
            "signals": run.signal_buffer,
            "inside_tool": self.scope.inside_tool,
            "share": share,
            "continues": self.record.get("continues", []),
            "must_continue": bool(self.record.get("calls")),
            "undo": self._undo,
        }
        return Message(
            "request",
            protocol=TASK_PROTOCOL,
            content=content,
            conversation_id=self._id,
            reply_to=self._mailbox.address,
            trust=self.scope.state.trust,
            terms=config.dump() | {"budgets": budgets},
        )

    async def _send_until_answered(
        self, conversation: Conversation, is_first: bool
    ) -> Result[Any] | LocalTask:
        """Send the task, and send it again whenever its agent falls silent.

        Returns:
            The child's result, or the task itself if its agent is in this runtime.

        Raises:
            _NoResult: The agent was lost, or it replied with something other than a result.
        """
        window, heard_at = self._mailbox.window_for(self._name), anyio.current_time()
        await window.slots.acquire()
        holds_slot, has_stopped = True, False
        try:
            message = self._task_message()
            while True:
                if holds_slot:
                    heard_at = max(heard_at, window.last_confirmed_at)
                if (time_left := heard_at + self._lease - anyio.current_time()) <= 0:
                    break
                error = await self._send(message)
                if isinstance(error, UnknownReceiver) and has_stopped:
                    break
                # After any other error, and after any earlier send, it may have got through.
                if is_first and isinstance(error, UnknownReceiver | MailboxFull):
                    return self._failed(error)
                is_first, has_stopped, patience = False, False, min(self._beat * 3, time_left)
                while not has_stopped:
                    if (reply := await _next_reply(conversation, patience)) is None:
                        break
                    heard_at, patience = anyio.current_time(), self._beat * 3
                    if isinstance(reply, Message) and reply.content == BUSY:
                        window.last_confirmed_at = heard_at
                    elif holds_slot:
                        holds_slot, window.last_confirmed_at = False, heard_at
                        window.slots.release()
                    if not isinstance(reply, Message):
                        return reply
                    if (result := await self._handle_reply(reply)) is not None:
                        return result
                    if has_stopped := reply.performative == "failure":
                        await anyio.sleep(0.01)  # another instance may take the task
            raise _NoResult(AgentLost(f"Agent {self._name!r} stopped answering."))
        finally:
            if holds_slot:
                window.slots.release()

    async def _send(self, message: Message) -> BusError | None:
        try:
            with bus_span(self._run.telemetry, "send", self._name, message):
                await self._mailbox.bus.send(self._name, message)
        except BusError as error:
            return error
        return None

    async def _handle_reply(self, reply: Message) -> Result[Any] | None:
        """Return the result if the reply has one, or None if the caller should go on waiting."""
        content = reply.content if isinstance(reply.content, dict) else {}
        has_all_events = await self._take_events(reply, content)
        if "result" in content:
            if not has_all_events:  # sending the task again brings them, and then the result
                return None
            self._child_waits = content.get("waits", [])
            return Result.from_data(content["result"])
        if (request := content.get("budget")) is not None:
            answer = await self._budget.extend(request, patience=self._beat)
            await self._answer(reply, request, answer)
        if "address" in content:
            if self._child_address not in (None, content["address"]):
                self._reset_messages()
            self._child_address = content["address"]
            if not self.record.get("taken"):
                self.save({"taken": True})
        if reply.performative != "failure" or content.get("stopped"):
            return None
        if "blocked" in content:
            await self._run.suspend_on_outage(self._copy_events(has_ended=False))
            self._run.block(error := load_error(content["blocked"]))
            await self._run.abort(error, resumable=True)
        if "raised" in content:
            raise _NoResult(load_error(content["raised"]))
        if self.record.get("taken"):  # its mailbox closed, but another instance may go on with it
            return None
        raise _NoResult(AgentStopped(str(content.get("error", reply.content))))

    async def _answer(self, message: Message, request: Record, answer: Record) -> None:
        message = replace(message, conversation_id=request["conversation"])
        await send_reply(self._mailbox.bus, message.reply("inform", answer))

    async def _run_here(self, agent: Agent) -> Result[Any]:
        """Run a child whose agent is in this runtime, with the caller's live configuration."""
        run, config = self._run, self.scope.config.copy()
        await self._budget.release()
        self._budget.meter.restart()
        request = RunRequest(agent, self._task, config, self._id, agent.timeout)
        config.observers, request.records_events = self._observers, self._recorded is not None
        request.trust, request.meter = self.scope.state.trust, self._budget.meter
        request.parent, request.parent_id, request.root_id = run, run.id, run.root_id
        request.parent_deadline, request.inside_tool = self._deadline, self.scope.inside_tool
        request.signal_buffer, request.given_outcomes = run.signal_buffer, self._outcomes
        request.continues, request.undo = self.record.get("continues", ()), self._undo
        request.must_continue, config.is_aside = bool(self.record.get("calls")), False
        child = self._manager.new_run(request)
        result = await self._manager.execute(child)
        if result.error is not None and child.was_interrupted_by(result.error):
            if child.status == "blocked":
                await run.suspend_on_outage(self._copy_events(has_ended=False))
                run.block(result.error)
            await run.abort(result.error, resumable=True)
        self._child_waits = [*child.waits.values()]
        return result

    def _failed(self, error: Exception) -> Result[Any]:
        return failed_result(self._name, self._id, error)

    # The child's events

    async def _take_events(self, reply: Message, content: Record) -> bool:
        """Pass on the events in a reply. Return False if it says that recorded ones are missing."""
        for event in map(load_event, content.get("events", ())):
            self._messages.note(event)
            notify_observers(self._observers, event)
        if self._recorded is None or not (batch := content.get("recorded")):
            return True
        copied = self._recorded.copy_sent(self._id, batch)
        if "conversation" in batch:
            await self._answer(reply, batch, {"copied": copied})
        return bool(copied >= batch["count"])

    async def _copy_events(self, *, has_ended: bool) -> None:
        """Bring the run's record of events up to date with the child's, if it is in this store."""
        if (recorded := self._recorded) is not None:
            with anyio.CancelScope(shield=True):  # a result that has arrived must be recorded
                await (recorded.copy_last if has_ended else recorded.copy_stored)(self._id)

    def _reset_messages(self) -> None:
        """Tell observers to discard the replies that the child's process can no longer finish."""
        for reset in self._messages.take_resets():
            notify_observers(self._observers, reset)

    # Recording the end

    def _record_result(self, result: Result[Any], doubt: list[str] | None = None) -> None:
        """Record the child's totals, and how it ended unless it has only paused."""
        fields = child_totals(result.usage, result.steps, result.calls)
        if result.status != "paused":
            fields["end"] = {
                "out": to_data(result.output),
                "error": result.error and dump_error(result.error),
                "trust": result.trust,
                "by": result.agent,
            }
            if doubt:
                fields["end"]["doubt"] = doubt
            if self._recorded is not None:
                self._recorded.end(self._id)
        self.save(fields)
        self._budget.count(Amount.of(result.usage))

    async def _read_pause(self, no_result: _NoResult) -> Result[Any] | None:
        """Return the child's result from the store, if it paused and that was too large to send."""
        repository = self._run.services.repository
        is_too_large = isinstance(no_result.reason, DataError)
        header = await repository.find_header(self._id) if is_too_large else None
        if header is None or header["status"] != "paused":
            return None
        self._child_waits = header["waits"]
        return (await repository.load(self._id, header)).result()

    async def _withdraw(self, *, timed_out: bool) -> None:
        """Stop the child, or keep it from starting, because the caller no longer wants it."""
        # If the run is interrupted before its timeout is recorded, the replay sees this error.
        reason = withdrawal_error(timed_out=timed_out)
        with anyio.CancelScope(shield=True):
            try:
                if (result := await self._ask_child_to_stop(timed_out)) is not None:
                    await self._copy_events(has_ended=result.status != "paused")
                    self._record_result(result)
                if "end" not in self.record:
                    await self._end_from_store(reason)
            except StoreError as error:
                # The caller cannot go on without knowing what the child did.
                self._run.stop(error, resumable=True)

    async def _ask_child_to_stop(self, timed_out: bool) -> Result[Any] | None:
        """Give a running child a moment to stop by itself, so that it can record its last spend."""
        if self._child_address is None:
            return None
        await self._run.journal.check_ownership()  # the child may belong to a successor by now
        with (
            self._mailbox.expect_replies(self._id, self._name, is_task=True) as conversation,
            anyio.move_on_after(self._beat),
        ):
            await self._send_cancellation(self._child_address, timed_out=timed_out)
            while isinstance(reply := await conversation.replies.get(), Message):
                content = reply.content if isinstance(reply.content, dict) else {}
                await self._take_events(reply, content)
                if "result" in content:
                    return Result.from_data(content["result"])
                if reply.performative == "failure":
                    break
        return None

    async def _end_from_store(self, error: Exception) -> None:
        """Cancel the child unless it has ended, and record what it and its descendants did."""
        repository = self._run.services.repository
        await self._run.cancel_child(self.record, error)
        if self._child_address is not None:
            await self._send_cancellation(self._child_address)
        header = await repository.get_header(self._id)
        result = (await repository.load(self._id, header)).result()
        is_unknown = header.get("placeholder") and self.record.get("taken")  # on another store
        if header.get("placeholder"):
            totals = UsageTotals.of([await repository.read_child_totals(self.record)])
            result.usage, result.steps, result.calls = totals.usage, totals.steps, totals.calls
            result.agent = self._name
        # If the child was cancelled on purpose, its calls speak for themselves. If it was lost,
        # its task is still wanted, so a person must say what its effects amount to.
        on_purpose = isinstance(result.error, RunCancelled | RunTimeout)
        was_lost = header["status"] == "cancelled" and not on_purpose
        effects = [call.tool for call in result.calls if had_effect(call)]
        self._record_result(result, doubt=effects if was_lost or is_unknown else None)
        if is_unknown:
            self._budget.charge_whole_share()

    async def _send_cancellation(self, address: str, *, timed_out: bool = False) -> None:
        """Tell the child's process at once. Otherwise it finds out at its next heartbeat."""
        notice = Message(
            "request", protocol=CANCEL_PROTOCOL, conversation_id=self._id, receiver=address
        )
        notice.content = {"timed_out": timed_out}
        with anyio.move_on_after(self._beat):
            await send_reply(self._mailbox.bus, notice)


async def _next_reply(conversation: Conversation, timeout: float) -> Message | LocalTask | None:
    with anyio.move_on_after(timeout):
        return await conversation.replies.get()
    return None
