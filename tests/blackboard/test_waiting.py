"""Timers and signals in the agents of an orchestrator."""

from datetime import timedelta

import pytest

from agentkit import Context, FunctionAgent, Runtime, SignalTimeout, tool
from agentkit.testing import FakeClock
from agentkit_blackboard import Contract, Metacognition
from tests.blackboard.desk import Shop, billing, call, clerk, desk_of, shipping, this_turn
from tests.support import bank, jumping_clock

DAY = timedelta(days=1)
GUARDS = {
    "observer": Metacognition(deadline=600, max_idle=60),
    "autonomy": "auto",
    "contracts": Contract(max_tokens=10_000),
    "signing_keys": "k" * 16,
}


@pytest.mark.parametrize("options", [{}, GUARDS], ids=["plain", "guarded"])
async def test_a_routed_agent_waits_for_a_signal_and_a_timer_across_restarts(options, tmp_path):
    pay, paid = bank()

    async def refund(ctx):
        await ctx.call_tool("pay", {"cents": 5})
        receipt = await ctx.wait_for_signal("returned", timeout=3 * DAY)
        await ctx.sleep(DAY)
        return receipt

    def desk():
        return desk_of(billing(refund, tools=[pay]), shipping(), **options)

    url = f"sqlite:///{tmp_path}/agents.db"
    with FakeClock() as clock:
        async with Runtime(store=url) as runtime:
            await runtime.start(first := desk())
            paused = await first.run("refund my order", session_id="s")
            assert (paused.status, list(paused.pending)) == ("paused", [])
        await clock.advance(DAY)
        async with Runtime(store=url) as runtime:
            await runtime.start(second := desk())
            await runtime.signal(paused.run_id, "returned", "R1")
            await clock.advance(0)
            [wait] = (await runtime.inspect(paused.run_id)).waiting_for
            assert wait.kind == "timer"
            await clock.advance(DAY)
            result = await runtime.wait(paused.run_id)
            assert (result.output, paid) == ("R1", [5])
            assert [entry.kind for entry in await second.board("s").read()] == ["task", "result"]
            assert len(await second.experience().episodes("refund")) == 1
            trails = await second.audit(result.run_id)
            assert [each.verify("k" * 16) for each in trails] == ([[]] if options else [])


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("options", [{}, GUARDS], ids=["plain", "guarded"])
async def test_woken_agents_wait_and_a_missed_signal_is_a_failure(runtime, options, parallel):
    async def sleeper(ctx):
        await ctx.sleep(DAY)
        return "slept"

    async def listener(ctx):
        return await ctx.wait_for_signal("quote", timeout=2 * DAY)

    await runtime.start(desk := desk_of(parallel=parallel, **options))
    desk.add(FunctionAgent(sleeper), on="task", posts="result")
    desk.add(FunctionAgent(listener), on="task", optional=True)
    with FakeClock() as clock:
        paused = await desk.run("go", session_id="s")
        assert paused.status == "paused"
        for _ in range(3):
            await clock.advance(DAY)
        assert (await runtime.wait(paused.run_id)).output == "slept"
    entries = await desk.board("s").read()
    assert [entry.kind for entry in entries] == ["task", "result", "error"]


@jumping_clock
async def test_a_short_sleep_is_not_idleness():
    async def refund(ctx):
        await ctx.sleep(4)
        return "refunded"

    desk = desk_of(billing(refund), observer=Metacognition(max_idle=1), autonomy="auto")
    assert (await desk.run("refund my order")).output == "refunded"


async def test_a_tool_of_a_loop_agent_waits_and_the_session_goes_on(runtime):
    @tool(idempotent=True)
    async def await_return(ctx: Context) -> str:
        try:
            return await ctx.wait_for_signal("returned", timeout=DAY)
        except SignalTimeout:
            return "lost"

    def think(request):
        _, results = this_turn(request)
        return results[0] if results else call("await_return")

    await runtime.start(desk := desk_of(clerk(think, tools=[await_return]), shipping()))
    with FakeClock() as clock:
        first = await desk.run("refund my order", session_id="s")
        await runtime.signal(first.run_id, "returned", "here")
        assert (await runtime.wait(first.run_id)).output == "here"
        second = await desk.run("yes", session_id="s")
        await clock.advance(DAY)
        assert (await runtime.wait(second.run_id)).output == "lost"


async def test_a_procedure_waits_inside_a_tool(runtime):
    shop = Shop()

    @tool(idempotent=True)
    async def look_up(order: str, ctx: Context) -> dict:
        await ctx.sleep(DAY)
        return {"cents": 500, "status": "delivered", "email": "a@shop.test"}

    agent = clerk(shop.think, tools=[look_up, *shop.tools[1:]])
    await runtime.start(desk := desk_of(agent, procedures=True))
    with FakeClock() as clock:
        for order in ("A1", "A2", "A3", "A4"):
            calls_before = shop.model_calls
            paused = await desk.run(f"refund order {order}")
            await clock.advance(DAY)
            assert (await runtime.wait(paused.run_id)).ok
    assert shop.model_calls == calls_before
    assert shop.refunds == [(f"A{n}", 500) for n in (1, 2, 3, 4)]
