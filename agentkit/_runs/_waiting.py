"""The one way in which a run waits for a person, a timer or a signal."""

import math
from collections.abc import Sequence

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit._runs._run import CATCH_UP_TIME, Run
from agentkit._storage._headers import signal_buffer
from agentkit._storage._signals import Delivery
from agentkit._values._clock import has_come, short_sleep
from agentkit._values._pending import Pending
from agentkit._values._waits import StoredWait

_POLL = 0.2


async def wait(
    run: Run, calls: Sequence[str], waits: Sequence[StoredWait], items: Sequence[Pending] = ()
) -> None:
    """Return when one of the waits can end, or pause the run once all of its branches wait.

    Args:
        run: The attempt.
        calls: The keys of the calls in progress that do nothing but wait for this.
        waits: The timers and signals to wait for. `outcome_of` says which of them has ended.
        items: The pending items to wait for. An answer is looked at only after a pause.
    """
    services, clock = run.services, run.services.leases.clock
    timers = [each["until"] or 0 for each in waits if each["kind"] == "timer"]
    next_timer = min(timers, default=math.inf)
    # A child run pauses even for a short sleep. Its root then waits, and stops its own timeouts.
    is_short = run.is_root and next_timer - clock.estimate() <= services.max_inline_sleep
    patience_ends = run.now() + CATCH_UP_TIME
    with run.waiting_for(waits, items), run.activity.waiting(calls, is_short=is_short):
        while True:
            time_left = max(0.0, next_timer - clock.estimate())
            if is_short:
                await short_sleep(time_left if len(timers) == len(waits) else min(time_left, _POLL))
            else:
                next_look = run.now() + _POLL if waits else math.inf
                with anyio.move_on_after(time_left):
                    await _pause_when_all_wait(run, patience_ends, next_look)
            has_ended = any([await outcome_of(run, each) is not None for each in waits])
            await checkpoint_if_cancelled()
            if has_ended:
                return


async def _pause_when_all_wait(run: Run, patience_ends: float, deadline: float) -> None:
    """Pause the run, or return after the deadline if that has not been possible."""
    while await run.activity.until_pause_is_possible(deadline):
        # A branch that is still replaying must reach its wait, or the pause would not list that.
        if run.journal.has_unreplayed_wait() and run.now() < patience_ends:
            await anyio.sleep(0.01)
        else:
            run.stop(None, resumable=True)
            await anyio.sleep_until(deadline)  # only shielded code gets past this
        if run.now() >= deadline:
            return


async def outcome_of(run: Run, wait: StoredWait) -> Delivery | None:
    """Return how a timer or a wait for a signal ends, or None if it must go on."""
    if wait["id"] in (given := run.request.given_outcomes or {}):
        return Delivery(given[wait["id"]], ())
    if wait["kind"] == "timer":
        now = await run.suspend_on_outage(run.services.leases.clock.wall_time())
        return Delivery(None, ()) if has_come(wait["until"] or 0, now) else None
    return await run.suspend_on_outage(_find_signal(run, wait))


async def _find_signal(run: Run, wait: StoredWait) -> Delivery | None:
    repository = run.services.repository
    if not run.is_root:
        root = await repository.find_header(run.root_id)
        if root is None or signal_buffer(run.root_id, root) != run.signal_buffer:
            return None  # the signals are on another store, so the caller must pass one on
    return await repository.signals.delivery(run.signal_buffer, wait)
