"""Hosts a started agent: its mailbox, its topics, its own tasks, and the lease on its name."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import TaskGroup, TaskStatus
from opentelemetry import context

from agentkit._backends._memory_bus import MemoryBus
from agentkit._calls._messaging import bus_span
from agentkit._ports._bus import Bus
from agentkit._ports._store import store_key
from agentkit._remote._replies import RECONNECT_DELAY, TASK_PROTOCOL, send_reply
from agentkit._remote._serving import TaskServer
from agentkit._remote._task_slots import TaskSlots
from agentkit._runs._agent import Agent, agent_state
from agentkit._runs._background import CURRENT_CONTEXT
from agentkit._runs._manager import RunManager
from agentkit._storage._leases import Lease
from agentkit._values._errors import (
    AgentkitError,
    AgentStopped,
    BusError,
    StoreError,
    UsageError,
    first_error,
    safe_message,
)
from agentkit._values._message import Message
from agentkit._values._signal import Signal

log = logging.getLogger("agentkit")
HostState = Literal["stopped", "standby", "running", "draining"]
_EXPECTS_A_REPLY = ("request", "achieve", "query")
_DRAIN_POLL = 0.01
# How many agents of each name are started on each bus that does not reach beyond this process.
_started_on_memory_bus: WeakKeyDictionary[MemoryBus, Counter[str]] = WeakKeyDictionary()


class HostedAgent(Agent, Protocol):
    """The members of `BaseAgent` that a host uses. They are documented there."""

    topics: set[str]

    @property
    def exclusive(self) -> bool | Literal["per-bus"]: ...
    async def on_start(self, tasks: TaskGroup) -> None: ...
    async def on_stop(self) -> None: ...
    async def on_message(self, message: Message) -> None: ...


class AgentHost:
    """Keeps one started agent reachable until it is stopped.

    Args:
        agent: The agent.
        manager: The manager of the runtime's runs.
        bus: The runtime's bus.
        server: Runs the tasks that arrive.
        max_concurrent: The most tasks to take from the bus at once, or None for any number.
        on_running: Called whenever the agent begins to run, for example after standing by.
        on_stopped: Called once it has stopped for good.
    """

    def __init__(
        self,
        agent: HostedAgent,
        manager: RunManager,
        bus: Bus,
        server: TaskServer,
        *,
        max_concurrent: int | None,
        on_running: Callable[[], None],
        on_stopped: Callable[[], None],
    ) -> None:
        self.state: HostState = "standby"
        self._agent = agent
        self._manager = manager
        self._services = manager.services
        self._bus = bus
        self._server = server
        self._slots = TaskSlots(bus, agent.name, max_concurrent)
        self._on_running = on_running
        self._on_stopped = on_stopped
        self._cancel_scope = anyio.CancelScope()
        self._reading: anyio.CancelScope | None = None
        self._tasks: TaskGroup | None = None
        self._subscriptions: dict[str, anyio.CancelScope] = {}
        self._starter: TaskStatus[None] | None = None  # until `start` has returned
        self._stopped = Signal()
        self._needs_lease = bool(agent.exclusive)

    @property
    def runtime(self) -> Any:
        return self._services.runtime

    async def serve(self, task_status: TaskStatus[None]) -> None:
        """Serve until stopped. An error before the agent is reachable goes to its starter."""
        CURRENT_CONTEXT.set(None)
        context.attach(context.Context())  # so that it is not part of its starter's trace
        agent, state, self._starter = self._agent, agent_state(self._agent), task_status
        try:
            with self._cancel_scope, self._counted_on_bus():
                if state.is_cleanup_due and not state.delegations:
                    await state.clean_up(agent)
                await state.initialize(agent, self._services.agents_to_clean_up)
                await self._serve_and_reconnect()
        except Exception as error:
            if self._starter is not None:
                raise first_error(error) from None
            log.exception("Agent %r has stopped on an error", agent.name)
        finally:
            if state.has_cleanup and state.delegations:
                # Stopping an agent does not cancel work that others delegated to it.
                state.is_cleanup_due = True
                self._services.agents_to_clean_up.append(agent)
            else:
                with anyio.CancelScope(shield=True):
                    await state.clean_up(agent)
            self.state, state.host = "stopped", None
            self._on_stopped()
            self._stopped.notify()
        self._report_started()

    def stop_reading(self) -> None:
        """Take no more messages from the mailbox."""
        if self._reading is not None:
            self.state = "draining"
            self._reading.cancel()

    async def drain(self, timeout: float | None) -> None:
        """Stop reading, and wait until the agent's runs and its current delegations have ended."""
        self.stop_reading()
        with anyio.move_on_after(timeout):
            delegations = agent_state(self._agent).delegations
            in_progress = delegations.copy()
            while in_progress & delegations:
                await anyio.sleep(_DRAIN_POLL)  # their callers may be on other event loops
            await self._wait_for_runs()

    async def cancel_runs(self) -> None:
        """Stop reading, and cancel the agent's runs for good."""
        self.stop_reading()
        error = AgentStopped(f"Agent {self._agent.name!r} was stopped.")
        for run in self._manager.live_runs_of(self._agent):
            run.stop(error, resumable=False)
        await self._wait_for_runs()

    async def stop(self) -> None:
        self.stop_reading()
        self._cancel_scope.cancel()
        while self.state != "stopped":
            await self._stopped.wait()

    async def subscribe(self, topic: str) -> None:
        if self._tasks is not None and topic not in self._subscriptions:
            scope = self._subscriptions[topic] = anyio.CancelScope()
            await self._tasks.start(self._read_topic, topic, scope)

    def unsubscribe(self, topic: str) -> None:
        if (scope := self._subscriptions.pop(topic, None)) is not None:
            scope.cancel()

    async def _wait_for_runs(self) -> None:
        await self._services.tasks.wait_until(lambda: not self._manager.live_runs_of(self._agent))

    def _report_started(self) -> None:
        if self._starter is not None:
            self._starter.started()
            self._starter = None

    @contextmanager
    def _counted_on_bus(self) -> Iterator[None]:
        started: Counter[str] = Counter()
        if isinstance(self._bus, MemoryBus):
            started = _started_on_memory_bus.setdefault(self._bus, started)
        started[name := self._agent.name] += 1
        try:
            yield
        finally:
            started[name] -= 1
            if not started[name]:
                del started[name]

    def _is_alone_on_bus(self) -> bool:
        """Return whether it is certain that no other agent of this name is on this bus."""
        bus = self._bus
        return isinstance(bus, MemoryBus) and _started_on_memory_bus[bus][self._agent.name] == 1

    async def _serve_and_reconnect(self) -> None:
        while True:
            try:
                await (self._serve_as_leader() if self._needs_lease else self._serve())
            except* (BusError, StoreError) as outage:
                if self._starter is not None:
                    raise
                name, error = self._agent.name, first_error(outage)
                log.error("Agent %r lost its bus or its store, and will retry: %s", name, error)
                self.state = "standby"
                await anyio.sleep(RECONNECT_DELAY)

    async def _serve_as_leader(self) -> None:
        """Stand by until this instance has the lease on the agent's name, and then serve."""
        leases, name = self._services.leases, store_key("name", self._agent.name)
        lease: Lease | None = None
        if self._starter is not None:
            lease = await leases.acquire_unless_alive(name)
            if lease is None and self._agent.exclusive == "per-bus" and self._is_alone_on_bus():
                self._needs_lease = False  # the holder is on another bus, which it leads
                return
        while lease is None:
            self.state = "standby"
            self._report_started()
            with suppress(StoreError):
                lease = await leases.acquire(name)
            if lease is None:
                await anyio.sleep(leases.ttl / 3)
        try:
            with anyio.CancelScope() as leading:
                lease.on_lost = leading.cancel
                await self._serve()
        finally:
            await leases.release(lease)

    async def _serve(self) -> None:
        agent, has_started = self._agent, False
        try:
            async with anyio.create_task_group() as self._tasks:
                with anyio.CancelScope() as self._reading:
                    async with self._bus.mailbox(agent.name) as inbox:
                        for topic in sorted(agent.topics):
                            await self.subscribe(topic)
                        self.state = "running"
                        await agent.on_start(self._tasks)
                        has_started = True
                        self._on_running()
                        self._report_started()
                        while True:
                            await self._deliver(await inbox.receive())
                await anyio.sleep_forever()  # while it drains
        finally:
            self._tasks = self._reading = None
            self._subscriptions.clear()
            if has_started:
                with anyio.CancelScope(shield=True):
                    await agent.on_stop()

    async def _read_topic(
        self, topic: str, scope: anyio.CancelScope, task_status: TaskStatus[None]
    ) -> None:
        CURRENT_CONTEXT.set(None)
        with scope:
            async with self._bus.subscribe(topic) as inbox:
                task_status.started()
                while True:
                    await self._deliver(await inbox.receive())

    async def _deliver(self, message: Message) -> None:
        agent, tasks = self._agent, self._services.tasks
        tasks.begin_work()
        try:
            if message.protocol == TASK_PROTOCOL:
                if await self._slots.make_room_for(message):
                    await self._server.accept(agent, message, self._slots)
            elif message.traceparent is None:
                await agent.on_message(message)
            else:
                telemetry, source = self._services.telemetry.current(), message.topic or agent.name
                with bus_span(telemetry, "process", source, message):
                    await agent.on_message(message)
        except Exception as error:
            await self._refuse(message, error)
        finally:
            tasks.end_work()

    async def _refuse(self, message: Message, error: Exception) -> None:
        name, is_ours = self._agent.name, isinstance(error, AgentkitError)
        log.warning("Agent %r refused a message: %s", name, error, exc_info=not is_ours)
        expects_reply = message.reply_to or message.performative in _EXPECTS_A_REPLY
        if expects_reply and message.performative != "failure":
            text = str(error) if isinstance(error, UsageError) else safe_message(error)
            await send_reply(self._bus, message.reply("failure", {"error": text}, sender=name))
