"""A task is not awarded again when its worker's effect is hard to see."""

from contextlib import AsyncExitStack

import anyio
import pytest

from agentkit import FunctionAgent, MemoryBus, MemoryStore, Runtime, tool
from agentkit_contractnet import Coordinator, Worker
from tests.doubles import two_runtimes
from tests.support import agent, bank, jumping_clock


@jumping_clock
@pytest.mark.parametrize("where", ["same runtime", "same store", "another store"])
async def test_a_worker_whose_calls_do_not_fit_in_a_message_pays_once(where):
    pay, paid = bank()

    @tool(idempotent=True)
    async def read() -> str:
        return "x" * 2**20

    async def clerk(ctx):
        for _ in range(17):
            await ctx.call_tool(read)
        return await ctx.call_tool(pay, {"cents": 5})

    async with two_runtimes(same_store=where != "another store") as (near, far):
        await near.start(pool := Coordinator("pool"))
        workers = [Worker(FunctionAgent(clerk, name=name), net="pool") for name in "abc"]
        await (near if where == "same runtime" else far).start(*workers)
        result = await pool.run("go")
    assert paid == [5]
    if where == "another store":
        assert [item.kind for item in result.pending] == ["in_doubt"]
    else:
        assert (result.output, len(result.calls)) == ("paid 5", 18)


@jumping_clock
@pytest.mark.parametrize("hops", [1, 2, 3])
async def test_a_payment_that_times_out_below_remote_hops_is_in_doubt(hops):
    store, bus, paid = MemoryStore(), MemoryBus(), []

    @tool
    async def pay() -> None:
        paid.append(1)
        await anyio.sleep(30)

    @agent("hop-0")
    async def payer(ctx):
        ctx.charge(tokens=100)
        await ctx.call_tool(pay)

    def relay(name, hop, **options):
        async def pass_on(ctx):
            return await ctx.delegate(ctx.runtime.remote(f"hop-{hop - 1}"), "go")

        return FunctionAgent(pass_on, name=name, **options)

    pool = Coordinator("pool")
    workers = [Worker(relay(name, hops, timeout=5), net="pool") for name in "ab"]
    processes = [[payer], *([relay(f"hop-{hop}", hop)] for hop in range(1, hops)), [pool, *workers]]
    async with AsyncExitStack() as stack:
        for agents in processes:
            await (await stack.enter_async_context(Runtime(store=store, bus=bus))).start(*agents)
        result = await pool.run("go")
    assert (paid, [item.kind for item in result.pending]) == ([1], ["in_doubt"])
    assert result.usage.total_tokens == 100
