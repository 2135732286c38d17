"""What happens after a plan fails or is answered by a person, and plans that continue."""

import logging

import pytest

from agentkit import FunctionAgent, PolicyDenied, Rejected, Runtime, Task, ToolError, UsageError
from agentkit_bdi import BDIAgent, Goal, GoalFailed
from tests.doubles import approve_and_resume
from tests.support import bank


def raising(error):
    def plan(it):
        raise error

    return plan


def paying(cents):
    return lambda it: it.ctx.call_tool("pay", {"cents": cents})


@pytest.mark.parametrize(
    ("fallback_on", "error", "goes_on"),
    [
        (ToolError, ToolError("declined"), True),
        ((KeyError, ToolError), KeyError("x"), True),
        (ToolError, KeyError("x"), False),
        ((), ToolError("declined"), False),
    ],
)
async def test_fallback_on_says_after_which_errors_another_plan_is_tried(
    fallback_on, error, goes_on
):
    clerk, cleaned = BDIAgent("clerk", fallback=FunctionAgent(lambda: "improvised")), []
    clerk.plan("settle", fallback_on=fallback_on, cleanup=cleaned.append)(raising(error))
    clerk.plan("settle")(lambda it: "second")
    result = await clerk.run("settle")
    assert (result.output, len(cleaned)) == ("second" if goes_on else None, 1)
    if not goes_on:
        assert (type(result.error), result.error.__cause__) == (GoalFailed, error)
        assert "no other plan was tried, as its fallback_on" in clerk.explain(result)


@pytest.mark.parametrize("where", ["plan", "sub-goal", "fallback", "caught", "continued"])
async def test_after_a_rejection_other_plans_need_approval_for_that_tool(runtime, where):
    pay, paid = bank(approval=lambda arguments, ctx: arguments["cents"] > 5000)

    async def improvise(ctx):
        return await ctx.call_tool("pay", {"cents": 4500})

    fallback = FunctionAgent(improvise, tools=[pay]) if where == "fallback" else None
    clerk = BDIAgent("clerk", tools=[pay], fallback=fallback)
    clerk.plan("whole")(paying(8000))
    clerk.plan("half")(paying(4500))

    @clerk.plan("settle")
    async def at_once(it):
        try:
            await (it.achieve("whole") if where == "sub-goal" else paying(8000)(it))
        except Exception:
            if where == "continued":
                return it.continue_with("half")
            if where == "caught":
                raise ToolError("It did not work.") from None
            raise

    if fallback is None:
        clerk.plan("settle")(lambda it: it.achieve("half"))
    await runtime.start(clerk)
    paused = await clerk.run("settle")
    await runtime.reject(paused.pending[0].id)
    again = await runtime.resume(paused.run_id)
    assert (paid, [item.arguments for item in again.pending]) == ([], [{"cents": 4500}])
    assert (await approve_and_resume(runtime, again)).output == "paid 4500"
    assert (await clerk.run("half")).ok


@pytest.mark.parametrize(
    ("refusal", "is_rejection"),
    [(Rejected("Sam said no."), True), (PolicyDenied("'pay' was rejected by the bank."), False)],
)
async def test_a_rejection_is_known_by_its_class_and_not_by_its_words(refusal, is_rejection):
    pay, paid = bank()

    async def refuse(call, proceed):
        raise refusal

    clerk = BDIAgent("clerk", tools=[pay])

    @clerk.plan("settle")
    async def at_once(it):
        with it.ctx.scope("checked", middleware=refuse) as ctx:
            await ctx.call_tool("pay", {"cents": 8000})

    clerk.plan("settle")(paying(4500))
    result = await clerk.run("settle")
    assert (result.calls[0].status, result.calls[0].rejected) == ("denied", is_rejection)
    assert (result.status, paid) == (("paused", []) if is_rejection else ("completed", [4500]))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("where", ["plan", "sub-goal", "branch"])
