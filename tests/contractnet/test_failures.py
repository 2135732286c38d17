import anyio
import pytest

from agentkit import (
    AgentLost,
    AgentStopped,
    Budget,
    BudgetExceeded,
    FunctionAgent,
    Put,
    Rejected,
    Runtime,
    RunTimeout,
    UnknownReceiver,
    UsageError,
)
from agentkit_contractnet import Coordinator, Worker
from tests.contractnet.crew import worker
from tests.doubles import two_runtimes
from tests.support import ASK, bank, jumping_clock, metered


def payer(name, price, pay, *, then=None, **options):
    async def work(ctx):
        paid = await ctx.call_tool("pay", {"cents": price})
        if then:
            raise then
        return paid

    agent = FunctionAgent(work, name=name, tools=[pay])
    return Worker(agent, net="pool", bid=lambda task: price, **options)


@pytest.mark.parametrize(("attempts", "tried", "ok"), [(2, "ab", False), (5, "abc", True)])
async def test_a_failed_task_goes_to_other_workers_a_bounded_number_of_times(
    runtime, attempts, tried, ok
):
    log, pool = [], Coordinator("pool", attempts=attempts, bid_window=60)
    await runtime.start(pool, *(worker(n, ord(n), fails=n < "c", log=log) for n in "abc"))
    result = await pool.run("go")
    assert ("".join(log), result.ok, result.agent) == (tried, ok, tried[-1])


async def test_with_nobody_left_the_last_failure_is_the_result(runtime):
    await runtime.start(pool := Coordinator("pool"), worker("only", fails=True))
    assert str((await pool.run("go")).error) == "only broke down"


@pytest.mark.parametrize(
    ("answer", "output", "payments"),
    [("approve", "paid 2", [1, 2]), ("resolve", "by hand", [1]), ("reject", None, [1])],
)
async def test_a_person_decides_before_an_effect_is_repeated(runtime, answer, output, payments):
    pay, paid = bank()
    crew = payer("a", 1, pay, then=RuntimeError("after paying")), payer("b", 2, pay)
    await runtime.start(pool := Coordinator("pool", bid_window=60), *crew)
    paused = await pool.run("go")
    [item] = paused.pending
    assert (item.kind, item.arguments["tools"], pool.complete) == ("in_doubt", ["pay"], False)
    await getattr(runtime, answer)(item.id, *["by hand"] * (answer == "resolve"))
    assert ((await runtime.resume(paused.run_id)).output, paid) == (output, payments)


async def test_a_paused_worker_keeps_its_award_but_not_its_slot(runtime):
    (pay, paid), awards = bank(approval=True), []
    pool = Coordinator("pool", on_task_assigned=lambda _, name: awards.append(name))
    await runtime.start(pool, payer("a", 5, pay))
    first, second = await pool.run("go"), await pool.run("go")
    await runtime.start(payer("cheaper", 1, pay))
    await runtime.approve(first.pending[0].id)
    await runtime.reject(second.pending[0].id)
    assert (await runtime.resume(first.run_id)).agent == "a"
    assert type((await runtime.resume(second.run_id)).error) is Rejected
    assert (awards, paid, pool.complete) == (["a", "a"], [5], True)


async def test_a_run_pauses_while_its_other_task_waits_for_the_same_worker(runtime):
    pay, paid = bank(approval=True)

    async def both(ctx):
        await ctx.gather(*[lambda slot: slot.delegate(pool, "go")] * 2)

    await runtime.start(pool := Coordinator("pool"), payer("a", 5, pay), top := FunctionAgent(both))
    result = await top.run("go")
    while result.status == "paused":
        await runtime.approve(result.pending[0].id)
        result = await runtime.resume(result.run_id)
    assert result.ok and paid == [5, 5]


async def test_a_spent_budget_is_not_auctioned_again(runtime):
    async def spend(ctx):
        while True:
            await ctx.call_model(metered(), ASK)

    spender = Worker(FunctionAgent(spend), net="pool")
    await runtime.start(pool := Coordinator("pool", bid_window=60), spender, worker("dear", 9))
    assert type((await pool.run("go", budget=Budget(tokens=250))).error) is BudgetExceeded


