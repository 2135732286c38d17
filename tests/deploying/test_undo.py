"""`undo_on_failure` undoes each completed call once, newest first, or asks a person."""

import gc
from contextlib import suppress
from functools import partial

import anyio
import pytest

from agentkit import (
    Budget,
    Context,
    Delete,
    FunctionAgent,
    MemoryBus,
    NotExecuted,
    OutcomeUnknown,
    ReplayDiverged,
    RunCancelled,
    RunTimeout,
    StoreError,
    ToolError,
    tool,
)
from agentkit.plugin import undo_on_failure
from agentkit_bdi import BDIAgent
from tests.deploying.shop import DESIGNS, TASK, Shop, deployed, remote
from tests.outages import Unsteady
from tests.support import bank, jumping_clock

UNDONE = ["charge", "pack", "undo pack", "undo charge"]


@pytest.mark.parametrize("design", DESIGNS)
async def test_a_failure_undoes_every_completed_call_newest_first(design, runtime):
    shop = Shop("ship")
    await runtime.start(
        *(agents := design(shop.script("charge", "pack", "ship"), undo_on_failure=True))
    )
    result = await agents[0].run(TASK, run_id="r")
    assert (result.status, (await runtime.inspect("r")).status) == ("failed", "failed")
    assert shop.effects == UNDONE
    assert len({*shop.keys}) == len(shop.keys)
    assert [call.undo for call in result.calls if call.tool == "act"] == ["done", "done", None]


@pytest.mark.parametrize("design", DESIGNS)
async def test_a_run_that_is_cancelled_while_paused_is_undone_after_a_restart(design, store):
    shop = Shop()
    gc.collect()  # so that this process has only one tool of that name
    work = shop.script("charge", "pack", "wait")
    async with deployed(store, *(agents := design(work, undo_on_failure=True))):
        await agents[0].run(TASK, run_id="r")
    async with deployed(store) as operator:
        assert await operator.cancel("r")
        assert not await operator.cancel("r")
        assert [run.run_id for run in await operator.runs(status="undoing")] == ["r"]
        async with deployed(store, *design(work, undo_on_failure=True)):
            assert isinstance((await operator.wait("r", timeout=30)).error, RunCancelled)
        assert (await operator.inspect("r")).status == "cancelled"
        assert not await store.list("open/")
    assert shop.effects == UNDONE


async def test_it_works_on_every_store_and_appears_in_the_trace(store_url, spans):
    shop = Shop()
    agent = shop.agent("charge", "pack", "wait", undo_on_failure=True)
    async with deployed(store_url, agent, tracer_provider=spans.provider) as runtime:
        await agent.run(TASK, run_id="r")
        await runtime.cancel("r")
        await runtime.wait("r", timeout=30)
    assert shop.effects == UNDONE
    assert [span.name for span in spans()].count("undo act") == 2


async def test_nothing_is_undone_after_a_success_without_the_option_or_by_erase(runtime):
    shop = Shop("ship")
    kept = shop.agent("charge", name="kept", undo_on_failure=True)
    paused = shop.agent("pack", "wait", name="paused", undo_on_failure=True)
    boss = shop.agent(lambda ctx: ctx.delegate(kept, TASK), "ship")
    await runtime.start(boss, paused)
    await boss.run(TASK)
    await paused.run(TASK, user_id="sam")
    assert await runtime.erase(user_id="sam") == 1
    await runtime.idle()
    assert shop.effects == ["charge", "pack"]


async def test_a_worker_in_another_process_undoes_its_own_calls_in_order(store):
    shop, theirs, bus = Shop("ship"), Shop(), MemoryBus()
    theirs.effects = shop.effects
    helper = theirs.agent("pack", name="helper")
    steps = (
        "charge",
        lambda ctx: ctx.delegate(ctx.runtime.remote("helper"), TASK),
        "label",
        "ship",
    )
    boss = shop.agent(*steps, undo_on_failure=True)
    async with deployed(store, boss, bus=bus), deployed(store, helper, bus=bus):
        result = await boss.run(TASK)
    assert shop.effects[3:] == ["undo label", "undo pack", "undo charge"]
    assert len(theirs.keys) == 2
    assert [call.undo for call in result.calls] == ["done", "done", "done", None]


