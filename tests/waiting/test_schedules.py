"""A schedule starts one run for each time slot."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from agentkit import Budget, NotFound, Queue, Runtime, UsageError
from agentkit.testing import FakeClock
from tests.support import ASK, agent, metered

DAY, HOUR, MINUTE = timedelta(days=1), timedelta(hours=1), timedelta(minutes=1)
OSLO = ZoneInfo("Europe/Oslo")


@pytest.fixture
def clock():
    with FakeClock(datetime(2031, 1, 10, 12, tzinfo=UTC)) as clock:
        yield clock


def reporter(runs):
    async def worker(task, ctx):
        runs.append(ctx.run_id)
        return [task.prompt, ctx.tenant_id]

    return agent()(worker)


async def test_each_slot_starts_one_run_however_many_processes_are_up(shared_store, clock):
    runs = []
    async with Runtime(store=shared_store) as first, Runtime(store=shared_store) as second:
        for runtime in (first, second):
            await runtime.start(worker := reporter(runs))
            await runtime.schedule(
                "nightly",
                worker,
                "reconcile",
                cron="0 3 * * *",
                timezone="Europe/Oslo",
                tenant_id="acme",
            )
        await clock.advance(2 * DAY)
        assert runs == ["nightly@2031-01-11T02:00:00Z", "nightly@2031-01-12T02:00:00Z"]
        assert (await first.wait(runs[0])).output == ["reconcile", "acme"]
        [schedule] = await second.schedules()
        assert (schedule.name, schedule.cron, schedule.last_run_id) == (
            "nightly",
            "0 3 * * *",
            runs[1],
        )
        assert schedule.next_at == datetime(2031, 1, 13, 3, tzinfo=OSLO).timestamp()


@pytest.mark.parametrize("timing", [{"cron": "0 * * * *"}, {"every": HOUR}])
async def test_after_downtime_only_the_latest_missed_slot_runs(shared_store, clock, timing):
    runs = []
    for downtime in (0 * DAY, 400 * DAY + 30 * MINUTE):
        await clock.advance(downtime)
        async with Runtime(store=shared_store) as runtime:
            await runtime.schedule("hourly", worker := reporter(runs), "go", **timing)
            await runtime.start(worker)
            await clock.advance(MINUTE)
    assert [run_id[:23] for run_id in runs] == ["hourly@2032-02-14T12:00"]


async def test_a_slot_is_skipped_while_the_previous_run_is_unfinished(runtime, clock):
    await runtime.start(worker := agent()(lambda ctx: ctx.sleep(90 * MINUTE)))
    await runtime.schedule("hourly", worker, "go", cron="0 * * * *")
    await clock.advance(5 * HOUR + MINUTE)
    assert [run.run_id[-9:-7] for run in await runtime.runs()] == ["17", "15", "13"]


async def test_a_schedule_can_be_updated_and_removed(runtime, clock):
    await runtime.start(worker := reporter(runs := []))
    await runtime.schedule("job", worker, "old", every=HOUR)
    await runtime.schedule("job", worker, "new", every=DAY, queue=Queue("jobs", concurrency=1))
    await clock.advance(DAY + MINUTE)
    assert [(await runtime.wait(run_id)).output[0] for run_id in runs] == ["new"]
    await runtime.unschedule("job")
    await clock.advance(2 * DAY)
    assert (len(runs), await runtime.schedules(), await runtime.store.list("due/")) == (1, [], [])
    with pytest.raises(NotFound):
        await runtime.unschedule("job")


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        # 02:30 does not exist on 30 March, so the slot comes when the clocks have gone forward.
        (datetime(2031, 3, 29), ["29 02:30 CET", "30 03:00 CEST", "31 02:30 CEST"]),
        # 02:30 comes twice on 26 October, and only the first one counts.
        (datetime(2031, 10, 25), ["25 02:30 CEST", "26 02:30 CEST", "27 02:30 CET"]),
    ],
    ids=["spring", "autumn"],
)
async def test_a_daily_slot_runs_once_on_the_day_that_the_clocks_change(runtime, start, expected):
    with FakeClock(start.replace(tzinfo=OSLO)) as clock:
        await runtime.start(worker := reporter(runs := []))
        await runtime.schedule("job", worker, "go", cron="30 2 * * *", timezone="Europe/Oslo")
        await clock.advance(3 * DAY)
    slots = [datetime.fromisoformat(run_id[4:]).astimezone(OSLO) for run_id in runs]
    assert [f"{slot:%d %H:%M %Z}" for slot in slots] == expected


async def test_a_restart_in_the_repeated_hour_does_not_run_a_slot_again(shared_store):
    runs = []
    with FakeClock(datetime(2031, 10, 26, 0, 10, tzinfo=UTC)) as clock:  # It is 02:10 CEST.
        for _ in range(2):
            async with Runtime(store=shared_store) as runtime:
                await runtime.start(worker := reporter(runs))
                name = f"job{len(runs)}"  # The second schedule is made at 02:10 CET.
                await runtime.schedule(
                    name, worker, "go", cron="30 2 * * *", timezone="Europe/Oslo"
                )
                await clock.advance(HOUR)
    assert runs == ["job0@2031-10-26T00:30:00Z"]


async def test_an_hourly_slot_runs_in_both_of_the_repeated_hours(runtime):
    with FakeClock(datetime(2031, 10, 25, 23, 10, tzinfo=UTC)) as clock:
        await runtime.start(worker := reporter(runs := []))
        await runtime.schedule("job", worker, "go", cron="0 * * * *", timezone="Europe/Oslo")
        await clock.advance(3 * HOUR)
    assert [run_id[-9:-7] for run_id in runs] == ["00", "01", "02"]


@pytest.mark.parametrize(
    ("key", "statuses"), [(None, ["completed"] * 3), ("jobs", ["completed", "failed", "failed"])]
)
async def test_a_budget_limits_each_run_unless_it_has_a_key(runtime, clock, key, statuses):
    async def spend(ctx):
        await ctx.charge(tokens=30)
        await ctx.sleep(MINUTE)
        await ctx.charge(tokens=30)
        await ctx.call_model(metered(1), ASK)

    await runtime.start(worker := agent()(spend))
    await runtime.schedule("job", worker, "go", every=HOUR, budget=Budget(tokens=100, key=key))
    await clock.advance(3.5 * HOUR)
    assert [run.status for run in reversed(await runtime.runs())] == statuses


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either cron"),
        ({"cron": "* * * * *", "every": 60}, "either cron"),
        ({"cron": "every day"}, "'every day' is not valid"),
        ({"cron": "0 25 * * *"}, "Bad hour"),
        ({"cron": "0 0 30 2 *"}, "not valid"),
        ({"cron": "0 3 * * *", "timezone": "Mars/Olympus"}, "'Mars/Olympus' is unknown"),
        ({"cron": "0 3 * * *", "timezone": "../etc"}, "unknown"),
        ({"cron": "0 3 * * *", "timezone": OSLO}, "must be a name"),
        ({"cron": 5}, "It is not a string"),
        ({"cron": "0 0 */20 2 1#2"}, "It matches no date"),
        ({"every": 60, "timezone": "Europe/Oslo"}, "timezone= is for cron="),
        ({"every": -5}, "above 0"),
        ({"every": 60, "deps": 1}, "'deps'"),
    ],
)
async def test_a_bad_schedule_is_refused(options, message):
    runtime = Runtime()
    with pytest.raises(UsageError, match=message):
        await runtime.schedule("job", reporter([]), "go", **options)
    assert await runtime.schedules() == []
