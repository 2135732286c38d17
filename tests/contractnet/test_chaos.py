"""Three worker processes, a coordinator process and 1,000 tasks on a real Redis."""

import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from agentkit import Message, Runtime

TASKS = 1000
NODE = Path(__file__).with_name("node.py")


@pytest.fixture
def launch(redis_server, tmp_path):
    processes = []

    def launch(name):
        command = [sys.executable, NODE, redis_server.url + "?lease=2", tmp_path / "awards", name]
        processes.append(child := subprocess.Popen(command, stdin=-1, stdout=-1, text=True))
        assert child.stdout.readline() == "ready\n"
        return child

    yield launch
    for child in processes:
        child.kill()
        child.communicate()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_each_task_has_one_result_after_a_worker_the_coordinator_and_redis_are_killed(
    redis_server, launch, tmp_path
):
    (awards := tmp_path / "awards").touch()
    nodes = {name: launch(name) for name in ("pool", "w1", "w2", "w3")}

    async def awarded(count):
        while len(awards.read_text().splitlines()) < count:
            await anyio.sleep(0.02)

    async with Runtime(store=redis_server.url, bus=redis_server.url) as runtime:
        for first in range(0, TASKS, 50):
            batch = {f"task.{n}": {"n": n} for n in range(first, first + 50)}
            await runtime.bus.send("pool", Message("inform", content=batch))
        await awarded(150)
        nodes["w1"].kill()
        await awarded(400)
        nodes["pool"].kill()
        launch("pool")
        await awarded(650)
        redis_server.restart()
        await awarded(TASKS)
        while await runtime.runs(status="running", agent="pool", limit=1):
            await anyio.sleep(0.5)
        runs = await runtime.runs(limit=None)
        outputs = [(await runtime.inspect(f"pool/{n}")).result.output for n in range(TASKS)]

    assert outputs == [n * n for n in range(TASKS)]
    accepted = [run.parent_id for run in runs if run.parent_id and run.status == "completed"]
    assert sorted(accepted) == sorted(f"pool/{n}" for n in range(TASKS))
