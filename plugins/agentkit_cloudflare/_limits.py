"""Keep within KV's rate limits, and cover for the delay before a write becomes visible."""

from collections import OrderedDict, deque
from collections.abc import Collection, Mapping
from time import monotonic
from typing import NamedTuple

from anyio import sleep

from agentkit import StoreError

_RATE_WINDOW_SECONDS = 300.0
_WRITE_INTERVAL_SECONDS = 1.0
_VISIBILITY_DELAY_SECONDS = 120.0  # Cloudflare documents "60 seconds or more".


class CallLimiter:
    """Counts API calls, because Cloudflare blocks all of a user's calls once there are too many."""

    def __init__(self, max_calls: int) -> None:
        self._max_calls = max_calls
        self._call_times: deque[float] = deque()

    def record_call(self) -> None:
        """Count a call that is about to be made, or raise `StoreError` if there is no room."""
        now = monotonic()
        while self._call_times and self._call_times[0] <= now - _RATE_WINDOW_SECONDS:
            self._call_times.popleft()
        if len(self._call_times) >= self._max_calls:
            wait = self._call_times[0] + _RATE_WINDOW_SECONDS - now
            raise StoreError(
                f"This store has called Workers KV {self._max_calls:,} times in five minutes, "
                f"which is its max_calls. There is room again in {wait:.0f} s."
            )
        self._call_times.append(now)

    async def back_off(self, seconds: float) -> None:
        """Wait before a retry."""
        await sleep(seconds)


class RecentWrite(NamedTuple):
    at: float
    version: int
    text: str | None
    """The value that was written, or None for a deletion."""


class RecentWrites:
    """Remembers what this store wrote recently, because KV may not show it yet."""

    def __init__(self) -> None:
        self._writes: OrderedDict[str, RecentWrite] = OrderedDict()
        self._next_write_at: dict[str, float] = {}

    def by_key(self) -> Mapping[str, RecentWrite]:
        """Forget the writes that KV must be showing by now, and return the rest."""
        oldest = monotonic() - _VISIBILITY_DELAY_SECONDS
        while self._writes and next(iter(self._writes.values())).at < oldest:
            self._writes.popitem(last=False)
        return self._writes

    async def wait_until_writable(self, names: Collection[str]) -> None:
        """Wait until none of these keys has been written for a second, and reserve them."""
        while True:
            now = monotonic()
            self._next_write_at = {name: at for name, at in self._next_write_at.items() if at > now}
            ready_at = max((self._next_write_at.get(name, now) for name in names), default=now)
            if ready_at <= now:
                break
            await sleep(ready_at - now)
        self._next_write_at.update(dict.fromkeys(names, now + _WRITE_INTERVAL_SECONDS))

    def record(self, texts: Mapping[str, str | None], version: int) -> None:
        """Remember writes that KV has accepted. A text of None is a deletion."""
        now = monotonic()
        self.by_key()
        for name, text in texts.items():
            self._writes[name] = RecentWrite(now, version, text)
            self._writes.move_to_end(name)
            self._next_write_at[name] = now + _WRITE_INTERVAL_SECONDS
