"""A chat service that streams its answers, and remembers each user's conversations.

    export CHAT_MODEL=ollama:qwen3 CHAT_USERS='{"a-long-secret": "sam"}'
    export CHAT_STORE=sqlite:///chat.db
    uvicorn --app-dir examples --factory chat_endpoint:from_environment \\
        --timeout-graceful-shutdown 1

A client sends `{"agent": "assistant", "prompt": ..., "session_id": ...}` and a bearer token to
`POST /v1/runs`, and reads the answer from `GET /v1/runs/{run_id}/events`. An AG-UI front end uses
`POST /agui/assistant` instead. To keep sessions and memory on Workers KV, also set
`CHAT_SESSIONS=cloudflare-kv://ACCOUNT_ID/NAMESPACE_ID` and `CLOUDFLARE_API_TOKEN`.

It needs the extras `loop` and `http`. Run as a script, it talks to itself, with a scripted model.
"""

import json
import os
from secrets import compare_digest

import anyio
import httpx

from agentkit import Budget, Runtime, ToolCall
from agentkit.testing import ScriptedModel
from agentkit_http import Caller, create_app
from agentkit_loop import LoopAgent


def create_chat(*, model, users, store="memory://", sessions=None):
    """`users` maps bearer tokens to user ids. Put your own sign-in in its place."""
    assistant = LoopAgent(
        "assistant",
        model=model,
        instructions="Be brief. Remember lasting facts about the user.",
        sessions=sessions,
        memory=sessions,
    )

    async def authenticate(request):
        given = request.headers.get("authorization", "").encode()
        for token, user_id in users.items():
            if compare_digest(given, f"Bearer {token}".encode()):
                return Caller(user_id=user_id, budget=Budget(tokens=100_000))
        return None

    runtime = Runtime(store=store, grace=10)
    return create_app(runtime, agents=[assistant], authenticate=authenticate)


def from_environment():
    return create_chat(
        model=os.environ["CHAT_MODEL"],
        users=json.loads(os.environ["CHAT_USERS"]),
        store=os.environ["CHAT_STORE"],
        sessions=os.environ.get("CHAT_SESSIONS"),
    )


async def demo():
    remember = ToolCall("1", "remember", '{"key": "name", "value": "Sam"}')
    app = create_chat(model=ScriptedModel([remember, "Hello, Sam."]), users={"secret": "sam"})
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(app),
        base_url="http://app",
        headers={"authorization": "Bearer secret"},
    )
    async with app.router.lifespan_context(app), client:
        started = await client.post("/v1/runs", json={"agent": "assistant", "prompt": "I am Sam."})
        events = await client.get(f"/v1/runs/{started.raise_for_status().json()['run_id']}/events")
    print(events.raise_for_status().text)


if __name__ == "__main__":
    anyio.run(demo)
