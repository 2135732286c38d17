"""Plans, goals and rules when their store fails."""

import anyio
import pytest

from agentkit import MemoryStore, Runtime, StoreError
from agentkit_bdi import BDIAgent, StoreBeliefs
from tests.outages import Unsteady, at_each_store_call, see_through
from tests.support import bank, jumping_clock


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_a_plan_writes_and_pays_once(landing):
    async def story(store):
        (pay, paid), wrong = bank(approval=True), []
        ops = BDIAgent("ops", beliefs={"n": 4, "green": True}, tools=[pay])

        @ops.plan("refund", when=lambda beliefs, goal: beliefs["green"], cleanup=wrong.append)
        async def refund(it):
            await it.beliefs.update("n", lambda n: n + 1)
            return await it.achieve("pay", cents=it.beliefs["n"])

        @ops.plan("refund")
        async def otherwise(it):
            wrong.append(it)

        @ops.plan("pay")
        async def payment(it):
            return await it.ctx.call_tool("pay", it.goal.params)

        async with Runtime(store=store) as runtime:
            await runtime.start(ops)
            store.armed = True
            result = await see_through(runtime, lambda: ops.run("refund", run_id="r"), paid)
            store.armed = False
            await ops.beliefs.refresh()
            assert (result.error, result.output, paid) == (None, "paid 5", [5])
            assert (ops.beliefs["n"], wrong) == (5, [])

    await at_each_store_call(story, landing=landing)


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_a_spawn_and_a_firing_each_happen_once(landing):
    async def story(store):
        pay, paid = bank(idempotent=True)
        ops = BDIAgent("ops", tools=[pay])

        @ops.plan("open")
        async def opening(it):
            it.spawn("count")
            await it.beliefs.set("open", True)

        @ops.plan("count")
        async def count(it):
            await it.beliefs.update("spawned", lambda n: n + 1, default=0)

        @ops.rule(lambda beliefs: beliefs.get("open"))
        async def fired(it):
            await it.beliefs.update("fired", lambda n: n + 1, default=0)

        async with Runtime(store=store) as runtime:
            await runtime.start(ops)
            store.armed = True
            result = await see_through(runtime, lambda: ops.run("open", run_id="r"), paid)
            await runtime.idle()
            store.armed = False
            await anyio.sleep(10)
            await runtime.recover()
            await runtime.idle()
            await ops.beliefs.refresh()
            assert (result.error, ops.beliefs.get("spawned"), ops.beliefs.get("fired")) == (
                None,
                1,
                1,
            )

    await at_each_store_call(story, landing=landing)


@jumping_clock
@pytest.mark.parametrize("apart", [False, True], ids=["one store", "beliefs apart"])
async def test_whichever_store_call_fails_a_plan_that_refreshes_its_beliefs_goes_on(apart):
    async def story(store):
        ops = BDIAgent("ops", beliefs=StoreBeliefs(store, "ops"))

        @ops.plan("count")
        async def count(it):
            await it.beliefs.refresh()
            await it.beliefs.update("n", lambda n: n + 1, default=0)
            await ops.beliefs.set("counted", True)
            return it.beliefs["n"]

        async with Runtime(store=MemoryStore() if apart else store) as runtime:
            await runtime.start(ops)
            store.armed = True
            result = await see_through(runtime, lambda: ops.run("count", run_id="r"), [])
            store.armed = False
            assert (result.error, result.output, ops.beliefs["counted"]) == (None, 1, True)

    await at_each_store_call(story, landing=False)


@jumping_clock
async def test_a_run_whose_beliefs_cannot_be_loaded_stays_open_and_then_sees_them():
    store = Unsteady(MemoryStore())
    await StoreBeliefs(store, "ops").set("n", 5)
    ops = BDIAgent("ops", beliefs={"n": 0})
    ops.plan("read")(lambda it: it.beliefs["n"])
    store.fail("list", "belief")
    async with Runtime(store=store) as runtime:
        assert type((await runtime.submit(ops, "read", run_id="r").result()).error) is StoreError
        assert (await runtime.submit(ops, "read", run_id="r").result()).output == 5
