import anyio
import pytest
from pydantic import BaseModel

from agentkit import (
    AgentLost,
    AgentStopped,
    Budget,
    BudgetExceeded,
    MemoryBus,
    MemoryStore,
    Message,
    Policy,
    PolicyDenied,
    Runtime,
    RunTimeout,
    Task,
    UnknownReceiver,
    tool,
)
from tests.support import ASK, agent, bank, jumping_clock, metered


class Receipt(BaseModel):
    cents: int


@pytest.fixture(params=["one runtime", "one store", "two stores"])
async def pair(request, spans):
    """The caller's runtime and the server's."""
    bus, store, traced = MemoryBus(), MemoryStore(), {"tracer_provider": spans.provider}
    if request.param == "one runtime":
        async with Runtime(**traced) as runtime:
            yield runtime, runtime
        return
    other = store if request.param == "one store" else MemoryStore()
    async with (
        Runtime(store=store, bus=bus, **traced) as here,
        Runtime(store=other, bus=bus, **traced) as there,
    ):
        yield here, there


async def test_a_remote_run_has_its_callers_ids_types_and_trace(pair, spans):
    here, there = pair

    @agent("far")
    async def far(task, ctx):
        assert (ctx.user_id, ctx.tenant_id, ctx.metadata) == ("u1", "t1", {"a": 1})
        return {"cents": task.data["cents"]}

    await there.start(far)
    task = Task("pay", data={"cents": 5}, output_type=Receipt)
    result = await here.remote("far").run(task, user_id="u1", tenant_id="t1", metadata={"a": 1})
    assert (result.unwrap(), result.agent) == (Receipt(cents=5), "far")
    await there.idle()
    assert {f"{span.context.trace_id:032x}" for span in spans()} == {result.trace_id}
    assert [span.name for span in spans()].count("invoke_agent far") == 2


async def test_an_error_keeps_its_type(pair):
    here, there = pair

    @agent("far")
    async def far(task):
        raise KeyError("order")

    await there.start(far)
    error = (await here.remote("far").run("go")).error
    assert (type(error), error.args) == (KeyError, ("order",))


async def test_policy_crosses_the_bus(pair):
    here, there = pair
    pay, paid = bank()

    @agent("far", tools=[pay])
    async def far(ctx):
        return await ctx.call_tool("pay", {"cents": 1})

    await there.start(far)
    result = await here.remote("far").run("go", policy=Policy(forbidden_tools={"pay"}))
    assert isinstance(result.error, PolicyDenied)
    assert paid == []


async def test_the_budget_stops_the_child_and_is_charged_once(pair):
    here, there = pair
    model = metered(100)

    @agent("far")
    async def far(ctx):
        while True:
            await ctx.call_model(model, ASK)

    await there.start(far)
    budget = Budget(tokens=300)
    result = await here.remote("far").run("go", budget=budget)
    assert isinstance(result.error, BudgetExceeded)
    assert (len(model.requests), result.usage.total_tokens, budget.spent_tokens) == (3, 300, 300)


async def test_an_approval_pauses_the_caller_and_runs_the_tool_once(pair):
    here, there = pair
    (pay, paid), model = bank(approval=True), metered(100)

    @agent("far", tools=[pay])
    async def far(ctx):
        await ctx.call_model(model, ASK)
        receipt = await ctx.call_tool("pay", {"cents": 7})
        await ctx.call_model(model, ASK)
        return receipt

    await there.start(far)
    budget = Budget(tokens=1000)
    paused = await here.remote("far").run("go", run_id="r1", budget=budget)
    assert [(item.tool, item.run_id) for item in await here.pending()] == [("pay", "r1")]
    assert (await here.resume("r1")).pending == paused.pending
    await here.approve(paused.pending[0].id)
    result = await here.resume("r1")
    assert (result.unwrap(), paid, result.tools_used) == ("paid 7", [7], ["pay"])
    assert (result.usage.total_tokens, budget.spent_tokens, len(model.requests)) == (200, 200, 2)
    assert (await here.resume("r1")).usage.total_tokens == 200
    assert await here.pending() == await there.pending() == []


