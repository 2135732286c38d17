"""A damaged record is named and skipped, harms no other run, and can be deleted."""

import sqlite3
from contextlib import closing

import pytest

from agentkit import MemoryStore, Put, Runtime, StoreError
from tests.support import agent, bank

pytestmark = pytest.mark.filterwarnings("ignore:.*It was skipped:RuntimeWarning")

HEADER = "UPDATE entries SET data = ? WHERE key = 'run/bad'"
JOURNAL = "UPDATE items SET data = ? WHERE key = 'run/bad'"
ITEM = "UPDATE entries SET data = ? WHERE key = 'pending/{item}'"
DAMAGE = {
    "header is cut off": (HEADER, b'{"agent": "wor'),
    "header is binary": (HEADER, b"\x78\x9c\xff\x00"),
    "header is a list": (HEADER, b"[1]"),
    "header lacks fields": (HEADER, b'{"agent": "worker"}'),
    "journal is cut off": (JOURNAL, b'{"k'),
    "journal has a number": (JOURNAL, b"7"),
    "item is cut off": (ITEM, b'{"id'),
    "item lacks fields": (ITEM, b"{}"),
}


def overwrite(folder, statement, data):
    with closing(sqlite3.connect(folder / "agents.db")) as database, database:
        assert database.execute(statement, [data]).rowcount


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def damaged(request, tmp_path):
    """A runtime with the approved runs "a" and "z", and a damaged paused run "bad" between them."""
    statement, data = DAMAGE[request.param]
    pay, _ = bank(approval=True)

    @agent()
    async def worker(ctx):
        await ctx.call_tool(pay, {"cents": 5})

    url = f"sqlite:///{tmp_path}/agents.db?synchronous=normal"
    async with Runtime(store=url) as runtime:
        await runtime.start(worker)
        items = {id: (await worker.run("go", run_id=id)).pending[0].id for id in ["a", "bad", "z"]}
        for run_id in ["a", "z"] if statement == ITEM else items:
            await runtime.approve(items[run_id])
    overwrite(tmp_path, statement.format(item=items["bad"]), data)
    async with Runtime(store=url) as runtime:
        await runtime.start(worker)
        yield runtime


@pytest.mark.parametrize("damaged", DAMAGE, indirect=True)
async def test_other_runs_are_listed_recovered_and_pruned(damaged):
    assert {run.run_id for run in await damaged.runs()} >= {"a", "z"}
    assert await damaged.pending() == []
    assert {result.run_id for result in await damaged.recover() if result.ok} == {"a", "z"}
    assert await damaged.prune(older_than=0) == 2


@pytest.mark.parametrize("damaged", DAMAGE, indirect=True)
async def test_a_damaged_run_is_deleted_by_cancel_and_prune(damaged):
    assert await damaged.cancel("bad")
    assert await damaged.prune(older_than=0) == 1
    assert {run.run_id for run in await damaged.runs()} == {"a", "z"}
    assert (await damaged.store.read("run/bad"), await damaged.store.list("pending/")) == ([], [])


@pytest.mark.parametrize("damaged", [name for name in DAMAGE if "header" in name], indirect=True)
@pytest.mark.parametrize("status", [None, "paused"])
async def test_a_listing_names_the_damaged_run_that_it_skips(damaged, status):
    with pytest.warns(RuntimeWarning, match="run/bad"):
        assert [run.run_id for run in await damaged.runs(status=status)] == ["z", "a"]


@pytest.mark.parametrize("damaged", [name for name in DAMAGE if "item" not in name], indirect=True)
async def test_inspecting_a_damaged_run_names_the_record(damaged):
    with pytest.raises(StoreError, match="run/bad"):
        await damaged.inspect("bad")


@pytest.mark.parametrize("statement", [HEADER, JOURNAL], ids=["header", "journal"])
async def test_cancelling_a_damaged_run_cancels_its_child_too(tmp_path, statement):
    @agent("child")
    async def child(ctx):
        await ctx.ask("Go on?")

    async with Runtime(store=f"sqlite:///{tmp_path}/agents.db?synchronous=normal") as runtime:
        await runtime.start(child)
        assert (await runtime.remote("child").run("go", run_id="bad")).status == "paused"
        overwrite(tmp_path, statement, b'{"')
        assert await runtime.cancel("bad")
        await runtime.recover()
        assert [run.status for run in await runtime.runs()] == ["cancelled"] * 2
        assert await runtime.pending() == []


async def test_the_events_of_a_run_with_a_damaged_header_are_pruned_with_it(tmp_path):
    @agent()
    async def worker(ctx):
        await ctx.ask("Go on?")

    url = f"sqlite:///{tmp_path}/agents.db?synchronous=normal"
    async with Runtime(store=url) as runtime:
        await runtime.start(worker)
        await (await runtime.submit(worker, "go", run_id="bad", record_events=True)).result()
        assert await runtime.store.list("event")
    overwrite(tmp_path, HEADER, b"{}")
    async with Runtime(store=url) as runtime:
        assert await runtime.cancel("bad")
        assert await runtime.prune(older_than=0) == 1
        assert await runtime.store.list("event") == []


async def test_the_child_of_a_damaged_run_can_be_cancelled_and_is_kept_from_pruning(tmp_path):
    @agent("child")
    async def child(ctx):
        await ctx.ask("Go on?")

    async with Runtime(store=f"sqlite:///{tmp_path}/agents.db?synchronous=normal") as runtime:
        await runtime.start(child)
        await runtime.remote("child").run("go", run_id="bad")
        [child_id] = [run.run_id for run in await runtime.runs() if run.run_id != "bad"]
        overwrite(tmp_path, HEADER, b"{}")
        assert await runtime.cancel(child_id)
        assert await runtime.prune(older_than=0) == 0
        assert (await runtime.inspect(child_id)).status == "cancelled"


async def test_a_run_whose_header_has_a_bad_field_is_not_left_with_a_lease():
    @agent()
    async def worker(ctx):
        await ctx.ask("Go on?")

    async with Runtime(store=(store := MemoryStore())) as runtime:
        await runtime.start(worker)
        await runtime.approve((await worker.run("go", run_id="bad")).pending[0].id)
        header = (await store.get("run/bad")).value
        await store.commit([Put("run/bad", header | {"trust": "somewhat"})])
        [failed] = await runtime.recover()
        assert (failed.ok, await store.list("lease/run/")) == (False, [])
        await store.commit([Put("run/bad", header)])
        assert (await runtime.resume("bad")).ok


async def test_upgrading_a_store_skips_a_damaged_run_and_indexes_the_others():
    async with Runtime(store=(new := MemoryStore())) as runtime:
        await runtime.submit(agent()(lambda: "done"), "go", run_id="z").result()
    old = MemoryStore()
    await old.commit([Put("run/bad", [1]), Put("run/z", (await new.get("run/z")).value)])
    with pytest.warns(RuntimeWarning, match="run/bad"):
        async with Runtime(store=old) as runtime:
            assert [run.run_id for run in await runtime.runs(status="completed")] == ["z"]
