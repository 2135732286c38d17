"""The agent's side of a task that arrives over the bus.

A task's content has `task` and `run_id`. One that another agent sends also has `parent`, `root`,
`timeout`, `beat`, `shared_beat`, `stream`, `all_events`, `event_log`, `decisions`, `share`,
`signals`, `outcomes`, `inside_tool`, `continues`, `must_continue` and `undo`. The replies are:

- `confirm` with `busy`, while the task waits in the mailbox of an agent that has no room for it.
- `confirm` with `address`, once the run is stored, and again every `beat` seconds. With
  `shared_beat`, one such message names the caller's other tasks in `also`.
- `inform` with `events` for the caller's observers, or with `budget` to ask for a larger share.
- `inform` with `recorded`, a batch of stored events, if the caller's `event_log` is on another
  store. The result then has an empty batch, from which the caller can tell that it has them all.
- At the end, `inform` or `failure` with `result` and `waits`. If there is no result, `failure`
  with `error`, and with `stopped` or `blocked` if the run is still open.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from agentkit._guards._budget import Amount, budget_state
from agentkit._remote._child_budget import GrantedAccount
from agentkit._remote._event_sender import EventSender
from agentkit._remote._replies import LocalTask, ReplyMailbox, send_reply
from agentkit._remote._task_slots import TaskSlots
from agentkit._runs._agent import Agent
from agentkit._runs._config import RunConfig
from agentkit._runs._manager import RunManager
from agentkit._runs._options import RunOptions
from agentkit._storage._event_log import read_state
from agentkit._values._error_codec import dump_error
from agentkit._values._errors import BusError, DataError, StoreError, UsageError
from agentkit._values._events import AllEvents, Event, Observer, PausedEvent, ResultEvent
from agentkit._values._json import load_dataclass, new_id
from agentkit._values._message import Message, Performative
from agentkit._values._pending import Decision
from agentkit._values._signal import Signal
from agentkit._values._task import Task

_REPLY_TIME_AT_SHUTDOWN = 2.0
_BEATS_TO_WAIT_FOR_CALLER = 8


class TaskServer:
    """Turns the tasks that a runtime's agents receive into runs."""

    def __init__(self, manager: RunManager, mailbox: ReplyMailbox) -> None:
        self._manager = manager
        self._mailbox = mailbox
        self._in_progress: dict[Hashable, ServedTask] = {}
        self._heartbeats: dict[Hashable, dict[ServedTask, None]] = {}

    async def accept(self, agent: Agent, message: Message, slots: TaskSlots) -> None:
        """Start the task's run, and return once it is stored, so that the task cannot be lost.

        Raises:
            DataError: The message is not a task.
        """
        await self._mailbox.open()
        if message.reply_to == self._mailbox.address:
            if (conversation := self._mailbox.find(message.conversation_id)) is None:
                return  # the caller has given up
            if conversation.is_task:  # the caller is here, and runs the child in its own task
                conversation.replies.put(LocalTask(agent, slots.take()))
                return
        try:
            served = ServedTask(self._manager, self._mailbox, agent, message)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"Not a task: {error!r}") from None
        if (earlier := self._in_progress.get(served.identity)) is not None:
            await earlier.confirm()  # the caller sent it again, and needs only one result
            return
        self._manager.services.tasks.start_soon(partial(self._serve, served, slots.take()))
        self._in_progress[served.identity] = served
        await served.wait_until_stored()

    async def _serve(self, served: "ServedTask", free_slot: Callable[[], object]) -> None:
        if served.beat and (group := self._manager.services.tasks.group) is not None:
            if served.heartbeat_group not in self._heartbeats:
                self._heartbeats[served.heartbeat_group] = {}
                group.start_soon(self._send_heartbeats, served.heartbeat_group, served.beat)
            self._heartbeats[served.heartbeat_group][served] = None
        try:
            await served.run(on_finished=lambda: self._in_progress.pop(served.identity))
        finally:
            free_slot()
            self._heartbeats.get(served.heartbeat_group, {}).pop(served, None)

    async def _send_heartbeats(self, group: Hashable, interval: float) -> None:
        """Tell one caller that its tasks are still in progress, until none is."""
        try:
            while True:
                await anyio.sleep(interval)
                if not self._heartbeats[group]:
                    return
                if stored := [served for served in self._heartbeats[group] if served.is_stored]:
                    await stored[0].confirm(also=[served.conversation_id for served in stored[1:]])
        finally:
            del self._heartbeats[group]


