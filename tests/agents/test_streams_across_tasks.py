"""A stream may be opened in one task, and read or closed in another."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse
from starlette.routing import Route

from agentkit import FunctionAgent, RunCancelled, Runtime, UsageError, tool

only_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def waiter():
    """An agent whose tool waits for `release`. `ended` is set when the agent has unwound."""
    release, ended = anyio.Event(), anyio.Event()

    async def handle(ctx):
        try:
            await ctx.call_tool(tool(release.wait))
        finally:
            ended.set()

    return FunctionAgent(handle), release, ended


async def in_another_task(function, *args):
    results = []

    async def call():
        results.append(await function(*args))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
    return results[0]


async def types_of(events):
    return [event.type async for event in events]


async def test_three_tasks_open_read_and_close_a_stream():
    agent, release, _ = waiter()
    stack = AsyncExitStack()
    events = await in_another_task(stack.enter_async_context, agent.stream("go"))
    release.set()
    assert await in_another_task(types_of, events) == ["tool_call", "tool_result", "result"]
    await in_another_task(stack.aclose)


async def test_closing_from_another_task_cancels_the_run_and_ends_the_reading():
    agent, _, ended = waiter()
    stack = AsyncExitStack()
    events = await stack.enter_async_context(agent.stream("go"))
    first = await anext(events)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stack.aclose)
        assert await types_of(events) == []
    assert ended.is_set()
    assert (await agent.runtime.inspect(first.run_id)).status == "cancelled"


async def test_reading_a_stream_that_was_not_opened_names_the_right_spelling():
    agent, _, _ = waiter()
    for stream in agent.stream("go"), agent.runtime.stream("some run"):
        with pytest.raises(UsageError, match="async with"):
            await types_of(stream)
    assert await agent.runtime.runs() == []


@asynccontextmanager
async def serving(agent):
    async def opened_by_the_body(request):
        async def body():
            async with agent.stream("go") as events:
                async for event in events:
                    yield f"{event.type}\n"

        return StreamingResponse(body())

    async def opened_by_the_handler(request):
        stack = AsyncExitStack()
        events = await stack.enter_async_context(agent.stream("go"))
        body = (f"{event.type}\n" async for event in events)
        return StreamingResponse(body, background=BackgroundTask(stack.aclose))

    app = Starlette(
        routes=[Route("/body", opened_by_the_body), Route("/handler", opened_by_the_handler)]
    )
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            await task


@only_asyncio
@pytest.mark.parametrize("path", ["/body", "/handler"])
async def test_starlette_sends_each_event_as_it_happens(path):
    agent, release, _ = waiter()
    async with serving(agent) as client, client.stream("GET", path) as response:
        lines = response.aiter_lines()
        assert await anext(lines) == "tool_call"
        release.set()
        assert [line async for line in lines] == ["tool_result", "result"]


@only_asyncio
@pytest.mark.parametrize("path", ["/body", "/handler"])
async def test_a_client_that_goes_away_cancels_the_run(path):
    agent, _, ended = waiter()
    async with serving(agent) as client:
        async with client.stream("GET", path) as response:
            assert await anext(response.aiter_lines()) == "tool_call"
        await ended.wait()
    assert [run.status for run in await agent.runtime.runs()] == ["cancelled"]


async def test_a_shielded_reader_inside_a_run_is_told_when_that_run_is_cancelled():
    (inner, _, ended), began, raised = waiter(), anyio.Event(), []

    async def boss(ctx):
        with anyio.CancelScope(shield=True):
            async with inner.stream("go") as events:
                try:
                    async for _ in events:
                        began.set()
                except RunCancelled as error:
                    raised.append(str(error))

    async with Runtime() as runtime:
        handle = await runtime.submit(FunctionAgent(boss), "go")
        await began.wait()
        assert await runtime.cancel(handle.run_id)
    assert (raised, ended.is_set()) == (["The run that this stream is part of has stopped."], True)


@only_asyncio
async def test_a_reader_is_told_when_a_shutdown_cancels_every_other_task(anyio_backend):
    (agent, _, ended), earlier = waiter(), asyncio.all_tasks()
    async with agent.stream("go") as events:
        await anext(events)
        for task in asyncio.all_tasks() - earlier:
            task.cancel()
        with pytest.raises(RunCancelled):
            await types_of(events)
    assert ended.is_set()
