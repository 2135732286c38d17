from contextlib import asynccontextmanager
from dataclasses import replace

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
    NotFound,
    Policy,
    PolicyDenied,
    Runtime,
    RunTimeout,
    UnknownReceiver,
    UsageError,
)
from agentkit.plugin import hookimpl
from agentkit.testing import ScriptedModel
from tests.support import ASK, agent, bank, jumping_clock, metered


class Listener(BaseAgent):
    def __init__(self, name="listener"):
        super().__init__(name)
        self.log = []

    async def on_start(self, tasks):
        self.log.append("start")

    async def on_stop(self):
        self.log.append("stop")

    async def on_message(self, message):
        if message.content == "crash":
            raise RuntimeError("secret")
        if message.content == "hang":
            await anyio.sleep_forever()
        self.log.append(message.content)
        if message.performative == "query":
            reply = message.reply("inform", message.content + 1)
            await self.runtime.bus.send(reply.receiver, reply)


async def test_messages_and_topics_reach_the_agent_across_a_restart():
    listener = Listener()
    await listener.subscribe("news")
    for word in ("first", "second"):
        async with Runtime() as runtime:
            await runtime.start(listener)
            await runtime.bus.publish("news", Message("inform", content=word))
            await runtime.idle()
            assert (await runtime.request("listener", Message("query", content=1))).content == 2
    assert listener.log == ["start", "first", 1, "stop", "start", "second", 1, "stop"]


async def test_a_request_keeps_every_field_of_its_message():
    received = []

    class Recorder(BaseAgent):
        async def on_message(self, message):
            received.append(message)
            await self.runtime.bus.send(message.reply_to, message.reply("inform"))

    message = Message(
        "query",
        sender="me",
        content=[1],
        conversation_id="talk",
        receiver="recorder",
        protocol="mine",
        timestamp=5.0,
        trust="untrusted",
        traceparent=f"00-{'1' * 32}-{'2' * 16}-00",
        terms={"user_id": "sam"},
    )
    async with Runtime() as runtime:
        await runtime.start(Recorder("recorder"))
        await runtime.request("recorder", message)
    assert message.reply_to is None
    assert received == [replace(message, reply_to=received[0].reply_to)]


async def test_a_subscription_can_come_and_go_while_running():
    async with Runtime() as runtime:
        await runtime.start(listener := Listener())
        await listener.subscribe("news")
        for word in ("heard", "missed"):
            await runtime.bus.publish("news", Message("inform", content=word))
            await runtime.idle()
            listener.unsubscribe("news")
    assert listener.log == ["start", "heard", "stop"]


async def test_a_handlers_error_becomes_a_failure_and_the_agent_goes_on():
    async with Runtime() as runtime:
        await runtime.start(Listener(), agent("plain")(lambda: None))
        reply = await runtime.request("listener", Message("request", content="crash"))
        assert (reply.performative, reply.content) == ("failure", {"error": "RuntimeError"})
        assert (await runtime.request("listener", Message("query", content=1))).content == 2
        assert "takes tasks" in (await runtime.request("plain", Message("query"))).content["error"]


@jumping_clock
async def test_a_request_fails_at_once_when_its_agent_stops():
    replies = []

    async def ask():
        replies.append(await runtime.request("listener", Message("request", content="hang")))

    async with Runtime() as runtime, anyio.create_task_group() as tasks:
        await runtime.start(listener := Listener())
        tasks.start_soon(ask)
        with pytest.raises(RunTimeout):
            await runtime.request("listener", Message("request", content="hang"), timeout=1)
        await runtime.stop(listener)
        with pytest.raises(UnknownReceiver):
            await runtime.request("listener", Message("query"))
    assert [reply.performative for reply in replies] == ["failure"]


@jumping_clock
@pytest.mark.parametrize(
    ("drain", "finished"), [(False, False), (True, True), (5, False), (20, True)]
)
async def test_stop_cancels_runs_unless_they_drain(drain, finished):
    @agent()
    async def slow():
        await anyio.sleep(10)

    async with Runtime() as runtime:
        await runtime.start(slow)
        handle = await runtime.submit(slow, "go")
        await runtime.stop(slow, drain=drain)
        result = await handle.result()
    assert (result.ok, isinstance(result.error, AgentStopped), slow.state) == (
        finished,
        not finished,
        "stopped",
    )


