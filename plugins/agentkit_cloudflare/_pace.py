"""KV's limits in time: calls in five minutes, writes in a second, and how late a write shows."""

from collections import OrderedDict, deque
from collections.abc import Collection, Mapping
from time import monotonic
from typing import NamedTuple

from anyio import sleep

from agentkit import StoreError

_PERIOD = 300.0
_BETWEEN_WRITES = 1.0
_UNSEEN_FOR = 120.0  # Cloudflare says "60 seconds or more"


class Allowance:
    """Past its limit Cloudflare blocks all of a user's API calls, so we stop short of it."""

    def __init__(self, calls: int) -> None:
        self._calls = calls
        self._made: deque[float] = deque()

    def spend(self) -> None:
        now = monotonic()
        while self._made and self._made[0] <= now - _PERIOD:
            self._made.popleft()
        if len(self._made) >= self._calls:
            raise StoreError(
                f"Workers KV was called {self._calls:,} times in five minutes, which is max_calls. "
                f"There is room again in {self._made[0] + _PERIOD - now:.0f} s."
            )
        self._made.append(now)

    async def back_off(self, seconds: float) -> None:
        await sleep(seconds)


class Written(NamedTuple):
    at: float
    version: int
    text: str | None
    """None for a deletion."""


class OwnWrites:
    """What this store wrote lately, which KV may not show yet."""

    def __init__(self) -> None:
        self._written: OrderedDict[str, Written] = OrderedDict()
        self._claimed: dict[str, float] = {}

    def recent(self) -> Mapping[str, Written]:
        oldest = monotonic() - _UNSEEN_FOR
        while self._written and next(iter(self._written.values())).at < oldest:
            self._written.popitem(last=False)
        return self._written

    async def claim(self, names: Collection[str]) -> None:
        """Wait until none of these keys has been written for a second."""
        while True:
            now = monotonic()
            self._claimed = {name: at for name, at in self._claimed.items() if at > now}
            if (free := max((self._claimed.get(name, now) for name in names), default=now)) <= now:
                break
            await sleep(free - now)
        self._claimed.update(dict.fromkeys(names, now + _BETWEEN_WRITES))

    def note(self, texts: Mapping[str, str | None], version: int) -> None:
        now = monotonic()
        self.recent()
        for name, text in texts.items():
            self._written[name] = Written(now, version, text)
            self._written.move_to_end(name)
            self._claimed[name] = now + _BETWEEN_WRITES