class ServedTask:
    """One task that is being run for a caller, who is kept informed."""

    def __init__(
        self, manager: RunManager, mailbox: ReplyMailbox, agent: Agent, message: Message
    ) -> None:
        content = message.content
        if isinstance(content, str):
            content = {"task": {"prompt": content}}
        self._manager = manager
        self._mailbox = mailbox
        self._message = message
        self._decisions = {
            item_id: load_dataclass(Decision, decision)
            for item_id, decision in content.get("decisions", {}).items()
        }
        self._events: list[Event] = []
        self._callers_log: str | None = content.get("event_log")
        self._event_sender: EventSender | None = None
        self._changed = Signal()
        self._is_finished = self._is_confirmed = False
        self._caller_silent_since = math.inf
        self.is_stored = False
        self.conversation_id = message.conversation_id
        self.beat = float(content.get("beat", 0))

        config = RunConfig()
        config.restore(message.terms or {})
        self._account: GrantedAccount | None = None
        if content.get("share") is not None and config.budgets and self.beat:
            self._account = GrantedAccount(Amount(*content["share"]), self._ask_for_budget)
            self._granted_budget = config.budgets[0]
            budget_state(self._granted_budget).account = self._account
        timeouts = [each for each in (content.get("timeout"), agent.timeout) if each is not None]
        options: RunOptions = {
            "run_id": content.get("run_id"),
            "timeout": min(timeouts, default=None),
        }
        listener: Observer | None = self._on_event if content.get("stream") else None
        if listener is not None and content.get("all_events"):
            listener = AllEvents(listener, is_internal=True)
        request = manager.new_request(
            agent, Task.from_data(content["task"]), options, config, listener
        )
        request.trust, request.trace_parent = message.trust, message.traceparent
        request.parent_id, request.root_id = content.get("parent"), content.get("root")
        request.signal_buffer, request.inside_tool = (
            content.get("signals"),
            content.get("inside_tool"),
        )
        request.given_outcomes = outcomes = content.get("outcomes", {})
        request.continues, request.undo = content.get("continues", ()), content.get("undo")
        request.must_continue = content.get("must_continue", False)
        request.records_events = self._callers_log is not None
        request.in_background, request.on_stored = True, self._on_stored
        self._run = manager.new_run(request)

        caller = (message.reply_to, self.conversation_id)
        self.identity = (caller, self._run.id, listener is not None, *self._decisions, *outcomes)
        """It is the same for a task that the same caller has sent again."""
        self.heartbeat_group = (
            message.reply_to if content.get("shared_beat") else caller,
            self.beat,
        )

    async def wait_until_stored(self) -> None:
        while not (self._is_confirmed or self._is_finished):
            await self._changed.wait()

    async def run(self, on_finished: Callable[[], object]) -> None:
        """Execute the run and send the last reply. `on_finished` is called between the two."""
        reply = self._reply("failure", {"stopped": True, "error": "The agent's runtime closed."})
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._report_progress)
                returning = anyio.CancelScope()
                if self._account is not None:
                    tasks.start_soon(self._return_unused_shares, self._account, returning)
                try:
                    reply = await self._execute(tasks) or reply
                finally:
                    on_finished()
                    returning.cancel()
                    if self._event_sender is not None:
                        self._event_sender.stop()
                    self._is_finished = True
                    self._changed.notify()
                    if self._account is not None:
                        self._account.detach()
            await self._send_last_reply(reply)
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(_REPLY_TIME_AT_SHUTDOWN, shield=True):
                await self._send_last_reply(reply)
            raise

    async def confirm(self, also: Sequence[str | None] = ()) -> None:
        """Tell the caller that the run is stored and in progress here."""
        if self.beat and self.is_stored:
            content = {"address": self._mailbox.address} | ({"also": also} if also else {})
            await send_reply(self._mailbox.bus, self._reply("confirm", content))

    async def _execute(self, tasks: TaskGroup) -> Message | None:
        """Return the reply that ends the task, or None if the run is still open."""
        pending_items = self._manager.services.repository.pending_items
        try:
            for item_id, decision in self._decisions.items():
                with suppress(UsageError):  # a store that is shared with the caller has it already
                    await pending_items.answer(item_id, decision, by_person=False)
            if self._callers_log is not None:
                await self._start_sending_events(tasks)
            result = await self._manager.execute(self._run)
            if self._run.status == "blocked" and self._run.left_open_by is None and result.error:
                blocked = {"error": str(result.error), "blocked": dump_error(result.error)}
                return self._reply("failure", blocked | await self._send_last_events())
            if self._run.was_interrupted_by(result.error):
                return None
            content = await self._send_last_events()
            content |= {"result": result.to_data(), "waits": [*self._run.waits.values()]}
            reply = self._reply("failure" if result.error else "inform", content)
        except StoreError:
            return None
        except Exception as error:
            return self._reply_without_result(error)
        reply.trust = result.trust
        return reply

    async def _start_sending_events(self, tasks: TaskGroup) -> None:
        """A caller that shares this store reads the recorded events from it, so it is sent none."""
        services = self._manager.services
        state = await read_state(services.store, self._run.request.parent_id or "")
        if state is None or state["id"] != self._callers_log:
            send = partial(self._ask_caller, "recorded", patience=self.beat)
            self._event_sender = EventSender(services, self._run.id, send)
            tasks.start_soon(self._event_sender.follow)

    async def _send_last_events(self) -> dict[str, Any]:
        """Return what the last reply must say about the recorded events."""
        sender = self._event_sender
        return {} if sender is None else {"recorded": await sender.finish()}

    async def _send_last_reply(self, reply: Message) -> None:
        try:
            await send_reply(self._mailbox.bus, reply)
        except DataError as error:  # the result is too large, so the caller reads it from the store
            await send_reply(self._mailbox.bus, self._reply_without_result(error))

    async def _report_progress(self) -> None:
        while not (self.is_stored or self._is_finished):
            await self._changed.wait()
        if not self._is_finished:
            await self.confirm()
        self._is_confirmed = True
        self._changed.notify()
        while self._events or not self._is_finished:
            if not self._events:
                await self._changed.wait()
                continue
            events, self._events = self._events, []
            with suppress(DataError):  # what is too large to send is in the result too
                content = {"events": [event.to_data() for event in events]}
                await send_reply(self._mailbox.bus, self._reply("inform", content))

    async def _return_unused_shares(
        self, account: GrantedAccount, until: anyio.CancelScope
    ) -> None:
        with until:
            while True:
                await anyio.sleep(self.beat)
                await account.return_unused_share(self._granted_budget)

    async def _ask_for_budget(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """Ask the caller for a larger share. If it is gone, suspend the run until it is back."""
        since, needs_answer = anyio.current_time(), request["wants_spare"]
        if needs_answer:  # it can be cancelled and made again, so silence is timed across requests
            self._caller_silent_since = since = min(self._caller_silent_since, since)
        while anyio.current_time() < since + self.beat * _BEATS_TO_WAIT_FOR_CALLER:
            answer = await self._ask_caller("budget", request, patience=self.beat * 2)
            if answer is not None:
                self._caller_silent_since = math.inf
                return answer
        if needs_answer:  # otherwise it only gave something back, and can go on
            error = BusError("The caller did not answer a request for budget.")
            self._run.stop(error, resumable=True)
        return None

    async def _ask_caller(
        self, subject: str, request: Mapping[str, Any], *, patience: float
    ) -> dict[str, Any] | None:
        """Return the caller's answer, or None if there is none in `patience` seconds."""
        conversation_id = new_id()  # so that a late answer is not taken for a later one
        asking = self._reply("inform", {subject: {**request, "conversation": conversation_id}})
        asking.reply_to = self._mailbox.address
        with (
            self._mailbox.expect_replies(conversation_id, "", is_task=True) as conversation,
            anyio.move_on_after(patience),
        ):
            await send_reply(self._mailbox.bus, asking)
            answer = await conversation.replies.get()
            if isinstance(answer, Message) and answer.performative == "inform":
                return dict(answer.content)
        return None

    def _reply(self, performative: Performative, content: dict[str, Any]) -> Message:
        return self._message.reply(performative, content, sender=self._run.request.agent.name)

    def _reply_without_result(self, error: Exception) -> Message:
        content = {"error": str(error), "raised": dump_error(error)}
        if self.is_stored:
            content["address"] = self._mailbox.address
        return self._reply("failure", content)

    def _on_stored(self) -> None:
        self.is_stored = True
        self._changed.notify()

    def _on_event(self, event: Event) -> None:
        if not isinstance(event, PausedEvent | ResultEvent):
            self._events.append(event)
            self._changed.notify()
