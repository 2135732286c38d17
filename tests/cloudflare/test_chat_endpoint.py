"""examples/chat_endpoint.py, under uvicorn and on KV."""

import runpy
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from agentkit import ModelError, ModelResponse
from agentkit.testing import ScriptedModel
from tests.http.serving import Client, listening

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/chat_endpoint.py"))


@asynccontextmanager
async def served(model):
    options = {"sessions": "cloudflare-kv://acc/ns", "users": {"sam": "sam"}}
    app = EXAMPLE["create_chat"](model=model, **options)
    async with listening(app, lifespan="on") as url, Client(url) as client:
        yield client


async def test_text_arrives_as_it_is_made_and_the_session_outlives_the_server(kv):
    heard = anyio.Event()

    class Halting(ScriptedModel):
        async def stream(self, request, on_text):
            on_text("Hello")
            await heard.wait()
            on_text(", Sam")
            return ModelResponse("Hello, Sam")

    async with served(Halting([])) as client:
        run_id = await client.start("assistant", "I am Sam", session_id="chat")
        assert (await client.events(run_id, until="text"))[-1]["text"] == "Hello"
        heard.set()
        assert (await client.result(run_id))["output"] == "Hello, Sam"
    kv.now += 5
    async with served(model := ScriptedModel(["Sam"])) as client:
        await client.result(await client.start("assistant", "Who am I?", session_id="chat"))
    assert [m.text for m in model.requests[0].messages] == ["I am Sam", "Hello, Sam", "Who am I?"]


async def test_strangers_and_bad_bodies_are_refused_and_errors_keep_their_details():
    async with served(ScriptedModel([ModelError("an internal address")])) as client:
        stranger = await client.get("/v1/runs", headers={"authorization": ""})
        bad = await client.post("/v1/runs", json={"agent": "assistant", "prompt": ""})
        result = await client.result(await client.start("assistant"))
    assert (stranger.status_code, bad.status_code) == (401, 422)
    assert (result["status"], result["error"]["message"]) == ("failed", "ModelError")
