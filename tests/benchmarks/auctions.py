"""How auctions scale with the number of workers: `python -m tests.benchmarks.auctions`.

The coordinator and its workers are in one process, and every worker bids the same. The window is
long, so that each auction hears every bid that it asks for, however busy the process is.
"""

import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import anyio

from agentkit import FunctionAgent, Runtime
from agentkit.plugin import new_id
from agentkit_contractnet import Coordinator, Worker
from tests.redis_server import RedisServer

TASKS = 1500
TASKS_IF_ALL_ARE_ASKED = {1: 500, 10: 500, 100: 100}  # By the number of workers.
NETS = [(1, None), (10, None), (100, None), (10, 8), (100, 8), (500, 8)]
TARGET = 0.7  # The least rate of a large net with max_bidders, as a part of that of 10 workers.


class Measurement(NamedTuple):
    per_second: float
    per_cpu_second: float
    """This leaves out the Redis server, and the time that other programs took."""
    fewest_tasks: int
    most_tasks: int


async def shout(prompt):
    return prompt.upper()


async def measure(url, worker_count, max_bidders):
    count = TASKS if max_bidders else TASKS_IF_ALL_ARE_ASKED[worker_count]
    tasks = [f"task {n}" for n in range(count)]
    pool = Coordinator(f"pool-{new_id()}", bid_window=10, max_bidders=max_bidders)
    workers = [
        Worker(FunctionAgent(shout, name=f"w{n}"), net=pool.name, bid=lambda task: 1, concurrency=4)
        for n in range(worker_count)
    ]
    async with Runtime(store=url, bus=url) as runtime:
        await runtime.start(pool, *workers)
        began, cpu_began = time.perf_counter(), time.process_time()
        async with pool.map(tasks) as results:
            finished = [(result.agent, result.unwrap()) async for result in results]
        seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    assert [output for _, output in finished] == [task.upper() for task in tasks]
    won = Counter(agent for agent, _ in finished)
    shares = [won[worker.id] for worker in workers]
    return Measurement(count / seconds, count / cpu_seconds, min(shares), max(shares))


async def measurements():
    """Yield the place, the number of workers, `max_bidders` and the measurement of each net."""
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as redis:
        for place, url in ("in memory", "memory://"), ("on Redis", redis.url):
            for worker_count, max_bidders in NETS:
                yield (
                    place,
                    worker_count,
                    max_bidders,
                    await measure(url, worker_count, max_bidders),
                )


async def main():
    titles = ["Place", "Workers", "max_bidders", "Tasks a second", "Per CPU second"]
    titles += ["Tasks per worker", f"Against 10 workers (target: {TARGET})"]
    print("| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")
    baselines = {}
    async for place, worker_count, max_bidders, found in measurements():
        if (worker_count, max_bidders) == (10, None):
            baselines[place] = found.per_cpu_second
        rates = f"{found.per_second:.0f} | {found.per_cpu_second:.0f}"
        share = f"{found.fewest_tasks} to {found.most_tasks}"
        verdict = ""
        if max_bidders and worker_count > 10:
            ratio = found.per_cpu_second / baselines[place]
            verdict = f"{ratio:.2f} {'met' if ratio >= TARGET else 'MISSED'}"
        net = f"{place} | {worker_count} | {max_bidders}"
        print(f"| {net} | {rates} | {share} | {verdict} |", flush=True)


if __name__ == "__main__":
    anyio.run(main)
