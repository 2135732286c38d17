"""`python host.py URL TRACES` hosts the agents that the tests call from another process.

Each effect is an item in the store's log `effects/USER`.
"""

import os
import sys

import anyio

from agentkit import (
    Append,
    ChatMessage,
    Context,
    FunctionAgent,
    ModelRequest,
    ModelResponse,
    Runtime,
    TraceStore,
    Usage,
    tool,
)
from agentkit.testing import FunctionModel

url, traces = sys.argv[1:]
runtime = Runtime(store=url, bus=url, lease=2, tracer_provider=TraceStore(traces).tracer_provider())
model = FunctionModel(lambda request: ModelResponse("hm", usage=Usage(90, 10)))


async def mark(ctx, what):
    await runtime.store.commit([Append(f"effects/{ctx.user_id}", [[what, os.getpid()]])])


@tool(sensitive=True)
async def pay(ctx: Context) -> str:
    await mark(ctx, "paid")
    return "paid"


@tool(untrusted=True)
async def browse() -> str:
    return "a page"


async def hold(ctx: Context) -> None:
    await mark(ctx, "holding")
    try:
        while not await runtime.store.get(f"go/{ctx.user_id}"):
            await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        with anyio.CancelScope(shield=True):
            await mark(ctx, "cancelled")
        raise


async def clerk(prompt: str, ctx: Context):
    """Each word of the prompt is a tool to call, or `think`."""
    for word in prompt.split():
        if word == "think":
            await ctx.call_model(model, ModelRequest(messages=[ChatMessage("user", "well?")]))
        elif word != "nothing":
            await ctx.call_tool(word)
    left = anyio.current_effective_deadline() - anyio.current_time()
    return {"pid": os.getpid(), "user": ctx.user_id, "left": left}


async def main():
    tools = [pay, browse, tool(hold, idempotent=True), tool(hold, name="risky")]
    async with runtime:
        await runtime.start(FunctionAgent(clerk, tools=tools))
        print("ready", flush=True)
        await anyio.sleep_forever()


anyio.run(main)
