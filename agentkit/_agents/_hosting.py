"""A started agent: its name's lease, its mailbox, its topics and its own tasks."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import anyio
from anyio.abc import TaskGroup, TaskStatus
from opentelemetry import context

from agentkit._agents._replies import RETRY, TASK, tell
from agentkit._agents._serving import accept
from agentkit._calls._state import CURRENT
from agentkit._journal._lease import Lease
from agentkit._ports._store import store_key
from agentkit._runs._messaging import bus_span
from agentkit._values._errors import (
    AgentkitError,
    AgentStopped,
    BusError,
    StoreError,
    UsageError,
    first_error,
)
from agentkit._values._message import Message
from agentkit._values._signal import Signal

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent
    from agentkit._agents._runtime import Runtime

log = logging.getLogger("agentkit")
_ASKING = ("request", "achieve", "query")
_POLL = 0.01


class Host:
    __slots__ = (
        "_changed",
        "_reading",
        "_scope",
        "_started",
        "_tasks",
        "_topics",
        "agent",
        "runtime",
        "state",
    )

    def __init__(self, runtime: "Runtime", agent: "BaseAgent[Any]") -> None:
        self.runtime = runtime
        self.agent = agent
        self.state: Literal["stopped", "standby", "running", "draining"] = "standby"
        self._scope = anyio.CancelScope()
        self._reading: anyio.CancelScope | None = None
        self._tasks: TaskGroup | None = None
        self._topics: dict[str, anyio.CancelScope] = {}
        self._started: TaskStatus[None] | None = None
        self._changed = Signal()

    async def serve(self, task_status: TaskStatus[None]) -> None:
        """Until stopped. An error before the agent is reachable goes to whoever started it."""
        CURRENT.set(None)
        context.attach(context.Context())
        agent, self._started = self.agent, task_status
        life, core = agent._agentkit, self.runtime._core
        try:
            with self._scope:
                if life.cleanup_due and not life.delegations:
                    await life.clean_up(agent)
                await life.initialize(agent, core)
                while True:
                    try:
                        await (self._serve_as_owner() if agent.exclusive else self._serve())
                    except* BusError as outage:
                        if self._started is not None:
                            raise
                        log.error(
                            "Agent %r lost its bus, and will retry: %s",
                            agent.name,
                            first_error(outage),
                        )
                        self.state = "standby"
                        await anyio.sleep(RETRY)
        except Exception as error:
            if self._started is not None:
                raise first_error(error) from None
            log.exception("Agent %r has stopped on an error", agent.name)
        finally:
            if life.cleans_up and life.delegations:  # only their callers can cancel them
                life.cleanup_due = True
                core.initialized.append(agent)
            else:
                with anyio.CancelScope(shield=True):
                    await life.clean_up(agent)
            self.state, life.host = "stopped", None
            self.runtime._forget(agent)
            self._changed.notify()
        self._ready()

    def stop_reading(self) -> None:
        if self._reading is not None:
            self.state = "draining"
            self._reading.cancel()

    async def stop(self, drain: bool | float, *, resumable: bool) -> None:
        core, agent = self.runtime._core, self.agent
        self.stop_reading()
        if drain:
            with anyio.move_on_after(None if drain is True else drain):
                delegated = agent._agentkit.delegations.copy()
                while delegated & agent._agentkit.delegations:
                    await anyio.sleep(_POLL)  # their callers may be on other event loops
                await self._runs_ended()
        if not resumable:
            stopped = AgentStopped(f"Agent {agent.name!r} was stopped.")
            for run in [run for run in core.live.values() if run.agent is agent]:
                run.stop(stopped, resumable=False)
            await self._runs_ended()
        self._scope.cancel()
        while self.state != "stopped":
            await self._changed.wait()

    async def listen(self, topic: str) -> None:
        if self._tasks is not None and topic not in self._topics:
            scope = self._topics[topic] = anyio.CancelScope()
            await self._tasks.start(self._read_topic, topic, scope)

    def deafen(self, topic: str) -> None:
        if (scope := self._topics.pop(topic, None)) is not None:
            scope.cancel()

    async def _runs_ended(self) -> None:
        core = self.runtime._core
        while any(run.agent is self.agent for run in core.live.values()):
            await core.changed.wait()

    def _ready(self) -> None:
        if self._started is not None:
            self._started.started()
            self._started = None

    async def _serve_as_owner(self) -> None:
        leases, name = self.runtime._core.leases, store_key("name", self.agent.name)
        lease: Lease | None = None
        if self._started is not None:
            lease = await leases.acquire(name, wait=False)
        while lease is None:
            self.state = "standby"
            self._ready()
            with suppress(StoreError):
                lease = await leases.acquire(name)
                break
            await anyio.sleep(leases.ttl / 3)
        if lease is not None:
            try:
                with anyio.CancelScope() as owning:
                    lease.on_lost = owning.cancel
                    await self._serve()
            finally:
                await leases.release(lease)

    async def _serve(self) -> None:
        agent, began = self.agent, False
        try:
            async with anyio.create_task_group() as self._tasks:
                with anyio.CancelScope() as self._reading:
                    async with self.runtime.bus.mailbox(agent.name) as inbox:
                        for topic in sorted(agent.topics):
                            await self.listen(topic)
                        self.state = "running"
                        await agent.on_start(self._tasks)
                        began = True
                        self._ready()
                        while True:
                            await self._deliver(await inbox.receive())
                await anyio.sleep_forever()
        finally:
            self._tasks = self._reading = None
            self._topics.clear()
            if began:
                with anyio.CancelScope(shield=True):
                    await agent.on_stop()

    async def _read_topic(
        self, topic: str, scope: anyio.CancelScope, task_status: TaskStatus[None]
    ) -> None:
        CURRENT.set(None)
        with scope:
            async with self.runtime.bus.subscribe(topic) as inbox:
                task_status.started()
                while True:
                    await self._deliver(await inbox.receive())

    async def _deliver(self, message: Message) -> None:
        runtime, agent = self.runtime, self.agent
        core = runtime._core
        core.busy += 1
        try:
            if message.protocol == TASK:
                await runtime._replies.open()
                await accept(runtime, agent, message)
            elif message.traceparent is None:
                await agent.on_message(message)
            else:
                source = message.topic or agent.name
                with bus_span(core.telemetry.current(), "process", source, message):
                    await agent.on_message(message)
        except Exception as error:
            known = isinstance(error, AgentkitError)
            log.warning("Agent %r refused a message: %s", agent.name, error, exc_info=not known)
            if message.performative != "failure" and (
                message.reply_to or message.performative in _ASKING
            ):
                text = str(error) if isinstance(error, UsageError) else safe_message(error)
                await tell(
                    runtime.bus, message.reply("failure", {"error": text}, sender=agent.name)
                )
        finally:
            core.leave()


def safe_message(error: BaseException) -> str:
    """What a model or an outside caller may be told of any error, since messages leak secrets."""
    return error.safe_message if isinstance(error, AgentkitError) else type(error).__name__
