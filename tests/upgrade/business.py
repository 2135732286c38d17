"""What a business keeps besides paused runs. Release 0.1 runs `fill`, so this uses only its API."""

import json
from contextlib import asynccontextmanager

import anyio

from agentkit import (
    Budget,
    Capability,
    Context,
    ModelResponse,
    Price,
    Runtime,
    ToolCall,
    ToolError,
    Usage,
    tool,
)
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_loop import LoopAgent
from tests.deploying import shop
from tests.deploying.shop import TASK
from tests.support import ASK

OWNER = {"tenant_id": "acme", "user_id": "ana"}
# A loop shows a tool's error to its model, so only the model or the budget can fail it.
FAILED_RUNS = [
    f"{design}-{failure}"
    for design in ("plain", "delegate", "remote", "plan", "auction", "orchestrator")
    for failure in ("tool", "crash", "model", "budget", "unknown", "code")
] + ["loop-model", "loop-budget"]
MONTH = "acme/2030-01"


class Business:
    """`did` lists the effects and the model calls. While `is_broken`, each failure happens."""

    def __init__(self, *, is_broken=False):
        self.did, self.keys, self.is_broken = [], [], is_broken

        @tool(timeout=1 if is_broken else 60)
        async def act(ctx: Context, what: str) -> str:
            self.keys.append(ctx.idempotency_key)
            if is_broken and what == "tool":
                raise ToolError("The carrier is closed.")
            if is_broken and what == "crash":
                raise ConnectionError("The carrier is down.")
            if is_broken and what == "unknown":
                await anyio.sleep_forever()
            self.did.append(what)
            return f"did {what}"

        self.act = act
        self.chat = LoopAgent("chat", model=self._model(_count_answers))
        self.stock = BDIAgent("stock", beliefs={"ferns": 0})
        capabilities = [Capability("refund", examples=["refund order 17"])]
        billing = LoopAgent(
            "billing", model=self._model(_two_calls), tools=[act], capabilities=capabilities
        )
        self.desk = Orchestrator(
            "refunds", agents=[billing], procedures=True, embedder="lexical", threshold=0.7
        )

    def _model(self, reply):
        def answer(request):
            self.did.append("answer")
            said, usage = reply(request), Usage(90, 10)
            if isinstance(said, ToolCall):
                return ModelResponse(tool_calls=[said], usage=usage)
            return ModelResponse(said, usage=usage)

        return FunctionModel(answer, price=Price(input=100, output=100))

    def agents_of(self, run_id):
        """Return the agents of one of `FAILED_RUNS`, of which the first gets the task."""
        design, failure = run_id.split("-")
        if design == "loop":
            return [self._loop(failure)]
        return getattr(shop, design)(self._work(failure))

    def _loop(self, failure):
        async def pay(ctx: Context) -> str:
            ctx.charge(tokens=20_000 if failure == "budget" else 0)
            self.did.append("pay")
            return "paid"

        def reply(request):
            last = request.messages[-1].text
            if last == "paid" and self.is_broken:
                raise ConnectionError("The model is down.")
            calls = {TASK: ToolCall("1", "pay"), "paid": ToolCall("2", "act", '{"what": "ship"}')}
            return calls.get(last, "shipped")

        return LoopAgent("shipper", model=self._model(reply), tools=[pay, self.act])

    def _work(self, failure):
        """Return work that pays, then meets the failure, and then ships."""

        def reply(request):
            if self.is_broken and failure == "model":
                raise ConnectionError("The model is down.")
            return "fine"

        async def fulfil(ctx: Context) -> str:
            await ctx.call_tool(self.act, {"what": "pay"})
            if failure == "budget":
                ctx.charge(tokens=20_000)
            if failure in ("model", "budget"):
                await ctx.call_model(self._model(reply), ASK)
            elif failure != "code":
                await ctx.call_tool(self.act, {"what": failure})
            elif self.is_broken:
                raise KeyError("sku")
            await ctx.call_tool(self.act, {"what": "ship"})
            return "shipped"

        return fulfil

    @asynccontextmanager
    async def open(self, store):
        async with Runtime(store=store) as runtime:
            await runtime.start(self.chat, self.stock, self.desk)
            yield runtime


def _count_answers(request):
    return f"answer {1 + sum(message.role == 'assistant' for message in request.messages)}"


def _two_calls(request):
    done = [message.text for message in request.messages if message.role == "tool"]
    if len(done) == 2:
        return done[-1]
    what = done[0] if done else request.messages[0].text.split()[-1]
    return ToolCall(what, "act", json.dumps({"what": what}))


async def describe(business, runtime):
    """Return all that the business can read of what it has stored, as JSON data."""
    chat, desk = business.chat, business.desk
    await (budget := Budget(usd=1, key=MONTH)).refresh(runtime.store)
    runs = [await runtime.inspect(run.run_id) for run in await runtime.runs(limit=1000)]
    belief = business.stock.beliefs.belief("ferns")
    return {
        "sessions": [[each.id, each.turns] for each in await chat.sessions.list(**OWNER)],
        "messages": [[m.role, m.text] for m in await chat.sessions.messages("s", **OWNER)],
        "memory": [[fact.key, fact.value] for fact in await chat.memory.list(**OWNER)],
        "beliefs": [belief.value, belief.source, business.stock.beliefs.query("shelf.")],
        "board": [
            [entry.position, entry.kind, entry.author, entry.content, entry.trust]
            for entry in await desk.board("b", **OWNER).read()
        ],
        "procedures": [each.successes for each in await desk.experience(**OWNER).procedures()],
        "budget": [budget.spent_tokens, budget.spent_usd],
        "runs": {
            run.run_id: [
                *(run.status, run.agent, run.user_id, run.result.output, repr(run.result.error)),
                run.result.usage.total_tokens,
                [[call.tool, call.status, call.output] for call in run.result.calls],
            ]
            for run in runs
        },
    }


async def fill(store):
    """Write the store. Return its description, and the idempotency keys of each failed run."""
    keys = {}
    for run_id in FAILED_RUNS:
        business = Business(is_broken=True)
        async with Runtime(store=store) as runtime:
            await runtime.start(*(agents := business.agents_of(run_id)))
            options = {"run_id": run_id, "session_id": run_id, "budget": Budget(tokens=10_000)}
            result = await agents[0].run(TASK, **options, **OWNER)
            for item in result.pending:  # A coordinator asks whether to award the task again.
                await runtime.reject(item.id)
                result = await runtime.resume(run_id)
            assert result.status == "failed", result
        keys[run_id] = business.keys
    async with (business := Business()).open(store):
        for prompt in ("hello", "hei på deg"):
            budget = Budget(usd=1, key=MONTH)
            (await business.chat.run(prompt, session_id="s", budget=budget, **OWNER)).unwrap()
        await business.chat.memory.update({"diet": "no peanuts"}, **OWNER)
        await business.stock.beliefs.set("ferns", 3)
        await business.stock.beliefs.set("shelf.top", {"pots": [1, 2]})
        (await business.desk.run("refund order 16", session_id="b", **OWNER)).unwrap()
        await business.desk.board("b", **OWNER).post({"note": "call back"}, kind="reminder")
    async with (business := Business()).open(store) as runtime:
        return {"description": await describe(business, runtime), "keys": keys}
