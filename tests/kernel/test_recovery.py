"""Open runs go on after a restart, each independently, and closing a runtime never ends one."""

from contextlib import suppress
from itertools import count

import anyio
import pytest

from agentkit import AgentStopped, Context, MemoryStore, Runtime, StoreError, tool
from tests.doubles import Gauge, SlowStore, two_runtimes
from tests.outages import Unsteady, at_each_store_call, see_through
from tests.support import agent, bank, jumping_clock


def payer(pay):
    @agent()
    async def worker(ctx):
        return await ctx.call_tool(pay, {"cents": 5})

    return worker


def slow_bank(**options):
    """Like `bank`, for a payment that needs approval and takes a second. It has a gauge too."""
    paid, gauge = [], Gauge()

    @tool(approval=True, **options)
    async def pay(cents: int) -> None:
        with gauge:
            await anyio.sleep(1)
        paid.append(cents)

    return pay, paid, gauge


async def leave_approved_runs(store, pay, runs):
    async with Runtime(store=store) as runtime:
        await runtime.start(worker := payer(pay))
        for number in range(runs):
            paused = await worker.run("go", run_id=f"run-{number}")
            await runtime.approve(paused.pending[0].id)


@jumping_clock
async def test_recover_resumes_a_hundred_runs_at_a_time():
    store, (pay, paid, gauge) = MemoryStore(), slow_bank()
    await leave_approved_runs(store, pay, 130)
    async with Runtime(store=store) as runtime:
        await runtime.start(payer(pay))
        results = await runtime.recover()
    assert ([result.ok for result in results], len(paid), gauge.peak) == ([True] * 130, 130, 100)


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_a_store_error_during_recover_stops_at_most_one_run(landing):
    async def story(store):
        pay, paid, _ = slow_bank(idempotent=True)
        await leave_approved_runs(store, pay, 3)
        async with Runtime(store=store) as runtime:
            await runtime.start(payer(pay))
            store.armed = True
            try:
                results = await runtime.recover()
            except StoreError:
                assert paid == []
            else:
                assert sum(result.ok for result in results) >= 2
            store.armed = False
            await runtime.recover()
            assert [run.status for run in await runtime.runs()] == ["completed"] * 3

    await at_each_store_call(story, landing=landing)


@jumping_clock
async def test_cancelling_recover_leaves_its_runs_open():
    store, (pay, paid, gauge) = MemoryStore(), slow_bank(idempotent=True)
    await leave_approved_runs(store, pay, 105)
    async with Runtime(store=store) as runtime:
        await runtime.start(payer(pay))
        with anyio.move_on_after(0.5):
            await runtime.recover()
        await anyio.sleep(5)
        assert (gauge.peak, paid) == (100, [])
        assert [result.ok for result in await runtime.recover()] == [True] * 105
    assert len(paid) == 105


@jumping_clock
@pytest.mark.parametrize("remote", [False, True], ids=["local", "through the bus"])
@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_a_runtime_that_ends_at_any_store_call_of_a_resume_leaves_the_run_open(remote, how):
    async def start(runtime, pay):
        worker = payer(pay)

        @agent("front")
        async def front(ctx):
            target = ctx.runtime.remote("worker") if remote else worker
            return (await ctx.delegate(target, "go")).unwrap()

        await runtime.start(worker, front)
        return front

    async def resume(runtime, then):
        with suppress(AgentStopped):
            await runtime.resume("run")
        then()

    async def story(calls):
        store, (pay, paid), time_to_end = SlowStore(), bank(approval=True), anyio.Event()
        async with anyio.create_task_group() as requests:
            with anyio.CancelScope() as scope:
                async with Runtime(store=store) as runtime:
                    paused = await (await start(runtime, pay)).run("go", run_id="run")
                    await runtime.approve(paused.pending[0].id)
                    last = store.calls + calls
                    store.on_call = lambda: store.calls == last and time_to_end.set()
                    requests.start_soon(resume, runtime, time_to_end.set)
                    await time_to_end.wait()
                    was_interrupted = store.calls >= last
                    if how == "cancel":
                        scope.cancel()
                        await anyio.sleep_forever()
        async with Runtime(store=store) as runtime:
            await start(runtime, pay)
            result = await see_through(runtime, lambda: runtime.resume("run"), paid)
            assert (calls, result.error, result.output, paid) == (calls, None, "paid 5", [5])
            assert {run.status for run in await runtime.runs()} == {"completed"}
        return was_interrupted

    for calls in count(1):
        if not await story(calls):
            break
    assert calls > 4


async def test_cancelling_the_scope_around_a_runtime_leaves_its_background_runs_open():
    store, working, suspending = MemoryStore(), anyio.Event(), []

    @agent()
    async def worker(ctx):
        if not working.is_set():
            try:
                working.set()
                await anyio.sleep_forever()
            finally:
                suspending.append(ctx.suspending)
        return "done"

    with anyio.CancelScope() as scope:
        async with Runtime(store=store) as runtime:
            await runtime.start(worker)
            handle = runtime.submit(worker, "go")
            await working.wait()
            scope.cancel()
            await anyio.sleep_forever()
    assert (scope.cancelled_caught, suspending, await store.list("lease/")) == (True, [True], [])
    assert isinstance((await handle.result()).error, AgentStopped)
    async with Runtime(store=store) as runtime:
        await runtime.start(worker)
        assert [result.output for result in await runtime.recover()] == ["done"]


