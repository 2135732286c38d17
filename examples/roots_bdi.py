"""The race of roots.py against the same workers, with the coordinator written as BDI plans."""

import anyio
from roots import POLYNOMIALS, workers

from agentkit import Runtime
from agentkit_bdi import ABSENT, BDIAgent, Intention

boss = BDIAgent("boss")


@boss.plan("solve")
async def solve(it: Intention) -> dict:
    await it.publish("roots.tasks", {f"task.{name}": task for name, task in POLYNOMIALS.items()})
    await it.wait_until(lambda beliefs: len(beliefs.query("msg.result.")) == len(POLYNOMIALS))
    return {name: it.beliefs[f"msg.result.{name}"] for name in POLYNOMIALS}


@boss.on(topic="roots.claims", performative="inform")
async def arbitrate(it: Intention) -> None:
    """The first claim wins, unless its worker has a task and another has none."""
    worker = it.message.sender
    for key in it.message.content:
        task_id = key.removeprefix(f"claim.{worker}.")
        owners = set(it.beliefs.query("owner.").values())
        if worker in owners and len(owners) < len(crew):
            continue
        if await it.beliefs.compare_and_set(f"owner.{task_id}", ABSENT, worker):
            print(f"{task_id} -> {worker}")
            await it.publish("roots.grants", {f"grant.{task_id}": worker})


async def main() -> None:
    await boss.subscribe("roots.results")
    async with Runtime() as runtime:
        await runtime.start(boss, *crew)
        print((await boss.run("solve")).unwrap())


crew = workers()
anyio.run(main)
