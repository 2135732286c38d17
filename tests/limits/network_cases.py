"""Requests and replies that are past a limit, all on loopback. See `test_limits.py`."""

import itertools
import json
import socket
import zlib
from contextlib import AsyncExitStack

import anyio
import httpx
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from agentkit import ModelError, OutcomeUnknown, Runtime, ToolError
from agentkit_a2a import A2AAgent
from agentkit_blackboard import Sandbox
from agentkit_http import Caller, create_app
from agentkit_mcp import mcp_tools
from agentkit_models import OpenAICompatible
from tests.http.agents import echo, waiter
from tests.http.serving import Client, listening, serving, token
from tests.http.test_agui import request as agui_request
from tests.limits.inputs import DEEP_TEXT, MIB, endless, oversized_reply, replying
from tests.support import ASK, agent

limit = pytest.mark.limit
each_oversized_reply = pytest.mark.parametrize("kind", ["endless", "gzip", "gzip twice"])
JSON = {"content-type": "application/json", "a2a-version": "1.0"}
ROUTES_WITH_A_BODY = ["/v1/runs", "/agui/echo", "/a2a/echo"]


def complaint(kind, size):
    return "encoding" if kind == "gzip twice" else size


@limit("A model's reply")
@each_oversized_reply
@pytest.mark.parametrize(("streamed", "size"), [(False, "16 MiB"), (True, "128 MiB")])
async def test_a_model_reply(kind, streamed, size):
    media_type = "text/event-stream" if streamed else "application/json"
    async with replying(lambda: oversized_reply(kind, media_type)) as url:
        model = OpenAICompatible("small", base_url=url, api_key="none")
        with pytest.raises(ModelError, match=complaint(kind, size)):
            await (model.stream(ASK, [].append) if streamed else model.complete(ASK))


@limit("What a sandbox reads")
@each_oversized_reply
async def test_a_sandboxed_page(kind):
    async with replying(lambda: oversized_reply(kind)) as url:
        with pytest.raises(ToolError, match=complaint(kind, "2 MiB")):
            await Sandbox(allowed_domains=["127.0.0.1"]).fetch(url)


@limit("What a sandbox reads")
async def test_a_page_that_redirects_to_itself():
    async with replying(lambda: RedirectResponse("/")) as url:
        with pytest.raises(ToolError, match="5 times"):
            await Sandbox(allowed_domains=["127.0.0.1"]).fetch(url)


def mcp_server(list_tools, call_tool=None):
    """A server that answers the handshake itself, and leaves the two methods to the test."""

    async def app(scope, receive, send):
        request = Request(scope, receive)
        call = await request.json() if request.method == "POST" else {}
        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "large", "version": "1"},
        }
        results = {"initialize": lambda: hello, "tools/list": list_tools}
        if (method := call.get("method")) == "tools/call":
            reply = call_tool()
        elif method in results:
            reply = JSONResponse({"jsonrpc": "2.0", "id": call["id"], "result": results[method]()})
        else:
            reply = Response(status_code=202 if method == "notifications/initialized" else 405)
        await reply(scope, receive, send)

    return app


@limit("An MCP server's reply over HTTP")
@each_oversized_reply
@pytest.mark.parametrize("media_type", ["application/json", "text/event-stream"])
async def test_an_mcp_reply(kind, media_type):
    page = {"tools": [{"name": "read", "inputSchema": {"type": "object"}}]}
    server = mcp_server(lambda: page, lambda: oversized_reply(kind, media_type))
    async with listening(server) as url, mcp_tools(url) as tools:
        reader = agent(tools=tools, timeout=None)(lambda ctx: ctx.call_tool("read"))
        result = await reader.run("go")
    with pytest.raises(OutcomeUnknown, match=r"32 MiB|33554432 byte"):
        result.unwrap()


@limit("An MCP server's list of tools")
async def test_a_list_of_mcp_tools_that_never_ends():
    cursors = map(str, itertools.count())
    async with listening(mcp_server(lambda: {"tools": [], "nextCursor": next(cursors)})) as url:
        with pytest.raises(ToolError, match="1,000 pages"):
            async with mcp_tools(url, connect_timeout=170):
                pass


@limit("An A2A agent's reply")
@each_oversized_reply
async def test_an_a2a_reply(kind):
    async with replying(lambda: oversized_reply(kind)) as url:
        with pytest.raises(ToolError, match="32 MiB" if kind == "endless" else "compressed"):
            (await A2AAgent(url).run("hi")).unwrap()


@limit("A request to `serve --mcp`")
async def test_a_request_to_the_mcp_server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    async with Runtime() as runtime, anyio.create_task_group() as tasks:
        await runtime.start(echo())
        tasks.start_soon(lambda: runtime.serve("mcp", address=address))
        async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(retries=8)) as client:
            url, timeout = f"http://{address}/mcp", None
            reply = await client.post(
                url, content=bytes(4 * MIB + 1), headers=JSON, timeout=timeout
            )
        tasks.cancel_scope.cancel()
    assert reply.status_code == 413


