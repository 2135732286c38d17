"""A deploy that closes the runtime while an awarded task is being resumed does not fail it."""

from contextlib import suppress
from itertools import count

import anyio

from agentkit import AgentStopped, FunctionAgent, Runtime
from agentkit_contractnet import Coordinator, Worker
from tests.doubles import SlowStore
from tests.outages import see_through
from tests.support import bank, jumping_clock


async def start_net(runtime, pay):
    async def work(ctx):
        return await ctx.call_tool(pay, {"cents": 5})

    async def front(ctx):
        return await ctx.delegate(pool, "go")

    pool, caller = Coordinator("pool"), FunctionAgent(front)
    await runtime.start(pool, Worker(FunctionAgent(work), net="pool"), caller)
    return caller


async def close_during_resume(calls):
    """Close after that many store calls, and finish. Return False if the resume took fewer."""
    store, (pay, paid), time_to_close = SlowStore(), bank(approval=True), anyio.Event()

    async def resume(runtime):
        with suppress(AgentStopped):
            await runtime.resume("run")
        time_to_close.set()

    async with anyio.create_task_group() as requests, Runtime(store=store) as runtime:
        paused = await (await start_net(runtime, pay)).run("go", run_id="run")
        await runtime.approve(paused.pending[0].id)
        last = store.calls + calls
        store.on_call = lambda: store.calls == last and time_to_close.set()
        requests.start_soon(resume, runtime)
        await time_to_close.wait()
        was_interrupted = store.calls >= last
    async with Runtime(store=store) as runtime:
        await start_net(runtime, pay)
        result = await see_through(runtime, lambda: runtime.resume("run"), paid)
        assert (calls, result.error, result.output, paid) == (calls, None, "paid 5", [5])
        assert await runtime.runs(status="paused") == []
    return was_interrupted


@jumping_clock
async def test_closing_at_any_store_call_of_a_resume_leaves_the_task_open():
    for calls in count(1):
        if not await close_during_resume(calls):
            break
    assert calls > 4
