import anyio
import pytest

from agentkit import (
    Budget,
    BudgetExceeded,
    DepthExceeded,
    FunctionAgent,
    OutcomeUnknown,
    Policy,
    Runtime,
    RunTimeout,
    Task,
    ToolError,
    UsageError,
    tool,
)
from agentkit_bdi import BDIAgent, Goal, GoalFailed, NoPlan, PlanLibrary
from tests.support import ASK, bank, jumping_clock, metered


def failing(text="broken"):
    def fail(it):
        raise ToolError(text)

    return fail


async def test_greet():
    bot = BDIAgent("bot")
    bot.plan("greet")(lambda it: f"Hello, {it.goal.params.get('name', 'you')}!")
    assert (await bot.run("greet")).output == "Hello, you!"
    assert (await bot.run(Task("hi", capability="greet", data={"name": "Sam"}))).output == (
        "Hello, Sam!"
    )


async def test_deploy_waits_for_its_sub_goals_which_begin_by_priority():
    ops, order = BDIAgent("ops"), []
    for name in ("build", "test"):
        ops.plan(name)(lambda it: order.append(it.goal.name) or it.goal.name.upper())

    async def prepare(it):
        return await it.achieve([Goal("test", priority=9), Goal("build", priority=10)])

    async def release(it):
        await it.beliefs.set("deployed", it.output)
        return "released"

    ops.plan("deploy", steps=[prepare, release])
    assert (await ops.run("deploy")).output == "released"
    assert (order, ops.beliefs["deployed"]) == (["build", "test"], ["TEST", "BUILD"])


@pytest.mark.parametrize("awaited", [False, True])
async def test_onboard_spawns_a_goal_that_outlives_its_parent(awaited):
    hr, order = BDIAgent("hr"), []

    @hr.plan("onboard")
    async def onboard(it):
        await it.beliefs.set("account", True)
        goal = it.spawn("profile", who="Sam")
        if awaited:
            await goal
        order.append("onboarded")

    @hr.plan("profile")
    async def profile(it):
        order.append((it.goal.params, it.ctx.user_id))

    assert (await hr.run("onboard", user_id="u1")).ok
    assert order == ["onboarded", ({"who": "Sam"}, "u1")]


async def test_plans_are_tried_in_order_with_clean_ups_between():
    ops, log = BDIAgent("ops", beliefs={"green": False}), []
    ops.plan("go", name="fast", when=lambda beliefs, goal: beliefs["green"])(log.append)
    ops.plan("go", name="odd", when=lambda beliefs, goal: beliefs["missing"])(log.append)
    ops.plan("go", name="usual", cleanup=lambda it: log.append(str(it.error)))(failing())
    ops.plan(lambda goal: goal.name.startswith("g"), name="last")(lambda it: "done")
    result = await ops.run("go")
    assert (result.output, log) == ("done", ["broken"])
    assert ops.explain(result).splitlines() == [
        "goal go: achieved",
        "  plan fast: skipped: its condition is false (green=False)",
        "  plan odd: skipped: its condition raised KeyError (missing is absent)",
        "  plan usual: chosen as it has no condition; failed: ToolError: broken",
        "  plan usual clean-up: chosen as the plan was given up; completed",
        "  plan last: chosen as it has no condition; completed",
    ]


async def test_a_failure_goes_up_with_its_chain_of_causes():
    ops = BDIAgent("ops")
    ops.plan("build", name="make")(failing("no compiler"))
    ops.plan("build", name="fetch")(failing("no network"))
    ops.plan("deploy")(lambda it: it.achieve("build"))
    error = (await ops.run("deploy")).error
    assert type(error) is GoalFailed and error.goal == "deploy"
    assert error.__cause__.causes == [
        "plan 'make' failed: ToolError: no compiler",
        "plan 'fetch' failed: ToolError: no network",
    ]
    assert "no compiler" in str(error) and str(error.__cause__.__cause__) == "no network"


async def test_a_goal_with_no_applicable_plan_says_why():
    ops = BDIAgent("ops")
    ops.plan("deploy", name="ship", when=lambda beliefs, goal: False)(print)
    unknown, blocked = (await ops.run("deplyo")).error, (await ops.run("deploy")).error
    assert type(unknown) is type(blocked) is NoPlan
    assert "Did you mean 'deploy'?" in str(unknown)
    assert "plan 'ship' was skipped: its condition is false" in str(blocked)


