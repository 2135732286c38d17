"""Runs that the first release paused go on, whichever way they went, and repeat nothing.

`python -m tests.crash.test_paused1` writes `paused1.db` anew. After the first release it is never
written again, and no scenario changes: a failure here means that users' runs would not resume.
That release also ran `fill` on Redis, which gave the keys with the prefix `paused` in
`release1.rdb`.

A replay skips the inside of a finished delegation or tool call. So a scenario covers only what
happens in an agent that is still at work when the run pauses.
"""

import json
import sqlite3
import tempfile
from contextlib import aclosing, closing, suppress
from pathlib import Path

import anyio
import pytest

from agentkit import (
    Append,
    Capability,
    ChatMessage,
    Context,
    FunctionAgent,
    Message,
    ModelRequest,
    Put,
    Runtime,
    SessionPaused,
    StoreError,
    ToolCall,
    ToolError,
    UnknownTool,
    tool,
)
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent, Goal
from agentkit_blackboard import Board, Contract, Experience, Metacognition, Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent, Skill
from tests.crash.story import url_of
from tests.support import ASK, agent

FROZEN = Path(__file__).with_name("paused1.db")
TASK = "refund order 17"
REFUND = [Capability("refund", examples=[TASK])]
POST = [Capability("post", examples=["weigh it", "post it"])]
KEPT = "They chatted.", "Sign first."  # by a compaction: the summary, and a loaded skill
KEY = "a secret that is long enough"
LEXICAL = {"embedder": "lexical", "threshold": 0.7}
SUPERVISED = LEXICAL | {"autonomy": "supervised"}


class World:
    """What a scenario is given. `did` lists the effects and the model calls of this runtime."""

    def __init__(self, runtime, user, *, filling):
        self.runtime, self.user, self.filling, self.did = runtime, user, filling, []
        self.ids = {"user_id": user, "session_id": "chat"}

        def effect(what: str) -> str:
            self.did.append(what)
            return f"did {what}"

        self.tools = [tool(effect, name="act"), tool(effect, name="sign", approval=True)]

    def model(self, reply):
        async def answer(request):
            self.did.append("model")
            await anyio.lowlevel.checkpoint()  # so that calls can overlap
            return reply(request)

        return FunctionModel(answer)

    def signer(self, name, **options):
        async def work(prompt, ctx):
            return await act(ctx, prompt.split()[-1], "sign")

        return FunctionAgent(work, name=name, tools=self.tools, **options)

    async def run(self, agent, prompt):
        """Another run of the same user, in which all is approved."""
        await self.runtime.start(agent)
        return (await agent.run(prompt, approver=lambda item: True, **self.ids)).unwrap()


def act(ctx, what, name="act"):
    return ctx.call_tool(name, {"what": what})


def call(name, /, **arguments):
    return ToolCall(name, name, json.dumps(arguments))


async def fail(ctx):
    raise ToolError("out of stock")


def held(kind):
    """That kind of agent, but pausing after its last record."""

    class Held(kind):
        async def handle(self, task, ctx):
            output = await super().handle(task, ctx)
            await ctx.ask("Is that all?")
            return output

    return Held


# A scenario yields its agents, of which the first gets TASK. What follows checks the resumed store.


async def kernel(w):
    model, echo = w.model(lambda request: "hello"), BDIAgent("echo", beliefs={"n": 3})

    @agent("clerk")
    async def clerk(ctx):
        seen = [await ctx.step("step", lambda: w.filling), ctx.record("record", lambda: w.filling)]
        await ctx.store.commit([Put("own/a", 1), Append("own/log", [2], expect=0)])
        seen += [(await ctx.store.list("own/"))[0].value, *await ctx.store.read("own/log")]
        seen += [(await ctx.request("echo", Message("query", content={"key": "n"}))).content]
        ctx.charge(tokens=5)
        async with anyio.create_task_group() as tasks:
            for request in (ASK, ModelRequest(messages=[ChatMessage("user", "again")])):
                tasks.start_soon(ctx.call_model, model, request)
        with suppress(ToolError):
            await ctx.gather(lambda _: anyio.sleep_forever(), fail)
        seen += [(await ctx.ask("How many?", arguments={"n": 1})).arguments]
        async with w.signer("inner").stream("stream") as events:
            return [*seen, [event async for event in events][-1].result.output]

    yield clerk, echo


async def doubt(w):
    @tool
    async def wire(ctx: Context) -> str:
        w.did.append("wire")
        if w.filling:
            await ctx.suspend(StoreError("The disk is full."))
        return "wired"

    @agent("payer", tools=[wire])
    async def payer(ctx):
        return await ctx.call_tool("wire", {})

    if w.filling:
        await w.runtime.start(payer)
        with suppress(StoreError):  # it leaves the call begun, and the run open
            await payer.run(TASK, run_id=w.user, **w.ids)
    yield [payer]


