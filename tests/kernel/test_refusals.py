"""Faults of the user's own models, tools, middleware and hooks, and what they are kept from."""

import math
from types import SimpleNamespace

import anyio
import pytest

from agentkit import (
    AgentStopped,
    BaseAgent,
    Budget,
    BusError,
    MemoryBus,
    MemoryStore,
    Message,
    ModelError,
    NotFound,
    Policy,
    RunCancelled,
    RunConflict,
    Runtime,
    Task,
    ToolError,
    UsageError,
    tool,
)
from agentkit.plugin import hookimpl
from agentkit.testing import FakeClock
from tests.kernel.test_ownership import slow_payer
from tests.support import ASK, agent, bank, jumping_clock, metered


class Broken:
    name = "broken"

    def __init__(self, answer):
        self.answer = answer

    async def complete(self, request):
        return self.answer()


@pytest.mark.parametrize(
    ("answer", "says"), [(lambda: 1 / 0, "ZeroDivisionError"), (dict, "a ModelResponse")]
)
async def test_a_broken_model_is_a_model_error_that_costs_nothing_and_the_next_is_tried(
    answer, says
):
    @agent()
    async def asker(ctx):
        with pytest.raises(ModelError, match=says):
            await ctx.call_model(Broken(answer), ASK)
        return (await ctx.call_model([Broken(answer), metered()], ASK)).text

    result = await asker.run("go", budget=(budget := Budget(tokens=200)))
    assert (result.unwrap(), budget.spent_tokens) == ("answer 1", 100)


async def test_a_tool_error_from_a_tools_own_task_group_keeps_its_text():
    async def look():
        raise ToolError("no such order")

    async def find():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(look)

    @agent(tools=[find])
    async def finder(ctx):
        await ctx.call_tool("find")

    error = (await finder.run("go")).error
    assert (type(error), error.safe_message) == (ToolError, "no such order")


@pytest.mark.parametrize("part", ["tool", "model", "request"])
async def test_a_call_that_middleware_empties_is_not_made(part):
    (pay, paid), model = bank(), metered()

    async def emptying(call, proceed):
        setattr(call, part, None)
        return await proceed(call)

    @agent(tools=[pay])
    async def caller(ctx):
        await (ctx.call_tool("pay", {"cents": 1}) if part == "tool" else ctx.call_model(model, ASK))

    async with Runtime(middleware=[emptying]) as runtime:
        error = (await runtime.submit(caller, "go").result()).error
    assert ("Middleware removed" in str(error), paid, model.requests) == (True, [], [])


async def cut_off_and_recovered(payer, middleware):
    options = {"store": MemoryStore(), "middleware": [middleware]}
    async with Runtime(**options) as runtime:
        runtime.submit(payer, "go")
        await anyio.sleep(1)
    async with Runtime(**options) as runtime:
        await runtime.start(payer)
        [result] = await runtime.recover()
    return result


@jumping_clock
async def test_an_outcome_that_was_cut_off_in_middleware_keeps_its_distrust_and_is_not_repeated():
    pay, paid = bank(untrusted=True)

    async def slow(call, proceed):
        output = await proceed(call)
        await anyio.sleep(10)
        return output

    @agent(tools=[pay])
    async def payer(ctx):
        return await ctx.call_tool("pay", {"cents": 5})

    result = await cut_off_and_recovered(payer, slow)
    assert (result.output, result.trust, paid) == ("paid 5", "untrusted", [5])


@jumping_clock
async def test_a_retry_by_middleware_that_is_cut_off_is_in_doubt_despite_the_first_outcome():
    tries = []

    @tool
    async def pay():
        tries.append(1)
        if len(tries) == 1:
            raise ToolError("the bank is busy")
        await anyio.sleep(10)

    async def retry(call, proceed):
        try:
            return await proceed(call)
        except ToolError:
            return await proceed(call)

    @agent(tools=[pay])
    async def payer(ctx):
        await ctx.call_tool("pay")

    result = await cut_off_and_recovered(payer, retry)
    assert ([item.kind for item in result.pending], len(tries)) == (["in_doubt"], 2)


@pytest.mark.parametrize("amount", [{"tokens": -5}, {"usd": math.nan}, {"usd": math.inf}])
async def test_a_charge_cannot_refill_or_spoil_a_budget(amount):
    @agent()
    async def spender(ctx):
        ctx.charge(tokens=10)
        with pytest.raises(UsageError, match="from 0 up"):
            ctx.charge(**amount)

    result = await spender.run("go", budget=(budget := Budget(tokens=100, usd=1)))
    assert (result.error, budget.spent_tokens, budget.spent_usd) == (None, 10, 0)


