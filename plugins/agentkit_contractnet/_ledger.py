"""Who has which task, how each ended, and when a wave of them is over."""

from collections.abc import Callable, Mapping
from typing import Any

from agentkit import Result
from agentkit_contractnet._wire import call_back, remember

OnAllComplete = Callable[[Mapping[str, Result[Any]]], object]


class Ledger:
    def __init__(self, on_all_complete: OnAllComplete | None) -> None:
        self.open: dict[str, str | None] = {}  # each with the id of its run, once that has paused
        self.owners: dict[str, str] = {}
        self.results: dict[str, Result[Any]] = {}
        self._on_all_complete = on_all_complete
        self._wave: dict[str, Result[Any]] = {}

    async def close(self, task_id: str, result: Result[Any]) -> bool:
        """Accept a task's result, unless it has one."""
        if self.open.pop(task_id, False) is False:
            return False
        remember(self.results, task_id, result)
        if self._on_all_complete is not None:
            self._wave[task_id] = result
            if not self.open:
                wave, self._wave = self._wave, {}
                await call_back(self._on_all_complete, wave)
        return True
