"""Keeps a goal's explanation in its run's journal, so that it can be read after a restart."""

from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import anyio

from agentkit import Context, NotFound, Store
from agentkit.plugin import new_id, read_recorded_values
from agentkit_bdi._explain import explanation
from agentkit_bdi._goal import Goal

T = TypeVar("T")
_RECORD = "explanation:"
_MAX_LENGTH = 256 * 1024


def record_explanation(ctx: Context[Any], goal: Goal) -> None:
    """Record how a goal stands, as its run ends or pauses.

    Each attempt at the run uses a new name, since a replay must not find the previous text.
    """
    text = explanation(goal)
    if len(text) > _MAX_LENGTH:
        start, end = text[: _MAX_LENGTH // 2], text[-_MAX_LENGTH // 2 :]
        text = "\n".join([*start.splitlines()[:-1], "[...]", *end.splitlines()[1:]])
    value = {"agent": ctx.agent.name, "text": text}
    ctx.record(_RECORD + new_id()[:12], lambda: value, copy=False, optional=True)


async def load_explanation(store: Store, agent_name: str, *run_ids: str) -> str:
    """Return the latest explanation of each of an agent's goals, in the first run that exists."""
    for run_id in run_ids:
        if (stored := await read_recorded_values(store, run_id)) is not None:
            break
    else:
        raise NotFound(f"Agent {agent_name!r} has no goal or run {run_ids[0]!r}.")
    status, values = stored
    by_scope = {
        scope: value["text"]
        for scope, name, value in values
        if name.startswith(_RECORD) and isinstance(value, dict) and value.get("agent") == agent_name
    }
    if not by_scope:
        raise NotFound(
            f"Run {run_id!r} is {status}, and has no explanation from agent {agent_name!r}. One is "
            "stored when a goal ends or pauses. Use runtime.inspect() to see what the run did."
        )
    return "\n".join([*by_scope.values(), *(["(the run was cancelled)"] * (status == "cancelled"))])


def wait_in_thread(read: Callable[[], Awaitable[T]]) -> T:
    """Await a read on an event loop of its own, since the caller may be blocking the usual one."""
    with ThreadPoolExecutor(1, thread_name_prefix="agentkit-explain") as pool:
        return pool.submit(anyio.run, read).result()
