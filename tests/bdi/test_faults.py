"""Faults of the store, the bus and the user's own functions, and what goes on despite them."""

import asyncio

import anyio
import pytest

from agentkit import (
    Budget,
    BudgetExceeded,
    MemoryStore,
    Message,
    NotFound,
    Runtime,
    StoreError,
    ToolError,
)
from agentkit_bdi import BDIAgent, Goal, MemoryBeliefs, StoreBeliefs
from tests.outages import Unsteady
from tests.support import ASK, bank, jumping_clock, metered


def broken(*_):
    raise KeyError("a mistake")


def noting(**options):
    """An agent whose goal `note` logs its `n`."""
    ops, log = BDIAgent("ops", **options), []

    @ops.plan("note")
    async def note(it):
        log.append(it.goal.params["n"])

    return ops, log


async def test_a_listener_that_raises_fails_no_write_and_deafens_no_other():
    beliefs, heard = MemoryBeliefs(), []
    beliefs.watch(broken)
    beliefs.watch(lambda change: heard.append(change.key))
    await beliefs.set("n", 1)
    assert (beliefs["n"], heard) == (1, ["n"])


async def test_a_rule_whose_condition_raises_is_false_until_it_can_be_true(runtime):
    ops, fired = BDIAgent("ops"), []

    @ops.rule(lambda beliefs: beliefs.get("degrees") > 30)
    async def alert(it):
        fired.append(it.goal.params)

    await runtime.start(ops)
    for degrees in ("warm", 35):
        await ops.beliefs.set("degrees", degrees)
        await runtime.idle()
    assert fired == [{"degrees": 35}]


async def test_a_test_of_a_message_that_raises_skips_only_its_plan(runtime):
    ops, took = BDIAgent("ops"), []

    @ops.on(performative="inform", when=broken)
    async def picky(it):
        took.append("picky")

    @ops.on(performative="inform")
    async def easy(it):
        took.append("easy")

    await runtime.start(ops)
    await runtime.bus.send("ops", Message("inform", content={"n": 1}))
    await runtime.idle()
    assert (took, ops.beliefs["msg.n"]) == (["easy"], 1)


@pytest.mark.parametrize("select", [broken, lambda goals: Goal("a stranger")])
async def test_with_a_broken_strategy_the_oldest_goal_goes_first(select):
    ops, log = noting(select=select, max_intentions=1)
    async with Runtime() as runtime:
        await runtime.start(ops)
        for n in range(3):
            ops.goals.add(Goal("note", params={"n": n}))
        await runtime.idle()
    assert log == [0, 1, 2]


async def test_a_requested_goal_is_achieved_though_its_asker_has_gone(runtime):
    ops, log = noting()
    await runtime.start(ops)
    content = {"goal": "note", "params": {"n": 1}}
    await runtime.bus.send("ops", Message("request", sender="gone", content=content))
    await runtime.idle()
    assert (log, [goal.status for goal in ops.goals]) == ([1], ["achieved"])


async def test_a_clean_up_that_spends_the_budget_lets_no_other_plan_begin():
    ops, log = BDIAgent("ops"), []

    async def spend(it):
        while True:
            await it.ctx.call_model(metered(), ASK)

    @ops.plan("deploy", cleanup=spend)
    async def first(it):
        raise ToolError("the cache is cold")

    @ops.plan("deploy")
    async def second(it):
        log.append("second")

    result = await ops.run("deploy", budget=Budget(tokens=250))
    assert (type(result.error), log) == (BudgetExceeded, [])


@jumping_clock
async def test_a_rule_that_reconsiders_is_dropped_once_its_condition_is_false():
    ops, log = BDIAgent("ops"), []

    @ops.rule(lambda beliefs: beliefs.get("hot"), reconsider=True, cleanup=lambda it: log.append(0))
    async def cool(it):
        await anyio.sleep(10)
        log.append("finished")

    async with Runtime() as runtime:
        await runtime.start(ops)
        for hot in (True, False):
            await ops.beliefs.set("hot", hot)
            await anyio.sleep(1)
        await runtime.idle()
    assert log == [0]


async def test_dropping_an_unknown_goal_is_refused_and_an_ended_one_changes_nothing(runtime):
    ops, _ = noting()
    await runtime.start(ops)
    goal = await ops.goals.wait(ops.goals.add(Goal("note", params={"n": 1})))
    ops.goals.drop(goal)
    assert goal.status == "achieved"
    with pytest.raises(NotFound, match="no goal or run 'other'"):
        ops.goals.drop("other")


