"""What the HTTP server costs: `python -m tests.benchmarks.serving [STORE ...]`.

A store is `memory` or `sqlite`. The server has a process of its own on loopback, and reports its
own CPU time and memory. The command fails if a target is missed. It needs Linux.
"""

import gc
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from agentkit import FunctionAgent, Runtime, ToolCall
from agentkit.testing import FunctionModel
from agentkit_http import Caller, create_app
from agentkit_loop import LoopAgent

STREAMS, RUNS, ROUNDS, CLIENTS = 1000, 100, 7, 10
MAX_KIB, MAX_RATIO = 100, 2


class Chat(BaseModel):
    prompt: str


def build_app(store):
    """Return our application, with two hand-written routes and one that reports the process."""

    async def look_up(order: int) -> str:
        return "shipped"

    def reply(request):
        if request.messages[-1].role == "user":
            return ToolCall("1", "look_up", '{"order": 7}')
        return "Your order has been shipped, and should arrive within two days."

    async def wait(task, ctx):
        return await ctx.wait_for_signal("go")

    def authenticate(request):
        user = request.headers.get("authorization", "").removeprefix("Bearer ")
        return Caller(user_id=user) if user else None

    def user_of(request):
        if (caller := authenticate(request)) is None:
            raise HTTPException(401)
        return caller.user_id

    runtime = Runtime(store=store)
    shop = LoopAgent("shop", model=FunctionModel(reply), tools=[look_up])
    ours = create_app(runtime, agents=[shop, FunctionAgent(wait)], authenticate=authenticate)
    app = FastAPI(lifespan=ours.router.lifespan_context)

    @app.post("/plain")
    async def plain(request: Request, body: Chat):
        result = await shop.run(body.prompt, user_id=user_of(request))
        return {"output": result.output}

    @app.post("/streaming")
    async def streaming(request: Request, body: Chat):
        run = runtime.submit(shop, body.prompt, user_id=user_of(request))
        frames = (f"data: {event.to_json()}\n\n" async for event in run.events())
        return StreamingResponse(frames, media_type="text/event-stream")

    @app.get("/process")
    async def process():
        await runtime.idle()
        cpu = time.process_time()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {
            "before": cpu,
            "after": time.process_time(),
            "kib": pages * resource.getpagesize() / 1024,
        }

    async def dispatch(scope, receive, send):
        """Neither side pays for the other's routing."""
        await (ours if scope.get("path", "").startswith("/v1") else app)(scope, receive, send)

    return dispatch


@asynccontextmanager
async def server(store):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", __spec__.name, "serve", store, str(listener.fileno())]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as client:
                    yield client
            finally:
                process.kill()


def token(user):
    return {"authorization": f"Bearer user-{user}"}


async def start(client, agent, user):
    body = {"agent": agent, "prompt": "Where is order 7?"}
    reply = await client.post("/v1/runs", json=body, headers=token(user))
    return reply.raise_for_status().json()["run_id"]


async def through_the_api(client, user):
    run_id = await start(client, "shop", user)
    return await client.get(f"/v1/runs/{run_id}/events", headers=token(user))


def by_hand(path):
    return lambda client, user: client.post(
        path, json={"prompt": "Where is order 7?"}, headers=token(user)
    )


async def cpu_per_run(client, ask):
    async def work(user):
        for _ in range(RUNS // CLIENTS):
            assert "within two days" in (await ask(client, user)).text

    before = (await client.get("/process")).json()["after"]
    async with anyio.create_task_group() as tasks:
        for user in range(CLIENTS):
            tasks.start_soon(work, user)
    return ((await client.get("/process")).json()["before"] - before) / RUNS


async def compare_cpu(name, client):
    ways = {"plain": by_hand("/plain"), "streaming": by_hand("/streaming"), "ours": through_the_api}
    rounds = [
        {way: await cpu_per_run(client, ask) for way, ask in ways.items()}
        for _ in range(ROUNDS + 1)
    ]
    cost = {way: statistics.median(each[way] for each in rounds[1:]) * 1000 for way in ways}
    print(f"{name}: the run API takes {cost['ours']:.2f} ms of CPU for a run and its events")
    for way in ("plain", "streaming"):
        print(f"  {cost['ours'] / cost[way]:.2f} times a {way} route, at {cost[way]:.2f} ms")
    return cost["ours"] <= MAX_RATIO * min(cost["plain"], cost["streaming"])


async def hold_streams(name, client):
    run_ids = [await start(client, "wait", number) for number in range(STREAMS)]
    before, connections = (await client.get("/process")).json(), []
    for number, run_id in enumerate(run_ids):
        connection = await anyio.connect_tcp("127.0.0.1", client.base_url.port)
        request = f"GET /v1/runs/{run_id}/events HTTP/1.1\r\nHost: bench\r\n"
        await connection.send(f"{request}Authorization: Bearer user-{number}\r\n\r\n".encode())
        await read_until(connection, b'"paused"')
        connections.append(connection)
    await anyio.sleep(12)  # A new watcher looks at its run again soon, and then seldom.
    opened = (await client.get("/process")).json()
    await anyio.sleep(15)
    idle = ((await client.get("/process")).json()["before"] - opened["after"]) / 15
    for number, (run_id, connection) in enumerate(zip(run_ids, connections, strict=True)):
        await client.post(f"/v1/runs/{run_id}/cancel", headers=token(number))
        await read_until(connection, b'"result"')  # Each stream was still alive.
        await connection.aclose()
    kib = (opened["kib"] - before["kib"]) / STREAMS
    print(f"{name}: {STREAMS:,} open streams take {kib:.0f} KiB each, and {idle:.1%} of a core")
    return kib <= MAX_KIB


async def read_until(connection, text):
    received = b""
    while text not in received:
        received += await connection.receive()


async def main(names):
    met = []
    for name in names:
        for measure in (compare_cpu, hold_streams):
            with tempfile.TemporaryDirectory() as folder:
                store = {"memory": "memory://", "sqlite": f"sqlite:///{folder}/agents.db"}[name]
                async with server(store) as client:
                    met.append(await measure(name, client))
    return 0 if all(met) else "A target was missed."


if __name__ == "__main__":
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if sys.argv[1:2] == ["serve"]:
        config = uvicorn.Config(build_app(sys.argv[2]), log_level="warning", timeout_keep_alive=120)
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[3]))])
    else:
        sys.exit(anyio.run(main, sys.argv[1:] or ["memory", "sqlite"]))
