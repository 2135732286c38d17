"""A coordinator's record of its tasks: which are open, who has each, and how each ended."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from agentkit import Result, Runtime
from agentkit.plugin import DataOwner, Signal
from agentkit_contractnet._allocation import Bid
from agentkit_contractnet._callbacks import run_callback
from agentkit_contractnet._recent import NOBODY, RecentItems, User, size_of
from agentkit_contractnet._wave import Wave

OnAllComplete = Callable[[Mapping[str, Result[Any]]], object]
_MAX_RESULT_BYTES = 32 * 2**20
_MAX_BIDS_KEPT = 1000


@dataclass(slots=True)
class _OpenTask:
    fingerprint: str | None
    user: User = NOBODY
    paused_run_id: str | None = None


class Ledger:
    """Keeps the record, and calls `on_all_complete` whenever no task is left open."""

    def __init__(self, on_all_complete: OnAllComplete | None) -> None:
        self.task_paused = Signal()
        self._on_all_complete = on_all_complete
        self._open: dict[str, _OpenTask] = {}
        self._owners: RecentItems[str] = RecentItems()
        self._bids: RecentItems[Sequence[Bid]] = RecentItems(_MAX_BIDS_KEPT)
        self._finished: RecentItems[None] = RecentItems()
        self._results: RecentItems[Result[Any]] = RecentItems(_MAX_RESULT_BYTES)
        self._wave = Wave()

    @property
    def owners(self) -> Mapping[str, str]:
        return self._owners.view()

    @property
    def bids(self) -> Mapping[str, Sequence[Bid]]:
        """The bids in the latest auctions, by task id."""
        return self._bids.view()

    @property
    def results(self) -> Mapping[str, Result[Any]]:
        return self._results.view()

    @property
    def is_complete(self) -> bool:
        return bool(self._finished) and not self._open

    def has_finished(self, task_id: str) -> bool:
        return task_id in self._finished

    def is_open(self, task_id: str) -> bool:
        return task_id in self._open

    def is_streamed(self, task_id: str) -> bool:
        return task_id in self._open and self._open[task_id].fingerprint is not None

    def is_open_as(self, task_id: str, fingerprint: str) -> bool:
        """Return whether the task that is open under this id is the one with this fingerprint."""
        return task_id in self._open and self._open[task_id].fingerprint == fingerprint

    def open(self, task_id: str, fingerprint: str | None, user: User = NOBODY) -> None:
        """Note that a task is in progress. Only a streamed task has a fingerprint."""
        self._open[task_id] = _OpenTask(fingerprint, user)

    def note_owner(self, task_id: str, worker: str) -> None:
        task = self._open.get(task_id)
        self._owners.add(task_id, worker, user=NOBODY if task is None else task.user)

    def note_bids(self, task_id: str, bids: Sequence[Bid]) -> None:
        task = self._open.get(task_id)
        self._bids.add(task_id, bids, len(bids), NOBODY if task is None else task.user)

    def forget(self, owner: DataOwner) -> None:
        """Forget the finished tasks of a user or a tenant."""
        for kept in self._owners, self._bids, self._finished, self._results, self._wave:
            kept.forget(owner)

    def note_paused(self, task_id: str, run_id: str) -> None:
        self._open.setdefault(task_id, _OpenTask(None)).paused_run_id = run_id
        self.task_paused.notify()

    def paused_tasks(self) -> dict[str, str]:
        """Return the id of each paused task's run, by task id."""
        return {key: task.paused_run_id for key, task in self._open.items() if task.paused_run_id}

    def is_paused(self, task_id: str) -> bool:
        return task_id in self._open and self._open[task_id].paused_run_id is not None

    async def close(
        self,
        task_id: str,
        result: Result[Any] | None,
        runtime: Runtime,
        *,
        output_type: Any = None,
        is_repeat: bool = False,
    ) -> None:
        """Close an open task.

        Args:
            task_id: The task.
            result: How it ended, or None to leave any earlier result of this id as it is.
            runtime: Where an async `on_all_complete` runs.
            output_type: The description of the output's type, if it has one.
            is_repeat: The result has been reported before, so it joins no wave.
        """
        user = self._open.pop(task_id).user
        if result is not None:
            self._finished.add(task_id, None, user=user)
            if self._on_all_complete is not None and not is_repeat:
                self._wave.add(task_id, result, output_type, user)
            for evicted in self._results.add(task_id, result, size_of(result), user):
                self._wave.move_to_disk(evicted)
        if self._wave and not self._open:
            wave, self._wave = self._wave, Wave()
            report = partial(run_callback, self._on_all_complete, wave.for_callback())
            if iscoroutinefunction(self._on_all_complete):
                runtime.start_soon(report)  # Otherwise it would use up the last task's timeout.
            else:
                await report()
