"""Budgets that many runs, runtimes and remote children share are exact and never overshot."""

import anyio
import pytest

from agentkit import Budget, BudgetExceeded, MemoryBus, MemoryStore, ModelError, Runtime, StoreError
from tests.doubles import (
    BusLink,
    Gauge,
    SlowStore,
    approve_and_resume,
    at_once,
    greedy_model,
    stored_tokens,
    two_runtimes,
)
from tests.outages import Unsteady, at_each_store_call, see_through
from tests.skew import clock_off_by
from tests.support import ASK, agent, bank, jumping_clock, metered


def spender(model, calls=1, name="spender"):
    @agent(name, timeout=None)
    async def spend(ctx):
        for _ in range(calls):
            await ctx.call_model(model, ASK)

    return spend


def caller(of, name="caller"):
    @agent(name, timeout=None)
    async def call(ctx):
        return (await ctx.delegate(ctx.runtime.remote(of), "go")).unwrap()

    return call


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_a_keyed_budget_is_charged_once(landing):
    async def story(store):
        (pay, paid), model = bank(approval=True), metered()

        @agent()
        async def worker(ctx):
            ctx.charge(tokens=1000)
            await ctx.call_model(model, ASK)
            await ctx.call_tool(pay, {"cents": 5})
            await ctx.charge(tokens=20)
            ctx.charge(tokens=3)

        async with Runtime(store=store) as runtime:
            await runtime.start(worker)
            budget, store.armed = Budget(tokens=50_000, key="team"), True
            result = await see_through(
                runtime, lambda: worker.run("go", run_id="run", budget=budget), paid
            )
            store.armed = False
        assert (result.error, paid, result.usage.total_tokens) == (None, [5], 1123)
        assert await stored_tokens(store, "team") == 1123

    await at_each_store_call(story, landing=landing)


@jumping_clock
async def test_a_charge_survives_the_death_of_its_process_and_is_made_once():
    store = MemoryStore()
    doomed, (pay, paid) = Unsteady(store), bank()

    async def work(ctx):
        ctx.charge(tokens=1000)
        await ctx.call_tool(pay, {"cents": 5})
        doomed.down = True
        ctx.charge(tokens=20)

    async with Runtime(store=doomed) as runtime:
        await runtime.start(worker := agent()(work))
        assert isinstance((await worker.run("go", budget=Budget(key="team"))).error, StoreError)
    async with Runtime(store=store) as runtime:
        await runtime.start(agent()(work))
        [result] = await runtime.recover()
    assert (result.error, paid, await stored_tokens(store, "team")) == (None, [5], 1020)


@jumping_clock
async def test_the_store_cost_of_a_keyed_budget_is_linear_in_the_number_of_runs():
    async def cost_per_run(runs, key):
        store, worker = SlowStore(), spender(model := greedy_model(50))
        async with Runtime(store=store) as runtime:
            await runtime.start(worker)
            budget = Budget(tokens=10**9, key=key)
            results = await at_once(runs, lambda: worker.run("go", budget=budget))
        await budget.refresh(store.store)
        assert all(result.ok for result in results)
        assert budget.spent_tokens == sum(model.billed)
        return store.cost / runs

    many = await cost_per_run(1000, "team")
    assert many <= 1.2 * await cost_per_run(50, "team")
    assert many <= 3 * await cost_per_run(50, None)


@jumping_clock
@pytest.mark.parametrize("limit", [700, 5000, 20_000])
async def test_two_runtimes_use_up_a_tight_keyed_budget_without_overshooting(limit):
    store, model = MemoryStore(), greedy_model(1500)

    async def process():
        async with Runtime(store=SlowStore(store)) as runtime:
            await runtime.start(worker := spender(model, calls=3))
            budget = Budget(tokens=limit, key="team")
            return await at_once(6, lambda: worker.run("go", budget=budget, timeout=60))

    first, second = await at_once(2, process)
    assert {type(result.error) for result in first + second} <= {type(None), BudgetExceeded}
    assert limit - 50 <= sum(model.billed) == await stored_tokens(store, "team") <= limit


