"""Resuming the open runs that have lost their process or have been answered."""

import logging
from contextlib import suppress
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit._runs._manager import RunManager
from agentkit._runs._request import RunRequest
from agentkit._runs._resumer import MAX_CONCURRENT_RESUMES, Resumer
from agentkit._runs._run import Run
from agentkit._storage._headers import (
    FINAL_STATUSES,
    REASONS,
    RunHeader,
    is_due,
    is_running,
    run_key,
)
from agentkit._storage._index import UNATTENDED, listing_prefix, summary_of
from agentkit._storage._leases import StoredLease
from agentkit._storage._scanning import scan_all
from agentkit._values._errors import (
    AgentStopped,
    DamagedRecord,
    LeaseLost,
    StoreError,
    run_cancelled,
)
from agentkit._values._result import Result, failed_result

log = logging.getLogger("agentkit")


class Recovery:
    """One call of `Runtime.recover`. Each run is recovered independently of the others."""

    def __init__(self, manager: RunManager) -> None:
        self._manager = manager
        self._repository = manager.services.repository
        self._leases = manager.services.leases
        self._limiter = anyio.CapacityLimiter(MAX_CONCURRENT_RESUMES)
        self._in_progress: dict[Run, None] = {}
        self._results: list[Result[Any]] = []

    async def run(self) -> list[Result[Any]]:
        """Resume every run that is ready, and return their results."""
        ready = await self._find_ready_runs()
        held_by_others = await self._leases.held_by_others()
        async with anyio.create_task_group() as guard:
            guard.start_soon(self._interrupt_runs_when_cancelled)
            async with anyio.create_task_group() as tasks:
                for leases in held_by_others.values():
                    held = {lease: ready.pop(lease.name) for lease in leases if lease.name in ready}
                    if held:
                        tasks.start_soon(self._take_over, held)
                for run_id, header in ready.values():
                    tasks.start_soon(self._resume, run_id, header)
            guard.cancel_scope.cancel()
        if held_by_others:
            await self._delete_abandoned_leases()
        return self._results

    async def _interrupt_runs_when_cancelled(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            for run in self._in_progress:
                run.stop_for_shutdown(AgentStopped("recover() was cancelled. The run stays open."))

    async def _find_ready_runs(self) -> dict[str, tuple[str, RunHeader]]:
        """Return the open root runs that an agent here can go on with, by their leases' names."""
        await self._repository.headers.make_current()
        ready, now = {}, await self._leases.clock.wall_time()
        async for run_id, header in self._repository.open_runs():
            if header["status"] in FINAL_STATUSES:
                await self._finish_cancelling(run_id)
            elif header["status"] not in ("running", "blocked") and not any(
                is_due(why, now, header) for why in REASONS
            ):
                continue
            elif "parent" not in header and self._manager.agent_for(run_id, header) is not None:
                ready[run_key(run_id)] = run_id, header
        return ready

    async def _finish_cancelling(self, run_id: str) -> None:
        try:
            await self._repository.cancel(run_id, run_cancelled(run_id))
        except StoreError as error:
            log.warning("The cancellation of run %r is still unfinished: %s", run_id, error)

    async def _take_over(self, runs: dict[StoredLease, tuple[str, RunHeader]]) -> None:
        """Resume the runs that one other process holds, if that process turns out to be dead."""
        try:
            await self._leases.delete_if_dead([*runs], wait=True)
            held_by_others = await self._leases.held_by_others()
        except StoreError as error:
            self._results += [failed_result(h["agent"], id_, error) for id_, h in runs.values()]
            return
        still_held = {lease.name for leases in held_by_others.values() for lease in leases}
        async with anyio.create_task_group() as tasks:
            for lease, (run_id, header) in runs.items():
                if lease.name not in still_held:
                    tasks.start_soon(self._resume, run_id, header)

    async def _resume(self, run_id: str, header: RunHeader) -> None:
        async with self._limiter:
            await checkpoint_if_cancelled()
            try:
                await self._execute(await self._manager.unattended_request(run_id, header))
            except Exception as error:
                log.warning("Run %r could not be recovered: %s", run_id, error)
                self._results.append(failed_result(header["agent"], run_id, error))

    async def _execute(self, request: RunRequest) -> None:
        request.in_background = True
        run = self._manager.new_run(request)
        self._in_progress[run] = None
        try:
            result = await self._manager.execute(run, wait=False)
        finally:
            del self._in_progress[run]
        if run.status is None and isinstance(result.error, LeaseLost):
            log.debug("Run %r has a live owner", run.id)
        else:
            self._results.append(result)

    async def _delete_abandoned_leases(self) -> None:
        """Delete the leases, such as those of sessions, of dead processes that have no run left."""
        try:
            for leases in (await self._leases.held_by_others()).values():
                abandoned = [lease for lease in leases if not lease.name.startswith("name/")]
                if abandoned and not any(lease.name.startswith("run/") for lease in leases):
                    await self._leases.delete_if_dead(abandoned, wait=False)
        except StoreError as error:
            log.warning("Abandoned leases could not be deleted: %s", error)


async def resume_lost_runs(manager: RunManager, resumer: Resumer) -> None:
    """Look once for running runs that no live process holds, and resume them in the background.

    Without `auto_recover`, that covers only runs from queues and schedules, runs that a timer or
    a signal woke, runs that are undoing, and runs with both `auto_resume` and `record_events`, as
    a server starts them. Those have no caller who could recover them.
    """
    services, repository = manager.services, manager.services.repository
    await repository.headers.make_current()
    entries = await scan_all(services.store, UNATTENDED)
    if resumer.auto_recover:
        entries += await scan_all(services.store, listing_prefix("runs-by", "status", "running"))
        await repository.finish_interrupted_cancellations()
    candidates = {
        run_key(entry.value): entry.value
        for entry in reversed(entries)
        if manager.live_run(entry.value) is None and not resumer.is_resuming(entry.value)
    }
    for leases in (await services.leases.held_by_others()).values() if candidates else ():
        held = [lease for lease in leases if lease.name in candidates]
        if held and not await services.leases.delete_if_dead(held, wait=False):
            for lease in held:
                del candidates[lease.name]
    for run_id in candidates.values():
        with suppress(DamagedRecord):  # the listings name it
            header = await repository.find_header(run_id)
            if header is None or "parent" in header or manager.live_run(run_id) is not None:
                continue
            if resumer.can_resume(summary_of(run_id, header)):
                await resumer.start_when_there_is_room(run_id, is_running)
