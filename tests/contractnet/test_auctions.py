from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import anyio
import pytest

from agentkit import Capability, FunctionAgent, NoRoute, Runtime, RunTimeout, Task, UsageError
from agentkit_contractnet import Coordinator, NoWorker, Worker
from tests.contractnet.crew import all_results, worker
from tests.support import jumping_clock


@pytest.mark.parametrize("coordinator_first", [True, False])
async def test_the_lowest_bid_wins_and_the_others_are_told(store_url, coordinator_first, spans):
    told = []

    async def pondered(task):
        return 2

    crew = [
        worker("dear", 9, on_rejected=lambda *why: told.append(why)),
        worker("cheap", bid=pondered),
        worker("idle", None),
        worker("odd", "a lot"),
        worker("broken", bid=lambda task: 1 / 0),
    ]
    pool = Coordinator("pool", bid_window=60)
    async with Runtime(store=store_url, tracer_provider=spans.provider) as runtime:
        await runtime.start(*([pool, *crew] if coordinator_first else [*crew, pool]))
        result = await pool.run("go", run_id="job", timeout=30)
        await runtime.idle()
    assert (result.output, result.agent, told) == ("cheap: go", "cheap", [("run/job", "outbid")])
    assert (pool.owners, pool.complete, crew[0].claimed) == ({"run/job": "cheap"}, True, [])
    assert pool.results["run/job"].output == crew[1].results["run/job"].output == "cheap: go"
    [award] = [span for span in spans() if span.name == "award pool"]
    assert award.attributes["agentkit.reason"] == "cheap (2) wins by best-bid over dear (9)."


@jumping_clock
async def test_the_window_closes_on_a_slow_bidder_who_is_told():
    told = []

    async def slow(task):
        await anyio.sleep(5)
        return 0

    late = worker("late", bid=slow, on_rejected=lambda _, why: told.append(why))
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool", bid_window=1), late, worker("prompt", 9))
        result = await pool.run("go")
        assert (result.agent, result.duration) == ("prompt", 1)
        await anyio.sleep(10)
        assert (told, late.claimed) == (["late"], [])


@jumping_clock
async def test_a_slow_bidder_that_is_the_only_one_is_waited_for():
    async def slow(task):
        await anyio.sleep(5)
        return 0

    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), worker("slow", bid=slow))
        assert (await pool.run("go")).agent == "slow"


@jumping_clock
async def test_first_claim_does_not_wait_for_a_better_bid():
    async def slow(task):
        await anyio.sleep(0.1)
        return 0

    async with Runtime() as runtime:
        pool = Coordinator("pool", allocation="first-claim")
        await runtime.start(pool, worker("slow", bid=slow), worker("quick", 9))
        result = await pool.run("go")
    assert (result.agent, result.duration) == ("quick", 0)


async def test_no_repeat_goes_round_and_round():
    async with Runtime() as runtime:
        pool = Coordinator("pool", allocation="no-repeat")
        await runtime.start(pool, *(worker(name, ord(name)) for name in "abc"))
        assert [(await pool.run("go")).agent for _ in range(7)] == list("abcabca")


@jumping_clock
async def test_least_loaded_counts_live_tasks_only():
    async with Runtime() as runtime:
        pool = Coordinator("pool", allocation="least-loaded")
        await runtime.start(pool, worker("slow", 0, takes=50, concurrency=9), worker("quick", 1))
        runtime.submit(pool, "long")
        await anyio.sleep(1)
        assert [(await pool.run("go")).agent for _ in range(3)] == ["quick"] * 3


async def test_a_function_allocates_among_the_allowed_workers():
    def dearest(task, bids):
        return task.data.get("to") or max(bids, key=lambda bid: bid.value)

    async with Runtime() as runtime:
        pool = Coordinator("pool", allocation=dearest, workers=["a", "b"], bid_window=60)
        await runtime.start(pool, *(worker(name, ord(name)) for name in "abc"))
        assert (await pool.run("go")).agent == "b"
        assert type((await pool.run(Task("go", data={"to": "c"}))).error) is UsageError
        assert (await pool.run(Task("go", data={"to": "a"}))).agent == "a"


