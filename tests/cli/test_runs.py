import signal


def pause(stored, run_id):
    ran = stored("run", "app.py:refunds", "500", "--run-id", run_id, "--json")
    assert ran.code == 3
    return ran.records[0]["pending"][0]["id"]


def test_a_run_is_listed_approved_resumed_and_shown(stored):
    item = pause(stored, "r1")
    assert stored("runs", "list").out.splitlines()[1].split()[:3] == ["r1", "paused", "refunds"]
    waiting = stored("runs", "pending").out
    assert item in waiting and 'pay {"cents": 500}' in waiting

    first = stored("runs", "approve", item, "--by", "night shift", "--arguments", '{"cents": 300}')
    assert 'pay {"cents": 500}, changed to {"cents": 300}' in first.out
    second = stored("runs", "reject", item)
    assert second.code == 2 and "already answered: approve by night shift" in second.err
    assert stored("runs", "resume", "app.py", "r1").out == "paid 300\n"
    assert stored.lines("paid") == ["300"]
    shown = stored("runs", "show", "r1").out
    assert 'completed: pay {"cents": 300}' in shown and "approved by night shift" in shown


def test_a_rejection_gives_the_agent_its_reason(stored):
    stored("runs", "reject", pause(stored, "r1"), "--reason", "Too late")
    resumed = stored("runs", "resume", "app.py", "r1")
    assert resumed.code == 1 and "Too late" in resumed.err
    [shown] = stored("runs", "show", "r1", "--json").records
    assert (shown["status"], shown["error"]["type"]) == ("failed", "Rejected")
    assert stored.lines("paid") == []


def test_a_cancelled_run_can_be_pruned_and_a_paused_one_cannot(stored):
    pause(stored, "r1")
    pause(stored, "r\x1b[2J")
    assert stored("runs", "cancel", "r1").code == 0
    [listed] = stored("runs", "list", "--status", "cancelled", "--json").records
    assert listed["run_id"] == "r1"
    assert "is not an age" in stored("runs", "prune", "--older-than", "30").err
    assert stored("runs", "prune", "--older-than", "1h").out == "Erased 0 run(s).\n"
    assert stored("runs", "prune", "--older-than", "0s").out == "Erased 1 run(s).\n"
    [_, row] = stored("runs", "list").out.splitlines()
    assert row.startswith("r\\x1b[2J  paused")


def test_a_call_in_doubt_is_resolved_and_not_made_again(stored):
    child = stored.start("run", "app.py:depot", "slow", "--run-id", "r1", "--grace", "0")
    stored.wait_for("began")
    child.signal(signal.SIGINT).wait()
    [paused] = stored("runs", "resume", "app.py", "r1", "--json").records
    [item] = paused["pending"]
    assert item["kind"] == "in_doubt"
    assert "needs double quotes" in stored("runs", "resolve", item["id"], "by hand").err
    assert "resolved by" in stored("runs", "resolve", item["id"], '"by hand"').out
    assert stored("runs", "resume", "app.py", "r1").out == "by hand\n"
    assert stored.lines("began") == ["slow"]


def test_a_wrong_store_or_id_is_one_line_and_makes_no_file(cli):
    cli.write("empty.db", "")
    for arguments, code, words in [
        ("list", 2, "Name the store"),
        ("pending --store sqlite:///typo.db", 2, "There is no store at"),
        ("list --store sqlite:///app.py", 1, "not a SQLite database"),
        ("show r9 --store sqlite:///empty.db", 2, "no run 'r9'"),
    ]:
        ran = cli("runs", *arguments.split())
        assert (ran.code, ran.err.count("\n")) == (code, 1) and words in ran.err
    assert not (cli.folder / "typo.db").exists()


def test_a_run_that_is_over_cannot_be_cancelled_and_keeps_its_result(stored):
    stored("run", "app.py:echo", "hello", "--run-id", "r1")
    ran = stored("runs", "cancel", "r1")
    assert ran.code == 2 and "already over" in ran.err
    assert stored("runs", "resume", "app.py", "r1").out == "hello\n"


def test_a_run_id_is_refused_for_another_task(stored):
    stored("run", "app.py:depot", "a", "--run-id", "r1")
    ran = stored("run", "app.py:depot", "b", "--run-id", "r1")
    assert ran.code == 2 and "was used with another task" in ran.err
    assert stored.lines("shipped") == ["a"]
