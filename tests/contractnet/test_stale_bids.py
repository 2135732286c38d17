"""A bid that was made before its worker won another task does not win until it is renewed."""

from collections import Counter

import anyio
import pytest

from agentkit import FunctionAgent, MemoryBus, Runtime
from agentkit_contractnet import Coordinator, Worker
from tests.contractnet.crew import all_results, worker
from tests.doubles import SlowStore
from tests.support import jumping_clock


def rising(name, base, *, thinks=None):
    """A worker whose bid rises by 10 for each task that it has begun."""
    begun = []

    async def work(prompt):
        begun.append(prompt)
        await anyio.sleep(50)

    def bid(task):
        return base + 10 * len(begun)

    async def slow_bid(task):
        value = bid(task)
        await anyio.sleep(thinks)
        return value

    agent = FunctionAgent(work, name=name)
    return Worker(agent, net="pool", bid=bid if thinks is None else slow_bid, concurrency=12)


@jumping_clock
@pytest.mark.parametrize("thinks", [None, 0.1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_bidders": 3},
        {"wait_for_best": True},
        {"allocation": lambda task, bids: min(bids, key=lambda bid: bid.value)},
    ],
    ids=["default", "max_bidders", "wait_for_best", "function"],
)
async def test_a_burst_is_shared_by_workers_whose_bids_rise(options, thinks):
    shared = {"store": SlowStore(), "bus": MemoryBus()}
    async with Runtime(**shared) as near, Runtime(**shared) as far:
        await near.start(pool := Coordinator("pool", **options))
        await far.start(*(rising(name, base, thinks=thinks) for base, name in enumerate("abc")))
        results = await all_results(pool, ["go"] * 12)
    assert Counter(result.agent for result in results) == dict.fromkeys("abc", 4)


@jumping_clock
async def test_a_worker_may_refuse_once_it_has_won():
    picky = worker("picky", 0, takes=5, concurrency=9, can_claim=lambda _: len(picky.active) < 2)
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), picky, worker("van", 1, concurrency=9))
        results = await all_results(pool, ["go"] * 6)
    assert Counter(result.agent for result in results) == {"picky": 2, "van": 4}


@jumping_clock
async def test_an_allocation_function_is_called_once_if_the_bids_stay_the_same():
    calls = []
    pool = Coordinator("pool", allocation=lambda task, bids: calls.append(task.prompt) or "a")
    async with Runtime() as runtime:
        await runtime.start(pool, worker("a", takes=5, concurrency=9), worker("b"))
        results = await all_results(pool, list("12345"))
    assert (sorted(calls), {result.duration for result in results}) == (list("12345"), {5})


@jumping_clock
async def test_a_worker_that_hangs_when_asked_again_delays_the_other_tasks_once():
    async def bid(task):
        await anyio.sleep(1000 if best.active else 0)
        return 0

    best = worker("best", bid=bid, takes=50, concurrency=9)
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), best, worker("van", concurrency=9))
        results = await all_results(pool, ["go"] * 5)
    outcomes = Counter((result.agent, result.duration) for result in results)
    assert outcomes == {("best", 50): 1, ("van", 3): 4}


@jumping_clock
async def test_a_slow_bidder_is_waited_for_if_the_only_other_bid_is_taken_back():
    async def slow(task):
        await anyio.sleep(2)
        return 5

    picky = worker("picky", takes=50, concurrency=9, can_claim=lambda _: not picky.active)
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), picky, worker("slow", bid=slow))
        results = await all_results(pool, ["go"] * 2)
    assert sorted(result.agent for result in results) == ["picky", "slow"]