class Database(BaseAgent):
    """Its attributes have the names that such an agent's author would choose."""

    exclusive = True

    def __init__(self):
        super().__init__("database")
        self._host, self._runtime, self._ready, self._count = "db.local", "v8", True, 0
        self.log = []

    async def initialize(self):
        self.log.append("open")

    async def cleanup(self):
        self.log.append("close")

    async def handle(self, task, ctx):
        await anyio.sleep(10)
        self.log.append(task.prompt)


def caller_of(database):
    @agent(timeout=None)
    async def caller(prompt, ctx):
        await ctx.delegate(database, prompt)
        await anyio.sleep(1000)

    return caller


@jumping_clock
@pytest.mark.parametrize("standby", [False, True])
async def test_a_drain_waits_for_the_delegations_under_way_and_for_no_later_one(standby):
    async with Runtime() as runtime:
        await runtime.start(*[Database()] * standby, database := Database())

        async def late():
            await anyio.sleep(5)
            runtime.submit(caller_of(database), "late")

        runtime.submit(caller_of(database), "early")
        runtime.start_soon(late)
        await anyio.sleep(1)
        await runtime.stop(database, drain=True)
        assert (database.state, database.log) == ("stopped", ["open", "early"])
        await anyio.sleep(10)
    assert database.log == ["open", "early", "late", "close"]


@jumping_clock
async def test_a_cleanup_that_a_delegation_put_off_comes_before_the_next_start():
    async with Runtime() as runtime:
        await runtime.start(database := Database())
        runtime.submit(caller_of(database), "work")
        await anyio.sleep(1)
        await runtime.stop(database)
        await anyio.sleep(10)
        await runtime.start(database)
    assert database.log == ["open", "work", "close", "open", "close"]


@jumping_clock
async def test_of_two_stateful_instances_one_stands_by():
    class Stateful(Listener):
        exclusive = True

    shared, first, second = {"store": MemoryStore(), "bus": MemoryBus()}, Stateful(), Stateful()
    async with Runtime(**shared) as one, Runtime(**shared) as two:
        await one.start(first)
        await two.start(second)
        await anyio.sleep(100)
        assert (first.state, second.state) == ("running", "standby")
        await one.stop(first)
        await anyio.sleep(1)
        assert (await one.request("listener", Message("query", content=1))).content == 2
    assert (first.log, second.log) == (["start", "stop"], ["start", 1, "stop"])


async def test_an_error_at_start_reaches_the_caller_and_one_in_the_block_is_not_wrapped():
    class Broken(Listener):
        async def on_start(self, tasks):
            raise OSError("no port")

    with pytest.raises(KeyError):
        async with Runtime() as runtime:
            with pytest.raises(OSError, match="no port"):
                await runtime.start(Broken())
            assert runtime.agents == []
            await runtime.start(Listener())
            raise KeyError


async def test_an_agent_starts_on_one_open_runtime_at_a_time():
    listener = Listener()
    with pytest.raises(UsageError, match="async with"):
        await Runtime().start(listener)
    async with Runtime() as one, Runtime() as two:
        await one.start(listener)
        with pytest.raises(UsageError, match="another runtime"):
            await two.start(listener)


