"""What a run does when the store, the bus, a guard or a rival gets in its way."""

import asyncio
from typing import Annotated

import anyio
import pytest
from pydantic import AfterValidator

from agentkit import (
    BaseAgent,
    Delete,
    InvalidArguments,
    LeaseLost,
    MemoryBus,
    MemoryStore,
    Message,
    OutcomeUnknown,
    PolicyDenied,
    Runtime,
    StoreError,
    ToolError,
    UnknownReceiver,
    tool,
)
from tests.kernel.test_ownership import Link, slow_payer
from tests.support import ASK, agent, bank, jumping_clock, metered


async def test_a_replay_gets_the_same_reply_and_the_same_refusal_and_sends_nothing(store_url):
    asked = []

    class Oracle(BaseAgent):
        async def on_message(self, message):
            asked.append(message.content)
            reply = message.reply("inform", len(asked))
            reply.trust = "untrusted"
            await self.runtime.bus.send(reply.receiver, reply)

    @agent()
    async def asker(ctx):
        with pytest.raises(UnknownReceiver):
            await ctx.send("late", Message("inform", content="hello"))
        reply = await ctx.request("oracle", Message("query", content="how many?"))
        await ctx.ask("Go on?")
        return reply.content

    async with Runtime(store=store_url) as runtime:
        await runtime.start(asker, Oracle("oracle"))
        paused = await asker.run("go")
        await runtime.start(Oracle("late"))
        await runtime.approve(paused.pending[0].id)
        result = await runtime.resume(paused.run_id)
        await runtime.idle()
    assert (result.output, result.trust, asked) == (1, "untrusted", ["how many?"])


def holder(log, seconds):
    @agent(timeout=None)
    async def hold(prompt, ctx):
        async with ctx.lease("desk"):
            log.append(prompt)
            await anyio.sleep(seconds)

    return hold


@jumping_clock
async def test_a_run_that_gives_up_its_place_in_a_queue_holds_nobody_up():
    log = []
    async with Runtime() as runtime:
        await runtime.start(hold := holder(log, 10))
        for name, timeout in ("first", None), ("impatient", 2), ("last", None):
            runtime.submit(hold, name, timeout=timeout)
            await anyio.sleep(1)
        await runtime.idle()
    assert log == ["first", "last"]


@jumping_clock
async def test_leases_that_an_outage_left_behind_are_given_up_afterwards():
    store, log = MemoryStore(), []
    async with Runtime(store=(link := Link(store))) as here, Runtime(store=store) as there:
        await here.start(hold := holder(log, 1))
        handle = here.submit(hold, "first", run_id="first")
        await anyio.sleep(0.5)
        link.cut = True
        assert isinstance((await handle.result()).error, StoreError)
        await anyio.sleep(5)
        assert await store.list("lease/")
        link.cut = False
        await anyio.sleep(5)
        assert await store.list("lease/") == []
        await there.start(holder(log, 1))
        assert (await there.resume("first")).ok


@jumping_clock
async def test_a_waiting_run_stops_once_its_lease_is_taken():
    make, paid = slow_payer(1000)
    async with Runtime(store=(store := MemoryStore())) as runtime:
        handle = runtime.submit(make(), "go")
        await anyio.sleep(1)
        await store.commit([Delete(entry.key) for entry in await store.list("lease/")])
        with anyio.fail_after(10):
            assert isinstance((await handle.result()).error, LeaseLost)
    assert len(paid) == 1


@jumping_clock
@pytest.mark.parametrize("answer", ["resolve", "reject"])
async def test_an_agent_lost_on_another_store_is_always_in_doubt(answer):
    make, _ = slow_payer(1000, idempotent=True)
    async with Runtime(bus=(bus := MemoryBus())) as here:
        async with Runtime(bus=bus) as there:
            await there.start(make())
            handle = here.submit(here.remote("worker", lease=5), "go")
            await anyio.sleep(1)
        [item] = (await handle.result()).pending
        assert item.kind == "in_doubt"
        await getattr(here, answer)(item.id, *["by hand"] * (answer == "resolve"))
        result = await here.resume(item.run_id)
    assert (
        result.output == "by hand" if answer == "resolve" else type(result.error) is OutcomeUnknown
    )


async def test_a_validator_that_raises_denies_the_call():
    @tool
    async def pay(cents: Annotated[int, AfterValidator(lambda cents: {}[cents])]) -> None:
        pytest.fail("the tool ran")

    @agent(tools=[pay])
    async def payer(ctx):
        await ctx.call_tool("pay", {"cents": 1})

    result = await payer.run("go")
    assert type(result.error) is InvalidArguments
    assert [call.status for call in result.calls] == ["denied"]


