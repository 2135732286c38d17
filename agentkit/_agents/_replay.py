"""What a plugin needs in order to take part in deploys, checks, retries and undoing."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from anyio.lowlevel import checkpoint_if_cancelled

from agentkit._agents._context import Context, scope_of
from agentkit._ports._store import Store
from agentkit._runs._undo_scope import UndoScope
from agentkit._storage._headers import run_key
from agentkit._storage._records import read_records
from agentkit._values._error_codec import error_trail


def is_checking_runs(ctx: Context[Any]) -> bool:
    """Return whether `Runtime.check_runs` is replaying the run, with agents that are not started.

    Args:
        ctx: The context.
    """
    return scope_of(ctx).run.services.is_read_only


def peek_record(ctx: Context[Any]) -> tuple[str, Any] | None:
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
    return _name_in(own), None if inner else (journal.peek(key) or {}).get("value")


async def read_recorded_values(
    store: Store, run_id: str
) -> tuple[str, list[tuple[str, str, Any]]] | None:
    """Read what `Context.record` and `Context.step` have stored for a run, on any event loop.

    Args:
        store: The run's store.
        run_id: The run.

    Returns:
        The run's status, and its values in order, each as `(scope, name, value)`. The scope is a
        string that differs from scope to scope. It is None if there is no such run.
    """
    if (header := await store.get(run_key(run_id))) is None:
        return None
    values = []
    for key, record in (await read_records(store, run_key(run_id))).items():
        if "value" in record:
            scope, _, own = key.rpartition("/")
            values.append((scope, _name_in(own), record["value"]))
    return header.value["status"], values


def _name_in(part_of_key: str) -> str:
    return part_of_key.rpartition("#")[0].replace("%2F", "/")


def resolve_scope_alias(ctx: Context[Any], names: Sequence[str]) -> str:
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


async def block_if_unreplayed(ctx: Context[Any], error: Exception | None) -> None:
    """Block the run now if an agent's work has ended before its replay reached all its records.

    The kernel does that when `handle` ends. Call this first if `handle` tells others how the work
    went, since a blocked run is not over.

    Args:
        ctx: The context that `handle` was given.
        error: What the work raised, if anything.
    """
    scope = scope_of(ctx)
    run = scope.run
    if run.journal.has_unreplayed and not run.cancel_scope.cancel_called:
        run.block_if_unreplayed(
            scope.path, "finished" if error is None else f"raised {error!r:.300}"
        )
        if run.stop_error is not None:
            await run.abort(run.stop_error, resumable=True)


def redo_on_retry(ctx: Context[Any], name: str, error: Exception) -> None:
    """Say that an error follows from a recorded value, such as a search that found nobody.

    If that error ends the run, a retry does the recorded work again instead of replaying it.

    Args:
        ctx: The context that has just recorded the value.
        name: The name of the record or of the abandoned scope.
        error: The error that is about to be raised or returned.
    """
    scope = scope_of(ctx)
    if not scope.run.journal.had_record(key := scope.last_key(name)):
        scope.run.add_record(scope.path, key, {"raised": error_trail(error)})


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
        if ctx.suspending:  # a replay undoes the calls, so nobody may act on the error before that
            await checkpoint_if_cancelled()
        else:
            await undo_scope.undo(error)
        raise
    await undo_scope.keep()
