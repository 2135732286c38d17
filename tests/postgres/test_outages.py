"""A server that is killed, and replies that are lost."""

import asyncio
from collections import Counter
from contextlib import aclosing, nullcontext

import anyio
import pytest

from agentkit import Append, BusError, FunctionAgent, Put, Runtime, StoreError, tool
from agentkit_postgres import PostgresBus, PostgresStore
from agentkit_postgres._schema import schema_sql
from tests.postgres.conftest import note, schema_of
from tests.postgres_server import PgBouncer, new_schema
from tests.redis.conftest import until
from tests.redis.test_connection import cutting


async def restart(server):
    server.kill()
    await anyio.to_thread.run_sync(server.start)


@pytest.mark.parametrize("is_pooled", [False, True], ids=["direct", "pooled"])
async def test_runs_under_load_outlast_a_killed_server_and_pay_once(own_server, is_pooled):
    paid, halfway = Counter(), anyio.Event()

    @tool
    async def pay(order: str, step: int) -> None:
        paid[order, step] += 1
        if len(paid) == 40:
            halfway.set()

    async def shop(prompt, ctx):
        for step in range(4):
            await ctx.call_tool("pay", {"order": prompt, "step": step})
            await ctx.store.commit([Append("ledger", [[prompt, step]])])

    with PgBouncer(own_server) if is_pooled else nullcontext(own_server) as endpoint:
        url = f"{new_schema(endpoint)}&timeout=90"
        async with (
            Runtime(store=url, bus=url) as host,
            Runtime(store=url, bus=url) as caller,
        ):
            await host.start(FunctionAgent(shop, tools=[pay]))
            handles = [caller.submit(caller.remote("shop", lease=120), str(n)) for n in range(30)]
            await halfway.wait()
            assert len(paid) < 120
            await restart(own_server)
            for handle in handles:
                (await handle.result()).unwrap()
            assert len(paid) == 120 and set(paid.values()) == {1}
            assert Counter(map(tuple, await host.store.read("ledger"))) == paid


async def test_calls_give_up_in_a_long_outage_and_the_run_finishes_afterwards(own_server):
    url, paid, failures = new_schema(own_server), [], []
    own_server.sql(schema_sql(schema_of(url)))

    @tool
    async def pay() -> None:
        paid.append(1)

    async def shop(ctx):
        await ctx.call_tool("pay")
        await ctx.store.commit([Put("paid", True)])
        if not failures:
            own_server.kill()
        await ctx.store.commit([Put("shipped", True)])
        return "done"

    async with Runtime(store=f"{url}&timeout=2", bus=f"{url}&timeout=2", lease=1) as runtime:
        await runtime.start(agent := FunctionAgent(shop, tools=[pay]))
        try:
            failures.append((await agent.run("go", run_id="order")).error)
            calls = [runtime.store.get("key") for _ in range(200)]
            calls += [runtime.bus.send("jobs", note(n)) for n in range(200)]
            with anyio.fail_after(60):  # One after another, they would take many minutes.
                failures += await asyncio.gather(*calls, return_exceptions=True)
        finally:
            await anyio.to_thread.run_sync(own_server.start)
    assert isinstance(failures[0], StoreError)
    assert [type(error) for error in failures[1:]] == [StoreError] * 200 + [BusError] * 200
    async with Runtime(store=url) as runtime:
        await runtime.start(FunctionAgent(shop, tools=[pay]))
        assert [run.status for run in await runtime.runs()] == ["running"]
        assert (await runtime.resume("order")).unwrap() == "done"
    assert paid == [1]


async def test_messages_and_readers_outlast_a_killed_server(own_server):
    async with (
        aclosing(PostgresBus(url := f"{new_schema(own_server)}&timeout=90")) as bus,
        aclosing(PostgresBus(url)) as sender,
        bus.mailbox("jobs") as inbox,
        bus.subscribe("news") as news,
    ):
        await sender.send("jobs", note("before"))
        own_server.kill()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sender.send, "jobs", note("during"))
            tasks.start_soon(sender.publish, "news", note("during"))
            tasks.start_soon(anyio.to_thread.run_sync, own_server.start)
            assert (await news.receive()).content == "during"
        assert [(await inbox.receive()).content for _ in range(2)] == ["before", "during"]


async def test_a_write_or_a_send_whose_reply_is_lost_happens_once(shared_postgres, postgres_url):
    def through(port):
        return postgres_url.replace(f":{shared_postgres.port}/", f":{port}/")

    async with (
        cutting(shared_postgres.port, b"only-once") as port,
        aclosing(PostgresStore(through(port))) as store,
    ):
        version = await store.commit([Append("log", ["only-once"]), Put("key", 1, expect=0)])
        assert await store.read("log") == ["only-once"]
        assert (await store.get("key")).version == version
    async with (
        cutting(shared_postgres.port, b"only-once") as port,
        aclosing(PostgresBus(through(port))) as sender,
        aclosing(PostgresBus(postgres_url)) as bus,
        bus.mailbox("jobs") as inbox,
    ):
        for content in "only-once", "last":
            await sender.send("jobs", note(content))
        assert [(await inbox.receive()).content for _ in range(2)] == ["only-once", "last"]


async def test_a_commit_that_is_sent_again_while_it_still_runs_happens_once(
    shared_postgres, postgres_url
):
    async with aclosing(PostgresStore(postgres_url)) as store, shared_postgres.connect() as admin:
        await store.commit([Put("held", 0)])
        await admin.execute("BEGIN")
        await admin.execute(f"SELECT FROM {schema_of(postgres_url)}.entries FOR UPDATE")
        async with aclosing(PostgresStore(f"{postgres_url}&timeout=6")) as impatient:
            await impatient.get("held")
            commit = asyncio.create_task(impatient.commit([Put("held", 1), Append("log", [1])]))

            async def both_attempts_wait():
                return await admin.fetchval("SELECT count(*) > 1 FROM pg_locks WHERE NOT granted")

            await until(both_attempts_wait)
            await admin.execute("ROLLBACK")
            await commit
        assert await store.read("log") == [1]


async def test_a_read_that_is_stuck_when_the_store_closes_is_not_cancelled(
    shared_postgres, postgres_url, monkeypatch
):
    monkeypatch.setattr("agentkit_postgres._connection._FINISH_TIMEOUT", 0.01)
    async with aclosing(PostgresStore(postgres_url)) as store, shared_postgres.connect() as admin:
        await store.commit([Put("held", 0)])
        await admin.execute(f"BEGIN; LOCK TABLE {schema_of(postgres_url)}.entries")
        read = asyncio.create_task(store.get("held"))
        await until(lambda: admin.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        await store.aclose()
        await admin.execute("ROLLBACK")
        assert (await read).value == 0
