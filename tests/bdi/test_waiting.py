"""Durable waits for a condition, and timers and signals inside plans."""

from datetime import timedelta

import anyio
import pytest

from agentkit import (
    Context,
    FunctionAgent,
    MemoryStore,
    Put,
    Runtime,
    RunTimeout,
    SignalTimeout,
    ToolError,
    tool,
)
from agentkit.testing import FakeClock
from agentkit_bdi import BDIAgent, Goal, MemoryBeliefs, StoreBeliefs
from tests.doubles import two_runtimes
from tests.outages import Unsteady
from tests.support import bank, jumping_clock


def shipper(timeout=None, condition=lambda beliefs: beliefs.get("stock", 0) >= 3, **options):
    """An agent that pays 1, waits for stock, and pays 2, or 9 if the wait times out."""
    pay, paid = bank()
    ops = BDIAgent("ops", tools=[pay], **options)

    @ops.plan("ship")
    async def ship(it):
        await it.ctx.call_tool("pay", {"cents": 1})
        try:
            await it.wait_until(condition, timeout=timeout, durable=True)
        except RunTimeout:
            return await it.ctx.call_tool("pay", {"cents": 9})
        return await it.ctx.call_tool("pay", {"cents": 2})

    return ops, paid


async def test_a_durable_wait_pauses_the_run_until_its_condition_has_held(runtime):
    ops, paid = shipper()
    await runtime.start(ops)
    paused = await ops.run("ship")
    assert (paused.status, paused.pending) == ("paused", [])
    assert "began a durable wait" in ops.explain(paused)
    await ops.beliefs.set("stock", 1)
    await runtime.idle()
    assert not (await runtime.inspect(paused.run_id)).signals
    await ops.beliefs.set("stock", 3, trust="untrusted")
    await ops.beliefs.set("stock", 0)
    result = await runtime.wait(paused.run_id, timeout=20)
    assert (result.output, result.trust, paid) == ("paid 2", "untrusted", [1, 2])
    assert "the condition held" in ops.explain(result)
    await runtime.idle()
    assert not await runtime.store.list("bdi-wait/ops/")


async def test_a_condition_that_holds_already_does_not_pause_and_is_traced(spans):
    ops, paid = shipper(beliefs={"stock": 3})
    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(ops)
        assert (await ops.run("ship")).ok
    assert paid == [1, 2]
    assert "wait until" in [span.name for span in spans()]


async def test_an_agent_that_is_not_started_goes_on_when_it_is_resumed():
    ops, paid = shipper()
    paused = await ops.run("ship")
    assert (await ops.runtime.resume(paused.run_id)).status == "paused"
    await ops.beliefs.set("stock", 3)
    assert (await ops.runtime.resume(paused.run_id)).ok
    assert paid == [1, 2]


@pytest.mark.parametrize("changes", ["after the start", "before the start", "elsewhere", "never"])
async def test_a_durable_wait_and_its_timeout_outlast_a_restart(changes):
    store = MemoryStore()
    with FakeClock() as clock:
        async with Runtime(store=store) as runtime:
            await runtime.start(ops := shipper(timedelta(days=3))[0])
            goal = ops.goals.add("ship")
            await clock.advance(timedelta(days=2))
        if changes == "before the start":
            await StoreBeliefs(store, "ops").set("stock", 3)
        ops, paid = shipper(timedelta(days=3))
        async with Runtime(store=store) as runtime:
            await runtime.start(ops)
            if changes == "elsewhere":
                await StoreBeliefs(store, "ops").set("stock", 3)
            elif changes != "before the start":
                await ops.beliefs.set("stock", 1)
                await clock.advance(timedelta(hours=23))
                assert paid == []
                await (clock.advance(3601) if changes == "never" else ops.beliefs.set("stock", 3))
            await runtime.wait(goal.run_id, timeout=20)
    assert paid == [9 if changes == "never" else 2]


