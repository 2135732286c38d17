"""Suspending, resuming and pre-empting goals."""

import anyio
import pytest

from agentkit import Runtime, tool
from agentkit_bdi import BDIAgent, Goal
from tests.support import jumping_clock


def walker(way="tool", **options):
    """An agent whose goals each take three steps of 10 s, and the steps that have begun."""
    steps = []

    @tool
    async def step(name: str) -> None:
        steps.append(name)
        await anyio.sleep(10)

    def take(it):
        return it.ctx.call_tool("step", {"name": it.goal.name})

    async def walk(it):
        ctx = it.ctx
        for _ in range(3):
            if way == "tool":
                await ctx.call_tool("step", {"name": it.goal.name})
                continue
            await (it.achieve("nothing") if way == "sub-goal" else it.beliefs.set("n", 1))
            steps.append(it.goal.name)
            await anyio.sleep(10)

    robot = BDIAgent("robot", tools=[step], **options)
    robot.plan("nothing")(lambda it: None)
    robot.plan(lambda goal: True, steps=[take] * 3 if way == "step" else [walk])
    return robot, steps


@jumping_clock
@pytest.mark.parametrize("way", ["tool", "step", "sub-goal", "write"])
async def test_a_suspended_goal_stops_before_its_next_action_and_does_not_time_out(way):
    robot, steps = walker(way)
    async with Runtime() as runtime:
        await runtime.start(robot)
        goal = robot.goals.add("a")
        await anyio.sleep(5)
        await robot.goals.suspend(goal, "the floor is wet")
        await anyio.sleep(1000)
        assert (steps, goal.status, goal.reason) == (["a"], "suspended", "the floor is wet")
        await robot.goals.resume(goal)
        assert (await robot.goals.wait(goal)).status == "achieved"
    assert steps == ["a"] * 3
    assert "  (suspended: the floor is wet)\n  (resumed)" in robot.explain(goal)


@jumping_clock
async def test_a_suspended_goal_gives_up_its_place_and_one_that_waits_does_not_begin():
    robot, steps = walker(max_intentions=1)
    async with Runtime() as runtime:
        await runtime.start(robot)
        robot.goals.add("a", "b", "c")
        await anyio.sleep(5)
        for name in "ba":
            await robot.goals.suspend(name)
        await anyio.sleep(100)
        for name in "ab":
            await robot.goals.resume(name)
        await runtime.idle()
    assert "".join(steps) == "acccaabbb"


@jumping_clock
async def test_a_callers_task_can_be_suspended_by_its_own_plan():
    ops = BDIAgent("ops")
    ops.plan("rest")(lambda it: ops.goals.suspend(it.goal))
    ops.plan("work")(lambda it: it.achieve("rest"))
    async with Runtime() as runtime, anyio.create_task_group() as tasks:
        await runtime.start(ops)
        tasks.start_soon(ops.run, "work")
        await anyio.sleep(100)
        [goal] = ops.goals
        assert goal.status == "suspended"
        await ops.goals.resume("work")
    assert goal.status == "achieved"


@jumping_clock
async def test_a_suspended_goal_can_be_dropped_and_can_miss_its_deadline():
    ops, cleaned = BDIAgent("ops"), []
    ops.plan("work", steps=[lambda it: anyio.sleep(2)] * 2, cleanup=cleaned.append)
    async with Runtime() as runtime:
        await runtime.start(ops)
        dropped, late = ops.goals.add("work"), ops.goals.add(Goal("work", deadline=50))
        await anyio.sleep(1)
        await ops.goals.suspend("work")
        await anyio.sleep(5)
        ops.goals.drop(dropped)
        await runtime.idle()
    assert (dropped.status, late.status, len(cleaned)) == ("dropped", "failed", 2)


@jumping_clock
@pytest.mark.parametrize("select", [None, lambda goals: max(goals, key=lambda g: g.priority)])
async def test_a_goal_of_higher_priority_preempts_and_the_other_goes_on_later(select, spans):
    robot, steps = walker(max_intentions=1, preempt=True, select=select, timeout=35)
    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(robot)
        low = robot.goals.add(Goal("l", priority=1))
        await anyio.sleep(1)
        robot.goals.add(Goal("m", priority=5))
        await anyio.sleep(1)
        robot.goals.add(Goal("h", priority=9), Goal("e", priority=5))
        await anyio.sleep(1)
        assert (low.status, low.reason) == ("suspended", "it was pre-empted by 'm'")
        await runtime.idle()
    assert "".join(steps) in ("lmhhhmmeeell", "lmhhheeemmll" if select else None)
    assert {goal.status for goal in robot.goals} == {"achieved"}
    assert "(suspended: it was pre-empted by 'm')" in robot.explain(low)
    assert [span.name for span in spans()].count("suspended") == 2
    marked = {span.name for span in spans() if span.attributes.get("agentkit.goal.was_suspended")}
    assert marked == {"goal l", "goal m"}


@jumping_clock
async def test_only_the_lowest_goal_is_preempted_and_only_with_the_option():
    for preempt, expected in [(True, ["a", "c"]), (False, ["a", "b"])]:
        robot, _ = walker(max_intentions=2, preempt=preempt)
        async with Runtime() as runtime:
            await runtime.start(robot)
            robot.goals.add(Goal("a", priority=3), Goal("b", priority=2))
            await anyio.sleep(1)
            robot.goals.add(Goal("c", priority=4))
            await anyio.sleep(1)
            assert [goal.name for goal in robot.goals if goal.status == "active"] == expected


async def test_by_hand_a_goal_of_higher_priority_takes_the_next_ticks():
    robot, log = BDIAgent("robot", manual=True, max_intentions=1, preempt=True), []
    robot.plan(lambda goal: True, steps=[lambda it: log.append(f"{it.goal.name}{it.step}")] * 3)
    async with Runtime() as runtime:
        await runtime.start(robot)
        robot.goals.add("a")
        await robot.tick(timeout=None)
        robot.goals.add(Goal("b", priority=9))
        for _ in range(5):
            await robot.tick(timeout=None)
    assert log == ["a0", "b0", "b1", "b2", "a1", "a2"]
