"""An orchestrated task when its store fails."""

import pytest

from agentkit import Budget, Capability, Runtime
from agentkit_blackboard import Orchestrator
from tests.outages import at_each_store_call, see_through
from tests.support import agent, bank, jumping_clock


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_the_task_pays_and_posts_once(landing):
    async def story(store):
        pay, paid = bank(approval=True)

        @agent(tools=[pay], capabilities=[Capability("refund", examples=["refund order A7"])])
        async def refunds(ctx):
            return await ctx.call_tool("pay", {"cents": 5})

        desk = Orchestrator("desk", agents=[refunds], embedder="lexical")
        options = {"run_id": "r", "session_id": "s", "budget": Budget(tokens=900, key="team")}
        async with Runtime(store=store) as runtime:
            await runtime.start(desk)
            store.armed = True
            result = await see_through(
                runtime, lambda: desk.run("refund order A7", **options), paid
            )
            store.armed = False
            assert (result.error, result.output, paid) == (None, "paid 5", [5])
            assert len(await desk.board("s").read(kind="result")) == 1

    await at_each_store_call(story, landing=landing)
