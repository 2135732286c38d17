"""Connections are reused, bounded and closed, though nobody closes a model."""

import subprocess
import sys
import threading

import anyio
import pytest

from tests.models.server import Provider, Stream
from tests.models.wires import ASK, CHAT, ask

PROGRAM = """
import asyncio, gc, sys, weakref
import anyio, trio
from agentkit import ChatMessage, FunctionAgent, ModelError, ModelRequest
from agentkit_models import OpenAICompatible

model = OpenAICompatible("m", base_url=sys.argv[1])
request = ModelRequest(messages=[ChatMessage("user", "hello")])
loops = []

async def handle(task, ctx):
    return (await ctx.call_model(model, request)).text

async def use():
    try:
        await model.stream(request, len)
    except ModelError:
        print("failed")
    print((await model.stream(request, len)).text)
    loops.append(weakref.ref(anyio.lowlevel.current_token().native_token))

assert "httpx" not in sys.modules and "tenacity" not in sys.modules
asyncio.run(use())
trio.run(use)
print(FunctionAgent(handle, name="a").run_sync("go").output)
gc.collect()
print("loops kept:", sum(loop() is not None for loop in loops))
"""


def test_one_model_serves_several_event_loops_with_no_warning_and_no_leak(server):
    broken = Stream([{"error": "No"}], end="never")
    server.will(broken, CHAT.answer("a"), broken, CHAT.answer("b"), CHAT.answer("c"))
    command = [sys.executable, "-W", "error", "-c", PROGRAM, server.url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == ""
    assert done.stdout.splitlines() == ["failed", "a", "failed", "b", "c", "loops kept: 0"]


def test_connections_close_when_their_loop_ends(server, anyio_backend):
    server.will(CHAT.answer("hi"))
    model = CHAT.model("m", base_url=server.url)
    assert anyio.run(model.complete, ASK, backend=anyio_backend).text == "hi"
    assert server.all_closed()


async def test_models_on_one_server_share_a_connection_streamed_or_not(wire, server):
    server.default = wire.answer("hi")
    for streamed in (False, True, False):
        await ask(wire.model("m", base_url=server.url), streamed=streamed)
    assert len({request.port for request in server.requests}) == 1


async def test_concurrent_calls_overlap_up_to_the_limit_and_get_their_own_answers(server):
    together, answers = threading.Barrier(8), {}

    def echo(request):
        together.wait(30)
        return CHAT.whole(request.body["model"])

    async def call(name):
        answers[name] = (await ask(CHAT.model(name, base_url=server.url, max_connections=8))).text

    server.default = echo
    async with anyio.create_task_group() as tasks:
        for n in range(40):
            tasks.start_soon(call, f"m{n}")
    assert answers == {f"m{n}": f"m{n}" for n in range(40)}
    assert len({request.port for request in server.requests}) == 8


async def test_cancelling_a_stream_hangs_up_and_frees_its_place(wire, server):
    model = wire.model("m", base_url=server.url, max_connections=1)
    server.will(Stream(wire.events(wire.whole("a long answer"))[:3], "never"), wire.answer("next"))
    with anyio.CancelScope() as scope:
        await model.stream(ASK, lambda text: scope.cancel())
    assert scope.cancelled_caught
    assert await anyio.to_thread.run_sync(server.all_closed)
    assert (await ask(model)).text == "next"


@pytest.mark.parametrize("end", ["never", "cut"])
async def test_a_finished_answer_counts_however_its_connection_ends(server, end):
    server.will(Stream(CHAT.events(CHAT.whole("whole")), end))
    assert (await ask(CHAT.model("m", base_url=server.url), streamed=True)).text == "whole"


@pytest.mark.parametrize("bypassed", [False, True])
async def test_the_proxy_variables_are_followed(server, monkeypatch, bypassed):
    with Provider() as proxy:
        server.default, proxy.default = CHAT.answer("direct"), CHAT.answer("proxied")
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1" if bypassed else "example.com")
        response = await ask(CHAT.model("m", base_url=server.url))
    assert response.text == ("direct" if bypassed else "proxied")
