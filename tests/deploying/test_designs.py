"""Blocking, checking and retrying, in the features that are particular to one kind of agent."""

import pytest

from agentkit import (
    Capability,
    File,
    FunctionAgent,
    MemoryStore,
    NoRoute,
    ReplayDiverged,
    Runtime,
    Task,
    ToolCall,
    tool,
)
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent, Goal, MemoryBeliefs
from agentkit_blackboard import Orchestrator
from agentkit_contractnet import Coordinator, NoWorker, Worker
from agentkit_loop import LoopAgent
from tests.deploying.shop import TASK, Shop, deployed, orchestrator
from tests.deploying.test_checking import Watched

SHIPPING = [Capability("ship", examples=[TASK])]


# The orchestrator


async def test_a_chosen_agent_that_is_gone_blocks_though_no_records_follow(store):
    def desk(*agents):
        return Orchestrator("desk", agents=agents, embedder="lexical", autonomy="supervised")

    shipper = Shop().agent("ship", capabilities=SHIPPING)
    async with deployed(store, old := desk(shipper)) as runtime:
        [item] = (await old.run(TASK, run_id="r")).pending
        [check] = await runtime.check_runs(desk())
        assert isinstance(check.error, ReplayDiverged)
        await runtime.approve(item.id)
    async with deployed(store, desk()) as runtime:
        assert "'orders', which is not here" in str((await runtime.resume("r")).error)
        assert (await runtime.inspect("r")).status == "blocked"
    async with deployed(store, desk(shipper)) as runtime:
        assert (await runtime.resume("r", approver=lambda item: True)).unwrap() == "shipped"


async def test_an_error_that_a_retry_got_past_wakes_no_handler(runtime):
    shop = Shop("ship", "apologise")
    [desk] = orchestrator(shop.script("ship"))
    desk.add(shop.agent("apologise", name="support"), on="error", posts="result")
    await runtime.start(desk)
    assert not (await desk.run(TASK, run_id="r")).ok
    shop.broken.clear()
    assert (await runtime.retry("r")).ok
    assert shop.effects == ["ship"]


async def test_a_retry_routes_again_if_no_agent_fitted(runtime):
    await runtime.start(desk := Orchestrator("desk", embedder="lexical"))
    assert isinstance((await desk.run(TASK, run_id="r")).error, NoRoute)
    desk.add(Shop().agent(capabilities=SHIPPING))
    assert (await runtime.retry("r")).unwrap() == "shipped"


# Auctions


async def test_a_retry_holds_the_auction_again_if_nobody_bid(runtime):
    await runtime.start(pool := Coordinator("pool", bid_window=0.01))
    assert isinstance((await pool.run(TASK, run_id="r")).error, NoWorker)
    second = await runtime.retry("r")
    assert isinstance(second.error, NoWorker)
    await runtime.start(Worker(Shop().agent(), net="pool"))
    assert (await runtime.retry(second.run_id)).unwrap() == "shipped"


async def test_a_retry_goes_on_with_the_last_of_several_awards(runtime):
    shop = Shop("ship", idempotent=True)
    workers = [Worker(shop.agent("ship", name=name), net="pool") for name in "ab"]
    await runtime.start(pool := Coordinator("pool", attempts=3), *workers)
    assert (await pool.run(TASK, run_id="r")).status == "failed"
    shop.broken.clear()
    assert (await runtime.retry("r")).ok
    assert (shop.effects, len(shop.keys), shop.keys[3]) == (["ship"], 4, shop.keys[2])


async def test_a_retried_streamed_task_reports_under_its_own_id(runtime):
    shop, pool = Shop("ship"), Coordinator("pool", attempts=1, tasks={"7": TASK})
    await runtime.start(pool, Worker(shop.agent("charge", "ship"), net="pool"))
    await runtime.idle()
    assert not pool.results["7"].ok
    shop.broken.clear()
    await runtime.retry("pool/7")
    assert {key: result.output for key, result in pool.results.items()} == {"7": "shipped"}


async def test_a_streamed_task_that_is_blocked_has_no_result(store):
    shop = Shop()

    def net(*steps):
        pool = Coordinator("pool", tasks={"7": TASK})
        return pool, Worker(shop.agent(*steps), net="pool")

    async with deployed(store, *net("charge", "wait")) as runtime:
        await runtime.idle()
    async with deployed(store) as runtime:
        await runtime.signal("pool/7", "go")
    async with deployed(store, *(new := net("check", "charge", "wait"))) as runtime:
        await runtime.idle()
        assert (await runtime.inspect("pool/7")).status == "blocked"
        assert (dict(new[0].results), new[0].complete) == ({}, False)


# BDI


def ops_with(work, **options):
    ops = BDIAgent("ops", **options)
    ops.plan("fulfil", name="usual")(lambda it: work(it.ctx))
    return ops


async def a_bug(ctx):
    raise KeyError("a bug")


@pytest.mark.parametrize("changed", [[a_bug], []], ids=["raises", "finishes early"])
async def test_a_background_goal_that_blocks_stays_open_with_its_dependents(changed, store):
    shop = Shop()

    def ops(*steps):
        ops = ops_with(shop.script(*steps))
        ops.plan("notify", name="mail")(lambda it: shop.script("notify")(it.ctx))
        return ops

    async with deployed(store, old := ops("charge", "wait", "ship")) as runtime:
        first = await old.goals.add(Goal("fulfil", id="first"))
        await old.goals.add(Goal("notify", id="second", depends_on=["first"]))
        await runtime.idle()
    async with deployed(store, new := ops(*changed)) as runtime:
        await runtime.idle()
        assert (await runtime.inspect(first.run_id)).status == "blocked"
        assert [goal.ended for goal in new.goals] == [False, False]
        await runtime.signal(first.run_id, "go")
    async with deployed(store, ops("charge", "wait", "ship")) as runtime:
        await runtime.idle()
    assert shop.effects == ["charge", "ship", "notify"]


