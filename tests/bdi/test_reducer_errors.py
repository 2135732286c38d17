"""An error from a belief's reducer is an outcome that a replay repeats."""

import pytest

from agentkit import MemoryStore, Runtime
from agentkit_bdi import BDIAgent, StoreBeliefs
from tests.doubles import approve_and_resume
from tests.support import bank, jumping_clock


@jumping_clock
@pytest.mark.parametrize("stored", [False, True], ids=["in memory", "stored"])
async def test_a_plan_that_catches_a_reducers_error_can_pause(stored):
    (pay, paid), tries = bank(approval=True), []
    store = MemoryStore()
    beliefs = StoreBeliefs(store, "shop", {"stock": 0}) if stored else {"stock": 0}
    shop = BDIAgent("shop", beliefs=beliefs, tools=[pay])

    def take_one(stock):
        tries.append(stock)
        raise LookupError("out of stock")

    @shop.plan("sell")
    async def sell(it):
        try:
            await it.beliefs.update("stock", take_one)
        except LookupError:
            return await it.ctx.call_tool("pay", {"cents": 5})

    async with Runtime(store=store) as runtime:
        await runtime.start(shop)
        result = await approve_and_resume(runtime, await shop.run("sell"))
    assert (result.error, paid, tries) == (None, [5], [0])
