"""Retries, checks and resumes, when a second thing goes wrong on top of the first."""

from typing import Annotated

import anyio
import pytest
from pydantic import Field

from agentkit import (
    AgentLost,
    Budget,
    Context,
    Delete,
    FunctionAgent,
    MemoryBus,
    MemoryStore,
    NotFound,
    OutcomeUnknown,
    PolicyDenied,
    Rejected,
    ReplayDiverged,
    Retry,
    Runtime,
    StoreError,
    ToolError,
    UsageError,
    tool,
)
from tests.deploying.shop import TASK, Shop, deployed, remote
from tests.outages import Unsteady
from tests.support import bank, jumping_clock


def payer(pay, **options):
    async def orders(ctx):
        return await ctx.call_tool("pay", {"cents": 5})

    return FunctionAgent(orders, tools=[pay], **options)


# Retrying a run


async def test_a_retry_keeps_the_output_of_a_tool_whose_middleware_failed_after_it(store):
    pay, paid = bank()
    is_broken = True

    async def audit(call, proceed):
        output = await proceed(call)
        if is_broken:
            raise ToolError("The audit log is full.")
        return output

    async with deployed(store, agent := payer(pay), middleware=[audit]) as runtime:
        assert not (await agent.run(TASK, run_id="r")).ok
        is_broken = False
        assert ((await runtime.retry("r")).output, paid) == ("paid 5", [5])


async def test_a_retry_asks_again_about_the_call_that_was_rejected(runtime):
    pay, paid = bank(approval=True)
    await runtime.start(agent := payer(pay))
    await runtime.reject((await agent.run(TASK, run_id="r")).pending[0].id)
    assert isinstance((await runtime.resume("r")).error, Rejected)
    retried = await runtime.retry("r")
    assert ([item.kind for item in retried.pending], paid) == (["approval"], [])
    await runtime.approve(retried.pending[0].id)
    assert ((await runtime.resume(retried.run_id)).output, paid) == ("paid 5", [5])


async def test_a_misspelt_model_does_not_use_up_the_retry(runtime):
    shop = Shop("ship")
    await runtime.start(agent := shop.agent("ship"))
    await agent.run(TASK, run_id="r")
    with pytest.raises(UsageError, match="olama"):
        await runtime.retry("r", model="olama:qwen3")
    assert (await runtime.inspect("r")).retried_as is None


async def test_a_retry_does_not_start_afresh_a_child_whose_journal_has_been_deleted(store):
    shop = Shop("ship")
    async with deployed(store, *(agents := remote(shop.script("charge", "ship")))) as runtime:
        await agents[0].run(TASK, run_id="r")
        [child] = await runtime.runs(agent="helper")
        await store.commit([Delete(f"run/{child.run_id}")])
        shop.broken.clear()
        retried = await runtime.retry("r")
    assert (type(retried.error), shop.effects) == (NotFound, ["charge"])
    assert "cannot tell which of its calls were made" in str(retried.error)


async def test_a_retry_starts_afresh_a_deleted_child_that_had_made_no_call(store):
    shop, is_broken = Shop(), True

    async def check(ctx):
        if is_broken:
            raise ToolError("The depot is closed.")

    async with deployed(store, *(agents := remote(shop.script(check, "ship")))) as runtime:
        await agents[0].run(TASK, run_id="r")
        [child] = await runtime.runs(agent="helper")
        await store.commit([Delete(f"run/{child.run_id}")])
        is_broken = False
        assert ((await runtime.retry("r")).output, shop.effects) == ("shipped", ["ship"])


@jumping_clock
async def test_a_retry_takes_over_a_lost_child_that_is_still_open_on_a_store_of_its_own(store):
    shop, bus, own_store = Shop(), MemoryBus(), MemoryStore()
    boss, helper = remote(shop.script("charge", lambda ctx: anyio.sleep(5), "ship"))
    async with deployed(store, boss, bus=bus) as near:
        async with deployed(own_store, helper, bus=bus):
            handle = await near.submit(boss, TASK, run_id="r")
            await anyio.sleep(1)
        await near.approve((await handle.result()).pending[0].id)
        assert type((await near.resume("r")).error) is AgentLost
        async with deployed(own_store, helper, bus=bus) as far:
            assert (await near.retry("r")).output == "shipped"
            assert sorted(run.status for run in await far.runs()) == ["cancelled", "completed"]
    assert shop.effects == ["charge", "ship"]


