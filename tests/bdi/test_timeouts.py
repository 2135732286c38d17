"""The agent's timeout, and the limits that outrank its default."""

from datetime import timedelta

import anyio
import pytest

from agentkit import FunctionAgent, Runtime, RunTimeout, tool
from agentkit_bdi import BDIAgent, Goal
from tests.support import bank, jumping_clock


@tool(timeout=600)
async def slow_tool() -> None:
    await anyio.sleep(300)


async def slow_function():
    await anyio.sleep(300)


async def wait_in_vain(it):
    with pytest.raises(RunTimeout, match="after 600 s"):
        await it.wait_until(lambda beliefs: False, timeout=timedelta(minutes=10))


async def pursue(ops, name, way):
    """Return the goal, once it has ended."""
    if way == "added":
        return await ops.goals.wait(ops.goals.add(name))
    if way == "streamed":
        async with ops.stream(name) as events:
            [event async for event in events]
    elif way == "submitted":
        await ops.runtime.submit(ops, name).result()
    elif way in ("delegated", "remote"):

        async def boss(ctx):
            return await ctx.delegate(
                ops if way == "delegated" else ctx.runtime.remote("ops"), name
            )

        await ops.runtime.submit(FunctionAgent(boss, timeout=None), "go").result()
    else:
        await ops.run(name)
    return await ops.goals.wait(name)


@jumping_clock
@pytest.mark.parametrize("way", ["added", "run", "streamed", "submitted", "delegated", "remote"])
@pytest.mark.parametrize(
    "plan",
    [
        wait_in_vain,
        lambda it: it.achieve(Goal("slow", deadline=600)),
        lambda it: it.agent.goals.wait(it.spawn(Goal("slow", deadline=600))),
        lambda it: it.ctx.call_tool("slow_tool"),
        lambda it: it.ctx.hand_off(FunctionAgent(slow_function, timeout=600), "go"),
        lambda it: it.ctx.delegate(FunctionAgent(slow_function), "go", timeout=600),
        lambda it: it.ctx.delegate(FunctionAgent(slow_function, timeout=600), "go"),
    ],
)
async def test_a_limit_that_the_user_gave_outranks_the_default(plan, way):
    ops = BDIAgent("ops", tools=[slow_tool])
    ops.plan("work")(plan)
    ops.plan("slow")(lambda it: anyio.sleep(300))
    async with Runtime() as runtime:
        await runtime.start(ops)
        assert (await pursue(ops, "work", way)).status == "achieved"


@jumping_clock
@pytest.mark.parametrize(("options", "status"), [({}, "achieved"), ({"timeout": 60}, "failed")])
async def test_a_deadline_outranks_only_the_default_timeout(options, status):
    ops = BDIAgent("ops", **options)
    ops.plan("work")(lambda it: anyio.sleep(300))
    async with Runtime() as runtime:
        await runtime.start(ops)
        assert (await ops.goals.wait(ops.goals.add(Goal("work", deadline=600)))).status == status


@jumping_clock
@pytest.mark.parametrize("way", ["added", "run", "submitted", "delegated"])
@pytest.mark.parametrize("options", [{}, {"timeout": 5}])
async def test_a_goal_that_times_out_runs_its_clean_ups_and_no_other_plan(way, options):
    pay, paid = bank()
    ops = BDIAgent("ops", tools=[pay], **options)

    def refund(cents):
        return lambda it: it.ctx.call_tool("pay", {"cents": cents})

    ops.plan("inner", cleanup=refund(1))(lambda it: it.wait_until(lambda beliefs: False))
    ops.plan("work", cleanup=refund(2))(lambda it: it.achieve("inner"))
    ops.plan("work")(refund(3))
    async with Runtime() as runtime:
        await runtime.start(ops)
        start = anyio.current_time()
        goal = await pursue(ops, "work", way)
        assert anyio.current_time() - start == options.get("timeout", 60)
        assert type((await runtime.inspect(goal.run_id)).result.error) is RunTimeout
    assert paid == [1, 2]
    assert goal.status == ("dropped" if options and way != "added" else "failed")


@jumping_clock
async def test_a_timeout_is_logged_and_a_clean_up_that_hangs_is_cut_off(caplog):
    ops = BDIAgent("ops")
    ops.plan("work", cleanup=lambda it: anyio.sleep_forever())(lambda it: anyio.sleep_forever())
    async with Runtime() as runtime:
        await runtime.start(ops)
        await pursue(ops, "work", "added")
    assert "Goal 'work' of agent 'ops' timed out: it did not finish in 60 s" in caplog.text


@jumping_clock
async def test_a_caller_can_still_lift_or_set_the_timeout():
    ops = BDIAgent("ops")
    ops.plan("work")(lambda it: anyio.sleep(300))
    assert [(await ops.run("work", timeout=limit)).ok for limit in (None, 600, 200)] == [1, 1, 0]
    ops.configure(timeout=400)
    assert (await ops.run("work")).ok


@jumping_clock
@pytest.mark.parametrize("options", [{}, {"timeout": 5}])
async def test_the_time_between_ticks_does_not_count(options):
    ops = BDIAgent("ops", manual=True, **options)
    ops.plan("work", steps=[lambda it: None] * 3)
    async with Runtime() as runtime:
        await runtime.start(ops)
        goal = ops.goals.add("work")
        for _ in range(3):
            await anyio.sleep(100)
            await ops.tick()
    assert goal.status == "achieved"


@jumping_clock
async def test_a_limit_as_long_as_the_default_outranks_it_too():
    ops = BDIAgent("ops")

    @ops.plan("wait")
    async def wait_a_minute(it):
        with pytest.raises(RunTimeout, match="gave up waiting"):
            await it.wait_until(lambda beliefs: False, timeout=60)
        result = await it.ctx.delegate(FunctionAgent(slow_function, timeout=60), "go")
        return type(result.error).__name__

    assert (await ops.run("wait")).output == "RunTimeout"


@jumping_clock
async def test_a_delegates_default_timeout_does_not_outrank_the_agents():
    async def take_a_while():
        await anyio.sleep(40)

    ops = BDIAgent("ops")
    ops.plan("go", steps=[lambda it: it.ctx.delegate(FunctionAgent(take_a_while), "go")] * 2)
    assert isinstance((await ops.run("go")).error, RunTimeout)


@jumping_clock
async def test_no_other_plan_is_tried_if_a_clean_up_has_used_up_the_time():
    ops, tried = BDIAgent("ops"), []
    ops.plan("work", cleanup=lambda it: anyio.sleep_forever())(lambda it: 1 / 0)
    ops.plan("work")(tried.append)
    error = (await ops.run("work")).error
    assert (type(error), tried) == (RunTimeout, [])
    assert "it did not finish in 60 s" in str(error)
