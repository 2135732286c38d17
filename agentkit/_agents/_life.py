"""The kernel's own state of an agent, kept in one attribute so that a subclass has all others."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from agentkit._runs._core import Core
from agentkit._values._signal import Signal
from agentkit._values._task import Capability

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent
    from agentkit._agents._hosting import Host
    from agentkit._agents._runtime import Runtime

log = logging.getLogger("agentkit")


@dataclass(slots=True, eq=False)
class Life:
    capabilities: Sequence[Capability]
    snapshot_id: str | None
    cleans_up: bool
    """It overrides `cleanup`, so a runtime that it was not started on must keep it until then."""
    remote: bool = False
    host: "Host | None" = None
    runtime: "Runtime | None" = None
    """Where it runs while it is not started."""
    ready: bool = False
    cleanup_due: bool = False
    """It was stopped while a delegation needed it whole."""
    initializing: Signal | None = None
    delegations: set[object] = field(default_factory=set)
    """Those to it that are under way."""
    fingerprint: tuple[object, str] = None, ""
    successes: int = 0
    failures: int = 0
    seconds: float = 0.0

    def anew(self) -> "Life":
        return Life(self.capabilities, self.snapshot_id, self.cleans_up, self.remote)

    def count(self, succeeded: bool, seconds: float) -> None:
        self.successes += succeeded
        self.failures += not succeeded
        self.seconds += seconds

    async def initialize(self, agent: "BaseAgent[Any]", core: Core) -> None:
        while self.initializing is not None:
            await self.initializing.wait()
        if self.ready:
            return
        done = self.initializing = Signal()
        try:
            await agent.initialize()
            self.ready = True
            if self.cleans_up and self.host is None:
                core.initialized.append(agent)
        finally:
            self.initializing = None
            done.notify()

    async def clean_up(self, agent: "BaseAgent[Any]") -> None:
        if self.ready:
            self.ready = self.cleanup_due = False
            try:
                await agent.cleanup()
            except Exception:
                log.exception("The cleanup of agent %r failed", agent.name)
