"""A net whose coordinator loses its name, its bus or its store."""

from contextlib import asynccontextmanager

import anyio
import pytest

from agentkit import (
    BusError,
    FunctionAgent,
    MemoryBus,
    MemoryStore,
    NotFound,
    RunCancelled,
    Runtime,
    StoreError,
)
from agentkit_contractnet import Coordinator, NoWorker, Worker
from tests.contractnet.crew import inform, worker
from tests.outages import Unsteady, at_each_store_call, revoke, see_through
from tests.support import agent, bank, jumping_clock


def slow_bid(price):
    async def bid(task):
        await anyio.sleep(5)
        return price

    return bid


@asynccontextmanager
async def two_coordinators(*crew, **options):
    """The leader and its standby, each on a runtime of its own."""
    shared = {"store": MemoryStore(), "bus": MemoryBus()}
    async with Runtime(**shared) as one, Runtime(**shared) as two, Runtime(**shared) as yard:
        await one.start(leader := Coordinator("pool", **options))
        await two.start(standby := Coordinator("pool", **options))
        await yard.start(*crew)
        yield leader, standby


async def depose(leader, standby):
    await revoke(leader.runtime.store, "name/pool")
    while standby.state != "running":
        await anyio.sleep(0.1)


@jumping_clock
async def test_a_coordinator_that_loses_its_name_in_an_auction_hands_its_tasks_on():
    log = []
    async with two_coordinators(worker("van", bid=slow_bid(1), log=log)) as (leader, standby):
        handles = [leader.runtime.submit(leader, prompt) for prompt in ("bidding", "waiting")]
        await anyio.sleep(0.5)
        await depose(leader, standby)
        results = [await handle.result() for handle in handles]
        assert [result.unwrap() for result in results] == ["van: bidding", "van: waiting"]
        assert (log, leader.state, standby.workers) == (["van"] * 2, "standby", ["van"])
        assert await leader.runtime.store.get("worker/pool/van") is not None


@jumping_clock
async def test_a_standby_that_is_asked_to_retry_a_run_says_where_to_do_that():
    async with two_coordinators(worker("van", fails=True), attempts=1) as (leader, standby):
        failed = await leader.run("go")
        with pytest.raises(NotFound, match="only stands by here"):
            await standby.runtime.retry(failed.run_id)


@jumping_clock
async def test_a_standby_keeps_a_task_that_arrives_while_no_instance_leads():
    log = []
    async with two_coordinators(worker("van", takes=5, log=log)) as (leader, standby):
        leader.runtime.submit(leader, "first")
        await anyio.sleep(1)
        leader.runtime.start_soon(lambda: leader.runtime.stop(leader, drain=True))
        await anyio.sleep(1)
        assert (leader.state, standby.state) == ("draining", "standby")
        assert ((await standby.run("second")).unwrap(), log) == ("van: second", ["van"] * 2)


@jumping_clock
async def test_a_standby_keeps_a_task_whose_leader_closes_during_the_auction():
    log, shared = [], {"store": MemoryStore(), "bus": MemoryBus()}
    async with Runtime(**shared) as staying:
        async with Runtime(**shared) as closing:
            await closing.start(Coordinator("pool"))
            van = worker("van", bid=slow_bid(1), log=log)
            await staying.start(standby := Coordinator("pool"), van)
            handle = staying.submit(standby, "go")
            await anyio.sleep(1)
        assert ((await handle.result()).unwrap(), log) == ("van: go", ["van"])


@jumping_clock
async def test_a_streamed_task_that_is_handed_on_is_done_once_and_has_its_result():
    log = []
    async with two_coordinators(worker("van", bid=slow_bid(1), log=log)) as (leader, standby):
        await leader.runtime.bus.publish("pool.tasks", inform("shop", {"task.17": "a parcel"}))
        await anyio.sleep(0.5)
        await depose(leader, standby)
        await anyio.sleep(100)
        assert (standby.results["17"].unwrap(), log) == ("van: a parcel", ["van"])
        assert standby.complete


@jumping_clock
@pytest.mark.parametrize(
    ("names", "attempts", "tried", "said"),
    [("az", 3, "az", "z: go"), ("a", 3, "aaa", "a broke down"), ("abz", 2, "ab", "b broke down")],
)
async def test_a_task_that_is_handed_on_keeps_its_failed_attempts(names, attempts, tried, said):
    log = []
    crew = [worker(name, ord(name), takes=5, fails=name != "z", log=log) for name in names]
    async with two_coordinators(*crew, attempts=attempts) as (leader, standby):
        handle = leader.runtime.submit(leader, "go")
        await anyio.sleep(0.5)
        await depose(leader, standby)
        result = await handle.result()
        assert ("".join(log), str(result.error or result.output)) == (tried, said)


@jumping_clock
async def test_a_task_that_was_handed_on_and_paused_resumes_with_the_same_award():
    pay, paid = bank(approval=True)

    async def work(ctx):
        return await ctx.call_tool("pay", {"cents": 5})

    van = Worker(FunctionAgent(work, tools=[pay]), net="pool", bid=slow_bid(1))
    async with two_coordinators(van) as (leader, standby):
        handle = leader.runtime.submit(leader, "go")
        await anyio.sleep(0.5)
        await depose(leader, standby)
        [item] = (await handle.result()).pending
        await standby.runtime.approve(item.id)
        assert ((await standby.runtime.resume(handle.run_id)).unwrap(), paid) == ("paid 5", [5])