async def test_an_agents_default_budget_with_a_key_caps_all_of_its_runs_together(runtime):
    @agent(budget=Budget(tokens=200, key="team"))
    async def spender(ctx):
        await ctx.call_model(metered(), ASK)

    await runtime.start(spender)
    assert [(await spender.run("go")).ok for _ in range(3)] == [True, True, False]


async def test_a_partial_output_that_cannot_be_stored_does_not_hide_its_error(runtime):
    @agent()
    async def worker(ctx):
        error = ToolError("half done")
        error.partial_output = object()
        raise error

    await runtime.start(worker)
    for _ in range(2):
        result = await worker.run("go", run_id="r")
        assert (str(result.error), result.output) == ("half done", None)


async def test_background_work_that_raises_is_logged_and_stops_nothing(runtime, caplog):
    async def broken():
        raise KeyError("order")

    runtime.start_soon(broken)
    await runtime.idle()
    assert "KeyError" in caplog.text
    assert (await runtime.submit(slow_payer(0)[0](), "go").result()).ok


@jumping_clock
async def test_an_agent_whose_own_task_raises_stops_alone_even_if_its_cleanup_raises(caplog):
    class Fragile(BaseAgent):
        async def on_start(self, tasks):
            tasks.start_soon(self.break_down)

        async def break_down(self):
            await anyio.sleep(1)
            raise KeyError("in its task")

        async def cleanup(self):
            raise KeyError("in its cleanup")

    async with Runtime() as runtime:
        await runtime.start(fragile := Fragile("fragile"), other := slow_payer(5)[0]())
        assert (await runtime.remote("worker").run("go")).ok
        assert (fragile.state, runtime.agents) == ("stopped", [other])
    assert "in its task" in caplog.text and "in its cleanup" in caplog.text


async def test_a_bus_that_is_away_fails_a_start_and_a_request_at_once():
    class Away(MemoryBus):
        def mailbox(self, name, **options):
            raise BusError("The bus is away.")

    async with Runtime(bus=Away()) as runtime:
        with pytest.raises(BusError, match="away"):
            await runtime.start(worker := BaseAgent("worker"))
        with pytest.raises(BusError, match="away"):
            await runtime.request("worker", Message("query"))
        assert (worker.state, runtime.agents) == ("stopped", [])


@jumping_clock
async def test_a_conversation_takes_one_request_at_a_time():
    class Slow(BaseAgent):
        async def on_message(self, message):
            await anyio.sleep(5)
            await self.runtime.bus.send(message.reply_to, message.reply("inform", message.content))

    async def intrude():
        await anyio.sleep(1)
        with pytest.raises(UsageError, match="already waiting"):
            await runtime.request("slow", Message("query", content=2, conversation_id="c"))

    async with Runtime() as runtime, anyio.create_task_group() as tasks:
        await runtime.start(Slow("slow"))
        tasks.start_soon(intrude)
        reply = await runtime.request("slow", Message("query", content=1, conversation_id="c"))
    assert reply.content == 1


async def test_a_task_on_the_bus_is_refused_the_id_of_another_run():
    make, paid = slow_payer(0)
    async with Runtime(bus=(bus := MemoryBus())) as there, Runtime(bus=bus) as here:
        await there.start(worker := make())
        await worker.run("go", run_id="r")
        content = {"task": {"prompt": "something else"}, "run_id": "r"}
        task = Message("request", protocol="agentkit.task", content=content)
        reply = await here.request("worker", task)
        assert (reply.performative, len(paid)) == ("failure", 1)
        assert "another task" in reply.content["error"]
        with pytest.raises(RunConflict):
            await there.submit(worker, "something else", run_id="r")


async def test_a_submitted_run_that_is_cancelled_before_it_begins_does_nothing(runtime):
    make, paid = slow_payer(0)
    handle = runtime.submit(make(), "go")
    handle.cancel()
    assert (type((await handle.result()).error), paid) == (RunCancelled, [])
    assert (await runtime.inspect(handle.run_id)).status == "cancelled"


@jumping_clock
async def test_a_run_that_waits_for_its_owner_is_told_when_its_own_runtime_closes():
    store, (make, paid) = MemoryStore(), slow_payer(10)
    async with Runtime(store=store) as owner:
        owned = await owner.submit(make(), "go", run_id="r")
        async with Runtime(store=store) as other:
            waiting = await other.submit(make(), "go", run_id="r")
        assert type((await waiting.result()).error) is AgentStopped
        assert ((await owned.result()).output, len(paid)) == ("paid", 1)


