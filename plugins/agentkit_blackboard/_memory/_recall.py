"""Chooses the notes and episodes that a routed agent's model is shown."""

import math
from collections.abc import Sequence
from typing import Any

from agentkit import BaseAgent, Budget, Context, ModelRequest, Task
from agentkit.plugin import lowest_trust
from agentkit_blackboard._memory._collection import Record
from agentkit_blackboard._memory._episodes import load_episode
from agentkit_blackboard._memory._user_memory import UserMemory

_MAX_NOTES = 5
_MEMORY_CALLS = ("remember(", "keep_note(")
_HEADING_TOKENS = 20
_COST_MARGIN = 1.5  # A task may cost more than it did before.
_SHARE_IF_COST_UNKNOWN = 0.04


async def recall_for(
    memory: UserMemory,
    ctx: Context[Any],
    agent: BaseAgent[Any],
    task: Task[Any],
    examples: int,
    max_tokens: int | None,
) -> dict[str, Any]:
    """Return the records of the nearest notes and episodes that the budgets have room for.

    Args:
        memory: The user's memory.
        ctx: The orchestrator's context.
        agent: The agent that gets the task.
        task: The task.
        examples: The most episodes to return.
        max_tokens: The limit in the agent's contract, if it has one.
    """

    def is_trusted(record: Record) -> bool:  # Nothing that is shown unasked may taint the run.
        return lowest_trust(ctx.trust, record["trust"]) == ctx.trust

    def is_example(record: Record) -> bool:
        # An episode that stored a fact would bring it back after the fact has been deleted.
        stores_fact = any(call.startswith(_MEMORY_CALLS) for call in record["calls"])
        return record["agent"] == agent.name and is_trusted(record) and not stores_fact

    notes = await memory.search(memory.notes, task.prompt, _MAX_NOTES, is_trusted)
    episodes = await memory.search(
        memory.episodes, task.prompt, examples, is_example, skip_forgotten=True
    )
    own = [agent.budget] if isinstance(agent.budget, Budget) else agent.budget or ()
    budgets = [*ctx.budgets, *own, *([] if max_tokens is None else [Budget(tokens=max_tokens)])]
    if budgets and (notes or episodes):
        room = min(_room_in(budget, episodes) for budget in budgets)
        notes, room = _fitting(notes, [note["text"] for note in notes], room)
        episodes, _ = _fitting(episodes, [str(load_episode(each)) for each in episodes], room)
    return {"facts": notes, "episodes": episodes}


def _room_in(budget: Budget, episodes: Sequence[Record]) -> float:
    """Return how many tokens can be added to every model call without endangering the task."""
    costs = [each["cost"] for each in episodes if "cost" in each]
    tokens, usd, steps = max(costs, default=(0, 0.0, 0))
    left = math.inf if budget.tokens is None else budget.tokens - budget.spent_tokens
    if budget.usd is not None and usd:
        left = min(left, (budget.usd - budget.spent_usd) * tokens / usd)
    per_call = math.inf if budget.step_tokens is None else budget.step_tokens
    if not steps:
        return min(left * _SHARE_IF_COST_UNKNOWN, per_call / 4)
    # The last call of a task is the largest, at up to about twice the average.
    spare_per_call = min((left - _COST_MARGIN * tokens) / steps, per_call - 2 * tokens / steps)
    return float(spare_per_call / 2)


def _fitting(records: list[Record], texts: list[str], room: float) -> tuple[list[Record], float]:
    """Return the first records whose texts fit in `room` tokens, and the room that is left."""
    kept: list[Record] = []
    for record, text in zip(records, texts, strict=True):
        size = ModelRequest(system=text).estimate_tokens() + (0 if kept else _HEADING_TOKENS)
        if size > room:
            break
        kept.append(record)
        room -= size
    return kept, room
