"""Drops, deadlines and reconsideration, where they meet clean-ups, pauses and restarts."""

import anyio
import pytest

from agentkit import FunctionAgent, Message, Runtime, ToolError
from agentkit_bdi import BDIAgent, Goal
from tests.support import bank, jumping_clock


def paying(cents):
    return lambda it: it.ctx.call_tool("pay", {"cents": cents})


def failing(it):
    raise ToolError("no good")


def stuck(began):
    async def plan(it):
        began.set()
        await anyio.sleep_forever()

    return plan


async def approve_all(runtime):
    await runtime.idle()
    for item in await runtime.pending():
        await runtime.approve(item.id)
    await runtime.idle()


async def test_the_clean_ups_of_a_dropped_goal_go_on_after_an_approval(runtime):
    (pay, paid), began, log = bank(approval=True), anyio.Event(), []
    ops = BDIAgent("ops", tools=[pay])
    ops.plan("order", cleanup=lambda it: log.append("first"))(failing)
    ops.plan("order", cleanup=lambda it: log.append("outer"))(lambda it: it.achieve("ship"))
    ops.plan("order")(lambda it: log.append("another plan"))
    ops.plan("ship", cleanup=paying(-1))(stuck(began))
    await runtime.start(ops)
    goal = ops.goals.add("order")
    await began.wait()
    ops.goals.drop(goal)
    await approve_all(runtime)
    assert (goal.status, paid, log[-1]) == ("dropped", [-1], "outer")
    assert "another plan" not in log


async def test_a_drop_lets_a_clean_up_finish_and_starts_no_other_plan(runtime):
    began, go, log = anyio.Event(), anyio.Event(), []

    async def tidy(it):
        began.set()
        await go.wait()
        log.append(it.message.content)

    ops = BDIAgent("ops")
    ops.plan("order", cleanup=lambda it: log.append("outer"))(lambda it: it.achieve("ship"))
    ops.plan("ship", cleanup=tidy)(failing)
    ops.plan("ship")(lambda it: log.append("another plan"))
    await runtime.start(ops)
    await runtime.bus.send("ops", Message("request", content={"goal": "order"}))
    await began.wait()
    [goal] = ops.goals
    ops.goals.drop(goal)
    await anyio.wait_all_tasks_blocked()
    go.set()
    assert (await ops.goals.wait(goal)).status == "dropped"
    assert log == [{"goal": "order"}, "outer"]


async def test_the_clean_up_of_a_sub_goal_that_is_cut_short_has_the_message(runtime):
    ops, began, log = BDIAgent("ops"), anyio.Event(), []
    ops.plan("order")(lambda it: it.achieve("ship"))
    ops.plan("ship", cleanup=lambda it: log.append(it.message.content))(stuck(began))
    await runtime.start(ops)
    await runtime.bus.send("ops", Message("request", content={"goal": "order"}))
    await began.wait()
    ops.goals.drop(next(iter(ops.goals)))
    await runtime.idle()
    assert log == [{"goal": "order"}]


@pytest.mark.parametrize("stopped", [False, True])
async def test_dropping_a_paused_task_withdraws_its_question(runtime, stopped):
    pay, paid = bank(approval=True)
    ops = BDIAgent("ops", tools=[pay])
    ops.plan("order")(paying(1))
    await runtime.start(ops)
    await ops.run("order")
    [goal] = ops.goals
    if stopped:
        await runtime.stop(ops)
    ops.goals.drop(goal, "too late")
    await runtime.start(ops)
    await runtime.idle()
    assert (goal.status, goal.reason) == ("dropped", "too late")
    assert (await runtime.pending(), paid) == ([], [])


async def test_a_goal_dropped_in_another_agents_paused_run_makes_no_call(runtime):
    pay, paid = bank(approval=True)
    ops = BDIAgent("ops", tools=[pay])
    ops.plan("order")(paying(1))

    async def boss(ctx):
        return type((await ctx.delegate(ops, "order")).error).__name__

    await runtime.start(ops, chief := FunctionAgent(boss))
    paused = await chief.run("go")
    ops.goals.drop(next(iter(ops.goals)))
    await approve_all(runtime)
    assert ((await runtime.resume(paused.run_id)).output, paid) == ("GoalDropped", [])


