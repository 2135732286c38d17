"""Queues limit how many runs go on at once, in all processes together."""

from collections import defaultdict
from datetime import timedelta
from types import SimpleNamespace

import anyio
import pytest

from agentkit import (
    FunctionAgent,
    MailboxFull,
    MemoryBus,
    MemoryStore,
    Queue,
    RunCancelled,
    Runtime,
    UsageError,
)
from agentkit.plugin import hookimpl
from tests.doubles import BusLink, SlowStore
from tests.support import agent, jumping_clock

DAY = timedelta(days=1)
ONE = Queue("orders", concurrency=1)


class Shop:
    """Makes agents whose runs go on until the test finishes them, by the name in their prompt."""

    def __init__(self):
        self.begun, self.running, self.most = [], set(), 0
        self.finished = defaultdict(anyio.Event)

    def agent(self, name="worker", seconds=None, **options):
        async def worker(task, ctx):
            if task.prompt.startswith("signal"):
                await ctx.wait_for_signal("go")
            self.begun.append(task.prompt)
            self.running.add(task.prompt)
            self.most = max(self.most, len(self.running))
            try:
                await (anyio.sleep(seconds) if seconds else self.finished[task.prompt].wait())
            finally:
                self.running.remove(task.prompt)
            return task.prompt

        return agent(name, **options)(worker)

    async def until_begun(self, name):
        while name not in self.begun:
            await anyio.sleep(0.005)


async def test_runs_begin_in_order_and_within_the_limit(runtime):
    shop, queue = Shop(), Queue("orders", concurrency=2)
    await runtime.start(worker := shop.agent())
    handles = [await runtime.submit(worker, name, queue=queue, run_id=name) for name in "abcde"]
    await shop.until_begun("a")
    await shop.until_begun("b")
    queued = await runtime.runs(status="queued")
    assert [(run.run_id, run.queue) for run in queued] == [(name, "orders") for name in "edc"]
    for finished, following in zip("abc", "cde", strict=True):
        shop.finished[finished].set()
        await shop.until_begun(following)
    shop.finished["d"].set()
    shop.finished["e"].set()
    assert [(await handle.result()).output for handle in handles] == [*"abcde"]
    assert (shop.begun[2:], shop.most, await runtime.store.list("place/")) == ([*"cde"], 2, [])


async def test_the_limit_holds_across_processes_and_a_submitter_follows_its_runs(shared_store):
    shop, queue = Shop(), Queue("orders", concurrency=3)
    async with (
        Runtime(store=shared_store) as web,
        Runtime(store=shared_store) as first,
        Runtime(store=shared_store) as second,
    ):
        never_run = Shop()
        handles = [await web.submit(never_run.agent(), str(n), queue=queue) for n in range(20)]
        await first.start(shop.agent(seconds=0.01))
        await second.start(shop.agent(seconds=0.01))
        assert [(await handle.result()).output for handle in handles] == [*map(str, range(20))]
    assert (len(shop.begun), never_run.begun) == (20, []) and shop.most <= 3


@jumping_clock
async def test_the_timeout_begins_when_the_run_does():
    async with Runtime() as runtime:
        await runtime.start(worker := Shop().agent(seconds=8, timeout=10))
        handles = [runtime.submit(worker, str(number), queue=ONE) for number in range(4)]
        assert [(await handle.result()).status for handle in handles] == ["completed"] * 4


@pytest.mark.parametrize("per", ["tenant_id", "user_id"])
async def test_one_backlog_does_not_delay_another(runtime, per):
    shop, queue = Shop(), Queue("orders", concurrency=1, per=per)
    await runtime.start(worker := shop.agent())
    for name in ("a1", "a2", "a3", "b1"):
        await runtime.submit(worker, name, queue=queue, **{per: name[0]})
    await shop.until_begun("b1")
    await shop.until_begun("a1")
    assert sorted(shop.begun) == ["a1", "b1"]