@jumping_clock
async def test_no_capable_worker_is_a_typed_failure():
    pool = Coordinator("pool")
    assert "not started" in str((await pool.run("go")).error)
    async with Runtime() as runtime:
        await runtime.start(pool, worker("elsewhere", net="other"))
        assert type((await pool.run("go")).error) is NoWorker
        await runtime.start(worker("picky", can_claim=lambda task: task.prompt == "easy"))
        refused = await pool.run("hard")
        assert isinstance(refused.error, NoRoute) and refused.duration == 0
        assert (await pool.run("easy")).ok


async def test_a_coordinator_offers_its_workers_capabilities_and_awards_by_them():
    van = worker("van", 9, offers=[Capability("freight", description="Move pallets")])
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), van, worker("bike", 1))
        assert pool.capabilities == van.capabilities != []
        assert (await pool.run(Task("go", capability="freight"))).agent == "van"
        assert (await pool.run(Task("go", capability="anything"))).agent == "bike"
        await runtime.stop(van)
        await runtime.idle()
        assert (pool.capabilities, pool.workers) == ([], ["bike"])


@jumping_clock
async def test_tasks_wait_in_order_for_a_capable_worker_and_are_not_announced_over_and_over():
    asked = []
    able = worker("able", takes=1, concurrency=2)
    async with Runtime() as runtime:
        unable = worker("unable", can_claim=asked.append, concurrency=8)
        await runtime.start(pool := Coordinator("pool"), able, unable)
        start = anyio.current_time()
        results = await all_results(pool, [f"t{n}" for n in range(200)])
        assert anyio.current_time() - start == 100
    assert [r.output for r in results] == [f"able: t{n}" for n in range(200)]
    assert len(asked) <= 2 * 200


@jumping_clock
async def test_a_waiting_task_times_out_or_goes_to_a_worker_that_joins():
    bids = []
    busy = worker("busy", takes=50, bid=lambda task: bids.append(task.prompt) or 1)
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), busy, worker("unable", None))
        runtime.submit(pool, "long")
        await anyio.sleep(1)
        assert type((await pool.run("hasty", timeout=5)).error) is RunTimeout
        patient = runtime.submit(pool, "patient")
        await anyio.sleep(1)
        await runtime.start(worker("new"))
        assert ((await patient.result()).agent, bids, busy.active != []) == ("new", ["long"], True)


@jumping_clock
async def test_a_worker_that_is_busy_with_other_work_says_when_it_is_free():
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), van := worker("van", takes=3))
        runtime.submit(van, "private job")
        await anyio.sleep(1)
        assert (await pool.run("go")).duration == 5


@jumping_clock
async def test_a_draining_worker_finishes_and_bids_no_more():
    async with Runtime() as runtime, anyio.create_task_group() as tasks:
        old = worker("old", 1, takes=5, concurrency=4)
        await runtime.start(pool := Coordinator("pool"), old, worker("new", 2))
        first = runtime.submit(pool, "first")
        await anyio.sleep(1)
        tasks.start_soon(lambda: runtime.stop(old, drain=True))
        await anyio.sleep(1)
        assert ((await pool.run("second")).agent, (await first.result()).agent) == ("new", "old")


async def test_step_workers_keep_state_for_each_task():
    seen = []

    def count(task, state):
        state["n"] = state.get("n", 0) + 1
        seen.append(task.prompt)
        return state["n"] if state["n"] == task.data["to"] else None

    async with Runtime() as runtime:
        counter = Worker(step=count, name="counter", net="pool", concurrency=2)
        await runtime.start(pool := Coordinator("pool"), counter)
        results = await all_results(
            pool, [Task(p, data={"to": n}) for p, n in [("a", 90), ("b", 80)]]
        )
    assert [r.output for r in results] == [90, 80] and seen != sorted(seen)


@jumping_clock
async def test_map_reads_no_further_ahead_than_its_limit_and_leaving_cancels():
    taken = []

    async def endless():
        while True:
            taken.append(1)
            yield "go"

    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), van := worker("van", takes=1))
        source = endless()
        async with pool.map(source, limit=5) as results:
            await anyio.sleep(60)
            assert len(taken) == 5 and (await anext(results)).ok
            await anyio.sleep(0.5)
            assert len(taken) == 6 and len(van.active) == 1
        await source.aclose()
        assert van.active == [] and pool.complete
        with pytest.raises(UsageError, match="empty"):
            await all_results(pool, ["fine", ""])