@jumping_clock
async def test_a_coordinator_that_gets_its_name_back_holds_the_auction_again():
    async with Runtime(store=(store := MemoryStore())) as runtime:
        await runtime.start(pool := Coordinator("pool"), worker("van", bid=slow_bid(1)))
        handle = runtime.submit(pool, "go")
        await anyio.sleep(0.5)
        await revoke(store, "name/pool")
        assert ((await handle.result()).unwrap(), len(await runtime.runs(agent="pool"))) == (
            "van: go",
            1,
        )


@jumping_clock
async def test_stopping_the_coordinator_in_another_agents_auction_buries_no_worker():
    @agent("boss", timeout=None)
    async def boss(ctx):
        return await ctx.delegate(pool, "go")

    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), worker("van", bid=slow_bid(1)))
        handle = runtime.submit(boss, "go")
        await anyio.sleep(0.5)
        await runtime.stop(pool)
        error = (await handle.result()).error
        assert (type(error), "not started" in str(error)) == (NoWorker, True)
        assert await runtime.store.get("worker/pool/van") is not None


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_a_task_has_its_effect_once(landing):
    async def story(store):
        pay, paid = bank(approval=True)

        async def work(ctx):
            return await ctx.call_tool("pay", {"cents": 5})

        crew = [Worker(FunctionAgent(work, name=n, tools=[pay]), net="pool") for n in "ab"]
        async with Runtime(store=store) as runtime:
            await runtime.start(pool := Coordinator("pool"), *crew)
            store.armed = True
            result = await see_through(runtime, lambda: pool.run("go", run_id="r"), paid)
            store.armed = False
            assert (result.error, result.output, paid) == (None, "paid 5", [5])
            assert pool.complete

    await at_each_store_call(story, landing=landing)


@jumping_clock
async def test_a_streamed_task_outlasts_an_outage_of_the_store():
    store = Unsteady(MemoryStore())
    async with Runtime(store=store) as runtime:
        await runtime.start(pool := Coordinator("pool"), worker("van", takes=2))
        await runtime.bus.publish("pool.tasks", inform("shop", {"task.17": "a parcel"}))
        await anyio.sleep(1)
        store.down = True
        await anyio.sleep(4)
        assert (pool.complete, dict(pool.results)) == (False, {})
        store.down = False
        await runtime.idle()
        assert (pool.complete, pool.results["17"].output) == (True, "van: a parcel")


@jumping_clock
async def test_announcements_that_the_bus_loses_are_made_again_and_a_lost_result_is_kept():
    class Lossy(MemoryBus):
        away = False

        async def publish(self, topic, message):
            if self.away or topic == "pool.results":
                raise BusError("The bus is away.")
            await super().publish(topic, message)

    async with Runtime(bus=(bus := Lossy())) as runtime:
        await runtime.start(pool := Coordinator("pool"), worker("van"))
        bus.away = True
        await bus.send("pool", inform("shop", {"task.17": "a parcel"}))
        await anyio.sleep(5)
        bus.away = False
        await runtime.idle()
        assert (pool.results["17"].output, pool.workers) == ("van: a parcel", ["van"])


async def test_cancelling_a_paused_streamed_task_publishes_its_failure(runtime):
    async def work(ctx):
        await ctx.ask("Go on?")

    await runtime.start(pool := Coordinator("pool"), Worker(FunctionAgent(work), net="pool"))
    async with runtime.bus.subscribe("pool.results") as results:
        await runtime.bus.publish("pool.tasks", inform("shop", {"task.17": "a parcel"}))
        await runtime.idle()
        assert not pool.complete and await runtime.cancel("pool/17")
        message = await results.receive()
    assert (message.performative, [*message.content]) == ("failure", ["result.17"])
    assert (type(pool.results["17"].error), pool.complete) == (RunCancelled, True)


async def test_a_bid_or_a_callback_that_raises_fails_no_task(runtime):
    async def broken(*_):
        raise KeyError("price")

    pool = Coordinator("pool", bid_window=60, on_task_assigned=broken)
    await runtime.start(pool, worker("cheap", bid=broken), worker("dear", 9))
    assert (await pool.run("go")).unwrap() == "dear: go"


async def test_map_gives_the_results_so_far_and_then_the_error_of_its_source(runtime):
    def tasks():
        yield "one"
        raise KeyError("two")

    await runtime.start(pool := Coordinator("pool"), worker("van"))
    async with pool.map(tasks()) as results:
        assert (await anext(results)).output == "van: one"
        with pytest.raises(KeyError, match="two"):
            await anext(results)
        assert [result async for result in results] == []


@jumping_clock
async def test_a_streamed_task_whose_agent_fails_with_a_store_error_of_its_own_ends():
    @agent()
    async def far(ctx):
        raise StoreError("The agent's own store is away.")

    async with Runtime(store=MemoryStore()) as runtime:
        await runtime.start(pool := Coordinator("pool"), Worker(far, net="pool"))
        await runtime.bus.publish("pool.tasks", inform("shop", {"task.17": "a parcel"}))
        await anyio.sleep(200)
        assert pool.complete


@jumping_clock
async def test_a_drain_finishes_the_tasks_that_were_delegated_to_the_pool():
    @agent()
    async def van(ctx):
        await anyio.sleep(10)
        return "done"

    @agent()
    async def boss(ctx):
        return await ctx.delegate(pool, "a parcel")

    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), Worker(van, net="pool", concurrency=1))
        handles = [runtime.submit(boss, "go") for _ in range(2)]
        await anyio.sleep(1)
        await runtime.stop(pool, drain=True)
        assert [(await handle.result()).output for handle in handles] == ["done", "done"]
