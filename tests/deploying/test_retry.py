"""`retry` continues a failed run without repeating what succeeded."""

import anyio
import pytest
from pydantic import BaseModel

from agentkit import (
    Budget,
    BudgetExceeded,
    FunctionAgent,
    InvalidOutput,
    MemoryBus,
    NotFound,
    Queue,
    Runtime,
    RunTimeout,
    ToolCall,
    ToolError,
    UsageError,
    tool,
)
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_loop import LoopAgent
from tests.deploying.shop import DESIGNS, TASK, Shop, deployed, loop, remote
from tests.support import ASK, metered


@pytest.mark.parametrize("design", [each for each in DESIGNS if each is not loop])
async def test_only_the_failed_call_is_made_again_with_its_key(design, store):
    shop = Shop("ship", "notify")
    work = shop.script("charge", "ship", "notify")
    async with deployed(store, *(agents := design(work))):
        assert not (await agents[0].run(TASK, run_id="r")).ok
    async with deployed(store, *design(work)) as runtime:
        shop.broken.remove("ship")
        second = await runtime.retry("r")
        assert "Cannot notify" in str(second.error)
        shop.broken.clear()
        assert (await runtime.retry("r")).run_id == second.run_id
        third = await runtime.retry(second.run_id)
        assert third.unwrap() == "shipped"
        assert [call.status for call in third.calls] == ["completed"] * 3
        info = await runtime.inspect(second.run_id)
        assert (info.status, info.retry_of, info.retried_as) == ("failed", "r", third.run_id)
    assert shop.effects == ["charge", "ship", "notify"]
    charge, ship, ship_again, notify, notify_again = shop.keys
    assert (ship, notify) == (ship_again, notify_again)
    assert len({charge, ship, notify}) == 3


async def test_a_child_in_another_process_is_continued(store):
    shop, bus = Shop("ship"), MemoryBus()
    boss, helper = remote(shop.script("charge", "ship"))
    async with deployed(store, boss, bus=bus) as front, deployed(store, helper, bus=bus):
        await boss.run(TASK, run_id="r")
        shop.broken.clear()
        assert (await front.retry("r")).ok
    assert shop.effects == ["charge", "ship"]


async def test_a_retry_works_on_every_store_and_in_a_queue(store_url):
    shop = Shop("ship")
    async with deployed(store_url, agent := shop.agent("charge", "ship")) as runtime:
        await runtime.submit(agent, TASK, run_id="r", queue=Queue("q", concurrency=1)).result()
        shop.broken.clear()
        handle = await runtime.submit_retry("r")
        assert (await handle.result()).ok
        assert (await runtime.inspect(handle.run_id)).queue == "q"
    assert shop.effects == ["charge", "ship"]


async def test_an_error_that_was_handled_stays_and_what_followed_the_failure_does_not(runtime):
    shop, model = Shop("coupon", "ship"), metered()

    async def orders(ctx):
        with pytest.raises(ToolError):
            await shop.script("coupon")(ctx)
        try:
            await shop.script("ship")(ctx)
        except ToolError:
            await ctx.call_model(model, ASK)
            await shop.script("apologise")(ctx)
            raise RuntimeError("The order failed.") from None
        return (await ctx.call_model(model, ASK)).text

    await runtime.start(agent := FunctionAgent(orders))
    await agent.run(TASK, run_id="r")
    shop.broken.clear()
    result = await runtime.retry("r")
    assert (result.output, result.usage.total_tokens) == ("answer 2", 200)
    assert shop.effects == ["apologise", "ship"]
    assert (await runtime.usage()).total_tokens == 200


async def test_branches_that_the_failure_cut_short_go_on(runtime):
    shop, is_slow = Shop("ship"), True

    async def slow(ctx):
        await shop.script("pack")(ctx)
        while is_slow:
            await anyio.sleep(1)
        return await shop.script("label")(ctx)

    async def failing(ctx):
        while "pack" not in shop.effects:
            await anyio.sleep(0.01)
        return await shop.script("ship")(ctx)

    async def orders(ctx):
        return await ctx.gather(failing, lambda c: c.delegate(c.runtime.remote("slow"), TASK)) and 1

    await runtime.start(agent := FunctionAgent(orders), FunctionAgent(slow))
    assert not (await agent.run(TASK, run_id="r")).ok
    is_slow, shop.broken = False, set()
    assert (await runtime.retry("r")).unwrap() == 1
    assert sorted(shop.effects) == ["label", "pack", "ship"]