async def test_a_worker_that_calls_its_own_net_fails_instead_of_waiting_for_itself():
    pool = Coordinator("pool")

    async def again(ctx):
        return await ctx.delegate(pool, "again")

    async with Runtime() as runtime:
        await runtime.start(pool, Worker(FunctionAgent(again), net="pool", concurrency=2))
        assert type((await pool.run("go", timeout=30)).error) is NoWorker


async def test_a_second_coordinator_stands_by_and_passes_its_tasks_on():
    async with Runtime() as runtime:
        spare = runtime.create("coordinator", "pool")
        await runtime.start(Coordinator("pool"), spare, worker("van"))
        assert (spare.state, (await spare.run("go")).output) == ("standby", "van: go")


@pytest.mark.parametrize(
    ("tasks", "limit", "says"), [("go", 1, r"Write \['go'\]"), (["go"], 0, "at least 1, but got 0")]
)
async def test_map_refuses_one_string_and_a_limit_below_one(tasks, limit, says):
    with pytest.raises(UsageError, match=says):
        await all_results(Coordinator("pool"), tasks, limit=limit)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Coordinator("pool", allocation="cheapest"),
        lambda: Coordinator("pool", workers="van"),
        lambda: Coordinator("pool", topics={"task": "t"}),
        lambda: Coordinator("pool", tasks={"x" * 300: {}}),
        lambda: Worker(net="pool"),
        lambda: Worker(step=print, net="pool"),
    ],
)
def test_misuse_is_refused(make):
    with pytest.raises(UsageError):
        make()


async def test_a_large_net_holds_no_more_auctions_at_once_than_it_can_hear():
    asked, answer = set(), anyio.Event()

    def bid_of(price):
        async def bid(task):
            asked.add(task.prompt)
            await answer.wait()
            return price

        return bid

    async def look():
        while len(asked) < 10:
            await anyio.sleep(0.001)
        await anyio.wait_all_tasks_blocked()
        assert len(asked) == 10
        answer.set()

    crew = [worker(f"w{n}", bid=bid_of(100 - n), concurrency=30) for n in range(100)]
    async with Runtime() as runtime, anyio.create_task_group() as tasks:
        await runtime.start(pool := Coordinator("pool", bid_window=60), *crew)
        tasks.start_soon(look)
        results = await all_results(pool, map(str, range(30)))
    assert {result.agent for result in results} == {"w99"}


def test_durations_may_be_timedeltas():
    pool = Coordinator("pool", bid_window=timedelta(seconds=1.5), lease=timedelta(minutes=1))
    assert pool.snapshot_id == Coordinator("pool", bid_window=1.5, lease=60.0).snapshot_id


async def test_each_award_is_reported_with_its_reason(runtime):
    crew = worker("cheap", 1, fails=True), worker("dear", 9)
    await runtime.start(pool := Coordinator("pool", bid_window=60), *crew)
    async with pool.stream("go", events="all") as events:
        decisions = [event async for event in events if event.type == "decision"]
    assert [(each.kind, each.choice, each.reason) for each in decisions] == [
        ("award", "cheap", "cheap (1) wins by best-bid over dear (9)."),
        ("award", "dear", "dear (9) wins by best-bid, unopposed."),
    ]


@pytest.mark.parametrize(
    ("price", "winner"),
    [
        (Decimal("2.50"), "odd"),
        (Fraction(7, 2), "plain"),
        (Decimal("sNaN"), "plain"),
        (-(10**400), "plain"),
        (False, "plain"),
    ],
    ids=["decimal", "fraction", "not a number", "huge", "bool"],
)
async def test_a_bid_is_any_finite_number(runtime, price, winner):
    pool = Coordinator("pool", bid_window=60)
    await runtime.start(pool, worker("odd", price), worker("plain", 3))
    assert (await pool.run("go")).agent == winner
