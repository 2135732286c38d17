import itertools
import random
from datetime import date

import anyio
import pytest
from pydantic import BaseModel

from agentkit import (
    Append,
    ChatMessage,
    Conflict,
    Context,
    Message,
    ModelRequest,
    Put,
    ReplayDiverged,
    RunConflict,
    Task,
    ToolCrashed,
    UsageError,
    tool,
)
from agentkit.testing import FunctionModel
from tests.support import ASK, agent, bank, jumping_clock, metered


class Order(BaseModel):
    due: date


async def twice(runtime, body, tools=()):
    """Run `body`, pause, and run it again from the journal. Returns what it gave each time."""
    seen = []

    @agent(tools=tools)
    async def worker(ctx):
        seen.append(await body(ctx))
        await ctx.ask("Go on?")

    await runtime.start(worker)
    paused = await worker.run("go")
    assert paused.status == "paused", paused.error
    await runtime.approve(paused.pending[0].id)
    resumed = await runtime.resume(paused.run_id)
    resumed.unwrap()
    assert (resumed.usage, len(resumed.calls)) == (paused.usage, len(paused.calls))
    return seen


async def test_outputs_and_errors_have_the_same_types_on_replay(runtime):
    def typed() -> list[Order]:
        return [Order(due=date(2026, 1, 1))]

    def untyped():
        return (1, date(2026, 1, 1))

    def crash():
        raise KeyError("order")

    def today() -> date:
        return date(2026, 1, 2)

    @agent("child")
    async def child() -> Order:
        return Order(due=date(2026, 1, 3))

    async def body(ctx):
        with pytest.raises(ToolCrashed) as raised:
            await ctx.call_tool("crash")
        failed = await ctx.delegate(agent("failing")(lambda: 1 / 0), "go")
        return [
            await ctx.call_tool("typed"),
            await ctx.call_tool("untyped"),
            await ctx.step("today", today),
            (await ctx.delegate(child, "go")).output,
            repr(raised.value.__cause__),
            raised.value.safe_message,
            repr(failed.error),
        ]

    first, replayed = await twice(runtime, body, [typed, untyped, crash])
    assert first == replayed
    assert first[:4] == [typed(), [1, "2026-01-01"], today(), Order(due=date(2026, 1, 3))]


async def test_changing_an_output_does_not_change_its_record(runtime):
    async def body(ctx):
        items = await ctx.call_tool("items")
        items.append("mine")
        return items

    assert await twice(runtime, body, [tool(lambda: [1], name="items")]) == [[1, "mine"]] * 2


async def test_a_finished_delegate_is_not_run_again(runtime):
    model, entered = metered(), []

    @agent("child", tools=[bank()[0]])
    async def child(ctx):
        entered.append(1)
        await ctx.call_tool("pay", {"cents": 1})
        return (await ctx.call_model(model, ASK)).text

    async def body(ctx):
        result = await ctx.delegate(child, "go")
        return result.output, result.usage.total_tokens, result.tools_used

    assert (await twice(runtime, body), entered) == ([("answer 1", 100, ["pay"])] * 2, [1])


async def test_concurrent_calls_in_one_scope_get_their_own_records(runtime):
    order, calls = random.Random(0), []

    async def reply(request):
        calls.append(1)
        await anyio.sleep(order.random() / 100)
        return request.messages[-1].text.upper()

    async def double(n: int) -> int:
        calls.append(1)
        await anyio.sleep(order.random() / 100)
        return n * 2

    async def body(ctx):
        found = {}

        async def branch(n):
            request = ModelRequest(messages=[ChatMessage("user", "abcdef"[n])])
            found[n] = (
                (await ctx.call_model(FunctionModel(reply), request)).text,
                await ctx.call_tool("double", {"n": n}),
            )

        async with anyio.create_task_group() as tasks:
            for n in order.sample(range(6), 6):
                tasks.start_soon(branch, n)
        return found

    expected = {n: ("ABCDEF"[n], n * 2) for n in range(6)}
    assert (await twice(runtime, body, [double]), len(calls)) == ([expected] * 2, 12)


