"""Timers, signals and rate limits."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from agentkit._runs._scope import Operation, Scope
from agentkit._runs._waiting import outcome_of, wait
from agentkit._values._clock import short_sleep
from agentkit._values._codec import codec_for
from agentkit._values._durations import check_duration, check_moment
from agentkit._values._errors import Conflict, InvalidOutput, SignalTimeout, UsageError
from agentkit._values._json import digest, to_data
from agentkit._values._limits import RateLimit, check_name
from agentkit._values._waits import StoredWait, WaitKind


class _DurableWait(Operation[Any]):
    """A wait whose end is recorded once. Its record has `wait`, and at the end `signal` too."""

    checks_replay_first = False

    def __init__(
        self,
        scope: Scope,
        key: str,
        kind: WaitKind,
        name: str | None,
        *,
        seconds: float | None = None,
        until: float | None = None,
    ) -> None:
        super().__init__(scope, key)
        self._kind = kind
        self._name = name
        self._seconds = seconds
        self._until = until

    def has_outcome(self) -> bool:
        return "signal" in self.record or "error" in self.record

    async def execute(self) -> None:
        run = self.scope.run
        if not self.record:
            await run.admit(self.scope.path, self.action)
            self.save({"wait": await self._describe()})
        stored: StoredWait = self.record["wait"]
        while True:
            if (outcome := await outcome_of(run, stored)) is None:
                await run.flush()
                await wait(run, (*self.scope.enclosing_calls, self.key), [stored])
                continue
            with suppress(Conflict):  # another branch took the signal, or one more has arrived
                await self.commit(self.with_times({"signal": outcome.signal}), outcome.writes)
                return

    async def _describe(self) -> StoredWait:
        run, until = self.scope.run, self._until
        if self._seconds is not None:
            now = await run.suspend_on_outage(run.services.leases.clock.wall_time())
            until = now + self._seconds
        wait_id = digest([run.id, run.started_at, self.key])
        return StoredWait(id=wait_id, kind=self._kind, name=self._name, until=until)


class Sleep(_DurableWait):
    """A timer that outlives the process: `Context.sleep`."""

    action = "sleep"

    def __init__(self, scope: Scope, duration: float | timedelta | datetime) -> None:
        check_can_pause(scope, "ctx.sleep()")
        seconds = until = None
        if isinstance(duration, datetime):
            until = check_moment(duration, "ctx.sleep()")
        else:
            seconds = check_duration(duration, "The duration of ctx.sleep()")
        super().__init__(
            scope, scope.next_key("ctx.sleep"), "timer", None, seconds=seconds, until=until
        )

    def value(self) -> None:
        return None


class _Delay(_DurableWait):
    """A sleep of the kernel's own."""

    action = "wait before it goes on with a tool call"

    def value(self) -> None:
        return None


async def delay_until(caller: Scope, key: str, until: float, calls: tuple[str, ...]) -> None:
    """Wait for a moment, with a pause if the caller allows one. `calls` only wait meanwhile."""
    if (seconds := until - caller.run.services.leases.clock.estimate()) <= 0:
        return
    if caller.inside_tool is not None:
        with caller.run.activity.waiting(calls, is_short=True):
            await short_sleep(seconds)
        return
    scope = caller.aside(caller.path)
    scope.enclosing_calls = calls
    await scope.perform(_Delay(scope, key, "timer", None, until=until))


class SignalWait(_DurableWait):
    """A wait for a signal from outside the run: `Context.wait_for_signal`."""

    def __init__(
        self, scope: Scope, name: str, timeout: float | timedelta | None, output_type: Any
    ) -> None:
        check_can_pause(scope, "ctx.wait_for_signal()")
        check_name(name, "A signal's name")
        seconds = None if timeout is None else check_duration(timeout, "timeout")
        self._codec = None if output_type is None else codec_for(output_type)
        super().__init__(
            scope, scope.next_key(f"ctx.signal:{name}"), "signal", name, seconds=seconds
        )
        self.action = f"wait for the signal {name!r}"

    def value(self) -> Any:
        if (signal := self.record["signal"]) is None:
            raise SignalTimeout(f"The signal {self._name!r} did not arrive in time.")
        self.scope.state.lower_trust(signal["trust"])
        if self._codec is None:
            return to_data(signal["payload"])
        try:
            return self._codec.load(signal["payload"])
        except InvalidOutput as error:
            problems = str(error).partition(": ")[2]
            raise InvalidOutput(
                f"The payload of the signal {self._name!r} does not fit output_type: {problems}"
            ) from None


def check_can_pause(scope: Scope, what: str) -> None:
    """Raise `UsageError` inside a tool that a replay could not enter again."""
    if scope.inside_tool is not None:
        raise UsageError(
            f"{what} cannot be used inside the tool {scope.inside_tool!r}, because the tool is not "
            "idempotent, and so cannot run again after a pause. Wait before or after the call."
        )


async def wait_for_rate_limit(scope: Scope, limit: RateLimit, calls: Sequence[str]) -> None:
    """Return when a call may begin. `calls` are the keys of the calls that wait meanwhile."""
    run, limits = scope.run, scope.run.services.rate_limits
    line = limits.line_for(limit)
    with run.activity.waiting(calls, is_short=True):
        async with line:
            while seconds := await run.suspend_on_outage(limits.count_call(limit)):
                await short_sleep(seconds)
