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
    by_run = stored("runs", "approve", "r1")
    assert by_run.code == 2 and f"Answer the item {item['id']} by its own id" in by_run.err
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


def test_several_items_are_answered_at_once_and_a_bad_id_does_not_stop_the_rest(stored):
    first, second, third = (pause(stored, run_id) for run_id in ("r1", "r2", "r3"))
    refused = stored("runs", "approve", first, second, "--arguments", "{}")
    assert refused.code == 2 and "is for one item" in refused.err

    ran = stored("runs", "approve", first, "typo", "r1", second)
    assert [line.split()[0] for line in ran.out.splitlines()] == [first, second]
    assert ran.code == 2 and ran.err.count("error:") == 1 and "'typo'" in ran.err
    assert [item["id"] for item in stored("runs", "pending", "--json").records] == [third]


def test_a_run_id_stands_for_all_items_of_that_run_and_no_others(stored):
    other = pause(stored, "r1")
    stored("run", "app.py:splitter", "1 2", "--run-id", "r2")
    stored("run", "app.py:splitter", "3 4", "--run-id", other)
    assert "but run 'r2' has 2" in stored("runs", "approve", "r2", "--arguments", "{}").err

    assert stored("runs", "approve", "r2").out.count("approved") == 2
    assert stored("runs", "reject", other).out.count("rejected") == 1
    assert [item["run_id"] for item in stored("runs", "pending", "--json").records] == [other] * 2
    assert stored("runs", "resume", "app.py", "r2").out == '["paid 1", "paid 2"]\n'


def test_runs_and_items_are_filtered_and_paged(stored):
    stored("run", "app.py:splitter", "1 2", "--run-id", "a", "--user", "sam", "--tenant", "acme")
    stored("run", "app.py:orders", "A7", "--run-id", "b", "--user", "sam", "--session", "s1")
    stored("run", "app.py:refunds", "3", "--run-id", "c", "--user", "kim", "--tenant", "acme")

    def listed(command):
        return "".join(
            each["run_id"] for each in stored("runs", *command.split(), "--json").records
        )

    for command, expected in {
        "list --user sam": "ba",
        "list --tenant acme --roots-only": "ca",
        "list --session s1": "b",
        "list --waiting-for person": "ca",
        "list --status queued": "",
        "list --after c --limit 1": "b",
        "pending --run a": "aa",
        "pending --tenant acme --user kim": "c",
        "pending --kind in_doubt": "",
    }.items():
        assert listed(command) == expected, command
    assert stored("runs", "list", "--limit", "2").err.endswith("add --after b\n")
    assert stored("runs", "list", "--limit", "3").err == ""
    last = stored("runs", "pending", "--limit", "2").err.split()[-1]
    assert listed(f"pending --after {last}") == "c"


def test_a_user_who_has_no_name_can_approve(stored):
    item = pause(stored, "r1")
    stored.install_plugin("import pwd\npwd.getpwuid = {}.__getitem__\n")
    for variable in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        stored.env.pop(variable, None)
    assert stored("runs", "approve", item).code == 0
    assert stored("runs", "pending", "--json").records == []