async def test_a_plan_with_a_bug_and_a_clean_up_goes_on_once_it_is_fixed(runtime):
    shop, ops, prices = Shop(), BDIAgent("ops"), {}

    @ops.plan(TASK, cleanup=lambda it: shop.script("tidy")(it.ctx))
    async def fulfil(it):
        await shop.script("charge")(it.ctx)
        return prices["A"], await shop.script("ship")(it.ctx)

    await runtime.start(ops)
    await ops.run(TASK, run_id="r")
    prices["A"] = 5
    assert (await runtime.retry("r")).unwrap() == [5, "shipped"]
    assert shop.effects == ["charge", "tidy", "ship"]


@pytest.mark.parametrize("limit", [{"tool": 0.05}, {"run": 0.05}], ids=["tool", "run"])
async def test_a_call_whose_outcome_is_unknown_is_put_to_a_person(limit, runtime):
    calls = []

    @tool(timeout=limit.get("tool"))
    async def pay() -> str:
        calls.append(1)
        await anyio.sleep_forever()

    await runtime.start(agent := FunctionAgent(lambda ctx: ctx.call_tool(pay), name="payer"))
    await agent.run(TASK, run_id="r", timeout=limit.get("run"))
    paused = await runtime.retry("r", timeout=30)
    assert [item.kind for item in paused.pending] == ["in_doubt"]
    await runtime.resolve(paused.pending[0].id, "paid")
    assert ((await runtime.retry("r")).output, calls) == ("paid", [1])


async def test_a_plan_that_timed_out_goes_on(runtime):
    shop, ops, delays = Shop(), BDIAgent("ops"), [60, 0]

    @ops.plan(TASK)
    async def fulfil(it):
        await shop.script("charge")(it.ctx)
        await anyio.sleep(delays.pop(0))
        return await shop.script("ship")(it.ctx)

    await runtime.start(ops)
    assert isinstance((await ops.run(TASK, run_id="r", timeout=0.3)).error, RunTimeout)
    assert (await runtime.retry("r", timeout=30)).ok
    assert shop.effects == ["charge", "ship"]


async def test_a_rejected_call_is_asked_about_again(runtime):
    shop = Shop(approval=True)
    await runtime.start(agent := shop.agent("charge"))
    await agent.run(TASK, run_id="r", approver=lambda item: False)
    assert [item.kind for item in (await runtime.retry("r")).pending] == ["approval"]


async def test_after_a_limit_it_goes_on_under_the_new_one_and_keeps_its_spend(runtime):
    model, budget = metered(), Budget(tokens=100_000)

    async def thinker(ctx):
        return [(await ctx.call_model(model, ASK)).text for _ in range(3)]

    await runtime.start(agent := FunctionAgent(thinker))
    failed = await agent.run(TASK, run_id="r", budget=Budget(tokens=200))
    assert isinstance(failed.error, BudgetExceeded)
    still = await runtime.retry("r")
    assert isinstance(still.error, BudgetExceeded)
    result = await runtime.retry(still.run_id, budget=budget)
    assert result.unwrap() == ["answer 1", "answer 2", "answer 3"]
    assert result.usage.total_tokens == budget.spent_tokens == 300


async def test_a_shared_budget_is_not_charged_twice(runtime):
    shop, model, budget = Shop("ship"), metered(), Budget(tokens=100_000)
    await runtime.start(agent := shop.agent(lambda ctx: ctx.call_model(model, ASK), "ship"))
    await agent.run(TASK, run_id="r", budget=budget)
    shop.broken.clear()
    assert (await runtime.retry("r")).ok
    assert budget.spent_tokens == 100


class Order(BaseModel):
    count: int


async def test_after_an_invalid_output_the_model_is_asked_again(runtime):
    replies = ["many", '{"count": 2}']
    model = FunctionModel(lambda request: replies.pop(0))
    await runtime.start(chat := LoopAgent("chat", model=model, output_type=Order, output_retries=0))
    assert isinstance((await chat.run(TASK, run_id="r")).error, InvalidOutput)
    result = await runtime.retry("r")
    assert (result.output, result.steps) == (Order(count=2), 2)


def flaky_chat(shop, outages):
    def reply(request):
        if request.messages[-1].role == "user":
            return ToolCall("1", "act", '{"what": "charge"}')
        if outages:
            raise ConnectionError(outages.pop())
        return "done"

    return LoopAgent("chat", model=FunctionModel(reply), tools=[shop.act])


