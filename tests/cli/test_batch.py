import json
import subprocess
import sys

ECHO = ("run", "app.py:echo", "--json", "--input")


def outputs(child):
    return [record["output"] for record in child.records]


def test_bad_lines_are_named_and_the_rest_run(cli):
    lines = [
        b'{"prompt": "one", "id": 7, "extra": true}',
        b'{"prompt": "cut',
        b"",
        b'{"query": "misnamed"}',
        b'"bare"',
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": 5}',
        b'{"prompt": "x", "tags": "urgent"}',
        b'{"prompt": "x", "run_id": ["a"]}',
        b"[" * 100_000,
        b'{"prompt": "details", "data": {"n": 1}, "tags": ["a"], "user_id": 42}',
    ]
    ran = cli(*ECHO, cli.write("tasks.jsonl", b"\n".join(lines)))
    first, *bad, last = ran.records
    assert ran.code == 1
    assert (first["line"], first["id"], first["output"]) == (1, 7, "one")
    assert last["output"] == {"data": {"n": 1}, "tags": ["a"], "user": "42"}
    assert [(r["line"], r["status"]) for r in bad] == [(n, "failed") for n in (2, *range(4, 11))]
    assert (
        'line 4: error: The line needs a "prompt" field, but its fields are ["query"].' in ran.err
    )
    assert "line 6: error: The line is not utf-8 text." in ran.err
    assert ran.err.endswith("2 completed, 8 failed.\n")


def test_a_file_from_windows_gives_the_same_results(cli):
    text = '\ufeff{"prompt": "café\u2028ok"}\r\n\r\n  {"prompt": "two"}  '
    assert outputs(cli(*ECHO, cli.write("a.jsonl", text))) == ["café\u2028ok", "two"]
    wide = cli(*ECHO, cli.write("b.jsonl", text.encode("utf-16-le")), "--encoding", "utf-16")
    assert outputs(wide) == ["café\u2028ok", "two"]


def test_lines_overlap_up_to_the_concurrency_and_print_in_order(cli):
    tasks = cli.tasks("a", "quick", "b", "c", "d")
    child = cli.start("run", "app.py:waiter", "--input", tasks, "--concurrency", "3")
    cli.wait_for("waiting", 4)
    assert sorted(cli.lines("waiting")) == ["a", "b", "c", "quick"]
    cli.write("go", "")
    assert child.wait().out.splitlines() == [
        f"{n}: waited for {prompt}" for n, prompt in enumerate(["a", "quick", "b", "c", "d"], 1)
    ]


def test_lines_of_one_session_take_turns(cli):
    lines = [
        {"prompt": "a", "session_id": "s"},
        {"prompt": "b", "session_id": "s"},
        {"prompt": "c"},
    ]
    child = cli.start("run", "app.py:waiter", "--input", "-")
    child.type("\n".join(map(json.dumps, lines)))
    child.close_input()
    cli.wait_for("waiting", 2)
    assert sorted(cli.lines("waiting")) == ["a", "c"]
    cli.write("go", "")
    assert child.wait().code == 0


def test_a_line_runs_once_wherever_it_moves_and_a_repeated_line_runs_again(stored):
    command = ("run", "app.py:depot", "--json", "--input")
    stored(*command, stored.tasks("a", "b"))
    again = stored(*command, stored.tasks("new", "b", "a", "a"))
    assert outputs(again) == ["shipped new", "shipped b", "shipped a", "shipped a"]
    assert sorted(stored.lines("shipped")) == ["a", "a", "b", "new"]
    assert "4 completed (2 from the store)" in again.err
    stored(*command, "tasks.jsonl", "--batch", "tomorrow")
    assert len(stored.lines("shipped")) == 8


def test_failed_lines_run_again_only_on_request(stored):
    command = ("run", "app.py:depot", "--json", "--input", stored.tasks("a", "flaky"))
    assert stored(*command).code == 1
    stored.write("go", "")
    assert stored(*command).code == 1
    assert stored(*command, "--retry-failed").code == 0
    assert outputs(stored(*command)) == ["shipped a", "shipped flaky"]
    assert stored.lines("shipped") == ["a", "flaky"]


def test_a_line_whose_tool_may_have_acted_is_put_to_a_person(stored):
    command = ("run", "app.py:depot", "--input", stored.tasks("slow"), "--retry-failed")
    assert stored(*command, "--timeout", "2").code == 1
    stored.write("go", "")
    assert "may or may not have had its effect" in stored(*command).err
    assert stored.lines("began") == ["slow"]


def test_a_terminal_gets_a_progress_bar_and_plain_results(cli):
    tasks = cli.tasks("quick", "[red]b[/red]")
    child = cli.start("run", "app.py:waiter", "--input", tasks, terminal=True)
    child.expect("1/2")
    cli.write("go", "")
    assert child.wait().code == 0
    assert "2: waited for [red]b[/red]" in child.out


def test_a_reader_that_leaves_ends_the_batch_quietly(cli):
    command = [sys.executable, "-m", "agentkit", "run", "app.py:waiter", "--input"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, cli.tasks("quick", "b")], cwd=cli.folder, **pipes) as child:
        assert child.stdout.readline() == b"1: waited for quick\n"
        child.stdout.close()
        cli.write("go", "")
        assert child.stderr.read() == b""
    assert child.returncode == 1


def test_a_json_array_is_refused_whole_and_not_run_in_part(cli):
    array = cli.write("tasks.json", '[\n{"prompt": "a"},\n{"prompt": "b"}\n]')
    ran = cli("run", "app.py:depot", "--input", array)
    assert ran.code == 2 and "one JSON array" in ran.err and cli.lines("began") == []


def test_a_line_waits_behind_a_paused_line_of_its_session(stored):
    lines = "".join(json.dumps({"prompt": n, "session_id": "s"}) + "\n" for n in "12")
    command = "run", "app.py:refunds", "--json", "--input", stored.write("a.jsonl", lines)
    for statuses in ["paused", "waiting"], ["completed", "paused"]:
        ran = stored(*command)
        assert (ran.code, [record["status"] for record in ran.records]) == (3, statuses)
        stored("runs", "approve", stored("runs", "pending", "--json").records[0]["id"])
    assert outputs(stored(*command)) == ["paid 1", "paid 2"]


def test_a_first_line_that_only_looks_like_an_array_and_a_bad_capability_fail_alone(cli):
    lines = '[cut\n{"prompt": "x", "capability": 5}\n{"prompt": "last"}\n'
    ran = cli(*ECHO, cli.write("tasks.jsonl", lines))
    assert [record["status"] for record in ran.records] == ["failed", "failed", "completed"]
    assert 'line 2: error: "capability" must be a string, but got 5.' in ran.err
