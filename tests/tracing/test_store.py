import logging
import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from agentkit import (
    Context,
    NotFound,
    Price,
    Runtime,
    StoreError,
    ToolError,
    TraceStore,
    UsageError,
)
from tests.support import ASK, agent, bank, metered

PROGRAM = """
import atexit, os, sys, time
from agentkit import TraceStore
store = TraceStore(sys.argv[1])
tracer = store.tracer_provider().get_tracer("app")
"""


@pytest.fixture
def traces(tmp_path):
    return TraceStore(tmp_path / "traces.db")


def child(code, *arguments, **options):
    command = [sys.executable, "-c", PROGRAM + code, *map(str, arguments)]
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, **options)


def one_span(traces, name="work", **attributes):
    span = traces.tracer_provider().get_tracer("app").start_span(name, attributes=attributes)
    span.end()
    return f"{span.get_span_context().trace_id:032x}"


async def test_a_run_is_listed_once_over_its_pause_with_its_cost_and_configuration(traces):
    pay, _ = bank(approval=True)
    model = metered(100, price=Price(1000, 1000))

    @agent("clerk", tools=[pay])
    async def clerk(ctx: Context):
        await ctx.call_model(model, ASK)
        await ctx.call_tool("pay", {"cents": 5})
        await ctx.call_model(model, ASK)

    @agent("desk")
    async def desk(ctx: Context):
        return await ctx.delegate(clerk, "pay")

    async with Runtime(tracer_provider=traces.tracer_provider()) as runtime:
        await runtime.start(desk)
        paused = await desk.run("go", run_id="r1")
        assert [(run.status, run.tokens) for run in traces.runs()] == [("paused", 100)]
        await runtime.approve(paused.pending[0].id)
        await runtime.resume("r1")

    [run] = traces.runs()
    assert (run.run_id, run.agent, run.status) == ("r1", "desk", "completed")
    assert (run.tokens, run.usd) == (200, pytest.approx(0.2))
    assert (run.trace_id, run.snapshot_id) == (paused.trace_id, desk.snapshot_id)
    attempts = [span for span in traces.trace("r1") if span.name == "invoke_agent desk"]
    assert [span.status for span in attempts] == ["paused", "completed"]
    assert run.duration == sum(span.duration for span in attempts)


async def test_runs_come_newest_first_and_can_be_filtered(traces):
    @agent("judge")
    async def judge(prompt):
        if prompt == "bad":
            raise ToolError("No good.")

    @agent("caller")
    async def caller(prompt, ctx: Context):
        return await ctx.delegate(ctx.runtime.remote("judge"), prompt)

    async with Runtime(tracer_provider=traces.tracer_provider()) as runtime:
        await runtime.start(judge, caller)
        await judge.run("bad", run_id="1")
        await judge.run("good", run_id="2")
        await caller.run("good", run_id="3")

    assert [run.run_id for run in traces.runs()] == ["3", "2", "1"]
    assert [run.run_id for run in traces.runs(limit=2)] == ["3", "2"]
    assert [run.run_id for run in traces.runs(agent="judge", limit=1)] == ["2"]
    assert [run.error for run in traces.runs(status="failed", limit=1)] == ["ToolError: No good."]


def test_a_trace_is_found_by_its_first_digits_unless_others_share_them(traces):
    ids = [one_span(traces) for _ in range(17)]
    assert traces.trace(ids[0][:12])[0].trace_id == ids[0]
    firsts = [trace_id[0] for trace_id in ids]
    with pytest.raises(UsageError, match="more digits"):
        traces.trace(max(firsts, key=firsts.count))
    for unknown in ("%", "", "\udcff"):
        with pytest.raises(NotFound):
            traces.trace(unknown)


def test_any_text_comes_back_as_it_was(traces):
    text = "'); DROP TABLE spans; -- \0 \udcff 日本"
    [span] = traces.trace(one_span(traces, text, note=text))
    assert (span.name, span.attributes["note"]) == (text, text)


def test_another_librarys_odd_usage_is_not_counted(traces):
    odd = {"gen_ai.usage.input_tokens": "many", "gen_ai.usage.output_tokens": 3}
    assert traces.trace(one_span(traces, **odd))[0].tokens == 3


def test_old_traces_are_pruned_whole(traces):
    tracer = traces.tracer_provider().get_tracer("app")
    tracer.start_span("old", start_time=1).end()
    with tracer.start_as_current_span("began long ago", start_time=1) as kept:
        tracer.start_span("recent").end()
    assert traces.prune(older_than=3600) == 1
    assert len(traces.trace(f"{kept.get_span_context().trace_id:032x}")) == 2


def test_processes_share_a_new_file_and_a_trace_and_lose_nothing_at_exit(tmp_path):
    code = """
from opentelemetry.propagate import extract
parent = extract({"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
atexit.register(lambda: tracer.start_span("at exit", parent).end())
for _ in range(1500):
    tracer.start_span("work", parent).end()
"""
    children = [child(code, tmp_path / "traces.db") for _ in range(3)]
    for process in children:
        process.communicate()
    assert len(TraceStore(tmp_path / "traces.db").trace("abab")) == 3 * 1501


def test_a_killed_process_leaves_what_it_was_doing(traces):
    code = """
from agentkit import FunctionAgent
from opentelemetry import trace
trace.set_tracer_provider(store.tracer_provider())
FunctionAgent(lambda: time.sleep(600), name="stuck").run_sync("wait")
"""
    with child(code, traces.path) as process:
        try:
            while not traces.runs():
                assert process.poll() is None
        finally:
            process.kill()
    assert [(run.agent, run.status) for run in traces.runs()] == [("stuck", "unfinished")]


def test_spans_end_while_the_file_is_locked_and_are_written_later(traces):
    with closing(sqlite3.connect(traces.path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        ids = [one_span(traces) for _ in range(50)]
    assert all(traces.trace(trace_id) for trace_id in ids)


def test_a_failed_write_is_logged_and_tried_again(tmp_path, caplog):
    (folder := tmp_path / "here").mkdir()
    traces = TraceStore(folder / "traces.db")
    folder.rename(tmp_path / "away")
    trace_id = one_span(traces)
    with caplog.at_level(logging.WARNING, "agentkit"):
        assert not traces.force_flush()
    assert "cannot be used" in caplog.text
    (tmp_path / "away").rename(folder)
    assert traces.trace(trace_id)


async def test_a_file_that_is_not_its_own_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but long enough to be read as one")
    async with Runtime(store=f"sqlite:///{tmp_path}/agents.db"):
        pass
    with closing(sqlite3.connect(TraceStore(tmp_path / "newer.db").path)) as db:
        db.execute("PRAGMA user_version = 99")
    causes = {"notes.txt": "not a database", "agents.db": "not of traces", "newer.db": "Upgrade"}
    for name, cause in causes.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=cause):
            TraceStore(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_importing_it_does_not_import_the_sdk():
    code = "import sys; from agentkit import TraceStore; print('opentelemetry.sdk' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_program_that_seeds_random_does_not_write_over_its_traces(tmp_path):
    traces, state = TraceStore(tmp_path / "traces.db"), random.getstate()
    tracer, ids = traces.tracer_provider().get_tracer("test"), []
    for name in ("first", "second"):
        random.setstate(state)
        with tracer.start_as_current_span(name) as span:
            ids.append(f"{span.get_span_context().trace_id:032x}")
    assert [[span.name for span in traces.trace(id)] for id in ids] == [["first"], ["second"]]
