"""`nox -s scale -- runs_in_turn` does the same with 100,000 runs."""

import asyncio
import gc
import weakref

import pytest

from agentkit import Capability, FunctionAgent, Runtime, ToolCall, ToolError
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_loop import LoopAgent


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_finished_runs_leave_no_object_and_no_key_behind(monkeypatch):
    monkeypatch.setattr("agentkit._storage._usage._EXACT_ROWS", 100)  # The runs fill this soon.
    helper, ops = LoopAgent("helper", model=FunctionModel(lambda _: "done")), BDIAgent("ops")
    ops.plan("go", examples=["go"])(lambda it: it.ctx.delegate(helper, "go"))
    other = FunctionAgent(print, capabilities=[Capability("tax", examples=["file my taxes"])])
    desk = Orchestrator("desk", agents=[ops, other], embedder="lexical", max_episodes=20)

    async def after(runs):
        for _ in range(runs):
            (await desk.run("go")).unwrap()
        # asyncio keeps cancelled timers, and the runs that they refer to, until it has over 100.
        for _ in range(200):
            asyncio.get_running_loop().call_later(3600, print).cancel()
        await asyncio.sleep(0)
        gc.collect()
        return len(gc.get_objects()), len(await runtime.store.list(""))

    async with Runtime(keep_runs=20) as runtime:
        await runtime.start(ops, desk)
        (objects, keys), (later_objects, later_keys) = await after(400), await after(600)
    assert later_objects - objects < 300 and later_keys - keys < 30


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_goals_with_conditions_leave_nothing_to_the_cycle_collector():
    ops = BDIAgent("ops", beliefs={"ready": True})
    ops.plan("job", when=lambda beliefs, goal: beliefs["ready"])(lambda it: it.achieve("part"))
    ops.plan("part")(lambda it: it.beliefs.set("done", True))
    async with Runtime() as runtime:
        await runtime.start(ops)
        gc.collect()
        gc.disable()
        try:
            for _ in range(600):
                (await ops.run("job")).unwrap()
            assert gc.collect() < 300
        finally:
            gc.enable()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tool_calls_leave_nothing_to_the_cycle_collector():
    async def ping():
        return "pong"

    def reply(request):
        return "done" if request.messages[-1].role == "tool" else ToolCall("1", "ping", "{}")

    helper = LoopAgent("helper", model=FunctionModel(reply), tools=[ping])
    async with Runtime() as runtime:
        await runtime.start(helper)
        gc.collect()
        gc.disable()
        try:
            for _ in range(300):
                assert (await helper.run("go")).calls[0].output == "pong"
            assert gc.collect() < 300
        finally:
            gc.enable()


# asyncio keeps a cancelled timer for a while, and with it the run's context.
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_the_error_of_a_plan_does_not_keep_the_run_of_an_achieved_goal():
    class Deps:
        pass

    async def refuse():
        raise ToolError("The shelf is empty.")

    ops, deps = BDIAgent("ops", tools=[refuse]), Deps()
    ops.plan("job", name="first")(lambda it: it.achieve("part"))
    ops.plan("job", name="second")(lambda it: "done")
    for name in ("one", "two"):
        ops.plan("part", name=name)(lambda it: it.ctx.call_tool("refuse"))
    async with Runtime() as runtime:
        await runtime.start(ops)
        assert (await ops.run("job", deps=deps)).output == "done"
        reference, deps = weakref.ref(deps), None
        await runtime.idle()
        gc.collect()
        assert reference() is None
        assert "The shelf is empty" in ops.explain("job")
