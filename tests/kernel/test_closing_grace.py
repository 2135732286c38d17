"""`Runtime(grace=)`, which lets running tools finish when the runtime closes."""

import anyio
import pytest

from agentkit import FunctionAgent, MemoryStore, Runtime
from tests.support import jumping_clock


@pytest.mark.parametrize(("grace", "status"), [(0, "paused"), (2, "paused"), (10, "completed")])
@jumping_clock
async def test_a_tool_is_left_in_doubt_only_if_it_outlasts_the_grace(grace, status):
    begun, store = [], MemoryStore()

    async def pay(number: int) -> None:
        begun.append(number)
        await anyio.sleep(5)

    async def pay_twice(task, ctx):
        for number in (1, 2):
            await ctx.call_tool("pay", {"number": number})

    agent, runtime = FunctionAgent(pay_twice, tools=[pay]), Runtime(store=store, grace=grace)
    async with runtime:
        await runtime.submit(agent, "go", run_id="r")
        await anyio.sleep(1)
    assert begun == [1]
    async with runtime:
        await runtime.start(agent)
        assert (await runtime.resume("r")).status == status
    assert begun == ([1, 2] if status == "completed" else [1])