async def test_a_paused_run_gives_up_its_place_and_goes_first_when_it_wakes(runtime):
    shop = Shop()
    await runtime.start(worker := shop.agent())
    handles = [await runtime.submit(worker, n, queue=ONE, run_id=n) for n in ("signal", "a", "b")]
    assert (await handles[0].result()).status == "paused"
    await shop.until_begun("a")
    await runtime.signal("signal", "go")
    while (await runtime.inspect("signal")).status != "queued":
        await anyio.sleep(0.005)
    for name in ("a", "b", "signal"):
        shop.finished[name].set()
    await handles[2].result()
    assert (shop.begun, shop.most) == (["a", "signal", "b"], 1)


async def test_an_explicit_resume_waits_for_a_place(runtime):
    shop = Shop()

    @agent("asker")
    async def asker(ctx):
        await ctx.ask("Go on?")
        return [*shop.running]

    await runtime.start(asker, worker := shop.agent())
    [item] = (await runtime.submit(asker, "go", queue=ONE, run_id="r").result()).pending
    await runtime.submit(worker, "a", queue=ONE)
    await shop.until_begun("a")
    await runtime.approve(item.id)

    async def finish_once_queued():
        while (await runtime.inspect("r")).status != "queued":
            await anyio.sleep(0.005)
        shop.finished["a"].set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(finish_once_queued)
        assert (await runtime.resume("r")).output == []


@pytest.mark.parametrize("how", ["handle", "runtime", "another process"])
async def test_a_queued_run_that_is_cancelled_never_begins(shared_store, how):
    shop = Shop()
    async with Runtime(store=shared_store) as runtime, Runtime(store=shared_store) as other:
        await runtime.start(worker := shop.agent())
        _, _, third, last = [await runtime.submit(worker, name, queue=ONE) for name in "abcd"]
        if how == "handle":
            third.cancel()
        else:
            assert await (runtime if how == "runtime" else other).cancel(third.run_id)
        assert isinstance((await third.result()).error, RunCancelled)
        for name in "abcd":
            shop.finished[name].set()
        await last.result()
    assert shop.begun == [*"abd"]


async def test_a_restart_finishes_the_interrupted_run_and_then_the_backlog(shared_store):
    before, after = Shop(), Shop()
    async with Runtime(store=shared_store) as runtime:
        await runtime.start(worker := before.agent())
        for name in "abc":
            await runtime.submit(worker, name, queue=ONE, run_id=name)
        await before.until_begun("a")
    async with Runtime(store=shared_store) as runtime:
        await runtime.start(after.agent(seconds=0.001))
        while (await runtime.inspect("c")).status != "completed":
            await anyio.sleep(0.01)
    assert (after.begun, after.most) == ([*"abc"], 1)


@jumping_clock
async def test_agents_in_different_processes_take_turns_and_an_absent_one_is_passed_over():
    store, shop = MemoryStore(), Shop()
    agents = {name: shop.agent(name, seconds=1) for name in "xyz"}
    async with Runtime(store=store) as first, Runtime(store=store) as second:
        await first.start(agents["x"])
        await second.start(agents["y"])
        for name in ("x1", "y1", "x2", "z1", "y2", "x3"):
            await first.submit(agents[name[0]], name, queue=ONE)
        await anyio.sleep(30)
    assert shop.begun[:3] == ["x1", "y1", "x2"] and sorted(shop.begun[3:]) == ["x3", "y2"]


@jumping_clock
async def test_a_run_with_deps_stays_with_the_process_that_has_them():
    store = MemoryStore()

    def make():
        async def read_deps(ctx):
            return ctx.deps

        return agent()(read_deps)

    async with Runtime(store=store) as gone:
        await gone.submit(make(), "go", queue=ONE, deps="lost", run_id="orphan")
    async with Runtime(store=store, deps="other") as other, Runtime(store=store) as runtime:
        await other.start(make())
        await runtime.start(worker := make())
        handles = [await runtime.submit(worker, "go", queue=ONE, deps=n) for n in (1, 2, 3)]
        assert [(await handle.result()).output for handle in handles] == [1, 2, 3]
        assert (await runtime.inspect("orphan")).status == "queued"


