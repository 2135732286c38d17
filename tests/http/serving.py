"""A real server on loopback, and a client whose token says who it is."""

import json
import socket
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx
import uvicorn

from agentkit import Runtime
from agentkit_http import Caller, create_app

CALLERS = {
    "sam": Caller(user_id="sam", tenant_id="acme"),
    "kim": Caller(user_id="kim", tenant_id="acme"),
    "namesake": Caller(user_id="sam"),
    "operator": Caller(user_id="olga", tenant_id="acme", operator=True),
    "outsider": Caller(user_id="otto", tenant_id="other", operator=True),
    "root": Caller(operator=True),
}


async def authenticate(request):
    return CALLERS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def token(name):
    return {"authorization": f"Bearer {name}"}


class Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self):
        yield


@asynccontextmanager
async def listening(app, lifespan="off"):
    """Serve an ASGI application in this event loop, and yield its URL."""
    config = uvicorn.Config(
        app, lifespan=lifespan, log_config=None, ws="none", timeout_graceful_shutdown=1
    )
    server, failure = Server(config), None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            try:
                await until(lambda: server.started)
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            except Exception as error:
                failure = error  # raised below, so that no exception group wraps it
            finally:
                server.should_exit = True
    if failure is not None:
        raise failure


class Client(httpx.AsyncClient):
    """Calls the server as `sam`, unless a request has other headers."""

    def __init__(self, url, runtime=None):
        super().__init__(
            base_url=url, headers=token("sam"), timeout=60, trust_env=False, verify=False
        )
        self.runtime, self.url = runtime, url

    async def start(self, agent, prompt="go", *, by="sam", **fields):
        body = {"agent": agent, "prompt": prompt, **fields}
        reply = await self.post("/v1/runs", json=body, headers=token(by))
        assert reply.status_code == 202, reply.text
        return reply.json()["run_id"]

    @asynccontextmanager
    async def watch(self, run_id, *, by="sam", after=None):
        headers = token(by) | ({} if after is None else {"last-event-id": str(after)})
        async with self.stream("GET", f"/v1/runs/{run_id}/events", headers=headers) as reply:
            assert reply.status_code == 200, await reply.aread()
            yield events_in(reply)

    async def events(self, run_id, *, until="result", **options):
        """Read a run's events, up to the first of the type `until`."""
        found = []
        async with self.watch(run_id, **options) as events:
            async for event in events:
                found.append(event)
                if event["type"] == until:
                    return found
        raise AssertionError(f"The stream ended without {until!r}: {found}")

    async def result(self, run_id, **options):
        return (await self.events(run_id, **options))[-1]["result"]

    async def question(self, run_id, **options):
        """Wait until a run pauses, and return the id of its first pending item."""
        return (await self.events(run_id, until="paused", **options))[-1]["pending"][0]["id"]


async def events_in(reply):
    frame_id = None
    async for line in reply.aiter_lines():
        if line.startswith("id: "):
            frame_id = int(line.removeprefix("id: "))
        elif line.startswith("data: "):
            event = json.loads(line.removeprefix("data: "))
            assert event.get("id") == frame_id
            yield event


@asynccontextmanager
async def serving(*agents, runtime=None, **options):
    """Serve agents, and yield a client."""
    failure = None
    async with runtime or Runtime() as runtime:
        app = create_app(runtime, agents=agents, **{"authenticate": authenticate, **options})
        try:
            async with listening(app) as url, Client(url, runtime) as client:
                yield client
        except Exception as error:
            failure = error
    if failure is not None:
        raise failure


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.005)
