"""The reader of a command's output may be slow, or may leave."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.cli.conftest import wait_until

LOUD = """
import logging, multiprocessing
from agentkit import FunctionAgent
from app import mark

logging.basicConfig(format="%(message)s")

async def shout(prompt):
    print("p" * 100_000)
    logging.warning("w" * 100_000)
    mark("done", prompt)
    return "r" * 100_000

def fork():
    child = multiprocessing.get_context("fork").Process(target=print, args=["from a child"])
    child.start()
    child.join()

loud, forks = FunctionAgent(shout), FunctionAgent(fork)
"""


@contextmanager
def piped(shell, *arguments, prefix=(), stdout=subprocess.PIPE, stderr=subprocess.PIPE):
    """Start the command with pipes that nobody reads unless the test does."""
    shell.write("loud.py", LOUD)
    command = [*prefix, sys.executable, "-m", "agentkit", *arguments]
    options = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
    with subprocess.Popen(command, cwd=shell.folder, env=shell.env, **options) as child:
        try:
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT])
def test_a_batch_runs_on_while_its_reader_waits_and_no_output_is_lost(cli, stderr):
    with piped(cli, "run", "loud.py:loud", "--input", cli.tasks(*"abcdef"), stderr=stderr) as child:
        cli.wait_for("done", 6)
        out, err = child.communicate()
    lines = (out + (err or b"")).decode().splitlines()
    assert [line for line in lines if line.endswith("r")] == [
        f"{number}: {'r' * 100_000}" for number in range(1, 7)
    ]
    assert (lines.count("p" * 100_000), lines.count("w" * 100_000)) == (6, 6)
    assert (child.returncode, lines[-1]) == (0, "6 completed.")


def test_sigterm_does_not_wait_for_a_reader_that_has_stalled(cli):
    with piped(cli, "run", "loud.py:loud", "--input", cli.tasks("a")) as child:
        cli.wait_for("done")
        child.terminate()
        assert child.wait(50) in (1, 143)  # The code depends on whether the line had finished.


@pytest.mark.parametrize("stderr", [subprocess.DEVNULL, subprocess.STDOUT])
def test_a_closed_pipe_lets_running_tools_finish(stored, stderr):
    app = (stored.folder / "app.py").read_text()
    gate = 'if parcel == "gate":\n        while not Path("open").exists():\n            pass\n    '
    stored.write("app.py", app.replace('if parcel == "flaky"', gate + 'if parcel == "flaky"'))
    command = ("run", "app.py:depot", "--input", stored.tasks("gate", "slow"), "--json")
    with piped(stored, *command, "--grace", "600", stderr=stderr) as child:
        stored.wait_for("began", 2)
        child.stdout.close()
        stored.write("open", "")  # The first result now finds the pipe closed.
        finished = ("runs", "list", "--status", "completed", "--json")
        wait_until(lambda: stored(*finished).records)
        assert child.poll() is None
        stored.write("go", "")
        assert child.wait(50) == 1
    assert [record["status"] for record in stored(*command).records] == ["completed"] * 2
    assert sorted(stored.lines("began")) == ["gate", "slow"]


def test_a_closed_pipe_stops_the_batch_and_says_what_is_left(cli):
    with piped(cli, "run", "app.py:waiter", "--input", cli.tasks("quick", "endless")) as child:
        child.stdout.close()
        assert child.wait(50) == 1
        assert child.stderr.read().endswith(b"1 completed, 1 unfinished.\n")


def test_closed_standard_error_does_not_stop_the_batch(cli):
    with piped(cli, "run", "app.py:echo", "--input", cli.tasks("a", "b"), "--json") as child:
        child.stderr.close()
        assert [json.loads(line)["output"] for line in child.stdout] == ["a", "b"]
        assert child.wait(50) == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It needs a device that is full.")
def test_a_full_disk_is_reported(cli):
    with open("/dev/full", "w") as full, piped(cli, "run", "app:echo", "a", stdout=full) as child:
        assert child.wait(50) == 1
        assert b"Cannot write to standard output: No space left" in child.stderr.read()


def test_sighup_is_ignored_under_nohup(cli):
    with piped(cli, "run", "app.py:depot", "slow next", prefix=["nohup"]) as child:
        cli.wait_for("began")
        child.send_signal(signal.SIGHUP)
        cli.write("go", "")
        assert child.stdout.read() == b"shipped slow, shipped next\n"


def test_a_forked_child_can_print(cli):
    cli.write("loud.py", LOUD)
    assert cli("run", "loud.py:forks", "go").out == "from a child\n"