@pytest.mark.parametrize("is_remote", [False, True])
async def test_a_delegate_is_undone_before_its_caller_goes_on_and_only_once(is_remote, runtime):
    shop = Shop("ship")
    helper = shop.agent("pack", "ship", name="helper", undo_on_failure=True)
    target = runtime.remote("helper") if is_remote else helper
    boss = shop.agent(
        lambda ctx: ctx.delegate(target, TASK), "charge", "ship", undo_on_failure=True
    )
    await runtime.start(boss, helper)
    await boss.run(TASK)
    assert shop.effects == ["pack", "undo pack", "charge", "undo charge"]


async def test_a_cancelled_child_with_the_option_is_undone_though_its_root_has_none(runtime):
    shop = Shop()
    helper = shop.agent("pack", "wait", name="helper", undo_on_failure=True)
    boss = shop.agent("charge", lambda ctx: ctx.delegate(runtime.remote("helper"), TASK))
    await runtime.start(boss, helper)
    await boss.run(TASK, run_id="r")
    await runtime.cancel("r")
    await runtime.wait("r", timeout=30)
    assert shop.effects == ["charge", "pack", "undo pack"]


async def test_the_memory_store_keeps_a_finished_child_that_its_caller_may_have_to_undo():
    shop = Shop()
    helper, other = shop.agent("pack", name="helper"), FunctionAgent(lambda ctx: "", name="other")
    boss = shop.agent(
        lambda ctx: ctx.delegate(ctx.runtime.remote("helper"), TASK), "wait", undo_on_failure=True
    )
    async with deployed("memory://", boss, helper, other, keep_runs=1) as runtime:
        await boss.run(TASK, run_id="r")
        await other.run(TASK)
        await runtime.cancel("r")
        await runtime.wait("r", timeout=30)
        assert shop.effects == ["pack", "undo pack"]
        assert [run.run_id for run in await runtime.runs()] == ["r"]


async def test_a_plan_is_undone_before_its_clean_up_and_its_once_call_may_run_again(runtime):
    shop, ops = Shop("ship", once=True), BDIAgent("ops")
    tidy = shop.script("tidy")
    ops.plan(TASK, name="first", undo_on_failure=True, cleanup=lambda it: tidy(it.ctx))(
        lambda it: shop.script("charge", "ship")(it.ctx)
    )
    ops.plan(TASK, name="second", undo_on_failure=True)(
        lambda it: shop.script("wait", "charge")(it.ctx)
    )
    await runtime.start(ops)
    paused = await ops.run(TASK, run_id="r")
    assert paused.calls[0].undo == "done"
    await runtime.signal("r", "go")
    assert (await runtime.wait("r")).ok
    assert shop.effects == ["charge", "undo charge", "tidy", "charge"]


async def test_neither_a_timeout_nor_a_spent_budget_stops_an_undo():
    shop = Shop()

    async def overspend(ctx):
        ctx.charge(tokens=100)
        await anyio.sleep_forever()

    agent = shop.agent("charge", "pack", overspend, undo_on_failure=True, timeout=0.3)
    assert isinstance((await agent.run(TASK, budget=Budget(tokens=10))).error, RunTimeout)
    assert shop.effects == UNDONE


async def test_a_caller_that_is_cancelled_still_undoes():
    shop = Shop()
    with anyio.CancelScope() as scope:

        async def give_up(ctx):
            scope.cancel()
            await anyio.sleep_forever()

        await shop.agent("charge", "pack", give_up, undo_on_failure=True).run(TASK)
    assert shop.effects == UNDONE


@pytest.mark.parametrize("design", [DESIGNS[0], remote])
@pytest.mark.parametrize(
    ("answer", "state", "effects"),
    [("approve", "done", ["undo pack"]), ("resolve", "done", []), ("reject", "skipped", [])],
)
async def test_an_undo_that_fails_is_put_to_a_person(answer, state, effects, design, runtime):
    shop = Shop("ship", "undo pack")
    await runtime.start(
        *(agents := design(shop.script("charge", "pack", "ship"), undo_on_failure=True))
    )
    [item] = (await agents[0].run(TASK, run_id="r")).pending
    assert "failed with ConnectionError" in item.reason
    assert (await runtime.inspect("r")).status == "undoing"
    assert (await runtime.wait("r")).pending == [item]
    shop.broken.clear()
    await getattr(runtime, answer)(item.id, *[None] * (answer == "resolve"))
    result = await runtime.resume("r")
    assert isinstance(result.error, ToolError)
    assert shop.effects == ["charge", "pack", *effects, "undo charge"]
    assert result.calls[1].undo == state