@jumping_clock
@pytest.mark.parametrize("holder_dies", [True, False])
async def test_a_reservation_is_kept_for_a_live_holder_and_taken_from_a_dead_one(holder_dies):
    store = MemoryStore()
    link, budget = Unsteady(store), Budget(tokens=1000, key="team")
    async with Runtime(store=link) as first, Runtime(store=store) as second:
        await first.start(holder := spender(greedy_model(5000, seconds=100)))
        await second.start(waiter := spender(greedy_model(5000)))
        first.submit(holder, "go", budget=budget)
        await anyio.sleep(1)
        link.down = holder_dies
        result = await waiter.run("go", budget=Budget(tokens=1000, key="team"), timeout=20)
    assert type(result.error).__name__ == ("NoneType" if holder_dies else "RunTimeout")


@jumping_clock
@pytest.mark.parametrize("key", [None, "team"])
async def test_runs_that_share_a_large_budget_call_a_remote_agent_together(key):
    gauge = Gauge()

    @agent()
    async def worker():
        with gauge:
            await anyio.sleep(1)

    async with two_runtimes() as (near, far):
        await far.start(worker)
        await near.start(front := caller("worker"))
        budget = Budget(tokens=10**9, key=key)
        await at_once(20, lambda: front.run("go", budget=budget))
    assert gauge.peak == 20


@jumping_clock
@pytest.mark.parametrize("hops", [1, 2])
@pytest.mark.parametrize("same_store", [True, False], ids=["one store", "two stores"])
@pytest.mark.parametrize(("runs", "limit"), [(1, 10**6), (1, 30_000), (6, 30_000), (6, 900)])
async def test_remote_children_ask_for_more_and_never_overshoot(hops, same_store, runs, limit):
    model, budget = greedy_model(3000), Budget(tokens=limit)
    async with (
        two_runtimes(same_store=same_store) as (near, far),
        Runtime(store=far.store, bus=far.bus) as middle,
    ):
        await far.start(spender(model, calls=20))
        await middle.start(caller("spender", "middle"))
        await near.start(front := caller("spender" if hops == 1 else "middle"))
        results = await at_once(runs, lambda: front.run("go", budget=budget, timeout=300))
    billed = sum(model.billed)
    assert budget.spent_tokens == sum(r.usage.total_tokens for r in results) == billed <= limit
    if limit == 10**6:
        assert (results[0].error, len(model.billed)) == (None, 20)
    else:
        assert {type(result.error) for result in results} == {BudgetExceeded}
        assert billed >= limit - 50


@jumping_clock
@pytest.mark.parametrize("same_store", [True, False], ids=["one store", "two stores"])
async def test_what_a_remote_child_charges_past_its_share_stops_other_runs_at_once(same_store):
    model, budget = greedy_model(3000), Budget(tokens=10_000)

    @agent("buyer", timeout=None)
    async def buyer(ctx):
        async def buy(inner):
            await inner.charge(tokens=4500)

        await ctx.gather(buy, buy)
        await anyio.sleep(20)

    async with two_runtimes(same_store=same_store) as (near, far):
        await far.start(buyer)
        await near.start(front := caller("buyer"), other := spender(model, calls=5))
        handle = near.submit(front, "go", budget=budget)
        await anyio.sleep(1)
        await other.run("go", budget=budget)
        await handle.result()
    assert 9000 + sum(model.billed) == budget.spent_tokens <= 10_000


@jumping_clock
@pytest.mark.parametrize("away", [1, 60])
@pytest.mark.parametrize("limit", [10**6, 40_000])
async def test_a_child_goes_on_within_the_budget_when_its_caller_comes_back(away, limit):
    store, bus, model = MemoryStore(), MemoryBus(), greedy_model(3000, seconds=1)
    async with Runtime(store=store, bus=bus) as far:
        await far.start(spender(model, calls=20))
        async with Runtime(store=store, bus=BusLink(bus)) as near:
            await near.start(front := caller("spender"))
            near.submit(front, "go", budget=Budget(tokens=limit))
            await anyio.sleep(2.5)
        await anyio.sleep(away)
        assert 0 < len(model.billed) < 20
        async with Runtime(store=store, bus=bus) as near:
            await near.start(caller("spender"))
            [result] = await near.recover()
    assert result.usage.total_tokens == sum(model.billed) <= limit
    assert type(result.error).__name__ == ("NoneType" if limit == 10**6 else "BudgetExceeded")