@jumping_clock
async def test_a_wait_that_a_retry_takes_up_again_outlasts_a_restart():
    store, failures = MemoryStore(), [ToolError("The printer has jammed.")]

    @tool(idempotent=True)
    async def print_label() -> None:
        if failures:
            await anyio.sleep(1)
            raise failures.pop()

    def agents():
        async def boss(ctx):
            await ctx.gather(lambda c: c.delegate(ops, "ship"), lambda c: c.call_tool(print_label))

        ops, paid = shipper()
        return FunctionAgent(boss), ops, paid

    boss, ops, _ = agents()
    async with Runtime(store=store) as runtime:
        await runtime.start(boss, ops)
        failed = await boss.run("go")
        await runtime.idle()
        retry = await runtime.retry(failed.run_id)
        assert (failed.status, retry.status) == ("failed", "paused")
    boss, ops, paid = agents()
    async with Runtime(store=store) as runtime:
        await runtime.start(boss, ops)
        await ops.beliefs.set("stock", 3)
        assert (await runtime.wait(retry.run_id, timeout=20)).ok
    assert paid == [2]


@jumping_clock
@pytest.mark.parametrize("written", ["here", "elsewhere"])
async def test_the_started_agent_wakes_a_run_that_paused_in_another_process(written):
    store, (leader, paid), (other, _) = MemoryStore(), shipper(), shipper()
    async with Runtime(store=store) as runtime:
        await runtime.start(leader)
        async with Runtime(store=store) as elsewhere:
            paused = await elsewhere.submit(other, "ship").result()
        await (leader.beliefs if written == "here" else StoreBeliefs(store, "ops")).set("stock", 3)
        assert (await runtime.wait(paused.run_id, timeout=20 if written == "here" else 40)).ok
    assert paid == [2]


@pytest.mark.parametrize("is_remote", [False, True])
async def test_a_durable_wait_below_another_agent_wakes_the_root_run(runtime, is_remote):
    ops, paid = shipper(condition=lambda beliefs: beliefs.query("box."))

    async def boss(ctx):
        return await ctx.delegate(runtime.remote("ops") if is_remote else ops, "ship")

    await runtime.start(ops, agent := FunctionAgent(boss))
    paused = await agent.run("go")
    await ops.beliefs.set("box.1", True)
    assert (await runtime.wait(paused.run_id, timeout=20)).ok
    assert (paused.status, paid) == ("paused", [1, 2])


@jumping_clock
async def test_a_durable_wait_below_a_run_on_another_store_is_refused():
    ops, paid = shipper()

    async def boss(ctx):
        return (await ctx.delegate(ctx.runtime.remote("ops"), "ship")).unwrap()

    async with two_runtimes(same_store=False) as (near, far):
        await far.start(ops)
        result = await near.submit(FunctionAgent(boss), "go").result()
    assert (result.status, paid) == ("failed", [1])
    assert "that run is on another store" in str(result.error)


@jumping_clock
async def test_a_run_that_cannot_be_woken_in_an_outage_is_woken_after_it(caplog):
    store = Unsteady(MemoryStore())
    ops, paid = shipper(beliefs=MemoryBeliefs())
    async with Runtime(store=store) as runtime:
        await runtime.start(ops)
        paused = await ops.run("ship")
        store.down = True
        await ops.beliefs.set("stock", 3)
        await anyio.sleep(5)
        store.down = False
        assert (await runtime.wait(paused.run_id, timeout=20)).ok
    assert paid == [1, 2]
    assert "could not be woken yet" in caplog.text


@jumping_clock
@pytest.mark.parametrize(
    "damage",
    [
        lambda wait: None,
        lambda wait: {},
        lambda wait: wait | {"signal": []},
        lambda wait: wait | {"keys": [[]]},
    ],
    ids=["null", "empty", "signal", "keys"],
)
async def test_a_damaged_wait_is_skipped_and_the_others_are_woken(damage, caplog):
    store = MemoryStore()
    async with Runtime(store=store) as runtime:
        await runtime.start(ops := shipper()[0])
        for _ in range(2):
            await ops.run("ship")
    damaged, sound = await store.list("bdi-wait/ops/")
    await store.commit([Put(damaged.key, damage(damaged.value))])
    ops, paid = shipper()
    async with Runtime(store=store) as runtime:
        await runtime.start(ops)
        await ops.beliefs.set("stock", 3)
        assert (await runtime.wait(sound.value["run_id"], timeout=20)).ok
    assert paid == [2]
    assert f"The stored wait {damaged.key!r} is damaged" in caplog.text


