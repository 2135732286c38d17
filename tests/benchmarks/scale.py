"""Each structure at a tenth of its size and at its size: `nox -s scale -- [ROW ...]`.

Every measurement has a process of its own. Time is CPU, with the cycle collector's part of it in
brackets, and memory is the growth of the peak. The last column is how much more CPU each item
takes at the larger size, without the collector, so 1 is linear. Set ROUNDS to change how many
attempts are made.
"""

import gc
import os
import random
import resource
import subprocess
import sys
import time

import anyio

from agentkit import BaseAgent, Capability, FunctionAgent, ModelResponse, Runtime, ToolCall, Usage
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator, SemanticRouter
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent
from tests.benchmarks import scale_features

WORDS = [f"word{n}" for n in range(5000)]
DICE = random.Random(0)
ROUNDS = int(os.environ.get("ROUNDS", 3))


def words(count):
    return " ".join(DICE.choices(WORDS, k=count))


async def echo(prompt):
    return prompt


def looping(delay=0):
    async def reply(request):
        await anyio.sleep(delay) if delay else None
        last = request.messages[-1]
        return last.text if last.role == "tool" else ToolCall("1", "echo", '{"prompt": "done"}')

    return LoopAgent("helper", model=FunctionModel(reply), tools=[echo])


async def idle_agents(runtime, count):
    await runtime.start(*(BDIAgent(f"agent{n}", beliefs={"n": n}) for n in range(count)))
    before = time.process_time()
    await anyio.sleep(1)
    assert time.process_time() - before < 0.01, "idle agents use the CPU"


async def concurrent_runs(runtime, count):
    await runtime.start(agent := looping(0.05))

    async def one():
        assert (await agent.run("go")).output == "done"

    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(one)


async def runs_in_turn(runtime, count):
    await runtime.start(agent := looping())
    for _ in range(count):
        assert (await agent.run("go")).output == "done"


async def beliefs(runtime, count):
    await runtime.start(agent := BDIAgent("ops"))
    for n in range(count):
        await agent.beliefs.set(f"room.{n % 1000}.{n}", n)
        if not n % 1000:
            assert agent.beliefs.query(f"room.0.{n}")


async def memories(runtime, count):
    await runtime.start(agent := looping())
    await agent.memory.update({f"key{n}": words(10) for n in range(count)}, user_id="u")
    for n in range(0, count, count // 100):
        assert (await agent.memory.search(f"key{n}", user_id="u"))[0].key == f"key{n}"


async def episodes(runtime, count):
    """Each task also leaves two entries on one board."""
    agent = FunctionAgent(echo, capabilities=[Capability("refund", examples=["refund order A7"])])
    desk = Orchestrator("desk", agents=[agent], embedder="lexical", max_episodes=count, examples=0)
    await runtime.start(desk)
    for n in range(count):
        (await desk.run(f"refund order A{n}", session_id="one")).unwrap()
    assert await desk.experience().episodes("A7")
    assert len(await desk.board("one").read(kind="result")) == count


async def queued_tasks(runtime, count):
    crew = [Worker(FunctionAgent(echo, name=f"w{n}"), net="pool") for n in range(10)]
    await runtime.start(pool := Coordinator("pool"), *crew)
    async with pool.map(map(str, range(count)), limit=count) as results:
        assert [r.output async for r in results] == [*map(str, range(count))]


async def routes(runtime, count):
    examples = {f"agent{n}": [words(6) for _ in range(10)] for n in range(count)}
    agents = [BaseAgent(n, capabilities=[Capability(n, examples=e)]) for n, e in examples.items()]
    router = SemanticRouter(agents, "lexical")
    for name in list(examples)[:100]:
        assert (await router.route(examples[name][0])).agent == name


async def session_turns(runtime, count):
    async def reply(request):
        return ModelResponse(words(50), usage=Usage(1, 1))

    await runtime.start(agent := LoopAgent("helper", model=FunctionModel(reply)))
    for _ in range(count):
        (await agent.run(words(50), session_id="one")).unwrap()


SIZES = {
    idle_agents: 10_000,
    concurrent_runs: 10_000,
    runs_in_turn: 100_000,
    beliefs: 100_000,
    memories: 100_000,
    episodes: 100_000,
    queued_tasks: 10_000,
    routes: 2000,
    session_turns: 5000,
    **scale_features.SIZES,
}


async def measure(work, count):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def collection(phase, _):
        nonlocal collecting
        collecting += time.process_time() * (1 if phase == "stop" else -1)

    async with Runtime() as warm_up:
        await work(warm_up, min(count, 100))
    gc.collect()
    gc.callbacks.append(collection)
    collecting = 0
    async with Runtime() as runtime:
        memory, began = peak(), time.process_time()
        await work(runtime, count)
        print(time.process_time() - began, collecting, peak() - memory)


def fastest(name, count):
    """Return the figures of the fastest attempt, since a busy machine only ever adds time."""
    command = [sys.executable, "-m", __spec__.name, name, str(count)]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # idle BLAS threads spin, which counts as CPU
    outputs = (subprocess.check_output(command, env=env) for _ in range(ROUNDS))
    return min([*map(float, output.split())] for output in outputs)


def print_row(name, size):
    cells, cpu_per_item = [name.replace("_", " ")], []
    for count in size // 10, size:
        cpu, collecting, memory = fastest(name, count)
        cells += [f"{count:,}", f"{cpu:.2f} ({collecting:.2f})", f"{memory:.0f}"]
        cpu_per_item.append((cpu - collecting) / count)
    print(f"| {' | '.join(cells)} | {cpu_per_item[1] / cpu_per_item[0]:.1f} |", flush=True)


if __name__ == "__main__":
    rows = {work.__name__: work for work in SIZES}
    if sys.argv[-1].isdigit():
        anyio.run(measure, rows[sys.argv[1]], int(sys.argv[2]))
        sys.exit()
    print("| Work | Count | CPU s | MiB | Count | CPU s | MiB | Growth |\n" + "|---" * 8 + "|")
    for name in sys.argv[1:] or rows:
        print_row(name, SIZES[rows[name]])
