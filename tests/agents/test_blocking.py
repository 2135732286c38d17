"""Programs that have no event loop: scripts, threads and WSGI servers."""

import asyncio
import contextvars
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server

import anyio
import httpx
import pytest

from agentkit import ChatMessage, FunctionAgent, NotFound, RunCancelled, Runtime, UsageError, tool
from agentkit.testing import ScriptedModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_loop import LoopAgent
from tests.support import bank

echo = FunctionAgent(lambda prompt: prompt, name="echo")


def cashier(**options):
    pay, paid = bank(**options)

    async def handle(prompt, ctx):
        return await ctx.call_tool(pay, {"cents": int(prompt)})

    return FunctionAgent(handle, name="cashier"), paid


def endless():
    """An agent whose tool never returns, and an event that is set when it is cancelled."""
    cancelled = threading.Event()

    async def handle(ctx):
        try:
            await ctx.call_tool(tool(anyio.sleep_forever))
        finally:
            cancelled.set()

    return FunctionAgent(handle, name="endless"), cancelled


def loop_threads():
    return [thread for thread in threading.enumerate() if thread.name == "agentkit-event-loop"]


def test_stream_sync_yields_the_events_and_takes_a_history():
    model = ScriptedModel(["Hello, Sam."])
    agent = LoopAgent("a", model=model)
    events = list(agent.stream_sync("Who am I?", history=[ChatMessage("user", "I am Sam.")]))
    assert "".join(event.text for event in events if event.type == "text") == "Hello, Sam."
    assert events[-1].result.output == "Hello, Sam."
    assert any("I am Sam." in message.text for message in model.requests[0].messages)
    assert not loop_threads()


def test_breaking_out_of_stream_sync_cancels_the_run_and_ends_the_thread():
    agent, cancelled = endless()
    for event in agent.stream_sync("go"):
        assert event.type == "tool_call"
        break
    assert cancelled.is_set() and not loop_threads()
    assert agent.runtime.call_sync(agent.runtime.inspect, event.run_id).status == "cancelled"


def test_a_stream_that_is_collected_on_its_own_event_loop_is_cancelled():
    agent, cancelled = endless()
    with agent.runtime as runtime:
        held = [agent.stream_sync("go")]
        next(held[0])
        runtime.call_sync(held.clear)
        runtime.call_sync(gc.collect)
        assert cancelled.wait(60)
    for thread in threading.enumerate():
        if thread.name == "agentkit-close-stream":
            thread.join()
    assert not loop_threads()


def test_stream_sync_raises_a_wrong_option():
    with pytest.raises(UsageError, match="user_id"):
        list(echo.stream_sync("go", userid="sam"))
    assert not loop_threads()


