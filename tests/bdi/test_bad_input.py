import pytest

from agentkit import Message, Runtime, UsageError
from agentkit_bdi import ABSENT, BDIAgent, Goal


async def is_async(*_):
    return False


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda: BDIAgent("a", max_intentions=1.5), "at least 1"),
        (lambda: BDIAgent("a", beliefs=["x"]), "a mapping or a BeliefBase"),
        (lambda: BDIAgent("a", beliefs={"k": ABSENT}), "use remove"),
        (lambda: BDIAgent("a", plans=[]), "a PlanLibrary"),
        (lambda: BDIAgent("a", fallback="writer"), "takes an agent"),
        (lambda: BDIAgent("a", select="priority"), "takes a function"),
        (lambda: BDIAgent("a").goals.add([Goal("x")]), "name is a string"),
        (lambda: BDIAgent("a").plan("x", steps=[]), "at least one step"),
        (lambda: BDIAgent("a").plan("x", steps=["go"]), "a function of an Intention"),
        (lambda: BDIAgent("a").plan(bool, description="Any"), "needs a goal's name"),
        (lambda: BDIAgent("a").on(performative="tell"), "is not one of"),
        (lambda: BDIAgent("a").every(0), "seconds above 0"),
        (lambda: Goal("x", params=["y"]), "are a mapping"),
        (lambda: Goal("x", priority="high"), "is a number"),
        (lambda: Goal("x", depends_on="y"), "takes a list"),
        (lambda: Goal("x", id=7), "id is a string"),
    ],
)
def test_a_mistake_is_named_at_once(attempt, says):
    with pytest.raises(UsageError, match=says):
        attempt()


@pytest.mark.parametrize(
    ("plan", "says"),
    [
        (lambda it: it.wait_until(is_async), "not async"),
        (lambda it: it.wait_until(bool, timeout="1"), "number of seconds"),
        (lambda it: it.wait_until(lambda beliefs: beliefs["absent"]), "KeyError"),
        (lambda it: it.achieve([Goal("a", id="1"), Goal("b", id="1")]), "have one id"),
    ],
)
async def test_a_mistake_in_a_plan_fails_its_goal_with_the_reason(plan, says):
    ops = BDIAgent("ops")
    ops.plan("go")(plan)
    assert says in str((await ops.run("go")).error)


async def test_a_test_of_the_goal_that_raises_skips_only_its_plan():
    ops = BDIAgent("ops")
    ops.plan(lambda goal: goal.params["absent"], name="picky")(lambda it: "picky")
    ops.plan("go")(lambda it: "plain")
    result = await ops.run("go")
    assert result.output == "plain"
    assert "picky: skipped: its test of the goal raised KeyError" in ops.explain(result)


async def test_a_clean_up_that_fails_does_not_stop_the_next_plan():
    ops = BDIAgent("ops")
    ops.plan("go", cleanup=lambda it: 1 / 0)(lambda it: 1 / 0)
    ops.plan("go")(lambda it: "second")
    assert (await ops.run("go")).output == "second"


async def test_an_output_that_cannot_be_sent_gets_the_asker_a_failure():
    ops = BDIAgent("ops")
    ops.plan("go")(lambda it: object())
    async with Runtime() as runtime:
        await runtime.start(ops)
        reply = await runtime.request("ops", Message("request", content={"goal": "go"}), timeout=30)
    assert reply.performative == "failure"
    assert "cannot be stored as JSON" in reply.content["error"]
