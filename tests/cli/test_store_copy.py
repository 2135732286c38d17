"""`agentkit store copy` moves everything from one store to another."""

import shutil
from contextlib import aclosing
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import anyio
import pytest

from agentkit import Append, Delete, FunctionAgent, ModelResponse, Put, Queue, Runtime
from agentkit.testing import FakeClock, FunctionModel
from agentkit_loop import LoopAgent
from tests.redis_server import redis_url, shared_redis
from tests.support import bank

__all__ = ["redis_url", "shared_redis"]

# This plugin's store does to the copy what the file `fault` says, when it gets its first values.
FAULTY_PLUGIN = """
import os
from pathlib import Path
from agentkit import Append, Delete, Put, SQLiteStore
from agentkit.plugin import hookimpl

class Faulty(SQLiteStore):
    async def import_entries(self, entries, *, revision):
        fault = Path("fault").read_text() if entries else ""
        if fault == "lose":
            entries = entries[1:]
        await super().import_entries(entries, revision=revision)
        if fault == "die":
            os._exit(9)
        if fault in ("put", "append"):
            source = SQLiteStore("source.db")
            await source.commit([Put("zz", 1) if fault == "put" else Append("log/0", ["late"])])
            await source.aclose()
        if fault == "put and delete":
            source = SQLiteStore("source.db")
            await source.commit([Put("zz", 1)])
            await source.commit([Delete("zz")])
            await source.aclose()

class Plain:
    async def aclose(self):
        pass

@hookimpl
def register_stores():
    return {"faulty": lambda url: Faulty("target.db"), "plain": lambda url: Plain()}
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def source(tmp_path):
    return f"sqlite:///{tmp_path}/source.db"


@pytest.fixture
def target(tmp_path):
    return f"sqlite:///{tmp_path}/target.db"


@pytest.fixture
def copy_with_fault(cli, source):
    """Copies to the `target` fixture's file, in a process that can see the faulty plugin."""
    cli.install_plugin(FAULTY_PLUGIN)

    def copy(fault):
        cli.write("fault", fault)
        return cli("store", "copy", source, "faulty://")

    return copy


async def write(url, *writes):
    async with aclosing(Runtime().open_store(url)) as store:
        return await store.commit(writes)


async def contents(url):
    async with aclosing(Runtime().open_store(url)) as store:
        return await store.list(""), {key: await store.read(key) async for key in store.log_keys()}


async def fill(url):
    """Write more values, and longer logs, than fit in one page."""
    await write(url, *(Put(f"value/{n}", n) for n in range(450)))
    await write(url, *(Append(f"log/{n}", range(n * 200 + 1)) for n in range(3)))
    await write(url, Put("log/1", {"é\0": [1.0, True, float("inf")]}), Append("even", range(400)))


def counter(pay):
    async def count(ctx):
        entry = await ctx.store.get("count")
        await ctx.call_tool("pay", {"cents": 5})
        await ctx.store.commit([Put("count", entry.value + 1, expect=entry.version)])
        return (await ctx.store.get("count")).value

    return FunctionAgent(count, tools=[pay])


def chat():
    model = FunctionModel(lambda request: ModelResponse(str(len(request.messages))))
    return LoopAgent("chat", model=model, builtins=False)


async def test_a_paused_run_and_a_session_go_on_after_a_tour_of_every_store(
    cli, source, target, postgres_url, redis_url
):
    pay, paid = bank(approval=True)
    await fill(source)
    await write(source, Put("count", 41))
    async with Runtime(store=source) as runtime:
        await runtime.start(agent := counter(pay))
        await runtime.start(talker := chat())
        paused = await agent.run("go")
        first_turn = int((await talker.run("hello", session_id="s")).unwrap())
    before = await contents(source)

    tour = [source, postgres_url, f"{redis_url}[*]", target]
    for origin, destination in pairwise(tour):
        done = cli("store", "copy", origin, destination)
        assert done.code == 0 and "The stores hold the same" in done.out, done
        assert "Copying logs" in done.err and "Comparing values" in done.err
        assert await contents(destination) == before
    assert await contents(source) == before

    for url in tour[1:]:
        async with Runtime(store=url) as runtime:
            await runtime.start(counter(pay))
            await runtime.start(talker := chat())
            await runtime.approve(paused.pending[0].id)
            assert (await runtime.resume(paused.run_id)).unwrap() == 42
            assert int((await talker.run("again", session_id="s")).unwrap()) == first_turn + 2
    assert paid == [5, 5, 5]


def waiter(finished, *, is_stuck):
    async def wait(prompt, ctx):
        output = None
        if prompt == "sleep":
            await ctx.sleep(timedelta(hours=1))
        elif prompt == "listen":
            output = await ctx.wait_for_signal("news")
        elif is_stuck:
            await anyio.sleep_forever()
        finished.append((ctx.run_id.partition("@")[0], output))

    return FunctionAgent(wait)