async def test_a_cancelled_goal_whose_undo_waits_for_a_person_is_not_achieved(store):
    shop = Shop("undo charge")
    options = {"max_intentions": 1, "undo_on_failure": True, "tools": [shop.act]}
    async with deployed(
        store, old := ops_with(shop.script("charge", "wait"), **options)
    ) as runtime:
        goal = await old.goals.add(Goal("fulfil", id="first"))
        await runtime.idle()
    async with deployed(store) as runtime:
        await runtime.cancel(goal.run_id)
    async with deployed(
        store, new := ops_with(shop.script("charge", "wait"), **options)
    ) as runtime:
        await runtime.idle()
        assert (await runtime.inspect(goal.run_id)).status == "undoing"
        assert new.goals.get("first").status == "dropped"


async def test_a_retry_chooses_again_if_no_plan_applied(runtime):
    ops = BDIAgent("ops")
    ops.plan("outer", name="outer")(lambda it: it.achieve("fulfil"))
    ops.plan("fulfil", name="usual", when=lambda b: b.get("in stock"))(lambda it: "shipped")
    await runtime.start(ops)
    assert not (await ops.run("outer", run_id="r")).ok
    await ops.beliefs.set("in stock", True)
    assert (await runtime.retry("r")).unwrap() == "shipped"


@pytest.mark.parametrize("durable", [False, True])
async def test_a_retry_waits_again_for_a_condition(durable, runtime):
    ops = BDIAgent("ops")

    @ops.plan("fulfil")
    async def usual(it):
        await it.wait_until(lambda b: b.get("in stock"), timeout=0.01, durable=durable)
        return "shipped"

    await runtime.start(ops)
    await ops.run("fulfil", run_id="r")
    assert not (await runtime.wait("r")).ok
    await ops.beliefs.set("in stock", True)
    assert (await runtime.retry("r")).unwrap() == "shipped"


async def test_a_retry_does_not_repeat_a_parallel_goal_that_succeeded(runtime):
    shop = Shop("ship")
    ops = ops_with(shop.script("ship"))
    ops.plan("all", name="all")(lambda it: it.achieve(["fulfil", "count"]))

    @ops.plan("count")
    async def count(it):
        await it.beliefs.set("orders", it.beliefs.get("orders", 0) + 1)

    await runtime.start(ops)
    assert not (await ops.run("all", run_id="r")).ok
    shop.broken.clear()
    assert (await runtime.retry("r")).ok
    assert ops.beliefs.get("orders") == 1


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("started", [False, True])
async def test_a_check_leaves_no_goal_or_belief_in_a_delegate(started, shared, store):
    fired = []

    def agents():
        ops = BDIAgent("ops", beliefs=MemoryBeliefs() if shared else None)

        @ops.plan("fulfil")
        async def usual(it):
            await it.beliefs.set("orders", 1)
            await it.beliefs.replace("stock.", {"stock.a": 1})
            it.spawn("notify")
            await it.ctx.wait_for_signal("go")

        ops.plan("notify", name="mail")(lambda it: fired.append(1))
        return FunctionAgent(delegating_to(ops), name="boss"), ops

    async with deployed(store, *(old := agents())) as runtime:
        await old[0].run("fulfil", run_id="r")
        await runtime.idle()
    boss, ops = agents()
    async with deployed(store, *[ops] * started) as runtime:
        assert [check.error for check in await runtime.check_runs(boss)] == [None]
        assert ([*ops.goals], fired) == ([], [1])


def delegating_to(agent):
    async def boss(prompt, ctx):
        return await ctx.delegate(agent, prompt)

    return boss


# The loop


def chat_with(shop, **options):
    def reply(request):
        step = sum(message.role == "tool" for message in request.messages)
        return ToolCall(str(step), *[("act", '{"what": "charge"}'), ("hold", "{}")][step])

    return LoopAgent("chat", model=FunctionModel(reply), tools=[shop.act, hold], **options)


@tool(approval=True)
def hold() -> None:
    """Wait for a person."""


async def test_a_check_writes_nothing_to_a_separate_session_store(store):
    shop, task = Shop(), Task(TASK, files=[File.from_bytes(b"hello", "text/plain")])
    async with deployed(store, chat := chat_with(shop, sessions=MemoryStore())):
        assert (await chat.run(task, run_id="r", session_id="s")).status == "paused"
    watched = Watched(MemoryStore())
    [check] = await Runtime(store=store).check_runs(chat_with(shop, sessions=watched))
    assert (check.error, watched.writes) == (None, [])


async def test_a_blocked_turn_that_is_cancelled_keeps_its_calls_in_the_session(store):
    shop = Shop()
    async with deployed(store, chat := chat_with(shop)):
        await chat.run(TASK, run_id="r", session_id="s")
    [before] = await store.list("waiting-")

    async def broken(ctx):
        return (await ctx.step("new", lambda: "a value")) and chat.model

    async with deployed(store, chat := chat_with(shop)) as runtime:
        chat.model = broken
        assert isinstance((await runtime.resume("r")).error, ReplayDiverged)
    [after] = await store.list("waiting-")
    assert after.value["turn"]["messages"] == before.value["turn"]["messages"]
