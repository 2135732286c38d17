"""The critic, where it meets the other mechanisms."""

from contextlib import suppress

from agentkit import BudgetExceeded, FunctionAgent, ToolError, tool
from agentkit.testing import FunctionModel
from agentkit_blackboard import Orchestrator, Sandbox
from agentkit_loop import LoopAgent
from tests.blackboard.desk import REFUND, billing, desk_of, entries


async def page() -> str:
    return "total 42"


def with_writer(desk):
    writer = FunctionAgent(lambda task: task.data["entries"][0]["content"], name="writer")
    desk.add(writer, on="finding", posts="result")
    return desk


async def test_a_reset_keeps_the_output_of_a_sandboxed_tool_that_does_not_run_again():
    outages = []

    @tool(idempotent=True)
    async def flaky(n: int) -> None:
        if outages and outages.pop():
            raise ToolError("down")

    async def reader(ctx):
        await ctx.call_tool("page")
        for n in range(9):
            with suppress(ToolError):
                return await ctx.call_tool("flaky", {"n": n})

    critic = FunctionAgent(lambda task: task.data["output"], name="critic")
    desk = with_writer(desk_of(billing(reader, tools=[Sandbox().wrap(page), flaky]), critic=critic))
    for _ in range(2):  # the first is killed, so that the second is reset
        outages[:] = [True] * 6
        result = await desk.run("refund my order")
    assert (result.output, len(await entries(desk, result, kind="reset"))) == ("total 42", 1)


async def test_it_keeps_its_model_under_the_tiers_of_an_orchestrator_above():
    async def reader(ctx):
        await ctx.call_tool("page")

    inner = Orchestrator(
        "inner",
        embedder="lexical",
        agents=[billing(reader, tools=[Sandbox().wrap(page)])],
        critic=LoopAgent("critic", model=FunctionModel(lambda _: "its own"), builtins=False),
        capabilities=[REFUND],
    )
    outer = desk_of(with_writer(inner), models={"cheap": FunctionModel(lambda _: "a cheap one")})
    assert (await outer.run("refund my order")).output == "its own"


async def test_a_critic_that_spends_the_budget_passes_on_nothing_of_what_it_had():
    async def reader(ctx):
        await ctx.call_tool("page")

    async def critic(task):
        error = BudgetExceeded("The budget is spent.")
        error.partial_output = task.data["output"]
        raise error

    desk = desk_of(billing(reader, tools=[Sandbox().wrap(page)]), critic=FunctionAgent(critic))
    result = await with_writer(desk).run("refund my order")
    assert isinstance(result.error, BudgetExceeded)
    sound = await entries(desk, result, min_trust="verified")
    assert "total 42" not in str([result.output, result.error.partial_output, sound])