async def test_reads_are_recorded_and_writes_and_sends_happen_once(runtime):
    ticks = itertools.count()

    async def body(ctx):
        entry = await ctx.store.get("app/n")
        revision = await ctx.store.commit([Put("app/n", entry.value + 1, expect=entry.version)])
        log = await ctx.store.read("app/log")
        with pytest.raises(Conflict):
            await ctx.store.commit([Put("app/n", 0, expect=0)])

        async def add():
            return "added", [Append("app/log", ["b"])]

        await ctx.send("audit", Message("inform", content=entry.value))
        listed = [entry.value for entry in await ctx.store.list("app/")]
        return (
            entry.value,
            revision,
            log,
            listed,
            await ctx.transact("add", add),
            ctx.record("t", ticks.__next__),
        )

    await runtime.store.commit([Put("app/n", 1), Append("app/log", ["a"])])
    async with runtime.bus.mailbox("audit") as inbox:
        first, replayed = await twice(runtime, body)
        await runtime.bus.send("audit", Message("inform", content="end"))
        assert [(await inbox.receive()).content for _ in range(2)] == [1, "end"]
    assert first == replayed
    assert ((await runtime.store.get("app/n")).value, await runtime.store.read("app/log")) == (
        2,
        ["a", "b"],
    )


async def test_transact_tries_again_on_a_conflict(runtime):
    @agent()
    async def counter(ctx):
        async def increment():
            entry = await runtime.store.get("app/n")
            await anyio.lowlevel.checkpoint()
            return None, [Put("app/n", entry.value + 1, expect=entry.version)]

        await ctx.transact("increment", increment)

    await runtime.store.commit([Put("app/n", 0)])
    for _ in range(20):
        runtime.submit(counter, "go")
    await runtime.idle()
    assert (await runtime.store.get("app/n")).value == 20


async def test_the_idempotency_key_is_stable_and_distinct(runtime):
    async def key(ctx: Context) -> str:
        return ctx.idempotency_key

    async def body(ctx):
        return [ctx.idempotency_key, await ctx.call_tool("key"), await ctx.call_tool("key")]

    first, replayed = await twice(runtime, body, [key])
    assert (first, len(set(first))) == (replayed, 3)


@jumping_clock
@pytest.mark.parametrize("instead", ["other arguments", "another agent", "nothing"])
async def test_a_replay_that_takes_another_path_fails_before_any_effect(instead):
    (pay, paid), tries = bank(), itertools.count()
    other = agent("other", tools=[pay])(lambda: None)
    other.handle = lambda task, ctx: ctx.call_tool("pay", {"cents": 9})

    @agent(tools=[pay])
    async def worker(ctx):
        if not next(tries):
            await ctx.call_tool("pay", {"cents": 1})
            await ctx.ask("Go on?")
        try:
            if instead == "other arguments":
                await ctx.call_tool("pay", {"cents": 2})
            elif instead == "another agent":
                await ctx.delegate(other, "go")
        except Exception:
            return "swallowed"

    paused = await worker.run("go")
    error = (await worker.runtime.resume(paused.run_id)).error
    assert (type(error), paid) == (ReplayDiverged, [1])
    assert 'pay({"cents":1})' in str(error)
    assert await worker.runtime.pending() == paused.pending


async def test_a_finished_id_gives_its_result_again(runtime):
    pay, paid = bank()

    @agent(tools=[pay])
    async def worker(task, ctx):
        await ctx.call_tool("pay", {"cents": 1})
        return 1 / task.data["n"]

    await runtime.start(worker)
    for n in (0, 2):
        first, again = [
            await worker.run(Task("go", data={"n": n}), run_id=f"r/{n}") for _ in range(2)
        ]
        assert first.to_data() == again.to_data()
    assert paid == [1, 1]


@pytest.mark.parametrize(
    "other", [{"task": "stop"}, {"user_id": "u2"}, {"user_id": None}, {"tenant_id": "t"}]
)
async def test_an_id_is_refused_for_another_task_user_or_tenant(runtime, other):
    await runtime.start(worker := agent()(lambda: "secret"))
    call = {"task": "go", "run_id": "r", "user_id": "u1"}
    await worker.run(**call)
    with pytest.raises(RunConflict):
        await worker.run(**call | other)


async def test_a_context_is_useless_after_its_run():
    kept = []
    worker = agent(tools=[bank()[0]])(lambda ctx: kept.append(ctx))
    await worker.run("go")
    with pytest.raises(UsageError, match="has ended"):
        await kept[0].call_tool("pay", {"cents": 1})


async def test_a_journal_past_its_limit_ends_the_run(monkeypatch):
    monkeypatch.setattr("agentkit._storage._journal.MAX_RECORDS", 2500)

    @agent(timeout=None)
    async def endless(ctx):
        while True:
            for _ in range(100):
                ctx.record("n", int)
            await ctx.step("n", int)

    assert "2,500 records" in str((await endless.run("go")).error)
