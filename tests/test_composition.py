"""Orchestrator -> coordinator -> BDI worker -> loop agent -> tool, as one run."""

from types import SimpleNamespace

import anyio
import pytest

from agentkit import (
    Budget,
    BudgetExceeded,
    Capability,
    FunctionAgent,
    ModelResponse,
    Policy,
    Runtime,
    RunTimeout,
    ToolCall,
    Usage,
    tool,
)
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent
from tests.redis_server import redis_url, shared_redis  # noqa: F401
from tests.support import bank, jumping_clock

TASK = "ship the web build"
EVERYWHERE = pytest.mark.parametrize(
    ("anyio_backend", "place"),
    [
        *(("asyncio", place) for place in ("memory", "redis", "postgres", "pgbouncer")),
        *(("trio", place) for place in ("memory", "sqlite")),
    ],
)


@pytest.fixture
def urls(request, place, tmp_path):
    if place in ("redis", "postgres", "pgbouncer"):
        return dict.fromkeys(("store", "bus"), request.getfixturevalue(f"{place}_url"))
    return {"store": f"sqlite:///{tmp_path}/a.db"} if place == "sqlite" else {}


@pytest.fixture
async def stack(urls, spans):
    it = SimpleNamespace(log=[], calls=1, hang=False, began=anyio.Event(), leaf=None, spans=spans)

    @tool
    async def push(n: int) -> str:
        it.began.set()
        try:
            await anyio.sleep_forever() if it.hang else None
        except BaseException:
            it.log.append("cancelled")
            raise
        it.log.append("push")
        return "pushed"

    def reply(request):
        done = [message for message in request.messages if message.role == "tool"]
        it.log.append("model")
        if len(done) < it.calls:
            call = ToolCall(f"c{len(done)}", "push", f'{{"n": {len(done)}}}')
            return ModelResponse(tool_calls=[call], usage=Usage(990, 10))
        return ModelResponse(done[-1].content, usage=Usage(990, 10))

    helper = LoopAgent("helper", model=FunctionModel(reply), tools=[push], builtins=False)
    ops = BDIAgent("ops")

    @ops.plan("deploy", description="Ship a build", examples=[TASK])
    async def deploy(intention):
        return (await intention.ctx.delegate(it.leaf or helper, TASK)).unwrap()

    ops.plan("deploy", name="second best")(lambda _: it.log.append("fallback") or 1 / 0)
    pool = Coordinator("pool", bid_window=30, on_task_assigned=lambda *_: it.log.append("award"))
    other = FunctionAgent(print, capabilities=[Capability("tax", description="File tax forms")])
    it.desk = Orchestrator("desk", agents=[pool, other], embedder="lexical")
    async with Runtime(**urls, tracer_provider=spans.provider) as it.runtime:
        await it.runtime.start(pool, Worker(ops, net="pool"), it.desk)
        yield it


@EVERYWHERE
async def test_it_is_one_connected_trace_and_spend_is_counted_once(stack):
    result = await stack.desk.run(TASK, budget=(budget := Budget(tokens=50_000)))
    assert (result.unwrap(), result.agent, result.tools_used) == ("pushed", "ops", ["push"])
    assert result.usage.total_tokens == budget.spent_tokens == 2000
    spans = {s.context.span_id: s for s in stack.spans()}
    assert {f"{s.context.trace_id:032x}" for s in spans.values()} == {result.trace_id}
    [span], path = [s for s in spans.values() if s.name == "execute_tool push"], []
    while span is not None:
        path.insert(0, span.name)
        span = span.parent and spans[span.parent.span_id]
    assert [name.split()[1] for name in path] == (
        ["desk", "pool", "pool.ops", "pool.ops", "ops", "deploy", "deploy", "helper", "push"]
    )
    counted = [s.attributes.get("gen_ai.usage.input_tokens", 0) for s in spans.values()]
    assert sum(counted) == 2 * 990


@EVERYWHERE
async def test_a_tool_forbidden_at_the_top_never_runs(stack):
    result = await stack.desk.run(TASK, policy=Policy(forbidden_tools={"push"}))
    assert "forbids" in result.unwrap() and "push" not in stack.log


