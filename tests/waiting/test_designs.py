"""A run can wait inside each kind of agent, and keeps its session and its award meanwhile."""

from datetime import timedelta

import anyio
import pytest

from agentkit import (
    Capability,
    Context,
    FunctionAgent,
    Queue,
    Runtime,
    SessionPaused,
    ToolCall,
    tool,
)
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent

DAY = timedelta(days=1)
TASK = "ship the order"


def fulfilment(effects):
    @tool
    async def act(what: str) -> None:
        effects.append(what)

    async def fulfil(ctx: Context) -> str:
        await act.call(ctx, what="charge")
        receipt = await ctx.wait_for_signal("delivered", timeout=3 * DAY)
        await ctx.sleep(DAY)
        await act.call(ctx, what="review")
        return receipt

    return fulfil


def plan(fulfil):
    ops = BDIAgent("ops")
    ops.plan(TASK, name="outer")(lambda it: it.achieve("fulfil"))
    ops.plan("fulfil", name="inner")(lambda it: fulfil(it.ctx))
    return [ops]


def auction(fulfil):
    workers = [Worker(FunctionAgent(fulfil, name=name), net="pool") for name in ("van", "bike")]
    return [Coordinator("pool"), *workers]


def orchestrator(fulfil):
    shipper = FunctionAgent(fulfil, capabilities=[Capability("ship", examples=[TASK])])
    return [Orchestrator("desk", agents=[shipper], embedder="lexical")]


def loop(fulfil):
    def reply(request):
        last = request.messages[-1]
        return ToolCall("1", "fulfil", "{}") if last.text == TASK else last.text

    return [LoopAgent("chat", model=FunctionModel(reply), tools=[tool(fulfil, idempotent=True)])]


def all_four(fulfil):
    [chat], ops = loop(fulfil), BDIAgent("ops")

    @ops.plan("ship", examples=[TASK])
    async def ship(it):
        return (await it.ctx.delegate(chat, TASK)).unwrap()

    desk = Orchestrator("desk", agents=[pool := Coordinator("pool")], embedder="lexical")
    return [desk, ops, pool, Worker(ops, net="pool")]


@pytest.mark.parametrize("design", [plan, auction, orchestrator, loop, all_four])
async def test_a_wait_outlasts_restarts_and_repeats_nothing(design, tmp_path, clock):
    effects, url = [], f"sqlite:///{tmp_path}/agents.db?synchronous=normal"
    async with Runtime(store=url) as runtime:
        await runtime.start(*(agents := design(fulfilment(effects))))
        paused = await agents[0].run(TASK, run_id="r", session_id="s")
        assert [wait.name for wait in paused.waiting_for] == ["delivered"], paused
    async with Runtime(store=url) as runtime:
        await runtime.start(*design(fulfilment(effects)))
        await clock.advance(2 * DAY)
        await runtime.signal("r", "delivered", "signed")
        await runtime.idle()
        assert [wait.kind for wait in (await runtime.inspect("r")).waiting_for] == ["timer"]
    async with Runtime(store=url) as runtime:
        await runtime.start(*design(fulfilment(effects)))
        await clock.advance(DAY)
        assert (await runtime.inspect("r")).result.unwrap() == "signed"
    assert effects == ["charge", "review"]


async def test_a_turn_that_was_waiting_for_the_session_does_not_overtake_a_sleeping_one(runtime):
    began, may_sleep = anyio.Event(), anyio.Event()

    async def fulfil(ctx: Context) -> str:
        began.set()
        await may_sleep.wait()
        await ctx.sleep(DAY)
        return "slept"

    await runtime.start(chat := loop(fulfil)[0])
    await runtime.submit(chat, TASK, session_id="s")
    await began.wait()
    second = await runtime.submit(chat, "hello", session_id="s")
    await anyio.sleep(0.05)
    may_sleep.set()
    assert isinstance((await second.result()).error, SessionPaused)


async def test_a_woken_run_keeps_its_session_while_it_waits_for_a_place(runtime):
    queue, began, done = Queue("one", concurrency=1), anyio.Event(), anyio.Event()

    async def hold_the_place():
        began.set()
        await done.wait()

    async def fulfil(ctx: Context) -> str:
        return await ctx.wait_for_signal("delivered")

    await runtime.start(chat := loop(fulfil)[0], rival := FunctionAgent(hold_the_place))
    await runtime.submit(chat, TASK, run_id="r", session_id="s", queue=queue).result()
    await runtime.submit(rival, "hold", queue=queue)
    await began.wait()
    await runtime.signal("r", "delivered", "signed")
    with anyio.fail_after(30):
        while (await runtime.inspect("r")).status != "queued":
            await anyio.sleep(0.01)
    overtaking = await chat.run("hello", session_id="s")
    done.set()
    assert isinstance(overtaking.error, SessionPaused)
    assert (await runtime.wait("r")).output == "signed"