@pytest.mark.parametrize("by", ["context", "message"])
async def test_a_caused_run_keeps_its_causes_user_policy_budget_and_trust(by, spans):
    (pay, paid), model, handles = bank(), metered(100), []

    @agent("effect", tools=[pay])
    async def effect(ctx):
        await ctx.call_model(model, ASK)
        with pytest.raises(PolicyDenied):
            await ctx.call_tool("pay", {"cents": 1})
        return [ctx.user_id, ctx.trust]

    class Relay(BaseAgent):
        async def on_message(self, message):
            handles.append(self.runtime.submit(effect, "go", cause=message))

    @agent("cause")
    async def cause(ctx):
        ctx.lower_trust("verified")
        if by == "context":
            handles.append(ctx.runtime.submit(effect, "go", cause=ctx))
        else:
            await ctx.send("relay", Message("inform"))

    budget = Budget(tokens=500)
    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(cause, Relay("relay"))
        first = await cause.run(
            "go", user_id="u", policy=Policy(forbidden_tools=["pay"]), budget=budget
        )
        await runtime.idle()
        second = await handles[0].result()
    assert (second.output, budget.spent_tokens, paid) == (["u", "verified"], 100, [])
    [span] = [span for span in spans() if span.name == "invoke_agent effect"]
    assert (span.parent, f"{span.links[0].context.trace_id:032x}") == (None, first.trace_id)


async def test_with_no_open_runtime_run_waits_for_what_was_spawned():
    done = []

    @agent("later")
    async def later():
        await anyio.sleep(0.01)
        done.append(1)

    class Spawner(BaseAgent):
        spawns = True

        async def handle(self, task, ctx):
            ctx.runtime.submit(later, "go", cause=ctx)

    await Spawner("direct").run("go")
    await agent("top")(lambda ctx: ctx.delegate(Spawner("nested"), "go")).run("go")
    assert done == [1, 1]


class Extras:
    def __init__(self):
        self.events = []

    @hookimpl
    def register_agent_types(self):
        return {"listener": Listener}

    @hookimpl
    def register_models(self):
        return {"parrot": lambda name: ScriptedModel([name])}

    @hookimpl
    def register_stores(self):
        return {"shelf": lambda url: MemoryStore()}

    @hookimpl
    def register_tools(self):
        return [bank()[0]]

    @hookimpl
    def register_middleware(self):
        async def shout(call, proceed):
            output = await proceed(call)
            return output.upper() if call.kind == "tool" else output

        return [shout]

    @hookimpl
    def register_observers(self):
        return [lambda event: self.events.append(event.type), lambda event: 1 / 0]


async def test_a_plugin_registers_things_on_its_own_runtime_only():
    @agent()
    async def worker(ctx):
        return [
            (await ctx.call_model("parrot:a:b", ASK)).text,
            await ctx.call_tool("pay", {"cents": 1}),
        ]

    async with Runtime(store="shelf://", plugins=[extras := Extras()]) as runtime:
        await runtime.start(worker, runtime.create("listener", "ears"))
        assert (await worker.run("go")).output == ["a:b", "PAID 1"]
    assert extras.events == ["text", "tool_call", "tool_result", "result"]
    with pytest.raises(NotFound, match="agent type 'listener'"):
        Runtime().create("listener")


def test_an_async_or_misspelled_hook_is_refused_at_load():
    class Async:
        @hookimpl
        async def register_tools(self): ...

    class Misspelled:
        @hookimpl
        def register_tool(self): ...

    for plugin, words in ((Async(), "is async"), (Misspelled(), "Did you mean 'register_tools'")):
        with pytest.raises(UsageError, match=words):
            Runtime(plugins=[plugin])


@pytest.mark.parametrize(
    "url", ["agents.db", "sqlite://agents.db", "sqlite:///a.db?sync=no", "ftp://u:hunter2@h"]
)
def test_a_bad_url_is_named_without_its_password(url):
    with pytest.raises(UsageError) as raised:
        Runtime(store=url)
    assert "hunter2" not in str(raised.value)


@jumping_clock
async def test_agents_and_replies_come_back_after_the_bus_fails():
    class Flaky(MemoryBus):
        failed = set()

        @asynccontextmanager
        async def mailbox(self, name, **options):
            async with super().mailbox(name, **options) as inbox:
                with anyio.move_on_after(None if name in self.failed else 5):
                    yield inbox
            self.failed.add(name)
            raise BusError("The connection is gone.")

    async with Runtime(bus=Flaky()) as runtime:
        await runtime.start(listener := Listener())
        for n in range(2):
            assert (await runtime.request("listener", Message("query", content=n))).content == n + 1
            await anyio.sleep(10)
    assert listener.log == ["start", 0, "stop", "start", 1, "stop"]
