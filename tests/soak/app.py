"""The program that each server runs. Every prompt is the id of a job, except for the planners.

The variable SOAK_RELEASE chooses the code. Release 2 adds a fraud check to orders, and release 3
renames a tool. The release `faulty` is release 2 with a bug at the top of the order process.
"""

import asyncio
import gc
import json
import os
import random
from pathlib import Path

import anyio

from agentkit import (
    Budget,
    Context,
    FunctionAgent,
    ModelResponse,
    NotExecuted,
    Retry,
    Runtime,
    Task,
    ToolCall,
    ToolError,
    Usage,
    tool,
)
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent
from tests.soak.audit import BUDGET_KEY, TOKENS_PER_CALL
from tests.soak.ledger import Ledger

RELEASE, SERVER, URL = (os.environ[f"SOAK_{name}"] for name in ("RELEASE", "SERVER", "URL"))
OPTIONS = {"budget": Budget(tokens=10**12, key=BUDGET_KEY), "version": RELEASE, "timeout": 600}
ledger = Ledger("ledger.db")
runtime = Runtime(store=URL, bus=URL)


async def act(job, what):
    """Have an effect in the middle of a delay, so that a kill can come before or after it."""
    await anyio.sleep(random.uniform(0, 0.3))
    ledger.add(job, what)
    await anyio.sleep(random.uniform(0, 0.3))
    return "done"


def effect(what, *, reconciled=True, undo=None, **options):
    """Make a tool that has one effect. If it is not reconciled, a crash needs the operator."""

    async def perform(job: str) -> str:
        return await act(job, what)

    async def find(arguments, ctx):
        if not ledger.has(arguments["job"], what):
            raise NotExecuted
        return "done"

    async def take_back(arguments, output, ctx):
        await act(arguments["job"], undo)

    if reconciled:
        options |= {"reconcile": find, "reconcile_after": 5}
    return tool(perform, **{"name": what, "undo": take_back if undo else None} | options)


def fails_at_first(what, error, **options):
    """Make a tool whose service refuses each job's first request."""

    async def perform(job: str) -> str:
        if not ledger.has(job, f"refused {what}"):
            ledger.add(job, f"refused {what}")
            raise error("The service is busy.")
        return await act(job, what)

    return tool(perform, name=what, **options)


async def reply(request):
    """Call the tool that the prompt names, if any. Then say how many turns there have been."""
    prompts = [message.text for message in request.messages if message.role == "user"]
    job, _, name = prompts[-1].partition(" ")
    await act(job, "model")
    usage = Usage(TOKENS_PER_CALL - 10, 10)
    if name and request.messages[-1].role == "user":
        call = ToolCall(name, name, json.dumps({"job": job}))
        return ModelResponse(tool_calls=[call], usage=usage)
    return ModelResponse(f"turn {len(prompts)}", usage=usage)


model = FunctionModel(reply)
_writer = LoopAgent("writer", model=model, builtins=False, timeout=600)

# Conversations

_chat_tools = [effect("note"), effect("credit", approval=True, reconciled=False)]
chat = LoopAgent("chat", model=model, tools=_chat_tools, builtins=False, **OPTIONS)

# Orders

_new_name = {"name": "charge_card", "aliases": ["charge"]} if RELEASE == "3" else {}
charge = effect("charge", undo="refund", once=True, **_new_name)
screen = effect("screen")
book = fails_at_first("book", ConnectionError, retry=Retry(delay=6, on=ConnectionError))
review = effect("review", reconciled=False)
post = fails_at_first("post", ToolError)


async def fulfil(task: Task, ctx: Context) -> str:
    job = task.prompt
    if RELEASE == "faulty":
        raise KeyError("sku")
    if RELEASE != "1" and ctx.patched("fraud-check"):
        await screen.call(ctx, job=job)
    await charge.call(ctx, job=job)
    await book.call(ctx, job=job)
    await charge.call(ctx, job=job)  # `once` must turn this into the first call's output.
    receipt = await ctx.wait_for_signal("delivered", timeout=task.data["patience"])
    await ctx.sleep(6)
    (await ctx.delegate(_writer, job)).unwrap()
    await review.call(ctx, job=job)
    return receipt


async def bill(job: str, ctx: Context) -> str:
    """This fails the first time, and its client has it retried."""
    (await ctx.delegate(_writer, job)).unwrap()
    await charge.call(ctx, job=job)
    return await post.call(ctx, job=job)


_order_tools = [charge, screen, book, review]
orders = FunctionAgent(fulfil, name="orders", tools=_order_tools, undo_on_failure=True, **OPTIONS)
invoices = FunctionAgent(bill, name="invoices", tools=[charge, post], **OPTIONS)

# Plans and auctions

reserve, dispatch, haul = (
    effect("reserve", once=True),
    effect("dispatch"),
    effect("haul", once=True),
)


def new_planner(name):
    planner = BDIAgent(name, tools=[reserve, dispatch], **OPTIONS)

    @planner.plan("restock")
    async def from_the_shelf(it):
        await reserve.call(it.ctx, job=it.goal.params["job"])
        raise ToolError("The shelf is empty.")

    @planner.plan("restock")
    async def from_the_supplier(it):
        await reserve.call(it.ctx, job=it.goal.params["job"])
        await it.ctx.sleep(6)
        return await it.achieve("send", job=it.goal.params["job"])

    @planner.plan("send")
    async def send(it):
        (await it.ctx.delegate(_writer, it.goal.params["job"])).unwrap()
        return await dispatch.call(it.ctx, job=it.goal.params["job"])

    return planner


async def carry(job: str, ctx: Context) -> str:
    (await ctx.delegate(_writer, job)).unwrap()
    return await haul.call(ctx, job=job)


def new_site(site):
    van = FunctionAgent(carry, name=f"van-{SERVER}", tools=[haul], timeout=600)
    worker = Worker(van, net=f"pool-{site}", concurrency=8, bid=lambda task: random.random())
    pool = Coordinator(f"pool-{site}", attempts=10, **OPTIONS)
    return [new_planner(f"planner-{site}"), pool, worker]


# The lead of a planner or a coordinator settles on server 0, which is never killed. So the second
# site is only on the other servers, where the lead keeps changing hands.
sites = [*new_site("a"), *(new_site("b") if SERVER != "0" else ())]

# Operations

stocktake = effect("stocktake")


@FunctionAgent
async def scheduled(ctx: Context) -> str:
    return await stocktake.call(ctx, job=ctx.run_id)


@FunctionAgent
async def probe() -> dict:
    """Measure the process that runs this."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "process": os.getpid(),
        "memory in MiB": pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "objects": len(gc.get_objects()),
        "tasks": len(asyncio.all_tasks()),
        "open files and sockets": len(os.listdir("/proc/self/fd")),
    }
