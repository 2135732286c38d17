import dataclasses
import gc
import json
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import partial

import anyio
import pytest
from pydantic import BaseModel

from agentkit import (
    BaseAgent,
    Budget,
    Capability,
    Context,
    DepthExceeded,
    FunctionAgent,
    InvalidOutput,
    ModelRequest,
    ModelResponse,
    Policy,
    Runtime,
    RunTimeout,
    Task,
    ToolCall,
    Usage,
    UsageError,
    tool,
)
from agentkit.testing import FunctionModel, ScriptedModel
from tests.support import ASK, agent, bank, jumping_clock, metered


class Echo(BaseAgent):
    async def handle(self, task, ctx):
        if task.prompt == "fail":
            raise LookupError("no such order")
        return task.prompt


class Order(BaseModel):
    id: str
    due: date


async def test_a_run_gives_a_result():
    result = await Echo("echo").run("hello")
    assert (result.ok, result.status, result.output, result.agent) == (
        True,
        "completed",
        "hello",
        "echo",
    )
    assert (result.error, result.trace_id, result.trust, result.steps) == (None, None, "trusted", 0)


async def test_a_failure_is_a_result_that_unwrap_raises():
    result = await Echo("echo").run("fail")
    assert (result.status, result.output) == ("failed", None)
    with pytest.raises(LookupError, match="no such order"):
        result.unwrap()


@pytest.mark.parametrize(
    ("task", "options", "words"),
    [
        ("  ", {}, "empty"),
        (7, {}, "string"),
        ("go", {"user_id": 42}, "user_id"),
        ("go", {"run_id": ""}, "run_id"),
        ("go", {"timeout": -1}, "timeout"),
        ("go", {"budget": 100}, "Budget"),
        ("go", {"budgte": Budget()}, "budgte"),
    ],
)
async def test_misuse_raises(task, options, words):
    with pytest.raises(UsageError, match=words):
        await Echo("echo").run(task, **options)


def test_a_task_checks_what_it_is_given():
    with pytest.raises(UsageError, match=r"\['billing'\]"):
        Task("go", tags="billing")
    with pytest.raises(UsageError, match="JSON Schema"):
        Task("go", output_schema={"type": "thing"})
    with pytest.raises(ValueError, match="JSON"):
        Task("go", data={"handle": object()})


@jumping_clock
async def test_the_timeout_cancels_the_work():
    ended = []

    @agent()
    async def slow(ctx):
        try:
            await anyio.sleep(3600)
        finally:
            ended.append(anyio.current_time())

    began = anyio.current_time()
    result = await slow.run("go")
    assert (type(result.error), result.duration, ended) == (RunTimeout, 60, [began + 60])
    slow.configure(timeout=5)
    assert (await slow.run("go")).duration == slow.config.timeout == 5
    assert (await slow.run("go", timeout=None)).ok


async def test_a_loop_that_never_waits_still_times_out():
    model = metered()

    @agent(timeout=0.05)
    async def spinner(ctx):
        while True:
            await ctx.call_model(model, ASK)

    assert isinstance((await spinner.run("go")).error, RunTimeout)


@jumping_clock
async def test_a_delegate_has_its_own_timeout_within_its_callers():
    slow = agent("slow", timeout=5)(lambda: None)
    slow.handle = lambda task, ctx: anyio.sleep(100)

    @agent("top", timeout=8)
    async def top(ctx):
        assert isinstance((await ctx.delegate(slow, "one")).error, RunTimeout)
        await ctx.delegate(slow, "two")

    result = await top.run("go")
    assert (str(result.error), result.duration) == ("Agent 'top' did not finish in 8 s.", 8)


async def test_stats_count_and_reset():
    echo = Echo("echo", description="Says it back", version="2.0.0", tools=[bank()[0]])
    for prompt in ("a", "b", "c", "fail"):
        await echo.run(prompt)
    info = echo.info()
    assert (info.name, info.version, info.description, info.tools) == (
        "echo",
        "2.0.0",
        "Says it back",
        ["pay"],
    )
    assert dataclasses.astuple(info.stats)[:4] == (4, 3, 1, 0.75)
    echo.reset_stats()
    assert dataclasses.astuple(echo.stats) == (0, 0, 0, 0, 0)


async def test_debug_logs_each_event(caplog):
    @agent(tools=[bank()[0]])
    async def worker(ctx):
        await ctx.call_tool("pay", {"cents": 1})

    caplog.set_level(logging.DEBUG, "agentkit")
    await worker.run("go")
    worker.configure(debug=True)
    await worker.run("go")
    assert [json.loads(line)["type"] for line in caplog.messages] == ["tool_call", "tool_result"]


