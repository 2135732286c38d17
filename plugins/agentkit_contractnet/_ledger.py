"""Who has which task, how each ended, and when a wave of them is over."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from agentkit import Result, Runtime
from agentkit_contractnet._wire import call_back, remember

OnAllComplete = Callable[[Mapping[str, Result[Any]]], object]


class Ledger:
    def __init__(self, on_all_complete: OnAllComplete | None) -> None:
        self.open: dict[str, str | None] = {}  # each with the id of its run, once that has paused
        self.owners: dict[str, str] = {}
        self.results: dict[str, Result[Any]] = {}
        self._on_all_complete = on_all_complete
        self._wave: dict[str, Result[Any]] = {}

    async def close(
        self, task_id: str, result: Result[Any], runtime: Runtime, *, again: bool
    ) -> bool:
        """Accept an open task's result. With `again` it is an old one, and joins no wave."""
        if self.open.pop(task_id, False) is False:
            return False
        remember(self.results, task_id, result)
        if self._on_all_complete is not None:
            if not again:
                self._wave[task_id] = result
            if self._wave and not self.open:
                wave, self._wave = self._wave, {}
                finish = partial(call_back, self._on_all_complete, wave)
                if iscoroutinefunction(self._on_all_complete):
                    runtime.start_soon(finish)  # or it would count against the last task's timeout
                else:
                    await finish()
        return True
