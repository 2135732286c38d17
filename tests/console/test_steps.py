"""The tree of steps that is read from a run's journal."""

import shutil
from pathlib import Path

import pytest

from agentkit import FunctionAgent, Price, Runtime, ToolError, tool
from agentkit.plugin import Inspector
from agentkit.testing import FakeClock
from agentkit_bdi import BDIAgent
from tests.console.agents import all_designs, refunder
from tests.support import ASK, metered


async def run(runtime, agent, prompt="go", *, record_events=True):
    handle = await runtime.submit(agent, prompt, run_id="run", record_events=record_events)
    return await handle.result()


async def rows_of(runtime):
    return (await Inspector(runtime).steps("run"))["spans"]


def outline(rows):
    depths = {None: -1}
    for row in rows:
        depths[row["id"]] = depths[row["parent"]] + 1
    return [
        "  " * depths[row["id"]] + f"{row['name']} [{row['status']}]".removesuffix(" [completed]")
        for row in rows
    ]


async def test_routes_and_awards_have_their_reasons_and_child_runs_their_steps(runtime):
    await runtime.start(*(agents := all_designs()))
    await run(runtime, agents[0], "collect my parcel")
    rows = await rows_of(runtime)
    assert outline(rows) == [
        "invoke_agent desk",
        "  route couriers",
        "  invoke_agent couriers",
        "    award bike",
        "    invoke_agent couriers.bike",
        "      invoke_agent bike",
    ]
    assert "over van (11)" in rows[3]["attributes"]["agentkit.reason"]
    assert all(row["start"] is not None and row["duration"] is not None for row in rows)


async def test_a_plan_holds_its_calls_and_a_failed_one_is_marked(runtime):
    @tool
    async def pay() -> None:
        raise ToolError("It was declined.")

    agent = BDIAgent("clerk", tools=[pay])
    agent.plan("settle", name="card", steps=[lambda it: it.ctx.call_tool("pay", {})])
    agent.plan("settle", name="invoice", steps=[lambda it: "sent"])
    await run(runtime, agent, "settle")
    rows = await rows_of(runtime)
    assert outline(rows) == [
        "invoke_agent clerk",
        "  plan card [failed]",
        "    execute_tool pay [failed]",
        "  plan invoice",
    ]
    assert rows[2]["error"] == "ToolError: It was declined."


async def test_work_that_waits_is_shown_and_its_time_spans_the_pause(runtime):
    clerk = refunder()

    async def front(prompt, ctx):
        return await ctx.delegate(clerk, prompt)

    await runtime.start(agent := FunctionAgent(front))
    with FakeClock() as clock:
        paused = await run(runtime, agent)
        waiting = await rows_of(runtime)
        await clock.advance(3600)
        await runtime.approve(paused.pending[0].id, by="sam")
        await runtime.resume("run")
        rows = await rows_of(runtime)
    assert outline(waiting) == [
        "invoke_agent front [paused]",
        "  invoke_agent clerk [waiting]",
        "    execute_tool refund [waiting]",
        "      wait for a person (approval) [waiting]",
    ]
    assert [(row["id"], row["status"]) for row in rows] == [(w["id"], "completed") for w in waiting]
    assert all(3599 < row["duration"] < 3700 for row in rows)
    assert rows[-1]["attributes"]["answered by"] == "sam"


async def test_a_run_that_records_no_events_has_a_tree_and_costs_but_no_times(runtime):
    async def think(prompt, ctx):
        await ctx.call_model(metered(1000, price=Price(1000, 1000)), ASK)
        ctx.charge(usd=2)

    async def front(prompt, ctx):
        return await ctx.delegate(FunctionAgent(think), prompt)

    result = await run(runtime, FunctionAgent(front), record_events=False)
    rows = await rows_of(runtime)
    assert outline(rows) == ["invoke_agent front", "  invoke_agent think", "    chat", "    charge"]
    assert [row["usd"] for row in rows] == [result.usage.usd, 3, 1, 2]
    assert [row["start"] for row in rows] == [0, None, None, None]


@pytest.mark.parametrize("name", ["format1.db", "paused1.db", "shop1.db"])
async def test_the_runs_of_an_earlier_release_have_their_steps(name, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "crash" / name, tmp_path)
    async with Runtime(store=f"sqlite:///{tmp_path / name}") as runtime:
        runs = await runtime.runs(roots_only=True)
        assert runs
        for info in runs:
            rows = (await Inspector(runtime).steps(info.run_id))["spans"]
            result = (await runtime.inspect(info.run_id)).result
            assert {f"execute_tool {call.tool}" for call in result.calls} <= {
                r["name"] for r in rows
            }
            assert rows[0]["tokens"] >= result.usage.total_tokens
