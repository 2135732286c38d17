"""The agent."""

import copy
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, TypedDict, Unpack, overload

from anyio.abc import TaskGroup
from typing_extensions import TypeVar

from agentkit._agents._facts import AgentConfig, AgentInfo, AgentStats, fingerprint, isolated
from agentkit._agents._launch import launch, run_blocking, streamed
from agentkit._agents._life import Life
from agentkit._calls._terms import Terms
from agentkit._guards._budget import Budget
from agentkit._guards._policy import Policy
from agentkit._runs._context import Context
from agentkit._runs._options import RunOptions, check_timeout, narrow
from agentkit._tools._registry import ToolLike, ToolRegistry
from agentkit._tools._tool import Tool, ToolOptions, tool
from agentkit._values._errors import UsageError
from agentkit._values._events import Event
from agentkit._values._message import Message
from agentkit._values._pending import Approver
from agentkit._values._result import Result
from agentkit._values._task import Capability, Task, as_task

if TYPE_CHECKING:
    from agentkit._agents._runtime import Runtime

OutputT = TypeVar("OutputT", default=Any)
T = TypeVar("T")


class AgentOptions(TypedDict, total=False):
    """What every agent takes."""

    version: str
    description: str
    tools: Iterable[ToolLike]
    capabilities: Iterable[Capability]
    timeout: float | None
    budget: Budget | Sequence[Budget] | None
    """Caps each run on its own, or all of them together if it has a key."""
    policy: Policy | Sequence[Policy] | None
    approver: Approver | None
    debug: bool
    """Log each event of a run, arguments included, on the `agentkit` logger at DEBUG."""
    snapshot_id: str | None


class _ConfigChanges(TypedDict, total=False):
    timeout: float | None
    debug: bool


