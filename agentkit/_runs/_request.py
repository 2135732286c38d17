"""What somebody asks to have run, and the header under which that is stored."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from agentkit._guards._reservation import SpendMeter
from agentkit._runs._agent import Agent, agent_state
from agentkit._runs._config import RunConfig
from agentkit._storage._headers import RunHeader
from agentkit._storage._queues import queue_entry
from agentkit._storage._signals import StoredSignal
from agentkit._values._limits import Queue
from agentkit._values._task import Task
from agentkit._values._trust import Trust


class ParentRun(Protocol):
    """A `Run`, as a child that runs in its task sees it."""

    @property
    def suspending(self) -> bool: ...


@dataclass(slots=True)
class RunRequest:
    """What somebody asks to have run."""

    agent: Agent
    task: Task[Any]
    config: RunConfig
    run_id: str | None
    timeout: float | None
    trust: Trust = "trusted"
    is_resume: bool = False
    """The run is known to be in the store."""
    only_if: Callable[[RunHeader], bool] | None = None
    """A resume is given up if the stored header does not pass this test."""
    in_background: bool = False
    """No caller waits for the run, so it is shielded from cancellation. To interrupt it, its
    owner calls `Run.stop_for_shutdown`, and it stays open."""
    auto_resume: bool = False
    records_events: bool = False
    queue: Queue | None = None
    has_built_deps: bool = False
    """The runtime's `deps_factory` made the `deps`, and can make them again."""
    on_stored: Callable[[], None] | None = None
    """Called once the store has the run."""
    cause_id: str | None = None
    trace_link: str | None = None
    """The span that caused this run, in another trace."""
    # The remaining fields are for a child run.
    parent_id: str | None = None
    root_id: str | None = None
    trace_parent: str | None = None
    parent: ParentRun | None = None
    """The caller, if it runs the child in its own task."""
    parent_deadline: float = math.inf
    meter: SpendMeter | None = None
    signal_buffer: str | None = None
    """The id of the signals that are sent to the root run."""
    given_outcomes: Mapping[str, StoredSignal | None] | None = None
    """The waits that the caller has seen end, by id, each with its signal if it got one."""
    inside_tool: str | None = None
    """The tool that is not idempotent, if the caller is inside one."""
    continues: Sequence[str] = ()
    """In a retry, the ids of the child runs that this one continues, latest first."""
    must_continue: bool = False
    """One of those made calls, so the task must not begin afresh."""
    undo: Mapping[str, Any] | None = None
    """The run only undoes the calls of the first of the child `runs` that began. If `all` is
    false, it undoes only those that are due."""

    def objects_given(self) -> list[str]:
        """Return the names of the options that were given as objects, which cannot be stored."""
        names = [] if self.config.deps is None or self.has_built_deps else ["deps"]
        return names if isinstance(self.config.model, str | None) else [*names, "model"]

    def new_header(self, now: float) -> RunHeader:
        """Return the header of the run, as it is when the run begins."""
        config = self.config
        header: RunHeader = {
            "agent": self.agent.name,
            "task": self.task.to_data(),
            "terms": config.dump(),
            "status": "running",
            "started": now,
            "timeout": self.timeout,
            "version": self.agent.version,
        }
        if self.trust != "trusted":
            header["trust"] = self.trust
        if isinstance(config.model, str):
            header["model"] = config.model
        if config.deps is not None or config.model is not None:
            header["needs"] = self.objects_given()
        if self.parent_id is not None:
            header["parent"] = self.parent_id
        if self.cause_id is not None:
            header["cause"] = self.cause_id
        if self.auto_resume:
            header["auto"] = True
        if self.records_events:
            header["events"] = True
        if self.queue is not None:
            header["queue"] = queue_entry(self.queue, header["terms"])
        if agent_state(self.agent).is_remote:
            header["remote"] = True
        return header

    def reopened(self, stored: RunHeader, now: float) -> RunHeader:
        """Return a stored header as it is when this request has resumed the run."""
        header, model = stored.copy(), self.config.model
        header["status"], header["updated"] = "running", now
        header["model"] = model if isinstance(model, str) else None
        needs = {*header.get("needs", ()), *self.objects_given()}
        header["needs"] = sorted(needs - {"model"} if isinstance(model, str) else needs)
        if self.only_if is None:
            header.pop("woken", None)
        elif any(wait["kind"] != "person" for wait in stored.get("waits", ())):
            header["woken"] = True
        header.pop("wake", None)
        header.pop("waits", None)
        return header
