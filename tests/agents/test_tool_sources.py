"""Sources of tools, whose connections a runtime opens and closes."""

from contextlib import asynccontextmanager

import anyio
import pytest

from agentkit import FunctionAgent, Runtime, RunTimeout, ToolError
from agentkit.plugin import ToolSource, hookimpl
from tests.support import bank, jumping_clock


class Bank(ToolSource):
    def __init__(self, **options):
        self.pay, self.paid = bank(**options)
        self.log, self.fault = [], None

    @asynccontextmanager
    async def connect(self):
        if self.fault == "refuses":
            raise ToolError("The bank is closed.")
        if self.fault == "hangs":
            await anyio.sleep_forever()
        self.log.append("connect")
        yield self.list_tools
        self.log.append("disconnect")

    async def list_tools(self):
        return [self.pay]


async def cashier(ctx):
    return await ctx.call_tool("pay", {"cents": 5})


async def test_without_an_open_runtime_a_connection_lasts_as_long_as_its_runs():
    agent = FunctionAgent(cashier, tools=[source := Bank()])
    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(agent.run, "go")
    assert (source.log, source.paid) == (["connect", "disconnect"], [5] * 5)
    assert (await agent.run("go")).ok and source.log == ["connect", "disconnect"] * 2


async def test_a_plugin_can_give_every_agent_a_source():
    source = Bank()

    class Banking:
        @hookimpl
        def register_tools(self):
            return [source]

    async with Runtime(plugins=[Banking()]) as runtime:
        await runtime.start(agent := FunctionAgent(cashier))
        assert source.log == []
        assert (await agent.run("go")).ok and (await agent.run("go")).ok
    assert source.log == ["connect", "disconnect"]


@jumping_clock
@pytest.mark.parametrize("fault", ["refuses", "hangs"])
@pytest.mark.parametrize("is_delegate", [False, True])
async def test_a_source_that_is_down_fails_a_new_run_but_not_a_resumed_one(fault, is_delegate):
    agent = inner = FunctionAgent(cashier, tools=[source := Bank(approval=True)])
    if is_delegate:

        async def boss(ctx):
            return await ctx.delegate(inner, "go")

        agent = FunctionAgent(boss)
    paused, runtime = await agent.run("go"), agent.runtime
    await runtime.approve(paused.pending[0].id)
    source.fault = fault
    assert isinstance((await agent.run("go")).error, RunTimeout if fault == "hangs" else ToolError)
    assert isinstance((await runtime.resume(paused.run_id)).error, ToolError)
    source.fault = None
    assert (await runtime.resume(paused.run_id)).output == "paid 5" and source.paid == [5]