async def turn(w, kind=LoopAgent):
    """The first turn loads a skill and talks at length. The second is compacted, and signs."""

    def reply(request):
        if not request.tools:
            return "They chatted."
        kept = [part for part in KEPT if part in request.messages[0].text]
        replies = {"hello": call("load_skill", name="refunds"), TASK: call("sign", what="17")}
        return (replies | {"did 17": " ".join(kept)}).get(request.messages[-1].text, "Oh. " * 5000)

    skills = [Skill("refunds", "How to refund.", "Sign first.", tools=w.tools[1:])]
    options = {"context_window": 4000, "on_step": lambda step: w.did.append("step")}
    chat = kind(w.user, model=w.model(reply), skills=skills, **options)
    if w.filling:
        await w.run(chat, "hello")
    elif kind is LoopAgent:
        with pytest.raises(SessionPaused):
            await w.run(chat, "hello")
    yield [chat]
    assert len(await chat.sessions.messages("chat", user_id=w.user)) == 8
    assert await w.run(chat, TASK) == " ".join(KEPT)


def saved_turn(w):
    return turn(w, held(LoopAgent))


async def plans(w):
    ops = BDIAgent("ops", beliefs={"stock.fern": 3}, tools=w.tools, fallback=w.signer("spare"))
    ops.plan("pack", name="by hand", cleanup=lambda it: act(it.ctx, "tidy"))(fail)
    ops.plan("pack", name="pack")(lambda it: act(it.ctx, "pack"))
    ops.plan("notify", name="notify")(lambda it: act(it.ctx, "notify", "sign"))
    ops.rule(lambda b: b["stock.fern"] < 3, name="buy")(lambda it: act(it.ctx, "buy", "sign"))

    @ops.plan(TASK, when=lambda beliefs, goal: beliefs["stock.fern"] == 3)
    async def refund(it):
        seen = [it.beliefs.belief("stock.fern").value, it.beliefs.query("stock.")]
        await it.beliefs.set("stock.fern", it.beliefs["stock.fern"] - 1)
        await it.wait_until(lambda beliefs: beliefs["stock.fern"] == 2)
        asked = await it.send("depot", {"key": "open"}, performative="query")
        seen += [(await it.wait_for_reply(asked)).content]
        await it.publish("news", "refunded")
        it.spawn("notify")
        seen += await it.achieve([Goal("pack", deadline=3600), "pack"])
        return [*seen, await it.achieve("label")]

    yield ops, BDIAgent("depot", beliefs={"open": True})
    assert ops.beliefs["stock.fern"] == 2


async def rerouted(w):
    """No confidence is enough for this observer, so it holds the turn before it begins."""
    agents = [w.signer("first", capabilities=REFUND), w.signer("second", capabilities=POST)]
    observer = Metacognition(min_confidence=2)
    guards = {"contracts": Contract(), "signing_keys": KEY, "observer": observer}
    yield [desk := held(Orchestrator)("rerouted", agents=agents, **SUPERVISED, **guards)]
    assert [trail.verify(KEY) for trail in await desk.audit(w.user)] == [[]]
    assert (await desk.run(TASK, approver=lambda item: True, **w.ids)).agent == "second"


async def edited(w):
    """One failed call is too many for this observer, so it holds the next."""

    @agent("billing", tools=w.tools, capabilities=REFUND)
    async def billing(prompt, ctx):
        with suppress(UnknownTool):
            await act(ctx, prompt, "guess")
        return await act(ctx, prompt, "sign")

    observer = Metacognition(min_confidence=0.95)
    yield [Orchestrator("edited", agents=[billing], observer=observer, **SUPERVISED)]


async def woken(w):
    @agent("reader", tools=w.tools)
    async def reader(ctx):
        board, known = Board(ctx), Experience(ctx)
        await board.post("long " * 100)
        await board.view(max_tokens=50, model=w.model(lambda request: "In short."))
        await known.note("Ferns like shade")
        seen = [(await known.notes("ferns"))[0].text, await known.procedures()]
        async for entry in board.subscribe(kind="finding"):
            return [*seen, entry.content, await act(ctx, "17", "sign")]

    desk = Orchestrator("woken", critic=FunctionAgent(lambda: "safe", name="critic"), **SUPERVISED)
    desk.add(FunctionAgent(lambda prompt: prompt, name="fetch"), on="task", posts="tool_output")
    desk.add(reader, on="finding", posts="result")
    yield [desk]


async def procedure(w):
    def reply(request):
        done = [message.text for message in request.messages if message.role == "tool"]
        what = request.messages[0].text.split()[-1]
        return done[-1] if len(done) == 2 else call(["act", "sign"][len(done)], what=what)

    billing = LoopAgent("learner", model=w.model(reply), tools=w.tools, capabilities=REFUND)
    desk = held(Orchestrator)("procedure", agents=[billing], procedures=True, **LEXICAL)
    if w.filling:
        await w.run(desk, "refund order 16")
    yield [desk]
    assert await w.run(desk, "refund order 18") == "did 18" and "model" not in w.did
    assert [p.successes for p in await desk.experience(user_id=w.user).procedures()] == [2]