@limit("The body of a request")
@pytest.mark.parametrize("route", [*ROUTES_WITH_A_BODY, "/v1/runs/r/signals/news"])
async def test_a_body_that_never_ends(route):
    async with Runtime() as runtime:
        app = create_app(runtime, agents=[echo()], authenticate=lambda _: Caller(operator=True))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            reply = await client.post(f"http://app{route}", content=endless(), headers=JSON)
    assert reply.status_code == 413 and "1,048,576" in reply.text


@limit("A JSON value")
@pytest.mark.parametrize("route", ROUTES_WITH_A_BODY)
@pytest.mark.parametrize("value", ["[" * 300 + "]" * 300, DEEP_TEXT], ids=["deep", "very deep"])
async def test_a_body_that_is_nested_too_deeply(route, value):
    message = '{"messageId": "m", "role": "ROLE_USER", "parts": [{"data": VALUE}]}'
    bodies = {
        "/v1/runs": '{"agent": "echo", "prompt": "hi", "data": {"value": VALUE}}',
        "/agui/echo": '{"threadId": "t", "runId": "r", "state": VALUE, "messages": '
        '[{"id": "1", "role": "user", "content": "hi"}]}',
        "/a2a/echo": '{"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": '
        f'{{"message": {message}}}}}',
    }
    async with serving(echo()) as client:
        reply = await client.post(
            route, content=bodies[route].replace("VALUE", value), headers=JSON
        )
        assert await client.runtime.runs() == []
    if route == "/a2a/echo":
        assert reply.json()["error"]["code"] in (-32700, -32600, -32602)
    else:
        assert reply.status_code == 422


@limit("An id that a client chooses", "A page of a listing", "The tools of an AG-UI client")
async def test_the_fields_of_a_request():
    long_id, hello = "i" * 257, ("user", "hi")
    tools = [{"name": f"t{n}", "description": "", "parameters": {}} for n in range(129)]
    bulky = [{"name": "t", "description": "", "parameters": {"allOf": [{}] * 200_000}}]
    async with serving(echo()) as client:
        for route, body, field in [
            ("/v1/runs", {"agent": "echo", "prompt": "hi", "run_id": long_id}, "run_id"),
            ("/v1/runs", {"agent": "echo", "prompt": "hi", "session_id": long_id}, "session_id"),
            ("/agui/echo", agui_request(hello, threadId=long_id), "threadId"),
            ("/agui/echo", agui_request(hello, tools=tools), "tools"),
            ("/agui/echo", agui_request(hello, tools=bulky), "tools"),
        ]:
            reply = await client.post(route, json=body)
            assert (reply.status_code, reply.json()["fields"][0]["field"]) == (422, field)
        for route in ("/v1/runs", "/v1/pending"):
            assert (await client.get(route, params={"limit": 1001})).status_code == 422


@limit("The files of one request", "A value in a query string")
async def test_many_files_and_long_query_values():
    files = [{"data": "aGk=", "media_type": "text/plain"}] * 101
    async with serving(echo()) as client:
        client.headers.update(token("root"))
        task = {"agent": "echo", "prompt": "hi", "files": files}
        replies = {
            "files": await client.post("/v1/runs", json=task),
            "agent": await client.get("/v1/runs", params={"agent": "a" * 513}),
            "after": await client.get("/v1/runs", params={"after": "a" * 1001}),
            "id": await client.get("/console/api/steps", params={"id": "a" * 1001}),
        }
    for field, reply in replies.items():
        assert (reply.status_code, reply.json()["fields"][0]["field"]) == (422, field)


@limit("A query of the console")
async def test_a_query_of_the_console():
    panel = {"agent": "echo", "title": "Try a route", "text": "x" * 10_001}
    chart = {"since": 0, "seconds": 60, "periods": 401}
    async with serving(echo()) as client:
        client.headers.update(token("root"))
        replies = {
            "text": await client.post("/console/api/panel", json=panel),
            "periods": await client.get("/console/api/usage", params=chart),
        }
    for field, reply in replies.items():
        assert (reply.status_code, reply.json()["fields"][0]["field"]) == (422, field)


@limit("A caller's unfinished runs", "A caller's open streams")
async def test_a_caller_who_opens_too_much():
    async with serving(waiter()) as client, AsyncExitStack() as streams:
        run_ids = [await client.start("waiter") for _ in range(100)]
        refused = await client.post("/v1/runs", json={"agent": "waiter", "prompt": "hi"})
        assert refused.status_code == 429
        for run_id in run_ids:
            await streams.enter_async_context(client.watch(run_id))
        async with (
            Client(client.url) as another,  # The first client has no connection left.
            another.stream("GET", f"/v1/runs/{run_ids[0]}/events") as refused,
        ):
            assert refused.status_code == 429


@pytest.mark.parametrize(("encoding", "wbits"), [("gzip", 31), ("deflate", 15)])
async def test_a_compressed_reply_within_the_limits_is_read(encoding, wbits):
    text = "long " * 300_000
    body = json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})
    packed, headers = zlib.compress(body.encode(), wbits=wbits), {"content-encoding": encoding}
    async with replying(lambda: Response(packed, headers=headers)) as url:
        model = OpenAICompatible("small", base_url=url, api_key="none")
        assert (await model.complete(ASK)).text == text
        assert await Sandbox(allowed_domains=["127.0.0.1"]).fetch(url) == body
