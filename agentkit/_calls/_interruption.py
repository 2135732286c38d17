"""Scopes that are cut short. A replay would not be cut at the same place, so it skips them."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from agentkit._runs._scope import Operation, Scope
from agentkit._storage._records import Record
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._json import to_data


class Abandonment(Operation[Any]):
    """The note that says why a scope was cut short. Its key is the path of the scope."""

    has_inner_records = True

    def __init__(self, scope: Scope, note: object = None) -> None:
        super().__init__(scope, scope.path)
        self._note = note

    def execute_now(self) -> Record:
        self.scope.skip_unreplayed()  # in case it was cut short in the middle of its replay
        return {"abandoned": to_data(self._note)}

    def value(self) -> Any:
        return self.record["abandoned"]


def abandon(scope: Scope, note: object) -> None:
    """Record that a scope was cut short."""
    scope.perform_now(Abandonment(scope, note))


def abandonment_note(scope: Scope) -> Any:
    """Return the note if an earlier attempt abandoned the scope, and otherwise None."""
    if not scope.run.journal.has_unreplayed:
        return None
    abandonment = Abandonment(scope)
    return abandonment.value() if scope.replay(abandonment) else None


class InterruptibleWork(Operation[Any]):
    """Work that runs until a watcher says to stop it: `Context.interruptible`.

    The record says only whether the work was interrupted. If it was not, a replay runs the work
    again from its own records, with no watcher.
    """

    blocks_pause = checks_replay_first = stored_at_once = False
    has_inner_records = True

    def __init__(
        self,
        scope: Scope,
        work: Callable[[], Awaitable[Any]],
        watcher: Callable[[], Awaitable[Exception]],
    ) -> None:
        super().__init__(scope, scope.path)
        self._work = work
        self._watcher = watcher
        self._has_ended = False
        self._output: Any = None
        self._work_error: Exception | None = None
        self._watcher_error: Exception | None = None

    def has_outcome(self) -> bool:
        return "interrupted" in self.record

    async def execute(self) -> Record | None:
        async with anyio.create_task_group() as tasks:
            if not self.record:
                tasks.start_soon(self._watch, tasks.cancel_scope)
            try:
                self._output = await self._work()
            except Exception as error:
                self._work_error = error
            self._has_ended = True
            tasks.cancel_scope.cancel()
        if self._has_ended or self._watcher_error is None:
            return None if self.record or self.scope.run.suspending else {"ended": True}
        await self.scope.run.suspend_on_outage(self.scope.settle_unreplayed())
        return {"interrupted": dump_error(self._watcher_error)}

    async def _watch(self, work: anyio.CancelScope) -> None:
        try:
            self._watcher_error = await self._watcher()
        except Exception as error:
            self._watcher_error = error
        work.cancel()

    def value(self) -> Any:
        if "interrupted" in self.record:
            raise self._watcher_error or load_error(self.record["interrupted"])
        if self._work_error is not None:
            raise self._work_error
        return self._output