@pytest.mark.parametrize("fixture", ["postgres_url", "redis_url"])
async def test_timers_signals_queues_and_schedules_go_on_in_the_copy(cli, source, request, fixture):
    target, finished = request.getfixturevalue(fixture), []
    queue, in_line = Queue("orders", concurrency=1), ["c", "b", "a"]
    with FakeClock() as clock:
        async with Runtime(store=source) as runtime:
            await runtime.start(agent := waiter(finished, is_stuck=True))
            for run_id, prompt in ("timer", "sleep"), ("early", "listen"), ("late", "listen"):
                await agent.run(prompt, run_id=run_id, tenant_id="acme")
            await runtime.schedule("daily", agent, "work", every=timedelta(days=1))
            for run_id in in_line:
                await runtime.submit(agent, "work", queue=queue, run_id=run_id)
        async with Runtime(store=source) as runtime:  # The agent is not started, so this is kept.
            await runtime.signal("early", "news", "before the copy")
            runs, schedules = await runtime.runs(), await runtime.schedules()
        assert finished == [] and [run.status for run in runs[:2]] == ["queued", "queued"]
        assert cli("store", "copy", source, target).code == 0

        async with Runtime(store=target) as runtime:
            assert (await runtime.runs(), await runtime.schedules()) == (runs, schedules)
            await runtime.start(waiter(finished, is_stuck=False))
            await runtime.recover()
            await runtime.wait("a")
            await runtime.wait("early")
            assert [run_id for run_id, _ in finished if run_id != "early"] == in_line
            assert ("early", "before the copy") in finished
            await runtime.signal("late", "news", "after the copy")
            await runtime.idle()
            assert finished[4:] == [("late", "after the copy")]
            await clock.advance(timedelta(days=1))
            assert sorted(finished[5:]) == [("daily", None), ("timer", None)]
            assert await runtime.erase(tenant_id="acme") == 3


async def test_no_version_that_the_source_gave_out_is_used_again(cli, source, postgres_url):
    await write(source, Put("kept", 1))
    deleted_version = await write(source, Put("deleted", 1))
    await write(source, Delete("deleted"))
    assert cli("store", "copy", source, postgres_url).code == 0
    assert await write(postgres_url, Put("deleted", 2)) > deleted_version


async def test_a_store_of_an_earlier_release_is_copied_as_it_is(cli, source, postgres_url):
    shutil.copy(Path(__file__).parent.parent / "crash/paused1.db", cli.folder / "source.db")
    before = await contents(source)
    async with Runtime(store=postgres_url):  # Opening a store does not make it count as used.
        pass
    assert cli("store", "copy", source, postgres_url).code == 0
    assert await contents(postgres_url) == await contents(source) == before
    async with Runtime(store=postgres_url) as runtime:
        assert await runtime.runs(status="paused")


async def test_an_interrupted_copy_catches_up_with_the_source(cli, copy_with_fault, source, target):
    await fill(source)
    assert copy_with_fault("die").code == 9
    assert "unfinished copy" in cli("store", "copy", target, source).err
    await write(source, Delete("value/0"), Put("value/1", "new"), Delete("log/0"))
    await write(source, Delete("log/1"), Append("log/1", ["other"]), Append("log/2", ["more"]))
    for _ in range(2):
        assert cli("store", "copy", source, target).code == 0
        assert await contents(target) == await contents(source)


async def test_what_was_written_to_an_unfinished_copy_is_kept(cli, copy_with_fault, source, target):
    await fill(source)
    assert copy_with_fault("die").code == 9
    await write(target, Put("theirs", 1))
    before = await contents(target)
    assert "other data" in cli("store", "copy", source, target).err
    assert await contents(target) == before


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("lose", "differ at 'log/1'"),
        ("put", "was written to"),
        ("append", "differ at 'log/0'"),
        ("put and delete", "The source was written to during the copy"),
    ],
)
async def test_a_difference_fails_the_copy(cli, copy_with_fault, source, target, fault, words):
    await fill(source)
    failed = copy_with_fault(fault)
    assert failed.code == 1 and words in failed.err, failed
    assert cli("store", "copy", source, target).code == 0


@pytest.mark.parametrize("other", [Put("other", 1), Append("other", [1])], ids=["value", "log"])
async def test_a_target_with_other_data_is_refused(cli, source, target, other):
    await write(source, Put("ours", 1))
    await write(target, other)
    before = await contents(target)
    refused = cli("store", "copy", source, target)
    assert refused.code == 1 and "already holds other data" in refused.err
    assert await contents(target) == before


def test_a_mistyped_schema_is_not_copied_as_if_all_were_well(cli, postgres_url, target):
    refused = cli("store", "copy", postgres_url, target)
    assert refused.code == 1 and "The source is empty" in refused.err


async def test_a_source_on_which_a_run_is_working_is_refused(cli, postgres_url, target):
    agent = FunctionAgent(lambda: cli("store", "copy", postgres_url, target).err, name="copier")
    async with Runtime(store=postgres_url, lease=60) as runtime:
        await runtime.start(agent)
        assert "The source is in use" in (await agent.run("go")).unwrap()
    assert cli("store", "copy", postgres_url, target).code == 0


async def test_a_file_that_an_idle_process_has_open_is_refused(cli, source, target):
    async with Runtime(store=source):
        assert "The source is in use" in cli("store", "copy", source, target).err
    async with Runtime(store=target):
        assert "The target is in use" in cli("store", "copy", source, target).err


async def test_a_damaged_record_stops_the_copy_and_is_named(cli, source, target):
    damaged = Put("broken", 1)
    damaged.data = b"{"
    await write(source, damaged)
    assert "'broken' is damaged" in cli("store", "copy", source, target).err


def test_a_store_that_cannot_be_copied_is_refused(cli, source, target):
    cli.install_plugin(FAULTY_PLUGIN)
    for urls, words in [
        ((source, target), "There is no store at"),
        ((source, "memory://"), "TO is memory://"),
        ((source, "plain://"), "TO is a Plain, which cannot take part in a copy"),
        ((source, source), "the same store"),
        (("agents.db", target), "not a URL"),
    ]:
        refused = cli("store", "copy", *urls)
        assert refused.code == 2 and words in refused.err, refused
    assert not list(cli.folder.glob("*.db"))
