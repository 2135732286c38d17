"""One process of a net on Redis: `python node.py URL LEDGER NAME`."""

import os
import sys

import anyio

from agentkit import FunctionAgent, Runtime, tool
from agentkit_contractnet import Coordinator, Worker

url, ledger, name = sys.argv[1:]


def note(line):
    with open(ledger, "a") as file:
        file.write(line + "\n")


@tool(idempotent=True)
async def square(n: int) -> int:
    await anyio.sleep(0.002)
    return n * n


async def work(task, ctx):
    return await ctx.call_tool("square", task.data)


async def main():
    async with Runtime(store=url, bus=url, lease=2) as runtime:
        if name == "pool":
            agent = Coordinator(
                "pool",
                lease=4,
                attempts=10,
                on_task_assigned=lambda task_id, worker: note(f"{task_id} {worker}"),
            )
        else:
            agent = Worker(
                FunctionAgent(work, name=name, tools=[square]), net="pool", concurrency=4
            )
        await runtime.start(agent)
        print("ready", flush=True)
        await anyio.to_thread.run_sync(sys.stdin.read)
        os._exit(0)  # the test has gone


anyio.run(main)