async def test_a_delegate_that_is_streamed_inside_a_run_is_under_its_policy():
    pay, paid = bank()

    @agent("clerk", tools=[pay])
    async def clerk(ctx):
        await ctx.call_tool("pay", {"cents": 5})

    @agent("boss")
    async def boss(ctx):
        async with clerk.stream("go") as events:
            return str([event async for event in events][-1].result.error)

    result = await boss.run("go", policy=Policy(forbidden_tools={"pay"}))
    assert (result.output, paid) == ("Policy forbids the tool 'pay'.", [])


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda: BaseAgent(" "), "1 to 200 characters"),
        (lambda: BaseAgent("worker", tools=["pay"]), "a function or a Tool"),
        (lambda: BaseAgent("worker", timout=5), "BaseAgent has no option 'timout'"),
        (lambda: Task("go", conversation=["hello"]), "a list of ChatMessage objects"),
        (lambda: Policy(min_trust="high"), "min_trust must be one of"),
        (lambda: Task("go", data=[1]), "data must be a mapping"),
        (lambda: Runtime(store="sqlite:///a.db?synchronous=off"), "'full' or 'normal'"),
        (lambda: Runtime().start_soon(anyio.sleep_forever), "needs an open runtime"),
    ],
)
def test_a_mistake_is_named_at_once(attempt, says):
    with pytest.raises(UsageError, match=says):
        attempt()


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda runtime: runtime.start(BaseAgent), "not an agent that can be started"),
        (lambda runtime: runtime.start(runtime.remote("far")), "not an agent that can be started"),
        (lambda runtime: runtime.submit(BaseAgent("a"), "go", queue="orders"), "takes a Queue"),
        (lambda runtime: runtime.erase(user_id=42), "must be a string.*user_id=42"),
        (lambda runtime: runtime.erase(tenant_id="t", user_id=""), "must be a string"),
        (lambda runtime: runtime.usage(since="today"), "since must be a datetime or seconds"),
        (lambda runtime: anext(runtime.watch("r")), "async with runtime.watch"),
        (lambda runtime: Runtime().request("far", Message("query")), "need an open runtime"),
        (lambda runtime: FakeClock().advance(1), "inside its block"),
    ],
)
async def test_a_mistaken_call_is_refused_and_starts_nothing(attempt, says):
    async with Runtime(store=MemoryStore()) as runtime:
        with pytest.raises(UsageError, match=says):
            await attempt(runtime)
        assert (runtime.agents, await runtime.runs()) == ([], [])


async def test_an_agent_without_handle_fails_a_task_and_says_why():
    error = (await BaseAgent("listener").run("go")).error
    assert type(error) is UsageError and "'listener' takes no tasks" in str(error)


def test_a_misspelt_plugin_is_named_with_a_suggestion():
    with pytest.raises(NotFound, match=r"No plugin 'lop' is installed.*'loop'"):
        Runtime(plugins=["lop"])


def test_a_plugins_async_observer_is_refused():
    async def observe(event):
        raise AssertionError("Nothing would await this.")

    plugin = SimpleNamespace(register_observers=hookimpl(lambda: [observe]))
    with pytest.raises(UsageError, match="An observer must be a sync function"):
        Runtime(plugins=[plugin])


async def test_a_built_in_function_that_has_no_signature_is_accepted_as_a_callback():
    @agent()
    async def worker(ctx):
        await ctx.ask("Go on?")
        return ctx.deps

    async with Runtime(store=(store := MemoryStore())) as runtime:
        await runtime.approve(
            (await runtime.submit(worker, "go", run_id="r7").result()).pending[0].id
        )
    async with Runtime(store=store, deps_factory=str) as runtime:
        await runtime.start(worker)
        [result] = await runtime.recover()
    assert "'r7'" in result.output


async def test_an_agent_that_spawns_work_raises_no_exception_group_without_an_open_runtime():
    class Spawner(BaseAgent):
        spawns = True

        async def handle(self, task, ctx):
            await ctx.ask("Go on?")

    spawner = Spawner("spawner")
    await spawner.run("go", run_id="r")
    with pytest.raises(RunConflict):
        await spawner.run("something else", run_id="r")


async def test_an_error_in_interruptible_work_is_raised_as_it_is_and_ends_the_watcher():
    async def work(ctx):
        raise KeyError("order")

    @agent()
    async def worker(ctx):
        await ctx.interruptible("work", work, watcher=anyio.sleep_forever)

    assert type((await worker.run("go")).error) is KeyError
