"""The work that every library is given, and how it is timed.

This uses only the standard library, because each peer runs it in an environment of its own. A
library takes part through a module whose async functions each measure one workload and return
its figures. Every workload checks its answers.
"""

import asyncio
import gc
import itertools
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

BATCHES = 7
MODEL_DELAY = 0.05  # seconds, in the workloads with concurrent runs
CONCURRENT_RUNS = 1000
TURNS = 200
SUBSCRIBERS, PUBLICATIONS = 100, 10
GOALS_IN_TREE, WRITES_IN_TREE, TREES = 7, 4, 300
UNRELATED_PLANS = 10, 1000


def main(*measurements):
    """Make the measurement that the command line names, and print its figures as JSON."""
    by_name = {measurement.__name__: measurement for measurement in measurements}
    if len(sys.argv) != 2 or sys.argv[1] not in by_name:
        sys.exit(f"Name one of these measurements: {', '.join(by_name)}.")
    print(json.dumps(asyncio.run(by_name[sys.argv[1]]())))


async def cpu_seconds(work, *, batch_size):
    """Return the CPU time of one `await work()`, as the median of some batches.

    One more call comes first, to warm up. The cycle collector stays on.
    """
    await work()
    batches = []
    for _ in range(BATCHES):
        began = time.process_time()
        for _ in range(batch_size):
            await work()
        batches.append(time.process_time() - began)
    return median(batches) / batch_size


def calls_made(batch_size):
    """Return how many times `cpu_seconds` calls its work."""
    return 1 + BATCHES * batch_size


def peak_mib():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


# The tool loop. The prompt is a number, and the model counts down from it with one tool call for
# each step. Each workload takes an async function that runs an agent and returns its answer.

ANSWER = "lift-off"
LOOP_BATCH = 50


async def subtract(number: int, amount: int) -> int:
    """Subtract an amount from a number."""
    return number - amount


class Countdown(NamedTuple):
    """A call of `subtract`, with its arguments as the JSON text that a provider would send."""

    id: str
    arguments: str
    name: str = "subtract"


async def next_call(last_message, delay=0):
    """Return the call that the model makes after a message, or None if it gives `ANSWER`."""
    if delay:
        await asyncio.sleep(delay)
    if (number := int(last_message)) == 0:
        return None
    return Countdown(f"call_{next(_call_numbers)}", f'{{"number": {number}, "amount": 1}}')


_call_numbers = itertools.count()


async def count_down(run, steps=1):
    answer = await run(str(steps))
    assert answer == ANSWER, answer


async def tool_loop(run):
    """Time a run of two model calls and one tool call."""
    return {"cpu_us": 1e6 * await cpu_seconds(lambda: count_down(run), batch_size=LOOP_BATCH)}


async def concurrent_runs(run):
    """Time many such runs at once. The model should take `MODEL_DELAY` to reply."""
    await count_down(run)
    idle_mib, bursts = peak_mib(), []
    for _ in range(3):
        gc.collect()
        began = time.process_time()
        await asyncio.gather(*(count_down(run) for _ in range(CONCURRENT_RUNS)))
        bursts.append(time.process_time() - began)
    return {"cpu_s": median(bursts), "added_mib": peak_mib() - idle_mib}


async def journaled_runs(open_agent):
    """Time such a run in a new session on SQLite, and measure the file of one long session.

    `open_agent(path)` is an async context manager, which yields `run(prompt, session_id)`.
    """

    async def take_turns(path, session_ids):
        times = []
        async with open_agent(path) as run:
            for session_id in session_ids:
                began = time.process_time()
                assert await run("1", session_id) == ANSWER
                times.append(time.process_time() - began)
        return median(times)

    with tempfile.TemporaryDirectory() as folder:
        seconds = await take_turns(Path(folder, "short.db"), [f"s{n}" for n in range(TURNS)])
        await take_turns(Path(folder, "long.db"), ["s"] * TURNS)
        size = sum(file.stat().st_size for file in Path(folder).glob("long.db*"))
    return {"cpu_ms": 1000 * seconds, "kilobytes": size / 1000}


# Messages


async def round_trips(increment):
    """Time `increment(number)`, which asks another agent for the next number."""

    async def trip():
        assert await increment(1) == 2

    return {"per_second": 1 / await cpu_seconds(trip, batch_size=1000)}


async def deliveries(publish, received):
    """Time `publish(numbers)`, which returns when all subscribers have added them to `received`."""

    async def burst():
        received.clear()
        await publish(range(PUBLICATIONS))
        assert len(received) == PUBLICATIONS * SUBSCRIBERS

    return {"per_second": PUBLICATIONS * SUBSCRIBERS / await cpu_seconds(burst, batch_size=5)}


# Goals. A `job` has two `part` goals, each of which has two `tick` goals. The plan for a tick has
# a condition that reads the belief `total`, and adds one to that belief.


async def goals_per_second(achieve, read_total, *, trees_in_call):
    """Time `achieve()`, which achieves that many jobs."""
    before, batch_size = read_total(), TREES // trees_in_call
    seconds = await cpu_seconds(achieve, batch_size=batch_size)
    assert read_total() - before == calls_made(batch_size) * trees_in_call * WRITES_IN_TREE
    return GOALS_IN_TREE * trees_in_call / seconds