async def test_a_plans_exception_is_kept_from_outside_callers():
    ops = BDIAgent("ops")
    ops.plan("go")(lambda it: {}["password=hunter2"])
    error = (await ops.run("go")).error
    assert "hunter2" in str(error) and "hunter2" not in error.safe_message


async def test_agents_share_a_library_and_keep_their_own_beliefs():
    library = PlanLibrary()
    library.plan("count", description="Count up", examples=["one more"])(
        lambda it: it.beliefs.update("n", lambda n: n + 1)
    )
    first, second = (BDIAgent(f"a{n}", plans=library, beliefs={"n": n}) for n in (0, 10))
    assert [(await a.run("count")).output for a in (first, second, first)] == [1, 11, 2]
    assert [(c.name, c.examples) for c in second.capabilities] == [("count", ("one more",))]


async def test_a_clone_has_its_own_beliefs_and_plans():
    ops = BDIAgent("ops", beliefs={"n": 0})
    ops.plan("count")(lambda it: it.beliefs.update("n", lambda n: n + 1))
    await ops.run("count")
    other = ops.clone()
    other.plan("extra")(lambda it: None)
    assert ((await other.run("count")).output, ops.beliefs["n"]) == (2, 1)
    assert not (await ops.run("extra")).ok


async def test_the_fallback_gets_what_no_plan_achieves_under_the_same_terms():
    pay, paid = bank()

    async def improvise(task, ctx):
        if task.data.get("pay"):
            await ctx.call_tool("pay", {"cents": 1})
        return task.prompt

    ops = BDIAgent("ops", fallback=FunctionAgent(improvise, tools=[pay]))
    ops.plan("build")(failing())
    ops.plan("deploy")(lambda it: it.achieve("build"))
    free = await ops.run("write a poem")
    assert (free.output, free.agent) == ("write a poem", "improvise")
    assert (await ops.run("deploy")).output.startswith("Achieve the goal 'build'.")
    denied = await ops.run(Task("x", data={"pay": True}), policy=Policy(forbidden_tools={"pay"}))
    assert "Policy forbids" in str(denied.error) and paid == []


async def test_a_spent_budget_tries_no_other_plan():
    ops, tried = BDIAgent("ops"), []

    @ops.plan("go", cleanup=tried.append)
    async def spend(it):
        while True:
            await it.ctx.call_model(metered(), ASK)

    ops.plan("go")(tried.append)
    assert type((await ops.run("go", budget=Budget(tokens=250))).error) is BudgetExceeded
    assert tried == []


@jumping_clock
async def test_an_unknown_outcome_tries_no_other_plan_at_any_level():
    @tool(timeout=1)
    async def wire():
        await anyio.sleep(5)

    ops, tried = BDIAgent("ops", tools=[wire]), []
    ops.plan("pay", cleanup=tried.append)(lambda it: it.ctx.call_tool("wire"))
    ops.plan("refund")(lambda it: it.achieve("pay"))
    ops.plan(lambda goal: True)(tried.append)
    assert "'wire' is in doubt" in str((await ops.run("refund")).error)
    assert tried == []


async def test_an_unknown_outcome_that_no_call_shows_tries_no_other_plan_either():
    async def lost(ctx):  # This is how the task of a lost agent ends when a person rejects it.
        raise OutcomeUnknown("The agent was lost.")

    ops, tried = BDIAgent("ops"), []
    ops.plan("pay", cleanup=tried.append)(lambda it: it.ctx.delegate(FunctionAgent(lost), "pay"))
    ops.plan("refund")(lambda it: it.achieve("pay"))
    ops.plan(lambda goal: True)(tried.append)
    assert "is in doubt" in str((await ops.run("refund")).error)
    assert tried == []


async def test_sub_goals_past_the_limit_of_depth_give_a_clear_error():
    ops = BDIAgent("ops")

    @ops.plan("down")
    async def down(it):
        n = it.goal.params["n"]
        return n and 1 + await it.achieve("down", n=n - 1)

    assert (await ops.run(Task("down", data={"n": 128}))).output == 128
    error = (await ops.run(Task("down", data={"n": 10_000}))).error
    assert type(error) is DepthExceeded and "128" in str(error)


