"""Bad input gives a clear error, and damages nothing that is stored."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import aclosing, closing

import anyio
import pytest

from agentkit import Append, Conflict, Put, Runtime, SQLiteStore, StoreError, UsageError


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def path(tmp_path):
    """A store that holds one value."""
    async with aclosing(SQLiteStore(tmp_path / "agents.db")) as store:
        await store.commit([Put("kept", "safe")])
    return tmp_path / "agents.db"


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


async def refused_and_untouched(path, words):
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(StoreError, match=words) as raised:
        async with Runtime(store=f"sqlite:///{path}"):
            pass
    assert str(path) in str(raised.value)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize("text", ["x", "name,total\n" * 500], ids=["one byte", "csv"])
async def test_a_file_that_is_no_database(tmp_path, text):
    (tmp_path / "notes").write_text(text)
    await refused_and_untouched(tmp_path / "notes", "not a SQLite database")


@pytest.mark.parametrize(
    "statement", ["CREATE TABLE entries (key)", "PRAGMA application_id=7", "PRAGMA user_version=1"]
)
async def test_another_programs_database(tmp_path, statement):
    execute(tmp_path / "other.db", statement)
    await refused_and_untouched(tmp_path / "other.db", "another program's database")


async def test_a_newer_format(path):
    execute(path, "PRAGMA user_version = 99")
    await refused_and_untouched(path, "has format 99.* Upgrade agentkit")


async def test_a_copy_that_was_cut_short(path):
    path.write_bytes(path.read_bytes()[:5000])
    await refused_and_untouched(path, "damaged. Restore")


async def test_a_long_value_that_was_damaged(path):
    async with aclosing(SQLiteStore(path)) as store:
        await store.commit([Put("long", "word " * 1000)])
        execute(path, "UPDATE entries SET data = substr(data, 1, 20) WHERE key = 'long'")
        with pytest.raises(StoreError, match="damaged"):
            await store.get("long")
        assert (await store.get("kept")).value == "safe"


async def test_a_missing_folder_and_a_folder(tmp_path):
    for path in (tmp_path / "missing" / "agents.db", tmp_path):
        with pytest.raises(StoreError, match="folder exists"):
            await SQLiteStore(path).get("key")


@pytest.mark.parametrize(
    "url",
    ["sqlite://a.db", "sqlite:///", "sqlite:///a.db?timeout=soon", "sqlite:///a.db?timeout=-1"],
)
def test_a_bad_url(url):
    with pytest.raises(UsageError, match="Write sqlite:///|timeout"):
        Runtime(store=url)


async def test_a_lock_that_is_kept_fails_writes_and_not_reads(path):
    async with aclosing(SQLiteStore(path, timeout=0.05)) as store:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="keeps it locked"):
                await store.commit([Put("kept", "lost"), Append("log", [1])])
            assert (await store.get("kept")).value == "safe"
        await store.commit([Append("log", [2], expect=0)])


async def test_waits_for_a_lock_do_not_add_up(path):
    """If each commit began its wait when the one before it gave up, these would take 1,000 s."""
    async with aclosing(SQLiteStore(path, timeout=0.5)) as store:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            began = time.monotonic()
            tasks = [asyncio.create_task(store.commit([Put("lost", n)])) for n in range(2000)]
            done, waiting = await asyncio.wait(tasks, timeout=60)
            assert not waiting and time.monotonic() - began >= 0.5
            assert all("keeps it locked" in str(task.exception()) for task in done)
        assert await store.get("lost") is None


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_reads_go_on_while_a_commit_waits_for_a_lock(path):
    async with aclosing(SQLiteStore(path, timeout=60)) as store:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(store.commit, [Put("kept", "new")])
                await anyio.wait_all_tasks_blocked()
                assert (await store.get("kept")).value == "safe"
                other.execute("ROLLBACK")
        assert (await store.get("kept")).value == "new"


async def test_commits_are_flushed_past_the_drive_s_cache_on_macos(path, monkeypatch):
    connections, connect = [], sqlite3.connect

    def remember(*args, **options):
        connections.append(connect(*args, **options))
        return connections[-1]

    monkeypatch.setattr(sqlite3, "connect", remember)
    async with aclosing(SQLiteStore(path)) as store:
        await store.get("kept")
        assert connections[0].execute("PRAGMA fullfsync").fetchall() == [(1,)]


async def test_a_store_that_is_never_closed_leaves_one_whole_file(path):
    program = (
        "import asyncio, sys, agentkit\n"
        "store = agentkit.SQLiteStore(sys.argv[1])\n"
        "asyncio.run(store.commit([agentkit.Put('last', 1)]))"
    )
    await anyio.run_process([sys.executable, "-c", program, path])
    assert list(path.parent.iterdir()) == [path]
    assert execute(path, "SELECT key FROM entries ORDER BY key") == [("kept",), ("last",)]


async def test_the_event_loop_runs_while_a_write_waits_for_a_lock(path):
    async with aclosing(SQLiteStore(path, timeout=60)) as store:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(store.commit, [Put("kept", "new")])
                await anyio.sleep(0.05)
                other.execute("ROLLBACK")
        assert (await store.get("kept")).value == "new"


async def queued_behind_a_lock(path, commits):
    """The outcome of each commit, and how many pages the log then holds."""
    async with aclosing(SQLiteStore(path, timeout=60)) as store:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            tasks = [asyncio.create_task(store.commit(w)) for w in [[Put("first", 0)], *commits]]
            await anyio.wait_all_tasks_blocked()
            other.execute("ROLLBACK")
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        [(_, pages, _)] = execute(path, "PRAGMA wal_checkpoint")
        return outcomes[1:], pages, {e.key: (e.value, e.version) for e in await store.list("n")}


async def test_commits_that_wait_share_a_sync_and_keep_their_own_outcomes(path):
    commits = [[Put(f"n{n % 40}", n, expect=0)] for n in range(50)]
    outcomes, pages, stored = await queued_behind_a_lock(path, commits)
    assert stored == {f"n{n}": (n, outcomes[n]) for n in range(40)}
    assert outcomes[:40] == sorted(set(outcomes[:40]))
    assert [(type(error), error.key) for error in outcomes[40:]] == [
        (Conflict, f"n{n}") for n in range(10)
    ]
    assert pages < 10


async def test_a_commit_that_breaks_fails_no_other_that_waited_with_it(path):
    commits = [[Put("n1", 1)], [Put("n2", 2), Put("\ud800", 2)], [Put("n3", 3)]]
    outcomes, _, stored = await queued_behind_a_lock(path, commits)
    assert stored == {"n1": (1, outcomes[0]), "n3": (3, outcomes[2])}
    assert isinstance(outcomes[1], UnicodeError)


async def test_a_commit_that_could_not_connect_is_not_made_later(tmp_path):
    async with aclosing(SQLiteStore(tmp_path / "later" / "agents.db")) as store:
        with pytest.raises(StoreError):
            await store.commit([Put("refused", 1)])
        (tmp_path / "later").mkdir()
        await store.commit([Put("made", 1)])
        assert [entry.key for entry in await store.list("")] == ["made"]


@pytest.mark.parametrize(
    "cancels", ["scope", "task", "scope task", "task scope", "scope wait task"]
)
async def test_a_scope_waits_for_a_write_on_its_way_and_asyncio_does_not(path, cancels):
    scope, steps, native = anyio.CancelScope(), [], "task" in cancels

    async def write():
        with scope:
            steps.append(await store.commit([Put("kept", "new")]))
            await anyio.sleep_forever()

    async with aclosing(SQLiteStore(path, timeout=60)) as store:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            task = asyncio.create_task(write())
            await anyio.wait_all_tasks_blocked()
            for what in cancels.split():
                if what == "wait":
                    await anyio.wait_all_tasks_blocked()
                else:
                    (task if what == "task" else scope).cancel()
            await anyio.wait_all_tasks_blocked()
            assert task.done() == native
            other.execute("ROLLBACK")
            await asyncio.wait([task])
        entry = await store.get("kept")
        assert (entry.value, steps) == ("new", [] if native else [entry.version])
        assert task.cancelled() == native


# The system refuses to grow any file of this child, as it does when the disk or a quota is full.
FILL = """
import asyncio, os, resource, sys
from agentkit import Append, Put, SQLiteStore, StoreError

