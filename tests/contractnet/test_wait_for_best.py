"""With `wait_for_best`, busy workers bid too, and a task waits for its winner."""

import anyio
import pytest

from agentkit import FunctionAgent, MemoryStore, Runtime, RunTimeout, UsageError
from agentkit_contractnet import Coordinator, Worker
from tests.contractnet.crew import all_results, worker
from tests.support import bank, jumping_clock

pytestmark = pytest.mark.parametrize("max_bidders", [None, 2])


@pytest.fixture
def pool(max_bidders):
    return Coordinator("pool", wait_for_best=True, max_bidders=max_bidders, attempts=1)


async def submit_in_turn(runtime, pool, prompts):
    handles = []
    for prompt in prompts:
        handles.append(runtime.submit(pool, prompt))
        await anyio.sleep(1)
    return handles


@jumping_clock
async def test_tasks_wait_in_order_for_the_best_worker_whose_timeout_does_not_run(pool):
    async with Runtime() as runtime:
        await runtime.start(pool, worker("best", 1, takes=50, timeout=55), worker("idle", 2))
        results = [await each.result() for each in await submit_in_turn(runtime, pool, "abc")]
    assert [(each.output, each.duration) for each in results] == [
        ("best: a", 50),
        ("best: b", 99),
        ("best: c", 148),
    ]


@jumping_clock
async def test_a_burst_keeps_to_the_winners_concurrency(pool):
    async with Runtime() as runtime:
        await runtime.start(pool, worker("best", 1, takes=1, concurrency=3), worker("idle", 2))
        results = await all_results(pool, ["go"] * 60)
    assert {each.agent for each in results} == {"best"}
    assert max(each.duration for each in results) == 20


@jumping_clock
async def test_a_bids_load_counts_the_tasks_that_wait(max_bidders):
    def soonest(task, bids):
        return min(bids, key=lambda bid: bid.value * (bid.load + 1))

    pool = Coordinator("pool", wait_for_best=True, max_bidders=max_bidders, allocation=soonest)
    async with Runtime() as runtime:
        await runtime.start(pool, worker("quick", 10, takes=10), worker("slow", 35, takes=35))
        results = await all_results(pool, ["go"] * 5)
    assert sorted(each.agent for each in results) == ["quick"] * 4 + ["slow"]


@jumping_clock
async def test_a_task_that_times_out_while_it_waits_never_starts(pool):
    log = []
    async with Runtime() as runtime:
        await runtime.start(pool, best := worker("best", takes=10, log=log))
        await submit_in_turn(runtime, pool, "a")
        assert type((await pool.run("hasty", timeout=2)).error) is RunTimeout
        assert ((await pool.run("c")).duration, len(log), best.claimed) == (17, 2, [])


@jumping_clock
@pytest.mark.parametrize("drain", [False, True])
async def test_waiting_tasks_are_auctioned_again_if_their_winner_leaves(pool, drain):
    async with Runtime() as runtime:
        await runtime.start(pool, best := worker("best", 1, takes=10), worker("other", 2))
        handles = await submit_in_turn(runtime, pool, "abc")
        await runtime.stop(best, drain=drain)
        agents = [(await each.result()).agent for each in handles]
    assert agents == ["best" if drain else "other", "other", "other"]


async def test_a_run_pauses_while_its_other_task_waits_and_both_keep_their_awards(runtime, pool):
    pay, paid = bank(approval=True)

    async def work(ctx):
        return await ctx.call_tool(pay, {"cents": 5})

    async def both(ctx):
        results = await ctx.gather(*[lambda branch: branch.delegate(pool, "go")] * 2)
        return [result.agent for result in results]

    top = FunctionAgent(both)
    await runtime.start(pool, top, Worker(FunctionAgent(work), net="pool"))
    result = await top.run("go")
    while result.status == "paused":
        await runtime.approve(result.pending[0].id)
        result = await runtime.resume(result.run_id)
    assert (result.output, paid) == (["work", "work"], [5, 5])


@jumping_clock
async def test_a_waiting_task_keeps_its_award_through_a_restart(pool):
    store = MemoryStore()
    async with Runtime(store=store) as runtime:
        await runtime.start(pool, worker("best", 1, takes=10))
        first, second = await submit_in_turn(runtime, pool, "ab")
    async with Runtime(store=store) as runtime:
        await runtime.start(worker("best", 1, takes=10), worker("cheaper", 0), pool.clone())
        results = [await runtime.resume(each.run_id) for each in (first, second)]
    assert [each.output for each in results] == ["best: a", "best: b"]


@jumping_clock
async def test_workers_that_ask_for_help_do_not_wait_for_each_other(max_bidders):
    pool = Coordinator("pool", wait_for_best=True, max_bidders=max_bidders and 3)

    async def work(prompt, ctx):
        await anyio.sleep(1)
        return prompt if prompt == "help" else (await ctx.delegate(pool, "help")).unwrap()

    def specialist(name):
        agent = FunctionAgent(work, name=name)
        return Worker(agent, net="pool", bid=lambda task: 0 if task.prompt == name else 1)

    async with Runtime() as runtime:
        await runtime.start(pool, specialist("a"), specialist("b"), worker("spare", 9))
        results = await all_results(pool, ["a", "b"], timeout=30)
    assert [each.error for each in results] == [None, None]


def test_it_is_not_a_duration(max_bidders):
    with pytest.raises(UsageError, match="wait_for_best must be True or False, but got 5"):
        Coordinator("pool", wait_for_best=5, max_bidders=max_bidders)
