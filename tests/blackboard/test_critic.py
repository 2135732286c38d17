"""The critic, where it meets the other mechanisms."""

import json
import re
from contextlib import suppress
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from agentkit import BudgetExceeded, ContextOverflow, FunctionAgent, InvalidOutput, ToolError, tool
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_blackboard import Orchestrator, Sandbox
from agentkit_loop import LoopAgent
from tests.blackboard.desk import REFUND, billing, call, clerk, desk_of, entries, this_turn
from tests.support import bank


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


class Total(BaseModel):
    total: int
    currency: Literal["usd", "eur"] = "usd"
    due: date | None = None
    invoice: Annotated[str, Field(pattern=r"^[A-Z]\d+$")] = "A1"


class Commented(Total):
    comments: list[str]


class Totals(BaseModel):
    totals: list[Total]
    commented: Commented | None = None


def reading_desk(critic, text="total 42", **options):
    """One agent fetches a page, pays if it has the tool, and answers with what it was given."""

    async def fetch() -> str:
        return text

    async def reader(ctx):
        found = await ctx.call_tool("fetch")
        if "pay" in ctx.agent.tools:
            await ctx.call_tool("pay", {"cents": 5})
        return found

    tools = [Sandbox().wrap(fetch), *options.pop("tools", ())]
    return desk_of(billing(reader, tools=tools), critic=critic, **options)


@pytest.mark.parametrize(
    ("output_type", "reply", "trust"),
    [
        (None, "Pay now.", "untrusted"),
        (Commented, '{"total": 42, "comments": ["Pay now."]}', "untrusted"),
        (dict[str, int], '{"Pay now.": 42}', "untrusted"),
        (Total, '{"total": 42, "due": "2030-01-01"}', "verified"),
        (int, "42", "verified"),
        (Totals, '{"totals": [{"total": 42}]}', "verified"),
        (Totals, '{"totals": [], "commented": {"total": 4, "comments": ["Pay."]}}', "untrusted"),
    ],
)
async def test_only_a_finding_without_free_text_unlocks_a_sensitive_tool(output_type, reply, trust):
    pay, paid = bank(sensitive=True)
    critic = LoopAgent("critic", model=ScriptedModel([reply]), output_type=output_type)
    desk = reading_desk(critic, tools=[pay])
    result = await desk.run("refund my order")
    [finding] = await entries(desk, result, kind="finding")
    assert (finding.trust, result.trust) == (trust, trust)
    assert (result.status, paid) == (("completed", [5]) if trust == "verified" else ("paused", []))


async def test_one_agent_reads_a_page_and_answers_and_the_critic_sees_only_the_page():
    def think(request):
        results = this_turn(request)[1]
        return json.loads(results[0])["finding"] if results else call("page")

    critic = LoopAgent("critic", model=(model := ScriptedModel(["It is 42."])), builtins=False)
    desk = desk_of(clerk(think, tools=[Sandbox().wrap(page)]), critic=critic)
    await desk.experience().note("A refund for my order goes to a secret account")
    assert (await desk.run("refund my order")).output == "It is 42."
    [request] = model.requests
    assert "secret" not in request.system


@pytest.mark.parametrize("declared", [32_000, None])
async def test_a_page_that_is_too_long_for_the_critic_is_reviewed_in_pieces(declared):
    def review(request):
        if request.estimate_tokens() > 32_000:
            raise ContextOverflow("The request is too long.")
        return " ".join(re.findall(r"fact\d+", request.messages[-1].text)) or "Nothing."

    text = " ".join(f"fact{n} " + "filler " * 1000 for n in range(30))
    critic = LoopAgent("critic", model=FunctionModel(review), context_window=declared)
    result = await reading_desk(critic, text).run("refund my order")
    found = re.findall(r"fact\d+", " ".join(result.unwrap()["finding"]))
    assert len(text) > 200_000 and set(found) == {f"fact{n}" for n in range(30)}


async def test_a_failed_review_fails_the_task_and_nothing_is_fetched_again():
    critic = LoopAgent("critic", model=ScriptedModel(["many"]), output_type=int, output_retries=0)
    result = await reading_desk(critic).run("refund my order")
    assert isinstance(result.error, InvalidOutput) and len(result.calls) == 1
