"""Timers and signals inside a worker, and erasing the results of an auction."""

from datetime import timedelta

import pytest

from agentkit import FunctionAgent, MemoryStore, Runtime, SignalTimeout
from agentkit.testing import FakeClock
from agentkit_contractnet import Coordinator, Worker
from tests.contractnet.crew import worker
from tests.support import bank


def couriers(pay, **options):
    async def deliver(prompt, ctx):
        await ctx.call_tool(pay, {"cents": len(prompt)})
        await ctx.sleep(1)
        await ctx.sleep(timedelta(days=1))
        try:
            return await ctx.wait_for_signal("signed", timeout=timedelta(days=2))
        except SignalTimeout:
            return "lost"

    agents = [FunctionAgent(deliver, name=name) for name in ("van", "bike")]
    workers = [Worker(each, net="pool", bid=lambda task, n=n: n) for n, each in enumerate(agents)]
    return Coordinator("pool", **options), *workers


@pytest.mark.parametrize("options", [{}, {"max_bidders": 2, "wait_for_best": True}])
async def test_a_worker_that_waits_keeps_its_award_and_takes_other_tasks(runtime, options):
    pay, paid = bank()
    pool, *workers = couriers(pay, **options)
    with FakeClock() as clock:
        await runtime.start(pool, *workers)
        runs = [await pool.run(prompt) for prompt in ("a", "bb")]
        assert [run.status for run in runs] == ["paused", "paused"]
        await runtime.signal(runs[0].run_id, "signed", "by Sam")
        await clock.advance(timedelta(days=4))
        results = [await runtime.wait(run.run_id, timeout=20) for run in runs]
    assert [(each.agent, each.output) for each in results] == [("van", "by Sam"), ("van", "lost")]
    assert paid == [1, 2]
    assert pool.complete


async def test_a_worker_goes_on_waiting_after_a_restart():
    store, (pay, paid) = MemoryStore(), bank()
    with FakeClock() as clock:
        async with Runtime(store=store) as runtime:
            await runtime.start(*(agents := couriers(pay)))
            paused = await agents[0].run("a")
        async with Runtime(store=store) as runtime:
            await runtime.start(*couriers(pay))
            await clock.advance(timedelta(days=2))
            await runtime.signal(paused.run_id, "signed", "by Sam")
            result = await runtime.wait(paused.run_id, timeout=20)
    assert (result.agent, result.output, paid) == ("van", "by Sam", [1])


async def test_erasing_a_user_forgets_their_results_and_no_others(runtime):
    pool, van = Coordinator("pool"), worker("van")
    await runtime.start(pool, van)
    for user in "sam", "kim":
        await pool.run(f"parcel of {user}", tenant_id="acme", user_id=user)
    await runtime.erase(tenant_id="acme", user_id="sam")
    for agent in pool, van:
        assert [result.output for result in agent.results.values()] == ["van: parcel of kim"]
    assert len(pool.owners) == 1
    assert "parcel of sam" not in str(await runtime.store.list(""))
