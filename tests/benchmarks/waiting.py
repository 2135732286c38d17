"""What waiting costs: `python -m tests.benchmarks.waiting [sqlite | redis] [ROW ...]`.

The rows are `paused` (idling, listing and waking), `burst` and `backlog`. The command fails if a
target is missed. To save time, the large store is filled with copies of one real paused run.
"""

import random
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from multiprocessing import get_context
from pathlib import Path

import anyio

from agentkit import Append, FunctionAgent, Queue, Runtime
from agentkit._storage._headers import run_key
from agentkit.testing import FakeClock
from tests.redis_server import RedisServer

IDLE_SECONDS = 15
WAKE_UPS = 200
STARTS = 200
PAGES = {
    "no filter": {},
    "a status": {"status": "paused"},
    "a tenant and a user": {"tenant_id": "tenant-1", "user_id": "user-1"},
    "a later page": {"after": "copy-500"},
}
missed = []


def report(line, *, is_met=True):
    print(line if is_met else f"{line}  MISSED", flush=True)
    if not is_met:
        missed.append(line)


async def wait(prompt, ctx):
    """Wait for a signal or until a moment, and return how many seconds late that ended."""
    if prompt == "signal":
        due_at = await ctx.wait_for_signal("go", timeout=timedelta(days=3))
    else:
        await ctx.sleep(datetime.fromtimestamp(due_at := float(prompt), UTC))
    return time.time() - due_at


def in_new_process(function, *arguments):
    """Return a future for the result of an async function, which gets an interpreter of its own."""
    pool = ProcessPoolExecutor(1, mp_context=get_context("spawn"))
    future = pool.submit(anyio.run, function, *arguments)
    pool.shutdown(wait=False)
    return future


async def add_paused_runs(url, numbers):
    async with Runtime(store=url) as runtime:
        await runtime.start(agent := FunctionAgent(wait))
        await agent.run("signal", run_id="original")
        header = (await runtime.store.get(run_key("original"))).value
        journal = await runtime.store.read(run_key("original"))
        writes = []
        for number in numbers:
            owner = {"tenant_id": f"tenant-{number % 5}", "user_id": f"user-{number % 10}"}
            terms = header["terms"] | owner | {"session_id": f"session-{number}"}
            copy = header | {"terms": terms, "started": header["started"] + number / 1000}
            writes += runtime._repository.headers.creation(f"copy-{number}", copy)
            writes.append(Append(run_key(f"copy-{number}"), journal))
            if len(writes) > 4000 or number == numbers[-1]:
                await runtime.store.commit(writes)
                writes = []


async def idle(url):
    """Return the share of a core that an idle server uses, and its resident memory in MiB."""
    async with Runtime(store=url, auto_recover=True) as runtime:
        await runtime.start(FunctionAgent(wait))
        await anyio.sleep(1)
        cpu = time.process_time()
        await anyio.sleep(IDLE_SECONDS)
        share = (time.process_time() - cpu) / IDLE_SECONDS
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return share, pages * resource.getpagesize() / 2**20


async def page_times(small_url, large_url):
    """Return the median time of each page in each store. The two stores take turns."""
    async with Runtime(store=small_url) as small, Runtime(store=large_url) as large:
        medians = {}
        for name, filters in PAGES.items():
            times = {small: [], large: []}
            for runtime in [small, large] * 21:
                began = time.perf_counter()
                assert len(await runtime.runs(limit=50, **filters)) == 50
                times[runtime].append(time.perf_counter() - began)
            medians[name] = [statistics.median(each) for each in times.values()]
        return medians


async def serve(url):
    async with Runtime(store=url) as runtime:
        await runtime.start(agent := FunctionAgent(wait))
        await agent.run("signal", run_id="server")
        await runtime.wait("server")


async def wake_up_delays(url):
    """Pause runs in this process, and return how late another process resumed each of them."""
    dice, moments = random.Random(0), {}
    async with Runtime(store=url, max_inline_sleep=0) as runtime:
        await runtime.start(agent := FunctionAgent(wait))
        for number in range(WAKE_UPS):
            await agent.run("signal", run_id=f"signal-{number}")
        first = time.time() + 15
        for number in range(WAKE_UPS):
            moments[f"timer-{number}"] = moment = first + dice.uniform(0, 10)
            await agent.run(str(moment), run_id=f"timer-{number}")
    server = in_new_process(serve, url)
    async with Runtime(store=url) as runtime:
        while not await runtime.store.get(run_key("server")):
            await anyio.sleep(0.1)
        assert time.time() < first, "The machine is too slow to set up the timers in time."
        await anyio.sleep(first - time.time())
        for number in range(WAKE_UPS):
            await anyio.sleep(dice.uniform(0, 0.1))
            await runtime.signal(f"signal-{number}", "go", time.time())
        delays = {
            kind: [(await runtime.wait(f"{kind}-{n}")).unwrap() for n in range(WAKE_UPS)]
            for kind in ("timer", "signal")
        }
        await runtime.signal("server", "go", time.time())
    server.result()
    return delays


