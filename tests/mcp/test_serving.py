"""Our agents in the SDK's client."""

import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from agentkit import Capability, FunctionAgent, Policy, Runtime, Task, UsageError
from agentkit_mcp import mcp_server, mcp_tools
from agentkit_mcp._transports import transport_security
from tests.cli.conftest import wait_until
from tests.manual_runner import blocks_of
from tests.mcp.test_tools import listens, use
from tests.redis_server import free_port
from tests.support import bank

INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


def text(result):
    return result.content[0].text


def over_http(shell, target):
    port = free_port()
    child = shell.start("serve", target, "--mcp", "--address", f"127.0.0.1:{port}")
    wait_until(lambda: listens(port) or child.process.poll() is not None)
    return child, f"http://127.0.0.1:{port}/mcp"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_agents_are_tools_on_standard_input_and_output(cli, mode):
    arguments = ["-m", "agentkit", "serve", "app.py:echo,depot", "--mcp"]
    command = StdioServerParameters(
        command=sys.executable, args=arguments, cwd=cli.folder, env=cli.env
    )
    steps = []

    async def progress(done, total, message):
        steps.append((done, message))

    async with Client(command, mode=mode) as client:
        echo, depot = (await client.list_tools()).tools
        assert (echo.name, echo.description, depot.name) == ("echo", "Says it back.", "depot")
        assert text(await client.call_tool("echo", {"prompt": "héllo"})) == "héllo"
        details = await client.call_tool("echo", {"prompt": "details", "data": {"n": 1}})
        assert details.structured_content["data"] == {"n": 1}
        await client.call_tool("depot", {"prompt": "a b"}, progress_callback=progress)
        crash = await client.call_tool("echo", {"prompt": "crash"})
        assert crash.is_error and text(crash) == "ValueError"
    assert steps == [(1, "ship"), (2, "ship")]


def test_the_server_ends_with_its_input_or_at_a_signal_and_prints_only_the_protocol(cli):
    ping = '{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n'
    for end in (lambda c: c.close_input(), lambda c: c.signal(signal.SIGTERM)):
        child = cli.start("serve", "app.py:echo", "--mcp")
        child.type("not JSON\n" + ping)
        child.expect('"id":1')
        assert end(child).wait().code == 0
        assert {record["jsonrpc"] for record in child.records} == {"2.0"}
        assert "Traceback" not in child.err


async def test_a_paused_call_is_approved_elsewhere_and_pays_once(stored):
    child, url = over_http(stored, "app.py:refunds")
    async with Client(url) as client, Runtime(store=stored.env["AGENTKIT_STORE"]) as desk:
        paused = await client.call_tool("refunds", {"prompt": "500"})
        again = {"prompt": "500", "run_id": paused.meta["agentkit"]["run_id"]}
        assert paused.is_error and again["run_id"] in text(paused)
        assert "waits for a person" in text(await client.call_tool("refunds", again))
        [item] = await desk.pending()
        await desk.approve(item.id)
        assert [text(await client.call_tool("refunds", again)) for _ in "12"] == ["paid 500"] * 2
        other = await client.call_tool("refunds", again | {"prompt": "900"})
        assert other.is_error and "another call" in text(other)
    assert stored.lines("paid") == ["500"]
    assert child.signal(signal.SIGINT).wait().code == 0