async def test_a_childs_own_undo_goes_on_after_its_question(runtime):
    shop = Shop("ship", "undo pack")
    boss = remote(shop.script())[0]
    await runtime.start(boss, shop.agent("pack", "ship", name="helper", undo_on_failure=True))
    [item] = (await boss.run(TASK, run_id="r")).pending
    shop.broken.clear()
    await runtime.approve(item.id)
    assert isinstance((await runtime.resume("r")).error, ToolError)
    assert shop.effects == ["pack", "undo pack"]


async def test_an_undo_that_a_crash_cut_off_is_not_repeated_unasked(store):
    began, refunds = anyio.Event(), []

    async def refund(arguments, output, ctx):
        refunds.append(output)
        began.set()
        await anyio.sleep_forever()

    async def orders(ctx):
        await ctx.call_tool("charge")
        raise ValueError

    charge = tool(lambda: "paid", name="charge", undo=refund)
    agent = FunctionAgent(orders, tools=[charge], undo_on_failure=True)
    async with deployed(store, agent) as runtime:
        await runtime.submit(agent, TASK, run_id="r")
        await began.wait()
    async with deployed(store, agent) as runtime:
        [item] = (await runtime.wait("r", timeout=30)).pending
    assert ("may or may not have been made" in item.reason, refunds) == (True, ["paid"])


@pytest.mark.parametrize(
    ("found", "refunds"), [("paid", ["paid"]), (NotExecuted(), []), (ValueError(), ["by hand"])]
)
async def test_a_call_in_doubt_is_settled_first(found, refunds, runtime):
    began, made = anyio.Event(), []

    async def find(arguments, ctx):
        if isinstance(found, Exception):
            raise found
        return found

    @tool(
        reconcile=find, reconcile_after=0, undo=lambda arguments, output, ctx: made.append(output)
    )
    async def charge(ctx: Context) -> str:
        began.set()
        await anyio.sleep_forever()

    agent = FunctionAgent(lambda ctx: ctx.call_tool(charge), name="orders", undo_on_failure=True)
    await runtime.start(agent)
    handle = await runtime.submit(agent, TASK, run_id="r")
    await began.wait()
    assert await runtime.cancel("r")
    for item in (await handle.result()).pending:
        await runtime.resolve(item.id, "by hand")
    assert isinstance((await runtime.wait("r", timeout=30)).error, RunCancelled)
    assert made == refunds


async def test_a_run_stays_undoing_until_a_process_has_its_tools(store):
    shop, other = Shop(), Shop()
    async with deployed(store, agent := shop.agent("charge", "pack", "wait", undo_on_failure=True)):
        await agent.run(TASK, run_id="r")
    async with deployed(store, FunctionAgent(other.script(), name="orders")) as runtime:
        await runtime.cancel("r")
        await runtime.wait("r", timeout=30)
        run = await runtime.inspect("r")
        assert (run.status, "several different tools" in str(run.error)) == ("undoing", True)
        async with deployed(store, agent):
            with anyio.fail_after(30):
                while (await runtime.inspect("r")).status != "cancelled":
                    await anyio.sleep(0.01)
    assert (shop.effects, other.effects) == (UNDONE, [])


async def test_a_once_call_that_got_another_calls_output_is_not_undone_too(runtime):
    shop = Shop("charge", once=True)

    async def orders(ctx):
        try:
            await shop.script("charge")(ctx)
        except ToolError:
            shop.broken.clear()
            await shop.script("charge")(ctx)
            raise
        raise ToolError("Out of stock.")

    await runtime.start(agent := FunctionAgent(orders))
    await agent.run(TASK, run_id="r")
    result = await runtime.retry("r")
    assert shop.effects == ["charge"]
    assert [call.undo for call in result.calls if call.undo] == ["available"]


