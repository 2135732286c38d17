"""`Context.sleep`: short sleeps wait in place, and long ones pause the run and outlast restarts."""

from datetime import UTC, datetime, timedelta

import anyio
import pytest
import trio

from agentkit import Context, MemoryStore, RunPaused, Runtime, RunTimeout, UsageError, Wait, tool
from agentkit.testing import FakeClock
from tests.support import agent, bank, jumping_clock

DAY = timedelta(days=1)


def sleeper(duration, **options):
    """An agent that pays, sleeps and pays again, and the list of its payments."""
    pay, paid = bank()

    @agent("sleeper", **options)
    async def worker(ctx):
        await ctx.call_tool(pay, {"cents": 1})
        await ctx.sleep(duration)
        return await ctx.call_tool(pay, {"cents": 2})

    return worker, paid


async def test_a_long_sleep_pauses_the_run_until_it_is_due(runtime, clock):
    worker, paid = sleeper(3 * DAY)
    await runtime.start(worker)
    result = await worker.run("go", run_id="r")
    assert (result.status, list(result.pending), paid) == ("paused", [], [1])
    [wait] = (await runtime.inspect("r")).waiting_for
    assert wait == Wait("timer", None, pytest.approx((clock.now() + 3 * DAY).timestamp(), abs=60))
    assert list(result.waiting_for) == [wait]
    with pytest.raises(RunPaused, match="timer or a signal"):
        result.unwrap()

    await clock.advance(3 * DAY - timedelta(minutes=2))
    assert (await runtime.resume("r")).status == "paused"
    assert ((await runtime.inspect("r")).waiting_for, paid) == ([wait], [1])
    await clock.advance(timedelta(minutes=2))
    info = await runtime.inspect("r")
    assert (info.status, info.waiting_for, paid) == ("completed", [], [1, 2])


async def test_a_short_sleep_waits_in_place(runtime):
    worker, paid = sleeper(0.01)
    await runtime.start(worker)
    assert ((await worker.run("go")).output, paid) == ("paid 2", [1, 2])


async def test_another_process_resumes_a_run_whose_timer_fell_due_during_downtime(
    shared_store, clock
):
    async with Runtime(store=shared_store) as runtime:
        await runtime.start((first := sleeper(DAY))[0])
        await first[0].run("go", run_id="r")
    await clock.advance(2 * DAY)
    async with Runtime(store=shared_store) as runtime:
        await runtime.start((second := sleeper(DAY))[0])
        await runtime.idle()
        assert ((await runtime.inspect("r")).status, second[1]) == ("completed", [2])


@jumping_clock
async def test_a_restart_does_not_begin_a_short_sleep_again():
    store = MemoryStore()
    with FakeClock() as clock:
        async with Runtime(store=store, max_inline_sleep=0) as runtime:
            await runtime.start(worker := sleeper(4)[0])
            await worker.run("go", run_id="r")
        await clock.advance(3)
        restarted_at = clock.now()
        async with Runtime(store=store) as runtime:
            await runtime.start(sleeper(4)[0])
            assert (await runtime.resume("r")).ok
        assert clock.now() - restarted_at < timedelta(seconds=3)


async def test_a_sleep_until_a_moment_ends_then_or_at_once_if_that_is_past(runtime, clock):
    tomorrow = clock.now() + DAY

    @agent()
    async def worker(ctx):
        await ctx.sleep(datetime(2001, 1, 1, tzinfo=UTC))
        await ctx.sleep(tomorrow)

    await runtime.start(worker)
    result = await worker.run("go")
    assert result.waiting_for == [Wait("timer", None, tomorrow.timestamp())]
    await clock.advance(DAY)
    assert (await runtime.wait(result.run_id, timeout=0)).ok


@pytest.mark.parametrize(
    "duration",
    [-1, timedelta(seconds=-1), float("nan"), float("inf"), 2**1024, "5", datetime(2040, 1, 1)],
)
async def test_a_bad_duration_is_refused(duration):
    error = (await sleeper(duration)[0].run("go")).error
    assert isinstance(error, UsageError) and repr(duration) in str(error)


async def test_waiting_does_not_count_towards_timeouts():
    @tool(idempotent=True, timeout=0.5)
    async def nap(ctx: Context):
        await ctx.sleep(0.6)

    @agent("inner", timeout=0.5)
    async def inner(ctx):
        await ctx.call_tool(nap)

    @agent(timeout=0.5)
    async def outer(ctx):
        (await ctx.delegate(inner, "go", timeout=0.4)).unwrap()

    assert (await outer.run("go")).error is None


