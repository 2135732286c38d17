"""Signals are buffered in order, consumed once, and never lost to a pause."""

from datetime import timedelta

import anyio
import pytest
from pydantic import BaseModel

from agentkit import (
    DataError,
    InvalidOutput,
    MemoryBus,
    MemoryStore,
    NotFound,
    Runtime,
    SignalTimeout,
    UsageError,
)
from tests.outages import Unsteady
from tests.support import agent

DAY = timedelta(days=1)


def listener(count=1, name="listener", **options):
    @agent(name)
    async def worker(ctx):
        return [await ctx.wait_for_signal("news", **options) for _ in range(count)]

    return worker


async def test_a_signal_wakes_a_paused_run(runtime):
    await runtime.start(worker := listener())
    paused = await worker.run("go", run_id="r")
    assert [(wait.kind, wait.name, wait.until) for wait in paused.waiting_for] == [
        ("signal", "news", None)
    ]
    await runtime.signal("r", "other", 0)
    await runtime.signal("r", "news", {"by": "van"})
    await runtime.idle()
    info = await runtime.inspect("r")
    assert (info.status, info.result.output) == ("completed", [{"by": "van"}])
    assert [(s["name"], s["consumed"]) for s in info.signals] == [("other", False), ("news", True)]


async def test_signals_are_buffered_in_order_and_a_repeated_key_is_ignored(runtime, clock):
    @agent()
    async def worker(ctx):
        await ctx.sleep(DAY)
        return [await ctx.wait_for_signal("news") for _ in range(3)]

    await runtime.start(worker)
    await worker.run("go", run_id="r")
    for payload, key in [(1, "a"), (2, None), (9, "a")]:
        await runtime.signal("r", "news", payload, key=key)
    await clock.advance(DAY)
    await runtime.signal("r", "news", 9, key="a")
    await runtime.signal("r", "news", 3, key="b")
    assert (await runtime.wait("r")).output == [1, 2, 3]


async def test_parallel_waits_each_get_a_signal_of_their_own(runtime):
    @agent()
    async def worker(ctx):
        return sorted(await ctx.gather(*[lambda inner: inner.wait_for_signal("news")] * 4))

    await runtime.start(worker)
    await worker.run("go", run_id="r")
    async with anyio.create_task_group() as tasks:
        for number in range(4):
            tasks.start_soon(runtime.signal, "r", "news", number)
    assert (await runtime.wait("r")).output == [0, 1, 2, 3]


@pytest.mark.parametrize("days_until_signal", [1, 4])
async def test_the_deadline_decides_however_late_the_run_resumes(
    shared_store, clock, days_until_signal
):
    @agent()
    async def worker(ctx):
        try:
            return await ctx.wait_for_signal("news", timeout=3 * DAY)
        except SignalTimeout:
            return ["late", await ctx.wait_for_signal("news", timeout=0)]

    async with Runtime(store=shared_store) as runtime:
        await runtime.start(worker)
        await worker.run("go", run_id="r")
    async with Runtime(store=shared_store) as runtime:
        await clock.advance(days_until_signal * DAY)
        await runtime.signal("r", "news", "parcel")
        await clock.advance(10 * DAY)
        await runtime.start(worker)
        output = (await runtime.wait("r")).output
    assert output == ("parcel" if days_until_signal == 1 else ["late", "parcel"])


async def test_a_signal_that_arrives_while_the_run_is_pausing_wakes_it():
    store = Unsteady(MemoryStore())
    async with Runtime(store=store) as runtime, Runtime(store=store.store) as sender:

        @agent()
        async def worker(ctx):
            if not ctx.replaying:
                store.before("commit", "runs-by/waiting_for", lambda: sender.signal("r", "news", 1))
            return await ctx.wait_for_signal("news")

        await runtime.start(worker)
        assert (await worker.run("go", run_id="r")).status == "paused"
        await runtime.idle()
        assert (await runtime.inspect("r")).result.output == 1


async def test_a_signal_ends_a_wait_in_place_while_another_branch_works(runtime):
    got = anyio.Event()

    async def listen(ctx):
        await ctx.wait_for_signal("news")
        got.set()

    @agent()
    async def worker(ctx):
        await ctx.gather(listen, lambda inner: inner.step("work", got.wait))

    await runtime.start(worker)
    handle = await runtime.submit(worker, "go")
    await anyio.sleep(0.05)
    await runtime.signal(handle.run_id, "news")
    assert (await handle.result()).ok


