"""Tools that keep a ledger, and one piece of work inside each kind of agent."""

from contextlib import asynccontextmanager

from agentkit import Capability, Context, FunctionAgent, Runtime, ToolCall, ToolError, tool
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent

TASK = "ship the order"


class Shop:
    """`act` notes an effect, unless it is among `broken`. Its undo notes `undo NAME`."""

    def __init__(self, *broken, **options):
        self.effects, self.keys, self.broken = [], [], set(broken)

        async def undo(arguments, output, ctx):
            if f"undo {arguments['what']}" in self.broken:
                raise ConnectionError("The service is down.")
            assert output in (arguments["what"].upper(), None)
            self.effects.append(f"undo {arguments['what']}")
            self.keys.append(ctx.idempotency_key)

        @tool(undo=undo, **options)
        async def act(ctx: Context, what: str) -> str:
            self.keys.append(ctx.idempotency_key)
            if what in self.broken:
                raise ToolError(f"Cannot {what}.")
            self.effects.append(what)
            return what.upper()

        self.act = act

    def script(self, *steps):
        """Return work that acts in order. The step `wait` waits for the signal `go`."""

        async def work(ctx: Context) -> str:
            for step in steps:
                if step == "wait":
                    await ctx.wait_for_signal("go")
                elif callable(step):
                    await step(ctx)
                else:
                    await ctx.call_tool(self.act, {"what": step})
            return "shipped"

        return work

    def agent(self, *steps, name="orders", **options):
        return FunctionAgent(self.script(*steps), name=name, tools=[self.act], **options)


@asynccontextmanager
async def deployed(store, *agents, **options):
    async with Runtime(store=store, **options) as runtime:
        await runtime.start(*agents)
        yield runtime


async def journal_of(store, run_id):
    return await store.read(f"run/{run_id}")


def plain(work, **options):
    return [FunctionAgent(work, name="orders", **options)]


def delegate(work, **options):
    helper = FunctionAgent(work, name="helper")

    async def boss(ctx):
        return await ctx.delegate(helper, TASK)

    return [FunctionAgent(boss, **options)]


def remote(work, **options):
    async def boss(ctx):
        return await ctx.delegate(ctx.runtime.remote("helper"), TASK)

    return [FunctionAgent(boss, **options), FunctionAgent(work, name="helper")]


def plan(work, **options):
    ops = BDIAgent("ops", **options)
    ops.plan(TASK, name="outer")(lambda it: it.achieve("fulfil"))
    ops.plan("fulfil", name="inner")(lambda it: work(it.ctx))
    return [ops]


def auction(work, **options):
    worker = Worker(FunctionAgent(work, name="van"), net="pool")
    return [Coordinator("pool", attempts=1, **options), worker]


def orchestrator(work, **options):
    shipper = FunctionAgent(
        work, name="shipper", capabilities=[Capability("ship", examples=[TASK])]
    )
    return [Orchestrator("desk", agents=[shipper], embedder="lexical", **options)]


def loop(work, **options):
    """The model is down whenever the work has failed, so that the run fails too."""

    def reply(request):
        last = request.messages[-1]
        if last.is_error:
            raise ConnectionError("The model is down.")
        return ToolCall("1", "work", '{"prompt": "go"}') if last.text == TASK else last.text

    tools = [FunctionAgent(work, name="work").as_tool()]
    return [LoopAgent("chat", model=FunctionModel(reply), tools=tools, **options)]


DESIGNS = [plain, delegate, remote, plan, auction, orchestrator, loop]