async def test_the_callers_approver_answers_the_child(pair):
    here, there = pair
    pay, paid = bank(approval=True)

    @agent("far", tools=[pay])
    async def far(ctx):
        return await ctx.call_tool("pay", {"cents": 7})

    await there.start(far)
    result = await here.remote("far").run("go", approver=lambda item: {"cents": 3})
    assert (result.unwrap(), paid) == ("paid 3", [3])


async def test_a_timeout_cancels_the_child(pair):
    here, there = pair
    cancelled = anyio.Event()

    @agent("far")
    async def far(ctx):
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    await there.start(far)
    result = await here.remote("far").run("go", timeout=0.2)
    assert isinstance(result.error, RunTimeout)
    await cancelled.wait()


async def test_stopping_the_agent_fails_its_request(pair):
    here, there = pair
    began = anyio.Event()

    @agent("far")
    async def far(ctx):
        began.set()
        await anyio.sleep_forever()

    await there.start(far)
    handle = here.submit(here.remote("far"), "go")
    await began.wait()
    await there.stop(far)
    assert isinstance((await handle.result()).error, AgentStopped)


async def test_events_and_trust_come_back(pair):
    here, there = pair

    @tool(untrusted=True)
    async def fetch() -> str:
        return "page"

    @agent("far", tools=[fetch])
    async def far(ctx):
        return await ctx.call_tool("fetch")

    await there.start(far)
    async with here.remote("far").stream("go") as events:
        seen = [event async for event in events]
    assert [event.type for event in seen] == ["tool_call", "tool_result", "result"]
    assert seen[-1].result.trust == "untrusted"


async def test_an_unknown_name_fails_at_once(pair):
    here, _ = pair
    assert isinstance((await here.remote("nobody").run("go")).error, UnknownReceiver)


async def test_a_malformed_task_gets_a_failure_and_harms_nobody(pair):
    here, there = pair
    await there.start(agent("far")(lambda prompt: prompt.upper()))
    for content in ({"task": 3}, None, {"task": {"prompt": ""}}):
        message = Message("request", protocol="agentkit.task", content=content)
        assert (await here.request("far", message)).performative == "failure"
    reply = await here.request("far", Message("request", protocol="agentkit.task", content="hi"))
    assert reply.content["result"]["output"] == "HI"


async def lose_a_server(first_tool):
    """A server that closes in the middle of a task, after one call."""
    bus, store, began = MemoryBus(), MemoryStore(), anyio.Event()

    def server(hang):
        @agent("far", tools=[first_tool])
        async def far(ctx):
            output = await ctx.call_tool("pay", {"cents": 5})
            began.set()
            await anyio.sleep(hang)
            return output

        return far

    return bus, store, began, server


@jumping_clock
async def test_another_instance_continues_a_lost_run():
    pay, paid = bank()
    bus, store, began, server = await lose_a_server(pay)
    async with Runtime(store=store, bus=bus) as here, Runtime(store=store, bus=bus) as spare:
        async with Runtime(store=store, bus=bus) as there:
            await there.start(server(50))
            handle = here.submit(here.remote("far"), "go")
            await began.wait()
            await spare.start(server(0))
        assert ((await handle.result()).unwrap(), paid) == ("paid 5", [5])


@jumping_clock
@pytest.mark.parametrize("idempotent", [True, False])
async def test_a_lost_run_is_in_doubt_only_if_it_had_effects(idempotent):
    pay, paid = bank(idempotent=idempotent)
    bus, store, began, server = await lose_a_server(pay)
    async with Runtime(store=store, bus=bus) as here:
        async with Runtime(store=store, bus=bus) as there:
            await there.start(server(50))
            handle = here.submit(here.remote("far"), "go")
            await began.wait()
        result = await handle.result()
        if idempotent:
            assert isinstance(result.error, AgentLost)
        else:
            assert [item.kind for item in result.pending] == ["in_doubt"]
            await here.resolve(result.pending[0].id, "seen at the bank")
            assert (await here.resume(result.run_id)).unwrap() == "seen at the bank"
        assert paid == [5]
