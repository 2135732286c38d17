"""What the kernel needs of an agent, and the state that it keeps about one."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from agentkit._guards._budget import Budget
from agentkit._guards._policy import Policy
from agentkit._tools._registry import ToolRegistry
from agentkit._tools._source import ToolSource
from agentkit._values._pending import Approver
from agentkit._values._signal import Signal
from agentkit._values._task import Capability, Task

log = logging.getLogger("agentkit")
DEFAULT_TIMEOUT = 60.0
Guard = Callable[[Any, Any], Any]


class Agent(Protocol):
    """The members of `BaseAgent` that a run uses. They are documented there."""

    name: str
    version: str
    tools: ToolRegistry
    timeout: float | None
    budget: Budget | Sequence[Budget] | None
    policy: Policy | Sequence[Policy] | None
    approver: Approver | None
    debug: bool
    output_type: Any
    _agentkit: "AgentState"

    @property
    def spawns(self) -> bool: ...
    @property
    def workflow(self) -> bool: ...
    @property
    def snapshot_id(self) -> str: ...
    @property
    def state(self) -> str: ...
    def clone(self) -> "Agent": ...
    async def handle(self, task: Task[Any], ctx: Any) -> Any: ...
    async def initialize(self) -> None: ...
    async def cleanup(self) -> None: ...
    async def on_cancelled(self, run_id: str) -> None: ...


def agent_state(agent: Agent) -> "AgentState":
    """Return the kernel's state of an agent, which is not part of the public API."""
    return agent._agentkit  # noqa: SLF001


def sources_of(agent: Agent) -> Sequence[ToolSource]:
    """Return an agent's sources of tools. Its `tools` may have been replaced with a list."""
    return getattr(agent.tools, "sources", ())


@dataclass(slots=True, eq=False)
class AgentState:
    """The kernel's state of one agent. It is one attribute, so subclasses may use any other."""

    capabilities: Sequence[Capability]
    snapshot_id: str | None
    """The id that the user gave, if any."""
    has_cleanup: bool
    """The agent overrides `cleanup`, so a runtime that initializes it must remember it."""
    has_on_cancelled: bool
    """The agent overrides `on_cancelled`, so a runtime must remember its paused runs."""
    is_remote: bool = False
    """The agent stands in for one on the bus."""
    is_timeout_given: bool = False
    """The user chose the agent's timeout."""
    enforces_own_timeout: bool = False
    """The agent enforces its default timeout itself, so the kernel does not."""
    input_guard: Guard | None = None
    output_guard: Guard | None = None
    undo_on_failure: bool = False
    host: Any = None
    """The `AgentHost`, while the agent is started."""
    runtime: Any = None
    """The `Runtime` that the agent uses while it is not started."""
    creator: Any = None
    """The `Runtime` that made the agent, if one did. The agent's clones use it too."""
    is_initialized: bool = False
    is_cleanup_due: bool = False
    """The agent was stopped while it was working on a delegated task."""
    delegations: set[object] = field(default_factory=set)
    """The delegations to this agent that are in progress."""
    fingerprint: tuple[object, str] = None, ""
    """The configuration that was last hashed, and its hash."""
    successes: int = 0
    failures: int = 0
    total_duration: float = 0.0
    _initializing: Signal | None = None

    def for_clone(self) -> "AgentState":
        state = AgentState(
            self.capabilities,
            self.snapshot_id,
            self.has_cleanup,
            self.has_on_cancelled,
            self.is_remote,
            self.is_timeout_given,
            self.enforces_own_timeout,
            self.input_guard,
            self.output_guard,
            self.undo_on_failure,
        )
        state.runtime = state.creator = self.creator
        return state

    def stop_in_child(self, runtime: Any) -> None:
        """Note that the agent was started before a fork, and so is not running in this process."""
        self.host, self.runtime, self._initializing = None, runtime, None
        self.is_initialized = self.is_cleanup_due = False
        self.delegations = set()

    def count_run(self, *, succeeded: bool, duration: float) -> None:
        self.successes += succeeded
        self.failures += not succeeded
        self.total_duration += duration

    def reset_stats(self) -> None:
        self.successes = self.failures = 0
        self.total_duration = 0.0

    async def initialize(self, agent: Agent, to_clean_up: list[Agent]) -> None:
        """Call the agent's `initialize` once, even if several runs need it at the same time.

        If the agent is not started, it is added to `to_clean_up`, which a closing runtime reads.
        """
        while self._initializing is not None:
            await self._initializing.wait()
        if self.is_initialized:
            return
        done = self._initializing = Signal()
        try:
            await agent.initialize()
            self.is_initialized = True
            if self.has_cleanup and self.host is None:
                to_clean_up.append(agent)
        finally:
            self._initializing = None
            done.notify()

    async def clean_up(self, agent: Agent) -> None:
        """Call the agent's `cleanup` if it was initialized. An error is only logged."""
        if self.is_initialized:
            self.is_initialized = self.is_cleanup_due = False
            try:
                await agent.cleanup()
            except Exception:
                log.exception("The cleanup of agent %r failed", agent.name)
