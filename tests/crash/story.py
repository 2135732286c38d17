"""A run that crosses all four designs, a process that dies in it, and the audit afterwards.

Every effect is a line in a ledger file, and returns a receipt. A receipt that was in the store at
the moment of death is a completed call. An effect with no stored receipt was interrupted.
"""

import json
import multiprocessing
import os
import signal
from collections import Counter
from contextlib import asynccontextmanager

import anyio

from agentkit import ModelResponse, Runtime, ToolCall, Usage, tool
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent

TASK = "ship the order"
ONCE = ["charge", "box", "label", "audit", "notify"]  # not idempotent
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [__name__, "numpy", "pytest", "redis.asyncio", "agentkit_blackboard._routing._index"]
)


def url_of(folder):
    return f"sqlite:///{folder}/agents.db?synchronous=normal"


def ledger_of(folder):
    path = folder / "ledger"
    return Counter(path.read_text().split()) if path.exists() else Counter()


@asynccontextmanager
async def company(folder, store, **options):
    async def effect(name):
        await anyio.sleep(0.002)
        with (folder / "ledger").open("a") as ledger:
            ledger.write(name + "\n")
        await anyio.sleep(0.002)
        return f"receipt-{name}."

    @tool(approval=lambda arguments, ctx: arguments["what"] == "label")
    async def act(what: str) -> str:
        return await effect(what)

    @tool(idempotent=True)
    async def look(what: str) -> str:
        return await effect(what)

    async def reply(request):
        done = [message.content for message in request.messages if message.role == "tool"]
        if done:
            return ModelResponse(await effect("answer") + " ".join(done), usage=Usage(90, 10))
        batch = [("act", "box"), ("act", "label"), ("look", "stock")]
        calls = [ToolCall(what, name, json.dumps({"what": what})) for name, what in batch]
        return ModelResponse(await effect("think"), tool_calls=calls, usage=Usage(90, 10))

    packer = LoopAgent("packer", model=FunctionModel(reply), tools=[act, look])
    ops = BDIAgent("ops", beliefs={"orders": 0}, tools=[act])
    ops.rule(lambda b: b["orders"] > 0, name="audit")(lambda it: it.achieve("do", what="audit"))
    ops.plan("do", name="do")(lambda it: it.ctx.call_tool("act", it.goal.params))

    @ops.plan("ship", when=lambda beliefs, goal: beliefs["orders"] == 0, examples=[TASK])
    async def ship(it):
        await it.beliefs.set("orders", it.beliefs.get("orders") + 1)
        charged = await it.achieve("do", what="charge")
        it.spawn("do", what="notify")
        return charged + (await it.ctx.delegate(packer, "pack it")).unwrap()

    pool = Coordinator("pool", bid_window=30)
    desk = Orchestrator("desk", agents=[pool], embedder="lexical")
    async with Runtime(store=store, **options) as runtime:
        await runtime.start(ops, pool, Worker(ops, net="pool"), packer, desk)
        yield runtime, desk, ops, packer


async def finish(runtime, desk, folder):
    """Go on until nothing is open, as an operator with the ledger would. It returns the doubts."""
    doubts = []
    while True:
        await runtime.recover()
        result = await desk.run(TASK, run_id="order", user_id="sam", session_id="chat")
        await runtime.idle()
        if not (items := await runtime.pending()) and result.status != "paused":
            return result, doubts
        for item in items:
            what = item.arguments["what"]
            doubts += [what] if item.kind == "in_doubt" else []
            if item.kind == "in_doubt" and what in ledger_of(folder):
                await runtime.resolve(item.id, f"receipt-{what}.")
            else:
                await runtime.approve(item.id, by="the operator")


class Doomed:
    """A real store, whose process is killed at its `boundary`: two for every commit."""

    def __init__(self, store, boundary):
        self.store, self.boundary, self.passed = store, boundary, 0

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def commit(self, writes):
        if all(write.key.startswith(("alive/", "lease/")) for write in writes):
            return await self.store.commit(writes)
        self.cross()
        revision = await self.store.commit(writes)
        self.cross()
        return revision

    def cross(self):
        self.passed += 1
        if self.passed == self.boundary:
            os.kill(os.getpid(), signal.SIGKILL)


def victim(folder, boundary=None, ready=None):
    async def main():
        store = Doomed(Runtime().open_store(url_of(folder)), boundary)
        async with company(folder, store, lease=0.15) as (runtime, desk, _, _):
            if ready is not None:
                ready.send(True)
            await finish(runtime, desk, folder)

    anyio.run(main)


async def audit(folder):
    """Resume after the death, and check the guarantee. It returns the calls that were in doubt."""
    before = ledger_of(folder)
    async with Runtime(store=url_of(folder)) as runtime:
        logs = [await runtime.store.read(run.key) for run in await runtime.store.list("run/")]
    completed = {what for what in before if f"receipt-{what}." in json.dumps(logs)}

    async with company(folder, url_of(folder)) as (runtime, desk, ops, packer):
        result, doubts = await finish(runtime, desk, folder)
        statuses = {run.status for run in await runtime.runs()}
        roles = [m.role for m in await packer.sessions.messages("chat", user_id="sam")]
    after = ledger_of(folder)

    story = ["charge", "answer", "box", "label", "stock"]
    assert result.unwrap().replace(" ", "") == "".join(f"receipt-{what}." for what in story)
    assert {what: after[what] for what in ONCE} == dict.fromkeys(ONCE, 1), "an effect is not single"
    assert all(after[what] == 1 for what in completed), "a completed call ran again"
    assert not completed.intersection(doubts), "a completed call was lost"
    assert {what for what in ONCE if before[what]} - completed <= set(doubts), "no doubt was raised"
    assert (ops.beliefs["orders"], result.usage.total_tokens, statuses) == (1, 200, {"completed"})
    assert roles == ["user", "assistant", "tool", "tool", "tool", "assistant"]
    return doubts
