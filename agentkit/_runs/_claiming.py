"""The beginning of an attempt: storing a new run or reopening an old one, under its lease."""

from contextlib import suppress
from typing import Any, NamedTuple

import anyio

from agentkit._runs._files import RunFiles
from agentkit._runs._request import RunRequest
from agentkit._runs._services import Services
from agentkit._storage._event_log import read_state
from agentkit._storage._header_store import StoredHeader
from agentkit._storage._headers import FINAL_STATUSES, RunHeader, StoredRun, is_running, run_key
from agentkit._storage._leases import Lease, lease_lost
from agentkit._storage._records import Record, read_records
from agentkit._storage._repository import Claim
from agentkit._storage._retries import find_run_to_continue, store_retry
from agentkit._values._errors import Conflict, NotFound, RunConflict, StoreError, run_cancelled
from agentkit._values._files import has_files, split_contents
from agentkit._values._json import same_data


class NeedsPlace(Exception):
    """The run belongs to a queue, and cannot be claimed until it has a place there."""

    def __init__(self, stored: StoredHeader) -> None:
        self.stored = stored


class ClaimedRun(NamedTuple):
    """A run whose lease this process holds, with what its earlier attempts stored."""

    claim: Claim
    records: dict[str, Record]
    event_state: Any


class RunClaimer:
    """Stores or reopens a run and takes its lease, so that one attempt can execute it.

    Args:
        services: What the runs share.
        request: What was asked for. If the run is already stored, the request's configuration is
            completed from the stored one.
        run_id: The run's id.
    """

    def __init__(self, services: Services, request: RunRequest, run_id: str) -> None:
        self._services = services
        self._request = request
        self._id = run_id
        self._is_stored = request.is_resume
        self._closing_error: Exception | None = None
        self._lease_wait: anyio.CancelScope | None = None
        header = self.new_header = request.new_header(services.leases.clock.estimate())
        """The header that the run gets if the store does not have it yet."""
        self.task_has_files = len(header["task"]) > 1 and has_files(header["task"])
        if self.task_has_files:
            header["task"] = split_contents(header["task"])[0]
        self.queue_lane: str | None = None
        """The lane of the queue that the run belongs to, once the run is known to be stored."""

    async def claim(self, *, wait: bool) -> ClaimedRun | StoredRun:
        """Take the run's lease and read its journal, or return the stored run if it has ended.

        `Run.claim` documents the argument and the errors.
        """
        repository, leases = self._services.repository, self._services.leases
        if not repository.headers.is_current:
            await repository.headers.make_current()
        if self.task_has_files and not self._is_stored:
            config = self._request.config
            files = RunFiles(repository, self._id, config.tenant_id, config.user_id)
            await files.keep(self._request.task.to_data())
        if self._request.continues:
            await self._continue_failed_child()
        if not self._is_stored and (claim := await self._create()) is not None:
            return ClaimedRun(claim, {}, None)
        stored = await self._read_header()
        if stored is None or stored.header["status"] not in FINAL_STATUSES:
            lease = await self._acquire_lease(wait)
            try:
                reopened = await self._reopen(lease)
            except BaseException:
                await leases.release(lease)
                raise
            if isinstance(reopened, ClaimedRun):
                return reopened
            stored = reopened  # its last owner has finished it
            await leases.release(lease)
        return await repository.load(self._id, stored.header)

    def stop_waiting(self, error: Exception) -> None:
        """Make `claim` raise `error` instead of waiting for the lease, now or later."""
        self._closing_error = error
        if self._lease_wait is not None:
            self._lease_wait.cancel()

    async def _continue_failed_child(self) -> None:
        """Store this child run with the journal of the one that it continues, unless it exists."""
        headers, request = self._services.repository.headers, self._request
        while await headers.find(self._id) is None:
            if (failed := await find_run_to_continue(headers, request.continues)) is None:
                if request.must_continue:
                    raise NotFound(
                        f"The child run {request.continues[0]!r} has been deleted, so a retry "
                        "cannot tell which of its calls were made."
                    )
                return
            if failed.header["status"] not in FINAL_STATUSES:  # it is on a store of its own
                await self._services.repository.cancel(failed.run_id, run_cancelled(failed.run_id))
                continue
            with suppress(Conflict):
                await store_retry(self._services.store, headers, failed, self._id, self.new_header)
        self._is_stored = True

    async def _create(self) -> Claim | None:
        repository, is_new_id = self._services.repository, self._request.run_id is None
        if "queue" in self.new_header:
            if (stored := await repository.create_queued(self._id, self.new_header)) is not None:
                self._check_can_begin(stored)
            return None
        try:
            return await repository.create(self._id, self.new_header, is_new_id=is_new_id)
        except anyio.get_cancelled_exc_class():
            # asyncio's own cancellation passes through shields, so the run may have been stored.
            if not self._request.in_background:
                with anyio.CancelScope(shield=True), suppress(StoreError):
                    header = await repository.find_header(self._id)
                    if header is not None and header["started"] == self.new_header["started"]:
                        await repository.cancel(self._id, run_cancelled(self._id))
            raise

    async def _read_header(self) -> StoredHeader | None:
        """Return the stored header, after checking that it is of the run that was asked for."""
        stored = await self._services.repository.headers.find(self._id)
        only_if = self._request.only_if
        if only_if is not None and (stored is None or not only_if(stored.header)):
            raise lease_lost(run_key(self._id))
        if stored is None and (self._is_stored or "queue" in self.new_header):
            raise NotFound(f"Run {self._id!r} has been deleted from the store.")
        if stored is None or stored.header.get("placeholder"):
            return stored
        found, given = stored.header, self.new_header
        task = split_contents(found["task"])[0] if self.task_has_files else found["task"]
        for what, is_same in (
            ("agent", found["agent"] == given["agent"]),
            ("task", same_data(task, given["task"])),
            ("user", found["terms"].get("user_id") == given["terms"].get("user_id")),
            ("tenant", found["terms"].get("tenant_id") == given["terms"].get("tenant_id")),
        ):
            if not is_same:
                raise RunConflict(
                    f"Run id {self._id!r} was used with another {what}. Use a new id."
                )
        if found["status"] not in FINAL_STATUSES:
            self._check_can_begin(stored)
        return stored

    def _check_can_begin(self, stored: StoredHeader) -> None:
        """Tell the caller that the run is stored. Raise `NeedsPlace` if it must queue first."""
        self._is_stored = True
        if "queue" in stored.header:
            self.queue_lane = stored.header["queue"]["lane"]
        if self._request.on_stored is not None:
            self._request.on_stored()
        must_queue = "queue" in stored.header and not self._services.is_read_only
        if must_queue and not is_running(stored.header):
            raise NeedsPlace(stored)

    async def _acquire_lease(self, wait: bool) -> Lease:
        leases, key = self._services.leases, run_key(self._id)
        if self._closing_error is None:
            with anyio.CancelScope() as self._lease_wait:
                lease = await (leases.acquire(key) if wait else leases.acquire_unless_alive(key))
                if lease is not None:
                    return lease
        raise self._closing_error or lease_lost(key)

    async def _reopen(self, lease: Lease) -> ClaimedRun | StoredHeader:
        """Mark the run as running and read its journal, or return its header if it has ended."""
        services, is_restored = self._services, False
        while True:
            stored, header = await self._read_header(), self.new_header
            if stored is not None:
                if stored.header["status"] in FINAL_STATUSES:
                    return stored
                if not is_restored:
                    is_restored = True
                    self._restore_config(stored.header)
                header = self._request.reopened(stored.header, services.leases.clock.estimate())
                if services.is_read_only:
                    header.pop("queue", None)  # a check takes no place there
            claim = await services.repository.reopen(self._id, stored, header, lease)
            if claim is not None:
                store = services.store
                event_state = await read_state(store, self._id) if header.get("events") else None
                return ClaimedRun(claim, await read_records(store, run_key(self._id)), event_state)

    def _restore_config(self, stored: RunHeader) -> None:
        """Take over the configuration that the run began with."""
        config, is_root = self._request.config, self._request.parent_id is None
        # A child run gets these anew from its caller.
        anew = {} if is_root else {"budgets": [], "after_restore": config.after_restore}
        config.restore(stored["terms"] | anew)
        config.model = config.model or stored.get("model")
