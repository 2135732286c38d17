import subprocess
import sys

import pytest


def test_a_task_prints_its_output_with_markup_and_control_characters_as_text(cli):
    ran = cli("run", "app.py:echo", "[bold]café[/] \x1b[2J\x9b1m\rover \u202eevil\nnext")
    assert ran.code == 0
    assert ran.out.endswith("[bold]café[/] \\x1b[2J\\x9b1m\\rover \\u202eevil\nnext\n")


def test_json_has_standard_output_to_itself(cli):
    ran = cli("run", "app:echo", "details", "--data", '{"n": 1}', "--user", "u1", "--json")
    [record] = ran.records
    assert (record["status"], record["agent"]) == ("completed", "echo")
    assert record["output"] == {"data": {"n": 1}, "tags": [], "user": "u1"}
    assert "a stray print" in ran.err


def test_numbers_that_json_lacks_are_printed_as_null(stored):
    expected = {"mean": None, "range": [None, 1.5], "text": "NaN"}
    for arguments in [
        ("run", "app.py:echo", "nan", "--run-id", "r1"),
        ("run", "app.py:echo", "--input", stored.tasks("nan")),
        ("runs", "show", "r1"),
    ]:
        assert stored(*arguments, "--json").records[0]["output"] == expected


def test_a_crash_names_its_place_and_has_a_traceback_only_on_request(cli):
    ran = cli("run", "app.py:echo", "crash")
    assert ran.code == 1
    assert ran.err.endswith("\nerror: ValueError: first line second line\n")
    assert "app.py, line" in ran.err and "Traceback" not in ran.err
    assert "Traceback" in cli("--verbose", "run", "app.py:echo", "crash").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run app.py:ecko hi", "Did you mean 'echo'?"),
        ("run app.py:mark hi", "is a function, not an agent"),
        ("run app.py hi", "several agents (echo, refunds,"),
        ("run nowhere.py:echo hi", "There is no file nowhere.py."),
        ("run broken.py:a hi", "broken.py at line 2: KeyError: 'KEY'"),
        ("run app.py:echo", "Give a task after the program's name"),
        ("run app.py:echo hi --input tasks.jsonl", "but not both"),
        ("run app.py:echo --input gone.jsonl", "Cannot read gone.jsonl: No such file"),
        ("run app.py:echo hi --data [1]", "--data takes a JSON object"),
        ("run app.py:echo hi --concurrency 0", "--concurrency"),
        ("run app.py:echo hi --data {", "--data: "),
        ("run app.py:echo --input app.py --run-id r", "are fields of each line"),
        ("run app.py:echo --input app.py --encoding klingon", "Cannot read app.py as klingon"),
        ("run empty.py hi", "empty.py has no agent"),
        ("run my-app:echo hi", "neither a .py file nor a module"),
        ("chat app.py:echo --instructions brief", "has its own skills and instructions"),
        ("serve app.py --mcp --protocol mcp", "either --mcp or --protocol"),
        ("runs list", "Name the store"),
        ("runs list --store sqlite:///typo.db", "There is no store at"),
        ("trace", "There is no file traces.db."),
    ],
)
def test_misuse_is_one_line_and_leaves_no_file(cli, arguments, message):
    cli.write("broken.py", "settings = {}\nsettings['KEY']\n")
    cli.write("empty.py", "")
    ran = cli(*arguments.split())
    assert (ran.code, ran.out) == (2, "")
    assert ran.err.startswith("error: ") and ran.err.count("\n") == 1
    assert message in ran.err
    assert not list(cli.folder.glob("*.db"))


def test_the_other_agents_of_the_file_are_started(cli):
    assert cli("run", "app.py:forward", "hello", "--json").records[0]["output"] == "hello"


