"""A replay that diverges blocks its run, and matching code finishes it."""

import anyio
import pytest

from agentkit import FunctionAgent, MemoryBus, Queue, ReplayDiverged, Runtime, tool
from tests.deploying.shop import DESIGNS, TASK, Shop, deployed, journal_of, remote

OLD = ("charge", "wait", "ship")
NEW = ("check", *OLD)


async def pause(store, agents, **options):
    async with deployed(store, *agents) as runtime:
        result = await runtime.submit(agents[0], TASK, run_id="r", **options).result()
        assert result.status == "paused", result


async def until(runtime, status, run_id="r"):
    with anyio.fail_after(30):
        while (await runtime.inspect(run_id)).status != status:
            await anyio.sleep(0.01)


async def bug(ctx):
    raise KeyError("sku")


@pytest.mark.parametrize("changed", [NEW, (bug,), ()], ids=["added call", "bug", "removed calls"])
@pytest.mark.parametrize("design", DESIGNS)
async def test_a_rollback_finishes_a_run_that_new_code_blocked(design, changed, store):
    shop = Shop()
    await pause(store, design(shop.script(*OLD), undo_on_failure=True))
    before = await journal_of(store, "r")
    async with deployed(store, *design(shop.script(*changed), undo_on_failure=True)) as runtime:
        result = await runtime.resume("r")
        assert result.status == "failed"
        assert isinstance(result.error, ReplayDiverged)
        [listed] = await runtime.runs(status="blocked", roots_only=True)
        assert str(listed.error) == str(result.error)
        assert isinstance((await runtime.wait("r")).error, ReplayDiverged)
        await runtime.signal("r", "go")
    assert await journal_of(store, "r") == before
    async with deployed(store, *design(shop.script(*OLD), undo_on_failure=True)) as runtime:
        [recovered] = await runtime.recover()
        assert recovered.unwrap() == "shipped"
        assert (await runtime.inspect("r")).error is None
    assert shop.effects == ["charge", "ship"]


async def test_the_error_names_the_record_the_call_and_the_remedies(store):
    shop = Shop()
    await pause(store, [shop.agent(*OLD, version="1")])
    async with deployed(store, shop.agent(*NEW, version="2")) as runtime:
        text = str((await runtime.resume("r")).error)
        assert (await runtime.inspect("r")).version == "1"
    for part in ('has the call act({"what":"charge"})', 'call act({"what":"check"})', "roll back"):
        assert part in text
    assert "ctx.patched()" in text


async def test_what_new_code_records_before_it_diverges_is_not_stored(store):
    async def harmless(ctx):
        ctx.record("now", lambda: 1)
        await ctx.charge(tokens=7)
        await ctx.delegate(FunctionAgent(lambda: "hello", name="greeter"), "hi")
        with pytest.raises(Exception, match="not registered"):
            await ctx.call_tool("missing")

    shop = Shop()
    await pause(store, [shop.agent(*OLD)])
    before = await journal_of(store, "r")
    async with deployed(store, shop.agent(harmless, *NEW)) as runtime:
        await runtime.resume("r")
    assert await journal_of(store, "r") == before
    # If the rest of the replay matches, those records are kept, and a rollback passes over them.
    async with deployed(store, shop.agent(harmless, *OLD)) as runtime:
        assert (await runtime.resume("r")).status == "paused"
    assert await journal_of(store, "r") != before
    async with deployed(store, shop.agent(*OLD)) as runtime:
        await runtime.signal("r", "go")
        assert (await runtime.wait("r")).ok
        assert (await runtime.usage()).total_tokens == 7


async def test_each_process_tries_a_blocked_run_once_so_old_code_finishes_it(store):
    shop, tries = Shop(), []

    async def count(ctx):
        tries.append(ctx.run_id)

    await pause(store, [shop.agent(*OLD)])
    async with deployed(store, shop.agent(count, *NEW), auto_recover=True) as new:
        await new.signal("r", "go")
        await until(new, "blocked")
        await anyio.sleep(1.2)
        assert tries == ["r"]
        async with deployed(store, shop.agent(*OLD), auto_recover=True):
            await until(new, "completed")
    assert shop.effects == ["charge", "ship"]


async def test_rolling_back_only_a_worker_finishes_its_callers_run(store):
    shop, bus = Shop(), MemoryBus()
    boss, helper = remote(shop.script(*OLD))
    async with deployed(store, boss, bus=bus, auto_recover=True) as front:
        async with deployed(store, helper, bus=bus):
            assert (await boss.run(TASK, run_id="r")).status == "paused"
        async with deployed(store, remote(shop.script(*NEW))[1], bus=bus, auto_recover=True):
            await front.signal("r", "go")
            await until(front, "blocked")
            assert len(await front.runs(status="blocked")) == 2
        async with deployed(store, helper, bus=bus, auto_recover=True):
            await until(front, "completed")
    assert shop.effects == ["charge", "ship"]