@EVERYWHERE
async def test_a_budget_at_the_top_stops_the_leaf(stack):
    stack.calls = 7
    result = await stack.desk.run(TASK, budget=Budget(tokens=3000))
    assert type(result.error) is BudgetExceeded and result.usage.total_tokens == 3000
    assert (stack.log.count("model"), stack.log.count("award")) == (3, 1)
    assert "fallback" not in stack.log


@EVERYWHERE
async def test_cancelling_the_top_cancels_the_leaf_and_leaves_no_task(stack):
    await end_the_top(stack, "cancel")


@jumping_clock
@pytest.mark.parametrize("place", ["memory"])
async def test_timing_out_the_top_cancels_the_leaf_and_leaves_no_task(stack):
    await end_the_top(stack, "timeout")


async def end_the_top(stack, how):
    await stack.desk.run(TASK)  # the runtime opens its reply mailbox on first use
    await stack.runtime.idle()
    before, stack.hang, stack.began = len(anyio.get_running_tasks()), True, anyio.Event()
    stack.log.clear()
    if how == "timeout":
        assert type((await stack.desk.run(TASK, timeout=2)).error) is RunTimeout
    else:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stack.desk.run, TASK)
            await stack.began.wait()
            tasks.cancel_scope.cancel()
    assert stack.log == ["award", "model", "cancelled"]
    await stack.runtime.idle()
    assert await stack.runtime.runs(status="running") == []
    with anyio.fail_after(30):
        while len(anyio.get_running_tasks()) > before:  # Redis's reads are tasks of their own
            await anyio.sleep(0.01)


@EVERYWHERE
async def test_an_approval_at_the_leaf_pauses_the_top_and_the_tool_runs_once(stack):
    paused = await stack.desk.run(TASK, policy=Policy(approval_tools={"push"}))
    [item] = paused.pending
    assert (paused.status, item.agent, item.run_id) == ("paused", "helper", paused.run_id)
    await stack.runtime.approve(item.id)
    result = await stack.runtime.resume(paused.run_id)
    assert (result.output, result.usage.total_tokens) == ("pushed", 2000)
    assert stack.log == ["award", "model", "push", "model"]


@EVERYWHERE
async def test_a_cycle_ends_in_an_error(stack):
    stack.leaf = stack.desk
    result = await stack.desk.run(TASK, timeout=60)
    assert not result.ok and "No worker of 'pool'" in str(result.error)


async def test_a_cycle_with_no_auction_in_it_ends_at_the_limit_of_depth():
    ops = BDIAgent("ops")
    desk = Orchestrator("desk", agents=[ops], embedder="lexical")
    ops.plan("deploy", examples=[TASK])(lambda it: it.ctx.delegate(desk, TASK))
    assert "in a cycle?" in str((await desk.run(TASK)).error)


@pytest.mark.parametrize("design", ["auction", "plans"])
async def test_a_tool_that_waits_for_room_lets_its_sibling_pause_the_run(design):
    pay, paid = bank(approval=True)

    async def payer(ctx):
        return await ctx.call_tool("pay", {"cents": 1})

    if design == "auction":
        inner, *crew = Coordinator("inner"), Worker(FunctionAgent(payer, tools=[pay]), net="inner")
    else:
        inner, crew = BDIAgent("inner", max_intentions=1, tools=[pay]), []
        inner.plan(lambda goal: True)(lambda it: payer(it.ctx))
    both = [ToolCall(name, "inner", f'{{"prompt": "{name}"}}') for name in "ab"]
    model = ScriptedModel([ModelResponse(tool_calls=both), "done"])
    top = LoopAgent("top", model=model, tools=[inner.as_tool()])
    async with Runtime() as runtime:
        await runtime.start(inner, *crew, top)
        result = await top.run("go", timeout=20)
        while result.status == "paused":
            for item in result.pending:
                await runtime.approve(item.id)
            result = await runtime.resume(result.run_id)
    assert (result.unwrap(), len(paid)) == ("done", 2)