async def test_a_condition_is_checked_again_after_a_question(runtime, where, frozen):
    pay, paid = bank()
    clerk = BDIAgent("clerk", beliefs={"frozen": False}, tools=[pay])
    clerk.plan("ask")(lambda it: it.ctx.ask("Pay?"))

    @clerk.plan("settle", when=lambda beliefs: not beliefs["frozen"])
    async def settle(it):
        if where == "branch":
            await it.ctx.gather(lambda ctx: ctx.ask("Pay?"))
        else:
            await (it.achieve("ask") if where == "sub-goal" else it.ctx.ask("Pay?"))
        return await it.ctx.call_tool("pay", {"cents": 1})

    clerk.plan("settle")(lambda it: "held")
    await runtime.start(clerk)
    paused = await clerk.run("settle")
    await clerk.beliefs.set("frozen", frozen)
    result = await approve_and_resume(runtime, paused)
    assert (result.output, paid) == (("held", []) if frozen else ("paid 1", [1]))


@pytest.mark.parametrize(
    ("options", "plan"),
    [
        ({"when": lambda beliefs: beliefs.gte("n")}, lambda it: None),
        ({}, lambda it: it.parms),
        ({}, lambda it: it.ctx.call_tool("misspelt")),
        ({}, lambda it: it.achieve(None)),
    ],
)
async def test_a_mistake_in_a_condition_or_a_plan_is_logged(options, plan, caplog):
    ops = BDIAgent("ops")
    ops.plan("go", name="faulty", **options)(plan)
    ops.plan("go")(lambda it: "second")
    assert (await ops.run("go")).output == "second"
    [record] = caplog.records
    assert (record.levelno, "'faulty'" in record.message) == (logging.WARNING, True)
    assert record.exc_info


async def test_a_default_argument_of_a_condition_is_not_replaced_by_the_goal():
    ops = BDIAgent("ops", beliefs={"n": 2})
    for n in (1, 2):
        ops.plan("go", when=lambda beliefs, n=n: beliefs["n"] == n)(lambda it, n=n: n)
    assert (await ops.run("go")).output == 2


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_plan_that_continues_with_itself_does_not_nest_or_grow_its_explanation():
    ops = BDIAgent("ops")

    @ops.plan("count", when=lambda beliefs, goal: goal.params["n"] < 5000)
    async def more(it):
        return it.continue_with("count", n=it.goal.params["n"] + 1)

    ops.plan("count")(lambda it: it.goal.params["n"])
    ops.plan("top")(lambda it: it.achieve("count", n=0))
    result = await ops.run("top")
    lines = ops.explain(result).splitlines()
    assert (result.output, len(lines) < 210) == (5000, True)
    assert lines[-3].strip() == 'continued with goal count {"n":5000}'


async def test_a_continuation_replays_and_is_the_outcome_of_the_first_goal(runtime):
    pay, paid = bank(approval=lambda arguments, ctx: arguments["cents"] == 2)
    ops = BDIAgent("ops", tools=[pay])

    async def check(it):
        await it.ctx.call_tool("pay", {"cents": (slot := it.goal.params["slot"])})
        return it.continue_with("check" if slot < 3 else "unknown", slot=slot + 1)

    ops.plan("start", steps=[lambda it: it.continue_with("check", slot=1), pytest.fail])
    ops.plan("start")(pytest.fail)
    ops.plan("check")(check)
    await runtime.start(ops)
    goal = ops.goals.add("start")
    await runtime.idle()
    await runtime.approve((await runtime.pending())[0].id)
    await ops.goals.wait(goal)
    assert (paid, goal.name, goal.status) == ([1, 2, 3], "start", "failed")
    assert "No plan is for the goal 'unknown'" in goal.reason