async def test_a_client_that_gives_up_cancels_its_run_and_a_server_that_stops_does_not(stored):
    child, url = over_http(stored, "app.py:waiter")

    async def begin(tasks, name, count):
        async def call():
            answer = await client.call_tool("waiter", {"prompt": name, "run_id": name})
            assert answer.is_error and "stopped. Call again later with run_id" in text(answer)

        tasks.start_soon(call)
        await anyio.to_thread.run_sync(stored.wait_for, "waiting", count)

    async with (
        Client(url, keep_open_on_network_error=True) as client,
        Runtime(store=stored.env["AGENTKIT_STORE"]) as desk,
    ):
        async with anyio.create_task_group() as tasks:
            await begin(tasks, "dropped", 1)
            tasks.cancel_scope.cancel()
        while (await desk.inspect("mcp:dropped")).status != "cancelled":
            await anyio.sleep(0.02)
        async with anyio.create_task_group() as tasks:
            await begin(tasks, "kept", 2)
            await anyio.to_thread.run_sync(child.signal(signal.SIGTERM).wait)
        assert (await desk.inspect("mcp:kept")).status == "running"
    assert child.code == 0 and "Traceback" not in child.err, child.err


async def test_one_trace_crosses_from_our_client_to_our_server(cli):
    cli.write(
        "caller.py",
        """
import sys
from agentkit import FunctionAgent
from agentkit_mcp import mcp_tools

async def ask(prompt, ctx):
    serve = ["serve", "app.py:echo", "--mcp", "--traces", "traces.db"]
    async with mcp_tools([sys.executable, "-m", "agentkit", *serve]) as [echo]:
        return await ctx.call_tool(echo, {"prompt": prompt})

caller = FunctionAgent(ask)
""",
    )
    [ran] = cli("run", "caller.py", "hi", "--traces", "traces.db", "--json").records
    assert ran["output"] == "hi"
    assert "invoke_agent echo" in cli("trace", ran["trace_id"]).out


@pytest.mark.parametrize("output", ["text", "", 0, None, [1, "é"], {"a": 1}, {}, {"result": 2}])
async def test_an_output_survives_the_round_trip(output):
    server = mcp_server([FunctionAgent(lambda: output, name="my agent.v2")])
    async with mcp_tools(partial(Client, server)) as tools:
        assert (await use(tools, "my_agent_v2", prompt="go")).unwrap() == output


async def test_bad_calls_are_explained():
    able = [Capability("greet", description="Says hello")]
    async with Client(
        mcp_server([FunctionAgent(lambda: 1, name="echo", capabilities=able)])
    ) as client:
        assert "- greet: Says hello" in (await client.list_tools()).tools[0].description
        for arguments, words in [
            ({}, "'prompt' is a required"),
            ({"prompt": " "}, "The task is empty"),
            ({"prompt": "hi", "user_id": "boss"}, "'user_id' was unexpected"),
        ]:
            result = await client.call_tool("echo", arguments)
            assert result.is_error and words in text(result)
        with pytest.raises(MCPError, match="Did you mean 'echo'"):
            await client.call_tool("eco", {"prompt": "hi"})


async def test_the_application_sets_user_and_policy_and_keeps_its_own_ids():
    pay, paid = bank()

    async def clerk(task: Task, ctx):
        if task.prompt == "pay":
            await ctx.call_tool("pay", {"cents": 1})
        return f"{ctx.user_id} {ctx.session_id}"

    agent = FunctionAgent(clerk, tools=[pay])
    terms = {"user_id": "sam", "policy": Policy(forbidden_tools={"pay"})}
    async with Runtime() as runtime, Client(mcp_server([agent], options=lambda _: terms)) as client:
        await runtime.start(agent)
        await agent.run("who", run_id="r1", user_id="sam", session_id="private")
        who = await client.call_tool("clerk", {"prompt": "who", "run_id": "r1", "session_id": "s"})
        assert text(who) == "sam mcp:s"
        assert "Policy forbids" in text(await client.call_tool("clerk", {"prompt": "pay"}))
    assert paid == []


async def test_a_crash_in_the_applications_options_is_logged_and_not_shown(caplog):
    def options(request):
        raise RuntimeError("password=hunter2")

    ran = []
    agent = FunctionAgent(lambda prompt: ran.append(prompt), name="clerk")
    async with Client(mcp_server([agent], options=options)) as client:
        result = await client.call_tool("clerk", {"prompt": "go"})
    assert (result.is_error, text(result), ran) == (True, "RuntimeError", [])
    assert "hunter2" in caplog.text


