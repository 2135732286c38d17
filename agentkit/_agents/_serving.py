"""Tasks that arrive over the bus: each becomes a run, and its caller is kept informed.

A task's content has `task` and `run_id`, and from another agent also `parent`, `root`, `timeout`,
`beat`, `stream` and `decisions`. Replies are `confirm` (stored, and again every `beat` seconds),
`inform` with `events`, and at last `inform` or `failure` with `result`, or `failure` with `error`.
"""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import anyio

from agentkit._agents._launch import prepare
from agentkit._agents._replies import tell
from agentkit._calls._terms import Terms
from agentkit._journal._questions import answer
from agentkit._runs._options import RunOptions
from agentkit._runs._root import Run
from agentkit._values._error_codec import dump_error
from agentkit._values._errors import DataError, StoreError, UsageError
from agentkit._values._events import Event, PausedEvent, ResultEvent
from agentkit._values._json import load_dataclass
from agentkit._values._message import Message
from agentkit._values._pending import Decision
from agentkit._values._signal import Signal
from agentkit._values._task import Task

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent
    from agentkit._agents._runtime import Runtime

log = logging.getLogger("agentkit")


async def accept(runtime: "Runtime", agent: "BaseAgent[Any]", message: Message) -> None:
    """Returns once the run is stored, which is when the message may count as handled."""
    replies = runtime._replies
    if message.reply_to == replies.address:
        exchange = replies.exchanges.get(message.conversation_id or "")
        if exchange is None:  # the caller has given up
            return
        if exchange.caller is not None:  # it runs the child itself, under its live context
            exchange.feed.put(agent)
            return
    try:
        served = _Served(runtime, agent, message)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"Not a task: {error!r}") from None
    runtime._core.start_soon(served.serve)
    while not served.acknowledged:
        await served.changed.wait()


class _Served:
    def __init__(self, runtime: "Runtime", agent: "BaseAgent[Any]", message: Message) -> None:
        content = message.content
        if isinstance(content, str):
            content = {"task": {"prompt": content}}
        self._runtime = runtime
        self._message = message
        self._beat = float(content.get("beat", 0))
        self._decisions = {
            k: load_dataclass(Decision, v) for k, v in content.get("decisions", {}).items()
        }
        self._events: list[Event] = []
        self._recorded = self._over = self.acknowledged = False
        self.changed = Signal()
        terms = Terms()
        terms.restore(message.terms or {})
        options: RunOptions = {"run_id": content.get("run_id")}
        limits = [t for t in (content.get("timeout"), agent.timeout) if t is not None]
        options["timeout"] = min(limits, default=None)
        listener = self._on_event if content.get("stream") else None
        task = Task.from_data(content["task"])
        run = self._run = prepare(runtime._core, agent, task, options, terms, listener)
        run.trust, run.trace_parent, run.owned = message.trust, message.traceparent, True
        run.parent_id, run.root_id = content.get("parent"), content.get("root")
        run.on_recorded = self._on_recorded

    async def serve(self) -> None:
        reply = self._reply("failure", {"stopped": True, "error": "The agent's runtime closed."})
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._report)
                reply = await self._outcome(self._run) or reply
                self._over = True
                self.changed.notify()
        finally:
            self.acknowledged = True
            self.changed.notify()
            with anyio.move_on_after(2, shield=True):
                try:
                    await tell(self._runtime.bus, reply)
                except DataError as error:
                    content = {"error": str(error), "raised": dump_error(error)}
                    await tell(self._runtime.bus, self._reply("failure", content))

    async def _outcome(self, run: Run) -> Message | None:
        try:
            for item, decision in self._decisions.items():
                with suppress(UsageError):  # a shared store has it already
                    await answer(run.core.store, item, decision)
            result = await run.execute()
        except StoreError:  # the caller sends the task again
            return None
        except Exception as error:
            return self._reply("failure", {"error": str(error), "raised": dump_error(error)})
        if run.interrupted(result):
            return None
        reply = self._reply("failure" if result.error else "inform", {"result": result.to_data()})
        reply.trust = result.trust
        return reply

    async def _report(self) -> None:
        bus = self._runtime.bus
        while not (self._recorded or self._over):
            await self.changed.wait()
        sign = self._reply("confirm", {"address": self._runtime._replies.address})
        due = anyio.current_time()
        while self._events or not self._over:
            if self._beat and anyio.current_time() >= due:
                due = anyio.current_time() + self._beat
                await tell(bus, sign)
            if not self.acknowledged:
                self.acknowledged = True
                self.changed.notify()
            if self._events:
                events, self._events = self._events, []
                with suppress(DataError):  # an event too large to send is in the result too
                    await tell(
                        bus, self._reply("inform", {"events": [e.to_data() for e in events]})
                    )
            elif not self._over:
                with anyio.move_on_after(due - anyio.current_time() if self._beat else None):
                    await self.changed.wait()

    def _reply(self, performative: Any, content: dict[str, Any]) -> Message:
        return self._message.reply(performative, content, sender=self._run.agent.name)

    def _on_recorded(self) -> None:
        self._recorded = True
        self.changed.notify()

    def _on_event(self, event: Event) -> None:
        if not isinstance(event, PausedEvent | ResultEvent):
            self._events.append(event)
            self.changed.notify()