# A tool's own failures


async def break_when_cancelled(began):
    began.set()
    try:
        await anyio.sleep_forever()
    finally:
        raise ConnectionError("The connection was closed.")


async def test_an_error_that_a_shutdown_causes_in_a_tool_is_no_reason_to_try_it_again(store):
    began, tries = anyio.Event(), []

    @tool(retry=Retry(on=ConnectionError))
    async def pay(cents: int) -> str:
        tries.append(cents)
        await break_when_cancelled(began)

    async with deployed(store, agent := payer(pay)) as runtime:
        await runtime.submit(agent, TASK, run_id="r")
        await began.wait()
    async with deployed(store, agent) as runtime:
        paused = await runtime.resume("r")
    assert ([item.kind for item in paused.pending], tries) == (["in_doubt"], [5])


async def test_a_reconcile_that_raises_because_of_a_shutdown_is_asked_again(store, caplog):
    began = anyio.Event()

    async def find(arguments, ctx):
        return "found" if began.is_set() else await break_when_cancelled(began)

    @tool(reconcile=find)
    async def pay(cents: int) -> str:
        raise OutcomeUnknown("The bank did not answer.")

    async with deployed(store, agent := payer(pay)) as runtime:
        await runtime.submit(agent, TASK, run_id="r")
        await began.wait()
    async with deployed(store, agent) as runtime:
        assert (await runtime.resume("r")).output == "found"
    assert "reconcile function" not in caplog.text


async def test_output_from_reconcile_is_as_untrusted_as_the_tool(runtime):
    @tool(untrusted=True, reconcile=lambda arguments, ctx: "found")
    async def pay(cents: int) -> str:
        raise OutcomeUnknown("The bank did not answer.")

    await runtime.start(agent := payer(pay))
    result = await agent.run(TASK)
    assert (result.output, result.trust) == ("found", "untrusted")