async def test_a_goal_may_depend_on_a_paused_task(runtime):
    pay, _ = bank(approval=True)
    ops = BDIAgent("ops", tools=[pay])
    ops.plan("order")(paying(1))
    ops.plan("thank")(lambda it: "thanks")
    await runtime.start(ops)
    paused = await ops.run("order")
    after = ops.goals.add(Goal("thank", depends_on=list(ops.goals)))
    await approve_all(runtime)
    await runtime.resume(paused.run_id)
    await runtime.idle()
    assert after.output == "thanks"


async def test_a_spawn_that_was_dropped_stays_dropped_after_a_restart(tmp_path):
    (pay, paid), log = bank(approval=True), []

    def agent(drops):
        ops = BDIAgent("ops", tools=[pay], max_intentions=1)
        ops.plan("email")(log.append)

        @ops.plan("order")
        async def order(it):
            email = it.spawn("email")
            if drops:
                ops.goals.drop(email)
            await it.ctx.call_tool("pay", {"cents": 1})

        return ops

    async with Runtime(store=f"sqlite:///{tmp_path}/a.db") as runtime:
        await runtime.start(ops := agent(drops=True))
        paused = await ops.run("order")
        await approve_all(runtime)
    async with Runtime(store=f"sqlite:///{tmp_path}/a.db") as runtime:
        await runtime.start(ops := agent(drops=False))
        await runtime.resume(paused.run_id)
        await runtime.idle()
    assert ({g.name: g.status for g in ops.goals}["email"], paid, log) == ("dropped", [1], [])


async def test_a_plan_that_has_finished_is_not_reconsidered_in_its_replay(runtime):
    (pay, paid), (ship, shipped), passes = bank(approval=True), bank(name="ship"), []
    ops = BDIAgent("ops", beliefs={"load": 0}, tools=[pay, ship], reconsider=True)
    ops.plan("order", steps=[lambda it: it.achieve("ship"), paying(1)])

    @ops.plan("ship", when=lambda beliefs, goal: beliefs["load"] < 5)
    async def by_air(it):
        await it.ctx.call_tool("ship", {"cents": 1})
        if passes:
            runtime.start_soon(lambda: ops.beliefs.set("load", 9))
            while ops.beliefs["load"] != 9:
                await anyio.sleep(0.001)
        passes.append(it)

    ops.plan("ship")(lambda it: it.ctx.call_tool("ship", {"cents": 2}))
    await runtime.start(ops)
    paused = await ops.run("order")
    await approve_all(runtime)
    assert (await runtime.resume(paused.run_id)).output == "paid 1"
    assert (shipped, paid, len(passes)) == ([1], [1], 2)


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("then", ["call", "write", "wait"])
async def test_a_condition_lost_during_a_pause_stops_the_next_action(runtime, then, lost):
    pay, paid = bank()
    ops = BDIAgent("ops", beliefs={"open": True, "free": True}, tools=[pay], reconsider=True)

    @ops.plan("order", when=lambda beliefs, goal: beliefs["open"] and beliefs["free"])
    async def order(it):
        await it.beliefs.set("free", False)  # its own write does not count against it
        await it.ctx.ask("May I?")
        if then == "call":
            await it.ctx.call_tool("pay", {"cents": 1})
        elif then == "write":
            await it.beliefs.set("done", True)
        else:
            await it.wait_until(lambda beliefs: beliefs["open"])
        return "done"

    ops.plan("order")(lambda it: "given up")
    await runtime.start(ops)
    paused = await ops.run("order")
    await ops.beliefs.set("open", not lost)
    await approve_all(runtime)
    assert (await runtime.resume(paused.run_id)).output == ("given up" if lost else "done")
    assert (bool(paid) or "done" in ops.beliefs) == (then != "wait" and not lost)


@jumping_clock
async def test_no_plan_begins_after_the_deadline():
    ops, log = BDIAgent("ops"), []
    ops.plan("order", cleanup=lambda it: anyio.sleep(10))(failing)
    ops.plan("order")(log.append)
    async with Runtime() as runtime:
        await runtime.start(ops)
        goal = await ops.goals.wait(ops.goals.add(Goal("order", deadline=5)))
    assert (goal.status, log) == ("failed", [])
    assert "deadline of 5 s passed" in goal.reason


@jumping_clock
async def test_a_plan_that_waits_for_its_spawn_lends_it_its_place():
    ops = BDIAgent("ops", max_intentions=1)
    ops.plan("count")(lambda it: 7)

    @ops.plan("report")
    async def report(it):
        return (await ops.goals.wait(it.spawn("count"))).output

    async with Runtime() as runtime:
        await runtime.start(ops)
        assert (await ops.run("report", timeout=5)).output == 7