@jumping_clock
async def test_a_timeout_reaches_the_worker():
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool"), van := worker("van", takes=50))
        assert type((await pool.run("go", timeout=1)).error) is RunTimeout
        assert (van.active, pool.complete) == ([], True)


@jumping_clock
async def test_the_task_of_a_stopped_worker_goes_to_another():
    async with Runtime() as runtime:
        old = worker("old", 1, takes=50)
        await runtime.start(pool := Coordinator("pool", attempts=1), old, worker("new", 2))
        handle = runtime.submit(pool, "go")
        await anyio.sleep(1)
        await runtime.stop(old)
        assert (await handle.result()).agent == "new"


@jumping_clock
async def test_a_worker_that_died_unseen_costs_one_window_and_is_then_forgotten():
    async with Runtime() as runtime:
        card = {"concurrency": 1, "capabilities": []}
        await runtime.store.commit([Put("worker/pool/ghost", card)])
        pool = Coordinator("pool", bid_window=1, lease=10)
        await runtime.start(pool, worker("van", can_claim=lambda task: task.prompt == "go"))
        assert [(await pool.run("go")).duration for _ in range(2)] == [1, 0]
        assert not (await pool.run("other")).ok and pool.workers == ["van"]
        assert await runtime.store.get("worker/pool/ghost") is None


async def test_a_tool_that_raises_may_have_had_its_effect(runtime):
    tries = []

    async def pay(cents: int):
        tries.append(cents)
        raise ConnectionError("the reply was lost")

    await runtime.start(pool := Coordinator("pool"), payer("a", 1, pay), payer("b", 2, pay))
    assert ([item.kind for item in (await pool.run("go")).pending], tries) == (["in_doubt"], [1])


@pytest.mark.parametrize("error", [AgentLost, AgentStopped, UnknownReceiver])
async def test_losing_a_helper_is_the_workers_failure_and_not_its_absence(runtime, error):
    (pay, paid), gone = bank(), error("the helper is gone")
    crew = [payer(name, ord(name), pay, then=gone) for name in "ab"]
    await runtime.start(pool := Coordinator("pool", bid_window=60), *crew)
    [item] = (await pool.run("go")).pending
    assert (item.kind, paid, pool.workers) == ("in_doubt", [ord("a")], ["a", "b"])


async def test_a_workers_own_bus_error_counts_as_an_attempt(runtime):
    pay, paid = bank(idempotent=True)
    crew = [payer(name, 1, pay, then=UnknownReceiver("no helper")) for name in "abc"]
    await runtime.start(pool := Coordinator("pool", attempts=2), *crew)
    assert (type((await pool.run("go")).error), paid) == (UnknownReceiver, [1, 1])


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda: Coordinator("p", allocation=[]), "a sync function or one of"),
        (lambda: Coordinator("p", bid_window="1"), "seconds above 0"),
        (lambda: Coordinator("p", workers="van"), "a collection of names"),
        (lambda: Coordinator("p", tasks=["a"]), "payloads by id"),
        (lambda: Coordinator("p", on_all_complete=3), "on_all_complete= must be a function"),
        (lambda: Coordinator("p", topics={"task": "jobs"}), "maps any of"),
        (lambda: Coordinator("p").map(["a"], run_id="one"), "takes no run_id"),
        (lambda: worker("a", bid=5), "bid= must be a function"),
        (lambda: worker("a", can_claim=anyio.sleep), "can_claim must be a sync"),
        (lambda: worker("a", concurrency=0), "at least 1"),
        (lambda: worker("a", bid=lambda: 1), r"bid= is called with \(task\)"),
        (lambda: worker("a", can_claim=lambda task, ctx: True), "can_claim= is called with"),
        (lambda: worker("a", on_rejected=lambda task_id: None), "task_id, reason"),
        (lambda: Worker(net="p", name="a", step=lambda task: 1), "task, state"),
        (lambda: Coordinator("p", allocation=lambda bids: bids[0]), "task, bids"),
        (lambda: Coordinator("p", on_task_assigned=lambda worker: None), "task_id, worker_id"),
        (lambda: Coordinator("p", on_all_complete=lambda: None), "results"),
        (lambda: Coordinator("p", workers=[worker("a")]), "the ids of the workers"),
        (lambda: Coordinator("p", attempts=0), "attempts must be a number above 0"),
        (lambda: worker("a", net=Coordinator("p")), "net= takes the name of a coordinator"),
    ],
)
def test_a_mistake_is_named_at_once(attempt, says):
    with pytest.raises(UsageError, match=says):
        attempt()