async def test_a_reconcile_that_was_deployed_after_a_crash_gets_the_calls_key(store):
    began, keys = anyio.Event(), []

    async def pay(cents: int, ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        began.set()
        await anyio.sleep_forever()

    async def find(arguments, ctx):
        keys.append(ctx.idempotency_key)
        return "found"

    async with deployed(store, agent := payer(tool(pay))) as runtime:
        await runtime.submit(agent, TASK, run_id="r")
        await began.wait()
    async with deployed(store, payer(tool(pay, reconcile=find, untrusted=True))) as runtime:
        result = await runtime.resume("r")
    assert (result.output, result.trust, keys[1:]) == ("found", "untrusted", keys[:1])


async def test_a_second_caller_of_an_untrusted_once_tool_becomes_untrusted_too(runtime):
    pay, paid = bank(once=True, untrusted=True)
    results = []

    async def orders(ctx):
        async def branch(inner):
            results.append(await inner.delegate(payer(pay), TASK))

        await ctx.gather(branch, branch)

    await runtime.start(agent := FunctionAgent(orders, name="boss"))
    await agent.run(TASK)
    assert ([result.trust for result in results], paid) == (["untrusted"] * 2, [5])


async def test_a_long_retry_delay_inside_a_tool_that_is_not_idempotent_does_not_pause(
    runtime, clock
):
    tries = []

    @tool(retry=Retry(on=ConnectionError, delay=3600))
    async def book() -> str:
        tries.append(clock.now())
        if len(tries) == 1:
            raise ConnectionError
        return "booked"

    @tool
    async def pay(cents: int, ctx: Context) -> str:
        return await ctx.call_tool(book)

    await runtime.start(agent := payer(pay))
    assert (await agent.run(TASK)).output == "booked"
    assert (tries[1] - tries[0]).total_seconds() >= 3599


async def test_edited_arguments_that_new_code_refuses_block_the_run(store):
    pay, paid = bank(approval=True)

    @tool(name="pay", approval=True)
    async def capped(cents: Annotated[int, Field(le=6)]) -> str:
        return await pay(cents)

    async with deployed(store, agent := payer(pay)) as runtime:
        [item] = (await agent.run(TASK, run_id="r")).pending
        await runtime.approve(item.id, arguments={"cents": 7})
    async with deployed(store, payer(capped)) as runtime:
        assert isinstance((await runtime.resume("r")).error, ReplayDiverged)
    async with deployed(store, agent) as runtime:
        assert ((await runtime.resume("r")).output, paid) == ("paid 7", [7])


@pytest.mark.parametrize(("returned", "says"), [(None, "returned None"), ({}, "of type dict")])
async def test_an_input_guard_that_forgets_to_return_the_task_denies_it(returned, says):
    pay, paid = bank()
    result = await payer(pay, input_guard=lambda task, ctx: returned).run(TASK)
    assert (type(result.error), paid) == (PolicyDenied, [])
    assert says in str(result.error)


# Checking and recovering


async def test_a_check_raises_if_the_store_fails_instead_of_reporting_no_problem(store):
    async with deployed(store, agent := Shop().agent("wait")):
        await agent.run(TASK)
    async with Runtime(store=(unsteady := Unsteady(store))) as runtime:
        await runtime.runs()
        unsteady.fail("list", "open/")
        with pytest.raises(StoreError):
            await runtime.check_runs(agent)


async def test_a_run_that_is_deleted_while_it_is_checked_is_no_problem(store):
    async def delete_the_run(run):
        await operator.cancel("r")
        assert await operator.prune(older_than=0) == 1

    async with deployed(store, agent := Shop().agent("wait")) as operator:
        await agent.run(TASK, run_id="r")
        [check] = await Runtime(store=store, deps_factory=delete_the_run).check_runs(agent)
    assert check.error is None


@pytest.mark.parametrize("kind", [LookupError, NotFound])
async def test_deps_that_cannot_be_built_fail_the_check_and_the_recovery_of_only_that_run(
    store, kind
):
    def build(run):
        if run.run_id == "bad":
            raise kind("There is no such tenant.")
        return "deps"

    pay, paid = bank(approval=True)
    async with deployed(store, agent := payer(pay)) as runtime:
        for run_id in ("bad", "good"):
            await runtime.approve((await agent.run(TASK, run_id=run_id, deps="x")).pending[0].id)
    async with deployed(store, agent, deps_factory=build) as runtime:
        checks = {each.run_id: each.ok for each in await runtime.check_runs(agent)}
        errors = {each.run_id: type(each.error) for each in await runtime.recover()}
        assert (await runtime.inspect("bad")).status == "paused"
    assert checks == {"bad": False, "good": True}
    assert (errors, paid) == ({"bad": kind, "good": type(None)}, [5])


async def test_a_keyed_budget_holds_although_more_keys_are_used_than_are_cached(store, monkeypatch):
    monkeypatch.setattr("agentkit._storage._shared_budgets._MAX_IDLE_ACCOUNTS", 1)

    async def spend(ctx):
        await ctx.charge(tokens=60)
        await ctx.call_tool(bank()[0], {"cents": 5})

    async with deployed(store, agent := FunctionAgent(spend)):
        results = [await agent.run(TASK, budget=Budget(tokens=100, key=key)) for key in "abcabc"]
    assert [result.ok for result in results] == [True] * 3 + [False] * 3


async def test_a_paused_run_that_is_no_longer_remembered_resumes_from_the_store(store, monkeypatch):
    monkeypatch.setattr("agentkit._runs._manager._MAX_REMEMBERED", 1)
    pay, paid = bank(approval=True)
    async with deployed(store, agent := payer(pay)) as runtime:
        for paused in [await agent.run(TASK, budget=Budget(tokens=9)) for _ in range(3)]:
            await runtime.approve(paused.pending[0].id)
            assert (await runtime.resume(paused.run_id)).ok
    assert paid == [5, 5, 5]


async def test_a_cancellation_that_recovery_cannot_finish_is_left_for_the_next_one(store, caplog):
    pay, paid = bank(approval=True)
    async with deployed(unsteady := Unsteady(store), agent := payer(pay)) as runtime:
        await agent.run(TASK, run_id="cancelled")
        await runtime.approve((await agent.run(TASK, run_id="other")).pending[0].id)
        unsteady.fail("commit", "pending/")
        with pytest.raises(StoreError):
            await runtime.cancel("cancelled")
        unsteady.fail("commit", "pending/")
        assert [result.run_id for result in await runtime.recover()] == ["other"]
        assert "The cancellation of run 'cancelled' is still unfinished" in caplog.text
        assert await runtime.recover() == []
        assert (await store.list("pending/"), paid) == ([], [5])


@jumping_clock
async def test_a_woken_run_whose_journal_cannot_be_read_is_tried_again_only_later(store, caplog):
    class Garbling(Unsteady):
        is_garbling = True

        async def read(self, key, **options):
            return (
                [7] if self.is_garbling and key == "run/r" else await super().read(key, **options)
            )

    shop = Shop()
    async with deployed(store, agent := shop.agent("wait", "ship")):
        await agent.run(TASK, run_id="r")
    async with deployed(garbling := Garbling(store), agent) as runtime:
        await runtime.signal("r", "go")
        await anyio.sleep(20)
        assert (caplog.text.count("could not be resumed"), shop.effects) == (1, [])
        garbling.is_garbling = False
        await anyio.sleep(30)
        assert shop.effects == ["ship"]


# Replaying


async def test_shielded_clean_up_code_makes_no_call_in_a_run_that_is_blocked(store):
    shop = Shop()

    async def changed(ctx):
        try:
            await ctx.call_tool(shop.act, {"what": "check"})
        finally:
            with anyio.CancelScope(shield=True):
                await ctx.call_tool(shop.act, {"what": "release"})

    async with deployed(store, agent := shop.agent("charge", "wait")):
        await agent.run(TASK, run_id="r")
    async with deployed(store, shop.agent(changed)) as runtime:
        assert type((await runtime.resume("r")).error) is ReplayDiverged
    assert shop.effects == ["charge"]


@jumping_clock
async def test_shielded_clean_up_code_makes_its_call_if_the_run_is_cancelled_in_a_replay(store):
    shop = Shop()

    async def guarded(ctx):
        try:
            await anyio.sleep(10 if ctx.replaying else 0)
            await shop.script("charge", "wait")(ctx)
        finally:
            if not ctx.suspending:
                with anyio.CancelScope(shield=True):
                    await ctx.call_tool(shop.act, {"what": "release"})

    async with deployed(store, agent := shop.agent(guarded)) as runtime:
        await agent.run(TASK, run_id="r")
        handle = await runtime.submit_resume("r")
        await anyio.sleep(1)
        assert await runtime.cancel("r")
        assert [call.tool for call in (await handle.result()).calls] == ["act", "act"]
    assert shop.effects == ["charge", "release"]


@jumping_clock
async def test_a_new_call_waits_for_a_slow_replay_as_long_as_that_advances(store):
    shop = Shop()

    def rest(ctx):
        return anyio.sleep(0.04)

    slow = shop.script(rest, "charge", rest, "pack", rest, "label")

    async def both(ctx):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(slow, ctx)
            await (shop.script("ship")(ctx) if ctx.replaying else anyio.sleep_forever())

    async with deployed(store, agent := shop.agent(both)) as runtime:
        await runtime.submit(agent, TASK, run_id="r")
        await anyio.sleep(1)
    async with deployed(store, agent) as runtime:
        assert (await runtime.resume("r")).output == "shipped"
    assert shop.effects == ["charge", "pack", "label", "ship"]


@jumping_clock
async def test_a_check_goes_on_with_a_slow_branch_after_another_has_reached_its_end(store):
    shop = Shop()

    def version(step):
        slow = shop.script(lambda ctx: anyio.sleep(0.03), step)
        quick = shop.script(lambda ctx: anyio.sleep(0 if ctx.replaying else 9), "ship")
        return shop.agent(lambda ctx: ctx.gather(quick, slow))

    async with deployed(store, agent := version("charge")) as runtime:
        await runtime.submit(agent, TASK)
        await anyio.sleep(1)
    [same] = await Runtime(store=store).check_runs(version("charge"))
    [changed] = await Runtime(store=store).check_runs(version("pack"))
    assert (same.error, type(changed.error), shop.effects) == (None, ReplayDiverged, ["charge"])


# Erasing


async def test_erasing_a_user_reaches_their_usage_beyond_the_first_page(store):
    async def spend(times: str, ctx):
        for _ in range(int(times)):
            await ctx.charge(tokens=1)
            await ctx.step("rest", lambda: None)

    async with deployed(store, agent := FunctionAgent(spend)) as runtime:
        await agent.run("500", user_id="kim")
        await agent.run("3", user_id="sam")
        assert len(await store.list("usage/", limit=1000)) > 500
        await runtime.erase(user_id="sam")
        assert (await runtime.usage()).total_tokens == 500