def test_a_program_can_exit_with_a_runtime_and_a_stream_still_open():
    program = """
import anyio
from agentkit import FunctionAgent, Runtime, tool
async def endless(ctx):
    await ctx.call_tool(tool(anyio.sleep_forever))
runtime = Runtime().__enter__()
events = FunctionAgent(endless).stream_sync("go")
print(next(events).type)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout.strip()) == (0, b"tool_call")


def test_a_script_lists_approves_and_resumes(store_url):
    agent, paid = cashier(approval=True)
    with Runtime(store=store_url) as runtime:
        runtime.call_sync(runtime.start, agent)
        paused = agent.run_sync("5")
        [item] = runtime.call_sync(runtime.pending, run_id=paused.run_id)
        assert runtime.call_sync(runtime.approve, item.id, by="sam").decision.by == "sam"
        assert runtime.call_sync(runtime.resume, paused.run_id).output == "paid 5"
        handle = runtime.call_sync(runtime.submit, echo, "hello")
        assert runtime.call_sync(handle.result).output == "hello"
        with pytest.raises(NotFound):
            runtime.call_sync(runtime.resume, "no such run")
        with pytest.raises(UsageError, match="already open"), runtime:
            pass
        assert agent.state == "running"
    assert (paid, agent.state, loop_threads()) == ([5], "stopped", [])


def test_call_sync_needs_no_open_runtime():
    agent, paid = cashier(approval=True)
    paused, runtime = agent.run_sync("5"), agent.runtime
    runtime.call_sync(runtime.approve, paused.pending[0].id)
    assert runtime.call_sync(runtime.resume, paused.run_id).ok and paid == [5]


async def test_blocking_calls_in_an_event_loop_name_the_async_spelling():
    with pytest.raises(UsageError, match=r"async with agent\.stream"):
        echo.stream_sync("go")
    with pytest.raises(UsageError, match="await"):
        echo.runtime.call_sync(echo.runtime.runs)
    with pytest.raises(UsageError, match="async with Runtime"), Runtime():
        pass


async def test_a_thread_reaches_a_runtime_that_async_code_has_opened(runtime):
    agent, _ = cashier()
    await runtime.start(agent)

    def in_thread():
        *_, last = agent.stream_sync("5")
        return runtime.call_sync(runtime.inspect, last.run_id).status

    assert await anyio.to_thread.run_sync(in_thread) == "completed"


async def test_stream_sync_in_a_sync_tool_is_part_of_the_run():
    inner, _ = cashier()

    def relay() -> list[str]:
        return [event.type for event in inner.stream_sync("5")]

    async def outer(ctx):
        return await ctx.call_tool(tool(relay))

    result = await FunctionAgent(outer).run("go")
    assert result.output == ["tool_call", "tool_result", "result"]
    assert {call.tool for call in result.calls} == {"relay", "pay"}


@pytest.mark.parametrize("is_open", [False, True])
def test_run_sync_works_through_asyncio_to_thread(is_open):
    inner, _ = cashier()

    async def relay() -> str:
        return (await asyncio.to_thread(inner.run_sync, "5")).output

    async def handle(ctx):
        return await ctx.call_tool(tool(relay))

    async def main():
        outer = FunctionAgent(handle)
        async with Runtime() as runtime:
            if is_open:
                await runtime.start(outer)
            return await outer.run("go"), await asyncio.to_thread(outer.run_sync, "go")

    for result in anyio.run(main):
        assert result.output == "paid 5"
        assert {call.tool for call in result.calls} == {"relay", "pay"}


def test_stopping_a_run_cancels_what_its_thread_has_delegated():
    async def main():
        began, ended = asyncio.Event(), []

        async def inner():
            began.set()
            await anyio.sleep_forever()

        def in_thread():
            try:
                FunctionAgent(inner).run_sync("go")
            except RunCancelled as error:
                ended.append(error)

        async def outer():
            await asyncio.to_thread(in_thread)

        async with Runtime() as runtime:
            handle = runtime.submit(FunctionAgent(outer), "go")
            await began.wait()
            await runtime.cancel(handle.run_id)
            await asyncio.get_running_loop().shutdown_default_executor()
        return ended

    assert len(anyio.run(main)) == 1


class ThreadedServer(ThreadingMixIn, WSGIServer):
    request_queue_size = 32


@contextmanager
def serving(app):
    with make_server("127.0.0.1", 0, app, ThreadedServer) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            with httpx.Client(
                base_url=f"http://127.0.0.1:{server.server_port}", timeout=60, trust_env=False
            ) as client:
                yield client
        finally:
            server.shutdown()


def test_a_threaded_wsgi_server_streams_and_approves(store_url):
    agent, paid = cashier(approval=True)

    def app(environ, start_response):
        start_response("200 OK", [("content-type", "text/plain")])
        _, action, cents = environ["PATH_INFO"].split("/")
        if action == "pay":
            return (f"{e.type} ".encode() for e in agent.stream_sync(cents, run_id=cents))
        [item] = runtime.call_sync(runtime.pending, run_id=cents)
        runtime.call_sync(runtime.approve, item.id)
        return [runtime.call_sync(runtime.resume, cents).output.encode()]

    def customer(cents):
        assert client.post(f"/pay/{cents}").text.endswith("paused result ")
        return client.post(f"/approve/{cents}").text

    with Runtime(store=store_url) as runtime, serving(app) as client, ThreadPoolExecutor(8) as pool:
        runtime.call_sync(runtime.start, agent)
        assert list(pool.map(customer, range(16))) == [f"paid {cents}" for cents in range(16)]
    assert sorted(paid) == list(range(16))


def test_stream_sync_streams_through_an_orchestrator_and_a_plan():
    writer = LoopAgent("writer", model=ScriptedModel(["On its way."]))
    tracker = BDIAgent("tracker", description="track a parcel")

    @tracker.plan(lambda goal: True)
    async def track(it):
        return (await it.ctx.delegate(writer, "Where is it?")).unwrap()

    orchestrator = Orchestrator("support", agents=[tracker], embedder="lexical")
    *events, last = orchestrator.stream_sync("track a parcel")
    assert "".join(event.text for event in events) == last.result.unwrap() == "On its way."


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_thread_that_cannot_reach_its_runs_loop_is_told_how_to_start(anyio_backend):
    async def handle(ctx):
        with ThreadPoolExecutor() as pool:
            call = pool.submit(contextvars.copy_context().run, echo.run_sync, "hi")
            await anyio.to_thread.run_sync(call.result)

    error = (await FunctionAgent(handle).run("go")).error
    assert type(error) is UsageError and "anyio.to_thread.run_sync" in str(error)


def test_an_event_loop_that_cannot_start_raises_in_the_caller_and_is_tried_again(monkeypatch):
    def refuse(*args):
        raise OSError("Too many open files")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Too many open files"):
        patch.setattr("anyio.run", refuse)
        echo.run_sync("hi")
    assert echo.run_sync("hi").output == "hi"


def test_a_callback_that_ends_the_event_loop_cancels_the_run_and_spares_later_ones(monkeypatch):
    async def handle(ctx):
        asyncio.get_running_loop().call_soon(sys.exit)
        await anyio.sleep_forever()

    monkeypatch.setattr("threading.excepthook", (reported := []).append)
    with pytest.raises(RunCancelled):
        FunctionAgent(handle).run_sync("go")
    assert [report.exc_type for report in reported] == [SystemExit]
    assert echo.run_sync("hi").output == "hi"
