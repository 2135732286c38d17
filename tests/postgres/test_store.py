"""Locks, indexes and the pool."""

import asyncio
import gc
import subprocess
import uuid
from contextlib import aclosing, suppress

import anyio
import pytest

from agentkit import Append, Check, Conflict, Delete, FunctionAgent, Put, Runtime
from agentkit_postgres import PostgresStore
from tests.postgres.conftest import schema_of
from tests.postgres_server import PASSWORD, USER, find_program
from tests.redis.conftest import until
from tests.support import bank


@pytest.fixture
async def store(postgres_url):
    async with aclosing(PostgresStore(f"{postgres_url}&timeout=90")) as store:
        yield store


@pytest.fixture
async def admin(shared_postgres, postgres_url):
    """A plain connection, which finds this test's tables by their bare names."""
    async with shared_postgres.connect() as connection:
        await connection.execute(f"SET search_path = {schema_of(postgres_url)}")
        yield connection


async def hold_up_commits_to(admin, key):
    """Lock a value's row until `admin` rolls back."""
    await admin.execute("BEGIN")
    await admin.execute("SELECT FROM entries WHERE key = $1 FOR UPDATE", key.encode())


async def until_blocked(admin, count=1):
    async def is_blocked():
        return await admin.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted") >= count

    await until(is_blocked)


async def test_a_commit_that_is_held_up_delays_only_commits_on_its_keys(store, admin):
    version = await store.commit([Put("held", 0)])
    await hold_up_commits_to(admin, "held")
    slow = asyncio.create_task(store.commit([Put("held", 1), Check("checked", expect=0)]))
    await until_blocked(admin)
    for n in range(20):
        await store.commit([Put(f"other/{n}", n), Append("log", [n])])
    assert (await store.get("held")).version == version
    rival = asyncio.create_task(store.commit([Put("checked", 1)]))
    await until_blocked(admin, 2)
    await admin.execute("ROLLBACK")
    assert await slow < await rival


async def test_a_very_large_commit_still_excludes_small_ones(store, admin):
    await store.commit([Put("a", 0)])
    await hold_up_commits_to(admin, "a")
    large = asyncio.create_task(
        store.commit([Put("a", 1), *(Put(f"k/{n}", n) for n in range(300))])
    )
    await until_blocked(admin)
    small = asyncio.create_task(store.commit([Put("k/7", "small", expect=0)]))
    await until_blocked(admin, 2)
    await admin.execute("ROLLBACK")
    await large
    with pytest.raises(Conflict):
        await small


async def test_a_cancelled_task_ends_only_after_its_commit_has(store, admin):
    await store.commit([Put("held", 0)])
    await hold_up_commits_to(admin, "held")
    task = asyncio.create_task(store.commit([Put("held", 1)]))
    await until_blocked(admin)
    task.cancel()
    await store.get("held")
    assert not task.done()
    await admin.execute("ROLLBACK")
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await store.get("held")).value == 1


@pytest.mark.parametrize("isolation", ["read%5C%20committed", "repeatable%5C%20read"])
async def test_two_commits_never_both_pass_a_check_of_each_other_s_key(postgres_url, isolation):
    url = f"{postgres_url}&options=-c%20default_transaction_isolation%3D{isolation}"

    async def claim(mine, theirs):
        with suppress(Conflict):
            await store.commit([Check(theirs, expect=0), Put(mine, True)])

    async with aclosing(PostgresStore(url)) as store:
        for n in range(40):
            await asyncio.gather(claim(f"{n}/a", f"{n}/b"), claim(f"{n}/b", f"{n}/a"))
            assert len(await store.list(f"{n}/")) == 1


async def test_text_in_place_of_a_version_cannot_change_another_write_s_expectation(store):
    await store.commit([Put("taken", 0)])
    with pytest.raises(ValueError):
        await store.commit([Put("free", 1, expect="0,NULL"), Put("taken", 1, expect=0)])
    assert (await store.get("taken")).value == 0


