"""The runtime: a store, a bus, plugins, and the agents started on them."""

from collections.abc import Awaitable, Callable, Iterable
from types import TracebackType
from typing import Any, Self, Unpack

import anyio
from anyio.lowlevel import EventLoopToken, checkpoint, current_token
from opentelemetry import metrics, trace

from agentkit._agents._base import AgentOptions, BaseAgent
from agentkit._agents._hosting import Host
from agentkit._agents._launch import RunHandle, prepare, submit
from agentkit._agents._plugins import Plugins
from agentkit._agents._remote import RemoteAgent
from agentkit._agents._replies import Replies
from agentkit._agents._runbook import Runbook
from agentkit._agents._urls import open_bus, open_store
from agentkit._backends._memory_bus import MemoryBus
from agentkit._backends._memory_store import MemoryStore
from agentkit._calls._middleware import Middleware
from agentkit._calls._terms import Terms
from agentkit._ports._bus import Bus
from agentkit._ports._model import Embedder, Model
from agentkit._ports._store import Store
from agentkit._runs._context import Context
from agentkit._runs._core import Core
from agentkit._runs._messaging import caused_by, effect_terms
from agentkit._runs._options import RunOptions, check_timeout
from agentkit._tools._registry import ToolRegistry
from agentkit._tracing._telemetry import TelemetrySource
from agentkit._values._errors import AgentStopped, UsageError
from agentkit._values._message import Message, traceparent
from agentkit._values._task import Task, as_task

_SETTLE_TURNS = 20