def test_a_capability_needs_its_tools():
    refund = Capability("refund", required_tools=["pay"])
    able, unable = (
        Echo("a", tools=[bank()[0]], capabilities=[refund]),
        Echo("b", capabilities=[refund]),
    )
    assert (able.has_capability("refund"), able.has_capability(refund)) == (True, True)
    assert (unable.has_capability("refund"), able.has_capability("other")) == (False, False)
    able.capabilities.clear()
    assert able.capabilities == [refund]


async def test_initialize_runs_once_under_concurrent_first_runs_and_again_after_a_failure():
    log = []

    class Warm(Echo):
        async def initialize(self):
            log.append("initialize")
            await anyio.sleep(0.01)
            if len(log) == 1:
                raise OSError("cache is down")

        async def cleanup(self):
            log.append("cleanup")

    warm = Warm("warm")
    assert isinstance((await warm.run("go")).error, OSError)
    async with anyio.create_task_group() as tasks:
        for _ in range(10):
            tasks.start_soon(warm.run, "go")
    async with Runtime() as runtime:
        await runtime.start(warm)
    assert (log, warm.stats.successes) == (["initialize", "initialize", "cleanup"], 10)


async def test_a_clone_has_its_own_state_and_tools():
    class Counter(BaseAgent):
        def __init__(self, client):
            super().__init__("counter", tools=[bank()[0]])
            self.client, self.seen = client, {"prompts": []}

        async def handle(self, task, ctx):
            self.seen["prompts"].append(task.prompt)

    first = Counter(object())
    await first.run("a")
    second = first.clone(tools=[tool(lambda: 1, name="one")])
    await second.run("b")
    assert (first.seen, second.seen) == ({"prompts": ["a"]}, {"prompts": ["a", "b"]})
    assert (first.tools.names(), second.tools.names(), second.stats.runs) == (["pay"], ["one"], 1)
    assert second.client is first.client
    assert second.runtime is not first.runtime
    assert first.clone().snapshot_id == first.snapshot_id != second.snapshot_id


def test_run_sync_works_from_many_threads():
    @agent()
    async def slow(prompt):
        await anyio.sleep(0.01)
        return prompt

    with ThreadPoolExecutor(8) as pool:
        outputs = list(
            pool.map(lambda n: slow.run_sync(str(n), run_id=str(n % 20) + str(n)).output, range(40))
        )
    assert outputs == [str(n) for n in range(40)]


async def test_run_sync_names_the_awaitable_inside_a_loop():
    with pytest.raises(UsageError, match=r"await agent\.run"):
        Echo("echo").run_sync("go")


async def test_run_sync_reaches_a_started_agent_and_delegates_from_a_sync_tool():
    inner = agent("inner")(lambda ctx: ctx.run_id)

    @agent("outer", tools=[tool(lambda: inner.run_sync("go").output, name="ask")])
    async def outer(ctx):
        return await ctx.call_tool("ask")

    async with Runtime() as runtime:
        await runtime.start(outer)
        result = await anyio.to_thread.run_sync(lambda: outer.run_sync("go", run_id="r"))
    assert result.output == "r"


async def test_a_stream_has_typed_events_of_children_too():
    model = ScriptedModel([ToolCall("c1", "pay", '{"cents": 2}'), "all paid"])

    @agent("child", tools=[bank()[0]])
    async def child(ctx):
        [call] = (await ctx.call_model(model, ASK)).tool_calls
        await ctx.call_tool(call.name, call.arguments, call_id=call.id)
        return (await ctx.call_model(model, ASK)).text

    async with agent("top")(lambda ctx: ctx.delegate(child, "go")).stream("go") as events:
        seen = [json.loads(event.to_json()) async for event in events]
    assert [(e["type"], e["agent"]) for e in seen] == [
        ("tool_call", "child"),
        ("tool_result", "child"),
        ("text", "child"),
        ("text", "child"),
        ("result", "top"),
    ]
    assert (seen[1]["call_id"], seen[1]["output"], seen[-1]["result"]["output"]) == (
        "c1",
        "paid 2",
        "all paid",
    )
    assert len({event["run_id"] for event in seen}) == 1


async def test_leaving_a_stream_stops_the_work_quietly(spans, caplog):
    class Slow:
        sent = 0

        async def stream(self, request, on_text):
            for _ in range(9):
                self.sent += 1
                on_text("chunk")
                await anyio.sleep(0.001 if self.sent < 2 else 100)

    model = Slow()

    @agent()
    async def talker(ctx):
        await ctx.call_model(model, ASK)

    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(talker)
        async with talker.stream("go", run_id="r") as events:
            await anext(events), await anext(events)
        assert (model.sent, (await runtime.inspect("r")).status) == (2, "cancelled")
    assert ([span.name for span in spans()], caplog.records) == (
        ["chat Slow", "invoke_agent worker"],
        [],
    )