async def split(w):
    parts = [{"id": "a", "prompt": "weigh it"}, {"id": "b", "prompt": "post it", "needs": ["a"]}]
    model = w.model(lambda request: json.dumps({"subtasks": parts}))
    porter = w.signer("porter", capabilities=POST)
    yield [Orchestrator("split", agents=[porter], model=model, **LEXICAL)]


async def awards(w):
    """A hand-written worker gives up, and then a `Worker` fails after an effect."""

    @agent("clumsy", tools=w.tools)
    async def clumsy(ctx):
        await fail(await act(ctx, "drop"))

    async def by_hand(message):
        for key, value in message.content.items():
            kind, _, task = key.partition(".")
            if kind == "task":
                claim = Message("inform", sender="hand", content={f"claim.hand.{task}": {}})
                await w.runtime.bus.publish("pool.claims", claim)
            elif (kind, value) == ("grant", "hand"):
                report = Message("failure", sender="hand", content={f"result.{task}": "too heavy"})
                await w.runtime.bus.publish("pool.results", report)

    hand = FunctionAgent(fail, name="hand")
    hand.topics, hand.on_message = {"pool.tasks", "pool.grants"}, by_hand
    pool = Coordinator("pool", workers=["hand", "clumsy", "sure"], bid_window=30)
    last = Worker(w.signer("sure"), net="pool", bid=lambda task: 2)
    yield pool, hand, Worker(clumsy, net="pool", bid=lambda task: 1), last


EDIT, REROUTE = {"prompt": "refund 71"}, {"agent": "second", "capability": "post"}
SEEN = [3, {"stock.fern": 3}, {"open": True}]
# The approvals given before the pause, each with its changes; the output; what is still to be done.
SCENARIOS = {
    kernel: ([{"n": 4}], [True, True, 1, 2, {"n": 3}, {"n": 4}, "did stream"], ["stream"]),
    doubt: ([], "wired", ["wire"]),
    turn: ([], " ".join(KEPT), ["17", "model", "step", "step"]),
    saved_turn: ([None], " ".join(KEPT), []),
    plans: ([], [*SEEN, "did pack", "did pack", "did 17"], ["17", "buy", "notify"]),
    rerouted: ([REROUTE, None, None, {"output": "no"}], "no", []),
    edited: ([EDIT, None], "did refund 71", ["refund 71"]),
    woken: ([EDIT], ["Ferns like shade", [], "safe", "did 17"], ["17"]),
    procedure: ([None], "did 17", []),
    split: ([None], "did it", ["it"]),
    awards: ([None], "did 17", ["17"]),
}


async def fill(store):
    for scenario, (answers, _, _) in SCENARIOS.items():
        async with Runtime(store=store) as runtime:
            w = World(runtime, scenario.__name__, filling=True)
            async with aclosing(scenario(w)) as story:
                await runtime.start(*(agents := await anext(story)))
                result = await agents[0].run(TASK, run_id=w.user, **w.ids)
                for arguments in answers:
                    await runtime.approve(result.pending[0].id, arguments=arguments)
                    result = await runtime.resume(w.user)
                assert result.status == "paused", (w.user, result)
                await runtime.idle()
    async with Runtime(store=store) as runtime:  # one is answered, and not yet resumed
        await runtime.approve((await runtime.pending(run_id="kernel"))[0].id)


@pytest.mark.parametrize(
    ("kind", "anyio_backend"), [("sqlite", "asyncio"), ("sqlite", "trio"), ("redis", "asyncio")]
)
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
async def test_a_paused_run_goes_on_and_repeats_nothing(scenario, kind, copy_of_release1):
    await finish(scenario, copy_of_release1(kind, "paused"))


async def finish(scenario, store):
    _, output, effects = SCENARIOS[scenario]
    async with Runtime(store=store) as runtime:
        w = World(runtime, scenario.__name__, filling=False)
        async with aclosing(scenario(w)) as story:
            await runtime.start(*await anext(story))
            for item in await runtime.pending():
                if item.user_id == w.user:
                    await runtime.approve(item.id)
            # The release of a supervised answer is the only question that is still to come.
            result = await runtime.resume(w.user, approver=lambda item: "output" in item.arguments)
            await runtime.idle()
            assert (result.unwrap(), sorted(w.did)) == (output, effects)
            await anext(story, None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        anyio.run(fill, url_of(Path(name)))
        FROZEN.unlink(missing_ok=True)
        with closing(sqlite3.connect(Path(name) / "agents.db")) as db:
            db.execute("VACUUM INTO ?", [str(FROZEN)])
