import pytest

from agentkit import MemoryStore, Message, NotFound, Runtime, UsageError
from agentkit_bdi import ABSENT, BDIAgent, Goal, MemoryBeliefs, PlanLibrary, StoreBeliefs


async def is_async(*_):
    return False


async def is_generator(it):
    yield


class NonAtomicStore(MemoryStore):
    atomic = False


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda: BDIAgent("a", max_intentions=1.5), "at least 1"),
        (lambda: BDIAgent("a", beliefs=["x"]), "a mapping or a BeliefBase"),
        (lambda: BDIAgent("a", beliefs={"k": ABSENT}), "use remove"),
        (lambda: BDIAgent("a", plans=[]), "a PlanLibrary"),
        (lambda: BDIAgent("a", fallback="writer"), "takes an agent"),
        (lambda: BDIAgent("a", select="priority"), "must be a function of"),
        (lambda: BDIAgent("a").goals.add([Goal("x")]), "name must be a non-empty string"),
        (lambda: BDIAgent("a").plan("x", steps=[]), "at least one step"),
        (lambda: BDIAgent("a").plan("x", steps=["go"]), r"a function of \(intention\)"),
        (lambda: BDIAgent("a").plan(bool, description="Any"), "needs a goal's name"),
        (lambda: BDIAgent("a").on(performative="tell"), "must be one of"),
        (lambda: BDIAgent("a").on(topic=["news"]), "topic must be a non-empty string"),
        (lambda: BDIAgent("a").every(0), "seconds above 0"),
        (lambda: BDIAgent("a", preempt=True), "needs max_intentions"),
        (lambda: BDIAgent("a", select=lambda: None), r"called with \(goals\)"),
        (lambda: BDIAgent("a").plan("x")(lambda: None), r"called with \(intention\)"),
        (lambda: BDIAgent("a").plan("x")(lambda it, ctx: None), r"takes \(it, ctx\)"),
        (lambda: BDIAgent("a").plan("x")(is_generator), "uses `yield`"),
        (lambda: BDIAgent("a").plan("x", cleanup=lambda: None)(print), "cleanup= is called"),
        (lambda: BDIAgent("a").plan("x", when=lambda: True), r"called with \(beliefs, goal\)"),
        (lambda: BDIAgent("a").plan("x", when=lambda a, b, c: True), "Change its parameters"),
        (lambda: BDIAgent("a").plan("x", when=True), "must be a function"),
        (lambda: BDIAgent("a").plan("x", fallback_on="ToolError"), "an exception class"),
        (lambda: BDIAgent("a").plan(lambda goal, other: True), r"called with \(goal\)"),
        (lambda: BDIAgent("a").rule(lambda beliefs, goal: True), r"called with \(beliefs\)"),
        (lambda: BDIAgent("a").on(when=lambda: True), r"called with \(message\)"),
        (lambda: BDIAgent("a").on_belief(lambda beliefs: True), "use rule"),
        (lambda: BDIAgent("a").on_belief("k", change="deleted"), "added, updated, removed"),
        (lambda: BDIAgent("a").on_belief("k")(lambda key, value: None), "Change its parameters"),
        (lambda: BDIAgent("a").maintain(is_async), "not async"),
        (lambda: BDIAgent("a").maintain(bool, retry_after=0), "retry_after must be"),
        (lambda: Goal("x", params=["y"]), "must be a mapping"),
        (lambda: Goal("x", priority="high"), "must be a number"),
        (lambda: Goal("x", depends_on="y"), "takes a list"),
        (lambda: Goal("x", id=7), "id must be a non-empty string"),
        (lambda: BDIAgent("a").plan("x", name="")(print), "name must be a non-empty string"),
        (lambda: BDIAgent("a").plan("x", aliases="old")(print), "aliases must be a list"),
        (lambda: BDIAgent("a").explain(7), "takes a Goal, a Result or an id"),
        (lambda: BDIAgent("a").goals.drop(7), "Expected a Goal, an id or a name"),
        (lambda: StoreBeliefs(NonAtomicStore(), "a"), "cannot commit atomically"),
    ],
)
def test_a_mistake_is_named_at_once(attempt, says):
    with pytest.raises(UsageError, match=says):
        attempt()


@pytest.mark.parametrize(
    ("plan", "says"),
    [
        (lambda it: it.wait_until(is_async), "not async"),
        (lambda it: it.beliefs.replace("see.", ["a"]), "a prefix and a mapping"),
        (lambda it: it.beliefs.replace("see.", {1: "a"}), "must be strings"),
        (lambda it: it.wait_for_reply(None), "takes the id"),
        (lambda it: it.wait_until(bool, timeout="1"), "number of seconds"),
        (lambda it: it.wait_until(lambda beliefs: beliefs["absent"]), "KeyError"),
        (lambda it: it.achieve([Goal("a", id="1"), Goal("b", id="1")]), "have the same id"),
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


@pytest.mark.parametrize(
    ("value", "says"),
    [((1, 2), "a tuple"), ({"at": [(1, 2)]}, "a tuple"), ({1}, "a set"), ({1: 2}, "a number")],
)
async def test_a_value_that_json_makes_unequal_gets_a_warning_at_the_callers_line(value, says):
    with pytest.warns(UserWarning, match=says) as caught:
        ops = BDIAgent("ops", beliefs={"position": value})
        await ops.beliefs.set("position", value)
        await ops.beliefs.replace("see.", {"gold": value})
        Goal("go", params={"to": value})
    assert [warning.filename for warning in caught] == [__file__] * 4


def test_a_loop_over_the_beliefs_says_how_to_list_them():
    with pytest.raises(KeyError, match=r"use beliefs.query\(\)"):
        list(BDIAgent("a", beliefs={"k": 1}).beliefs)


async def test_a_clean_up_cannot_continue_with_another_goal():
    ops, ran = BDIAgent("ops"), []
    ops.plan("go", cleanup=lambda it: it.continue_with("other"))(lambda it: 1 / 0)
    ops.plan("other")(ran.append)
    result = await ops.run("go")
    assert (result.ok, ran) == (False, [])
    assert "A clean-up cannot call continue_with()" in ops.explain(result)


async def test_the_beliefs_and_plans_of_a_started_agent_cannot_be_replaced():
    ops = BDIAgent("ops", beliefs={"n": 1})
    ops.plan("go")(lambda it: it.beliefs["n"])
    async with Runtime() as runtime:
        await runtime.start(ops)
        for part, new in ("beliefs", MemoryBeliefs()), ("plans", PlanLibrary()):
            with pytest.raises(UsageError, match="only while it is stopped"):
                setattr(ops, part, new)
        assert (await ops.run("go")).output == 1


async def test_a_goal_that_the_agent_has_never_had_is_not_found():
    ops = BDIAgent("ops")
    ops.plan("go")(print)
    with pytest.raises(NotFound, match="no goal or run 'go'"):
        await ops.goals.wait("go")
    with pytest.raises(NotFound, match="in memory.*a durable store"):
        ops.explain("other")
