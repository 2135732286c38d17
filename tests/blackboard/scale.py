"""The cost of a task as memory and the board grow: `python tests/blackboard/scale.py [STORE]`.

Every task runs in one session of one user, and leaves an episode and two entries. Times are CPU.
"""

import sys
import time

import anyio

from agentkit import Capability, FunctionAgent, Runtime
from agentkit_blackboard import Orchestrator

SIZES = (1000, 10_000, 100_000)


async def refund(prompt):
    return "refunded"


async def timed(work):
    began = time.process_time()
    await work
    return 1000 * (time.process_time() - began)


async def main(store):
    agent = FunctionAgent(refund, capabilities=[Capability("refund", examples=["refund order A7"])])
    desk = Orchestrator("desk", agents=[agent], embedder="lexical", max_episodes=SIZES[-1])

    async def tasks(numbers):
        for n in numbers:
            (await desk.run(f"refund order A{n}", session_id="s")).unwrap()

    print("   tasks       task   remember      index       read (ms for each)")
    async with Runtime(store=store) as runtime:
        await runtime.start(desk)
        for done, size in zip((0, *SIZES), SIZES, strict=False):
            desk.examples = 0  # which is quicker, and leaves the new episodes to be indexed at once
            await tasks(range(done, size - 500))
            indexing = await timed(desk.experience().episodes("A7")) / (size - 500 - done)
            facts = [f"order A{n} went to depot {n % 97}" for n in range(done, size)]
            a_fact = await timed(desk.experience().note(*facts)) / len(facts)
            await desk.experience().notes("A7")
            desk.examples = 3
            a_task = await timed(tasks(range(size - 500, size))) / 500
            reading = await timed(desk.board("s").read(kind="result")) / (2 * size)
            print(f"{size:8}", *(f"{ms:10.3f}" for ms in (a_task, a_fact, indexing, reading)))


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else "memory://")