@pytest.mark.parametrize(
    ("answer", "state", "undone"),
    [("approve", "done", ["undo pack"]), ("resolve", "done", []), ("reject", "skipped", [])],
)
async def test_a_worker_that_is_away_when_its_calls_are_to_be_undone_is_put_to_a_person(
    answer, state, undone, runtime
):
    shop = Shop("ship")
    helper = shop.agent("pack", name="helper")

    async def delegate(ctx):
        await ctx.delegate(ctx.runtime.remote("helper"), TASK)

    boss = shop.agent("charge", delegate, "wait", "ship", undo_on_failure=True)
    await runtime.start(boss, helper)
    await boss.run(TASK, run_id="r")
    await runtime.stop(helper)
    await runtime.signal("r", "go")
    [item] = (await runtime.wait("r", timeout=30)).pending
    assert (item.undoing, "'helper' could not undo" in item.reason) == ("undo", True)
    await runtime.start(helper)
    await getattr(runtime, answer)(item.id, *[None] * (answer == "resolve"))
    result = await runtime.resume("r")
    assert shop.effects == ["charge", "pack", *undone, "undo charge"]
    assert [call.undo for call in result.calls] == ["done", state, None]
    assert (await runtime.inspect("r")).status == "failed"


@pytest.mark.parametrize(
    ("fault", "state", "reason"),
    [("hangs", "unknown", "may or may not"), ("group", "failed", "failed with KeyError")],
)
async def test_an_undo_that_hangs_or_fails_in_a_task_group_is_not_repeated_unasked(
    fault, state, reason, runtime
):
    tries = []

    async def refund(arguments, output, ctx):
        tries.append(1)
        if fault == "group":
            raise ExceptionGroup("tasks", [KeyError()])
        await anyio.sleep_forever()

    @tool(undo=refund, timeout=0.05)
    async def charge() -> str:
        return "paid"

    async def orders(ctx):
        await ctx.call_tool(charge)
        raise ValueError

    await runtime.start(agent := FunctionAgent(orders, tools=[charge], undo_on_failure=True))
    result = await agent.run(TASK)
    assert (reason in result.pending[0].reason, result.calls[0].undo) == (True, state)
    assert tries == [1]


async def test_a_once_call_in_doubt_is_undone_only_through_the_call_that_took_it_over(runtime):
    refunds = []

    @tool(once=True, undo=lambda arguments, output, ctx: refunds.append(output))
    async def charge() -> str:
        raise OutcomeUnknown("The bank did not answer.")

    async def orders(ctx):
        with suppress(OutcomeUnknown):
            await ctx.call_tool(charge)
        await ctx.call_tool(charge)
        raise ValueError

    await runtime.start(agent := FunctionAgent(orders, tools=[charge], undo_on_failure=True))
    [item] = (await agent.run(TASK, run_id="r")).pending
    assert item.undoing is None
    await runtime.resolve(item.id, "paid")
    result = await runtime.resume("r")
    assert (result.status, refunds) == ("failed", ["paid"])


async def test_an_undo_that_has_begun_is_finished_although_new_code_would_not_fail(store):
    shop = Shop("ship", "undo pack")

    def boss_of(*steps):
        helper = shop.agent(*steps, name="helper", undo_on_failure=True)
        return shop.agent(lambda ctx: ctx.delegate(helper, TASK))

    async def fail(ctx):
        raise ToolError("The address is wrong.")

    async with deployed(store, boss := boss_of("charge", "pack", fail)):
        [item] = (await boss.run(TASK, run_id="r")).pending
    shop.broken.clear()
    async with deployed(store, boss_of("charge", "pack")) as runtime:
        await runtime.approve(item.id)
        await runtime.resume("r")
    assert shop.effects == UNDONE


@jumping_clock
@pytest.mark.parametrize("timeout", [None, 0])
async def test_wait_returns_a_run_whose_cancellation_nobody_finishes(store, timeout):
    async def ask(ctx):
        return await ctx.ask("Go on?")

    async with deployed(store, asker := FunctionAgent(ask)) as runtime:
        await asker.run(TASK, run_id="r")
        async with deployed(failing := Unsteady(store)) as operator:
            failing.fail("commit", "open/")
            with pytest.raises(StoreError):
                await operator.cancel("r")
        assert await store.list("cancelling/")
        with anyio.fail_after(60):
            assert isinstance((await runtime.wait("r", timeout=timeout)).error, RunCancelled)


