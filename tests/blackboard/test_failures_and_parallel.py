"""Agents that fail, agents that run at the same time, and how much a woken agent is given."""

import json

import anyio
import pytest

from agentkit import FunctionAgent, Rejected, Runtime, Task, ToolError
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_blackboard import Board, Contract, TaskKilled
from agentkit_loop import LoopAgent
from tests.blackboard.desk import billing, desk_of, entries
from tests.blackboard.test_crash import KEY, crash_everywhere
from tests.support import bank, jumping_clock


async def broken():
    raise ToolError("The source is down.")


async def total(ctx):
    return sum(entry.content for entry in await Board(ctx).read(kind="price"))


def with_total(desk):
    desk.add(FunctionAgent(total), on="price", posts="result")
    return desk


async def test_an_error_wakes_an_agent_whose_result_rescues_the_task():
    desk = desk_of(billing(broken))
    fixer = FunctionAgent(lambda task: task.data["entries"][0], name="fixer")
    desk.add(fixer, on="error", posts="result")
    result = await desk.run("refund my order")
    assert result.output == {"kind": "error", "author": "billing", "content": "The source is down."}


@pytest.mark.parametrize("output", [None, "logged"])
async def test_a_handler_that_posts_no_result_leaves_the_task_failed(output):
    desk = desk_of(billing(broken))
    desk.add(logger := FunctionAgent(lambda: output, name="logger"), on="error")
    result = await desk.run("refund my order")
    assert (result.agent, type(result.error), logger.stats.runs) == ("billing", ToolError, 1)


async def test_after_a_failure_that_nobody_handles_no_other_agent_acts():
    desk = desk_of(billing(broken))
    desk.add(other := FunctionAgent(lambda: 1, name="other"), on="task", posts="result")
    desk.add(FunctionAgent(lambda: 1, name="picky"), on="error", when=lambda entry: False)
    assert not (await desk.run("refund my order")).ok and other.stats.runs == 0


async def test_no_handler_works_around_a_rejection():
    pay, _ = bank(approval=True)

    async def handle(ctx):
        await ctx.call_tool("pay", {"cents": 5})

    desk = desk_of(billing(handle, tools=[pay]))
    desk.add(fixer := FunctionAgent(lambda: 1, name="fixer"), on="error", posts="result")
    result = await desk.run("refund my order", approver=lambda item: False)
    assert isinstance(result.error, Rejected) and fixer.stats.runs == 0


async def test_handlers_that_fail_each_other_are_stopped():
    desk = desk_of()
    for name in ("first", "second"):
        desk.add(FunctionAgent(broken, name=name), on=["task", "error"], optional=True)
    assert isinstance((await desk.run("refund my order")).error, TaskKilled)


@pytest.mark.parametrize("parallel", [False, True])
async def test_the_task_goes_on_when_an_optional_agent_fails_or_is_stuck(parallel):
    async def circle(ctx):
        while True:
            await ctx.call_tool(bank()[0], {"cents": 1})

    desk = with_total(desk_of(parallel=parallel))
    for function in (broken, circle):
        desk.add(FunctionAgent(function), on="task", posts="price", optional=True)
    assert not (await desk.run("quote")).ok
    desk.add(FunctionAgent(lambda: 7, name="fee"), on="task", posts="price")
    result = await desk.run("quote")
    errors = await entries(desk, result, kind="error")
    assert (result.output, [entry.author for entry in errors]) == (7, ["broken", "circle"])


@jumping_clock
@pytest.mark.parametrize(("parallel", "duration"), [(False, 6), (True, 3)])
async def test_agents_that_one_entry_wakes_can_run_at_the_same_time(parallel, duration):
    def quoting(seconds):
        async def quote():
            await anyio.sleep(seconds)
            return seconds

        return FunctionAgent(quote, name=f"quote{seconds}")

    desk = with_total(desk_of(parallel=parallel))
    for seconds in (3, 1, 2):
        desk.add(quoting(seconds), on="task", posts="price")
    result = await desk.run("quote")
    assert (result.output, result.duration) == (6, duration)
    assert [entry.content for entry in await entries(desk, result, kind="price")] == [3, 1, 2]


def payers(desk, *tools):
    for cents, pay in enumerate(tools, 1):

        async def handle(prompt, ctx, cents=cents):
            await ctx.call_tool("pay", {"cents": cents})
            return cents

        desk.add(FunctionAgent(handle, name=f"payer{cents}", tools=[pay]), on="task", posts="price")
    return with_total(desk)


async def test_a_pause_in_one_parallel_turn_repeats_nothing_of_another(store_url):
    (free, paid), (guarded, approved) = bank(), bank(approval=True)
    options = {"parallel": True, "contracts": Contract(), "signing_keys": KEY}
    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := payers(desk_of(**options), free, guarded))
        paused = await desk.run("quote")
        await runtime.approve(paused.pending[0].id)
        result = await runtime.resume(paused.run_id)
        trails = await desk.audit(result.run_id)
    assert (result.output, paid, approved) == (3, [1], [2])
    for trail in trails:
        opening, *calls, _ = (record["body"] for record in trail.records)
        assert not trail.verify(KEY) and {call["agent"] for call in calls} <= {*opening["parties"]}
    assert len(trails) == 3


@jumping_clock
async def test_parallel_turns_resume_after_a_crash_at_any_commit():
    pay, paid = bank(idempotent=True)
    desk = payers(desk_of(parallel=True, contracts=Contract(), signing_keys=KEY), pay, pay)
    desk.add(FunctionAgent(broken), on="task", optional=True)

    async def check(result):
        kinds = [entry.kind for entry in await desk.board("s").read()]
        assert (result.unwrap(), kinds) == (3, ["task", "price", "price", "error", "result"])

    await crash_everywhere(desk, "quote", paid, check)


async def test_a_parallel_turn_is_retried_and_gives_the_tasks_type():
    answers = iter(["many", "5"])
    desk = desk_of(parallel=True)
    desk.add(FunctionAgent(lambda: next(answers), name="counter"), on="task", posts="result")
    desk.add(FunctionAgent(lambda: "noted", name="logger"), on="task")
    assert (await desk.run(Task("count", output_type=int))).output == 5


@pytest.mark.parametrize("sizes", [[400] * 60, [50_000], [400, 50_000]])
async def test_context_tokens_bounds_what_a_woken_model_gets_but_not_what_code_gets(sizes):
    async def research(ctx):
        for number, size in enumerate(sizes):
            await Board(ctx).post(f"Source {number}: " + "x" * size)

    def measure(task):
        return sum(len(entry["content"]) for entry in task.data["entries"])

    desk = desk_of(billing(research), context_tokens=1000, model=FunctionModel(lambda _: "Gist."))
    desk.add(
        LoopAgent("writer", model=(model := ScriptedModel(["ok"]))),
        on="observation",
        posts="report",
    )
    desk.add(FunctionAgent(measure), on="observation", posts="result")
    assert (await desk.run("refund my order")).output > sum(sizes)
    [request] = model.requests
    given = json.loads(request.messages[-1].text.partition("\n\n")[2])["entries"]
    assert len(request.system + request.messages[-1].text) < 5500
    assert given[-1]["content"].startswith(f"Source {len(sizes) - 1}:")
    assert (given[0]["content"] == "Gist.") == (len(sizes) > 1)
