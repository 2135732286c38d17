"""For an agent that keeps its own clock, because its work can be suspended or given more time."""

from collections.abc import Callable
from typing import Any

from agentkit._agents._base import BaseAgent
from agentkit._agents._context import Context, scope_of
from agentkit._runs._agent import agent_state


def declare_own_timeout(agent: BaseAgent[Any]) -> None:
    """Declare that an agent enforces its default timeout itself, so that the kernel does not.

    The kernel still enforces any timeout that the user gave to the agent or to a run.

    Args:
        agent: An agent whose `handle` calls `own_timeout`.
    """
    agent_state(agent).enforces_own_timeout = True


def own_timeout(ctx: Context[Any]) -> float | None:
    """Return the timeout that the kernel has left to the agent for this task, if it has left one.

    Args:
        ctx: The context that `handle` was given.
    """
    return scope_of(ctx).state.own_timeout


def watch_timeout_clock(ctx: Context[Any], listener: Callable[[bool], None]) -> Callable[[], None]:
    """Follow the clock of a run's timeouts, which stands still while the run only waits.

    Args:
        ctx: Any context of the run.
        listener: Is called with True when the clock stops, and with False when it goes on.

    Returns:
        A function that stops the calls.
    """
    return scope_of(ctx).run.activity.watch_timeout_clock(listener)
