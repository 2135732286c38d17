import anyio
import pytest

from agentkit import FunctionAgent, Message, Runtime, ToolError
from agentkit_bdi import BDIAgent, Goal
from tests.support import bank, jumping_clock


async def approved(runtime, result):
    assert result.status == "paused"
    await runtime.approve(result.pending[0].id)
    return await runtime.resume(result.run_id)


async def test_a_resumed_plan_sees_what_it_saw_and_repeats_nothing(runtime):
    pay, paid = bank(approval=True)
    ops, log = BDIAgent("ops", beliefs={"n": 5}, tools=[pay]), []

    @ops.plan("pay", when=lambda b, goal: b["n"] == 5, cleanup=log.append)
    async def settle(it):
        n = it.beliefs.get("n")
        await it.beliefs.set("n", n + 1)
        await it.beliefs.update("count", lambda count: count + 1, default=0)
        it.spawn("note")
        return await it.ctx.call_tool("pay", {"cents": n})

    ops.plan("pay")(log.append)
    ops.plan("note")(lambda it: log.append("noted"))
    ops.rule(lambda beliefs: beliefs.get("count"))(lambda it: log.append("fired"))
    await runtime.start(ops)
    paused = await ops.run("pay")
    await runtime.idle()
    assert "its run is paused" in ops.explain(paused)
    assert (await approved(runtime, paused)).output == "paid 5"
    await runtime.idle()
    assert (paid, ops.beliefs.query(), log) == ([5], {"count": 1, "n": 6}, ["fired", "noted"])
    assert {goal.status for goal in ops.goals} == {"achieved"}


@pytest.mark.parametrize("stubborn", [False, True])
async def test_an_approval_is_void_once_the_condition_is_false(runtime, stubborn):
    pay, paid = bank(approval=True)
    note, noted = bank(approval=True, name="note")

    async def clerk(ctx):
        try:
            await ctx.call_tool("pay", {"cents": 1})
        except Exception:
            if not stubborn:
                raise

    ops = BDIAgent("ops", beliefs={"open": True}, tools=[note])
    ops.plan("send")(lambda it: it.ctx.delegate(FunctionAgent(clerk, tools=[pay]), "pay"))
    ops.plan("send")(lambda it: pytest.fail("a sub-goal of a void plan went on"))
    ops.plan("refund", when=lambda beliefs, goal: beliefs["open"])(lambda it: it.achieve("send"))
    ops.plan("refund")(lambda it: it.ctx.call_tool("note", {"cents": 0}))
    await runtime.start(ops)
    paused = await ops.run("refund")
    await ops.beliefs.set("open", False)
    again = await approved(runtime, paused)
    await ops.beliefs.set("open", True)
    assert (await approved(runtime, again)).output == "paid 0"
    assert (paid, noted) == ([], [0])


async def test_failed_attempts_and_their_clean_ups_replay_without_effect(runtime):
    pay, paid = bank(approval=lambda arguments, ctx: arguments["cents"] == 3)
    ops = BDIAgent("ops", tools=[pay])

    @ops.plan("go", cleanup=lambda it: it.ctx.call_tool("pay", {"cents": 2}))
    async def first(it):
        await it.ctx.call_tool("pay", {"cents": 1})
        raise ToolError("no")

    ops.plan("go")(lambda it: it.ctx.call_tool("pay", {"cents": 3}))
    await runtime.start(ops)
    assert (await approved(runtime, await ops.run("go"))).ok and paid == [1, 2, 3]


@jumping_clock
async def test_cuts_and_waits_replay_as_they_happened():
    pay, paid = bank(approval=lambda arguments, ctx: arguments["cents"] == 3)
    ops = BDIAgent("ops", tools=[pay])

    @ops.plan("slow", cleanup=lambda it: it.ctx.call_tool("pay", {"cents": 2}))
    async def slow(it):
        await it.ctx.call_tool("pay", {"cents": 1})
        await anyio.sleep(0 if len(paid) > 1 else 9)

    ops.plan("go")(lambda it: it.achieve(Goal("slow", deadline=1)))

    @ops.plan("go")
    async def second(it):
        it.spawn("light")
        await it.wait_until(lambda beliefs: beliefs.get("light"))
        return await it.ctx.call_tool("pay", {"cents": 3})

    ops.plan("light")(lambda it: it.beliefs.set("light", True))
    paused = await ops.run("go")
    await ops.beliefs.remove("light")
    assert (await approved(ops.runtime, paused)).ok and paid == [1, 2, 3]


async def test_a_branch_that_waits_on_a_belief_lets_its_sibling_pause_the_run():
    pay, paid = bank(approval=True)
    ops = BDIAgent("ops", tools=[pay])
    ops.plan("both")(lambda it: it.achieve(["wait", "pay"]))
    ops.plan("wait")(lambda it: it.wait_until(lambda beliefs: "paid" in beliefs))
    ops.plan(
        "pay",
        steps=[
            lambda it: it.ctx.call_tool("pay", {"cents": 1}),
            lambda it: it.beliefs.set("paid", 1),
        ],
    )
    assert (await approved(ops.runtime, await ops.run("both"))).ok and paid == [1]


async def test_a_paused_goal_frees_its_slot_and_can_be_dropped(runtime):
    pay, paid = bank(approval=True)
    ops = BDIAgent("ops", tools=[pay], max_intentions=1)
    ops.plan("pay")(lambda it: it.ctx.call_tool("pay", it.goal.params))
    await runtime.start(ops)
    first, second = (ops.goals.add(Goal("pay", params={"cents": n})) for n in (1, 2))
    after = ops.goals.add(Goal("pay", params={"cents": 3}, depends_on=[first]))
    await runtime.idle()
    ops.goals.drop(first)
    await runtime.idle()
    [item] = await runtime.pending()
    await runtime.approve(item.id)
    await ops.goals.wait(second)
    assert (paid, first.status, after.status) == ([2], "dropped", "dropped")


async def test_a_requested_goal_goes_on_after_a_restart_and_still_replies(tmp_path):
    pay, paid = bank(approval=True)

    def make():
        ops = BDIAgent("ops", tools=[pay])
        ops.plan("pay")(lambda it: it.ctx.call_tool("pay", it.goal.params))
        return ops

    request = Message("request", sender="me", content={"goal": "pay", "cents": 4})
    async with Runtime(store=f"sqlite:///{tmp_path}/a.db") as runtime:
        await runtime.start(make())
        await runtime.bus.send("ops", request)
        await runtime.idle()
    async with (
        Runtime(store=f"sqlite:///{tmp_path}/a.db") as runtime,
        runtime.bus.mailbox("me") as inbox,
    ):
        await runtime.start(make())
        await runtime.bus.send("ops", request)  # as a broker would after a crash
        await runtime.idle()
        [item] = await runtime.pending()
        await runtime.approve(item.id)
        assert (await inbox.receive()).content == {"goal": "pay", "output": "paid 4"}
    assert paid == [4]


async def test_a_paused_goal_goes_on_by_itself_after_a_restart(tmp_path):
    pay, paid = bank(approval=True)
    for life in range(2):
        ops = BDIAgent("ops", tools=[pay])
        ops.plan("order")(lambda it: it.ctx.call_tool("pay", {"cents": 1}))
        async with Runtime(store=f"sqlite:///{tmp_path}/a.db") as runtime:
            for item in await runtime.pending():
                await runtime.approve(item.id)
            await runtime.start(ops)
            if not life:
                ops.goals.add("order")
            await runtime.idle()
        assert paid == [1] * life