async def test_a_stream_raises_misuse_and_the_callers_own_errors_unwrapped():
    with pytest.raises(UsageError):
        async with Echo("echo").stream("go", timeout=0) as events:
            await anext(events)
    with pytest.raises(KeyError):
        async with Echo("echo").stream("go"):
            raise KeyError


async def test_a_submitted_run_outlives_its_listener():
    go = anyio.Event()

    @agent(tools=[bank()[0]])
    async def worker(ctx):
        await ctx.call_tool("pay", {"cents": 1})
        await go.wait()
        return "done"

    async with Runtime() as runtime:
        handle = await runtime.submit(worker, "go")
        events = handle.events()
        assert (await anext(events)).type == "tool_call"
        await events.aclose()
        go.set()
        assert (await handle.result()).output == "done"
        assert [event.type async for event in handle.events()] == [
            "tool_call",
            "tool_result",
            "result",
        ]


async def test_an_output_is_checked_and_typed():
    worker = agent()(lambda task: task.data)
    good = await worker.run(Task("go", data={"id": "A7", "due": "2026-01-02"}, output_type=Order))
    assert good.output == Order(id="A7", due=date(2026, 1, 2))
    for check in ({"output_type": Order}, {"output_schema": {"required": ["due"]}}):
        bad = await worker.run(Task("go", data={"id": "A7"}, **check))
        assert isinstance(bad.error, InvalidOutput)
        assert "due" in str(bad.error)
    assert "cannot be stored" in str((await agent()(lambda: object()).run("go")).error)


async def test_a_delegate_inherits_and_cannot_change_user():
    @agent("child")
    async def child(ctx):
        return [ctx.user_id, ctx.tenant_id, ctx.session_id, ctx.audit_id, ctx.metadata, ctx.deps]

    @agent("top")
    async def top(ctx):
        with pytest.raises(UsageError, match="user_id"):
            await child.run("go", user_id="other")
        return await child.run("go")

    ids = {"user_id": "u", "tenant_id": "t", "session_id": "s", "audit_id": "a"}
    async with Runtime(deps="pool") as runtime:
        await runtime.start(top)
        result = await top.run("go", **ids, metadata={"k": 1})
        assert (result.output, result.agent) == ([*ids.values(), {"k": 1}, "pool"], "child")
        assert (await top.run("go", user_id="u", deps="mine")).output[-1] == "mine"


async def test_a_cycle_ends_in_an_error():
    ping = agent("ping")(lambda ctx: ctx.delegate(pong, "go"))
    pong = agent("pong")(lambda ctx: ctx.delegate(ctx.runtime.remote("ping"), "go"))
    async with Runtime() as runtime:
        await runtime.start(ping)
        assert isinstance((await ping.run("go")).error, DepthExceeded)


async def test_a_plain_function_is_an_agent():
    def due(text: str, context: Context) -> date:
        """Finds the due date."""
        assert context.run_id == "r"
        return date.fromisoformat(text)

    finder = FunctionAgent(due)
    assert (finder.name, finder.description) == ("due", "Finds the due date.")
    for _ in range(2):
        assert (await finder.run("2026-03-04", run_id="r")).unwrap() == date(2026, 3, 4)
    with pytest.raises(UsageError, match="'second'"):
        FunctionAgent(lambda first, second: None)


async def test_a_model_s_response_is_its_caller_s_to_change():
    canned = ModelResponse("hello", usage=Usage(3, 2))

    @agent()
    async def greeter(ctx):
        response = await ctx.call_model(FunctionModel(lambda _: canned), ModelRequest())
        response.text += " Sam"
        return response.text

    assert [(await greeter.run("go")).output for _ in range(2)] == ["hello Sam"] * 2


def test_an_option_that_is_added_and_left_alone_keeps_the_snapshot_id():
    @dataclasses.dataclass(frozen=True)
    class Later(Policy):
        added: int = 0

    def snapshot(policy, **settings):
        made = BaseAgent("worker", policy=[policy(forbidden_tools=["pay"])])
        made.settings = lambda: {"size": 1, **settings}
        return made.snapshot_id

    assert snapshot(Policy) == snapshot(Later, added=None)
    assert (
        len({snapshot(Policy), snapshot(Policy, added=0), snapshot(partial(Later, added=1))}) == 3
    )


async def test_a_run_that_has_ended_is_not_kept_alive_by_its_timeout():
    class Deps:
        pass

    async def nothing(ctx):
        pass

    with anyio.fail_after(30):  # An earlier timer keeps asyncio from dropping cancelled ones.
        reference = weakref.ref(deps := Deps())
        assert (await FunctionAgent(nothing).run("go", deps=deps)).ok
        del deps
        gc.collect()
        assert reference() is None
