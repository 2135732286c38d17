"""A user's program, which must pass `mypy --strict` and run."""

from dataclasses import dataclass
from typing import assert_type

import anyio
from pydantic import BaseModel

from agentkit import BaseAgent, Budget, Context, Result, Runtime, Task, tool
from agentkit.testing import ScriptedModel
from agentkit_bdi import BDIAgent, Intention
from agentkit_blackboard import Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent


class Invoice(BaseModel):
    cents: int


@dataclass
class Deps:
    rate: int


@tool(idempotent=True)
async def price(hours: int, ctx: Context[Deps]) -> int:
    return hours * assert_type(ctx.deps.rate, int)


class Biller(BaseAgent[Invoice]):
    async def handle(self, task: Task, ctx: Context[Deps]) -> Invoice:
        return Invoice(cents=await ctx.call_tool(price, {"hours": 2}))


biller = Biller("biller", tools=[price])
ops = BDIAgent("ops", beliefs={"open": True})


@ops.plan("bill", when=lambda beliefs, goal: beliefs.get("open"), examples=["bill the client"])
async def bill(it: Intention) -> Invoice:
    return assert_type((await it.ctx.delegate(biller, "bill")).unwrap(), Invoice)


async def main() -> None:
    reader = LoopAgent("reader", model=ScriptedModel(['{"cents": 5}']), output_type=Invoice)
    assert assert_type((await reader.run("read")).output, Invoice).cents == 5
    talker = LoopAgent("talker", model=ScriptedModel(["hi", "[1]"]))
    assert assert_type((await talker.run("hello")).output, str) == "hi"
    assert assert_type((await talker.run(Task("n", output_type=list[int]))).output, list[int])

    pool = Coordinator("pool")
    desk = Orchestrator("desk", agents=[pool], embedder="lexical")
    async with Runtime(deps=Deps(rate=50)) as runtime:
        await runtime.start(pool, Worker(ops, net="pool", bid=lambda task: 1.5), desk)
        task = Task("bill the client", output_type=Invoice)
        result = await desk.run(task, budget=Budget(tokens=100))
        assert assert_type(result, Result[Invoice]).unwrap() == Invoice(cents=100)


anyio.run(main)
