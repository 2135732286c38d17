"""examples/chat_endpoint.py, under uvicorn and on KV."""

import json
import runpy
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx
import uvicorn
from httpx_sse import aconnect_sse

from agentkit import ModelError, ModelResponse
from agentkit.testing import ScriptedModel

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/chat_endpoint.py"))


@asynccontextmanager
async def served(model):
    app = EXAMPLE["create_app"](model=model, store="cloudflare-kv://acc/ns", users={"t": "sam"})
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = httpx.AsyncClient(base_url=url, headers={"authorization": "Bearer t"}, timeout=60)
        async with anyio.create_task_group() as tasks, client:
            tasks.start_soon(server.serve, [listener])
            yield client
            server.should_exit = True


async def say(client, heard=lambda: None, **body):
    events = []
    async with aconnect_sse(client, "POST", "/chat", json=body) as source:
        async for event in source.aiter_sse():
            events.append(json.loads(event.data))
            heard()
    return events


async def test_text_arrives_as_it_is_made_and_the_session_outlives_the_server(kv):
    heard = anyio.Event()

    class Halting(ScriptedModel):
        async def stream(self, request, on_text):
            on_text("Hello")
            await heard.wait()
            on_text(", Sam")
            return ModelResponse("Hello, Sam")

    async with served(Halting([])) as client:
        *texts, end = await say(client, heard.set, message="I am Sam")
    assert texts == [{"text": "Hello"}, {"text": ", Sam"}] and end["status"] == "completed"
    kv.now += 5
    async with served(model := ScriptedModel(["Sam"])) as client:
        await say(client, message="Who am I?", session_id=end["session_id"])
    assert [m.text for m in model.requests[0].messages] == ["I am Sam", "Hello, Sam", "Who am I?"]


async def test_strangers_and_bad_bodies_are_refused_and_errors_keep_their_details():
    async with served(ScriptedModel([ModelError("an internal address")])) as client:
        stranger = await client.post("/chat", json={"message": "hi"}, headers={"authorization": ""})
        bad = [await client.post("/chat", content=body) for body in (b"\xff", b'{"message":""}')]
        [end] = await say(client, message="hi")
    assert [reply.status_code for reply in (stranger, *bad)] == [401, 422, 422]
    assert (end["status"], end["error"]) == ("failed", "ModelError")
