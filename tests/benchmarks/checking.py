"""What `agentkit runs check` costs: `python -m tests.benchmarks.checking`.

The store is filled with copies of one real paused run. The command fails if a target is missed.
"""

import os
import subprocess
import sys
import tempfile

import anyio

from agentkit import Append, Context, FunctionAgent, Runtime, tool
from agentkit._storage._headers import run_key


@tool
async def work(number: int) -> int:
    return number


@FunctionAgent
async def order(ctx: Context) -> None:
    for number in range(10):
        await work.call(ctx, number)
    await ctx.wait_for_signal("delivered")


async def fill(url, count):
    async with Runtime(store=url) as runtime:
        await runtime.start(order)
        await order.run("an order", run_id="original")
        header = (await runtime.store.get(run_key("original"))).value
        journal = await runtime.store.read(run_key("original"))
        for first in range(1, count, 200):
            writes = []
            for run_id in map("copy-{}".format, range(first, min(count, first + 200))):
                writes += runtime._repository.headers.creation(run_id, header)
                writes.append(Append(run_key(run_id), journal))
            await runtime.store.commit(writes)


def measure(count):
    """Return the command's CPU seconds and its peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(fill, url := f"sqlite:///{folder}/agents.db", count)
        command = [sys.executable, "-m", "agentkit", "runs", "check", __file__, "--store", url]
        child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        notes = child.stderr.read()
        _, status, used = os.wait4(child.pid, 0)
    assert (status, f"Checked {count:,} open runs" in notes) == (0, True), notes
    seconds, memory = used.ru_utime + used.ru_stime, used.ru_maxrss / 1024
    print(f"{count:,} paused runs of ten steps: {seconds:.1f} s of CPU, {memory:.0f} MiB at most")
    return seconds, memory


if __name__ == "__main__":
    (_, small), (seconds, large) = measure(1_000), measure(10_000)
    sys.exit(seconds > 60 or large > small * 1.25)