async def main():
    store, limits = SQLiteStore(sys.argv[1]), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        for n in range(1, 100):
            await store.commit([Put("count", n), Append("log", [os.urandom(20_000).hex()])])
    except StoreError as error:
        print(n - 1, error)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    await store.commit([Put("after", True)])

asyncio.run(main())
"""


async def test_a_full_disk_loses_only_the_commit_that_it_refused(path):
    count, error = (await anyio.run_process([sys.executable, "-c", FILL, path])).stdout.split(
        b" ", 1
    )
    assert b"disk is full" in error and int(count) > 0
    async with aclosing(SQLiteStore(path)) as store:
        values = {entry.key: entry.value for entry in await store.list("")}
        assert values == {"after": True, "count": int(count), "kept": "safe"}
        assert len(await store.read("log")) == int(count)
    assert execute(path, "PRAGMA integrity_check") == [("ok",)]


COUNT = """
import asyncio, sys
from agentkit import Conflict, Put, SQLiteStore

async def main():
    store, done = SQLiteStore(sys.argv[1], synchronous="normal", timeout=60), 0
    print(flush=True), input()
    while done < 100:
        seen = await store.get("n")
        value, version = (seen.value, seen.version) if seen else (0, 0)
        try:
            await store.commit([Put("n", value + 1, expect=version)])
            done += 1
        except Conflict:
            pass

asyncio.run(main())
"""


async def test_processes_that_make_the_file_together_lose_no_update(tmp_path):
    command, pipe = [sys.executable, "-c", COUNT, tmp_path / "new.db"], subprocess.PIPE
    children = [subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) for _ in range(3)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write(b"\n")
    for child in children:
        child.communicate()
        assert child.returncode == 0
    async with aclosing(SQLiteStore(tmp_path / "new.db")) as store:
        assert (await store.get("n")).value == 300


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("closed", [False, True])
async def test_its_thread_ends_with_the_store(tmp_path, closed):
    before, store = set(threading.enumerate()), SQLiteStore(tmp_path / "a.db")
    await store.commit([Put("key", 1)])
    [thread] = set(threading.enumerate()) - before
    if closed:
        await store.aclose()
    else:
        del store
    thread.join(30)
    assert not thread.is_alive()