async def test_a_replay_skips_the_waits_that_are_over():
    ops, looks = BDIAgent("ops", beliefs={"n": 0}), []

    @ops.plan("count")
    async def count(it):
        for n in 1, 2, 3:
            await it.wait_until(lambda b, n=n: looks.append(n) or b["n"] == n, durable=True)

    async with Runtime() as runtime:
        await runtime.start(ops)
        goal = ops.goals.add("count")
        for n in 1, 2, 3:
            await runtime.idle()
            await ops.beliefs.set("n", n)
        assert (await ops.goals.wait(goal)).status == "achieved"
    assert looks == sorted(looks)


async def test_a_condition_that_raises_later_fails_the_plan(runtime):
    ops, _ = shipper(condition=lambda beliefs: beliefs.get("stock", 0) > 3)
    await runtime.start(ops)
    paused = await ops.run("ship")
    await ops.beliefs.set("stock", "plenty")
    assert type((await runtime.wait(paused.run_id, timeout=20)).error.__cause__) is TypeError


async def test_dropping_a_goal_that_waits_leaves_nothing_behind():
    ops, paid = shipper()
    async with Runtime(store=MemoryStore()) as runtime:
        await runtime.start(ops)
        goal = ops.goals.add("ship")
        await runtime.idle()
        ops.goals.drop(goal)
        await runtime.idle()
        assert (goal.status, paid) == ("dropped", [1])
        assert not await runtime.store.list("bdi-wait/ops/")


async def test_a_plan_sleeps_and_waits_for_signals_while_other_goals_have_its_place(runtime):
    pay, paid = bank()
    ops = BDIAgent("ops", tools=[pay], max_intentions=1)
    ops.plan("pay")(lambda it: it.ctx.call_tool("pay", it.goal.params))
    ops.plan("deliver")(lambda it: it.ctx.wait_for_signal("delivered", timeout=86400))

    @ops.plan("order")
    async def order(it):
        await it.achieve("pay", cents=1)
        await it.ctx.sleep(timedelta(days=1))
        await it.achieve("pay", cents=await it.achieve("deliver"))
        with pytest.raises(SignalTimeout):
            await it.ctx.wait_for_signal("thanks", timeout=3600)

    with FakeClock() as clock:
        await runtime.start(ops)
        goal = ops.goals.add("order", Goal("pay", params={"cents": 2}))
        await clock.advance(timedelta(hours=30))
        assert (paid, goal.status) == ([1, 2], "active")
        await runtime.signal(goal.run_id, "delivered", 3)
        await clock.advance(3601)
    assert (paid, goal.status) == ([1, 2, 3], "achieved")


@tool(idempotent=True)
async def nap(ctx: Context) -> None:
    await ctx.sleep(0.1)


@jumping_clock
@pytest.mark.parametrize("plan", [lambda it: it.ctx.sleep(0.1), lambda it: it.ctx.call_tool(nap)])
async def test_a_short_sleep_does_not_count_towards_the_timeout(plan):
    ops = BDIAgent("ops", timeout=0.05)
    ops.plan("rest")(plan)
    async with Runtime() as runtime:
        await runtime.start(ops)
        assert (await ops.goals.wait(ops.goals.add("rest"))).status == "achieved"


async def test_a_short_sleep_lends_the_place_and_a_wait_beside_work_ends_in_place():
    ops, order = BDIAgent("ops", max_intentions=1), []
    ops.plan("rest", steps=[lambda it: it.ctx.sleep(3), lambda it: order.append("rested")])
    ops.plan("quick")(lambda it: order.append("quick"))
    ops.plan("wait")(lambda it: it.wait_until(lambda beliefs: "ready" in beliefs, durable=True))
    ops.plan("both")(lambda it: it.achieve(["wait", "prepare"]))

    @ops.plan("prepare")
    async def prepare(it):
        async def work():
            await ops.beliefs.set("ready", True)
            while ops.snapshot()["intentions"][1]["goal"] == "wait":
                await anyio.sleep(0.01)

        await it.ctx.step("work", work)

    async with Runtime() as runtime:
        await runtime.start(ops)
        assert (await ops.run("both")).ok
        resting = ops.goals.add("rest", quick := Goal("quick"))
        await ops.goals.wait(quick)
        ops.goals.drop(resting)
    assert order == ["quick"]
