"""Agents and runtimes that were in use before a fork work in both processes after it."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")

PRELUDE = """
import asyncio, os, signal, sys, threading
import anyio
from agentkit import *

def in_child(work):
    sys.stdout.flush()
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(60)  # A child that hangs must not outlive the test.
    work()
    sys.stdout.flush()
    os._exit(0)

echo = FunctionAgent(lambda prompt: prompt, name="echo")
"""


@pytest.fixture
def run(tmp_path):
    def run(program):
        command = [sys.executable, "-W", "ignore", "-c", PRELUDE + program]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


def test_a_child_runs_agents_while_a_thread_of_its_parent_is_in_a_run(run):
    program = """
began, release = threading.Event(), threading.Event()
def slow():
    began.set()
    release.wait()
    print("parent")
(thread := threading.Thread(target=FunctionAgent(slow).run_sync, args=["go"])).start()
began.wait()
in_child(lambda: print(echo.run_sync("a").output, [*echo.stream_sync("b")][-1].result.output))
release.set()
thread.join()
"""
    assert run(program) == ["a", "b", "parent"]


def test_a_child_that_a_tool_forks_is_not_part_of_the_run(run):
    program = """
def forks():
    in_child(lambda: print(echo.run_sync("child", run_id="own").run_id))
FunctionAgent(forks).run_sync("go").unwrap()
"""
    assert run(program) == ["own"]


def test_a_child_has_its_own_lease_holder_and_reply_address(run):
    program = """
class Mirror(BaseAgent):
    async def handle(self, task, ctx):
        [lease] = await ctx.runtime.store.list("lease/run/")
        return lease.value[0]
    async def on_message(self, message):
        print(message.reply_to)
        raise UsageError("This makes a reply.")

runtime, mirror = Runtime(store="sqlite:///agents.db"), Mirror("mirror")
async def main():
    async with runtime:
        await runtime.start(mirror)
        print((await mirror.run("go")).unwrap())
        await runtime.request("mirror", Message(performative="query", sender="me", content=1))
asyncio.run(main())
in_child(lambda: asyncio.run(main()))
in_child(lambda: asyncio.run(main()))
"""
    names = run(program)
    assert len(names) == len(set(names)) == 6


@pytest.mark.parametrize("store", ["memory://", "sqlite:///agents.db"])
def test_a_runtime_that_was_open_opens_again_in_the_child_with_its_agents(run, store):
    program = f"""
with Runtime(store={store!r}) as runtime:
    runtime.call_sync(runtime.start, echo)
    remote = runtime.remote("echo")
    remote.run_sync("before").unwrap()
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        signal.alarm(60)
    print(remote.run_sync("parent" if pid else "child").unwrap(), echo.state, flush=True)
    assert echo.runtime is runtime
print(echo.state, flush=True)
"""
    assert run(program) == ["child", "running", "stopped", "parent", "running", "stopped"]


def test_a_child_resumes_a_run_that_paused_in_memory_before_the_fork(run):
    program = """
async def asks(ctx):
    return bool(await ctx.ask("Go on?"))
agent = FunctionAgent(asks)
paused, runtime = agent.run_sync("go"), agent.runtime
def child():
    runtime.call_sync(runtime.approve, paused.pending[0].id)
    print(runtime.call_sync(runtime.resume, paused.run_id).output)
in_child(child)
"""
    assert run(program) == ["True"]


def test_children_write_traces_while_their_parent_does(run):
    program = """
traces = TraceStore("traces.db")
provider = traces.tracer_provider()
tracer, stop = provider.get_tracer("test"), threading.Event()
def keep_writing():
    while not stop.wait(0.001):
        tracer.start_span("parent").end()
        traces.force_flush()
(thread := threading.Thread(target=keep_writing, daemon=True)).start()
def child():
    with Runtime(tracer_provider=provider) as runtime:
        runtime.call_sync(runtime.start, echo)
        echo.run_sync("go")
    assert traces.force_flush()
for _ in range(5):
    in_child(child)
stop.set()
thread.join()
print(*(each.status for each in traces.runs()))
"""
    assert run(program) == ["completed"] * 5


def test_a_child_makes_its_own_connection_to_a_model_on_an_inherited_loop(run):
    program = """
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from agentkit_loop import LoopAgent
from agentkit_models import OpenAICompatible

class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        message = {"role": "assistant", "content": str(self.client_address[1])}
        body = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.server_port}/v1"
agent = LoopAgent("a", model=OpenAICompatible("m", base_url=url))
loop = asyncio.new_event_loop()
def print_port():
    print(loop.run_until_complete(agent.run("go")).unwrap())
print_port()
print_port()
in_child(print_port)
"""
    first, second, child = run(program)
    assert first == second != child


def test_beliefs_that_two_children_write_have_different_stamps(run):
    program = """
from agentkit_bdi import Belief
for _ in range(2):
    in_child(lambda: print(Belief(1).stamp))
"""
    assert len(set(run(program))) == 2
