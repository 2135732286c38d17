"""What a turn that the observer ends leaves behind."""

from contextlib import suppress
from dataclasses import replace

import anyio
import pytest

from agentkit import FunctionAgent, Task, ToolError, tool
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Board, Metacognition, TaskKilled, Verdict
from tests.blackboard.desk import REFUND, billing, desk_of, entries
from tests.support import bank, jumping_clock


class Impatient(Metacognition):
    """It ends a turn at its first error."""

    def decide(self, metrics):
        if metrics.errors:
            return Verdict("reset" if metrics.can_reset else "kill", "A call failed.")
        return super().decide(metrics)


@tool(idempotent=True)
async def broken() -> None:
    raise ToolError("No.")


async def stumble(ctx):
    for _ in range(2):
        with suppress(ToolError):
            await ctx.call_tool(broken)


async def was_reset(ctx):
    return bool(await Board(ctx).read(kind="reset"))


async def test_there_is_no_reset_after_an_effect_of_a_delegate():
    pay, paid = bank()

    async def payer(ctx):
        await ctx.call_tool("pay", {"cents": 5})

    async def handle(ctx):
        await ctx.delegate(FunctionAgent(payer, tools=[pay]), "pay")
        await stumble(ctx)

    result = await (desk := desk_of(billing(handle), observer=Impatient())).run("refund my order")
    assert isinstance(result.error, TaskKilled) and paid == [5]
    assert await entries(desk, result, kind="reset") == []


async def test_a_reset_does_not_hand_the_task_back_to_an_agent_that_would_pay_again():
    pay, paid = bank()

    async def first(ctx):
        if not await was_reset(ctx):
            return "not a number"
        await ctx.call_tool("pay", {"cents": 5})
        return 1

    async def second(ctx):
        await ctx.call_tool("pay", {"cents": 5})
        if not await was_reset(ctx):
            await stumble(ctx)
        return 2

    other = billing(second, name="other", tools=[pay], capabilities=[replace(REFUND, cost=9)])
    desk = desk_of(billing(first, tools=[pay]), other, observer=Impatient())
    result = await desk.run(Task("refund my order", output_type=int))
    assert (result.output, paid) == (2, [5])


async def test_a_subscription_leaves_out_what_a_reset_withdrew():
    async def handle(ctx):
        again = await was_reset(ctx)
        await Board(ctx).post("good" if again else "bad", kind="idea")
        if not again:
            await stumble(ctx)
        return (await anext(Board(ctx).subscribe(kind="idea"))).content

    desk = desk_of(billing(handle), observer=Impatient())
    assert (await desk.run("refund my order")).output == "good"


@pytest.mark.parametrize("pauses", [False, True])
async def test_the_taint_of_a_turn_outlasts_its_reset(pauses, runtime):
    (fetch, _), (pay, paid) = bank(untrusted=True, idempotent=True), bank(sensitive=True)

    async def handle(ctx):
        if not await was_reset(ctx):
            await ctx.call_tool(fetch, {"cents": 1})
            await stumble(ctx)
        if pauses:
            await ctx.ask("Go on?")
        await ctx.call_tool(pay, {"cents": 5})

    await runtime.start(desk := desk_of(billing(handle), observer=Impatient()))
    [item] = (await desk.run("refund my order")).pending
    if pauses:
        await runtime.approve(item.id)
        [item] = (await runtime.resume(item.run_id)).pending
    assert (item.kind, paid) == ("approval", [])


@pytest.mark.parametrize("action", ["kill", "reset"])
async def test_an_agent_reached_over_the_bus_is_stopped_and_does_not_pay_again(action, runtime):
    pay, paid = bank()

    class Thrifty(Metacognition):
        def decide(self, metrics):
            stop = paid and metrics.can_reset
            return Verdict(action, "Enough.") if stop else super().decide(metrics)

    async def payer(ctx):
        for cents in (5, 6):
            await ctx.call_tool(pay, {"cents": cents})

    async def handle(ctx):
        return await ctx.delegate(ctx.runtime.remote("payer"), "pay")

    await runtime.start(desk := desk_of(billing(handle), observer=Thrifty()), FunctionAgent(payer))
    result = await desk.run("refund my order")
    await runtime.idle()
    assert (type(result.error), paid) == (TaskKilled, [5])


@jumping_clock
async def test_an_observer_that_raises_on_its_timer_fails_the_task_with_that_error():
    class Faulty(Metacognition):
        def decide(self, metrics):
            if metrics.elapsed > 3:
                raise ZeroDivisionError
            return super().decide(metrics)

    async def slow():
        await anyio.sleep(50)

    result = await desk_of(billing(slow), observer=Faulty()).run("refund my order")
    assert isinstance(result.error, ZeroDivisionError) and result.duration < 50


async def test_a_killed_turn_makes_no_call_even_from_a_shielded_scope():
    pay, paid = bank()

    async def handle(ctx):
        try:
            await stumble(ctx)
        finally:
            with anyio.CancelScope(shield=True):
                await ctx.call_tool(pay, {"cents": 5})

    result = await desk_of(billing(handle), observer=Impatient()).run("refund my order")
    assert isinstance(result.error, TaskKilled) and paid == []


async def test_a_goal_that_outlives_its_turn_is_no_longer_the_observers(runtime):
    (pay, paid), over = bank(), anyio.Event()
    ops = BDIAgent("billing", capabilities=[REFUND])

    @ops.plan("refund")
    async def refund(it):
        await it.spawn("settle")
        return "started"

    @ops.plan("settle")
    async def settle(it):
        await over.wait()
        await stumble(it.ctx)
        await it.ctx.call_tool(pay, {"cents": 5})

    await runtime.start(ops, desk := desk_of(ops, observer=Impatient()))
    assert (await desk.run("refund my order")).output == "started"
    over.set()
    await runtime.idle()
    assert paid == [5]