async def test_a_bad_or_taken_address_is_one_clear_error():
    async with Runtime() as runtime:
        with pytest.raises(UsageError, match="no agent to serve"):
            await runtime.serve("mcp")
        await runtime.start(FunctionAgent(lambda: 1, name="one"))
        for address in "localhost", "127.0.0.1:0":
            with pytest.raises(UsageError, match="is not an address"):
                await runtime.serve("mcp", address=address)
        taken = socket.create_server(("127.0.0.1", 0))
        with taken, pytest.raises(UsageError, match="Cannot listen .* already in use"):
            await runtime.serve("mcp", address=f":{taken.getsockname()[1]}")


async def test_numbers_that_json_lacks_are_served_as_null():
    agent = FunctionAgent(lambda: {"mean": float("nan"), "top": float("inf")}, name="stats")
    async with Client(mcp_server([agent])) as client:
        result = await client.call_tool("stats", {"prompt": "go"})
    assert text(result) == '{"mean":null,"top":null}'
    assert result.structured_content == {"mean": None, "top": None}


async def status_of(http, url, **headers):
    headers["accept"] = "application/json, text/event-stream"
    return (await http.post(url, json=INITIALIZE, headers=headers)).status_code


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has 127.0.0.2 by default.")
@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
async def test_a_page_of_another_site_is_refused(cli, host):
    address = f"{host}:{free_port()}"
    child = cli.start("serve", "app.py:echo", "--mcp", "--address", address)
    url = f"http://{address}/mcp"
    async with httpx2.AsyncClient(trust_env=False) as http:
        while child.process.poll() is None:
            with suppress(httpx2.ConnectError):
                assert await status_of(http, url) == 200
                break
            await anyio.sleep(0.02)
        assert await status_of(http, url, origin=f"http://{address}") == 200
        assert await status_of(http, url, origin="https://other.example") == 403
        assert await status_of(http, url, origin="null") == 403
        assert await status_of(http, url, host="other.example") == 421


@pytest.mark.parametrize("bound", ["0.0.0.0", "::", "192.0.2.7"])
async def test_a_public_server_answers_to_any_name_but_not_to_another_site(bound):
    # The application is called directly, because a test must not listen on a public address.
    server = mcp_server([FunctionAgent(lambda: 1, name="one")])
    app = server.streamable_http_app(transport_security=transport_security(bound, bound))
    url = "http://agents.example:8000/mcp"
    async with (
        server.session_manager.run(),
        httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http,
    ):
        assert await status_of(http, url) == 200
        assert await status_of(http, url, origin="https://other.example") == 403
        # This is what a browser sends after DNS rebinding.
        assert await status_of(http, url, origin="http://agents.example:8000") == 403


async def test_the_mounting_recipe_of_the_manual_works_on_its_domain():
    page = Path(__file__).parents[2] / "docs/guides/mcp-server.md"
    [recipe] = [block.text for block in blocks_of(page) if "Mount(" in block.text]
    exec(recipe, namespace := {})
    app, url = namespace["app"], "https://agents.example.com/agents/mcp"
    async with (
        app.router.lifespan_context(app),
        httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http,
    ):
        async with Client(streamable_http_client(url, http_client=http)) as client:
            assert text(await client.call_tool("whoami", {"prompt": "who?"})) == "sam"
        assert await status_of(http, url, origin="https://agents.example.com") == 200
        assert await status_of(http, url, origin="https://other.example") == 403


async def test_a_call_that_waits_for_a_signal_does_not_ask_for_a_person(stored):
    _, url = over_http(stored, "app.py:orders")
    async with Client(url) as client:
        paused = await client.call_tool("orders", {"prompt": "A7"})
    assert paused.is_error and "waits for a timer or a signal" in text(paused)