async def test_a_paused_run_goes_on_in_a_restored_dump(shared_postgres, postgres_url):
    schema, (pay, paid) = schema_of(postgres_url), bank(approval=True)

    async def shop(ctx):
        return await ctx.call_tool(pay, {"cents": 5})

    async with Runtime(store=postgres_url) as runtime:
        await runtime.start(agent := FunctionAgent(shop))
        paused = await agent.run("go")
        revision = await runtime.store.commit([])
    command = [find_program("pg_dump", "postgresql"), "--schema", schema, shared_postgres.url]
    dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    shared_postgres.sql(f"DROP SCHEMA {schema} CASCADE;\n{dump}")
    async with Runtime(store=postgres_url, bus=postgres_url) as runtime:
        assert await runtime.store.commit([Put("key", 1)]) > revision
        await runtime.start(FunctionAgent(shop))
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).unwrap() == "paid 5"
    assert paid == [5]


async def test_a_key_can_be_longer_than_an_index_entry(store):
    start = "t/" + "".join(uuid.uuid4().hex for _ in range(300))
    keys = [start + end for end in ("", "a", "b", "c", "d")]
    await store.commit([write for key in keys for write in (Put(key, key), Append(key, [key]))])
    assert [entry.key for entry in await store.list("t/")] == keys
    assert [entry.key for entry in await store.list(start, after=keys[1], limit=2)] == keys[2:4]
    await store.commit([Delete(keys[1])])
    assert [await store.read(key) for key in keys[:3]] == [[keys[0]], [], [keys[2]]]
    assert sorted([key async for key in store.log_keys()]) == [keys[0], *keys[2:]]


async def test_a_page_among_100_000_values_reads_few_rows(store, admin):
    # The plan is made while the table is known to be tiny, which tempts the planner to scan it.
    await store.commit([Put("run/0", 0)])
    await admin.execute("ANALYZE entries")
    page = "SELECT count(*) FROM store_list('run/5', 'run0', 20)"
    await admin.execute(page)
    await admin.execute(
        "INSERT INTO entries SELECT convert_to('run/' || n, 'UTF8'), '', '', 1, '1' "
        "FROM generate_series(1, 100000) n"
    )
    rows_read = (
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables "
        "WHERE relid = 'entries'::regclass"
    )
    async with admin.transaction():
        before = await admin.fetchval(rows_read)
        assert await admin.fetchval(page) == 20
        assert 20 <= await admin.fetchval(rows_read) - before <= 100
    assert len(await store.list("run/", after="run/5", limit=20)) == 20


def server_processes(server, name):
    query = f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}' ORDER BY pid"
    return server.sql(query).split()


async def test_the_pool_is_bounded_and_cancelled_reads_cost_it_nothing(
    postgres_url, shared_postgres
):
    name = schema_of(postgres_url)
    async with aclosing(
        PostgresStore(f"{postgres_url}&pool_size=3&application_name={name}")
    ) as store:
        await asyncio.gather(*(store.commit([Put(f"k/{n}", n)]) for n in range(100)))
        before = server_processes(shared_postgres, name)
        for _ in range(20):
            with anyio.move_on_after(0):
                await store.list("k/")
        assert len(await store.list("k/")) == 100
        assert len(before) == 3 and server_processes(shared_postgres, name) == before


async def test_a_server_with_few_free_connections_is_shared(postgres_url, shared_postgres):
    name = schema_of(postgres_url)
    shared_postgres.sql(
        f"CREATE USER {name} PASSWORD '{PASSWORD}' CONNECTION LIMIT 2; "
        f"CREATE SCHEMA AUTHORIZATION {name}"
    )
    async with aclosing(PostgresStore(postgres_url.replace(USER, name))) as store:
        await store.get("first")
        await asyncio.gather(*(store.commit([Append("log", [n])]) for n in range(100)))
        assert sorted(await store.read("log")) == list(range(100))


@pytest.mark.filterwarnings("error")
def test_connections_close_with_their_event_loop(postgres_url, shared_postgres):
    name = schema_of(postgres_url)
    store = PostgresStore(f"{postgres_url}&application_name={name}")
    for n in range(3):
        asyncio.run(store.commit([Append("log", [n])]))
    gc.collect()

    async def all_are_closed():
        return not server_processes(shared_postgres, name)

    assert asyncio.run(until(all_are_closed))
