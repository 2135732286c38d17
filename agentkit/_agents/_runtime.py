"""The runtime: a store, a bus, plugins, and the agents that are started on them."""

import copy
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar, Unpack, cast, get_args, overload

import anyio
from anyio.lowlevel import EventLoopToken
from opentelemetry import metrics, trace

from agentkit._agents._base import AgentOptions, BaseAgent, manager_of
from agentkit._agents._blocking import (
    BlockingEntry,
    current_run,
    refuse_in_event_loop,
    run_blocking,
    run_blocking_in,
)
from agentkit._agents._context import Context, scope_of
from agentkit._agents._hosting import AgentHost
from agentkit._agents._plugins import Plugins
from agentkit._agents._remote import RemoteAgent
from agentkit._agents._urls import open_bus, open_store
from agentkit._backends._memory_bus import MemoryBus
from agentkit._backends._memory_store import MemoryStore
from agentkit._calls._draining import CallGate
from agentkit._calls._middleware import Middleware
from agentkit._ports._bus import Bus
from agentkit._ports._model import Embedder, Model
from agentkit._ports._store import Store
from agentkit._remote._replies import ReplyMailbox
from agentkit._remote._serving import TaskServer
from agentkit._remote._undoing import Undoer
from agentkit._runs._agent import agent_state
from agentkit._runs._background import CURRENT_CONTEXT
from agentkit._runs._checking import ReadOnlyStore, RunCheck, check_open_runs
from agentkit._runs._config import AnyMiddleware, RunConfig, inherited_part
from agentkit._runs._erasure import erase_runs
from agentkit._runs._event_feed import EventFeed
from agentkit._runs._following import wait_for_run
from agentkit._runs._handle import RunHandle, start_in_background
from agentkit._runs._manager import RunManager
from agentkit._runs._options import ResumeOptions, RetryOptions, RunOptions, timeout_seconds
from agentkit._runs._recovery import Recovery
from agentkit._runs._resumer import Resumer
from agentkit._runs._retrying import retry_request
from agentkit._runs._services import Services
from agentkit._runs._streaming import EventStream, with_events
from agentkit._runs._supervisor import Supervisor
from agentkit._runs._watching import Watcher
from agentkit._storage._event_log import read_state
from agentkit._storage._headers import RunInfo, RunStatus, run_info, signal_buffer
from agentkit._storage._leases import Leases
from agentkit._storage._listing import list_runs
from agentkit._storage._rate_limits import RateLimits
from agentkit._storage._records import questions_in
from agentkit._storage._repository import RunRepository
from agentkit._storage._schedules import ScheduleInfo
from agentkit._storage._shared_budgets import BudgetAccounts
from agentkit._tools._registry import ToolRegistry
from agentkit._tools._tool import external_tool
from agentkit._tracing._telemetry import TelemetrySource
from agentkit._values._arguments import check_count, check_function
from agentkit._values._chat import ToolSpec
from agentkit._values._clock import wall_time
from agentkit._values._durations import check_duration, check_moment, in_seconds, positive_seconds
from agentkit._values._errors import NotFound, UsageError
from agentkit._values._events import Event, EventChoice, Observer
from agentkit._values._forking import reset_in_child
from agentkit._values._json import to_data
from agentkit._values._limits import Queue, check_name
from agentkit._values._message import Message, traceparent
from agentkit._values._owner import DataOwner
from agentkit._values._pending import Decision, Pending, PendingKind
from agentkit._values._result import Result
from agentkit._values._task import Task, as_task
from agentkit._values._timing import check_timing
from agentkit._values._trust import Trust
from agentkit._values._usage import Usage
from agentkit._values._waits import WaitKind

P = ParamSpec("P")
T = TypeVar("T")


class _Settings(NamedTuple):
    """What a runtime was made with. A forked child makes the runtime's parts again from it."""

    private: bool
    bus_url: str | None
    lease: float
    keep_runs: int
    telemetry: TelemetrySource
    deps: Any
    tools: ToolRegistry
    middleware: tuple[AnyMiddleware, ...]
    observers: tuple[Observer, ...]
    max_inline_sleep: float
    auto_recover: bool
    deps_factory: Callable[[RunInfo], Any] | None
    grace: float


