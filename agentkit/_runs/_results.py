"""The result that the caller of an attempt gets."""

from dataclasses import is_dataclass
from typing import Any

from agentkit._runs._invocation import AgentInvocation
from agentkit._runs._output import typed_output
from agentkit._runs._request import RunRequest
from agentkit._runs._run import Run
from agentkit._runs._scope import notify_observers
from agentkit._storage._headers import FINAL_STATUSES, RunStatus, StoredRun
from agentkit._values._errors import LeaseLost
from agentkit._values._events import PausedEvent, ResultEvent
from agentkit._values._result import Result
from agentkit._values._waits import public_waits


def typed_result(stored: StoredRun, request: RunRequest) -> Result[Any]:
    """Return the result of a stored run, with the output as the type that was asked for."""
    result = stored.result()
    if result.ok and request.parent_id is None:
        described = stored.header["end"].get("output_type")
        result.output = typed_output(request.agent, request.task, result.output, described)
    return result


def is_result_only_in_store(run: Run, invocation: AgentInvocation) -> bool:
    """Return whether the store may have a more complete result than this attempt has."""
    if isinstance(invocation.error, LeaseLost):  # it may have been cancelled from elsewhere
        return True
    if run.is_undoing:  # a root run stores its result before its calls are undone
        return run.is_root
    # A child stays unfinished if the store failed while it was being cancelled.
    has_failed = invocation.error is not None and run.status in FINAL_STATUSES
    return has_failed and bool(run.journal.unfinished_children)


def live_result(run: Run, invocation: AgentInvocation, status: RunStatus) -> Result[Any]:
    """Return the result of an attempt that has just ended in this process."""
    result, output = invocation.result(), invocation.output
    result.duration += run.elapsed_before - run.activity.time_stood_still
    if invocation.error is not None:
        return result
    if status == "paused":
        result.status, result.output, result.pending = "paused", None, run.pending
        result.waiting_for = public_waits(run.waits.values())
    elif run.request.parent_id is not None:
        result.output = invocation.output_data  # the caller of a child run gets JSON data
    elif output is not invocation.output_data and _carries_its_type(output):
        result.output = output
    return result


def _carries_its_type(output: object) -> bool:
    return is_dataclass(output) or hasattr(output, "__pydantic_serializer__")


def announce(run: Run, result: Result[Any]) -> None:
    """Tell a root run's observers that it has paused or ended."""
    agent, observers = run.request.agent.name, run.request.config.observers
    if result.status == "paused":
        notify_observers(observers, PausedEvent(agent=agent, run_id=run.id, pending=result.pending))
    notify_observers(observers, ResultEvent(agent=agent, run_id=run.id, result=result))