async def test_the_timeout_runs_again_after_a_sleep_and_while_another_branch_works():
    @agent(timeout=0.05)
    async def after(ctx):
        await ctx.sleep(0.01)
        await anyio.sleep_forever()

    @agent(timeout=0.05)
    async def beside(ctx):
        await ctx.gather(lambda c: c.sleep(4), lambda c: c.step("hang", anyio.sleep_forever))

    assert isinstance((await after.run("go")).error, RunTimeout)
    assert isinstance((await beside.run("go")).error, RunTimeout)


async def test_a_timer_ends_in_place_while_another_branch_works(runtime, clock):
    started, woke = anyio.Event(), anyio.Event()

    async def nap(ctx):
        await ctx.sleep(DAY)
        woke.set()

    async def work():
        started.set()
        await woke.wait()

    @agent()
    async def worker(ctx):
        await ctx.gather(nap, lambda inner: inner.step("work", work))

    await runtime.start(worker)
    handle = runtime.submit(worker, "go")
    await started.wait()
    while not woke.is_set():
        await clock.advance(DAY, wait=False)
        await anyio.sleep(0.02)
    assert (await handle.result()).ok


async def test_parallel_timers_each_wake_the_run(runtime, clock):
    pay, paid = bank()

    def branch(days):
        async def run(ctx):
            if days == 1 and ctx.replaying:
                await anyio.sleep(0.05)  # This branch is slow to reach its wait again.
            await ctx.sleep(days * DAY)
            await ctx.call_tool(pay, {"cents": days})

        return run

    @agent()
    async def worker(ctx):
        await ctx.gather(branch(3), branch(1), branch(2))

    await runtime.start(worker)
    assert len((await worker.run("go", run_id="r")).waiting_for) == 3
    assert len((await runtime.resume("r")).waiting_for) == 3
    await clock.advance(4 * DAY)
    assert (paid, (await runtime.inspect("r")).status) == ([1, 2, 3], "completed")


@pytest.mark.parametrize("depth", ["direct", "delegate", "remote"])
async def test_a_tool_that_is_not_idempotent_cannot_wait(runtime, depth):
    inner = sleeper(DAY)[0]

    @tool
    async def ship(ctx: Context):
        if depth == "direct":
            return await ctx.wait_for_signal("go")
        target = inner if depth == "delegate" else runtime.remote("sleeper")
        return (await ctx.delegate(target, "go")).unwrap()

    worker = agent()(lambda ctx: ship.call(ctx))
    await runtime.start(inner, worker)
    error = (await worker.run("go")).error
    assert isinstance(error, UsageError) and "'ship'" in str(error)


async def test_a_cancelled_run_never_wakes(runtime, clock):
    worker, paid = sleeper(DAY)
    await runtime.start(worker)
    await worker.run("go", run_id="r")
    assert await runtime.cancel("r")
    await clock.advance(2 * DAY)
    assert (paid, await runtime.store.list("due/")) == ([1], [])


async def test_timers_that_fall_due_together_are_resumed_a_hundred_at_a_time(clock):
    running, most, release = set(), [], anyio.Event()

    @agent()
    async def worker(ctx):
        await ctx.sleep(DAY)
        running.add(ctx.run_id)
        most.append(len(running))
        await release.wait()
        running.remove(ctx.run_id)

    async with Runtime() as runtime:
        await runtime.start(worker)
        for _ in range(250):
            await worker.run("go")
        await clock.advance(2 * DAY, wait=False)
        while len(running) < 100:
            await anyio.sleep(0.01)
        await anyio.wait_all_tasks_blocked()
        release.set()
        await runtime.idle()
    assert (len(most), max(most)) == (250, 100)


async def test_runs_of_an_absent_agent_do_not_hold_up_others(shared_store, clock):
    absent = agent("absent")(lambda ctx: ctx.sleep(DAY))
    async with Runtime(store=shared_store) as runtime:
        await runtime.start(absent)
        for _ in range(5):
            await absent.run("go")
    async with Runtime(store=shared_store) as runtime:
        worker, paid = sleeper(2 * DAY)
        await runtime.start(worker)
        await worker.run("go")
        await clock.advance(3 * DAY)
        assert paid == [1, 2]
        await runtime.start(absent)
        await runtime.idle()
        assert {run.status for run in await runtime.runs()} == {"completed"}


@jumping_clock
async def test_a_run_pauses_although_each_turn_of_the_event_loop_is_slow():
    async def keep_the_loop_busy():
        while True:
            trio.lowlevel.current_clock().jump(0.05)
            await anyio.lowlevel.checkpoint()

    async with Runtime() as runtime, anyio.create_task_group() as tasks:
        await runtime.start(worker := sleeper(DAY)[0])
        tasks.start_soon(keep_the_loop_busy)
        result = await worker.run("go")
        tasks.cancel_scope.cancel()
    assert result.status == "paused"