def paused(new_store):
    small, large = new_store(), new_store()
    anyio.run(add_paused_runs, small, range(1000))
    anyio.run(add_paused_runs, large, range(100_000))
    futures = [in_new_process(idle, url) for url in (small, large)]
    (few_cpu, few_mib), (cpu, mib) = (future.result() for future in futures)
    report(f"idle with 1,000 paused runs: {few_cpu:.2%} of a core, {few_mib:.1f} MiB")
    report(
        f"idle with 100,000 paused runs: {cpu:.2%} of a core, {mib:.1f} MiB",
        is_met=cpu <= 0.01 and mib <= few_mib + 2,
    )
    for name, (few, many) in anyio.run(page_times, small, large).items():
        report(
            f"page of 50, {name}: {few * 1e3:.1f} ms among 1,000, {many * 1e3:.1f} among 100,000",
            is_met=many <= 2 * few,
        )
    for kind, delays in anyio.run(wake_up_delays, large).items():
        cuts = statistics.quantiles(delays, n=100, method="inclusive")
        report(f"{kind}: median {cuts[49]:.3f} s late, p99 {cuts[98]:.3f} s", is_met=cuts[98] <= 1)


async def wake_together(url, count):
    """Return the CPU and wall time for `count` due timers, and the most runs in progress."""
    in_progress, most, finished, all_finished = 0, 0, 0, anyio.Event()

    async def nap(prompt, ctx):
        nonlocal in_progress, most, finished
        await ctx.sleep(due_at)
        in_progress += 1
        most = max(most, in_progress)
        await anyio.sleep(0.05)  # This stands for a call to another service.
        in_progress, finished = in_progress - 1, finished + 1
        if finished == count:
            all_finished.set()

    async def begin(numbers):
        for _ in numbers:
            assert (await agent.run("nap")).status == "paused"

    with FakeClock() as clock:
        due_at, numbers = clock.now() + timedelta(days=1), iter(range(count))
        async with Runtime(store=url) as runtime:
            await runtime.start(agent := FunctionAgent(nap))
            async with anyio.create_task_group() as tasks:
                for _ in range(50):
                    tasks.start_soon(begin, numbers)
            await runtime.idle()
            cpu, began = time.process_time(), time.perf_counter()
            await clock.advance(timedelta(days=1), wait=False)
            await all_finished.wait()
            await runtime.idle()
            times = time.process_time() - cpu, time.perf_counter() - began
            assert len(await runtime.runs(status="completed", limit=None)) == count
    return *times, most


def burst(new_store):
    cpu_per_run = []
    for count in (1000, 10_000):
        cpu, wall, most = in_new_process(wake_together, new_store(), count).result()
        cpu_per_run.append(cpu / count)
        report(
            f"{count:,} timers at once: {cpu:.1f} s of CPU, {wall:.1f} s, {most} in progress",
            is_met=most <= 100 and cpu_per_run[-1] <= 1.5 * cpu_per_run[0],
        )


async def start_from_backlog(url, count):
    """Return the CPU time for each of the last submissions, and for each of the first runs."""
    queue, gate, enough, finished = Queue("work", concurrency=5), anyio.Event(), anyio.Event(), 0

    async def work(prompt):
        nonlocal finished
        await gate.wait()
        if (finished := finished + 1) == STARTS:
            enough.set()

    async def submit(numbers):
        for _ in numbers:
            await runtime.submit(agent, "work", queue=queue, stream=False)

    async with Runtime(store=url) as runtime:
        await runtime.start(agent := FunctionAgent(work, timeout=3600))
        numbers = iter(range(count))
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(submit, numbers)
        before = time.process_time()
        await submit(range(STARTS))
        submitted = time.process_time()
        gate.set()
        await enough.wait()
        return (submitted - before) / STARTS, (time.process_time() - submitted) / STARTS


def backlog(new_store):
    few, many = (in_new_process(start_from_backlog, new_store(), n).result() for n in (100, 10_000))
    for what, small, large in zip(("submitting", "starting"), few, many, strict=True):
        report(
            f"{what} a run: {small * 1e3:.2f} ms of CPU with a backlog of 100, "
            f"{large * 1e3:.2f} with 10,000",
            is_met=large <= 1.5 * small,
        )


def main(*arguments):
    rows = [row for row in (paused, burst, backlog) if row.__name__ in arguments]
    for kind in [kind for kind in ("sqlite", "redis") if kind in arguments] or ["sqlite", "redis"]:
        print(f"On {kind}:", flush=True)
        for row in rows or (paused, burst, backlog):
            with ExitStack() as stack:

                def new_store(kind=kind, stack=stack):
                    folder = stack.enter_context(tempfile.TemporaryDirectory())
                    if kind == "redis":
                        return stack.enter_context(RedisServer(folder)).url
                    return f"sqlite:///{folder}/agents.db"

                row(new_store)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main(*sys.argv[1:])
