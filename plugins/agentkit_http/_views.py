"""Turns runs, items and events into what a particular caller may see of them."""

from typing import Any

from agentkit import BaseAgent, Event, Pending, Result, RunInfo
from agentkit.plugin import safe_message, to_data
from agentkit_http import _models as models
from agentkit_http._caller import Caller


def error_view(caller: Caller, error: Exception | None) -> models.RunError | None:
    if error is None:
        return None
    return models.RunError(type=type(error).__name__, message=error_message(caller, error))


def error_message(caller: Caller, error: Exception) -> str:
    return str(error) if caller.operator else safe_message(error)


def pending_view(item: Pending) -> models.PendingItem:
    return models.PendingItem.model_validate(to_data(item))


def summary_view(caller: Caller, info: RunInfo) -> models.RunSummary:
    return models.RunSummary(**_summary_fields(caller, info))


def run_view(caller: Caller, info: RunInfo) -> models.Run:
    """Describe a run that was inspected in full."""
    assert info.result is not None
    return models.Run(
        **_summary_fields(caller, info),
        **_outcome_fields(caller, info.result),
        data=dict(info.task.data),
        pending=[*map(pending_view, info.result.pending)],
    )


def result_view(caller: Caller, result: Result[Any]) -> models.RunResult:
    return models.RunResult(
        **_outcome_fields(caller, result),
        status=result.status,
        agent=result.agent,
        run_id=result.run_id,
        session_id=result.session_id,
        error=error_view(caller, result.error),
    )


def is_visible(caller: Caller, event: Event) -> bool:
    """Only an operator sees the tool calls of delegates."""
    return caller.operator or event.type not in ("tool_call", "tool_result") or event.depth == 0


def event_json(caller: Caller, event: Event) -> str:
    """Return an event as one line of JSON."""
    if event.type != "result":
        return event.to_json()
    result = result_view(caller, event.result)
    view = models.ResultEvent(agent=event.agent, run_id=event.run_id, id=event.id, result=result)
    return view.model_dump_json()


def agent_view(agent: BaseAgent[Any]) -> models.Agent:
    return models.Agent(
        name=agent.name,
        description=agent.description,
        version=agent.version,
        capabilities=[
            models.AgentCapability(name=each.name, description=each.description)
            for each in agent.capabilities
        ],
    )


def _summary_fields(caller: Caller, info: RunInfo) -> dict[str, Any]:
    computed = {"prompt": info.task.prompt, "error": error_view(caller, info.error)}
    copied = models.RunSummary.model_fields.keys() - computed.keys()
    return {name: getattr(info, name) for name in copied} | computed


def _outcome_fields(caller: Caller, result: Result[Any]) -> dict[str, Any]:
    return {
        "output": to_data(result.output),
        "usage": result.usage,
        "trust": result.trust,
        "calls": result.calls if caller.operator else [],
        "trace_id": result.trace_id,
    }
