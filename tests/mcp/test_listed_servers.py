"""An MCP server that is listed directly in `tools=`, whose connection the runtime manages."""

import os
import signal
from datetime import timedelta

import pytest

from agentkit import (
    Capability,
    FunctionAgent,
    OutcomeUnknown,
    Runtime,
    ToolCall,
    ToolError,
    UsageError,
)
from agentkit.testing import ScriptedModel
from agentkit_blackboard import Orchestrator
from agentkit_loop import LoopAgent
from agentkit_mcp import mcp_tools
from tests.mcp.test_tools import SHOP, http_shop
from tests.redis_server import free_port


async def clerk(prompt, ctx):
    """Call the tool that the prompt names, or by default return the server's process id."""
    if prompt == "sell":
        return await ctx.call_tool("sell", {"item": "pen"})
    return (await ctx.call_tool(prompt))["pid"]


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"], scope="module")
async def test_runs_share_one_connection_until_the_runtime_closes():
    shop = mcp_tools(SHOP, connect_timeout=timedelta(minutes=1))
    agent, other = (FunctionAgent(clerk, name=name, tools=[shop]) for name in "ab")
    snapshot_id = agent.snapshot_id
    async with Runtime() as runtime:
        await runtime.start(agent, other)
        handles = [runtime.submit(each, "about") for each in (agent, other, agent.clone())]
        [pid] = {(await handle.result()).unwrap() for handle in handles}
        assert (await agent.run("about")).output == pid and is_alive(pid)
    assert not is_alive(pid)
    assert agent.snapshot_id == snapshot_id != agent.clone(tools=[]).snapshot_id


async def test_a_model_is_offered_the_tools_on_a_private_runtime():
    model = ScriptedModel([ToolCall("1", "about", "{}"), "done"])
    result = await LoopAgent("a", model=model, tools=[mcp_tools(SHOP)]).run("go")
    assert (result.output, result.trust) == ("done", "untrusted")
    assert "stock_count" in [spec.name for spec in model.requests[0].tools]
    assert '"pid"' in model.requests[1].messages[-1].text


def test_run_sync_leaves_no_process_behind_unless_a_runtime_is_open():
    agent = FunctionAgent(clerk, tools=[mcp_tools(SHOP)])
    assert not is_alive(agent.run_sync("about").unwrap())
    with Runtime() as runtime:
        runtime.call_sync(runtime.start, agent)
        pid = agent.run_sync("about").unwrap()
        assert agent.run_sync("about").output == pid
    assert not is_alive(pid)


async def test_a_lost_call_is_not_repeated_and_the_next_run_reconnects():
    agent = FunctionAgent(clerk, tools=[mcp_tools(SHOP)])
    async with Runtime() as runtime:
        await runtime.start(agent)
        lost = await agent.run("die")
        assert isinstance(lost.error, OutcomeUnknown)
        assert [call.status for call in lost.calls] == ["unknown"]
        os.kill((await agent.run("about")).unwrap(), signal.SIGKILL)  # It dies between two runs.
        assert (await agent.run("sell")).unwrap() == 1


async def test_a_resume_stays_open_while_the_server_is_down(store_url):
    port = free_port()
    shop = mcp_tools(f"http://127.0.0.1:{port}/mcp", approval=True)
    async with Runtime(store=store_url) as runtime:
        await runtime.start(agent := FunctionAgent(clerk, tools=[shop]))
        never_began = await agent.run("sell")
        assert isinstance(never_began.error, ToolError)
        assert (await runtime.inspect(never_began.run_id)).status == "failed"
        with http_shop(port):
            paused = await agent.run("sell")
        await runtime.approve(paused.pending[0].id)
        assert isinstance((await runtime.resume(paused.run_id)).error, ToolError)
        assert (await runtime.inspect(paused.run_id)).status == "running"
        with http_shop(port):
            assert [result.unwrap() for result in await runtime.recover()] == [1]


async def test_a_name_that_is_taken_is_an_error_that_suggests_a_prefix():
    def sell() -> None: ...

    result = await FunctionAgent(clerk, tools=[sell, mcp_tools(SHOP)]).run("sell")
    assert isinstance(result.error, UsageError) and "prefix=" in str(result.error)


def test_a_server_counts_as_tools_for_capabilities_and_critics():
    selling = Capability("selling", required_tools=["sell"])
    agent = FunctionAgent(clerk, tools=[mcp_tools(SHOP)], capabilities=[selling])
    assert agent.has_capability("selling")
    assert not agent.has_capability(Capability("flying", required_tools=["fly"]))
    with pytest.raises(UsageError, match="critic must have no tools"):
        Orchestrator("desk", agents=[], critic=agent, embedder="lexical")


def test_the_command_line_runs_an_agent_that_lists_a_server(cli, tmp_path):
    (app := tmp_path / "shop_app.py").write_text(f"""
from agentkit import FunctionAgent
from agentkit_mcp import mcp_tools
async def clerk(ctx):
    return (await ctx.call_tool("about"))["pid"]
agent = FunctionAgent(clerk, tools=[mcp_tools({[str(part) for part in SHOP]!r})])
""")
    done = cli("run", str(app), "go")
    assert not is_alive(int(done.out))


def test_the_command_line_reports_a_tool_that_is_left_out_once(cli):
    app = """
from mcp import Client, types
from mcp.server import Server
from agentkit import FunctionAgent
from agentkit_mcp import mcp_tools
async def list_tools(ctx, params):
    schema = {"type": "object", "minProperties": "two"}
    return types.ListToolsResult(tools=[types.Tool(name="bad", input_schema=schema)])
server = Server("shop", on_list_tools=list_tools)
agent = FunctionAgent(lambda: "hi", name="clerk", tools=[mcp_tools(lambda: Client(server))])
"""
    done = cli("run", cli.write("shop_app.py", app), "go")
    assert (done.code, done.err.count("is left out")) == (0, 1)
