"""Tools that let a model use the board and the orchestrator's notes."""

from typing import Any

from agentkit import Context, Tool, ToolError, UsageError, tool
from agentkit_blackboard._board import Board
from agentkit_blackboard._memory._experience import Experience


async def read_board(ctx: Context[Any]) -> str:
    """Read the board that the agents on this task share."""
    return await Board(ctx).view() or "The board is empty."


async def post_to_board(text: str, ctx: Context[Any], kind: str = "observation") -> str:
    """Post something on the board for the other agents.

    Args:
        text: What to tell them.
        kind: What sort of entry it is.
    """
    try:
        return f"Posted as entry {(await Board(ctx).post(text, kind=kind)).position}."
    except UsageError as error:
        raise ToolError(str(error)) from None


async def keep_note(fact: str, ctx: Context[Any]) -> str:
    """Keep a note of a fact for this user's later tasks."""
    try:
        await Experience(ctx).note(fact)
    except UsageError as error:
        raise ToolError(str(error)) from None
    return "Noted."


def board_tools() -> list[Tool]:
    """Return tools with which a model can use the board: `LoopAgent(tools=board_tools())`.

    Returns:
        `read_board`, which leaves out untrusted entries, `post_to_board`, and `keep_note`, which
        stores a fact for the user's later tasks.
    """
    # What they write goes through the journal, so running one again repeats nothing.
    return [tool(each, idempotent=True) for each in (read_board, post_to_board, keep_note)]
