"""The observer kills every stuck workload, and none of the healthy ones."""

import itertools
from contextlib import suppress
from functools import partial

import anyio
import pytest

from agentkit import FunctionAgent, ModelResponse, Runtime, ToolError, tool
from agentkit_blackboard import Board, TaskKilled
from tests.blackboard.desk import billing, call, clerk, desk_of, this_turn
from tests.support import bank

WORDS = itertools.count()
FOREVER = range(300)  # Long enough that only the observer ends a stuck workload.


@tool
async def echo(value: int = 0) -> int:
    return value


@tool
async def commit() -> str:
    return "ok"


@tool
async def find(n: int) -> str:
    await anyio.lowlevel.checkpoint()
    if n % 10 < 8:
        raise ToolError("There is no such customer.")
    return "found"


async def try_to_find(n, ctx):
    with suppress(ToolError):
        await ctx.call_tool(find, {"n": n})


def coded(function):
    return lambda: desk_of(billing(function))


def modelled(think, **options):
    def build():
        agent = clerk(think, tools=[echo, commit, find], max_steps=300, max_repeats=None, **options)
        return desk_of(agent)

    return build


def relay(*functions):
    """Agents that each wake the next, and of which the last wakes the first."""

    def build():
        desk = desk_of()
        for n, function in enumerate(functions):
            kinds = [f"k{n}", *(["task"] if n == 0 else [])]
            posts = f"k{(n + 1) % len(functions)}"
            desk.add(FunctionAgent(function, name=f"agent{n}"), on=kinds, posts=posts)
        return desk

    return build


def jury(rounds):
    def build():
        desk, left = desk_of(), iter(range(1, rounds))
        for n in range(11):
            desk.add(FunctionAgent(lambda: "yes", name=f"j{n}"), on=["task", "again"], posts="vote")
        desk.add(FunctionAgent(lambda: next(left, None), name="chair"), on="vote", posts="again")
        return desk

    return build


async def polling(ctx):
    for percent in range(0, 100, 2):
        await ctx.call_tool(echo, {"value": percent // 10})
        await ctx.call_tool(commit)


async def batch_with_commits(ctx):
    for item in range(50):
        await ctx.call_tool(echo, {"value": item})
        await ctx.call_tool(commit)


async def batch_with_many_bad_items(ctx):
    for n in range(4, 200, 2):
        await try_to_find(n, ctx)


async def concurrent_lookups(ctx):
    await ctx.gather(*(partial(try_to_find, 10 * n) for n in range(12)))
    await ctx.call_tool(commit)


async def errors_reported_between_items(ctx):
    for item in range(30):
        await ctx.call_tool(echo, {"value": item})
        await Board(ctx).post(f"Item {item} is invalid.", severity="error")


def lookups_in_one_reply(request):
    if this_turn(request)[1]:
        return "None of them is a customer."
    return ModelResponse(tool_calls=[call("find", n=10 * n) for n in range(12)])


def count_down(task):
    last = task.data["entries"][-1]["content"]
    return 20 if isinstance(last, dict) else last - 1 or None


def cycle_of(length):
    async def cycle(ctx):
        for n in FOREVER:
            await ctx.call_tool(echo, {"value": n % length})

    return cycle


async def failing_in_new_ways(ctx):
    for n in FOREVER:
        await try_to_find(10 * n, ctx)


async def failing_between_commits(ctx):
    for n in FOREVER:
        await try_to_find(10 * n, ctx)
        await ctx.call_tool(commit)


async def posting_errors(ctx):
    for n in range(30):
        await Board(ctx).post(f"Failure {n}", severity="critical")


def failing_replies(request):
    done = len(this_turn(request)[1])
    return ModelResponse(tool_calls=[call("find", n=10 * (done + n)) for n in range(3)])


HEALTHY = {
    "polling whose answer changes": coded(polling),
    "a batch that commits each item": coded(batch_with_commits),
    "a batch in which most items fail": coded(batch_with_many_bad_items),
    "concurrent look-ups that find nothing": coded(concurrent_lookups),
    "errors reported between items": coded(errors_reported_between_items),
    "one reply of look-ups": modelled(lookups_in_one_reply),
    "one reply of look-ups, made in turn": modelled(lookups_in_one_reply, max_parallel_tools=1),
    "eleven agents that speak once": jury(1),
    "eleven agents that speak three times": jury(3),
    "two agents that count down": relay(count_down, count_down),
}
STUCK = {
    "one call": coded(cycle_of(1)),
    "a cycle of three calls": coded(cycle_of(3)),
    "a cycle of twenty-five calls": coded(cycle_of(25)),
    "failures with new arguments": coded(failing_in_new_ways),
    "failures between commits": coded(failing_between_commits),
    "errors on the board": coded(posting_errors),
    "a model that repeats a call": modelled(lambda request: call("commit")),
    "a model that calls an unknown tool": modelled(lambda request: call("guess")),
    "replies whose calls all fail": modelled(failing_replies),
    "three agents in a ring": relay(*[lambda: "your turn"] * 3),
    "two agents that never run out of words": relay(*[lambda: next(WORDS)] * 2),
}


@pytest.mark.parametrize("name", HEALTHY)
async def test_healthy_work_is_not_killed(name):
    assert (await HEALTHY[name]().run("refund my order")).error is None


@pytest.mark.parametrize("name", STUCK)
async def test_stuck_work_is_killed(name):
    assert isinstance((await STUCK[name]().run("refund my order")).error, TaskKilled)


async def test_the_calls_of_one_reply_still_count_as_one_after_a_resume(store_url):
    pay, paid = bank(approval=True)

    def think(request):
        results = this_turn(request)[1]
        if len(results) == 12:
            return call("pay", cents=5)
        return lookups_in_one_reply(request)

    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := desk_of(clerk(think, tools=[find, pay])))
        paused = await desk.run("refund my order")
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).ok and paid == [5]
