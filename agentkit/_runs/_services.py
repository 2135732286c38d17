"""What all runs of one runtime share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from anyio.lowlevel import EventLoopToken

from agentkit._ports._model import Model
from agentkit._ports._store import Store
from agentkit._runs._agent import Agent
from agentkit._runs._background import BackgroundTasks
from agentkit._runs._config import AnyMiddleware
from agentkit._runs._connections import SourceConnections
from agentkit._runs._event_feed import EventFeed
from agentkit._storage._headers import RunInfo
from agentkit._storage._leases import Leases
from agentkit._storage._rate_limits import RateLimits
from agentkit._storage._repository import RunRepository
from agentkit._storage._shared_budgets import BudgetAccounts
from agentkit._tools._registry import ToolRegistry
from agentkit._tools._tool import Tool
from agentkit._tracing._telemetry import TelemetrySource
from agentkit._values._events import Observer


@dataclass(frozen=True, slots=True, kw_only=True)
class Services:
    """The parts of a runtime that a run uses. `Runtime` puts them together."""

    store: Store
    durable: bool
    """False if the store is in memory and no other runtime can reach it."""
    leases: Leases
    repository: RunRepository
    accounts: BudgetAccounts
    telemetry: TelemetrySource
    deps: Any
    tools: ToolRegistry
    """The tools that plugins give to every agent."""
    middleware: tuple[AnyMiddleware, ...]
    observers: tuple[Observer, ...]
    find_model: Callable[[str], Model]
    find_event_loop: Callable[[], EventLoopToken | None]
    """Returns the loop of the open runtime, for a thread that has no loop of its own."""
    new_context: Callable[[Any], Any]
    """Makes the public `Context` for a `Scope`."""
    runtime: Any
    """The public `Runtime`, which the kernel only hands on to users."""
    rate_limits: RateLimits
    feed: EventFeed
    max_inline_sleep: float
    auto_recover: bool
    deps_factory: Callable[[RunInfo], Any] | None
    queue_changed: Callable[[str | None], None]
    """Has the dispatcher look at one lane of a queue, or at all lanes."""
    undo_calls: Callable[[Any], Awaitable[None]]
    """Undoes the calls inside a `Scope`."""
    undo_run: Callable[[Any], Awaitable[Any]]
    """Does the work of a run that exists only to undo calls, given its root `Scope`."""
    is_read_only: bool
    """Runs only replay their journals, and stop before they do anything new."""
    undoable_calls: dict[str, Tool] = field(default_factory=dict)
    """The tools of the latest calls that can be undone, by idempotency key."""
    tasks: BackgroundTasks = field(default_factory=BackgroundTasks)
    connections: SourceConnections = field(default_factory=SourceConnections)
    model_maximums: dict[str, int] = field(default_factory=dict)
    """The longest answer of each model, by name, for which a provider has stated that."""
    check_copies: dict[int, tuple[Agent, Agent]] = field(default_factory=dict)
    """Each agent that a check has copied, and the copy, by the `id` of either."""
    agents_to_clean_up: list[Agent] = field(default_factory=list)

    def copy_for_check(self, agent: Agent) -> Agent:
        """Return a copy of an agent that keeps state about its runs, which a check must not touch.

        That is one that is started or has background work. Any other is returned as it is.
        """
        if agent.state == "stopped" and not agent.spawns:
            return agent
        if id(agent) not in self.check_copies:
            clone = agent.clone()
            self.check_copies[id(agent)] = self.check_copies[id(clone)] = agent, clone
        return self.check_copies[id(agent)][1]
