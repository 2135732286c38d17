"""What recorded events cost: `python -m tests.benchmarks.events [sqlite | redis] [--before PATH]`.

With `--before`, it also compares runs that use no conversation feature with those of the checkout
at PATH. The command fails if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import anyio

from agentkit import FunctionAgent, ModelRequest, ModelResponse, Put, Runtime
from tests.benchmarks.waiting import in_new_process, missed, report
from tests.redis_server import RedisServer

DELTAS = 1000
WATCHERS = 1000
IDLE_SECONDS = 15
NOISE = 1.03  # Two measurements of the same code differ by this much.


class Clock:
    """A model whose every delta is the time at which it was written."""

    async def stream(self, request, on_text):
        for _ in range(DELTAS):
            await anyio.sleep(0.01)
            on_text(f"{time.time()} ")
        return ModelResponse("done")


class CountingStore:
    def __init__(self, store):
        self.store, self.commit_times = store, []

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def commit(self, writes):
        if any(write.key.startswith("events/") for write in writes):
            self.commit_times.append(time.time())
        return await self.store.commit(writes)


async def speak(ctx):
    await ctx.wait_for_signal("watching")
    return (await ctx.call_model(Clock(), ModelRequest())).text


async def record(url):
    """Return the commits a second while the answer streams, without those that end the run."""
    store = CountingStore(Runtime().open_store(url))
    async with Runtime(store=store) as runtime:
        await runtime.start(agent := FunctionAgent(speak))
        await runtime.submit(agent, "go", run_id="speech", record_events=True).result()
        store.commit_times.clear()
        (await runtime.wait("speech")).unwrap()
    await store.aclose()
    times = store.commit_times[:-2]
    return (len(times) - 1) / (times[-1] - times[0])


async def serve_child(url):
    async with Runtime(store=url, bus=url) as runtime:
        await runtime.start(FunctionAgent(speak))
        await runtime.store.commit([Put("benchmark/serving", True)])
        while not await runtime.runs(agent="boss", status="completed"):
            await anyio.sleep(1)


async def call_child(url):
    async def boss(ctx):
        return await ctx.delegate(ctx.runtime.remote("speak"), "go")

    async with Runtime(store=url, bus=url) as runtime:
        while not await runtime.store.get("benchmark/serving"):
            await anyio.sleep(0.1)
        await runtime.start(agent := FunctionAgent(boss))
        await runtime.submit(agent, "go", run_id="call", record_events=True).result()
        (await runtime.wait("call")).unwrap()


async def watch(url, run_id):
    """Return how long each delta took from the model to this process."""
    delays = []
    async with Runtime(store=url) as runtime:
        while not await runtime.runs(status="paused", roots_only=True):
            await anyio.sleep(0.1)
        async with runtime.watch(run_id) as events:
            await runtime.signal(run_id, "watching")
            async for event in events:
                if event.type == "text":
                    delays += [time.time() - float(written) for written in event.text.split()]
    assert len(delays) == DELTAS
    return sorted(delays)


async def idle(url):
    """Return the share of a core that the watchers of as many paused runs use."""

    async def follow(run_id, *, task_status):
        async with runtime.watch(run_id) as events:
            async for event in events:
                if event.type == "paused":
                    task_status.started()

    async with Runtime(store=url) as runtime, anyio.create_task_group() as tasks:
        agent = FunctionAgent(speak)
        for _ in range(WATCHERS):
            handle = await runtime.submit(agent, "go", record_events=True)
            await tasks.start(follow, handle.run_id)
        shares = []
        for _ in range(3):
            began = time.process_time()
            await anyio.sleep(IDLE_SECONDS)
            shares.append((time.process_time() - began) / IDLE_SECONDS)
        tasks.cancel_scope.cancel()
    return shares


def describe(delays):
    median, high, worst = (1000 * delays[int(share * (DELTAS - 1))] for share in (0.5, 0.99, 1))
    return f"{median:.0f} ms (median), {high:.0f} (99%) and {worst:.0f} (worst)"


def measure_child(url):
    """The child, its caller and the watcher are three processes."""
    others = [in_new_process(serve_child, url), in_new_process(call_child, url)]
    delays = in_new_process(watch, url, "call").result()
    for process in others:
        process.result()
    print(f"redis: a child run's delta reaches a third process in {describe(delays)}")


def measure(name, url):
    rate, watching = in_new_process(record, url), in_new_process(watch, url, "speech")
    delays = watching.result()
    report(f"{name}: {rate.result():.2f} commits a second", is_met=rate.result() <= 5)
    report(
        f"{name}: a delta reaches another process in {describe(delays)}",
        is_met=delays[-1] <= 0.25,
    )
    shares = in_new_process(idle, url).result()
    report(
        f"{name}: {WATCHERS:,} idle watchers use {statistics.mean(shares):.2%} of a core "
        f"({', '.join(f'{share:.2%}' for share in shares)})",
        is_met=statistics.mean(shares) <= 0.02,
    )


PLAIN_RUNS = """
import asyncio, time
from agentkit import ToolCall
from agentkit.testing import FunctionModel
from agentkit_loop import LoopAgent

async def add(a: int, b: int) -> int:
    return a + b

def reply(request):
    return "3" if request.messages[-1].role == "tool" else ToolCall("c", "add", '{"a": 1, "b": 2}')

async def main():
    agent, times = LoopAgent("plain", model=FunctionModel(reply), tools=[add]), []
    for _ in range(40):
        began = time.process_time()
        for _ in range(50):
            assert (await agent.run("go")).output == "3"
        times.append((time.process_time() - began) / 50)
    print(min(times))

asyncio.run(main())
"""


def plain_run_time(checkout):
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'plugins'}"}
    command = [sys.executable, "-c", PLAIN_RUNS]
    return float(subprocess.check_output(command, cwd=checkout, env=environment))


def compare_plain_runs(before):
    pairs = [(plain_run_time(before), plain_run_time(Path.cwd())) for _ in range(7)]
    old, new = (1e6 * min(times) for times in zip(*pairs, strict=True))
    report(
        f"a plain tool loop takes {new:.0f} µs, and took {old:.0f}: a ratio of {new / old:.2f}",
        is_met=new / old <= NOISE,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", help="sqlite, redis or none; by default both")
    parser.add_argument("--before", type=Path)
    options = parser.parse_args()
    if options.before:
        compare_plain_runs(options.before.resolve())
    for name in options.stores or ("sqlite", "redis"):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if name == "sqlite":
                measure(name, f"sqlite:///{folder}/agents.db")
            elif name == "redis":
                url = stack.enter_context(RedisServer(folder)).url
                measure_child(f"{url}?prefix=child")
                measure(name, url)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
