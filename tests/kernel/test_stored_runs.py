"""Resuming, recovering and cancelling a run from a runtime that did not begin it."""

import gc

import anyio
import pytest

from agentkit import (
    AgentkitError,
    Budget,
    BudgetExceeded,
    MemoryBus,
    MemoryStore,
    NotFound,
    Put,
    ReplayDiverged,
    Result,
    RunCancelled,
    Runtime,
    ToolError,
    UsageError,
)
from agentkit.plugin import hookimpl
from agentkit.testing import ScriptedModel
from tests.kernel.test_ownership import slow_payer
from tests.support import ASK, agent, bank, jumping_clock, metered


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/agents.db?synchronous=normal"


def clerk(name="clerk"):
    pay, paid = bank(approval=True)

    @agent(name, tools=[pay])
    async def clerk(ctx):
        return await ctx.call_tool("pay", {"cents": 5})

    return clerk, paid


async def test_without_its_agent_a_finished_run_gives_its_result_and_an_open_one_is_left(url):
    worker, paid = clerk()
    async with Runtime(store=url) as runtime:
        await runtime.start(worker)
        await worker.run("go", run_id="done", approver=lambda item: True)
        await runtime.approve((await worker.run("go", run_id="open")).pending[0].id)
    async with Runtime(store=url) as runtime:
        assert (await runtime.resume("done")).output == "paid 5"
        async with runtime.stream("done") as events:
            assert [event.result.output async for event in events] == ["paid 5"]
        with pytest.raises(NotFound, match="needs the agent 'clerk'"):
            await runtime.resume("open")
        assert await runtime.recover() == []
        assert ((await runtime.inspect("open")).status, paid) == ("paused", [5])


async def test_resuming_a_remote_child_resumes_its_caller(runtime):
    worker, paid = clerk()

    @agent("boss")
    async def boss(ctx):
        return "boss: " + (await ctx.delegate(ctx.runtime.remote("clerk"), "go")).unwrap()

    await runtime.start(boss, worker)
    await runtime.approve((await boss.run("go", run_id="r")).pending[0].id)
    [child] = await runtime.runs(agent="clerk")
    result = await runtime.resume(child.run_id)
    assert (result.run_id, result.output, paid) == ("r", "boss: paid 5", [5])


async def test_cancelling_a_paused_run_cancels_its_remote_children_at_any_depth(runtime):
    worker, paid = clerk()

    @agent("boss")
    async def boss(ctx):
        return await ctx.delegate(ctx.runtime.remote("clerk"), "go")

    await runtime.start(boss, worker)
    paused = await runtime.remote("boss").run("go")
    assert await runtime.cancel(paused.run_id)
    assert [run.status for run in await runtime.runs()] == ["cancelled"] * 3
    assert (await runtime.pending(), paid) == ([], [])
    assert type((await runtime.resume(paused.run_id)).error) is RunCancelled


@jumping_clock
async def test_a_background_run_that_is_cancelled_elsewhere_is_reported_to_its_agent():
    store, (worker, paid), told = MemoryStore(), clerk(), []

    async def on_cancelled(run_id):
        told.append(run_id)

    worker.on_cancelled = on_cancelled
    async with Runtime(store=store) as here, Runtime(store=store) as there:
        await here.start(worker)
        await here.submit(worker, "go", run_id="r", auto_resume=True).result()
        await there.cancel("r")
        await anyio.sleep(10)
    assert (told, paid) == (["r"], [])


@jumping_clock
async def test_the_answered_background_run_of_a_stopped_agent_waits_for_its_start():
    worker, paid = clerk()
    async with Runtime(store=MemoryStore()) as runtime:
        await runtime.start(worker)
        [item] = (await runtime.submit(worker, "go", auto_resume=True).result()).pending
        await runtime.stop(worker)
        await runtime.approve(item.id)
        await anyio.sleep(10)
        assert paid == []
        await runtime.start(worker)
        await anyio.sleep(10)
        assert paid == [5]


@jumping_clock
async def test_recover_leaves_alone_a_run_that_is_live_in_its_own_runtime():
    make, paid = slow_payer(10)
    async with Runtime(store=MemoryStore()) as runtime:
        await runtime.start(worker := make())
        handle = runtime.submit(worker, "go")
        await anyio.sleep(1)
        assert await runtime.recover() == []
        assert ((await handle.result()).output, len(paid)) == ("paid", 1)


@jumping_clock
async def test_a_call_in_doubt_cannot_run_again_with_other_arguments():
    store, (make, paid) = MemoryStore(), slow_payer(10)
    async with Runtime(store=store) as runtime:
        runtime.submit(make(), "go")
        await anyio.sleep(1)
    async with Runtime(store=store) as runtime:
        await runtime.start(make())
        [item] = (await runtime.recover())[0].pending
        with pytest.raises(UsageError, match="only run again as it was"):
            await runtime.approve(item.id, arguments={"cents": 1})
        assert (await runtime.pending(), len(paid)) == ([item], 1)