@pytest.mark.parametrize(
    "options", [{"concurrency": 0}, {"concurrency": 1.5}, {"concurrency": 1, "per": "tenant"}]
)
def test_a_bad_queue_is_refused(options):
    with pytest.raises(UsageError, match="but got"):
        Queue("orders", **options)


@jumping_clock
@pytest.mark.parametrize("is_local", [True, False])
async def test_max_concurrent_leaves_tasks_in_the_mailbox_without_losing_their_callers(is_local):
    store, bus, shop, outputs = MemoryStore(), MemoryBus(), Shop(), []

    async def call(runtime, name):
        outputs.append((await runtime.remote("worker", lease=10).run(name)).unwrap())

    async with Runtime(store=store, bus=bus) as server, Runtime(store=store, bus=bus) as client:
        await server.start(shop.agent(seconds=25), max_concurrent=2)
        async with anyio.create_task_group() as tasks:
            for number in range(7):
                tasks.start_soon(call, server if is_local else client, str(number))
    assert (sorted(outputs), len(shop.begun), shop.most) == ([*"0123456"], 7, 2)


@jumping_clock
async def test_another_instance_takes_the_tasks_that_a_full_one_has_no_room_for():
    store, bus, shops = MemoryStore(), MemoryBus(), [Shop(), Shop()]
    async with Runtime(store=store, bus=bus) as first, Runtime(store=store, bus=bus) as second:
        await first.start(shops[0].agent(seconds=20), max_concurrent=1)
        await second.start(shops[1].agent(seconds=20), max_concurrent=3)
        async with Runtime(store=store, bus=bus) as client:
            for number in range(6):
                client.submit(client.remote("worker"), str(number))
            await anyio.sleep(10)
            assert [len(shop.running) for shop in shops] == [1, 3]


@jumping_clock
async def test_a_task_that_cannot_be_put_back_into_a_full_mailbox_is_not_lost():
    class FullWhenPuttingBack(BusLink):
        async def send(self, receiver, message):
            if receiver == "worker":
                raise MailboxFull("The mailbox is full.")
            await super().send(receiver, message)

    store, bus, shop = MemoryStore(), MemoryBus(), Shop()
    async with (
        Runtime(store=store, bus=FullWhenPuttingBack(bus)) as server,
        Runtime(store=store, bus=bus) as client,
    ):
        await server.start(shop.agent(seconds=3), max_concurrent=1)
        handles = [client.submit(client.remote("worker"), name) for name in "abc"]
        outputs = [(await handle.result()).output for handle in handles]
    assert (outputs, shop.most) == ([*"abc"], 1)


@jumping_clock
async def test_runtimes_that_race_to_submit_and_admit_the_same_runs_do_each_once():
    store, shop = MemoryStore(), Shop()
    async with Runtime(store=SlowStore(store)) as one, Runtime(store=SlowStore(store)) as two:
        handles = []
        for runtime in (one, two):
            await runtime.start(shop.agent(seconds=1))
        for name in "abcd":
            handles += [
                each.submit(each.agents[0], name, run_id=name, queue=ONE) for each in (one, two)
            ]
        outputs = [(await handle.result()).output for handle in handles]
    assert (outputs, sorted(shop.begun), shop.most) == ([*"aabbccdd"], [*"abcd"], 1)


async def test_a_run_of_a_queue_cannot_be_resumed_without_an_open_runtime():
    store = MemoryStore()

    def new_runtime():
        kinds = hookimpl(lambda: {"function": FunctionAgent})
        return Runtime(store=store, plugins=[SimpleNamespace(register_agent_types=kinds)])

    async def asker(ctx):
        await ctx.ask("Go on?")

    async with new_runtime() as runtime:
        await runtime.start(started := FunctionAgent(asker))
        handle = await runtime.submit(started, "go", run_id="r", queue=ONE)
        [item] = (await handle.result()).pending
    await (unopened := new_runtime()).approve(item.id)
    with pytest.raises(UsageError, match="belongs to a queue, which needs an open runtime"):
        await unopened.create("function", asker).run("go", run_id="r")
