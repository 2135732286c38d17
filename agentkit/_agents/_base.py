"""The base class of every agent."""

import copy
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, TypedDict, Unpack, overload

from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint
from typing_extensions import TypeVar

from agentkit._agents._blocking import (
    current_run,
    iterate_blocking,
    refuse_in_event_loop,
    run_blocking,
    run_blocking_in,
)
from agentkit._agents._context import Context, current_context, scope_of
from agentkit._agents._facts import AgentConfig, AgentInfo, AgentStats
from agentkit._agents._fingerprint import copy_containers, fingerprint
from agentkit._calls._delegation import delegate_with_listener
from agentkit._guards._budget import Budget
from agentkit._guards._policy import Policy
from agentkit._runs._agent import DEFAULT_TIMEOUT, AgentState, agent_state, sources_of
from agentkit._runs._config import RunConfig
from agentkit._runs._manager import RunManager
from agentkit._runs._options import RunOptions, apply_options, timeout_seconds
from agentkit._runs._streaming import EventStream, with_events
from agentkit._tools._rebinding import rebound, rebound_tool
from agentkit._tools._registry import ToolLike, ToolRegistry
from agentkit._tools._source import ToolSource
from agentkit._tools._tool import Tool, ToolOptions, tool
from agentkit._values._arguments import check_function
from agentkit._values._errors import RunCancelled, UsageError
from agentkit._values._events import Event, EventChoice, Observer
from agentkit._values._json import digest
from agentkit._values._limits import MAX_NAME_LENGTH
from agentkit._values._message import Message
from agentkit._values._names import with_former_name
from agentkit._values._pending import Approver
from agentkit._values._result import Result
from agentkit._values._task import Capability, Task, as_task

if TYPE_CHECKING:
    from agentkit._agents._runtime import Runtime

OutputT = TypeVar("OutputT", default=Any)
T = TypeVar("T")


class AgentOptions(TypedDict, total=False):
    """The keyword options that every agent takes."""

    version: str
    """Is put on the agent's spans and stored with its runs. It is "0.1.0" by default."""
    description: str
    """What the agent does. Routers, auctions and models choose by it."""
    tools: Iterable[ToolLike | ToolSource]
    """Functions, `Tool`s and sources of tools such as MCP servers, or a `ToolRegistry` to share."""
    capabilities: Iterable[Capability]
    """The kinds of task that the agent says it can do. Routers and auctions choose by them."""
    timeout: float | timedelta | None
    """Seconds after which a task is cancelled. It is 60 by default."""
    budget: Budget | Sequence[Budget] | None
    """Limits each run separately, or all of them together if it has a key. It holds in addition
    to the run's own budgets."""
    policy: Policy | Sequence[Policy] | None
    """Restricts the tool calls of the agent and its delegates, as the run's own policy does too."""
    approver: Approver | None
    """Answers approvals in runs that were given no approver."""
    debug: bool
    """Log each event of a run, including arguments, on the `agentkit` logger at DEBUG level."""
    snapshot_id: str | None
    """Names this configuration of the agent, instead of a hash of it."""
    input_guard: Callable[[Task[Any], Context[Any]], Any] | None
    """A sync or async function that gets each task and the context before the agent does.

    It returns the task to use, or only its prompt, or raises `PolicyDenied`. Any other error fails
    the task too. The run's own record keeps the original task.
    """
    output_guard: Callable[[Any, Context[Any]], Any] | None
    """A sync or async function that gets each output and the context before anybody else does.

    It returns the output to use, or raises `PolicyDenied`. Listeners get no text of the agent or
    its delegates, except what the guard returns. A failed task has no partial output.
    """
    undo_on_failure: bool
    """If a task fails or is cancelled, undo each of its calls whose tool has an `undo`.

    The calls are undone newest first, including those of delegates and of other processes.
    """


class _ConfigChanges(TypedDict, total=False):
    """The settings that `BaseAgent.configure` can change."""

    timeout: float | timedelta | None
    """Seconds after which a task is cancelled, or None for no limit."""
    debug: bool
    """Whether to log each event of a run."""