@pytest.mark.parametrize("where", ["same runtime", "same store", "another store"])
async def test_timers_and_signals_reach_a_child_two_hops_away(shared_store, clock, where):
    @agent("far")
    async def far(ctx):
        await ctx.sleep(1)
        await ctx.sleep(DAY)
        first = await ctx.wait_for_signal("news", timeout=DAY)
        try:
            await ctx.wait_for_signal("news", timeout=DAY)
        except SignalTimeout:
            return [first, await ctx.wait_for_signal("news")]

    middle = agent("middle")(lambda ctx: ctx.delegate(ctx.runtime.remote("far"), "go"))
    root = agent("root")(lambda ctx: ctx.delegate(ctx.runtime.remote("middle"), "go"))
    bus, other_store = MemoryBus(), shared_store if where == "same store" else MemoryStore()
    async with (
        Runtime(store=shared_store, bus=bus) as here,
        Runtime(store=other_store, bus=bus) as there,
    ):
        await (here if where == "same runtime" else there).start(far, middle)
        await here.start(root)
        assert [wait.kind for wait in (await root.run("go", run_id="r")).waiting_for] == ["timer"]
        await here.signal("r", "news", "early")
        await clock.advance(3 * DAY)
        [wait] = (await here.inspect("r")).waiting_for
        assert (wait.kind, wait.until) == ("signal", None)
        await here.signal("r", "news", "late")
        assert (await here.wait("r")).output == ["early", "late"]


async def test_a_question_of_a_child_stays_open_while_its_timer_ends(runtime, clock):
    @agent("child")
    async def child(ctx):
        return await ctx.gather(lambda c: c.sleep(1), lambda c: c.ask("Go on?"))

    await runtime.start(child)
    [item] = (await runtime.remote("child").run("go", run_id="r")).pending
    assert [each.id for each in await runtime.pending()] == [item.id]
    await runtime.approve(item.id)
    assert (await runtime.wait("r")).ok


async def test_cancelling_a_paused_child_lets_its_root_go_on(runtime):
    root = agent("root")(lambda ctx: ctx.delegate(ctx.runtime.remote("listener"), "go"))
    await runtime.start(listener(), root)
    await root.run("go", run_id="r")
    await runtime.cancel((await runtime.runs(agent="listener"))[0].run_id)
    await runtime.idle()
    assert (await runtime.inspect("r")).status in ("failed", "cancelled")


class Receipt(BaseModel):
    by: str


async def test_a_payload_is_converted_and_lowers_trust(runtime):
    @agent()
    async def worker(ctx):
        return (await ctx.wait_for_signal("news", output_type=Receipt)).by

    await runtime.start(worker)
    await worker.run("go", run_id="r")
    await runtime.signal("r", "news", Receipt(by="van"), trust="untrusted")
    result = await runtime.wait("r")
    assert (result.output, result.trust) == ("van", "untrusted")


async def test_a_payload_that_does_not_fit_raises_in_the_run_and_stays_visible(runtime):
    await runtime.start(worker := listener(output_type=Receipt))
    await worker.run("go", run_id="r")
    await runtime.signal("r", "news", {"name": "van"})
    error = (await runtime.wait("r")).error
    assert isinstance(error, InvalidOutput)
    assert "signal 'news'" in str(error) and "by: Field required" in str(error)
    assert (await runtime.inspect("r")).signals[0]["payload"] == {"name": "van"}


async def test_bad_signals_are_refused_to_their_sender():
    async with Runtime() as runtime:
        await runtime.start(worker := listener())
        await worker.run("go", run_id="r")
        with pytest.raises(NotFound):
            await runtime.signal("unknown", "news")
        with pytest.raises(DataError, match="JSON"):
            await runtime.signal("r", "news", object())
        with pytest.raises(DataError, match="at most 1,048,576 bytes"):
            await runtime.signal("r", "news", "x" * 2**20)
        with pytest.raises(UsageError, match="name"):
            await runtime.signal("r", "")
        for trust in ("high", None):
            with pytest.raises(UsageError, match="trust"):
                await runtime.signal("r", "news", trust=trust)
        for _ in range(1000):
            await runtime.signal("r", "other")
        with pytest.raises(DataError, match="1,000 signals"):
            await runtime.signal("r", "other")
        await runtime.cancel("r")
        with pytest.raises(NotFound, match="has ended"):
            await runtime.signal("r", "news")


async def test_pruning_deletes_signals_and_a_new_run_with_the_id_gets_none(runtime):
    await runtime.start(worker := listener())
    await worker.run("go", run_id="r")
    await runtime.signal("r", "other", 1, key="k")
    await runtime.signal("r", "news", 1, key="j")
    await runtime.wait("r")
    await runtime.prune(older_than=0)
    keys = [entry.key for entry in await runtime.store.list("")]
    assert [key for key in keys if not key.startswith(("alive/", "meta/"))] == []
    assert (await worker.run("go", run_id="r")).status == "paused"
    await runtime.signal("r", "news", 2, key="j")
    assert (await runtime.wait("r")).output == [2]