async def test_a_blocked_run_gives_up_its_place_and_can_be_cancelled(store):
    shop, queue = Shop(), Queue("one", concurrency=1)
    await pause(store, [shop.agent(*OLD)], queue=queue)
    async with deployed(store, new := shop.agent(*NEW)) as runtime:
        assert isinstance((await runtime.resume("r")).error, ReplayDiverged)
        assert (await runtime.submit(new, TASK, queue=queue).result()).status == "paused"
        assert isinstance((await runtime.resume("r")).error, ReplayDiverged)
        assert await runtime.cancel("r")
        assert not await runtime.runs(status="blocked")
        assert not await store.list("blocked/")


async def test_a_blocked_run_is_listed_on_every_store(store_url):
    shop, steps = Shop(), [*OLD]

    async def work(ctx):
        return await shop.script(*steps)(ctx)

    async with Runtime(store=store_url) as runtime:
        await runtime.start(agent := FunctionAgent(work))
        await agent.run(TASK, run_id="r")
        steps.insert(0, "check")
        await runtime.signal("r", "go")
        await until(runtime, "blocked")
        assert [run.run_id for run in await runtime.runs(status="blocked")] == ["r"]
        del steps[0]
        assert (await runtime.resume("r")).ok


def patched(shop, name="fraud"):
    async def check(ctx):
        if ctx.patched(name):
            await ctx.call_tool(shop.act, {"what": "check"})

    return check


async def test_a_patch_applies_only_where_a_run_has_not_passed(store):
    shop = Shop()
    await pause(store, [shop.agent(*OLD)])
    new = shop.agent(patched(shop), "charge", "wait", patched(shop, "late"), "ship")
    async with deployed(store, new) as runtime:
        await runtime.signal("r", "go")
        assert (await runtime.wait("r")).ok
        assert shop.effects == ["charge", "check", "ship"]
        await new.run(TASK, run_id="new")
    # Once the old runs have ended, the check can go, and the new run's marker is ignored.
    async with deployed(store, shop.agent("check", *OLD)) as runtime:
        await runtime.signal("new", "go")
        assert (await runtime.wait("new")).ok
    assert shop.effects[3:] == ["check", "charge", "ship"]


async def test_a_sibling_branch_does_not_count_for_a_patch_but_an_enclosing_scope_does(store):
    shop, answers = Shop(), {}

    def build(is_new):
        async def ask(ctx, name):
            if is_new:
                answers[name] = ctx.patched(name)

        async def work(ctx):
            with ctx.scope("early") as inner:
                await ask(inner, "enclosed")
            await ctx.call_tool(shop.act, {"what": "charge"})
            await ctx.gather(lambda branch: ask(branch, "sibling"), shop.script("ship", "wait"))

        return FunctionAgent(work)

    await pause(store, [build(False)])
    for _ in range(2):
        async with deployed(store, build(True)) as runtime:
            assert (await runtime.resume("r")).status == "paused"
        assert answers == {"enclosed": False, "sibling": True}


async def test_a_bug_in_a_tool_that_was_waiting_blocks_the_run(store):
    def build(*steps):
        waiting = tool(shop.script(*steps), name="waiting", idempotent=True)
        return shop.agent(lambda ctx: ctx.call_tool(waiting))

    shop = Shop()
    await pause(store, [build(*OLD)])
    async with deployed(store, build(bug)) as runtime:
        assert "raised KeyError('sku')" in str((await runtime.resume("r")).error)
    async with deployed(store, build(*OLD)) as runtime:
        assert (await runtime.resume("r")).status == "paused"


async def test_no_timeout_runs_while_a_replay_diverges(store, monkeypatch):
    monkeypatch.setattr("agentkit._runs._run.CATCH_UP_TIME", 0.6)
    shop = Shop()
    async with deployed(store, agent := shop.agent("charge", "wait")):
        used = (await agent.run(TASK, run_id="r", timeout=0.5)).duration
    async with deployed(store, shop.agent("check", "charge", "wait")) as runtime:
        await runtime.resume("r")
        info = await runtime.inspect("r")
        assert (info.status, info.result.duration) == ("blocked", pytest.approx(used))


async def test_a_charge_by_new_code_does_not_stand_in_the_way_of_a_rollback(store):
    shop = Shop()
    async with deployed(store, agent := shop.agent("charge", "wait")):
        await agent.run(TASK, run_id="r")
    changed = shop.agent(lambda ctx: ctx.charge(tokens=5), "check", "charge", "wait")
    async with deployed(store, changed) as runtime:
        assert not (await runtime.resume("r")).ok
        await runtime.signal("r", "go")
    async with deployed(store, shop.agent("charge", "wait")) as runtime:
        assert (await runtime.resume("r")).unwrap() == "shipped"


async def test_the_call_at_which_a_run_blocks_is_not_among_its_events(store):
    shop = Shop()
    async with deployed(store, agent := shop.agent("charge", "wait", "ship")) as runtime:
        await runtime.submit(agent, TASK, run_id="r", record_events=True).result()
    async with deployed(store, shop.agent("check", "charge", "wait", "ship")) as runtime:
        await runtime.resume("r")
        await runtime.signal("r", "go")
    async with deployed(store, agent) as runtime:
        await runtime.resume("r")
        async with runtime.watch("r") as events:
            calls = [event.arguments["what"] async for event in events if event.type == "tool_call"]
    assert calls == ["charge", "ship"]
