"""Each child here would wait for ever, so its exit shows that the signal stopped it."""

from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import pytest

from agentkit import TraceStore


@pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGHUP])
def test_an_interrupted_batch_prints_what_it_has_and_goes_on_later(stored, number):
    tasks = stored.tasks("a", "quick", "b", "c")
    command = ("run", "app.py:waiter", "--input", tasks, "--json", "--concurrency", "2")
    child = stored.start(*command)
    stored.wait_for("waiting", 3)
    assert child.signal(number).wait().code == 128 + number
    assert [record["line"] for record in child.records] == [2]
    assert "1 completed, 3 unfinished." in child.err and "Traceback" not in child.err

    stored.write("go", "")
    again = stored(*command)
    assert [record["status"] for record in again.records] == ["completed"] * 4
    assert stored.lines("waiting").count("quick") == 1


@pytest.mark.parametrize("number", [SIGINT, SIGHUP])
def test_a_tool_that_has_begun_may_finish_and_no_other_begins(stored, number):
    command = ("run", "app.py:depot", "slow next", "--run-id", "r1", "--grace", "600")
    child = stored.start(*command)
    stored.wait_for("began")
    child.signal(number).expect("Stopping")
    child.signal(SIGHUP)  # A terminal that closes may send it again.
    stored.write("go", "")
    assert child.wait().code == 128 + number
    assert stored.lines("began") == ["slow"] and "--run-id r1" in child.err

    assert stored(*command).out == "shipped slow, shipped next\n"
    assert stored.lines("shipped") == ["slow", "next"]


def test_a_sync_tool_that_hangs_is_left_in_doubt_and_its_trace_is_kept(stored):
    command = ("run", "app.py:depot", "--input", stored.tasks("first slow"), "--json")
    child = stored.start(*command, "--grace", "0.1", "--traces", "traces.db")
    stored.wait_for("began", 2)
    assert child.signal(SIGINT).wait().code == 130
    [run] = TraceStore(stored.folder / "traces.db").runs()
    assert run.status == "interrupted"

    again = stored(*command)
    [item] = again.records[0]["pending"]
    assert (again.code, item["kind"]) == (3, "in_doubt")
    assert "needs double quotes" in stored("runs", "resolve", item["id"], "found").err
    assert stored("runs", "resolve", item["id"], '"found"').code == 0
    assert stored(*command).records[0]["output"] == "shipped first, found"
    assert stored.lines("began") == ["first", "slow"]


def test_a_second_signal_ends_a_blocked_event_loop(cli):
    child = cli.start("run", "app.py:block", "hi")
    cli.wait_for("waiting")
    assert child.signal(SIGINT).signal(SIGTERM).wait().code in (130, 143)


def test_a_killed_batch_goes_on_without_repeating_an_effect(cli):
    app = (cli.folder / "app.py").read_text()
    own = "from agentkit import Runtime\nruntime = Runtime(store='sqlite:///a.db', lease=1.5)\n"
    cli.write("app.py", app + own)
    command = ("run", "app.py:depot", "--input", cli.tasks("a", "slow", "b"), "--json")
    child = cli.start(*command, "--concurrency", "1")
    cli.wait_for("began", 2)
    child.signal(SIGKILL).wait()
    assert [r["status"] for r in cli(*command).records] == ["completed", "paused", "completed"]
    assert cli.lines("began") == ["a", "slow", "b"]


def test_an_interrupted_resume_stays_open(stored):
    paused = stored("run", "app.py:refunds", "5", "--data", '{"then_wait": 1}', "--json")
    [item] = paused.records[0]["pending"]
    stored("runs", "approve", item["id"])
    child = stored.start("runs", "resume", "app.py", item["run_id"])
    stored.wait_for("waiting")
    assert child.signal(SIGINT).wait().code == 130
    stored.write("go", "")
    assert stored("runs", "resume", "app.py", item["run_id"]).out == "paid 5\n"
    assert stored.lines("paid") == ["5"]
