"""Reading the recorded events of a run: `Runtime.watch`."""

from collections import deque
from contextlib import ExitStack
from typing import Self

from agentkit._runs._manager import RunManager
from agentkit._runs._polling import POLL_INTERVAL
from agentkit._storage._event_log import EVENTS_PER_READ, event_key, events_prefix, read_state
from agentkit._storage._headers import FINAL_STATUSES, RunHeader
from agentkit._values._errors import UsageError
from agentkit._values._events import Event, ResultEvent, load_event

_PATIENCE = 120.0  # A watcher reads this often even without news, as its run may have been erased.


class Watcher:
    """`async with Watcher(...) as events`. It reads only when its own reader asks for more.

    The result is not among the recorded events, since a run can be cancelled from outside. It is
    read from the run's header, and gets the number after the last event's.
    """

    def __init__(self, manager: RunManager, run_id: str, after: int) -> None:
        if type(after) is not int or not 0 <= after < 10**12:
            raise UsageError(f"after must be 0 or the id of an event, but got {after!r:.60}.")
        self._manager = manager
        self._services = manager.services
        self._run_id = run_id
        self._last_read = after
        self._unread: deque[Event] = deque()
        self._has_ended = self._is_caught_up = False
        self._exit_stack: ExitStack | None = None

    async def __aenter__(self) -> Self:
        with ExitStack() as stack:
            self._subscription = stack.enter_context(self._services.feed.subscribe(self._run_id))
            self._header = await self._services.repository.get_header(self._run_id)
            if "parent" in self._header:
                raise UsageError(
                    f"Run {self._run_id!r} is a child of run {self._header['parent']!r}. Watch the "
                    "root run, whose events include those of its children."
                )
            if not self._header.get("events"):
                raise UsageError(
                    f"Run {self._run_id!r} does not record its events. Begin it with "
                    "runtime.submit(..., record_events=True), or use runtime.wait for its result."
                )
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._has_ended = True
        if self._exit_stack is not None:
            self._exit_stack.close()

    def __aiter__(self) -> Self:
        return self

    def __length_hint__(self) -> int:
        """Return how many events can be had without waiting, so that a server can send a batch."""
        return len(self._unread)

    async def __anext__(self) -> Event:
        if self._exit_stack is None:
            raise UsageError("Write `async with runtime.watch(...) as events:` before reading.")
        while not (self._unread or self._has_ended):
            if self._is_caught_up:
                # The last step of a cancellation is not announced to watchers.
                patience = POLL_INTERVAL if self._header["status"] == "cancelled" else _PATIENCE
                await self._services.feed.wait(self._subscription, patience)
                # The header is read first. If it says that the run has ended, no event can follow.
                self._header = await self._services.repository.get_header(self._run_id)
            await self._read(self._header)
        if not self._unread:
            raise StopAsyncIteration
        return self._unread.popleft()

    async def _read(self, header: RunHeader) -> None:
        run_id, store = self._run_id, self._services.store
        is_over = header["status"] in FINAL_STATUSES
        is_over = is_over and not await self._services.repository.may_reopen(run_id, header)
        after = event_key(run_id, self._last_read)
        entries = await store.list(events_prefix(run_id), after=after, limit=EVENTS_PER_READ)
        for entry in entries:
            self._last_read = int(entry.key.rpartition("/")[2])
            self._unread.append(load_event(entry.value | {"id": self._last_read}))
        is_last_page, self._is_caught_up = len(entries) < EVENTS_PER_READ, False
        if is_last_page and is_over:
            state = None if entries else await read_state(store, run_id)
            number = (self._last_read if entries else state["count"] if state else 0) + 1
            if number > self._last_read:
                result = await self._manager.stored_result(run_id, header, None)
                self._unread.append(
                    ResultEvent(agent=header["agent"], run_id=run_id, id=number, result=result)
                )
            self._has_ended = True
        self._is_caught_up = is_last_page
