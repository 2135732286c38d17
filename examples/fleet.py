"""A dispatch fleet: the nearest van that can carry a load gets it.

python examples/fleet.py                  all in one process
python examples/fleet.py URL VAN          one van, on Redis: north, centre or south
python examples/fleet.py URL dispatch     the dispatcher, on Redis
"""

import math
import os
import sys

import anyio

from agentkit import Context, FunctionAgent, Runtime, Task, tool
from agentkit_contractnet import Coordinator, Worker

VANS = {"north": ((0, 8), 300), "centre": ((0, 0), 80), "south": ((0, -8), 900)}  # depot, kg
LOADS = [((1, 7), 40), ((2, 1), 60), ((0, 1), 250), ((-3, 6), 700), ((1, -5), 20), ((0, 0), 2000)]


@tool
async def drive(to: tuple[float, float]) -> str:
    """Take a load somewhere."""
    await anyio.sleep(0.05)
    return f"delivered to {to} by process {os.getpid()}"


async def deliver(task: Task, ctx: Context) -> str:
    return await ctx.call_tool("drive", {"to": task.data["to"]})


def van(name: str) -> Worker:
    depot, capacity = VANS[name]
    return Worker(
        FunctionAgent(deliver, name=name, tools=[drive]),
        net="dispatch",
        can_claim=lambda task: task.data["kg"] <= capacity,
        bid=lambda task: math.dist(depot, task.data["to"]),
        concurrency=2,
    )


async def main(url: str = "memory://", part: str | None = None) -> None:
    async with Runtime(store=url, bus=url) as runtime:
        await runtime.start(*(van(name) for name in VANS if part in (None, name)))
        if part in VANS:
            print(f"{part} is ready", flush=True)
            await anyio.sleep_forever()
        await runtime.start(dispatch := Coordinator("dispatch", bid_window=1))
        tasks = [Task(f"{kg} kg", data={"to": to, "kg": kg}) for to, kg in LOADS]
        async with dispatch.map(tasks) as results:
            for task in tasks:
                result = await anext(results)
                print(f"{task.prompt:>8}  {result.agent:9} {result.error or result.output}")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[2:] not in [[part] for part in (*VANS, "dispatch")]:
        sys.exit(__doc__)
    anyio.run(main, *sys.argv[1:])
