import anyio
import pytest

from agentkit import FunctionAgent, Runtime, UsageError
from agentkit_bdi import BDIAgent, Goal
from tests.support import jumping_clock


def recorder(**options):
    """An agent that achieves any goal but `bad`, and the names of those that it began."""
    agent, begun = BDIAgent("ops", **options), []

    @agent.plan(lambda goal: True)
    async def work(it):
        begun.append(it.goal.name)
        await anyio.sleep(it.goal.params.get("takes", 0))
        assert it.goal.name != "bad"

    return agent, begun


async def test_goals_begin_by_priority_and_then_by_age(store_url):
    ops, begun = recorder()
    async with Runtime(store=store_url) as runtime:
        await runtime.start(ops)
        for name, priority in [("c", 1), ("a", 9), ("d", 1), ("b", 5)]:
            ops.goals.add(Goal(name, priority=priority))
        await runtime.idle()
    assert begun == list("abcd")


async def test_a_strategy_chooses_instead():
    ops, begun = recorder(select=lambda goals: goals[-1], max_intentions=1)
    ops.goals.add(*(Goal(name) for name in "abc"))
    async with Runtime() as runtime:
        await runtime.start(ops)
        await runtime.idle()
    assert begun == list("cba")


async def test_dependencies_wait_and_a_failure_drops_them_transitively(store_url):
    ops, begun = recorder()
    async with Runtime(store=store_url) as runtime:
        await runtime.start(ops)
        ops.goals.add(
            Goal("deploy", priority=10, depends_on=["g-build", "g-test"]),
            Goal("build", id="g-build", priority=7),
            Goal("test", id="g-test", priority=6),
        )
        bad = ops.goals.add("bad")
        child = ops.goals.add(Goal("child", depends_on=[bad]))
        grandchild = ops.goals.add(Goal("grandchild", depends_on=[child.id]))
        await runtime.idle()
        late = ops.goals.add(Goal("late", depends_on=[bad]))
    assert sorted(begun) == ["bad", "build", "deploy", "test"]
    assert begun.index("deploy") > begun.index("test")
    assert [g.status for g in (bad, child, grandchild, late)] == ["failed", *["dropped"] * 3]
    assert grandchild.reason == "'child' was not achieved"


async def test_a_long_chain_of_dependents_is_dropped():
    ops, _ = recorder()
    goal = first = ops.goals.add("first")
    for _ in range(3000):
        goal = ops.goals.add(Goal("next", depends_on=[goal]))
    ops.goals.drop(first)
    assert goal.status == "dropped" and len(list(ops.goals)) == 256


def test_cycles_unknown_ids_and_repeats_are_refused():
    ops, _ = recorder()
    with pytest.raises(UsageError, match="cycle: a -> b -> a"):
        ops.goals.add(Goal("a", id="a", depends_on=["b"]), Goal("b", id="b", depends_on=["a"]))
    with pytest.raises(UsageError, match="'nope', which is not known"):
        ops.goals.add(Goal("a", depends_on=["nope"]))
    assert list(ops.goals) == []
    with pytest.raises(UsageError, match="added before"):
        ops.goals.add(ops.goals.add("a"))


@jumping_clock
async def test_the_limit_holds_for_goals_and_tasks_and_a_slow_step_holds_up_no_other():
    ops, begun = recorder(max_intentions=2)
    async with Runtime() as runtime:
        await runtime.start(ops)
        ops.goals.add(*(Goal(n, params={"takes": t}) for n, t in [("a", 30), ("b", 2), ("c", 2)]))
        await anyio.sleep(1)
        assert begun == ["a", "b"]
        start = anyio.current_time()
        assert (await ops.run("task")).ok
        assert anyio.current_time() - start == 3


async def test_a_plan_that_calls_its_own_agent_does_not_deadlock_the_limit():
    ops = BDIAgent("ops", max_intentions=1)
    via = FunctionAgent(lambda: None, name="via")
    via.handle = lambda task, ctx: ctx.delegate(ops, "inner")
    ops.plan("outer")(lambda it: it.ctx.delegate(via, "go"))
    ops.plan("inner")(lambda it: "reached")
    assert (await ops.run("outer", timeout=20)).output == "reached"


@jumping_clock
async def test_deadlines_hold_while_a_goal_waits_and_while_it_runs():
    ops, begun = recorder(max_intentions=1)
    async with Runtime() as runtime:
        await runtime.start(ops)
        running = ops.goals.add(Goal("running", params={"takes": 9}, deadline=5))
        waiting = ops.goals.add(Goal("waiting", deadline=2))
        assert (await ops.goals.wait(waiting)).status == "failed" and running.status == "active"
        assert "deadline of 5 s" in (await ops.goals.wait(running)).reason
    assert begun == ["running"]


