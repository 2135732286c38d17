"""Lets a plugin follow the journal of a run that older code began, and undo a scope that fails."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from agentkit._agents._context import Context, scope_of
from agentkit._runs._undo_scope import UndoScope


def is_check(ctx: Context[Any]) -> bool:
    """Return whether `Runtime.check_runs` is replaying the run, with agents that are not started.

    Args:
        ctx: The context.
    """
    return scope_of(ctx).run.services.is_read_only


def next_record(ctx: Context[Any]) -> tuple[str, Any] | None:
    """Look at what a replay must reach next in a context's own scope, without replaying it.

    Args:
        ctx: The context.

    Returns:
        The name of the record or the inner scope, and the value if `Context.record` stored one.
        It is None if the scope has nothing left to replay.
    """
    scope = scope_of(ctx)
    journal = scope.run.journal
    if not journal.has_unreplayed or (key := journal.next_in_scope(scope.path)) is None:
        return None
    own, _, inner = key.removeprefix(scope.path + "/").partition("/")
    name = own.rpartition("#")[0].replace("%2F", "/")
    return name, None if inner else (journal.peek(key) or {}).get("value")


def recorded_name(ctx: Context[Any], names: Sequence[str]) -> str:
    """Return the name to give `Context.scope` for work that has been renamed.

    Args:
        ctx: The context in which the scope is about to be opened.
        names: The current name, followed by the former ones.

    Returns:
        A former name if an earlier attempt has records under it, and otherwise the current one.
    """
    scope = scope_of(ctx)
    has_records = scope.run.journal.has_records_for
    return next((name for name in names[1:] if has_records(scope.peek_key(name))), names[0])


async def block_run(ctx: Context[Any], problem: str) -> NoReturn:
    """Stop the run and leave it blocked, because a choice that it recorded no longer exists.

    Args:
        ctx: The context.
        problem: A sentence that says what the journal has, and what is missing.

    Raises:
        ReplayDiverged: Only in code that is shielded. Any other code is cancelled.
    """
    await scope_of(ctx).run.diverge(problem)


@asynccontextmanager
async def undo_on_failure(ctx: Context[Any]) -> AsyncIterator[None]:
    """Undo the calls of a scope if a block raises: `async with undo_on_failure(inner)`.

    If the block is cancelled instead, the calls are undone when the root run ends.

    Args:
        ctx: A context from `Context.scope`, through which the block makes its calls.
    """
    undo_scope = UndoScope(scope_of(ctx))
    try:
        yield
    except Exception as error:
        if not ctx.suspending:
            await undo_scope.undo(error)
        raise
    await undo_scope.keep()
