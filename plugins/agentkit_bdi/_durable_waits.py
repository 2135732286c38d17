"""Waits for a condition on beliefs, during which the run is paused.

The run waits for a signal, and the agent sends that signal when the condition holds. A condition is
a function, so it cannot be stored. What is stored is which beliefs it read. After a restart, a
change to one of those wakes the run, whose replay then supplies the condition again.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import anyio

from agentkit import (
    AgentkitError,
    Context,
    Delete,
    NotFound,
    Put,
    Runtime,
    SignalTimeout,
    StoreError,
    Trust,
    UsageError,
    Write,
)
from agentkit.plugin import DataOwner, digest, store_key, suspend_on_store_error, wall_time
from agentkit_bdi._beliefs import BeliefBase, Beliefs
from agentkit_bdi._launcher import Launcher
from agentkit_bdi._plans import BeliefCondition
from agentkit_bdi._waits import ConditionWait
from agentkit_bdi._watching import Watches

log = logging.getLogger("agentkit")
WAIT_PREFIX = "bdi-wait"
_POLL_INTERVAL = 1.0
_IDLE_POLL_INTERVAL = 30.0
Pause = Callable[[], AbstractAsyncContextManager[None]]


@dataclass(frozen=True, slots=True)
class StoredWait:
    """All that is needed to wake a run without its condition."""

    signal: str
    """The name of the signal that the run waits for. It identifies the wait too."""
    run_id: str
    """The root run, to which signals are addressed."""
    keys: Sequence[str]
    prefixes: Sequence[str]
    fingerprint: str
    """Changes when any belief does that the condition read."""
    tenant_id: str | None
    user_id: str | None

    def has_changed(self, beliefs: Beliefs) -> bool:
        return _fingerprint(beliefs, self.keys, self.prefixes) != self.fingerprint


@dataclass(slots=True, eq=False)
class _WaitingRun:
    """A run that this process will wake."""

    stored: StoredWait
    runtime: Runtime
    watch: ConditionWait
    has_condition: bool
    """The watch evaluates the real condition, and not just whether a belief has changed."""


class DurableWaits:
    """Pauses one agent's runs until conditions hold, and wakes them."""

    def __init__(self, beliefs: BeliefBase, watches: Watches, launcher: Launcher) -> None:
        self._beliefs = beliefs
        self._watches = watches
        self._launcher = launcher
        self._waiting: dict[str, _WaitingRun] = {}  # By the name of the signal.
        self._seen_version: int | None = None  # The version of the key that every new wait writes.
        self._is_poll_due = False
        self._unwatch: Callable[[], None] | None = None

    # In the run

    async def wait(
        self, ctx: Context[Any], condition: BeliefCondition, timeout: float | None, pause: Pause
    ) -> bool:
        """Return whether the condition held in time. `pause` is entered while the run waits."""
        with ctx.scope("wait until") as scope:
            # A replay skips a wait that is over, so that it watches nothing and sends no signal.
            if (outcome := scope.abandoned()) is None:
                trust = await self._wait_in_rounds(scope, condition, timeout, pause)
                scope.abandon(outcome := {"trust": trust})
        ctx.lower_trust(outcome["trust"] or "trusted")
        return outcome["trust"] is not None

    async def _wait_in_rounds(
        self, ctx: Context[Any], condition: BeliefCondition, timeout: float | None, pause: Pause
    ) -> Trust | None:
        """Return the trust of what the condition read, or None after the timeout."""
        deadline = None if timeout is None else ctx.record("due", lambda: wall_time() + timeout)
        is_late, number = False, 0
        while True:
            number += 1
            signal = "beliefs-" + digest([ctx.idempotency_key, number])
            wake = partial(self._wake_soon, signal)
            watch = ConditionWait(self._beliefs, self._watches, condition, wake)
            try:
                trust = ctx.record("look", partial(_trust_if_it_holds, watch))
                if trust is not None or is_late:
                    return trust
                waiting = await self._register(ctx, signal, watch)
                time_left = None if deadline is None else max(0, deadline - wall_time())
                async with pause():
                    if watch.is_done:
                        async with suspend_on_store_error():
                            await _send_signal(waiting)
                    if await ctx.wait_for_signal(signal, timeout=time_left):
                        return ctx.trust
            except SignalTimeout:
                is_late = True  # One more look, since nobody may have been there to send a signal.
            finally:
                if not (ctx.suspending and signal in self._waiting):
                    watch.close()
                    self._forget(signal)

    async def _register(self, ctx: Context[Any], signal: str, watch: ConditionWait) -> _WaitingRun:
        keys, prefixes = [*watch.reading.keys], [*watch.reading.prefixes]
        fingerprint = _fingerprint(self._beliefs, keys, prefixes)
        stored = StoredWait(
            signal, ctx.root_id, keys, prefixes, fingerprint, ctx.tenant_id, ctx.user_id
        )
        if (earlier := self._waiting.get(signal)) is not None:
            earlier.watch.close()
        waiting = self._waiting[signal] = _WaitingRun(
            stored, ctx.runtime, watch, has_condition=True
        )
        await ctx.transact("register", partial(self._writes_for, waiting, ctx.run_id))
        if ctx.retry_of is not None:
            # The failed run may have made that write, and deleted the wait again when it ended.
            async with suspend_on_store_error():
                _, writes = await self._writes_for(waiting, ctx.run_id)
                await ctx.runtime.store.commit(writes)
        self._poll_soon()
        return waiting

    async def _writes_for(self, waiting: _WaitingRun, run_id: str) -> tuple[None, list[Write]]:
        stored, runtime = waiting.stored, waiting.runtime
        if run_id != stored.run_id:
            try:
                await runtime.inspect(stored.run_id, full=False)
            except NotFound:
                raise UsageError(
                    f"wait_until(durable=True) could not wake run {stored.run_id!r}, because that "
                    "run is on another store. Let the runtimes share a store, or leave out durable."
                ) from None
        if not runtime.durable:
            return None, []
        return None, [Put(self._key(stored.signal), asdict(stored)), Put(self._key(), {})]

    # Waking runs

    def _wake_soon(self, signal: str) -> None:
        if (waiting := self._waiting.get(signal)) is not None:
            with suppress(UsageError):  # With no open runtime, the run looks when it is resumed.
                waiting.runtime.start_soon(partial(self._wake, waiting))

    async def _wake(self, waiting: _WaitingRun) -> None:
        signal = waiting.stored.signal
        try:
            with suppress(NotFound):  # The run has ended meanwhile.
                await _send_signal(waiting)
        except AgentkitError as error:
            log.warning("Run %r could not be woken yet: %s", waiting.stored.run_id, error)
            self._launcher.call_later(_POLL_INTERVAL, partial(self._wake_soon, signal))
        else:
            self._forget(signal)

    def _forget(self, signal: str) -> None:
        if (waiting := self._waiting.pop(signal, None)) is None:
            return

        async def delete() -> None:
            with suppress(StoreError):  # A later start finds that the wait is over.
                await waiting.runtime.store.commit([Delete(self._key(signal))])

        waiting.watch.close()
        if waiting.runtime.durable:
            with suppress(UsageError):
                waiting.runtime.start_soon(delete)

    def forget_run(self, run_id: str) -> None:
        for signal in [name for name, s in self._waiting.items() if s.stored.run_id == run_id]:
            self._forget(signal)

    def forget(self, owner: DataOwner) -> None:
        for signal, waiting in [*self._waiting.items()]:
            if owner.owns(waiting.stored.tenant_id, waiting.stored.user_id):
                self._forget(signal)

    # Waits and beliefs from other processes

    async def start(self, runtime: Runtime) -> None:
        """Take over the stored waits, now that the beliefs are loaded."""
        for signal in [name for name, each in self._waiting.items() if each.watch.is_done]:
            self._wake_soon(signal)
        if runtime.durable:
            await self._load(runtime)
            self._unwatch = self._beliefs.watch(lambda _: self._poll_soon())
            self._launcher.start_while_running(self._poll_when_idle)
            if self._waiting:
                self._poll_soon()

    def stop(self) -> None:
        """Leave the stored waits to whichever instance of the agent is started next."""
        if self._unwatch is not None:
            self._unwatch()
        self._unwatch, self._seen_version, self._is_poll_due = None, None, False
        for signal in [name for name, each in self._waiting.items() if each.runtime.durable]:
            self._waiting.pop(signal).watch.close()

    def _poll_soon(self) -> None:
        if not self._is_poll_due and self._launcher.is_started:
            self._is_poll_due = True
            self._launcher.start_while_running(self._poll)

    async def _poll_when_idle(self) -> None:
        """Look for waits that other processes have stored, even if no belief changes here."""
        while True:
            await anyio.sleep(_IDLE_POLL_INTERVAL)
            self._poll_soon()

    async def _poll(self) -> None:
        """Read what other processes have stored, and go on doing so while any run waits."""
        await anyio.sleep(_POLL_INTERVAL)
        self._is_poll_due = False
        try:
            if (runtime := self._launcher.home) is not None and runtime.durable:
                await self._load(runtime)
            if self._waiting:
                await self._beliefs.refresh()
        except StoreError as error:
            log.info("Agent %r could not poll its store: %s", self._launcher.agent_name, error)
            self._poll_soon()
        if self._waiting:
            self._poll_soon()

    async def _load(self, runtime: Runtime) -> None:
        marker = await runtime.store.get(self._key())
        if marker is None or marker.version == self._seen_version:
            return
        entries = await runtime.store.list(self._key() + "/")
        await self._beliefs.refresh()
        for entry in entries:
            try:
                stored = _restore_wait(entry.value)
            except TypeError as error:
                log.warning("The stored wait %r is damaged, and is skipped: %r", entry.key, error)
                continue
            if stored.signal not in self._waiting:
                wake = partial(self._wake_soon, stored.signal)
                watch = ConditionWait(self._beliefs, self._watches, stored.has_changed, wake)
                self._waiting[stored.signal] = _WaitingRun(stored, runtime, watch, False)
                if watch.is_done:
                    wake()
        self._seen_version = marker.version

    def _key(self, *signal: str) -> str:
        return store_key(WAIT_PREFIX, self._launcher.agent_name, *signal)