class BaseAgent(Generic[OutputT]):
    """Subclass it and write `handle`. One instance serves concurrent runs."""

    exclusive: ClassVar[bool] = False
    """It keeps state, so it leases its name when started, and other instances stand by."""
    spawns: ClassVar[bool] = False
    """It starts background work, which `run` waits for if no runtime is open."""
    workflow: ClassVar[bool] = False
    """It directs other agents: its spans are `invoke_workflow`, and it has no default timeout."""
    output_type: Any = None
    """The type of its outputs, if the return annotation of `handle` does not say."""

    def __init__(self, name: str, **options: Unpack[AgentOptions]) -> None:
        if not isinstance(name, str) or not name.strip() or len(name) > 200:
            raise UsageError(
                f"An agent's name is a string of 1 to 200 characters, not {name!r:.60}."
            )
        if unknown := options.keys() - AgentOptions.__optional_keys__:
            raise UsageError(f"{type(self).__name__} has no option {min(unknown)!r}.")
        self.name = name
        self.version = options.get("version", "0.1.0")
        self.description: str = options.get("description", getattr(self, "description", ""))
        self.tools = _registry(options.get("tools", ()))
        self.timeout = options.get("timeout", None if self.workflow else 60.0)
        self.debug = options.get("debug", False)
        self.budget = options.get("budget")
        self.policy = options.get("policy")
        self.approver = options.get("approver")
        self.topics: set[str] = set()
        """What it subscribes to whenever it is started. See also `subscribe`."""
        narrow(Terms(), {"timeout": self.timeout, "budget": self.budget, "policy": self.policy})
        self._agentkit = Life(
            tuple(options.get("capabilities", ())),
            options.get("snapshot_id"),
            cleans_up=type(self).cleanup is not BaseAgent.cleanup,
        )

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> OutputT | Result[Any]:
        """Do the task. Returning a delegate's `Result` passes on its outcome and its name."""
        raise UsageError(
            f"Agent {self.name!r} takes no tasks: {type(self).__name__} has no handle()."
        )

    async def initialize(self) -> None:
        """Called once, before the first run or start. If it raises, the next run tries again."""

    async def cleanup(self) -> None:
        """Called when the agent stops, or when a runtime that delegated to it closes."""

    async def on_start(self, tasks: TaskGroup) -> None:
        """Called once the mailbox is open. What is started in `tasks` is cancelled at the stop."""

    async def on_stop(self) -> None:
        """Called after the agent's runs and tasks have ended."""

    async def on_cancelled(self, run_id: str) -> None:
        """Called when a run that paused here is cancelled, and so will never be resumed."""

    async def on_message(self, message: Message) -> None:
        """Called with each message that is not a task, in order. An error becomes a `failure`."""
        raise UsageError(f"Agent {self.name!r} takes tasks, and no {message.performative} message.")

    @overload
    async def run(self, task: str, **options: Unpack[RunOptions]) -> Result[OutputT]: ...
    @overload
    async def run(self, task: Task[T], **options: Unpack[RunOptions]) -> Result[T]: ...
    async def run(self, task: str | Task[Any], **options: Unpack[RunOptions]) -> Result[Any]:
        """Run a task. A failure is a `Result`, and misuse raises. Inside a run, it delegates."""
        return await launch(self, as_task(task), options)

    @overload
    def run_sync(self, task: str, **options: Unpack[RunOptions]) -> Result[OutputT]: ...
    @overload
    def run_sync(self, task: Task[T], **options: Unpack[RunOptions]) -> Result[T]: ...
    def run_sync(self, task: str | Task[Any], **options: Unpack[RunOptions]) -> Result[Any]:
        """`run`, from any thread that has no event loop."""
        return run_blocking(self, partial(launch, self, as_task(task), options))

    def stream(
        self, task: str | Task[Any], **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """`async with agent.stream(task) as events`. Leaving the block early cancels the run."""
        return streamed(partial(launch, self, as_task(task), options))

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Tool:
        """A tool that delegates to this agent."""

        async def delegate(
            ctx: Context[Any], prompt: str, data: dict[str, Any] | None = None
        ) -> Any:
            return (await ctx.delegate(self, Task(prompt, data=data or {}))).unwrap()

        safe = "".join(c if c.isascii() and (c.isalnum() or c == "-") else "_" for c in self.name)
        # Calling it again is safe, because the delegate's own calls are in the journal.
        options.setdefault("idempotent", True)
        about = description or self.description or f"Ask the agent {self.name}."
        return tool(delegate, name=name or safe[:64], description=about, **options)

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        """An unstarted copy with its own stats, and its own lists, dicts and sets.

        Other objects, such as models and clients, are shared.
        """
        other = copy.copy(self)
        vars(other).update(isolated(vars(self), {}))
        other.tools = ToolRegistry(self.tools) if tools is None else _registry(tools)
        other._agentkit = self._agentkit.anew()
        return other

    @property
    def runtime(self) -> "Runtime":
        """The runtime that it was started on, or else a private one in memory."""
        life = self._agentkit
        if life.host is not None:
            return life.host.runtime
        if life.runtime is None:
            from agentkit._agents._runtime import Runtime

            life.runtime = Runtime()
        return life.runtime

    @property
    def state(self) -> Literal["stopped", "standby", "running", "draining"]:
        return "stopped" if (host := self._agentkit.host) is None else host.state

    async def subscribe(self, topic: str) -> None:
        """Get a topic's messages in `on_message`, now if started, and after every start."""
        self.topics.add(topic)
        if (host := self._agentkit.host) is not None:
            await host.listen(topic)

    def unsubscribe(self, topic: str) -> None:
        self.topics.discard(topic)
        if (host := self._agentkit.host) is not None:
            host.deafen(topic)

    @property
    def capabilities(self) -> list[Capability]:
        """A copy of what the agent declares that it can do."""
        return list(self._agentkit.capabilities)

    def has_capability(self, capability: Capability | str) -> bool:
        """Whether it has all the tools that a capability needs. A name must also be declared."""
        named = [c for c in self.capabilities if c.name == capability]
        wanted = named if isinstance(capability, str) else [capability]
        return any(all(name in self.tools for name in c.required_tools) for c in wanted)

    @property
    def config(self) -> AgentConfig:
        return AgentConfig(timeout=self.timeout, debug=self.debug)

    def configure(self, **changes: Unpack[_ConfigChanges]) -> None:
        """Change `timeout` or `debug` for the runs that begin from now on."""
        config = AgentConfig(**{"timeout": self.timeout, "debug": self.debug, **changes})  # type: ignore[arg-type]
        check_timeout(config.timeout)
        self.timeout, self.debug = config.timeout, config.debug

    def settings(self) -> Mapping[str, Any]:
        """What else shapes a subclass's behaviour, as JSON data, for `snapshot_id`.

        A setting that is None counts as absent.
        """
        return {}

    @property
    def snapshot_id(self) -> str:
        """Names this configuration in traces: the id that was given, or else a hash."""
        return self._agentkit.snapshot_id or fingerprint(self)

    @property
    def stats(self) -> AgentStats:
        life = self._agentkit
        runs = life.successes + life.failures
        return AgentStats(
            runs=runs,
            successes=life.successes,
            failures=life.failures,
            success_rate=life.successes / runs if runs else 0.0,
            average_duration=life.seconds / runs if runs else 0.0,
        )

    def reset_stats(self) -> None:
        life = self._agentkit
        life.successes = life.failures = 0
        life.seconds = 0.0

    def info(self) -> AgentInfo:
        return AgentInfo(
            name=self.name,
            version=self.version,
            description=self.description,
            capabilities=self.capabilities,
            tools=self.tools.names(),
            config=self.config,
            snapshot_id=self.snapshot_id,
            stats=self.stats,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def _registry(tools: Iterable[ToolLike]) -> ToolRegistry:
    return tools if isinstance(tools, ToolRegistry) else ToolRegistry(tools)
