import time

DAY = 86400


def test_a_run_says_which_signal_it_waits_for_and_goes_on_with_its_payload(stored):
    ran = stored("run", "app.py:orders", "A7", "--run-id", "r1")
    assert ran.code == 3 and "paused: waiting for the signal 'delivered', until 2" in ran.err
    assert "agentkit runs signal" in ran.err and "approve" not in ran.err
    [shown] = stored("runs", "show", "r1", "--json").records
    [wait] = shown["waiting_for"]
    assert round((wait["until"] - shown["started_at"]) / DAY) == 3
    until = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(wait["until"]))
    assert f"waits for  the signal 'delivered', until {until}" in stored("runs", "show", "r1").out

    assert "is waiting for 'delivered'" in stored("runs", "signal", "r1", "deliverd").err
    for payload in ('"box"', '"again"'):
        assert stored("runs", "signal", "r1", "delivered", payload, "--key", "e1").code == 0
    assert stored("runs", "resume", "app.py", "r1").out == "shipped box\n"
    shown = stored("runs", "show", "r1").out
    assert "buffered: deliverd null" in shown and "consumed: delivered box" in shown
    assert "again" not in shown


def test_a_bad_signal_is_refused_in_one_line(stored):
    stored("run", "app.py:echo", "hello", "--run-id", "over")
    for arguments, words in [
        ("over delivered", "has ended"),
        ("r9 delivered", "no run 'r9'"),
        ("over delivered box", "needs double quotes"),
    ]:
        ran = stored("runs", "signal", *arguments.split())
        assert (ran.code, ran.err.count("\n")) == (2, 1) and words in ran.err


def test_a_timer_is_reported_in_a_batch_and_does_not_make_a_terminal_ask(cli):
    batch = cli("run", "app.py:orders", "--input", cli.tasks("3600", "9" * 30))
    assert batch.code == 3 and batch.err.count("paused: waiting for a timer, until") == 2
    assert "without a store" in batch.err
    assert cli.start("run", "app.py:orders", "3600", terminal=True).wait().code == 3
    chat = cli("chat", "app.py:orders", input="3600\n")
    assert chat.code == 3 and "waiting for a timer" in chat.err


def test_serve_resumes_a_run_that_gets_its_signal(stored):
    stored("run", "app.py:orders", "A7", "--run-id", "r1")
    server = stored.start("serve", "app.py")
    stored("runs", "signal", "r1", "delivered", '"box"')
    server.expect("Recovered run r1: completed.")
    assert stored.lines("shipped") == ["box"]


def test_serve_recovers_on_a_runtime_that_the_program_makes_itself(stored):
    source = "from agentkit import Runtime\nfrom app import refunds\nruntime = Runtime(store={!r})"
    stored.write("own.py", source.format(stored.env["AGENTKIT_STORE"]))
    stored("run", "own.py", "500", "--run-id", "r1")
    stored("runs", "approve", "r1")
    stored.start("serve", "own.py").expect("Recovered run r1: completed.")


def test_a_command_that_ends_lets_the_tool_of_a_woken_run_finish(stored):
    stored("run", "app.py:orders", "A7", "--run-id", "r1")
    stored("runs", "signal", "r1", "delivered", '"slow"')
    stored.write(
        "quick.py",
        "import anyio, app, os\nfrom app import orders\n"
        "async def wait(prompt):\n"
        "    while not os.path.exists('began'):\n"
        "        await anyio.sleep(0.01)\n"
        "quick = app.FunctionAgent(wait)",
    )
    command = stored.start("run", "quick.py:quick", "hello", "--grace", "50")
    command.expect("for 1 tool call to finish")
    stored.write("go", "")
    assert command.wait().code == 0
    assert stored("runs", "resume", "app.py", "r1").out == "shipped slow\n"
    assert stored.lines("began") == ["slow"]