class Runtime(Runbook):
    """`async with Runtime() as runtime`. It closes what it opened from a URL.

    `lease` is how long a silent process keeps its runs. `keep_runs` is how many finished runs
    `memory://` holds on to. `plugins` are modules, objects or names of installed ones.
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
        lease: float = 6.0,
        keep_runs: int = 1000,
    ) -> None:
        check_timeout(lease)
        self._plugins = Plugins(plugins)
        self._opened: list[Store | Bus] = []
        self._named: dict[tuple[str, str], Any] = {}
        self.store = self.open_store(store)
        self.bus = open_bus(bus, self._plugins) if isinstance(bus, str) else bus
        if isinstance(bus, str):
            self._opened.append(self.bus)
        if not getattr(self.store, "atomic", True):
            raise UsageError(
                f"A {type(self.store).__name__} cannot commit atomically, so it cannot hold "
                "journals. Use it for an agent's sessions= or memory=."
            )
        private = isinstance(store, str) and isinstance(self.store, MemoryStore)
        telemetry = TelemetrySource(tracer_provider, meter_provider)
        core = Core(self, self.store, telemetry, private=private, lease=lease, keep_runs=keep_runs)
        tools, more, observers = self._plugins.active()
        core.deps, core.tools = deps, ToolRegistry(tools)
        core.middleware, core.observers = (*middleware, *more), tuple(observers)
        self._core = core
        self._replies = Replies(core, self.bus)
        self._agents: dict[str, list[BaseAgent[Any]]] = {}
        self._token: EventLoopToken | None = None

    async def __aenter__(self) -> Self:
        core = self._core
        if core.tasks is not None:
            raise UsageError("This runtime is already open.")
        if not core.private:
            await self.store.get("open")  # a store that cannot work says so now
        self._tasks = anyio.create_task_group()
        core.tasks = await self._tasks.__aenter__()
        self._token = current_token()
        core.tasks.start_soon(self._watch_answers)
        if not core.private:
            core.tasks.start_soon(core.leases.keep_alive)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        """Runs in flight are interrupted and left open, for `recover` or another process."""
        core = self._core
        try:
            with anyio.CancelScope(shield=True):
                await self._shut_down()
        finally:
            core.tasks = self._token = None
            self._tasks.cancel_scope.cancel()
            try:
                await self._tasks.__aexit__(None, None, None)
            finally:
                core.closing = None
                with anyio.CancelScope(shield=True):
                    for opened in self._opened:
                        await opened.aclose()

    async def _shut_down(self) -> None:
        core = self._core
        core.closing = AgentStopped("The runtime closed. The run can be resumed.")
        for run in list(core.live.values()):
            run.stop(core.closing, resumable=True)
        for agent in self.agents:
            if (host := agent._agentkit.host) is not None:
                host.stop_reading()
        while core.live:
            await core.changed.wait()
        for agent in reversed(self.agents):
            if (host := agent._agentkit.host) is not None:
                await host.stop(False, resumable=True)
        self._replies.fail_requests(None)
        while core.initialized:
            life = (agent := core.initialized.pop())._agentkit
            if life.host is None:
                await life.clean_up(agent)

    @property
    def durable(self) -> bool:
        """Whether the store can outlive this runtime: all but `memory://` can."""
        return not self._core.private

    @property
    def agents(self) -> list[BaseAgent[Any]]:
        """The started agents."""
        return [agent for named in self._agents.values() for agent in named]

    async def start(self, *agents: BaseAgent[Any]) -> None:
        """Start agents, in order. It returns once each is reachable or standing by."""
        if (tasks := self._core.tasks) is None:
            raise UsageError("Open the runtime first: `async with Runtime() as runtime`.")
        for agent in agents:
            if not isinstance(agent, BaseAgent) or agent._agentkit.remote:
                raise UsageError(f"{agent!r} is not an agent that can be started.")
            if (host := agent._agentkit.host) is not None:
                if host.runtime is self:
                    continue
                raise UsageError(
                    f"Agent {agent.name!r} is started on another runtime. Stop it there."
                )
            host = agent._agentkit.host = Host(self, agent)
            self._agents.setdefault(agent.name, []).append(agent)
            await tasks.start(host.serve)
        if any(agent.spawns for agent in agents) and not self._core.private:
            await self._adopt_paused()

    async def stop(self, agent: BaseAgent[Any], *, drain: bool | float = False) -> None:
        """Stop an agent and cancel its runs. `drain` lets them finish first, or is a time limit."""
        if (host := agent._agentkit.host) is not None and host.runtime is self:
            await host.stop(drain, resumable=False)

    async def idle(self) -> None:
        """Wait until no run, message handler or background work is in progress here."""
        core = self._core
        while True:
            while core.busy:
                await core.changed.wait()
            seen = core.activity
            for _ in range(_SETTLE_TURNS):
                await checkpoint()
            if not core.busy and core.activity == seen:
                return

    def submit(
        self,
        agent: BaseAgent[Any],
        task: str | Task[Any],
        *,
        cause: Context[Any] | Message | None = None,
        auto_resume: bool = False,
        stream: bool = True,
        **options: Unpack[RunOptions],
    ) -> RunHandle[Any]:
        """Begin a root run that the runtime owns, so that it outlives whoever listens to it.

        It keeps the user, policy, budget and trust of its `cause`, and is linked to it in the
        trace. With `auto_resume`, a started agent goes on with it once its pause is answered.
        Without `stream`, the handle keeps no events.
        """
        terms = caused_by(cause._terms) if isinstance(cause, Context) else Terms()
        if isinstance(cause, Message):
            terms.restore(effect_terms(cause.terms or {}))
        run = prepare(self._core, agent, as_task(task), options, terms)
        run.auto_resume = auto_resume
        if cause is not None:
            run.trust = cause.trust
            run.cause_id = cause.run_id if isinstance(cause, Context) else None
            sent = cause.traceparent if isinstance(cause, Message) else None
            run.link = sent or traceparent(trace.get_current_span().get_span_context())
        return submit(run, stream=stream)

    def start_soon(self, work: Callable[[], Awaitable[object]]) -> None:
        """Run a function in the background, outside any run. `idle` waits for it."""
        self._core.start_soon(work)

    def remote(
        self, name: str, *, lease: float = 30.0, **options: Unpack[AgentOptions]
    ) -> BaseAgent[Any]:
        """An agent that stands for the one started as `name`, in any process on this bus.

        If that one is silent for `lease` seconds and no other instance goes on with its run,
        the task fails with `AgentLost`, or pauses in doubt if it had begun to have effects.
        """
        check_timeout(lease)
        return RemoteAgent(self, name, lease, **options)

    async def request(
        self, receiver: str, message: Message, *, timeout: float | None = None
    ) -> Message:
        """Send a message and wait for its reply, which is a `failure` if the receiver stops."""
        return await self._replies.request(receiver, message, timeout)

    def create(self, kind: str, /, *args: Any, **options: Any) -> BaseAgent[Any]:
        """Make an agent of a type that a plugin registers: `runtime.create("bdi", "ops")`."""
        agent: BaseAgent[Any] = self._plugins.find("register_agent_types", kind, "agent type")(
            *args, **options
        )
        return agent

    def model(self, model: Model | str) -> Model:
        """The model that a string such as `"ollama:qwen3"` names. It is made once."""
        if isinstance(model, str):
            return self._by_prefix("register_models", model, "model")  # type: ignore[no-any-return]
        return model

    def embedder(self, embedder: Embedder | str) -> Embedder:
        """The embedder that a string such as `"local"` names. It is made once."""
        if isinstance(embedder, str):
            return self._by_prefix("register_embedders", embedder, "embedder")  # type: ignore[no-any-return]
        return embedder

    def open_store(self, store: Store | str) -> Store:
        """The store at a URL. It is made once, and closed with the runtime."""
        if not isinstance(store, str):
            return store
        if ("store", store) not in self._named:
            self._opened.append(made := open_store(store, self._plugins))
            self._named["store", store] = made
        return self._named["store", store]  # type: ignore[no-any-return]

    def plugins(self) -> dict[str, object]:
        """Every plugin by name, installed or given. A broken one has its error's text."""
        return {**dict(self._plugins.manager.list_name_plugin()), **self._plugins.broken}

    async def serve(
        self,
        protocol: str,
        *,
        address: str | None = None,
        agents: Iterable[BaseAgent[Any]] | None = None,
    ) -> None:
        """Offer agents, by default all started ones, over a plugin's protocol until cancelled."""
        server = self._plugins.find("register_servers", protocol, "protocol")
        await server(self.agents if agents is None else list(agents), address)

    def _by_prefix(self, hook: str, text: str, what: str) -> Any:
        if (hook, text) not in self._named:
            prefix, _, rest = text.partition(":")
            self._named[hook, text] = self._plugins.find(hook, prefix, f"{what} prefix")(rest)
        return self._named[hook, text]

    def _forget(self, agent: BaseAgent[Any]) -> None:
        named = self._agents[agent.name]
        named.remove(agent)
        if not named:
            del self._agents[agent.name]
            if self._replies.exchanges and isinstance(self.bus, MemoryBus):
                self._replies.fail_requests(agent.name)