class CutOff:
    """A model whose first answer stops after 500 words, with an error or by never ending."""

    name = "cut-off"

    def __init__(self, error=None):
        self._error, self._rest = error, metered()
        self.complete, self._was_cut = self._rest.complete, False

    async def stream(self, request, on_text):
        if self._was_cut:
            return await self.complete(request)
        self._was_cut = True
        on_text("word " * 500)
        if self._error:
            raise self._error
        await anyio.sleep_forever()


@jumping_clock
@pytest.mark.parametrize("key", [None, "team"])
@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
async def test_an_answer_that_its_reader_stops_is_charged_as_an_estimate(key, remote):
    budget = Budget(tokens=10**6, key=key)
    async with two_runtimes() as (near, far):
        await (far if remote else near).start(worker := spender(CutOff()))
        await near.start(front := caller("spender") if remote else worker)
        async with front.stream("go", run_id="run", budget=budget) as events:
            await anext(events)
        await anyio.sleep(10)
        usage = (await near.inspect("run")).result.usage
        await budget.refresh(near.store)
    assert 400 < usage.total_tokens == budget.spent_tokens < 1000
    assert usage.estimated


@jumping_clock
@pytest.mark.parametrize("key", [None, "team"])
@pytest.mark.parametrize("how", ["error", "timeout", "close"])
async def test_an_answer_that_was_cut_off_is_charged_once_across_resumes(key, how):
    store, budget = MemoryStore(), Budget(tokens=10**6, key=key)
    model = CutOff(ModelError("reset") if how == "error" else None)

    @agent()
    async def worker(ctx):
        with anyio.move_on_after(1 if how == "timeout" else None):
            try:
                await ctx.call_model(model, ASK)
            except ModelError:
                await ctx.call_model(model, ASK)
        await ctx.ask("Go on?")
        await ctx.ask("Really?")

    async with Runtime(store=store) as runtime:
        await runtime.start(worker)
        runtime.submit(worker, "go", run_id="run", budget=budget)
        await anyio.sleep(5)
    async with Runtime(store=store) as runtime:
        await runtime.start(worker)
        result = await runtime.resume("run")
        for _ in range(2):
            result = await approve_and_resume(runtime, result)
    await budget.refresh(store)
    assert result.ok
    assert 500 < result.usage.total_tokens == budget.spent_tokens < 1000


@jumping_clock
@pytest.mark.parametrize("skew", [10, -3600, 3600])
async def test_a_runtime_with_a_wrong_clock_respects_a_live_reservation(skew):
    store, model = MemoryStore(), greedy_model(5000, seconds=10)
    async with Runtime(store=store) as first:
        await first.start(holder := spender(model))
        handle = first.submit(holder, "go", budget=Budget(tokens=1000, key="team"))
        await anyio.sleep(1)
        with clock_off_by(skew):
            async with Runtime(store=store) as second:
                await second.start(rival := spender(model))
                await rival.run("go", budget=Budget(tokens=1000, key="team"))
        await handle.result()
    assert sum(model.billed) == 1000


@jumping_clock
@pytest.mark.parametrize("key", [None, "team"])
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_a_remote_child_is_charged_once(key, landing):
    async def story(store):
        bus, model = MemoryBus(), greedy_model(3000)
        budget = Budget(tokens=14_000, key=key)
        async with Runtime(store=store, bus=bus) as near, Runtime(store=store, bus=bus) as far:
            await far.start(spender(model, calls=2))
            await near.start(front := caller("spender"))
            store.armed = True
            result = await see_through(near, lambda: front.run("go", run_id="r", budget=budget), [])
            store.armed = False
        await budget.refresh(store)
        assert result.error is None
        assert budget.spent_tokens == result.usage.total_tokens == sum(model.billed)

    await at_each_store_call(story, landing=landing)