async def test_a_continuation_appears_in_the_trace(spans):
    ops = BDIAgent("ops")
    ops.plan("first", name="a", fallback_on=ToolError)(lambda it: it.continue_with("second"))
    ops.plan("second", name="b")(lambda it: None)
    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(ops)
        await ops.run("first")
    attributes = {span.name: span.attributes for span in spans()}["plan a"]
    assert attributes["agentkit.plan.continued_with"] == "second"
    assert attributes["agentkit.plan.fallback_on"] == ("ToolError",)


async def test_forgetting_to_return_a_continuation_is_an_error():
    ops = BDIAgent("ops")

    @ops.plan("go")
    async def forgetful(it):
        it.continue_with("next")

    error = (await ops.run("go")).error.__cause__
    assert type(error) is UsageError and "return it.continue_with" in str(error)


@pytest.mark.parametrize("together", [False, True], ids=["alone", "in a list"])
async def test_nested_agents_with_deep_sub_goals_do_not_overflow_the_stack(together):
    def nest(inner, number):
        agent = BDIAgent(f"level{number}")

        @agent.plan("down")
        async def down(it):
            if n := it.goal.params["n"]:
                goal = Goal("down", params={"n": n - 1})
                return 1 + ((await it.achieve([goal]))[0] if together else await it.achieve(goal))
            return await it.ctx.delegate(inner, Task("down", data={"n": 100})) if inner else 0

        return agent

    agent = None
    for number in range(4):
        agent = nest(agent, number)
    assert (await agent.run(Task("down", data={"n": 100}))).unwrap() == 400


async def test_dropping_a_name_drops_all_open_goals_of_that_name():
    ops = BDIAgent("ops")
    ops.plan("patrol")(lambda it: None)
    ops.goals.drop("patrol")
    ops.goals.add("patrol", "report", "patrol")
    ops.goals.drop("patrol")
    assert [(goal.name, goal.status) for goal in ops.goals] == [
        ("report", "pending"),
        *[("patrol", "dropped")] * 2,
    ]


async def test_each_chosen_plan_is_reported_once_with_no_secret(runtime):
    pay, _ = bank(approval=True)
    clerk, seen = BDIAgent("clerk", beliefs={"pin": 1234}, tools=[pay]), []
    clerk.plan("settle", name="never", when=lambda beliefs: not beliefs["pin"])(print)
    clerk.plan("settle", name="broken")(raising(KeyError("secret")))
    clerk.plan("settle", name="slow", when=lambda beliefs: True)(lambda it: it.achieve("pay"))
    clerk.plan("pay", name="by_card")(paying(1))
    await runtime.start(clerk)

    async def read(stream):
        async with stream as events:
            seen.extend([event async for event in events])
        return [event for event in seen if event.type == "decision"]

    decisions = await read(clerk.stream("settle", events="all", run_id="one"))
    assert [(each.kind, each.choice) for each in decisions] == [
        ("plan", "broken"),
        ("plan", "slow"),
        ("plan", "by_card"),
    ]
    reason = decisions[1].reason
    assert reason.startswith("its condition holds; plan 'never' was skipped")
    assert "plan 'broken' failed" in reason and "secret" not in reason and "1234" not in reason
    await runtime.approve(seen[-1].result.pending[0].id)
    assert await read(clerk.stream("settle", events="all", run_id="one")) == decisions
    assert seen[-1].result.output == "paid 1"


@pytest.mark.parametrize("wanted", ["leave", ["leave", "stay"]])
async def test_a_plan_that_hands_the_conversation_back_has_not_failed(wanted):
    desk, tried = BDIAgent("desk"), []
    desk.plan("help", cleanup=tried.append)(lambda it: it.achieve(wanted))
    desk.plan("help")(tried.append)
    desk.plan("leave")(lambda it: it.ctx.hand_back())
    desk.plan("stay")(lambda it: None)
    triage = BDIAgent("triage")

    @triage.plan("greet")
    async def greet(it):
        return await it.ctx.hand_off(desk, "help") or "It came back."

    assert ((await triage.run("greet")).output, tried) == ("It came back.", [])