@jumping_clock
async def test_parallel_goals_all_end_and_respect_dependencies():
    ops, ended = BDIAgent("ops", max_intentions=1), []

    @ops.plan(lambda goal: goal.name != "all")
    async def work(it):
        await anyio.sleep(it.goal.params.get("takes", 0))
        ended.append(it.goal.name)
        assert it.goal.name != "bad"

    @ops.plan("all")
    async def everything(it):
        slow, bad = Goal("slow", params={"takes": 5}), Goal("bad", params={"takes": 1})
        await it.achieve(
            [Goal("after", depends_on=[slow]), slow, bad, Goal("no", depends_on=[bad])]
        )

    result = await ops.run("all")
    assert (result.error.__cause__.goal, ended) == ("bad", ["bad", "slow", "after"])
    assert "goal no: dropped: 'bad' was not achieved" in ops.explain(result)


@jumping_clock
async def test_a_sub_goal_past_its_deadline_fails_after_its_clean_ups():
    ops, log = BDIAgent("ops"), []
    ops.plan("inner", cleanup=lambda it: log.append(it.goal.params))(lambda it: anyio.sleep(9))
    ops.plan("outer", cleanup=lambda it: log.append("outer"))(lambda it: it.achieve("inner", n=1))
    ops.plan("outer")(log.append)
    ops.plan("top")(lambda it: it.achieve(Goal("outer", deadline=2)))
    assert "its deadline of 2 s passed" in str((await ops.run("top")).error)
    assert log == [{"n": 1}, "outer"]


@jumping_clock
async def test_wait_until_lends_its_slot_and_sees_a_brief_truth():
    ops = BDIAgent("ops", max_intentions=1)

    @ops.plan("wait")
    async def wait(it):
        it.spawn("blink")
        await it.wait_until(lambda beliefs: beliefs.get("light"))
        with pytest.raises(RunTimeout):
            await it.wait_until(lambda beliefs: beliefs.get("light"), timeout=3)
        return "seen"

    @ops.plan("blink")
    async def blink(it):
        await it.beliefs.set("light", True)
        await it.beliefs.set("light", False)

    assert (await ops.run("wait")).unwrap() == "seen"


@jumping_clock
async def test_reconsideration_drops_a_plan_for_others_writes_only():
    ops, log = BDIAgent("ops", beliefs={"dry": True, "done": False}, reconsider=True), []

    @ops.plan(
        "go", when=lambda b, goal: b["dry"] and not b["done"], cleanup=lambda it: log.append(2)
    )
    async def walk(it):
        await it.achieve("note")
        await anyio.sleep(1)
        log.append(1)
        it.spawn("rain")
        await anyio.sleep(10)

    ops.plan("note")(lambda it: it.beliefs.set("done", True))
    ops.plan("rain")(lambda it: it.beliefs.set("dry", False))
    ops.plan("go")(lambda it: "by bus")
    result = await ops.run("go")
    assert (result.output, log) == ("by bus", [1, 2])
    assert "dropped: its condition ceased to hold" in ops.explain(result)


async def test_spans_say_why_and_hold_no_belief(spans):
    ops = BDIAgent("ops", beliefs={"pin": "sesame"})
    ops.plan("go", name="a", when=lambda beliefs, goal: not beliefs["pin"])(print)
    ops.plan("go", name="b")(failing())
    ops.plan("go", name="c", when=lambda beliefs, goal: beliefs["pin"])(lambda it: None)
    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(ops)
        await ops.run("go")
    named = {span.name: span for span in spans()}
    assert list(named) == ["plan b", "plan c", "goal go", "invoke_agent ops"]
    assert named["goal go"].attributes["agentkit.reason"] == (
        "plan 'a' was skipped: its condition is false; plan 'b' failed: broken; "
        "plan 'c' was chosen: its condition holds"
    )
    assert not named["plan b"].status.is_ok
    assert "sesame" not in repr([dict(span.attributes) for span in spans()])


def test_mistakes_in_a_declaration_are_named():
    ops = BDIAgent("ops")

    async def condition(beliefs, goal):
        return True

    with pytest.raises(UsageError, match="not async"):
        ops.plan("go", when=condition)
    with pytest.raises(UsageError, match="wen"):
        ops.plan("go", wen=None)
    assert type(Runtime().create("bdi", "made")) is BDIAgent


async def test_a_condition_whose_signature_cannot_be_read_is_given_the_goal_too():
    class Compiled:
        """Like a function from an extension module, it has no signature."""

        @property
        def __signature__(self):
            raise ValueError("no signature found")

        def __call__(self, beliefs, goal):
            return goal.name == beliefs["wanted"]

    ops = BDIAgent("ops", beliefs={"wanted": "go"})
    ops.plan("go", when=Compiled())(lambda it: "went")
    assert (await ops.run("go")).output == "went"
