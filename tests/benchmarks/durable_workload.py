"""Measure a run of three durable steps in one library, and print the figures as JSON.

Usage: python durable_workload.py VARIANT URL [SERVER_PID]

`durable.py` starts this in a fresh process for each measurement. DBOS has an environment of its
own, so each library is imported only by the variants that use it.
"""

import asyncio
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

SERIAL_RUNS, BURST_SIZE, BURSTS = 150, 100, 3
EXPECTED = 8  # Each of the three steps doubles a number that begins as 1.


def double(number: int) -> int:
    return 2 * number


async def double_async(number: int) -> int:
    return 2 * number


async def run_concurrently(run, count):
    return [await run()] if count == 1 else await asyncio.gather(*(run() for _ in range(count)))


# Each variant yields an async function that makes `count` runs at once and returns their outputs.


@asynccontextmanager
async def agentkit(url, *, use_tools):
    from agentkit import FunctionAgent, Runtime

    async def with_steps(ctx):
        number = 1
        for _ in range(3):
            number = await ctx.step("double", partial(double, number))
        return number

    async def with_tools(ctx):
        number = 1
        for _ in range(3):
            number = await ctx.call_tool("double_async", {"number": number})
        return number

    async def run():
        return (await agent.run("go")).unwrap()

    agent = FunctionAgent(with_tools if use_tools else with_steps, tools=[double_async])
    async with Runtime(store=url) as runtime:
        await runtime.start(agent)
        yield partial(run_concurrently, run)


@asynccontextmanager
async def dbos(url, *, threads):
    """With no threads, the workflow is async. Otherwise it is sync, and a burst uses that many."""
    from dbos import DBOS

    DBOS(
        config={
            "name": "doubling",
            "system_database_url": url,
            "log_level": "ERROR",
            "enable_otlp": False,
        }
    )
    sync_step, async_step = DBOS.step()(double), DBOS.step()(double_async)

    @DBOS.workflow()
    def sync_workflow(number=1):
        for _ in range(3):
            number = sync_step(number)
        return number

    @DBOS.workflow()
    async def async_workflow(number=1):
        for _ in range(3):
            number = await async_step(number)
        return number

    async def run_sync(count):
        return [sync_workflow()] if count == 1 else list(pool.map(sync_workflow, [1] * count))

    DBOS.launch()
    try:
        with ThreadPoolExecutor(threads or 1) as pool:
            yield run_sync if threads else partial(run_concurrently, async_workflow)
    finally:
        DBOS.destroy()


VARIANTS = {
    "steps": partial(agentkit, use_tools=False),
    "tools": partial(agentkit, use_tools=True),
    "dbos-async": partial(dbos, threads=0),
    "dbos-2-threads": partial(dbos, threads=2),
    "dbos-16-threads": partial(dbos, threads=16),
}


def server_cpu_seconds(server_pid):
    """Return the CPU time of a server's children, which do its work. This needs Linux."""
    if server_pid is None:
        return 0
    children = Path(f"/proc/{server_pid}/task/{server_pid}/children").read_text().split()
    ticks = 0
    for pid in server_pid, *children:
        try:
            stat = Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            continue  # It has just ended.
        # These are the user and system times of the process, and of its children that have ended.
        ticks += sum(int(field) for field in stat[stat.rindex(")") :].split()[12:16])
    return ticks / os.sysconf("SC_CLK_TCK")


async def time_runs(run_many, count, repeats, server_pid):
    """Return the milliseconds for each run, when `count` are made at once."""
    cpu, elapsed, server_before = [], [], server_cpu_seconds(server_pid)
    for _ in range(repeats):
        cpu_before, began = time.process_time(), time.perf_counter()
        outputs = await run_many(count)
        elapsed.append(time.perf_counter() - began)
        cpu.append(time.process_time() - cpu_before)
        assert outputs == [EXPECTED] * count, outputs
    seconds = {"client CPU": median(cpu), "elapsed": median(elapsed)}
    if server_pid is not None:
        seconds["server CPU"] = (server_cpu_seconds(server_pid) - server_before) / repeats
    return {name: 1000 * value / count for name, value in seconds.items()}


async def measure(variant, url, server_pid=None):
    async with VARIANTS[variant](url) as run_many:
        await run_many(BURST_SIZE)  # This opens the connections and fills the caches.
        return {
            "One at a time": await time_runs(run_many, 1, SERIAL_RUNS, server_pid),
            f"{BURST_SIZE} at once": await time_runs(run_many, BURST_SIZE, BURSTS, server_pid),
        }


def run_without_event_loop(coroutine):
    """Run a coroutine that never waits. DBOS refuses sync workflows inside an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value
    raise RuntimeError("The coroutine needs an event loop.")


if __name__ == "__main__":
    run = run_without_event_loop if sys.argv[1].endswith("threads") else asyncio.run
    print(json.dumps(run(measure(*sys.argv[1:]))))
