"""Passing a conversation to another agent, and back.

A handoff is a delegation whose target speaks to the user. The target hands the conversation back by
ending with `HandedBack`, which passes up through the agents in between, also across processes.
"""

from typing import Any, NoReturn

from agentkit._calls._delegation import Delegation
from agentkit._calls._steps import report_decision
from agentkit._runs._agent import Agent
from agentkit._runs._options import RunOptions
from agentkit._runs._scope import Scope
from agentkit._values._errors import DepthExceeded, HandedBack, UsageError
from agentkit._values._result import Result
from agentkit._values._task import Task

MAX_HANDOFFS = 5


async def hand_off(
    scope: Scope,
    agent: Agent,
    task: Task[Any],
    options: RunOptions,
    *,
    reason: str,
    can_hand_back: bool,
) -> Result[Any] | None:
    """Return the target's result, or None if the conversation was handed back to this agent."""
    state, name = scope.state, scope.state.agent.name
    if agent.name in scope.config.handed_by:
        hand_back(scope, agent.name, reason)
    if can_hand_back and state.handoffs >= MAX_HANDOFFS:
        raise DepthExceeded(
            f"Agents {name!r} and {agent.name!r} keep handing this turn to each other. It was "
            f"handed back {MAX_HANDOFFS} times. Say in their instructions who answers what."
        )
    if reason:
        report_decision(scope, "handoff", agent.name, reason)
    handed_by = [*scope.config.handed_by, name] if can_hand_back else ()
    result = await scope.perform(Delegation(scope, agent, task, options, handed_by=handed_by))
    if not isinstance(result.error, HandedBack):
        return result
    if result.error.to != name:
        raise result.error
    state.handoffs += 1
    return None


def hand_back(scope: Scope, to: str | None, reason: str) -> NoReturn:
    handed_by = scope.config.handed_by
    if to is None and handed_by:
        to = handed_by[-1]
    if to is None or to not in handed_by:
        target = "anybody" if to is None else repr(to)
        raise UsageError(
            f"Agent {scope.state.agent.name!r} cannot hand the conversation back to {target}. "
            f"It can do so only to the agents in ctx.handed_by, which are {[*handed_by]}."
        )
    if reason:
        report_decision(scope, "handoff", to, reason)
    raise HandedBack(to)