async def test_in_a_session_it_replaces_the_failed_turn(runtime):
    shop = Shop()
    await runtime.start(chat := flaky_chat(shop, ["down", "down"]))
    await chat.run("hello", run_id="r", session_id="s")
    assert (await runtime.retry((await runtime.retry("r")).run_id)).output == "done"
    messages = await chat.sessions.messages("s", user_id=None)
    assert [message.role for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert shop.effects == ["charge"]
    assert (await chat.run("again", session_id="s")).ok
    assert len(await chat.sessions.messages("s", user_id=None)) == 8


async def test_it_is_refused_once_the_session_has_moved_on(runtime):
    await runtime.start(chat := flaky_chat(Shop(), ["down"]))
    await chat.run("hello", run_id="r", session_id="s")
    await chat.run("somebody else", session_id="s", user_id="other")
    await chat.run("again", run_id="later", session_id="s")
    with pytest.raises(UsageError, match="session has moved on with run 'later'"):
        await runtime.retry("r")


async def test_it_inherits_signals_and_gets_those_sent_to_the_first_id(store):
    shop = Shop("ship")
    agent = shop.agent("wait", "ship", "wait", "wait")
    async with deployed(store) as sender, deployed(store, agent) as runtime:
        await agent.run(TASK, run_id="r")
        await runtime.stop(agent)
        for _ in range(2):
            await sender.signal("r", "go")
        await runtime.start(agent)
        assert not (await runtime.wait("r")).ok
        shop.broken.clear()
        assert (paused := await runtime.retry("r")).status == "paused"
        assert await runtime.prune(older_than=0) == 0
        await sender.signal("r", "go")
        assert (await runtime.wait(paused.run_id)).ok
        assert await runtime.prune(older_than=0) == 2
    assert not await store.list("signals/")


async def test_only_a_failed_root_run_whose_effects_stand_can_be_retried(runtime):
    shop = Shop("ship")
    undone = shop.agent("charge", "ship", name="undone", undo_on_failure=True)
    agents = [shop.agent(name="completed"), shop.agent("wait", name="paused"), undone]
    await runtime.start(*agents, *(pair := remote(shop.script("ship"))))
    for agent in (*agents, pair[0]):
        await agent.run(TASK, run_id=agent.name)
    [child] = await runtime.runs(agent="helper")
    for run_id, why in {
        "completed": "is completed, and only a failed run",
        "paused": "still open",
        "undone": "its calls were undone",
        child.run_id: "is a child of run 'boss'",
    }.items():
        with pytest.raises(UsageError, match=why):
            await runtime.retry(run_id)
    with pytest.raises(NotFound):
        await runtime.retry("nothing")
    with pytest.raises(UsageError, match="no option 'user_id'"):
        await runtime.retry("boss", user_id="sam")


async def test_a_process_without_the_agent_does_not_use_up_the_retry(store):
    async with deployed(store, agent := Shop("ship").agent("ship")):
        await agent.run(TASK, run_id="r")
    async with Runtime(store=store) as runtime:
        with pytest.raises(NotFound, match="needs the agent"):
            await runtime.retry("r")
        assert (await runtime.inspect("r")).retried_as is None


@pytest.mark.parametrize("together", [False, True])
async def test_a_delegate_that_succeeded_after_the_failure_is_not_run_again(together, runtime):
    shop, model = Shop("ship"), metered()
    writer = shop.agent(lambda ctx: ctx.call_model(model, ASK), name="writer")
    branches = [lambda ctx, a=a: ctx.delegate(a, TASK) for a in (shop.agent("ship"), writer)]

    async def boss(ctx):
        if together:
            return [each.unwrap() for each in await ctx.gather(*branches, limit=1)]
        return [each.unwrap() for each in [await branch(ctx) for branch in branches]]

    await runtime.start(agent := FunctionAgent(boss))
    await agent.run(TASK, run_id="r")
    shop.broken.clear()
    result = await runtime.retry("r")
    assert (result.ok, len(model.requests), result.usage.total_tokens) == (True, 1, 100)


async def test_a_gather_that_only_reacted_to_the_failure_is_not_replayed(runtime):
    shop, model = Shop("ship"), metered()

    async def orders(ctx):
        shipper = shop.agent("ship", name="shipper")
        results = await ctx.gather(lambda c: c.delegate(shipper, TASK), shop.script())
        replies = await ctx.gather(*[lambda c: c.call_model(model, ASK)] * 2, limit=1)
        results[0].unwrap()
        return [reply.text for reply in replies]

    await runtime.start(agent := FunctionAgent(orders))
    await agent.run(TASK, run_id="r")
    shop.broken.clear()
    assert (await runtime.retry("r")).output == ["answer 3", "answer 4"]


async def test_pruning_keeps_the_children_of_a_run_that_can_be_retried(store, clock):
    shop = Shop("ship")
    helper = shop.agent("charge", "ship", name="helper")

    async def boss(ctx):
        result = await ctx.delegate(ctx.runtime.remote("helper"), TASK)
        if not result.ok:
            await ctx.wait_for_signal("give up")
        return result

    async with deployed(store, agent := FunctionAgent(boss), helper) as runtime:
        await agent.run(TASK, run_id="r")
        await clock.advance(3600)
        await runtime.signal("r", "give up")
        await runtime.wait("r")
        assert await runtime.prune(older_than=1800) == 0
        assert await runtime.prune(older_than=0) == 2