class Runtime:
    """Gives agents a shared store and bus: `async with Runtime() as runtime`.

    When the block ends, runs in progress are interrupted and stay open, and whatever the runtime
    opened from a URL is closed. A program with no event loop writes `with Runtime() as runtime`,
    and calls the methods through `call_sync`.

    Args:
        store: Where runs are kept: a URL such as `sqlite:///agents.db`, or a `Store`.
        bus: How messages travel: a URL such as `redis://localhost`, or a `Bus`.
        deps: Your own objects, which are `ctx.deps` in runs that are given none.
        middleware: Wraps every tool call and model call.
        plugins: The plugins whose tools, middleware and observers apply. Each is a module,
            an object, or the name of an installed plugin.
        tracer_provider: Where spans go. By default it is the global provider.
        meter_provider: Where metrics go. By default it is the global provider.
        lease: How many seconds this process may be silent before others can take its runs.
        keep_runs: How many finished runs `memory://` keeps.
        max_inline_sleep: `Context.sleep` waits in place for up to this many seconds. A longer
            sleep pauses its run.
        auto_recover: Also resume, in the background, the started agents' runs that have lost their
            process or whose questions were answered, and try each blocked run once. Timers and
            signals need no such option.
        deps_factory: A sync or async function that builds `deps` from a `RunInfo`. It is called
            when a run is resumed in the background or by `recover`, and this process does not
            have the `deps` that the run was given. It is not called for a run that was given
            none, if the runtime has `deps`.
        grace: When the runtime closes, running tools that are not idempotent get this many seconds
            to finish, and no new call begins. A tool that is cut off is left in doubt.

    Raises:
        UsageError: A URL is malformed, or the store cannot commit atomically.
    """

    def __init__(
        self,
        *,
        store: Store | str = "memory://",
        bus: Bus | str = "memory://",
        deps: Any = None,
        middleware: Iterable[Middleware] = (),
        plugins: Iterable[object] = (),
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        lease: float | timedelta = 6.0,
        keep_runs: int = 1000,
        max_inline_sleep: float | timedelta = 5.0,
        auto_recover: bool = False,
        deps_factory: Callable[[RunInfo], Any] | None = None,
        grace: float | timedelta = 0.0,
    ) -> None:
        if deps_factory is not None:
            check_function(deps_factory, "deps_factory", "run")
        self._plugins = Plugins(plugins)
        self._to_close: list[Store | Bus] = []
        self._made_by_name: dict[tuple[str, str], Any] = {}
        self.store = self.open_store(store)
        self.bus = open_bus(bus, self._plugins.find) if isinstance(bus, str) else bus
        if isinstance(bus, str):
            self._to_close.append(self.bus)
        if not getattr(self.store, "atomic", True):
            raise UsageError(
                f"A {type(self.store).__name__} cannot commit atomically, so it cannot hold "
                "journals. Use it for an agent's sessions= or memory=."
            )
        plugin_tools, plugin_middleware, observers = self._plugins.active()
        self._settings = _Settings(
            private=isinstance(store, str) and isinstance(self.store, MemoryStore),
            bus_url=bus if isinstance(bus, str) else None,
            lease=timeout_seconds(lease) or in_seconds(lease),
            keep_runs=keep_runs,
            telemetry=TelemetrySource(tracer_provider, meter_provider),
            deps=deps,
            tools=ToolRegistry(plugin_tools),
            middleware=(*middleware, *plugin_middleware),
            observers=tuple(observers),
            max_inline_sleep=check_duration(max_inline_sleep, "max_inline_sleep"),
            auto_recover=auto_recover,
            deps_factory=deps_factory,
            grace=check_duration(grace, "grace"),
        )
        self._blocking_entry = BlockingEntry(self)
        self._assemble()
        reset_in_child(self, Runtime._reset_in_child)

    def _assemble(self) -> None:
        """Make the parts that belong to one process."""
        settings, private = self._settings, self._settings.private
        leases = Leases(self.store, ttl=settings.lease, private=private)
        self._repository = RunRepository(
            self.store, leases, private=private, keep_runs=settings.keep_runs
        )
        self._gate = CallGate()
        gates = (self._gate.middleware,) if settings.grace else ()
        undoer = Undoer(lambda: (self._manager, self._mailbox))
        self._services: Services = Services(
            store=self.store,
            durable=not private,
            leases=leases,
            repository=self._repository,
            accounts=BudgetAccounts(self.store, leases),
            telemetry=settings.telemetry,
            deps=settings.deps,
            tools=settings.tools,
            middleware=(*gates, *settings.middleware),
            observers=settings.observers,
            find_model=self.model,
            find_event_loop=self._find_event_loop,
            new_context=Context,
            runtime=self,
            rate_limits=RateLimits(self.store, leases.clock),
            feed=EventFeed(self.store, leases.clock, is_shared=not private),
            max_inline_sleep=settings.max_inline_sleep,
            auto_recover=settings.auto_recover,
            deps_factory=settings.deps_factory,
            queue_changed=lambda lane: self._supervisor.queue_changed(lane),
            undo_calls=undoer.undo_calls,
            undo_run=undoer.undo_run,
            is_read_only=isinstance(self.store, ReadOnlyStore),
        )
        self._manager: RunManager = RunManager(self._services, self.remote)
        self._supervisor: Supervisor = Supervisor(self._manager)
        self._mailbox: ReplyMailbox = ReplyMailbox(self._manager, self.bus)
        self._server = TaskServer(self._manager, self._mailbox)

    def _reset_in_child(self) -> None:
        """Begin again after a fork, with an identity of this process's own.

        The parent's leases, runs and started agents stay the parent's, and are not touched.
        """
        CURRENT_CONTEXT.set(None)  # if a tool has forked, its child is not part of the run
        agents, parents_manager = self.agents, self._manager
        for agent in agents:
            agent_state(agent).stop_in_child(self)
        if isinstance(self.bus, MemoryBus) and self._settings.bus_url is not None:
            self.bus = open_bus(self._settings.bus_url, self._plugins.find)
            self._to_close = [
                self.bus if isinstance(each, MemoryBus) else each for each in self._to_close
            ]
        self._assemble()
        self._manager.inherit_open_runs(parents_manager)
        self._blocking_entry.reset_in_child(partial(self.start, *agents))

    # Opening and closing

    async def __aenter__(self) -> Self:
        tasks = self._services.tasks
        if tasks.group is not None:
            raise UsageError("This runtime is already open.")
        if self.durable:
            await self._repository.headers.check_format()  # a store that cannot work says so now
        self._task_group = await anyio.create_task_group().__aenter__()
        tasks.open(self._task_group)
        self._manager.open()
        self._services.connections.open()
        self._task_group.start_soon(self._manager.close_when_cancelled)
        self._supervisor.start()
        if self.durable:
            self._task_group.start_soon(self._services.leases.keep_alive)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self._shut_down()
        finally:
            self._services.tasks.close()
            self._task_group.cancel_scope.cancel()
            try:
                await self._task_group.__aexit__(None, None, None)
            finally:
                self._manager.finish_closing()
                with anyio.CancelScope(shield=True):
                    await self._services.connections.close()
                    for resource in self._to_close:
                        await resource.aclose()

    async def _shut_down(self) -> None:
        await self._gate.drain(self._settings.grace)
        self._manager.begin_closing()
        hosts = [host for agent in self.agents if (host := self._host_of(agent)) is not None]
        for host in hosts:
            host.stop_reading()
        await self._manager.wait_for_attempts()
        self._gate.is_closed = False
        for host in reversed(hosts):
            await host.stop()
        self._mailbox.fail_requests(None)
        while self._services.agents_to_clean_up:
            agent = self._services.agents_to_clean_up.pop()
            if agent_state(agent).host is None:
                await agent_state(agent).clean_up(agent)

    # For programs that have no event loop

    def __enter__(self) -> Self:
        """Open the runtime on an event loop in a background thread.

        Raises:
            UsageError: This thread has an event loop, or the runtime is already open.
        """
        refuse_in_event_loop("`with Runtime()`", "async with Runtime()")
        self._blocking_entry.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._blocking_entry.close()

    @overload
    def call_sync(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def call_sync(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def call_sync(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function on the runtime's event loop, from a thread that has no loop of its own.

        For example, `runtime.call_sync(runtime.approve, item.id, by="sam")`. Any number of threads
        may call this at once. If the runtime is not open, a loop runs for the length of the call.

        Args:
            function: Any function, such as a method of the runtime, of a handle or of an agent.
                If it returns an awaitable, that is awaited.
            *args: The function's arguments.
            **kwargs: The function's keyword arguments.

        Returns:
            The function's result. If the function raises an error, this raises it too.

        Raises:
            UsageError: This thread has an event loop.
        """
        refuse_in_event_loop("call_sync()", "await")

        async def work() -> Any:
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        if (run := current_run()) is not None and run.services is self._services:
            return run_blocking_in(run, work)
        return run_blocking(work, self._find_event_loop())

    def _find_event_loop(self) -> EventLoopToken | None:
        self._blocking_entry.reopen()
        return self._services.tasks.event_loop

    # State and background work

    @property
    def durable(self) -> bool:
        """Whether the store can outlive this runtime, as every store but `memory://` can."""
        return self._services.durable

    @property
    def is_open(self) -> bool:
        """Whether the runtime's `async with` block has been entered, and has not ended."""
        return self._services.tasks.group is not None

    async def idle(self) -> None:
        """Wait until no run, message handler or background work is in progress here."""
        await self._services.tasks.wait_until_idle()

    def start_soon(self, work: Callable[[], Awaitable[object]]) -> None:
        """Run an async function in the background, outside any run. `idle` waits for it.

        Args:
            work: An async function that takes no arguments. If it raises, the error is logged.

        Raises:
            UsageError: The runtime is not open.
        """
        self._services.tasks.start_soon(work)

    # Agents

    @property
    def agents(self) -> list[BaseAgent[Any]]:
        """The started agents."""
        return cast("list[BaseAgent[Any]]", self._manager.agents)

    async def start(self, *agents: BaseAgent[Any], max_concurrent: int | None = None) -> None:
        """Start agents, in order, and return once each is reachable or is standing by.

        A started agent takes tasks from the bus and from queues. Its paused runs are resumed here
        when their timers are due or their signals arrive.

        Args:
            *agents: The agents.
            max_concurrent: The most tasks that each of them takes from the bus at once in this
                process. Further tasks wait in its mailbox, where other processes can take them.

        Raises:
            UsageError: The runtime is not open, or an agent is started on another runtime.
        """
        if (group := self._services.tasks.group) is None:
            raise UsageError("Open the runtime first: `async with Runtime() as runtime`.")
        if max_concurrent is not None:
            check_count(max_concurrent, "max_concurrent")
        await self._repository.headers.make_current()
        for agent in agents:
            if not isinstance(agent, BaseAgent) or agent_state(agent).is_remote:
                raise UsageError(f"{agent!r} is not an agent that can be started.")
            if self._host_of(agent) is not None:
                continue
            if agent_state(agent).host is not None:
                raise UsageError(
                    f"Agent {agent.name!r} is started on another runtime. Stop it there."
                )
            host = agent_state(agent).host = AgentHost(
                agent,
                self._manager,
                self.bus,
                self._server,
                max_concurrent=max_concurrent,
                on_running=self._supervisor.agents_changed,
                on_stopped=partial(self._forget, agent),
            )
            self._manager.add_agent(agent)
            with self._supervisor.resumer.held_back():
                await group.start(host.serve)
        self._supervisor.agents_changed()

    async def stop(self, agent: BaseAgent[Any], *, drain: bool | float | timedelta = False) -> None:
        """Stop an agent, and cancel its runs.

        Args:
            agent: The agent. If it is not started here, nothing happens.
            drain: True lets its runs finish first. A number lets them for that many seconds.
        """
        if (host := self._host_of(agent)) is not None:
            if drain:
                await host.drain(None if drain is True else in_seconds(drain))
            await host.cancel_runs()
            await host.stop()

    def _host_of(self, agent: BaseAgent[Any]) -> AgentHost | None:
        host: AgentHost | None = agent_state(agent).host
        return host if host is not None and host.runtime is self else None

    def _forget(self, agent: BaseAgent[Any]) -> None:
        self._manager.remove_agent(agent)
        # On any other bus, an instance in another process may still answer.
        if isinstance(self.bus, MemoryBus) and not self._manager.agents_named(agent.name):
            self._mailbox.fail_requests(agent.name)

    def remote(
        self, name: str, *, lease: float | timedelta = 30.0, **options: Unpack[AgentOptions]
    ) -> BaseAgent[Any]:
        """Return an agent that stands in for one that is started in any process on this bus.

        Args:
            name: The other agent's name.
            lease: How many seconds it may be silent. If no other instance goes on with its run
                by then, the task fails with `AgentLost`, or pauses in doubt if it had effects.
            **options: The options of any agent. There is no timeout by default.
        """
        seconds = positive_seconds(lease, "lease")
        agent = RemoteAgent(name, seconds, lambda: self._mailbox, **options)
        agent_state(agent).runtime = agent_state(agent).creator = self
        return agent

    async def request(
        self, receiver: str, message: Message, *, timeout: float | timedelta | None = None
    ) -> Message:
        """Send a message and return its reply, which is a `failure` if the receiver stops.

        Args:
            receiver: The name of a started agent, or of another mailbox.
            message: What to send.
            timeout: How long to wait for the reply. By default there is no limit.

        Raises:
            BusError: The message could not be delivered.
            RunTimeout: No reply came in `timeout` seconds.
        """
        return await self._mailbox.request(receiver, message, in_seconds(timeout))

    # Runs

    def submit(
        self,
        agent: BaseAgent[Any],
        task: str | Task[Any],
        *,
        cause: Context[Any] | Message | None = None,
        auto_resume: bool = False,
        stream: bool = True,
        queue: Queue | None = None,
        record_events: bool = False,
        external_tools: Iterable[ToolSpec] = (),
        **options: Unpack[RunOptions],
    ) -> RunHandle[Any]:
        """Begin a run in the background, which goes on whatever becomes of its caller.

        Args:
            agent: The agent.
            task: A prompt or a `Task`.
            cause: The context or the message that led to this run. The run takes its user,
                policy, budget and trust, and is linked to it in the trace.
            auto_resume: Resume the run in the background once it has paused and been answered.
                Any open runtime that has the agent started does that, also after a restart.
                A run that was given `deps` or a model object is resumed only by this runtime.
            stream: Whether the handle keeps the run's events.
            queue: The run waits in this queue until there is a place for it. It then begins in
                any process that has the agent started, and its timeout begins too.
            record_events: Store the run's events, so that `watch` can read them in any process.
            external_tools: Tools that the caller runs, such as those of a browser. The agent and
                the targets of its handoffs get them as `external` and `untrusted` tools. One that
                has the name of an agent's own tool is left out.
            **options: The options of any run.

        Returns:
            A handle. Await it to wait until the run is stored.

        Raises:
            UsageError: The runtime is not open, or an option is wrong.
        """
        config = RunConfig()
        if isinstance(cause, Context):
            config = scope_of(cause).config.for_submitted_run()
        elif cause is not None:
            config.restore(inherited_part(cause.terms or {}))
        request = self._manager.new_request(agent, as_task(task), options, config)
        request.auto_resume, request.queue = auto_resume, _checked_queue(queue)
        request.records_events = record_events
        if external_tools:
            config.external_tools = to_data([*external_tools])
            ToolRegistry(map(external_tool, config.external_tools))  # this checks them
        if cause is not None:
            request.trust = cause.trust
            request.cause_id = cause.run_id if isinstance(cause, Context) else None
            sent = cause.traceparent if isinstance(cause, Message) else None
            request.trace_link = sent or traceparent(trace.get_current_span().get_span_context())
        return start_in_background(self._manager, request, keep_events=stream)

    async def resume(self, run_id: str, **options: Unpack[ResumeOptions]) -> Result[Any]:
        """Go on with a paused or interrupted run, or return the result of a finished one.

        Args:
            run_id: The run. For a child run, its root is resumed.
            **options: `deps`, `approver` and `model`, which cannot be stored with a run.

        Raises:
            NotFound: There is no such run, or its agent is not started here.
        """
        return await self._manager.resume(run_id, options)

    async def submit_resume(
        self, run_id: str, *, stream: bool = True, **options: Unpack[ResumeOptions]
    ) -> RunHandle[Any]:
        """Resume a run in the background, where it goes on whatever becomes of its caller.

        Args:
            run_id: The run. For a child run, its root is resumed.
            stream: Whether the handle keeps the run's events.
            **options: `deps`, `approver` and `model`, as `resume` takes them. If the run was given
                `deps` and none are passed here, the runtime's `deps_factory` builds them.

        Returns:
            A handle, through which to wait for the result.

        Raises:
            NotFound: There is no such run, or its agent is not started here.
            UsageError: The runtime is not open, or an option is wrong.
        """
        run_id, header = await self._manager.find_run_to_resume(run_id, options)
        request = await self._manager.unattended_request(run_id, header, options)
        return start_in_background(self._manager, request, keep_events=stream)

    def watch(
        self, run_id: str, *, after: int = 0
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Read the recorded events of a run: `async with runtime.watch(run_id) as events`.

        This works in any process on the store. It gives every type of event, each with an `id`. It
        goes on through pauses, and ends with the run's final `ResultEvent`. It never resumes the
        run, and leaving the block does not affect the run.

        Args:
            run_id: A run that was submitted with `record_events=True`.
            after: The `id` of the last event that was seen, or 0 to begin with the first.

        Returns:
            A context manager that gives an iterator over the events.

        Raises:
            NotFound: There is no such run.
            UsageError: The run does not record its events, or `after` is not valid.
        """
        return Watcher(self._manager, run_id, after)

    def stream(
        self, run_id: str, *, events: EventChoice = "basic", **options: Unpack[ResumeOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Resume a run and read its events: `async with runtime.stream(run_id) as events`.

        Calls that are replayed make no events. Leaving the block early cancels the run.

        Args:
            run_id: The run to resume.
            events: Which types of event to give, as in `BaseAgent.stream`.
            **options: `deps`, `approver` and `model`, as `resume` takes them.

        Returns:
            A context manager that gives an iterator over the events.
        """
        return EventStream(with_events(events, partial(self._manager.resume, run_id, options)))

    async def recover(self) -> list[Result[Any]]:
        """Resume the started agents' runs that lost their process, were answered or are blocked.

        It waits until a silent owner's lease has run out, and leaves a live owner's runs alone.
        Up to 100 runs go on at once, and an error in one does not affect the others.

        Returns:
            A result for each run that it tried to resume.
        """
        return await Recovery(self._manager).run()

    async def retry(self, run_id: str, **options: Unpack[RetryOptions]) -> Result[Any]:
        """Continue a failed run as a new run, without repeating the calls that succeeded.

        The call whose error ended the run is made again, with the same idempotency key. If its
        outcome is unknown, a person is asked first. Retrying a run twice gives the same new run.

        Args:
            run_id: A root run that has failed.
            **options: A new `budget` or `timeout`, and `deps`, `approver` and `model` as `resume`
                takes them. If the run was given `deps` and none are passed here, the runtime's
                `deps_factory` builds them.

        Returns:
            The new run's result. Its totals include those of the failed run.

        Raises:
            NotFound: There is no such run, or its agent is not started here.
            UsageError: The run has not failed, its session has moved on, or its calls were undone.
        """
        request = await retry_request(self._manager, run_id, options)
        return await self._manager.execute(self._manager.new_run(request))

    async def submit_retry(
        self, run_id: str, *, stream: bool = True, **options: Unpack[RetryOptions]
    ) -> RunHandle[Any]:
        """Do what `retry` does in the background, whatever becomes of its caller.

        Args:
            run_id: A root run that has failed.
            stream: Whether the handle keeps the new run's events.
            **options: The options that `retry` takes.

        Returns:
            A handle, which has the new run's id.

        Raises:
            NotFound: There is no such run, or its agent is not started here.
            UsageError: The runtime is not open, or the run cannot be retried.
        """
        request = await retry_request(self._manager, run_id, options)
        return start_in_background(self._manager, request, keep_events=stream)

    async def check_runs(
        self, *agents: BaseAgent[Any], on_check: Callable[[RunCheck], object] | None = None
    ) -> list[RunCheck]:
        """Find out which open runs would be blocked if these agents resumed them.

        Each run is replayed up to the end of its journal. This takes no lease, calls no tool or
        model, sends no message and writes nothing, so it is safe on a store that is in use. It
        does run the agents' own code, and `initialize`, guards and `deps_factory`.

        Args:
            *agents: The agents whose runs to check. They need not be started. Include those that
                work as remote agents, since their child runs are checked separately.
            on_check: Gets each result as soon as it is known. The list that is returned then holds
                only the runs that are not `ok`.

        Returns:
            A `RunCheck` for each open run of these agents, in no particular order.

        Raises:
            UsageError: No agent was given.
            StoreError: The store failed, or has a newer format.
        """
        if not agents or not all(isinstance(agent, BaseAgent) for agent in agents):
            raise UsageError(f"check_runs() takes one or more agents, but got {agents!r:.80}.")
        checks: list[RunCheck] = []

        def report(check: RunCheck) -> None:
            if on_check is not None:
                on_check(check)
            if on_check is None or not check.ok:
                checks.append(check)

        await self._repository.headers.check_format()
        await self._repository.headers.write_postponed()
        async with copy.copy(self)._make_read_only() as reader:  # noqa: SLF001 - it is of this class
            await check_open_runs(manager_of(reader), {each.name: each for each in agents}, report)
        return checks

    def _make_read_only(self) -> Self:
        """Turn a copy of a runtime into one that writes nothing and can reach nobody."""
        self.store, self.bus = cast(Store, ReadOnlyStore(self.store)), MemoryBus()
        self._to_close = []
        self._settings = self._settings._replace(
            private=False,
            telemetry=TelemetrySource(trace.NoOpTracerProvider(), metrics.NoOpMeterProvider()),
            middleware=(),
            observers=(),
            auto_recover=False,
        )
        self._blocking_entry = BlockingEntry(self)
        self._assemble()
        self._repository.headers.is_current = True  # an older format is read as it is
        return self

    async def cancel(self, run_id: str) -> bool:
        """End a run and its child runs for good, in any process that shares this store.

        If the run has calls to undo, it has the status `undoing` until a process that has its agent
        has done that. Use `wait` to wait for it.

        Args:
            run_id: The run, which may be queued, running, paused or blocked.

        Returns:
            False if the run had already ended.

        Raises:
            NotFound: There is no such run.
        """
        return await self._manager.cancel(run_id)

    async def signal(
        self,
        run_id: str,
        name: str,
        payload: object = None,
        *,
        key: str | None = None,
        trust: Trust = "trusted",
    ) -> None:
        """Send a signal to a run, from any process.

        The signal is stored, so it may arrive before the run calls `Context.wait_for_signal`.
        Signals of one name are consumed in order, each of them once.

        Args:
            run_id: The root run. Its delegates and child runs can consume the signal too.
            name: The name that the run waits for.
            payload: JSON data of up to 1 MiB, which `wait_for_signal` returns.
            key: Identifies this delivery, such as a webhook's event id. A later signal to the run
                with the same key is ignored.
            trust: How far the payload can be trusted. It lowers the trust of the run that reads it.

        Raises:
            NotFound: The run does not exist or has ended.
            DataError: The payload is not JSON or is too large, or the run already has 1,000
                signals that it has not consumed.
            UsageError: `name`, `key` or `trust` is not valid.
        """
        _check_strings(run_id=run_id)
        check_name(name, "A signal's name")
        if key is not None:
            check_name(key, "A signal's key")
        _check_choice(str(trust), Trust, "trust")
        await self._repository.signals.send(run_id, name, payload, key=key, trust=trust)
        self._supervisor.something_is_due()

    async def wait(self, run_id: str, *, timeout: float | timedelta | None = None) -> Result[Any]:
        """Wait until a run has ended, is blocked or needs a person, wherever it goes on.

        If the run is ready to go on and its agent is in this runtime, this resumes it. That
        includes a run whose questions were answered, and one that has lost its process.

        Args:
            run_id: The run.
            timeout: How long to wait. By default there is no limit.

        Returns:
            The run's result. It is `paused` only if the run waits for a person.

        Raises:
            NotFound: There is no such run.
            TimeoutError: The time ran out. The run is not affected.
        """
        _check_strings(run_id=run_id)
        seconds = None if timeout is None else check_duration(timeout, "timeout")
        return await wait_for_run(self._manager, self._supervisor.resumer, run_id, seconds)

    # Schedules

    async def schedule(
        self,
        name: str,
        agent: BaseAgent[Any],
        task: str | Task[Any],
        *,
        cron: str | None = None,
        timezone: str | None = None,
        every: float | timedelta | None = None,
        queue: Queue | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        """Store a schedule, or update the one that has this name.

        Each time slot starts one run, in any process that has the agent started. A slot is skipped
        while the previous run is unfinished. After downtime, only the latest missed slot runs.

        Args:
            name: Identifies the schedule. The id of each run is this name, `@`, and the slot.
            agent: The agent.
            task: A prompt or a `Task`.
            cron: A cron expression such as `"0 3 * * *"`. Give either this or `every`.
            timezone: The time zone of `cron`, such as `"Europe/Oslo"`. The default is UTC.
            every: The interval between slots. The first slot is one interval from now.
            queue: A queue that each run waits in.
            **options: The options of any run, except those that cannot be stored: `run_id`,
                `deps`, `approver` and a model that is not given by its name. A `budget` limits
                each run separately, unless it has a key.

        Raises:
            UsageError: The timing or an option is not valid.
        """
        check_name(name, "A schedule's name")
        if not isinstance(agent, BaseAgent):
            raise UsageError(f"A schedule needs an agent object, but got {agent!r:.60}.")
        timing = check_timing(cron, timezone, every, now=wall_time())
        given = {option for option, value in options.items() if value is not None}
        given -= {"model"} if isinstance(options.get("model"), str) else set()
        if refused := given & {"run_id", "deps", "approver", "model"}:
            raise UsageError(
                f"A schedule cannot store the option {min(refused)!r}. Give a model by its name, "
                "an approver to the agent, and deps to the runtime."
            )
        request = self._manager.new_request(agent, as_task(task), options, RunConfig())
        request.queue = _checked_queue(queue)
        await self._repository.schedules.put(name, request.new_header(0), timing)
        self._supervisor.something_is_due()

    async def schedules(self) -> list[ScheduleInfo]:
        """Return the stored schedules, in order of name."""
        return await self._repository.schedules.all()

    async def unschedule(self, name: str) -> None:
        """Remove a schedule. A run that it has already started goes on.

        Args:
            name: The schedule's name.

        Raises:
            NotFound: There is no such schedule.
        """
        _check_strings(name=name)
        await self._repository.schedules.remove(name)

    # Looking at stored runs, and deleting them

    async def runs(
        self,
        *,
        status: RunStatus | None = None,
        agent: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        session_id: str | None = None,
        waiting_for: WaitKind | None = None,
        roots_only: bool = False,
        limit: int | None = 100,
        after: str | None = None,
    ) -> list[RunInfo]:
        """List a page of stored runs, newest first. A damaged one is skipped with a warning.

        With at most one filter besides `tenant_id`, the cost of a page does not depend on how many
        runs are stored. The `result` of each is None: use `inspect` for that.

        Args:
            status: List only runs with this status.
            agent: List only runs of the agent with this name.
            user_id: List only this user's runs.
            tenant_id: List only this tenant's runs.
            session_id: List only the runs of this session.
            waiting_for: List only paused runs that wait for a `person`, a `timer` or a `signal`.
            roots_only: Leave out child runs, whose usage and calls their roots include.
            limit: The most to list, or None for all.
            after: The id of the last run of the previous page.

        Returns:
            The runs. A page that has fewer than `limit` is the last one.

        Raises:
            UsageError: A filter or `limit` is not valid.
            NotFound: The run `after` does not exist.
        """
        _check_choice(status, RunStatus, "status")
        _check_choice(waiting_for, WaitKind, "waiting_for")
        _check_strings(
            agent=agent, user_id=user_id, tenant_id=tenant_id, session_id=session_id, after=after
        )
        filters = {
            "status": status,
            "agent": agent,
            "user_id": user_id,
            "session_id": session_id,
            "waiting_for": waiting_for,
            "is_root": roots_only or None,
        }
        found = await list_runs(
            self.store,
            self._repository.headers,
            filters,
            tenant_id=tenant_id,
            limit=_checked_limit(limit),
            after=after,
        )
        return [run_info(run.run_id, run.header) for run in found]

    async def inspect(self, run_id: str, *, full: bool = True) -> RunInfo:
        """Return a run with its result, or its totals so far, and every question that it asked.

        Args:
            run_id: The run.
            full: If this is false, the journal is not read, and the run is as `runs` lists it.

        Raises:
            NotFound: There is no such run.
        """
        await self._repository.headers.make_current()
        if not full:
            return run_info(run_id, await self._repository.get_header(run_id))
        if (live := self._manager.live_run(run_id)) is not None:
            await live.show_progress()
        stored = await self._repository.load(run_id, await self._repository.get_header(run_id))
        info, items = run_info(run_id, stored.header), self._repository.pending_items
        info.questions = [
            item if item.decision is not None else await items.find(item.id) or item
            for item in questions_in(stored.records.values())
        ]
        info.result = stored.result()
        if info.records_events and (state := await read_state(self.store, run_id)) is not None:
            info.event_count = state["count"]
        if info.parent_id is None:
            info.signals = await self._repository.signals.history(
                signal_buffer(run_id, stored.header)
            )
        if not stored.is_finished:
            info.result.pending = [item for item in info.questions if item.decision is None]
        return info

    async def usage(
        self,
        *,
        tenant_id: str | None = None,
        user_id: str | None = None,
        agent: str | None = None,
        model: str | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
    ) -> Usage:
        """Add up the model calls and charges on this store, of open and of pruned runs too.

        It reads one small entry for each call in the period, so give `since` on a large store.

        Args:
            tenant_id: Count only this tenant's usage.
            user_id: Count only this user's usage.
            agent: Count only the calls that the agent of this name made itself.
            model: Count only the calls of the model that has this `name`.
            since: Count from this moment: an aware `datetime`, or seconds since the epoch.
            until: Count up to this moment, which is not included.

        Returns:
            The total.

        Raises:
            UsageError: A filter is not a string, or `since` or `until` has no time zone.
        """
        start = None if since is None else check_moment(since, "since")
        end = None if until is None else check_moment(until, "until")
        await self._repository.headers.make_current()
        filters = {"tenant_id": tenant_id, "user_id": user_id, "agent": agent, "model": model}
        _check_strings(**filters)
        return await self._repository.usage.total(filters, start, end)

    async def prune(self, *, older_than: float | timedelta, sessions: bool = False) -> int:
        """Delete finished runs, whose ids can then be used again. Memory and `usage` stay.

        Args:
            older_than: Delete only runs that ended more than this many seconds ago.
            sessions: Also delete the sessions and boards that have been idle for that long and
                have no open run.

        Returns:
            How many runs were deleted.

        Raises:
            UsageError: `older_than` is not a duration.
        """
        if not isinstance(age := in_seconds(older_than), int | float):
            raise UsageError(f"older_than must be seconds or a timedelta, but got {age!r:.60}.")
        before = await self._services.leases.clock.wall_time() - age
        count = await self._repository.prune(before)
        for prune in self._plugins.functions("register_pruners") if sessions else ():
            await prune(self, before)
        return count

    async def erase(self, *, tenant_id: str | None = None, user_id: str | None = None) -> int:
        """Cancel the open runs of a user or a tenant, and delete all of their data from the store.

        That covers runs, pending items, signals, schedules and usage, and what plugins keep, such
        as sessions, memory and boards. If it is interrupted, call it again.

        Args:
            tenant_id: The tenant. Without `user_id`, all of its users are erased.
            user_id: The user. Without `tenant_id`, this is a user who has no tenant.

        Returns:
            How many runs were deleted.

        Raises:
            UsageError: Neither id was given.
        """
        if not all(isinstance(each, str | None) and each != "" for each in (tenant_id, user_id)):
            raise UsageError(f"An id must be a string, but got {tenant_id=} and {user_id=}.")
        if tenant_id is None and user_id is None:
            raise UsageError("erase() needs tenant_id, user_id, or both.")
        owner = DataOwner(tenant_id, user_id)
        count = await erase_runs(self._manager, owner)
        for erase in self._plugins.functions("register_erasers"):
            await erase(self, owner)
        return count

    # Pending items

    async def pending(
        self,
        *,
        run_id: str | None = None,
        kind: PendingKind | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> list[Pending]:
        """List the items that wait for a person, oldest first.

        Args:
            run_id: List only the items of this root run.
            kind: List only items of this kind.
            user_id: List only the items of this user's runs.
            tenant_id: List only the items of this tenant's runs.
            limit: The most to list. By default, all are listed.
            after: The id of the last item of the previous page.

        Returns:
            The items that have neither been answered nor expired.

        Raises:
            UsageError: A filter or `limit` is not valid.
            NotFound: The item `after` does not exist.
        """
        _check_choice(kind, PendingKind, "kind")
        _check_strings(run_id=run_id, user_id=user_id, tenant_id=tenant_id, after=after)
        return await self._repository.pending_items.unanswered(
            {"run_id": run_id, "user_id": user_id, "kind": kind},
            tenant_id=tenant_id,
            limit=_checked_limit(limit),
            after=after,
        )

    async def pending_item(self, id: str) -> Pending:
        """Return one item, with its decision if it has been answered.

        Args:
            id: The item.

        Raises:
            NotFound: There is no such item.
        """
        await self._repository.headers.make_current()
        if (item := await self._repository.pending_items.find(id)) is None:
            raise NotFound(f"There is no pending item {id!r}.")
        return item

    async def approve(
        self, id: str, *, by: str | None = None, arguments: Mapping[str, Any] | None = None
    ) -> Pending:
        """Let a call go ahead, or run again if it is in doubt. This does not resume the run.

        Args:
            id: The pending item.
            by: Who decided.
            arguments: All of the arguments to use instead of those that were asked for.

        Returns:
            The item, with its decision.

        Raises:
            NotFound: There is no such item.
            UsageError: It has been answered already, or `arguments` do not fit the tool. In the
                second case the item stays open.
        """
        decision = Decision(action="approve", at=wall_time(), by=by, arguments=to_data(arguments))
        return await self._answer(id, decision)

    async def reject(self, id: str, *, by: str | None = None, reason: str | None = None) -> Pending:
        """Refuse a call, or answer no to a question.

        A tool's caller gets `Rejected`, or `OutcomeUnknown` if the call was in doubt.
        `Context.ask` returns a `Decision` that is false.

        Args:
            id: The pending item.
            by: Who decided.
            reason: Why. The caller is told.

        Returns:
            The item, with its decision.

        Raises:
            NotFound: There is no such item.
            UsageError: It has been answered already.
        """
        decision = Decision(action="reject", at=wall_time(), by=by, reason=reason)
        return await self._answer(id, decision)

    async def resolve(self, id: str, output: object, *, by: str | None = None) -> Pending:
        """Supply the output of an external tool, or say that a call which is in doubt did happen.

        Args:
            id: The pending item.
            output: What the call returned, as JSON data.
            by: Who decided.

        Returns:
            The item, with its decision.

        Raises:
            NotFound: There is no such item.
            UsageError: It has been answered already, or it is of another kind.
        """
        decision = Decision(action="resolve", at=wall_time(), by=by, output=to_data(output))
        return await self._answer(id, decision)

    async def _answer(self, item_id: str, decision: Decision) -> Pending:
        item = await self._repository.pending_items.answer(item_id, decision)
        self._supervisor.something_is_due()
        return item

    # What plugins register

    def create(self, kind: str, /, *args: Any, **options: Any) -> BaseAgent[Any]:
        """Make an agent of a type that a plugin registers, as in `runtime.create("bdi", "ops")`.

        Even before it is started, the agent runs on this runtime, with its store and its plugins.

        Args:
            kind: The name under which a plugin registers the type.
            *args: The arguments of that type, beginning with the agent's name.
            **options: The options of that type.

        Returns:
            The new agent, which is not started yet.

        Raises:
            NotFound: No plugin registers that type.
        """
        factory = self._plugins.find("register_agent_types", kind, "agent type")
        agent: BaseAgent[Any] = factory(*args, **options)
        if isinstance(agent, BaseAgent):
            agent_state(agent).runtime = agent_state(agent).creator = self
        return agent

    def model(self, model: Model | str) -> Model:
        """Return the model that a string such as `"ollama:qwen3"` names. It is made only once.

        Args:
            model: A model's name. A `Model` is returned as it is.

        Raises:
            NotFound: No plugin registers the part before the colon.
        """
        if isinstance(model, str):
            return cast(Model, self._make_by_prefix("register_models", model, "model"))
        return model

    def embedder(self, embedder: Embedder | str) -> Embedder:
        """Return the embedder that a string such as `"local"` names. It is made only once.

        Args:
            embedder: An embedder's name. An `Embedder` is returned as it is.

        Raises:
            NotFound: No plugin registers the part before the colon.
        """
        if isinstance(embedder, str):
            return cast(Embedder, self._make_by_prefix("register_embedders", embedder, "embedder"))
        return embedder

    def open_store(self, store: Store | str) -> Store:
        """Return the store at a URL. It is made only once, and is closed with the runtime.

        Args:
            store: A URL. A `Store` is returned as it is, and is not closed with the runtime.
        """
        if not isinstance(store, str):
            return store
        if ("store", store) not in self._made_by_name:
            self._to_close.append(opened := open_store(store, self._plugins.find))
            self._made_by_name["store", store] = opened
        return cast(Store, self._made_by_name["store", store])

    def plugins(self) -> dict[str, object]:
        """Return every plugin by name. For one that failed to load, the value is the error text."""
        return {**dict(self._plugins.manager.list_name_plugin()), **self._plugins.broken}

    async def serve(
        self,
        protocol: str,
        *,
        address: str | None = None,
        agents: Iterable[BaseAgent[Any]] | None = None,
        **options: Any,
    ) -> None:
        """Offer agents over a protocol that a plugin registers, until cancelled.

        Args:
            protocol: For example "mcp".
            address: "host:port", or None for standard input and output.
            agents: The agents to offer. By default, all of the started ones.
            **options: The protocol's own options, such as `token` for "http".

        Raises:
            NotFound: No plugin registers the protocol.
        """
        server = self._plugins.find("register_servers", protocol, "protocol")
        await server(self.agents if agents is None else list(agents), address, **options)

    def _make_by_prefix(self, hook: str, text: str, what: str) -> Any:
        if (hook, text) not in self._made_by_name:
            prefix, _, rest = text.partition(":")
            self._made_by_name[hook, text] = self._plugins.find(hook, prefix, f"{what} prefix")(
                rest
            )
        return self._made_by_name[hook, text]


def plugins_of(runtime: Runtime) -> Plugins:
    """Return a runtime's plugins with their hooks, which are not public API."""
    return runtime._plugins  # noqa: SLF001


def resumer_of(runtime: Runtime) -> Resumer:
    """Return what resumes a runtime's runs in the background, which is not public API."""
    return runtime._supervisor.resumer  # noqa: SLF001


def _check_choice(value: object, choices: object, what: str) -> None:
    """Raise `UsageError` unless the value is None or one of those in a `Literal` type."""
    if value is not None and value not in get_args(choices):
        allowed = ", ".join(map(repr, get_args(choices)))
        raise UsageError(f"{what} must be one of {allowed}, but got {value!r}.")


def _check_strings(**arguments: object) -> None:
    """Raise `UsageError` for an id or a name of another type, which would never match anything."""
    for name, value in arguments.items():
        if not isinstance(value, str | None):
            raise UsageError(f"{name} must be a string, but got {value!r:.60}.")


def _checked_limit(limit: int | None) -> int | None:
    if limit is not None and not (isinstance(limit, int) and limit >= 0):
        raise UsageError(f"limit must be a whole number from 0 up, or None, but got {limit!r}.")
    return limit


def _checked_queue(queue: Queue | None) -> Queue | None:
    if not isinstance(queue, Queue | None):
        raise UsageError(f"queue= takes a Queue(name, concurrency=...), but got {queue!r:.60}.")
    return queue
