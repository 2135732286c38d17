"""Branches of a run that go on at once."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

import anyio

from agentkit._values._errors import ReplayDiverged, first_error

if TYPE_CHECKING:
    from agentkit._runs._context import Context

Branch = Callable[["Context[Any]"], Awaitable[Any]]


async def gather(ctx: "Context[Any]", branches: Sequence[Branch], limit: int | None) -> list[Any]:
    """An error cuts other branches short. A replay would cut them elsewhere, so it skips them."""
    journal, width = ctx._run.journal, min(len(branches), limit or len(branches))
    terms = ctx._terms.copy()
    terms.share /= width or 1
    scopes = [ctx.scope("slot") for _ in branches]
    with ctx.scope("cut") as mark:
        earlier = mark.abandoned()
    outputs: dict[int, Any] = {}
    errors: dict[int, BaseException] = {}
    slots = iter(range(len(branches)) if earlier is None else earlier["ended"])

    async def work() -> None:
        for index in slots:
            scopes[index]._terms = terms
            try:
                with scopes[index] as scope:
                    outputs[index] = await branches[index](scope)
            except Exception as error:
                errors[index] = first_error(error)
                if earlier is None:
                    tasks.cancel_scope.cancel()
                    return

    def skip_all_but(ended: Sequence[int]) -> None:
        for index, scope in enumerate(scopes):
            if index not in ended:
                ctx._recount(journal.take_under(scope._path))

    try:
        if earlier is not None:
            skip_all_but(earlier["ended"])
        async with anyio.create_task_group() as tasks:
            for _ in range(width):
                tasks.start_soon(work)
    finally:
        for scope in scopes:
            journal.open_scopes.pop(scope._path, None)
    if earlier is not None:
        changed = f"Branch {earlier['failed']} of a gather failed, but not in its replay."
        raise errors.get(earlier["failed"]) or ReplayDiverged(changed)
    if not errors:
        return [outputs[index] for index in range(len(branches))]
    failed, ended = next(iter(errors)), sorted([*outputs, *errors])
    if journal.earlier:  # the others were cut in the middle of their replay
        skip_all_but(ended)
    if not ctx.suspending:  # then the others were paused, not cut
        mark.abandon({"failed": failed, "ended": ended})
    raise errors[failed]