async def leave_paused_run(store, pay, *, auto_resume=True):
    async with Runtime(store=store) as runtime:
        await runtime.start(worker := payer(pay))
        handle = runtime.submit(worker, "go", run_id="run", auto_resume=auto_resume)
        return (await handle.result()).pending[0].id


@jumping_clock
@pytest.mark.parametrize("auto_resume", [True, False])
@pytest.mark.parametrize("when", ["before the start", "after the start"])
@pytest.mark.parametrize("where", ["here", "elsewhere"])
async def test_auto_resume_survives_a_restart(auto_resume, when, where):
    store, (pay, paid) = MemoryStore(), bank(approval=True)
    item = await leave_paused_run(store, pay, auto_resume=auto_resume)
    async with Runtime(store=store) as runtime, Runtime(store=store) as other:
        if when == "after the start":
            await runtime.start(payer(pay))
        await (runtime if where == "here" else other).approve(item)
        if when == "before the start":
            await runtime.start(payer(pay))
        await anyio.sleep(5)
        status = (await runtime.inspect("run")).status
    assert (status, paid) == (("completed", [5]) if auto_resume else ("paused", []))


@jumping_clock
async def test_two_runtimes_that_both_resume_automatically_pay_once():
    store, (pay, paid, _) = MemoryStore(), slow_bank()
    item = await leave_paused_run(store, pay)
    async with Runtime(store=SlowStore(store)) as one, Runtime(store=SlowStore(store)) as two:
        await one.start(payer(pay))
        await two.start(payer(pay))
        await Runtime(store=store).approve(item)
        await anyio.sleep(5)
        assert ((await one.inspect("run")).status, paid) == ("completed", [5])


@jumping_clock
async def test_auto_resume_goes_on_after_an_outage_at_the_time_of_the_answer():
    store, (pay, paid) = MemoryStore(), bank(approval=True)
    item, link = await leave_paused_run(store, pay), Unsteady(store)
    async with Runtime(store=link) as runtime, Runtime(store=store) as other:
        await runtime.start(payer(pay))
        link.down = True
        await other.approve(item)
        await anyio.sleep(5)
        link.down = False
        await anyio.sleep(5)
    assert paid == [5]


async def leave_run_of_a_dead_process(store, pay):
    """Leave a running run whose lease is still stored, because its process lost the store."""
    async with Runtime(store=(lost := Unsteady(store))) as runtime:
        await runtime.start(worker := payer(pay))
        await runtime.submit(worker, "go", run_id="r")
        await anyio.sleep(0.5)
        lost.down = True


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_a_store_error_while_taking_over_from_a_dead_process_loses_no_run(landing):
    async def story(store):
        paid = {}

        @tool(idempotent=True)
        async def pay(cents: int, ctx: Context) -> None:
            await anyio.sleep(1)
            paid[ctx.idempotency_key] = cents

        await leave_run_of_a_dead_process(store, pay)
        assert await store.list("lease/run/")
        async with Runtime(store=store) as runtime:
            await runtime.start(payer(pay))
            store.armed = True
            with suppress(StoreError):
                await runtime.recover()
            store.armed = False
            await runtime.recover()
            assert (await runtime.inspect("r")).status == "completed"
        assert [*paid.values()] == [5]

    await at_each_store_call(story, landing=landing)


@jumping_clock
@pytest.mark.parametrize("tidy", ["recover", "prune"])
async def test_a_cancellation_that_the_store_cut_short_is_finished_for_the_child_too(tidy):
    async def story(store):
        pay, _ = bank(approval=True)
        async with Runtime(store=store) as runtime:
            await runtime.start(payer(pay))
            await runtime.remote("worker").run("go", run_id="r")
        async with Runtime(store=store) as runtime:
            store.armed = True
            with suppress(StoreError):
                await runtime.cancel("r")
            store.armed = False
        async with Runtime(store=store) as runtime:
            if (await runtime.inspect("r")).status != "cancelled":
                return
            await (runtime.recover() if tidy == "recover" else runtime.prune(older_than=0))
            assert {run.status for run in await runtime.runs()} <= {"cancelled"}
            assert await runtime.pending() == []

    await at_each_store_call(story, landing=True)


@jumping_clock
async def test_a_paused_call_of_a_remote_agent_goes_on_when_its_signal_comes():
    @agent()
    async def worker(ctx):
        return await ctx.wait_for_signal("go")

    async with two_runtimes() as (near, far):
        await far.start(worker)
        paused = await near.remote("worker").run("go")
        await far.signal(paused.run_id, "go", "done")
        with anyio.fail_after(60):
            assert (await near.wait(paused.run_id)).output == "done"
