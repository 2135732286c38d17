"""The databases that format 1 wrote open whole. `fill` is how they were made."""

import shutil
from pathlib import Path

import pytest

from agentkit import Budget, FunctionAgent, ToolError, TraceStore
from agentkit.testing import ScriptedModel
from agentkit_bdi import StoreBeliefs
from agentkit_blackboard import Orchestrator
from agentkit_loop import LoopAgent
from tests.crash.story import ONCE, TASK, company, finish, ledger_of, url_of

HERE = Path(__file__).parent
LETTER = "Grüße aus 東京. " * 100  # long enough to be stored compressed
EFFECTS = ["audit", "box", "charge", "notify", "stock", "think"]


async def refuse(prompt):
    raise ToolError("out of stock")


def monthly():
    return Budget(tokens=1_000_000, key="monthly")


async def fill(folder):
    traces = TraceStore(folder / "traces.db")
    tracing = {"tracer_provider": traces.tracer_provider()}
    async with company(folder, url_of(folder), **tracing) as (runtime, desk, _, packer):
        writer = LoopAgent("writer", model=ScriptedModel([LETTER]))
        front = Orchestrator("front", agents=[writer], embedder="lexical")
        await runtime.start(front, failing := FunctionAgent(refuse))
        await front.run("write a letter", run_id="letter", user_id="kim", session_id="post")
        await failing.run("a fern", run_id="fern")
        await front.experience(user_id="kim").note("Kim signs in green ink")
        await packer.memory.update({"door": "the back one"}, user_id="sam")
        await StoreBeliefs(runtime.store, "depot").set("shelf.7", {"ferns": 3})
        await desk.run(TASK, run_id="order", user_id="sam", session_id="chat", budget=monthly())
        await runtime.idle()
    traces.shutdown()
    assert sorted(ledger_of(folder)) == EFFECTS


@pytest.fixture
def folder(tmp_path):
    shutil.copy(HERE / "format1.db", tmp_path / "agents.db")
    shutil.copy(HERE / "traces1.db", tmp_path / "traces.db")
    (tmp_path / "ledger").write_text("\n".join([*EFFECTS, ""]))
    return tmp_path


async def test_finished_runs_and_all_that_agents_keep_are_read(folder):
    async with company(folder, url_of(folder)) as (runtime, _, _, packer):
        writer = LoopAgent("writer", model=ScriptedModel([]))
        front = Orchestrator("front", agents=[writer], embedder="lexical")
        await runtime.start(front, writer)
        again = await front.run("write a letter", run_id="letter", user_id="kim", session_id="post")
        assert again.output == LETTER
        failed = (await runtime.inspect("fern")).result
        assert isinstance(failed.error, ToolError) and "out of stock" in str(failed.error)

        turns = await writer.sessions.messages("post", user_id="kim")
        assert [turn.text for turn in turns] == ["write a letter", LETTER]
        assert [e.kind for e in await front.board("post", user_id="kim").read()] == [
            "task",
            "result",
        ]
        known = front.experience(user_id="kim")
        assert [note.text for note in await known.notes("ink")] == ["Kim signs in green ink"]
        assert [(e.agent, e.outcome) for e in await known.episodes("letter")] == [
            ("writer", "completed")
        ]
        assert [f.value for f in await packer.memory.search("door", user_id="sam")] == [
            "the back one"
        ]
        await (beliefs := StoreBeliefs(runtime.store, "depot")).refresh()
        assert beliefs.get("shelf.7") == {"ferns": 3}


async def test_a_run_paused_under_all_four_designs_goes_on_and_repeats_nothing(folder):
    async with company(folder, url_of(folder)) as (runtime, desk, ops, _):
        [item] = await runtime.pending()
        assert (item.kind, item.arguments) == ("approval", {"what": "label"})
        result, doubts = await finish(runtime, desk, folder)
        await (budget := monthly()).refresh(runtime.store)
    assert result.unwrap().count("receipt-") == 5 and not doubts
    assert ledger_of(folder) == dict.fromkeys({*EFFECTS, *ONCE, "answer"}, 1)
    assert (ops.beliefs["orders"], budget.used) == (1, pytest.approx(200 / 1_000_000))


def test_traces_are_read(folder):
    traces = TraceStore(folder / "traces.db")
    runs = {run.run_id: (run.status, run.tokens) for run in traces.runs()}
    names = {span.name for span in traces.trace("order")}
    traces.shutdown()
    assert (runs["order"], runs["fern"]) == (("paused", 100), ("failed", 0))
    assert {"invoke_workflow desk", "invoke_agent packer", "execute_tool act"} <= names
