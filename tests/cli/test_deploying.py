"""`runs check`, `runs retry`, `store restored`, and a rolling deploy with real processes."""

import shutil
import signal
import sqlite3
from contextlib import closing

import anyio

from agentkit import FunctionAgent, Runtime
from tests.cli.conftest import wait_until

SHOP = """
from pathlib import Path
from agentkit import Context, FunctionAgent, NotExecuted, Retry, ToolError, tool

def note(line):
    with open("ledger", "a") as ledger:
        print(line, file=ledger)

@tool(undo=lambda arguments, output, ctx: note("refund " + arguments["order"]))
async def charge(order: str) -> None:
    note("charge " + order)

@tool
async def check(order: str) -> None:
    note("check " + order)

@tool(retry=Retry(attempts=2, delay=0, on=ToolError))
async def ship(order: str) -> None:
    if Path("strike").exists():
        raise ToolError("The drivers are on strike.")
    note("ship " + order)

async def fulfil(order: str, ctx: Context) -> str:
    ADDED
    await charge.call(ctx, order)
    if order.startswith("slow"):
        await ctx.wait_for_signal("packed")
    await ship.call(ctx, order)
    return "shipped " + order

orders = FunctionAgent(fulfil, name="orders", version="VERSION")
undone = FunctionAgent(fulfil, name="undone", undo_on_failure=True)
"""

ASKS = """
from agentkit import FunctionAgent

async def ask(ctx):
    await ctx.ask("Go on?")

agent = FunctionAgent(ask)
"""


def write_shop(cli):
    added = {"old": "pass", "new": "await check.call(ctx, order)"}
    added["patched"] = f"if ctx.patched('check'): {added['new']}"
    for version, line in added.items():
        cli.write(f"{version}.py", SHOP.replace("ADDED", line).replace("VERSION", version))


def statuses(cli):
    return [run["status"] for run in cli("runs", "list", "--json", "--limit", "0").records]


def test_the_check_does_not_pass_on_a_store_that_was_never_used(cli):
    write_shop(cli)
    cli.write("empty.db", "")
    refused = cli("runs", "check", "new.py", "--store", "sqlite:///empty.db")
    assert (refused.code, "This store is empty" in refused.err) == (2, True)


def test_the_check_passes_over_a_damaged_value_that_is_not_a_run(stored):
    write_shop(stored)
    stored("run", "old.py:orders", "slow")
    with closing(sqlite3.connect(stored.folder / "agents.db")) as database, database:
        database.execute("INSERT INTO entries VALUES ('a', 1, x'ff')")
    checked = stored("runs", "check", "old.py")
    assert (checked.code, "Checked 1 open run" in checked.err) == (0, True)


def test_a_rolling_deploy_of_a_breaking_change_loses_no_run_and_repeats_no_payment(stored):
    write_shop(stored)
    names = [f"slow{number}" for number in range(20)]
    paused = stored("run", "old.py:orders", "--json", "--input", stored.tasks(*names)).records
    assert [run["status"] for run in paused] == ["paused"] * 20

    refused = stored("runs", "check", "new.py", "--json")
    assert (refused.code, "20 would be blocked" in refused.err) == (1, True)
    assert {(each["ok"], each["version"]) for each in refused.records} == {(False, "old")}
    assert stored("runs", "check", "patched.py").code == 0

    # It is deployed all the same. The first runs wake while only the new code is up.
    new = stored.start("serve", "new.py")
    for run in paused[:10]:
        stored("runs", "signal", run["run_id"], "packed")
    wait_until(lambda: statuses(stored).count("blocked") == 10)
    assert "no longer matches its journal" in stored("runs", "show", paused[0]["run_id"]).out
    old = stored.start("serve", "old.py")
    for run in paused[10:]:
        stored("runs", "signal", run["run_id"], "packed")
    wait_until(lambda: statuses(stored) == ["completed"] * 20)
    for server in (new, old):
        server.signal(signal.SIGTERM).wait()
    expected = [f"{what} {name}" for what in ("charge", "ship") for name in names]
    assert sorted(stored.lines("ledger")) == sorted(expected)


def test_failed_runs_are_retried_one_at_a_time_or_by_a_filter(stored):
    write_shop(stored)
    stored.write("strike", "")
    failed = stored("run", "old.py:orders", "--json", "--input", stored.tasks(*"abc")).records
    undone = stored("run", "old.py:undone", "d", "--json").records[0]["run_id"]
    shown = stored("runs", "show", undone).out
    assert [line.split()[:2] for line in shown.splitlines() if line.startswith("  ")] == [
        ["undo", "done"],
        ["retried", "after"],
    ]
    (stored.folder / "strike").unlink()

    one = stored("runs", "retry", "old.py", failed[0]["run_id"])
    assert (one.code, one.out) == (0, "shipped a\n")
    assert "retried as" in stored("runs", "show", failed[0]["run_id"]).out
    assert "No failed run" in stored("runs", "retry", "old.py", "--all", "--error", "Timeout").err
    rest = stored("runs", "retry", "old.py", "--all", "--error", "strike", "--json")
    assert sorted(each["status"] for each in rest.records) == ["completed", "completed", "refused"]
    assert rest.code == 1
    assert sorted(line for line in stored.lines("ledger") if "charge" in line) == [
        f"charge {name}" for name in "abcd"
    ]
    assert "Name one run" in stored("runs", "retry", "old.py").err


