"""Lets an agent apply its output guard before it stores an answer."""

from typing import Any, Literal, TypeVar

from agentkit._agents._base import BaseAgent
from agentkit._agents._context import Context, scope_of
from agentkit._runs._agent import agent_state
from agentkit._runs._guarding import OutputGuarding

T = TypeVar("T")


def has_outer_guard(ctx: Context[Any]) -> bool:
    """Return whether an agent that handed off to this one has yet to guard the answer.

    Args:
        ctx: The context of the agent that is at work.
    """
    scope = scope_of(ctx)
    has_own = agent_state(scope.state.agent).output_guard is not None
    return scope.config.answer_guards > has_own


def has_guard(agent: BaseAgent[Any], which: Literal["input", "output"]) -> bool:
    """Return whether an agent has a guard, which its work must not bypass.

    Args:
        agent: Any agent, such as `ctx.agent`.
        which: Whether to look for an `input_guard` or an `output_guard`.
    """
    state = agent_state(agent)
    return (state.input_guard if which == "input" else state.output_guard) is not None


async def guard_output(ctx: Context[Any], output: T) -> T:
    """Apply the agent's `output_guard` now, so that a session or a board gets the guarded value.

    If `handle` then returns the very object that this returned, the guard is not called again.

    Args:
        ctx: The agent's context.
        output: The answer.

    Returns:
        What the guard returned, or `output` if the agent has no guard.

    Raises:
        PolicyDenied: The guard refused the output, or raised an unexpected error.
    """
    scope = scope_of(ctx)
    if (guard := agent_state(scope.state.agent).output_guard) is None:
        return output
    guarded: T = await scope.perform(OutputGuarding(scope, guard, output))
    return guarded