@jumping_clock
@pytest.mark.parametrize("design", [DESIGNS[0], DESIGNS[1], remote])
async def test_a_first_call_that_slips_in_while_the_run_is_being_cancelled_is_undone(design, store):
    shop, began, go, charged = Shop(), anyio.Event(), anyio.Event(), anyio.Event()

    async def work(ctx):
        began.set()
        await go.wait()
        await shop.script("charge")(ctx)
        await ctx.step("flush", int)
        charged.set()
        await anyio.sleep_forever()

    async def let_it_charge():
        go.set()
        await charged.wait()

    async def watch(runtime):
        async with runtime.watch("r") as events:
            result = [event async for event in events][-1].result
        assert [call.undo for call in result.calls if call.tool == "act"] == ["done"]

    async def wait(runtime):
        result = await runtime.wait("r", timeout=30)
        assert [call.undo for call in result.calls if call.tool == "act"] == ["done"]

    agents = design(work, undo_on_failure=True)
    async with deployed(store, *agents) as runtime, deployed(slow := Unsteady(store)) as operator:
        await runtime.submit(agents[0], TASK, run_id="r", record_events=True)
        await began.wait()
        slow.before("commit", "run/r", let_it_charge)
        slow.before("commit", "due/", partial(anyio.sleep, 1))  # it is stored as cancelled by then
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch, runtime)
            tasks.start_soon(wait, runtime)
            assert await operator.cancel("r")
        assert isinstance((await operator.wait("r", timeout=30)).error, RunCancelled)
        assert not await store.list("open/")
    assert shop.effects == ["charge", "undo charge"]


async def test_a_child_whose_journal_has_been_deleted_is_put_to_a_person_to_undo(store):
    shop = Shop()
    boss, helper = remote(shop.script("charge", "wait"), undo_on_failure=True)
    async with deployed(store, boss, helper) as runtime:
        await boss.run(TASK, run_id="r")
    async with deployed(store) as operator:
        await operator.cancel("r")
        [child] = await operator.runs(agent="helper")
    await store.commit([Delete(f"run/{child.run_id}")])
    async with deployed(store, boss, helper) as runtime:
        [item] = (await runtime.resume("r")).pending
    assert "has been deleted, so its calls are not known" in item.reason
    assert shop.effects == ["charge"]


def slow_refund(began, may_end):
    """An agent that pays and fails. Its undo waits, and raises if it is interrupted."""

    async def refund(arguments, output, ctx):
        began.set()
        try:
            await may_end.wait()
        except anyio.get_cancelled_exc_class():
            raise ConnectionError("The connection was closed.") from None

    async def orders(ctx):
        await ctx.call_tool("pay", {"cents": 5})
        raise ToolError("Cannot ship.")

    return FunctionAgent(orders, tools=[bank(undo=refund)[0]], undo_on_failure=True)


async def test_cancelling_a_run_does_not_interrupt_its_undo(runtime):
    began, may_end = anyio.Event(), anyio.Event()
    handle = await runtime.submit(slow_refund(began, may_end), TASK)
    await began.wait()
    assert not await runtime.cancel(handle.run_id)
    may_end.set()
    result = await handle.result()
    assert (str(result.error), result.calls[0].undo) == ("Cannot ship.", "done")


async def test_an_undo_that_raises_because_of_a_shutdown_is_in_doubt_and_has_not_failed(store):
    agent = slow_refund(began := anyio.Event(), anyio.Event())
    async with deployed(store, agent) as runtime:
        await runtime.submit(agent, TASK, run_id="r")
        await began.wait()
    async with deployed(store, agent) as runtime:
        [item] = (await runtime.resume("r")).pending
    assert "may or may not have been made" in item.reason


async def test_a_block_that_was_undone_blocks_the_run_if_its_replay_succeeds(store):
    shop, is_fixed = Shop(), False

    async def charge_and_check(ctx):
        with suppress(KeyError), ctx.scope("order") as inner:
            async with undo_on_failure(inner):
                await inner.call_tool(shop.act, {"what": "charge"})
                if not is_fixed:
                    raise KeyError("address")

    async with deployed(store, agent := shop.agent(charge_and_check, "wait", "ship")):
        await agent.run(TASK, run_id="r")
    is_fixed = True
    async with deployed(store, agent) as runtime:
        error = (await runtime.resume("r")).error
    assert type(error) is ReplayDiverged and "failed and was undone" in str(error)
    assert shop.effects == ["charge", "undo charge"]
