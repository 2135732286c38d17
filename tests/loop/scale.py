"""The figures of docs/operations/performance.md: `python -m tests.loop.scale`.

Python's own manual is the prose. Sizes that are compared take turns, since CPU time drifts.
"""

import random
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import anyio

from agentkit import ModelResponse, Runtime, Usage
from agentkit.testing import FunctionModel
from agentkit_loop import LoopAgent
from tests.loop.script import add, call

CHANCE = random.Random(0)
PROSE = " ".join(" ".join(topics.values()).split())


def prose(size):
    return PROSE[(at := CHANCE.randrange(len(PROSE) - size)) : at + size]


async def ms(work):
    began = time.process_time()
    outcome = await work
    assert getattr(outcome, "ok", outcome), outcome
    return (time.process_time() - began) * 1000


async def steps():
    def reply(request):
        done = len(request.messages) // 2
        return call("add", a=done, b=1) if done < int(request.messages[0].text) else "done"

    agent = LoopAgent("helper", model=FunctionModel(reply), tools=[add], max_steps=201)
    pairs = [[await ms(agent.run(str(n))) / n for n in (10, 200)] for _ in range(40)]
    short, long = map(median, zip(*pairs, strict=True))
    print(f"a step: {short:.2f} ms in a run of 10, {long:.2f} ms in one of 200")


async def turns(url, window):
    def reply(request):
        return ModelResponse(prose(500), usage=Usage(1, 1))

    async with Runtime(store=url) as runtime:
        agent = LoopAgent("helper", model=FunctionModel(reply), context_window=window)
        await runtime.start(agent)
        for _ in range(4800):
            await agent.run(prose(500), session_id="old")
        pairs = [
            [await ms(agent.run(prose(500), session_id=name)) for name in ("new", "old")]
            for _ in range(200)
        ]
    first, last = map(median, zip(*pairs, strict=True))
    print(f"{url[:6]}, window {window}: {first:.2f} ms a turn at first, {last:.2f} ms by 5,000")


async def facts(url):
    async with Runtime(store=url) as runtime:
        await runtime.start(agent := LoopAgent("helper", model=FunctionModel(lambda _: "ok")))
        await agent.memory.update({f"k{n}": prose(80) for n in range(100_000)}, user_id="u")
        first, *rest = [
            await ms(agent.memory.search(f"class {prose(40)}", user_id="u")) for _ in range(50)
        ]
        turn = median([await ms(agent.run("hi", user_id="u")) for _ in range(50)])
    print(f"100,000 facts: search {first:.0f} ms, then {median(rest):.1f} ms; turn {turn:.1f} ms")


async def main(folder):
    await steps()
    for window in None, 32_000:
        await turns("memory://", window)
        await turns(f"sqlite:///{folder}/{window}.db?synchronous=normal", window)
        print(f"  {Path(folder, f'{window}.db').stat().st_size // 5200:,} bytes a turn")
    await facts(f"sqlite:///{folder}/facts.db?synchronous=normal")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, scratch)
