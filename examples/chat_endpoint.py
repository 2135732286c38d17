"""A chat endpoint, as an ASGI app that streams, with sessions and memory on Workers KV.

    export CHAT_MODEL=ollama:qwen3 CHAT_USERS='{"a-long-secret": "sam"}'
    export CHAT_STORE=cloudflare-kv://ACCOUNT_ID/NAMESPACE_ID CLOUDFLARE_API_TOKEN=...
    uvicorn --app-dir examples --factory chat_endpoint:from_environment

`POST /chat` takes `{"message": ..., "session_id": ...}` and a bearer token, and answers with
server-sent events. It needs starlette and uvicorn. Run as a script, it talks to itself, with a
scripted model and a store in memory.
"""

import json
import os
from contextlib import asynccontextmanager

import anyio
import httpx
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from agentkit import Budget, Runtime, ToolCall
from agentkit.plugin import safe_message
from agentkit.testing import ScriptedModel
from agentkit_loop import LoopAgent


class Chat(BaseModel):
    message: str = Field(min_length=1, max_length=20_000)
    session_id: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,64}$")


def create_app(*, model, store, users):
    """`users` maps bearer tokens to user ids. Put your own sign-in in its place."""
    runtime = Runtime()
    agent = LoopAgent(
        "assistant",
        model=model,
        instructions="Be brief. Remember lasting facts about the user.",
        sessions=store,
        memory=store,
        budget=Budget(tokens=100_000),
    )

    @asynccontextmanager
    async def lifespan(app):
        async with runtime:
            await runtime.start(agent)
            yield

    async def chat(request):
        user = users.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        if user is None:
            return JSONResponse({"error": "Send a bearer token."}, 401)
        try:
            asked = Chat.model_validate_json(await request.body())
        except ValidationError as error:
            return JSONResponse({"error": [problem["msg"] for problem in error.errors()]}, 422)
        # A submitted run outlives its listener, so a client that leaves still has its turn saved.
        run = runtime.submit(agent, asked.message, user_id=user, session_id=asked.session_id)
        return StreamingResponse(server_sent(run.events()), media_type="text/event-stream")

    return Starlette(routes=[Route("/chat", chat, methods=["POST"])], lifespan=lifespan)


async def server_sent(events):
    """Only what a client may see: a whole result also holds tool outputs and error details."""
    async for event in events:
        if event.type == "text":
            data = {"text": event.text}
        elif event.type == "tool_call":
            data = {"tool": event.tool}
        elif event.type == "result":
            result = event.result
            error = result.error and safe_message(result.error)
            data = {"status": result.status, "session_id": result.session_id, "error": error}
        else:
            continue
        yield f"event: {event.type}\ndata: {json.dumps(data)}\n\n"


def from_environment():
    users = json.loads(os.environ["CHAT_USERS"])
    return create_app(model=os.environ["CHAT_MODEL"], store=os.environ["CHAT_STORE"], users=users)


async def demo():
    remember = ToolCall("1", "remember", '{"key": "name", "value": "Sam"}')
    model = ScriptedModel([remember, "Hello, Sam."])
    app = create_app(model=model, store="memory://", users={"secret": "sam"})
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
    async with app.router.lifespan_context(app), client:
        signed = {"authorization": "Bearer secret"}
        reply = await client.post("/chat", json={"message": "I am Sam."}, headers=signed)
    print(reply.raise_for_status().text)


if __name__ == "__main__":
    anyio.run(demo)
