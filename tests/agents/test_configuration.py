"""An agent's options, its name as a tool, its clones, and the runtime that creates it."""

import asyncio
from datetime import timedelta
from functools import partial

import anyio
import pytest

from agentkit import (
    BaseAgent,
    FunctionAgent,
    MemoryBus,
    Message,
    ModelResponse,
    NotFound,
    Policy,
    PolicyDenied,
    Runtime,
    RunTimeout,
    SQLiteStore,
    Tool,
    ToolCall,
    ToolCrashed,
    TraceStore,
    UsageError,
    tool,
)
from agentkit.plugin import hookimpl
from agentkit.testing import ScriptedModel, open_context
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Metacognition
from agentkit_cloudflare import KVStore
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent
from agentkit_models import OpenAICompatible
from tests.support import bank

MINUTE = timedelta(minutes=1)


def named(name):
    return FunctionAgent(lambda: name, name=name)


def calling(callee, arguments=None, **options):
    async def caller(ctx):
        return await ctx.call_tool(callee, arguments)

    return FunctionAgent(caller, **options)


# Agents as tools


@pytest.mark.parametrize(
    "names", [("经理", "会计"), ("café", "cafè"), ("a" * 70 + "甲", "a" * 70 + "乙")]
)
async def test_agents_whose_names_differ_outside_ascii_are_distinct_tools(names):
    tools = [named(name).as_tool() for name in names]
    async with open_context(tools=tools) as ctx:
        assert [await ctx.call_tool(each.name, {"prompt": "go"}) for each in tools] == [*names]


def test_the_tool_of_an_agent_with_an_ascii_name_has_no_hash():
    assert named("pool.worker 1-a").as_tool().name == "pool_worker_1-a"


async def test_the_former_name_of_a_tool_still_works_in_calls_policies_and_snapshot_ids():
    manager = named("经理")
    before = calling("__", {"prompt": "go"}, tools=[manager.as_tool(name="__")])
    now = calling("__", {"prompt": "go"}, tools=[manager.as_tool()])
    assert now.tools.names() != ["__"] and now.snapshot_id == before.snapshot_id
    assert (await now.run("go")).output == "经理"
    assert (await now.run("go", policy=Policy(allowed_tools={"__"}))).ok
    forbidden = await now.run("go", policy=Policy(forbidden_tools={"__"}))
    assert isinstance(forbidden.error, PolicyDenied)


@pytest.mark.parametrize("called_by", ["model", "code"])
@pytest.mark.parametrize("pauses", ["before", "inside"])
async def test_a_run_that_paused_under_the_former_name_resumes(runtime, called_by, pauses):
    pay, paid = bank(approval=pauses == "inside")
    manager = calling(pay, {"cents": 5}, name="经理")
    model = ScriptedModel([ToolCall("1", "__", '{"prompt": "go"}'), "done"])

    def boss(name):
        as_tool = manager.as_tool(name=name, approval=pauses == "before")
        if called_by == "model":
            return LoopAgent("boss", model=model, tools=[as_tool])
        return calling(as_tool, {"prompt": "go"}, name="boss")

    await runtime.start(old := boss("__"))
    paused = await old.run("go")
    await runtime.stop(old)
    await runtime.start(boss(None))
    await runtime.approve(paused.pending[0].id)
    assert (await runtime.resume(paused.run_id)).ok and paid == [5]


# Clones


class Counter(BaseAgent):
    def __init__(self, make_tool):
        super().__init__("counter", tools=[make_tool(self)])
        self.total, self.asked = 0, 0
        self.approver = self.approve

    def add(self, amount: int) -> None:
        self.total += amount

    def add_from(self, arguments):
        self.add(arguments["amount"])

    def approve(self, *_):
        self.asked += 1
        return True

    async def handle(self, task, ctx):
        await ctx.call_tool("add", {"amount": 2})


@pytest.mark.parametrize(
    "make_tool",
    [
        lambda self: self.add,
        lambda self: tool(self.add, approval=self.approve),
        lambda self: partial(self.add),
        lambda self: partial(Counter.add, self),
        lambda self: Tool("add", handler=self.add_from, parameters={"type": "object"}),
    ],
)
async def test_the_methods_that_are_tools_of_a_clone_change_the_clone(make_tool):
    original = Counter(make_tool)
    clone = original.clone()
    assert (await clone.run("go")).ok
    assert (original.total, original.asked, clone.total) == (0, 0, 2)
    assert clone.asked == (2 if clone.tools["add"].approval else 0)
    assert clone.snapshot_id == original.snapshot_id


# Class attributes