async def test_middleware_that_raises_denies_a_model_call():
    async def broken(call, proceed):
        raise KeyError("secret")

    model = metered()

    @agent()
    async def asker(ctx):
        await ctx.call_model(model, ASK)

    async with Runtime(middleware=[broken]) as runtime:
        error = (await runtime.submit(asker, "go").result()).error
    assert (type(error), "secret" in str(error), model.requests) == (PolicyDenied, False, [])


@jumping_clock
async def test_an_idempotent_tool_that_times_out_is_a_plain_failure():
    make, _ = slow_payer(10, idempotent=True, timeout=1)
    result = await make().run("go")
    assert (type(result.error), result.calls[0].in_doubt) == (ToolError, False)


async def test_after_replay_is_called_before_the_first_new_call_of_its_scope(store_url):
    pay, log = bank()

    @agent(tools=[pay])
    async def payer(ctx):
        with ctx.scope("earlier") as scope:
            if ctx.replaying:
                scope.after_replay(lambda: log.append("nothing is new in this scope"))
            await scope.call_tool("pay", {"cents": 1})
        with ctx.scope("later") as scope:
            if ctx.replaying:
                scope.after_replay(lambda: log.append("caught up"))
            await scope.call_tool("pay", {"cents": 2})
            await scope.ask("Go on?")
            await scope.call_tool("pay", {"cents": 3})
            await scope.call_tool("pay", {"cents": 4})

    async with Runtime(store=store_url) as runtime:
        await runtime.start(payer)
        paused = await payer.run("go")
        await runtime.approve(paused.pending[0].id)
        await runtime.resume(paused.run_id)
    assert log == [1, 2, "caught up", 3, 4]


@jumping_clock
async def test_a_replay_skips_the_branches_that_an_error_cut_short():
    (note, noted), (pay, paid), ended = bank(name="note"), bank(approval=True), []

    async def quick(ctx):
        await anyio.sleep(2)
        ended.append(await ctx.call_tool("note", {"cents": 0}))

    async def endless(ctx):
        for cents in range(1, 100):
            await ctx.call_tool("note", {"cents": cents})
            await anyio.sleep(1)

    async def failing(ctx):
        await ctx.step("check", lambda: anyio.sleep(3.5))
        raise ToolError("out of stock")

    @agent(tools=[note, pay])
    async def shop(ctx):
        with pytest.raises(ToolError, match="out of stock"):
            await ctx.gather(quick, endless, failing)
        return await ctx.call_tool("pay", {"cents": 9})

    paused = await shop.run("go")
    await shop.runtime.approve(paused.pending[0].id)
    result = await shop.runtime.resume(paused.run_id)
    assert (result.unwrap(), sorted(noted), paid) == ("paid 9", [0, 1, 2, 3, 4], [9])
    assert (ended, len(result.calls)) == (["paid 0"] * 2, 6)


@jumping_clock
async def test_a_question_is_withdrawn_when_its_delegate_times_out():
    pay, _ = bank(approval=True)

    @agent(tools=[pay], timeout=1)
    async def clerk(ctx):
        await ctx.call_tool("pay", {"cents": 1})

    @agent(tools=[pay])
    async def boss(ctx):
        await ctx.gather(
            lambda c: c.delegate(clerk, "go"), lambda c: c.step("slow", lambda: anyio.sleep(5))
        )
        await ctx.call_tool("pay", {"cents": 9})

    await boss.run("go")
    assert [item.arguments for item in await boss.runtime.pending()] == [{"cents": 9}]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_run_that_asyncio_cancels_in_its_first_commit_is_cancelled_for_good():
    landed = anyio.Event()

    class Slow(MemoryStore):
        async def commit(self, writes):
            revision = await super().commit(writes)
            if not landed.is_set() and any(write.key == "run/r" for write in writes):
                landed.set()
                await anyio.sleep_forever()
            return revision

    async with Runtime(store=Slow()) as runtime:
        await runtime.start(worker := slow_payer(0)[0]())
        caller = asyncio.create_task(worker.run("go", run_id="r"))
        await landed.wait()
        caller.cancel()
        await asyncio.wait([caller])
        assert ((await runtime.inspect("r")).status, await runtime.recover()) == ("cancelled", [])