async def test_a_worker_with_other_topics_is_refused_at_its_start(runtime):
    await runtime.start(pool := Coordinator("pool", topics={"tasks": "jobs"}))
    with pytest.raises(UsageError, match="its coordinator's topics= and prefixes="):
        await runtime.start(worker("van"))
    assert pool.workers == []


@pytest.mark.parametrize("max_bidders", [None, 1])
async def test_the_only_worker_is_tried_again_after_a_passing_fault(runtime, max_bidders):
    faults = [ConnectionError("once"), ConnectionError("twice")]

    async def work():
        if faults:
            raise faults.pop()
        return "done"

    pool = Coordinator("pool", attempts=3, max_bidders=max_bidders, bid_window=60)
    await runtime.start(pool, Worker(FunctionAgent(work), net="pool"), worker("unwilling", None))
    assert (await pool.run("go")).output == "done"


async def test_workers_that_have_all_failed_take_turns(runtime):
    log, pool = [], Coordinator("pool", attempts=5, bid_window=60)
    await runtime.start(pool, *(worker(name, ord(name), fails=True, log=log) for name in "ab"))
    assert (str((await pool.run("go")).error), "".join(log)) == ("a broke down", "ababa")


async def test_the_only_worker_repeats_an_effect_only_if_a_person_approves(runtime):
    pay, paid = bank()
    await runtime.start(pool := Coordinator("pool"), payer("a", 1, pay, then=RuntimeError("late")))
    paused = await pool.run("go")
    assert paid == [1]
    await runtime.approve(paused.pending[0].id)
    assert ((await runtime.resume(paused.run_id)).status, paid) == ("paused", [1, 1])


@jumping_clock
@pytest.mark.parametrize(
    ("kind", "options", "ends_after"),
    [
        ("step", {}, 60),
        ("step", {"timeout": 600}, 300),
        ("step", {"timeout": None}, 300),
        ("step", {"timeout": 100}, 100),
        ("agent", {}, 60),
        ("agent", {"timeout": 600}, 300),
        ("agent with a timeout", {"timeout": 600}, 60),
    ],
)
async def test_a_workers_timeout_outranks_only_the_default_of_its_agent(kind, options, ends_after):
    async def slow(task, state=None):
        await anyio.sleep(300)
        return "done"

    work = {
        "step": {"step": slow},
        "agent": {"agent": FunctionAgent(slow)},
        "agent with a timeout": {"agent": FunctionAgent(slow, timeout=60)},
    }
    async with Runtime() as runtime:
        van = Worker(**work[kind], name="van", net="pool", **options)
        await runtime.start(pool := Coordinator("pool", attempts=1), van)
        result = await pool.run("go")
    assert (result.duration, result.ok) == (ends_after, ends_after == 300)


@jumping_clock
@pytest.mark.parametrize("max_bidders", [None, 2])
@pytest.mark.parametrize("during_auction", [True, False])
async def test_a_worker_stays_when_its_namesake_in_another_process_leaves(
    max_bidders, during_auction
):
    async def refuse(task):
        if during_auction and leaver.state == "running":
            await anyio.sleep(0.01)
            await there.stop(leaver)
            await anyio.sleep(0.01)

    pool, leaver = Coordinator("pool", max_bidders=max_bidders), worker("twin")
    idler = Worker(step=lambda task, state: "idle", name="idler", net="pool", bid=refuse)
    async with two_runtimes() as (here, there):
        await here.start(pool, worker("twin"), idler)
        await there.start(leaver)
        if not during_auction:
            await there.stop(leaver)
            await anyio.sleep(0.01)
        assert (await pool.run("go")).agent == "twin"