async def test_a_goal_whose_id_was_used_before_a_restart_for_another_task_fails():
    store, ended = MemoryStore(), []
    for n in (1, 2):
        ops, log = noting()
        async with Runtime(store=store) as runtime:
            await runtime.start(ops)
            goal = await ops.goals.wait(ops.goals.add(Goal("note", id="g", params={"n": n})))
            ended.append((goal.status, log))
    assert ended == [("achieved", [1]), ("failed", [])]
    assert "another task" in goal.reason


async def test_beliefs_that_a_failed_start_could_not_store_are_stored_by_the_next():
    store, ops = Unsteady(MemoryStore()), BDIAgent("ops")
    await ops.beliefs.set("n", 1)
    async with Runtime(store=store) as runtime:
        store.fail("commit", "belief")
        with pytest.raises(StoreError):
            await runtime.start(ops)
        await runtime.start(ops)
    await (stored := StoreBeliefs(store, "ops")).refresh()
    assert stored["n"] == 1


async def test_a_write_that_the_store_refuses_is_not_believed():
    store, heard = Unsteady(MemoryStore()), []
    beliefs = StoreBeliefs(store, "ops", {"n": 1})
    beliefs.watch(heard.append)
    store.fail("commit", "belief")
    with pytest.raises(StoreError):
        await beliefs.set("n", 2)
    assert (beliefs["n"], heard) == (1, [])


@pytest.mark.parametrize("apart", [False, True], ids=["own beliefs", "on another store"])
async def test_a_replay_misses_what_was_absent_and_writes_nothing_again(runtime, apart):
    pay, paid = bank(approval=True)
    beliefs = StoreBeliefs(MemoryStore(), "shared") if apart else None
    ops = BDIAgent("ops", beliefs=beliefs, tools=[pay])

    @ops.plan("refund")
    async def refund(it):
        cents, known = it.beliefs.get("cents", 5), it.beliefs.belief("cents")
        await it.beliefs.update("refunds", lambda n: n + 1, default=0)
        await it.ctx.call_tool("pay", {"cents": cents})
        return known is None

    await runtime.start(ops)
    paused = await ops.run("refund")
    await ops.beliefs.set("cents", 900)
    await runtime.approve(paused.pending[0].id)
    assert (await runtime.resume(paused.run_id)).unwrap() is True
    assert (paid, ops.beliefs["refunds"]) == ([5], 1)


async def test_a_plan_that_only_achieves_sub_goals_lets_other_tasks_run():
    ops = BDIAgent("ops")

    @ops.plan("look")
    async def look(it):
        return it.beliefs.get("ready")

    @ops.plan("poll")
    async def poll(it):
        for _ in range(1000):
            if await it.achieve("look"):
                return "ready"

    async def get_ready():
        while not any(goal.status == "active" for goal in ops.goals) and not results:
            await anyio.lowlevel.checkpoint()
        await ops.beliefs.set("ready", True)

    results = []
    async with Runtime() as runtime, anyio.create_task_group() as tasks:
        await runtime.start(ops)
        tasks.start_soon(get_ready)
        results.append(await ops.run("poll"))
    assert results[0].output == "ready"


async def test_a_plan_that_only_reads_is_stopped_at_the_journal_s_limit():
    ops = BDIAgent("ops", timeout=None)

    @ops.plan("count")
    async def count(it):
        for _ in range(260):
            for _ in range(1000):
                it.beliefs.get("n")
            await anyio.lowlevel.checkpoint()

    assert "250,000 records" in str((await ops.run("count")).error)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_sub_goals_begun_together_keep_their_own_records_wherever_a_turn_falls():
    ops, prices = BDIAgent("ops"), {"pen": 1, "car": 9000}

    @ops.plan("quote")
    async def quote(it):
        return await it.ctx.step("price", lambda: prices[it.goal.params["item"]])

    @ops.plan("buy")
    async def buy(it):
        quotes = await asyncio.gather(*(it.achieve("quote", item=item) for item in prices))
        await it.ctx.ask("Go on?")
        return quotes

    @ops.plan("look")
    async def look(it):
        await it.achieve("quote", item="pen")

    for _ in range(64):
        await ops.run("look")
        paused = await ops.run("buy")
        await ops.runtime.approve(paused.pending[0].id)
        assert (await ops.runtime.resume(paused.run_id)).output == [1, 9000]


async def test_a_plan_with_very_many_sub_goals_explains_only_the_latest():
    ops = BDIAgent("ops")

    @ops.plan("step")
    async def step(it):
        pass

    @ops.plan("walk")
    async def walk(it):
        for n in range(250):
            await it.achieve("step", n=n)

    story = ops.explain(await ops.run("walk"))
    assert "(100 earlier sub-goals are not shown)" in story
    assert '{"n":99}' not in story and '{"n":100}' in story