@jumping_clock
async def test_dropping_an_active_goal_cleans_up_and_tries_nothing_else():
    ops, log = BDIAgent("ops"), []
    ops.plan("part", cleanup=lambda it: log.append("part"))(lambda it: anyio.sleep(30))
    ops.plan("job", cleanup=lambda it: log.append("job"))(lambda it: it.achieve("part"))
    ops.plan("job")(log.append)
    async with Runtime() as runtime:
        await runtime.start(ops)
        goal = ops.goals.add("job")
        await anyio.sleep(1)
        assert [(i["goal"], i["state"]) for i in ops.snapshot()["intentions"]] == [
            ("job", "waiting"),
            ("part", "executing"),
        ]
        ops.goals.drop(goal.id, "the customer left")
        await runtime.idle()
    assert (goal.status, goal.reason, log) == ("dropped", "the customer left", ["part", "job"])
    assert ops.snapshot()["intentions"] == []


async def test_by_hand_each_intention_takes_one_step_a_tick(store_url):
    ops, log = BDIAgent("ops", manual=True), []
    steps = [lambda it: log.append(f"{it.goal.name}{it.step}")] * 3
    ops.plan(lambda goal: True, steps=steps)
    async with Runtime(store=store_url) as runtime:
        await runtime.start(ops)
        low, _ = ops.goals.add("b"), ops.goals.add(Goal("a", priority=9))
        await runtime.idle()
        assert (log, low.status) == ([], "pending")
        for expected in (["a0", "b0"], ["a1", "b1"], ["a2", "b2"], []):
            await ops.tick(timeout=None)
            assert log == expected
            log.clear()
        assert low.status == "achieved"


async def test_by_hand_parallel_sub_goals_step_together_within_the_limit():
    ops, log = BDIAgent("ops", manual=True, max_intentions=1), []
    ops.plan("both")(lambda it: it.achieve(["x", "y"]))
    ops.plan(lambda goal: True, steps=[lambda it: log.append(f"{it.goal.name}{it.step}")] * 2)
    async with Runtime() as runtime:
        await runtime.start(ops)
        ops.goals.add(Goal("both"), Goal("z"))
        for expected in (["x0", "y0"], ["x1", "y1", "z0"], ["z1"]):
            await ops.tick(timeout=None)
            assert sorted(log) == expected
            log.clear()


@jumping_clock
async def test_by_hand_a_slow_step_does_not_hold_up_the_tick():
    ops, begun = recorder(manual=True)
    async with Runtime() as runtime:
        await runtime.start(ops)
        slow, quick = ops.goals.add(Goal("slow", params={"takes": 9})), ops.goals.add("quick")
        await ops.tick()
        assert (slow.status, quick.status, begun) == ("active", "achieved", ["slow", "quick"])


async def test_tick_is_refused_on_an_agent_that_runs_by_itself():
    with pytest.raises(UsageError, match="manual=True"):
        await BDIAgent("ops").tick()


@jumping_clock
async def test_a_stop_keeps_the_goals_that_wait():
    ops, begun = recorder(max_intentions=1)
    async with Runtime() as runtime:
        await runtime.start(ops)
        first, second = ops.goals.add(Goal("first", params={"takes": 9})), ops.goals.add("second")
        await anyio.sleep(1)
        await runtime.stop(ops)
        assert (first.status, second.status) == ("dropped", "pending")
        await runtime.start(ops)
        await runtime.idle()
    assert begun == ["first", "second"]


@jumping_clock
async def test_a_callers_task_that_is_dropped_while_it_waits_for_a_place_runs_no_plan():
    ops, ran = BDIAgent("ops", max_intentions=1), []
    ops.plan("block")(lambda it: anyio.sleep_forever())
    ops.plan("work", cleanup=ran.append)(ran.append)
    async with Runtime() as runtime:
        await runtime.start(ops)
        ops.goals.add("block")
        await anyio.sleep(1)
        handle = runtime.submit(ops, "work")
        await anyio.sleep(1)
        ops.goals.drop("work", "the order was withdrawn")
        result = await handle.result()
        assert ((await ops.goals.wait("work")).status, ran) == ("dropped", [])
    assert "the order was withdrawn" in str(result.error)
