"""Tells the watchers in this process which runs have new events."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio

from agentkit._ports._store import Store
from agentkit._storage._index import CHANGED, time_key
from agentkit._storage._liveness import StoreClock
from agentkit._storage._scanning import scan_all
from agentkit._values._errors import StoreError

_POLL = 0.04
# Just after a commit, a run's next events wait longest for theirs. Quicker polls make up for that.
_QUICK_POLL, _QUICK_FOR = 0.02, 0.3
# An entry of the index has the time at which its commit began, so each poll looks back a little.
# Now and then one looks back further, for the entries of slow commits.
_LOOK_BACK, _LONG_LOOK_BACK, _LONG_LOOK_BACK_EVERY = 0.5, 20.0, 3.0


class Subscription:
    """One watcher's interest in one run."""

    def __init__(self) -> None:
        self.has_news = False
        self.wake_up: anyio.Event | None = None

    def wake(self, *, has_news: bool) -> None:
        self.has_news |= has_news
        if self.wake_up is not None:
            self.wake_up.set()


class EventFeed:
    """However many watchers wait, only one of them polls the store, on behalf of all.

    Args:
        store: The runtime's store.
        clock: The store's clock.
        is_shared: Whether other processes can write to the store.
    """

    def __init__(self, store: Store, clock: StoreClock, *, is_shared: bool) -> None:
        self._store = store
        self._clock = clock
        self._is_shared = is_shared
        self._subscriptions: dict[str, list[Subscription]] = {}
        self._waiting: dict[Subscription, None] = {}
        self._is_polling = False
        self._polled_at = self._looked_far_at = math.inf
        self._next_poll = self._quick_until = -math.inf  # by the event loop's clock
        self._seen: set[str] = set()

    @contextmanager
    def subscribe(self, run_id: str) -> Iterator[Subscription]:
        if not self._subscriptions:
            self._polled_at = self._looked_far_at = self._clock.estimate()
            self._next_poll = -math.inf
        self._subscriptions.setdefault(run_id, []).append(subscription := Subscription())
        try:
            yield subscription
        finally:
            self._subscriptions[run_id].remove(subscription)
            if not self._subscriptions[run_id]:
                del self._subscriptions[run_id]

    def notify(self, run_id: str) -> None:
        for subscription in self._subscriptions.get(run_id, ()):
            subscription.wake(has_news=True)

    async def wait(self, subscription: Subscription, patience: float) -> None:
        """Return when the run may have changed since the last call, or after `patience` seconds."""
        self._waiting[subscription] = None
        try:
            with anyio.move_on_after(patience):
                while not subscription.has_news:
                    subscription.wake_up = anyio.Event()
                    if self._is_shared and not self._is_polling:
                        await self._poll_until(subscription.wake_up)
                    else:
                        await subscription.wake_up.wait()
        finally:
            subscription.has_news = False
            del self._waiting[subscription]
            if self._is_shared and self._waiting and not self._is_polling:
                next(iter(self._waiting)).wake(has_news=False)  # it takes over the polling

    async def _poll_until(self, wake_up: anyio.Event) -> None:
        self._is_polling = True
        self._next_poll = max(self._next_poll, anyio.current_time() + _POLL / 4)
        try:
            while not wake_up.is_set():
                with anyio.CancelScope(deadline=self._next_poll):
                    await wake_up.wait()
                if anyio.current_time() >= self._next_poll:
                    with suppress(StoreError):  # a watcher finds that out when it reads
                        await self._poll()
                    now = anyio.current_time()
                    self._next_poll = now + (_QUICK_POLL if now < self._quick_until else _POLL)
        finally:
            self._is_polling = False

    async def _poll(self) -> None:
        now = self._clock.estimate()
        looks_far = abs(now - self._looked_far_at) >= _LONG_LOOK_BACK_EVERY
        since = min(now, self._polled_at) - (_LONG_LOOK_BACK if looks_far else _LOOK_BACK)
        entries = await scan_all(self._store, CHANGED, CHANGED + time_key(since))
        for entry in entries:
            if entry.key not in self._seen and entry.value in self._subscriptions:
                self._quick_until = anyio.current_time() + _QUICK_FOR
                self.notify(entry.value)
        if looks_far:
            self._looked_far_at, self._seen = now, set()
        self._polled_at = now
        self._seen.update(entry.key for entry in entries)