def _restore_wait(data: Any) -> StoredWait:
    """Rebuild a stored wait, or raise `TypeError` if it is damaged."""
    stored = StoredWait(**data)
    if not all(isinstance(name, str) for name in (stored.signal, stored.run_id, *stored.prefixes)):
        raise TypeError("Its signal, its run and its prefixes must be strings.")
    # A condition may have looked up a key that is not a string, such as None.
    if any(isinstance(key, list | dict) for key in stored.keys):
        raise TypeError("Its keys cannot be lists or objects.")
    return stored


async def _send_signal(waiting: _WaitingRun) -> None:
    """Send True if the condition has held, and False to have the run look for itself."""
    stored, watch = waiting.stored, waiting.watch
    has_held = waiting.has_condition and watch.error is None
    trust = watch.reading.trust if has_held else "trusted"
    await waiting.runtime.signal(
        stored.run_id, stored.signal, has_held, key=stored.signal, trust=trust
    )


def _trust_if_it_holds(watch: ConditionWait) -> Trust | None:
    if watch.error is not None:
        raise watch.error
    return watch.reading.trust if watch.is_done else None


def _fingerprint(beliefs: Beliefs, keys: Sequence[str], prefixes: Sequence[str]) -> str:
    """Values count too, since initial beliefs have no stamps, and new code may change them."""
    read = {key: beliefs.belief(key) for key in keys}
    for prefix in prefixes:
        read |= beliefs.scan(prefix)
    return digest({key: belief and [belief.stamp, belief.value] for key, belief in read.items()})
