"""Branches of a run that go on at the same time."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import anyio

from agentkit._calls._interruption import abandon, abandonment_note
from agentkit._runs._failures import as_failure
from agentkit._runs._scope import Scope

Branch = Callable[[Any], Awaitable[Any]]


async def gather(scope: Scope, branches: Sequence[Branch], limit: int | None) -> list[Any]:
    """Run each branch in a scope of its own, and return their outputs in order."""
    if len(branches) != 1:
        return await _Gathering(scope, branches).run(limit or len(branches))
    # A single branch allocates no "cut" scope, and the keys of stored journals depend on that.
    with scope.branch("slot").new_context() as ctx:
        return [await branches[0](ctx)]


class _Gathering:
    """An error in one branch cancels the others.

    A replay would cancel them at other places, so the journal notes which branches had ended by
    then, and a replay runs only those.
    """

    def __init__(self, scope: Scope, branches: Sequence[Branch]) -> None:
        self._scope = scope
        self._branches = branches
        self._slots = [scope.branch("slot") for _ in branches]
        self._marker = scope.branch("cut")
        self._marker.leave()
        self._earlier_failure: dict[str, Any] | None = abandonment_note(self._marker)
        self._outputs: dict[int, Any] = {}
        self._errors: dict[int, Exception] = {}

    async def run(self, limit: int) -> list[Any]:
        run, earlier = self._scope.run, self._earlier_failure
        to_run = range(len(self._branches)) if earlier is None else earlier["ended"]
        try:
            if earlier is not None:
                await self._skip_all_except(to_run)
            async with anyio.create_task_group() as tasks:
                queue = iter(to_run)
                for _ in range(min(limit, len(self._branches))):
                    tasks.start_soon(self._work, queue, tasks.cancel_scope)
        finally:
            for slot in self._slots:
                slot.leave()
        if run.journal.has_failure and self._slots:
            self._note_branches()
        if earlier is not None:
            if (failed := earlier["failed"]) not in self._errors:
                await run.diverge(f"Branch {failed} of a gather failed, but not in its replay.")
            raise self._errors[failed]
        if not self._errors:
            return [self._outputs[index] for index in to_run]
        failed, ended = next(iter(self._errors)), sorted([*self._outputs, *self._errors])
        if run.journal.has_unreplayed:
            run.block_if_unreplayed(
                self._slots[failed].path, f"raised {self._errors[failed]!r:.300}"
            )
        if not run.suspending:  # otherwise the other branches will go on later
            await self._skip_all_except(ended)
            abandon(self._marker, {"failed": failed, "ended": ended})
        raise self._errors[failed]

    def _note_branches(self) -> None:
        """Tell a retry which scopes ran side by side, and so were no reaction to each other."""
        run, key = self._scope.run, f"{self._marker.path}/ctx.branches"
        if run.journal.take(key) is None and not run.journal.had_record(key):
            names = [slot.path.rpartition("/")[2] for slot in self._slots]
            run.add_record(self._scope.path, key, {"branches": names, "optional": True})

    async def _work(self, queue: Iterator[int], all_branches: anyio.CancelScope) -> None:
        for index in queue:
            try:
                with self._slots[index].new_context() as ctx:
                    self._outputs[index] = await self._branches[index](ctx)
            except BaseException as raised:
                if (error := as_failure(raised)) is None:
                    raise
                self._errors[index] = error
                if self._earlier_failure is None:
                    all_branches.cancel()
                    return

    async def _skip_all_except(self, ended: Sequence[int]) -> None:
        run, kept = self._scope.run, set(ended)
        for index, slot in enumerate(self._slots):
            if index not in kept and run.journal.has_unreplayed:
                await run.suspend_on_outage(slot.settle_unreplayed())
