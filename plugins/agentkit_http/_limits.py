"""Limits on how many runs and streams one caller has open in this process."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from agentkit import NotFound, Runtime
from agentkit_http._caller import Caller
from agentkit_http._errors import ApiError

USER_LIMIT, OPERATOR_LIMIT = 100, 10_000
_MAX_CALLERS = 100_000
_Identity = tuple[str | None, str | None]


def _identity(caller: Caller) -> _Identity:
    return caller.tenant_id, caller.user_id


def _limit_for(caller: Caller, configured: int | None) -> int:
    return configured or (OPERATOR_LIMIT if caller.operator else USER_LIMIT)


class OpenRuns:
    """Remembers the runs that each caller started here, until they are known to have ended."""

    def __init__(self, runtime: Runtime, limit: int | None) -> None:
        self._runtime = runtime
        self._limit = limit
        # For each run, whether it is executing here. If not, only the store knows how it stands.
        self._runs: dict[_Identity, dict[str, bool]] = {}

    async def add(self, caller: Caller, run_id: str) -> None:
        """Count a run that is about to begin, or refuse it with status 429."""
        limit = _limit_for(caller, self._limit)
        while len(self._runs.get(_identity(caller), ())) >= limit:
            if not await self._forget_one_that_ended(caller):
                message = f"You have {limit} open runs. Wait for one to end, or cancel one."
                raise ApiError(429, message)
        self._runs.setdefault(_identity(caller), {})[run_id] = True
        if len(self._runs) > _MAX_CALLERS:
            del self._runs[next(iter(self._runs))]

    def note_stopped(self, caller: Caller, run_id: str) -> None:
        """Say that a run is no longer executing here, and may or may not have ended."""
        if run_id in (runs := self._runs.get(_identity(caller), {})):
            runs[run_id] = False

    def remove(self, caller: Caller, run_id: str) -> None:
        runs = self._runs.get(_identity(caller), {})
        runs.pop(run_id, None)
        if not runs:
            self._runs.pop(_identity(caller), None)

    async def _forget_one_that_ended(self, caller: Caller) -> bool:
        runs = self._runs[_identity(caller)]
        for run_id in [run_id for run_id, is_executing in runs.items() if not is_executing]:
            try:
                if not (await self._runtime.inspect(run_id, full=False)).has_ended:
                    continue
            except NotFound:
                pass
            self.remove(caller, run_id)
            return True
        return False


class OpenStreams:
    """Counts each caller's event streams."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._counts: Counter[_Identity] = Counter()

    def check(self, caller: Caller) -> None:
        """Refuse with status 429 if the caller has no room for another stream."""
        if self._counts[_identity(caller)] >= (limit := _limit_for(caller, self._limit)):
            raise ApiError(429, f"You have {limit} open event streams. Close one first.")

    @contextmanager
    def counted(self, caller: Caller) -> Iterator[None]:
        self.check(caller)
        self._counts[identity := _identity(caller)] += 1
        try:
            yield
        finally:
            self._counts[identity] -= 1
            if not self._counts[identity]:
                del self._counts[identity]