class BaseAgent(Generic[OutputT]):
    """An agent. Subclass it and write `handle`. One instance serves any number of runs at once.

    Args:
        name: Identifies the agent in stored runs, on the bus and in traces.
        **options: See `AgentOptions`. A subclass may give their defaults as class attributes.

    Attributes:
        version: The version that is put on the agent's spans and stored with its runs.
        description: What the agent does.
        tools: The agent's tools. You can add to them at any time.
        timeout: Seconds after which a task is cancelled, or None for no limit.
        debug: Whether each event of a run is logged.
        budget: The agent's own budgets.
        policy: The agent's own policies.
        approver: Answers approvals in runs that were given no approver.

    Raises:
        UsageError: The name is empty or too long, or an option is unknown or has a bad value.
    """

    exclusive: ClassVar[bool | Literal["per-bus"]] = False
    """The agent keeps state, so only one started instance runs, and the others stand by.

    With "per-bus", an instance on a memory bus does not stand by for one on another bus, which
    it could not reach.
    """
    spawns: ClassVar[bool] = False
    """The agent starts background work, which `run` waits for if no runtime is open."""
    workflow: ClassVar[bool] = False
    """The agent directs others. Its spans are `invoke_workflow`, and it has no default timeout."""
    capabilities_only: ClassVar[bool] = False
    """A prompt is the name of something to do, so a server lets its users send only the names of
    the agent's capabilities."""
    output_type: Any = None
    """The type of the agent's outputs, if the return annotation of `handle` does not give it."""

    def __init__(self, name: str, **options: Unpack[AgentOptions]) -> None:
        if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_LENGTH:
            raise UsageError(
                f"An agent's name must be a string of 1 to {MAX_NAME_LENGTH} characters, "
                f"but got {name!r:.60}."
            )
        if unknown := options.keys() - AgentOptions.__optional_keys__:
            raise UsageError(f"{type(self).__name__} has no option {min(unknown)!r}.")

        def option(key: str, default: Any) -> Any:
            return options.get(key, getattr(self, key, default))

        self.name = name
        self.version: str = option("version", "0.1.0")
        self.description: str = option("description", "")
        self.tools = _as_registry(option("tools", ()))
        is_timeout_given = "timeout" in options or hasattr(self, "timeout")
        self.timeout = timeout_seconds(
            option("timeout", None if self.workflow else DEFAULT_TIMEOUT)
        )
        self.debug: bool = option("debug", False)
        self.budget: Budget | Sequence[Budget] | None = option("budget", None)
        self.policy: Policy | Sequence[Policy] | None = option("policy", None)
        self.approver: Approver | None = option("approver", None)
        self.topics: set[str] = set()
        """The topics that the agent subscribes to whenever it is started."""
        apply_options(RunConfig(), {"budget": self.budget, "policy": self.policy})  # to check them
        for guard, guarded in (("input_guard", "task"), ("output_guard", "output")):
            if (given := options.get(guard)) is not None:
                check_function(given, guard, guarded, "ctx")
        self._agentkit = AgentState(
            tuple(options.get("capabilities", ())),
            options.get("snapshot_id"),
            has_cleanup=type(self).cleanup is not BaseAgent.cleanup,
            is_timeout_given=is_timeout_given,
            has_on_cancelled=type(self).on_cancelled is not BaseAgent.on_cancelled,
            input_guard=options.get("input_guard"),
            output_guard=options.get("output_guard"),
            undo_on_failure=bool(options.get("undo_on_failure")),
        )

    # For subclasses to override

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> OutputT | Result[Any]:
        """Do a task. When a run is resumed, this runs again from the top.

        Args:
            task: What to do.
            ctx: The way to call tools, models and other agents.

        Returns:
            The output. Returning a delegate's `Result` passes on its outcome and its agent's name.
        """
        raise UsageError(
            f"Agent {self.name!r} takes no tasks: {type(self).__name__} has no handle()."
        )

    async def initialize(self) -> None:
        """Called once, before the first run or start. If it raises, the next run tries again."""

    async def cleanup(self) -> None:
        """Called when the agent stops, or when a runtime that delegated to it closes."""

    async def on_start(self, tasks: TaskGroup) -> None:
        """Called once the mailbox is open. Whatever is started in `tasks` ends with the agent.

        Args:
            tasks: A task group for the agent's background work.
        """

    async def on_stop(self) -> None:
        """Called after the agent's runs and tasks have ended."""

    async def on_cancelled(self, run_id: str) -> None:
        """Called when a run that paused here is cancelled, and so will never be resumed.

        Args:
            run_id: The run that was cancelled.
        """

    async def on_message(self, message: Message) -> None:
        """Called with each message that is not a task, in order.

        If this raises and the sender expects a reply, the sender gets a `failure`.

        Args:
            message: The message, from the agent's mailbox or from one of its topics.
        """
        raise UsageError(f"Agent {self.name!r} takes tasks, and no {message.performative} message.")

    def settings(self) -> Mapping[str, Any]:
        """Return, as JSON data, whatever else shapes a subclass's behaviour.

        It becomes part of `snapshot_id`. A setting that is None counts as absent.
        """
        return {}

    # Running

    @overload
    async def run(self, task: str, **options: Unpack[RunOptions]) -> Result[OutputT]: ...
    @overload
    async def run(self, task: Task[T], **options: Unpack[RunOptions]) -> Result[T]: ...
    async def run(self, task: str | Task[Any], **options: Unpack[RunOptions]) -> Result[Any]:
        """Run a task. Inside another run, this is the same as `ctx.delegate`.

        Args:
            task: A prompt or a `Task`.
            **options: See `RunOptions`.

        Returns:
            The result. A failure or a pause is a `Result` too, and not an exception.

        Raises:
            UsageError: An option is wrong, or `run_id` belongs to a different task.
        """
        return await _run(self, as_task(task), options)

    @overload
    def run_sync(self, task: str, **options: Unpack[RunOptions]) -> Result[OutputT]: ...
    @overload
    def run_sync(self, task: Task[T], **options: Unpack[RunOptions]) -> Result[T]: ...
    def run_sync(self, task: str | Task[Any], **options: Unpack[RunOptions]) -> Result[Any]:
        """Do what `run` does, from a thread that has no event loop.

        Args:
            task: A prompt or a `Task`.
            **options: See `RunOptions`.

        Returns:
            The result. A failure or a pause is a `Result` too, and not an exception.

        Raises:
            UsageError: This thread has an event loop, or an option is wrong.
        """
        refuse_in_event_loop("run_sync()", "await agent.run(...)")
        work = partial(_run, self, as_task(task), options)
        if (run := current_run()) is not None:
            return run_blocking_in(run, work)
        return run_blocking(work, manager_of(self.runtime).services.find_event_loop())

    def stream(
        self, task: str | Task[Any], *, events: EventChoice = "basic", **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Run a task and read its events: `async with agent.stream(task) as events`.

        The last event is a `ResultEvent`. Leaving the block before that cancels the run.

        Args:
            task: A prompt or a `Task`.
            events: "basic" gives `text`, `tool_call`, `tool_result`, `paused` and `result` events.
                "all" gives every type of `Event`.
            **options: See `RunOptions`.
        """
        return EventStream(with_events(events, partial(_run, self, as_task(task), options)))

    def stream_sync(
        self, task: str | Task[Any], *, events: EventChoice = "basic", **options: Unpack[RunOptions]
    ) -> Generator[Event, None, None]:
        """Run a task and iterate over its events, from a thread that has no event loop.

        The run begins when the first event is asked for, and the last event is a `ResultEvent`.
        Closing or dropping the iterator before that cancels the run.

        Args:
            task: A prompt or a `Task`.
            events: Which types of event to give, as in `stream`.
            **options: See `RunOptions`.

        Raises:
            UsageError: This thread has an event loop. A wrong option is raised by the iterator.
        """
        refuse_in_event_loop("stream_sync()", "async with agent.stream(...) as events")
        return iterate_blocking(
            with_events(events, partial(_run, self, as_task(task), options)),
            lambda: manager_of(self.runtime).services.find_event_loop(),
        )

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Tool:
        """Return a tool that delegates to this agent.

        Args:
            name: The tool's name. By default it is made from the agent's, and ends in a hash
                if that has characters outside ASCII.
            description: What a model is told about it. By default it is the agent's description.
            **options: The options of any tool.
        """

        async def delegate(
            ctx: Context[Any], prompt: str, data: dict[str, Any] | None = None
        ) -> Any:
            return (await ctx.delegate(self, Task(prompt, data=data or {}))).unwrap()

        vars(delegate)["only_delegates"] = True
        # Calling it again is safe, because the delegate's own calls are in the journal.
        options.setdefault("idempotent", True)
        description = description or self.description or f"Ask the agent {self.name}."
        return tool(
            delegate, name=name or _tool_name(self.name), description=description, **options
        )

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        """Return an unstarted copy that has its own stats, lists, dicts and sets.

        Other objects, such as models and clients, are shared with the original. Tools and
        attributes that are methods of the original become methods of the copy.

        Args:
            tools: The copy's tools, if they are to be different.
        """
        other = copy.copy(self)
        vars(other).update(copy_containers(vars(self), {}), _agentkit=self._agentkit.for_clone())
        vars(other).update({key: rebound(value, self, other) for key, value in vars(other).items()})
        if tools is None:
            own = ToolRegistry(self.tools)
            tools = ToolRegistry([*(rebound_tool(each, self, other) for each in own), *own.sources])
        other.tools = _as_registry(tools)
        return other

    # Being started

    @property
    def runtime(self) -> "Runtime":
        """The runtime that the agent is started on or was created by, or else a private one."""
        state = self._agentkit
        if state.host is None and state.runtime is None:
            from agentkit._agents._runtime import Runtime

            private = Runtime()
            state.runtime = state.runtime or private  # another thread may have been quicker
        runtime: Runtime = state.runtime if state.host is None else state.host.runtime
        return runtime

    @property
    def state(self) -> Literal["stopped", "standby", "running", "draining"]:
        """Whether the agent is started. It is "standby" while another instance has its name."""
        return "stopped" if (host := self._agentkit.host) is None else host.state

    async def subscribe(self, topic: str) -> None:
        """Get a topic's messages in `on_message`, from now on and after every start.

        Args:
            topic: The topic's name.
        """
        self.topics.add(topic)
        if (host := self._agentkit.host) is not None:
            await host.subscribe(topic)

    def unsubscribe(self, topic: str) -> None:
        """Stop getting a topic's messages.

        Args:
            topic: The topic's name. If the agent has not subscribed to it, nothing happens.
        """
        self.topics.discard(topic)
        if (host := self._agentkit.host) is not None:
            host.unsubscribe(topic)

    # Describing the agent

    @property
    def capabilities(self) -> list[Capability]:
        """A copy of the list of what the agent says that it can do."""
        return list(self._agentkit.capabilities)

    def has_capability(self, capability: Capability | str) -> bool:
        """Return whether the agent has all of the tools that a capability needs.

        The tools of a source, such as an MCP server, are not known before a run. So an agent that
        has a source is taken to have every capability that it declares.

        Args:
            capability: A capability, or the name of one that the agent declares.
        """
        declared = [each for each in self.capabilities if each.name == capability]
        candidates = declared if isinstance(capability, str) else [capability]
        if sources_of(self) and any(each in self.capabilities for each in candidates):
            return True
        return any(all(name in self.tools for name in each.required_tools) for each in candidates)

    @property
    def config(self) -> AgentConfig:
        """The settings that `configure` can change."""
        return AgentConfig(timeout=self.timeout, debug=self.debug)

    def configure(self, **changes: Unpack[_ConfigChanges]) -> None:
        """Change `timeout` or `debug` for the runs that begin from now on.

        Args:
            **changes: The new `timeout`, the new `debug`, or both.

        Raises:
            UsageError: The timeout is not a positive duration or None.
        """
        config = AgentConfig(**{"timeout": self.timeout, "debug": self.debug, **changes})  # type: ignore[arg-type]
        self.timeout, self.debug = timeout_seconds(config.timeout), config.debug
        self._agentkit.is_timeout_given |= "timeout" in changes

    @property
    def snapshot_id(self) -> str:
        """Names this configuration in traces. It is the id that was given, or else a hash."""
        return self._agentkit.snapshot_id or fingerprint(self)

    @property
    def stats(self) -> AgentStats:
        """Counts of the runs and delegations that have ended in this process."""
        state = self._agentkit
        runs = state.successes + state.failures
        return AgentStats(
            runs=runs,
            successes=state.successes,
            failures=state.failures,
            success_rate=state.successes / runs if runs else 0.0,
            average_duration=state.total_duration / runs if runs else 0.0,
        )

    def reset_stats(self) -> None:
        """Set `stats` back to zero."""
        self._agentkit.reset_stats()

    def info(self) -> AgentInfo:
        """Return a description of the agent, with its settings and stats."""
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


def has_default_timeout(agent: BaseAgent[Any]) -> bool:
    """Return whether an agent's timeout is only the default, which a user's limit may replace.

    Args:
        agent: Any agent.
    """
    return agent.timeout == DEFAULT_TIMEOUT and not agent_state(agent).is_timeout_given


def manager_of(runtime: "Runtime") -> RunManager:
    """Return the manager of a runtime's runs, which is not part of the public API."""
    return runtime._manager  # noqa: SLF001


async def _run(
    agent: BaseAgent[Any], task: Task[Any], options: RunOptions, listener: Observer | None = None
) -> Result[Any]:
    """Begin a run, or delegate if the caller is already inside one."""
    if (ctx := current_context()) is None:
        manager = manager_of(agent.runtime)
        request = manager.new_request(agent, task, options, RunConfig(), listener)
        if manager.services.tasks.should_yield():
            await checkpoint()
        return await manager.execute(manager.new_run(request))
    if listener is None:
        return await ctx.delegate(agent, task, **options)
    # A stream has a task of its own, which must stop when the run does.
    with scope_of(ctx).run.linked_cancel_scope():
        return await delegate_with_listener(scope_of(ctx), agent, task, options, listener)
    raise RunCancelled("The run that this stream is part of has stopped.")


def _tool_name(agent_name: str) -> str:
    """Make a name that providers accept. A hash stands for what ASCII cannot spell."""
    safe = "".join(c if c.isascii() and (c.isalnum() or c == "-") else "_" for c in agent_name)
    if agent_name.isascii():
        return safe[:64]
    return with_former_name(f"{safe[:55]}_{digest(agent_name)[:8]}", safe[:64])


def _as_registry(tools: Iterable[ToolLike | ToolSource]) -> ToolRegistry:
    return tools if isinstance(tools, ToolRegistry) else ToolRegistry(tools)