async def test_runs_that_shared_a_budget_still_share_it_after_a_restart(url):
    @agent()
    async def spender(ctx):
        await ctx.ask("Spend?")
        await ctx.charge(tokens=600)
        await ctx.call_model(metered(), ASK)

    async with Runtime(store=url) as runtime:
        budget = Budget(tokens=1000)
        for name in "ab":
            paused = await runtime.submit(spender, "go", run_id=name, budget=budget).result()
            await runtime.approve(paused.pending[0].id)
    del budget, runtime, paused
    gc.collect()
    async with Runtime(store=url) as runtime:
        await runtime.start(spender)
        results = await runtime.recover()
    assert BudgetExceeded in [type(result.error) for result in results]


@jumping_clock
async def test_what_a_remote_child_spent_before_a_pause_counts_after_a_restart():
    store, bus, model = MemoryStore(), MemoryBus(), metered()

    @agent("far")
    async def far(ctx):
        await ctx.call_model(model, ASK)
        await ctx.ask("Go on?")

    @agent("boss")
    async def boss(ctx):
        (await ctx.delegate(ctx.runtime.remote("far"), "go")).unwrap()
        for _ in range(10):
            await ctx.call_model(model, ASK)

    async with Runtime(store=store, bus=bus) as there:
        await there.start(far)
        async with Runtime(store=store, bus=bus) as here:
            await here.submit(boss, "go", run_id="r", budget=Budget(tokens=300)).result()
            await here.approve((await here.pending())[0].id)
        del here
        gc.collect()
        async with Runtime(store=store, bus=bus) as here:
            await here.start(boss)
            result = await here.resume("r")
    assert (type(result.error), result.usage.total_tokens) == (BudgetExceeded, 300)
    assert len(model.requests) == 3


async def test_a_branch_that_failed_and_succeeds_in_its_replay_is_a_divergence(runtime):
    (pay, paid), stock = bank(approval=True), []

    async def check(ctx):
        if not stock:
            raise ToolError("out of stock")

    @agent(tools=[pay])
    async def shop(ctx):
        try:
            await ctx.gather(check, check)
        except ToolError:
            await ctx.call_tool("pay", {"cents": 5})

    await runtime.start(shop)
    paused = await shop.run("go")
    await runtime.approve(paused.pending[0].id)
    stock.append("a crate")
    assert (type((await runtime.resume(paused.run_id)).error), paid) == (ReplayDiverged, [])


class Models:
    @hookimpl
    def register_models(self):
        return {"says": lambda text: ScriptedModel([text])}


@pytest.mark.parametrize(
    ("first", "again", "answer"),
    [("says:pinned", None, "pinned"), (metered(), "says:again", "again"), (None, None, "own")],
)
async def test_a_resume_elsewhere_keeps_a_named_model_and_takes_another(url, first, again, answer):
    @agent()
    async def writer(ctx):
        await ctx.ask("May I?")
        return (await ctx.call_model("says:own", ASK)).text

    async with Runtime(store=url, plugins=[Models()]) as runtime:
        await runtime.start(writer)
        await runtime.approve((await writer.run("go", run_id="r", model=first)).pending[0].id)
    async with Runtime(store=url, plugins=[Models()]) as runtime:
        await runtime.start(writer)
        with pytest.raises(UsageError, match="no option 'user_id'"):
            await runtime.resume("r", user_id="another")
        assert (await runtime.resume("r", model=again)).output == answer


@pytest.mark.parametrize(("model", "elsewhere"), [("says:b", "b"), (lambda own: "says:b", "own")])
async def test_a_model_given_to_a_resume_replaces_the_earlier_one(url, model, elsewhere):
    @agent()
    async def writer(ctx):
        said = []
        for _ in range(2):
            await ctx.ask("May I?")
            said += [(await ctx.call_model("says:own", ASK)).text]
        return said

    async with Runtime(store=url, plugins=[Models()]) as runtime:
        await runtime.start(writer)
        await runtime.approve((await writer.run("go", run_id="r", model="says:a")).pending[0].id)
        with pytest.raises(AgentkitError, match="sais"):
            await runtime.resume("r", model="sais:b")
        await runtime.approve((await runtime.resume("r", model=model)).pending[0].id)
    async with Runtime(store=url, plugins=[Models()]) as runtime:
        await runtime.start(writer)
        assert (await runtime.resume("r")).output == ["b", elsewhere]


async def test_fields_that_a_later_release_adds_are_passed_over(runtime):
    @agent(tools=[bank()[0]])
    async def asker(ctx):
        await ctx.call_tool("pay", {"cents": 5})
        await ctx.ask("May I?")

    await runtime.start(asker)
    paused = await asker.run("go")
    [entry] = await runtime.store.list("pending/")
    await runtime.store.commit([Put(entry.key, entry.value | {"later": 1})])
    assert await runtime.pending() == paused.pending
    data = paused.to_data()
    for part in data["usage"], *data["calls"], *data["pending"]:
        part["later"] = 1
    assert Result.from_data(data) == paused


@pytest.mark.parametrize(
    "misuse",
    [
        lambda ctx: ctx.scope("inner", timeout=1),
        lambda ctx: ctx.scope("inner", run_id="once"),
        lambda ctx: ctx.agent.run("again", run_id="once"),
    ],
)
async def test_an_option_that_work_inside_a_run_could_not_honour_is_refused(misuse):
    @agent()
    async def worker(ctx):
        await misuse(ctx)

    error = (await worker.run("go")).error
    assert isinstance(error, UsageError) and "run_id" in str(error)
