"""Waiting for a stored run, wherever it is executed: `Runtime.wait`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from agentkit._runs._manager import RunManager
from agentkit._runs._polling import POLL_INTERVAL
from agentkit._runs._resumer import Resumer
from agentkit._storage._headers import FINAL_STATUSES, REASONS, RunHeader, is_due, is_running
from agentkit._storage._index import summary_of
from agentkit._values._result import Result


async def wait_for_run(
    manager: RunManager, resumer: Resumer, run_id: str, timeout: float | None
) -> Result[Any]:
    """Return the result once the run has ended, is blocked or needs a person. Resume it if ready.

    Raises:
        NotFound: There is no such run.
        TimeoutError: The time ran out. The run is not affected.
    """
    services, began, delay = manager.services, anyio.current_time(), 0.002
    deadline = began + (math.inf if timeout is None else timeout)
    next_takeover, task = began + POLL_INTERVAL, manager.remembered_task(run_id)
    reopen_deadline = math.inf
    await services.repository.headers.make_current()
    while True:
        header = await services.repository.get_header(run_id)
        ready = _readiness(header, await services.leases.clock.wall_time())
        needs_person = header["status"] == "paused" and header["pending"] and ready is None
        has_result = header["status"] in (*FINAL_STATUSES, "blocked") or needs_person
        now = anyio.current_time()
        if await services.repository.may_reopen(run_id, header):
            # The cancelled run may be reopened to undo its calls. Wait for at most one lease,
            # because the process that is cancelling it may have died.
            reopen_deadline = min(reopen_deadline, deadline, now + services.leases.ttl)
            has_result = now >= reopen_deadline
        if has_result:
            return await manager.stored_result(run_id, header, task)
        if now >= deadline:
            raise TimeoutError(f"Run {run_id!r} is still {header['status']} after {timeout:g} s.")
        if is_running(header) and manager.live_run(run_id) is None and now >= next_takeover:
            ready, next_takeover = is_running, now + services.leases.ttl  # it may be lost
        if ready is not None and _is_for_this_runtime(manager, resumer, run_id, header):
            if services.tasks.group is None:
                await resumer.resume(run_id, ready, in_background=False)
            else:
                resumer.start(run_id, ready)
        await anyio.sleep(min(delay, deadline - now))
        delay = min(delay * 1.5, POLL_INTERVAL / 2)


def _readiness(header: RunHeader, now: float) -> Callable[[RunHeader], bool] | None:
    """Return the predicate under which the run is due now, or None if it is not due."""
    tests = (partial(is_due, reason, now) for reason in REASONS)
    return next((test for test in tests if test(header)), None)


def _is_for_this_runtime(
    manager: RunManager, resumer: Resumer, run_id: str, header: RunHeader
) -> bool:
    has_agent = "parent" not in header and manager.agent_for(run_id, header) is not None
    return has_agent and resumer.can_supply(summary_of(run_id, header))
