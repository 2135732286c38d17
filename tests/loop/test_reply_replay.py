"""A turn that paused after an unusable reply resumes, whichever release wrote its journal.

Release 0.1 wrote `replies1.db`, by running this file as a script. Never write it again.
"""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from agentkit import ContextOverflow, FunctionAgent, ModelResponse, Runtime, ToolCall, tool
from agentkit.testing import ScriptedModel
from agentkit_loop import LoopAgent

FROZEN = Path(__file__).with_name("replies1.db")
PAY = ToolCall("p", "pay", "{}")
REJECTED = ModelResponse(tool_calls=[PAY], finish_reason="schema_enforcement_failed")
# The replies before the pause. Release 0.1 judged the first one differently from today's loop.
SCRIPTS = {
    "rejected": [REJECTED],
    "empty": ["", "not JSON", PAY],
    "thinking": ["<think>Hm.</think>[0]", PAY],
    "fence": ["```json\n[0]", PAY],
}


def url_of(folder):
    return f"sqlite:///{folder}/agents.db"


def payer(replies, paid):
    pay = tool(lambda: paid.append("paid"), name="pay", approval=True)
    return LoopAgent("payer", model=ScriptedModel(replies), tools=[pay], output_type=list[int])


async def resume(folder, run_id, agent):
    async with Runtime(store=url_of(folder)) as runtime:
        await runtime.start(agent)
        await runtime.approve((await runtime.pending(run_id=run_id))[0].id)
        return await runtime.resume(run_id)


async def pause(folder, run_id, agent):
    async with Runtime(store=url_of(folder)) as runtime:
        await runtime.start(agent)
        assert (await agent.run("go", run_id=run_id)).status == "paused"


@pytest.mark.parametrize("name", SCRIPTS)
async def test_a_turn_that_0_1_paused_goes_on(tmp_path, name):
    shutil.copy(FROZEN, tmp_path / "agents.db")
    result = await resume(tmp_path, name, payer(["<think>Hm.</think>[1]"], paid := []))
    assert (result.unwrap(), paid) == ([1], ["paid"])


async def test_its_new_replies_are_judged_by_todays_rules(tmp_path):
    shutil.copy(FROZEN, tmp_path / "agents.db")
    result = await resume(tmp_path, "rejected", payer([REJECTED], paid := []))
    assert "schema_enforcement_failed" in str(result.error) and paid == ["paid"]


async def test_a_turn_that_asked_again_and_then_paused_goes_on(tmp_path):
    overflow = ContextOverflow("too long")
    overflow.context_window, overflow.input_tokens = 400, 900
    replies = [
        ModelResponse(tool_calls=[PAY], finish_reason="malformed"),
        ModelResponse("Looking.", finish_reason="pause_turn"),
        "not JSON",
        "",
        overflow,
        "A summary.",
        PAY,
    ]
    await pause(tmp_path, "new", payer(replies, []))
    result = await resume(tmp_path, "new", payer(["[1]"] * 2, paid := []))
    assert (result.unwrap(), paid) == ([1], ["paid"])


async def test_a_new_reply_is_refused_while_another_branch_is_still_replaying(tmp_path):
    def boss(replies, first_is_done):
        agent = payer(replies, paid)

        async def first(ctx):
            result = await ctx.delegate(agent, "pay")
            first_is_done.set()
            return str(result.error)

        async def second(ctx):
            await first_is_done.wait()
            return ctx.record("late", lambda: 1)

        async def both(task, ctx):
            return await ctx.gather(first, second)

        return FunctionAgent(both, name="boss")

    paid, already = [], anyio.Event()
    already.set()
    await pause(tmp_path, "both", boss([PAY], already))
    result = await resume(tmp_path, "both", boss([REJECTED], anyio.Event()))
    assert "schema_enforcement_failed" in result.unwrap()[0] and paid == ["paid"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, replies in SCRIPTS.items():
            anyio.run(pause, folder, name, payer(replies, []))
        with closing(sqlite3.connect(f"{folder}/agents.db")) as db:
            db.execute("VACUUM INTO ?", [str(FROZEN)])