@pytest.mark.parametrize(
    "base, make",
    [
        (BaseAgent, lambda cls, **options: cls("a", **options)),
        (FunctionAgent, lambda cls, **options: cls(lambda: None, name="a", **options)),
        (LoopAgent, lambda cls, **options: cls("a", model=ScriptedModel([]), **options)),
        (BDIAgent, lambda cls, **options: cls("a", **options)),
        (Worker, lambda cls, **options: cls(named("a"), net="pool", **options)),
        (Coordinator, lambda cls, **options: cls("a", **options)),
    ],
)
async def test_the_class_attributes_of_a_subclass_are_its_defaults(base, make):
    pay, paid = bank()

    class Strict(base):
        policy = Policy(forbidden_tools={"pay"})
        timeout = timedelta(minutes=5)
        version = "2.0"
        description = "It never pays."

        async def handle(self, task, ctx):
            return await ctx.call_tool(pay, {"cents": 5})

    agent = make(Strict)
    assert (agent.timeout, agent.version, agent.description) == (300, "2.0", "It never pays.")
    assert isinstance((await agent.run("go")).error, PolicyDenied) and paid == []
    relaxed = make(Strict, policy=None, timeout=None, version="3.0")
    assert (relaxed.policy, relaxed.timeout, relaxed.version) == (None, None, "3.0")


# Plugins


async def test_a_created_agent_and_its_clone_use_the_runtime_without_being_started():
    seen = []

    class Audit:
        @hookimpl
        def register_middleware(self):
            async def note(call, proceed):
                seen.append(call.kind)
                return await proceed(call)

            return [note]

    async with Runtime(plugins=[Audit()]) as runtime:
        agent = runtime.create("loop", "a", model=ScriptedModel(["one", "two"]))
        assert [(await each.run("go")).output for each in (agent, agent.clone())] == ["one", "two"]
        assert seen == ["model", "model"] and len(await runtime.runs()) == 2


def test_an_unknown_scheme_lists_the_built_in_ones_too():
    with pytest.raises(NotFound, match="memory, .*redis.*sqlite"):
        Runtime(store="xyz://")
    with pytest.raises(NotFound, match="Did you mean 'sqlite'"):
        Runtime(store="sqlite3:///agents.db")
    with pytest.raises(NotFound, match="memory, .*redis"):
        Runtime(bus="xyz://")


async def test_an_answer_from_middleware_is_streamed():
    async def cache(call, proceed):
        return ModelResponse("It is cached.")

    async with Runtime(middleware=[cache]) as runtime:
        await runtime.start(agent := LoopAgent("a", model=ScriptedModel([])))
        async with agent.stream("go") as events:
            assert [e.text async for e in events if e.type == "text"] == ["It is cached."]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("is_async", [True, False])
async def test_a_tool_that_leaks_a_cancellation_is_a_failed_call(is_async):
    async def awaits_a_cancelled_task():
        (task := asyncio.create_task(anyio.sleep_forever())).cancel()
        await task

    def raises_in_its_thread():
        raise asyncio.CancelledError

    result = await calling(tool(awaits_a_cancelled_task if is_async else raises_in_its_thread)).run(
        "go"
    )
    assert isinstance(result.error, ToolCrashed)
    assert [call.status for call in result.calls] == ["failed"]


# Durations


async def test_the_kernel_takes_a_timedelta_for_every_duration(tmp_path):
    class Silent(BaseAgent):
        async def on_message(self, message):
            pass

    pay, _ = bank(approval=True)
    agent = calling(pay, {"cents": 5}, policy=Policy(approval_timeout=MINUTE))
    assert agent.policy == Policy(approval_timeout=60.0)
    store = SQLiteStore(tmp_path / "agents.db", timeout=MINUTE)
    async with Runtime(store=store, bus=MemoryBus(patience=MINUTE), lease=MINUTE) as runtime:
        await runtime.start(agent, Silent("silent"), named("echo"))
        assert (await agent.run("go")).status == "paused"
        assert (await runtime.remote("echo", lease=MINUTE).run("go")).output == "echo"
        question = Message(performative="query", sender="me", content=1)
        with pytest.raises(RunTimeout):
            await runtime.request("silent", question, timeout=timedelta(milliseconds=1))
        await runtime.stop(agent, drain=MINUTE)
        assert await runtime.prune(older_than=timedelta(days=1)) == 0
        assert await runtime.prune(older_than=-MINUTE) > 0
    await store.aclose()
    assert TraceStore(tmp_path / "traces.db").prune(older_than=MINUTE) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: Metacognition(max_idle=MINUTE),
        lambda: Metacognition(deadline=MINUTE),
        lambda: OpenAICompatible("m", base_url="http://127.0.0.1:1/v1", timeout=MINUTE),
        lambda: KVStore("a" * 32, "b" * 32, api_token="made-up", timeout=MINUTE),
    ],
)
def test_a_plugin_that_takes_no_timedelta_asks_for_seconds(make):
    with pytest.raises(UsageError, match="seconds"):
        make()