def test_a_file_with_its_own_runtime_runs_on_it(cli):
    cli.write(
        "in/json.py",
        "from agentkit import FunctionAgent, Runtime\n"
        "from sibling import WORD\n"
        "runtime = Runtime(deps=WORD)\n"
        "far = runtime.remote('elsewhere')\n"
        "only = FunctionAgent(lambda ctx: ctx.deps, name='only')\n",
    )
    cli.write("in/sibling.py", "WORD = 'pool'")
    assert cli("run", "in/json.py:only", "hi").out == "pool\n"
    assert "its own Runtime" in cli("run", "in/json.py:only", "hi", "--store", "memory://").err


def test_a_pause_with_no_store_and_no_terminal_says_what_is_missing(cli):
    ran = cli("run", "app.py:refunds", "500")
    assert ran.code == 3
    assert 'pay {"cents": 500}' in ran.err and "--store" in ran.err
    assert cli.lines("paid") == []


def test_a_pause_with_no_store_is_put_to_the_terminal(cli):
    child = cli.start("run", "app.py:refunds", "500", terminal=True)
    child.expect("Approve? [y/N]")
    child.type("y\n")
    assert child.wait().code == 0
    assert cli.lines("paid") == ["500"]


def test_the_terminal_says_what_an_answer_means_while_a_run_is_undoing(cli):
    cli.write(
        "undoes.py",
        """
from agentkit import FunctionAgent, OutcomeUnknown, tool

tries = []

async def refund(arguments, output, ctx):
    tries.append(1)
    if len(tries) == 1:
        raise ConnectionError
    open("refunded", "w").write("once")

@tool(undo=refund)
async def charge() -> str:
    raise OutcomeUnknown("The bank did not answer.")

async def order(ctx):
    await ctx.call_tool("charge")

shop = FunctionAgent(order, tools=[charge], undo_on_failure=True)
""",
    )
    child = cli.start("run", "undoes.py", "go", terminal=True)
    for question in ("Did it happen, so that it must be undone?", "Try the undo again?"):
        child.expect(f"{question} [y/N]")
        child.type("y\n")
    assert (child.wait().code, cli.lines("refunded")) == (1, ["once"])


def test_a_sync_tool_that_outlasts_the_timeout_does_not_hold_the_exit(cli):
    ran = cli("run", "app.py:depot", "slow", "--timeout", "0.3")
    assert ran.code == 1 and "did not finish in 0.3 s" in ran.err


@pytest.mark.parametrize("call", ["run_in_thread", "asyncio.to_thread"])
def test_exit_handlers_run_although_a_thread_hangs(cli, call):
    cli.write(
        "hangs.py",
        f"""
import anyio, asyncio, atexit, sys, time
from agentkit import FunctionAgent

@atexit.register
def save():
    time.sleep(1.2)  # This is longer than the command waits for threads.
    print("saved")

def run_in_thread(function):
    return anyio.to_thread.run_sync(function, abandon_on_cancel=True)

async def hang():
    started.append(asyncio.create_task({call}(sys.stdin.readline)))
    await asyncio.sleep(0.1)
    raise ValueError("failed")

started, agent = [], FunctionAgent(hang)
""",
    )
    ran = cli.start("run", "hangs.py", "go").wait()
    assert (ran.code, ran.out) == (1, "saved\n")
    assert ran.err.endswith("error: ValueError: failed\n")


@pytest.mark.parametrize("missing", ["typer", "rich"])
def test_a_missing_extra_is_named(missing):
    code = f"import sys; sys.modules[{missing!r}] = None; from agentkit._cli import main; main()"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.returncode == 1
    assert ran.stderr.count("\n") == 1 and "pip install" in ran.stderr and "[cli]" in ran.stderr


def test_a_program_whose_source_is_gone_once_it_is_imported_still_runs(cli):
    source = (cli.folder / "app.py").read_text() + "\nimport os\nos.remove(__file__)\n"
    ran = cli("run", cli.write("fleeting.py", source) + ":echo", "hi")
    assert (ran.code, ran.out.splitlines()[-1]) == (0, "hi")
