"""Stored schedules. One commit both starts the run of a time slot and moves on to the next slot."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypedDict

from agentkit._ports._store import Delete, Entry, Put, Store, Write, key_parts, store_key
from agentkit._storage._header_store import HeaderStore
from agentkit._storage._headers import FINAL_STATUSES, RunHeader
from agentkit._storage._index import DUE, time_key
from agentkit._storage._liveness import StoreClock
from agentkit._storage._queues import Queues
from agentkit._storage._scanning import scan_all
from agentkit._values._errors import Conflict, NotFound
from agentkit._values._json import digest, new_id
from agentkit._values._task import Task
from agentkit._values._timing import Timing


@dataclass(slots=True, kw_only=True)
class ScheduleInfo:
    """A stored schedule. `Runtime.schedules` lists them.

    Attributes:
        name: The schedule's name.
        agent: The name of the agent that it runs.
        task: What that agent is asked to do.
        cron: The cron expression, or None for an interval.
        timezone: The time zone of the cron expression.
        every: The interval in seconds, or None for a cron expression.
        next_at: The next time slot, in seconds since the epoch.
        last_run_id: The id of the latest run that the schedule started, if any.
        user_id: The user that its runs are for.
        tenant_id: The tenant that its runs are for.
    """

    name: str
    agent: str
    task: Task[Any]
    cron: str | None
    timezone: str | None
    every: float | None
    next_at: float
    last_run_id: str | None
    user_id: str | None
    tenant_id: str | None


class _Schedule(TypedDict):
    run: RunHeader
    """The header that each of its runs begins with."""
    timing: list[Any]
    next: float
    last_run: str | None


class Schedules:
    """The schedules of a store."""

    def __init__(
        self, store: Store, headers: HeaderStore, queues: Queues, clock: StoreClock
    ) -> None:
        self._store = store
        self._headers = headers
        self._queues = queues
        self._clock = clock

    async def put(self, name: str, run: RunHeader, timing: Timing) -> None:
        """Add or update a schedule. If its timing is unchanged, it keeps a slot that it missed."""
        await self._headers.make_current()
        while True:
            entry, now = await self._store.get(_key(name)), await self._clock.wall_time()
            first = timing.slot_after(now, earlier_slot=now)
            schedule = _Schedule(run=run, timing=[*timing], next=first, last_run=None)
            if entry is not None:
                schedule["last_run"] = entry.value["last_run"]
                if entry.value["timing"] == schedule["timing"]:
                    schedule["next"] = entry.value["next"]
            with suppress(Conflict):
                await self._store.commit(_replacement(name, entry, schedule))
                return

    async def remove(self, name: str) -> None:
        """Delete a schedule, or raise `NotFound`."""
        while (entry := await self._store.get(_key(name))) is not None:
            with suppress(Conflict):
                await self._store.commit(_replacement(name, entry, None))
                return
        raise NotFound(f"There is no schedule {name!r} on this store.")

    async def all(self) -> list[ScheduleInfo]:
        entries = await scan_all(self._store, "schedule/")
        return sorted(map(_describe, entries), key=lambda schedule: schedule.name)

    async def start_due_run(self, name: str) -> None:
        """Store the run of the latest slot that is due, unless the previous run is unfinished."""
        entry, now = await self._store.get(_key(name)), await self._clock.wall_time()
        if entry is None or entry.value["next"] > now + 1e-6:
            return
        schedule: _Schedule = entry.value.copy()
        timing, writes = Timing(*schedule["timing"]), []
        now = max(now, schedule["next"])
        slot = timing.latest_slot(now, earlier_slot=schedule["next"])
        schedule["next"] = timing.slot_after(now, earlier_slot=slot)
        run_id = f"{name}@{datetime.fromtimestamp(slot, UTC).isoformat().removesuffix('+00:00')}Z"
        previous = await self._headers.find(schedule["last_run"]) if schedule["last_run"] else None
        is_free = previous is None or previous.header["status"] in FINAL_STATUSES
        if is_free and await self._headers.find(run_id) is None:
            schedule["last_run"] = run_id
            writes = self._headers.creation(run_id, self._new_header(name, schedule["run"], now))
        with suppress(Conflict):  # another process was first
            await self._store.commit([*_replacement(name, entry, schedule), *writes])

    def _new_header(self, name: str, template: RunHeader, now: float) -> RunHeader:
        header = template.copy()
        header["schedule"], header["started"] = name, now
        header["terms"] = {"session_id": new_id(), **header["terms"]}
        if budgets := header["terms"].get("budgets"):
            header["terms"]["budgets"] = [*map(_budget_for_one_run, budgets)]
        if "queue" in header:
            return self._queues.join(header)
        header["status"], header["wake"] = "queued", {"event": now}
        return header


def _budget_for_one_run(budget: dict[str, Any]) -> dict[str, Any]:
    """Runs that share a budget's id share its spend, but only within one process."""
    return budget if "key" in budget else {**budget, "id": new_id(), "spent": []}


def _key(name: str) -> str:
    return store_key("schedule", name)


def _due_key(name: str, schedule: _Schedule) -> str:
    return f"{DUE}{time_key(schedule['next'])}-{digest([name, 'schedule'])}"


def _replacement(name: str, old: Entry | None, new: _Schedule | None) -> list[Write]:
    version = 0 if old is None else old.version
    writes: list[Write] = [] if old is None else [Delete(_due_key(name, old.value))]
    if new is None:
        return [Delete(_key(name), expect=version), *writes]
    due = Put(_due_key(name, new), {"schedule": name, "agent": new["run"]["agent"]})
    return [Put(_key(name), new, expect=version), *writes, due]


def _describe(entry: Entry) -> ScheduleInfo:
    schedule: _Schedule = entry.value
    run, timing = schedule["run"], Timing(*schedule["timing"])
    return ScheduleInfo(
        name=key_parts(entry.key)[1] or "",
        agent=run["agent"],
        task=Task.from_data(run["task"]),
        cron=timing.cron,
        timezone=timing.timezone,
        every=timing.every,
        next_at=schedule["next"],
        last_run_id=schedule["last_run"],
        user_id=run["terms"].get("user_id"),
        tenant_id=run["terms"].get("tenant_id"),
    )