def test_a_batch_does_not_pay_again_for_a_line_that_paid_and_then_failed(stored):
    write_shop(stored)
    stored.write("strike", "")
    command = ("run", "old.py:orders", "--input", stored.tasks("a"), "--retry-failed")
    assert [stored(*command).code for _ in range(2)] == [1, 1]
    (stored.folder / "strike").unlink()
    assert [stored(*command).out for _ in range(2)] == ["1: shipped a\n"] * 2
    assert stored.lines("ledger") == ["charge a", "ship a"]


def test_a_cancelled_line_runs_afresh_only_if_that_repeats_no_effect(stored):
    write_shop(stored)
    for agent, ledger in (("orders", ["charge"]), ("undone", ["charge", "refund", "charge"])):
        stored.write("ledger", "")
        command = ("run", f"old.py:{agent}", "--json", "--input", stored.tasks("slow"))
        run_id = stored(*command).records[0]["run_id"]
        stored("runs", "cancel", run_id)
        stored("runs", "resume", "old.py", run_id)
        stored(*command, "--retry-failed")
        assert [line.split()[0] for line in stored.lines("ledger")] == ledger


def test_after_a_restore_new_calls_are_in_doubt_until_the_run_is_cleared(stored):
    write_shop(stored)
    runs = stored("run", "old.py:orders", "--json", "--input", stored.tasks("slow1", "slow2"))
    first, second = [run["run_id"] for run in runs.records]
    for run_id in (first, second):
        stored("runs", "signal", run_id, "packed")
    path, backup = stored.folder / "agents.db", stored.folder / "backup.db"
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(backup)) as copy:
        live.backup(copy)
    assert stored("runs", "resume", "old.py", first).code == 0
    shipped = [line for line in stored.lines("ledger") if "ship" in line]
    for file in stored.folder.glob("agents.db*"):
        file.unlink()
    shutil.copy(backup, path)

    assert stored("store", "restored").out == "Marked 2 runs.\n"
    assert "before the store was restored" in stored("runs", "resume", "old.py", first).err
    assert [line for line in stored.lines("ledger") if "ship" in line] == shipped
    [item] = [
        each for each in stored("runs", "pending", "--json").records if each["run_id"] == first
    ]
    stored("runs", "resolve", item["id"], "null")
    assert stored("runs", "resume", "old.py", first).out == "shipped slow1\n"
    assert stored.lines("ledger").count("ship slow1") == 1
    assert stored("runs", "clear", "--all").out.startswith("Cleared 1 run.")
    assert not stored("runs", "show", second, "--json").records[0]["after_restore"]


def test_a_line_that_is_cancelled_twice_runs_afresh_under_a_third_id(stored):
    stored.write("asks.py", ASKS)
    command = ("run", "asks.py", "--json", "--input", stored.tasks("a"), "--retry-failed")
    run_ids = []
    for _ in range(3):
        run_ids += [record["run_id"] for record in stored(*command).records]
        assert stored("runs", "cancel", run_ids[-1]).code == 0
    assert run_ids == [run_ids[0], f"{run_ids[0]}.2", f"{run_ids[0]}.3"]


def test_a_run_that_cannot_be_retried_or_resumed_is_named(stored):
    write_shop(stored)
    stored.write("strike", "")
    stored("run", "old.py:undone", "a", "--run-id", "r")
    refused = stored("runs", "retry", "old.py", "--all")
    assert (refused.code, refused.out.startswith("r: refused (")) == (1, True)
    unknown = stored("runs", "resume", "old.py", "typo")
    assert (unknown.code, "typo" in unknown.err) == (2, True)
    assert stored.lines("ledger") == ["charge a", "refund a"]


def test_clear_needs_either_runs_or_all_and_names_a_run_that_is_running(stored):
    async def clear_from_inside(ctx):
        return await anyio.to_thread.run_sync(lambda: stored("runs", "clear", "r1").err)

    async def run():
        async with Runtime(store=stored.env["AGENTKIT_STORE"]) as runtime:
            return await runtime.submit(
                FunctionAgent(clear_from_inside), "go", run_id="r1"
            ).result()

    assert "error: Run 'r1' is running." in anyio.run(run).unwrap()
    assert stored.children[-1].code == 1
    refused = stored("runs", "clear", "r1", "--all")
    assert refused.code == 2 and "or add --all, but not both" in refused.err
