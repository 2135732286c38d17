"""The user's program in the tests of the command. Its effects are files in the working folder."""

import time
from pathlib import Path

import anyio

from agentkit import Context, FunctionAgent, Task, ToolError, tool


def mark(name, text=""):
    with open(name, "a", encoding="utf-8") as file:
        file.write(f"{text}\n")


@tool(approval=True)
def pay(cents: int) -> str:
    mark("paid", cents)
    return f"paid {cents}"


@tool
def ship(parcel: str) -> str:
    """A parcel named `slow...` holds its thread until there is a file named `go`."""
    mark("began", parcel)
    while parcel.startswith("slow") and not Path("go").exists():
        time.sleep(0.01)
    if parcel == "flaky" and not Path("go").exists():
        raise ToolError("The depot is closed.")
    mark("shipped", parcel)
    return f"shipped {parcel}"


async def say_back(task: Task, ctx: Context):
    print("a stray print")
    if task.prompt == "crash":
        raise ValueError("first line\nsecond line")
    if task.prompt == "nan":
        return {"mean": float("nan"), "range": [float("-inf"), 1.5], "text": "NaN"}
    if task.prompt == "details":
        return {"data": task.data, "tags": task.tags, "user": ctx.user_id}
    return task.prompt


async def refund(task: Task, ctx: Context):
    paid = await ctx.call_tool("pay", {"cents": int(task.prompt)})
    if task.data.get("then_wait"):
        await wait("", ctx)
    return paid


async def deliver(prompt: str, ctx: Context):
    return ", ".join([await ctx.call_tool("ship", {"parcel": p}) for p in prompt.split()])


async def wait(prompt: str, ctx: Context):
    mark("waiting", prompt)
    while prompt != "quick" and not Path("go").exists():
        await anyio.sleep(0.01)
    return f"waited for {prompt}"


async def order(prompt: str, ctx: Context):
    """Waits for the signal `delivered`, or sleeps for a number of seconds."""
    if prompt.isdigit():
        await ctx.sleep(int(prompt))
        return "slept"
    return await deliver(await ctx.wait_for_signal("delivered", timeout=3 * 86400), ctx)


async def split(prompt: str, ctx: Context):
    ctx.charge(tokens=10, usd=0.5)
    return await ctx.gather(
        *(lambda branch, c=c: branch.call_tool("pay", {"cents": int(c)}) for c in prompt.split())
    )


async def block(prompt: str):
    mark("waiting")
    time.sleep(600)


async def forward(prompt: str, ctx: Context):
    return await ctx.delegate(ctx.runtime.remote("echo"), prompt)


echo = FunctionAgent(say_back, name="echo", description="Says it back.")
refunds = FunctionAgent(refund, name="refunds", tools=[pay])
depot = FunctionAgent(deliver, name="depot", tools=[ship])
waiter = FunctionAgent(wait, name="waiter")
orders = FunctionAgent(order, name="orders", tools=[ship])
splitter = FunctionAgent(split, name="splitter", tools=[pay])
others = [FunctionAgent(block), FunctionAgent(forward)]
