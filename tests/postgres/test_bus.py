"""Readers that die or fail, several processes, and what an idle bus costs."""

import sys
from contextlib import aclosing, suppress

import anyio
import pytest

from agentkit import BusError, FunctionAgent, Message, Runtime, UnknownReceiver
from agentkit_postgres import PostgresBus
from tests.postgres.conftest import note, schema_of
from tests.postgres_server import new_schema
from tests.redis.conftest import hosts, until
from tests.redis.test_processes import Caller

__all__ = ["hosts"]

READER = """
import anyio, sys
from agentkit_postgres import PostgresBus

async def main():
    async with PostgresBus(sys.argv[1]).mailbox("jobs") as inbox:
        print(flush=True)
        async for message in inbox:
            if message.content == "held":
                print(flush=True)
                await anyio.sleep_forever()

anyio.run(main)
"""


@pytest.fixture
async def bus(postgres_url):
    async with aclosing(PostgresBus(f"{postgres_url}&attempts=3")) as bus:
        yield bus


@pytest.fixture
def sql(shared_postgres, postgres_url):
    return lambda text: shared_postgres.sql(f"SET search_path = {schema_of(postgres_url)}; {text}")


@pytest.mark.parametrize("fixture", ["postgres_url", "pgbouncer_url"])
async def test_a_waiting_reader_is_woken_by_another_client(request, fixture):
    # With this lease, the poll that backs up the listener would come only after a quarter hour.
    url = f"{request.getfixturevalue(fixture)}&lease=3600"

    async def echo(*, task_status):
        async with aclosing(PostgresBus(url)) as bus, bus.mailbox("echo") as inbox:
            task_status.started()
            async for message in inbox:
                await bus.send("caller", message)

    async with anyio.create_task_group() as tasks:
        await tasks.start(echo)
        async with aclosing(PostgresBus(url)) as bus, bus.mailbox("caller") as inbox:
            for n in range(30):
                await bus.send("echo", note(n))
                assert (await inbox.receive()).content == n
                await anyio.sleep(0.02)
        tasks.cancel_scope.cancel()


async def test_what_a_killed_reader_held_goes_to_another(bus, postgres_url):
    url = f"{postgres_url}&lease=2"
    async with await anyio.open_process([sys.executable, "-c", READER, url]) as reader:
        try:
            await reader.stdout.receive()
            await bus.send("jobs", note("handled"))
            await bus.send("jobs", note("held"))
            await reader.stdout.receive()
        finally:
            reader.kill()
    async with aclosing(PostgresBus(url)) as other:

        async def is_unknown():
            try:
                await other.send("jobs", note("unread"))
            except UnknownReceiver:
                return True

        await until(is_unknown)
        async with other.mailbox("jobs") as inbox:
            while (content := (await inbox.receive()).content) == "unread":
                pass
            assert content == "held"


async def test_a_killed_process_s_run_goes_on_in_another(hosts, postgres_url):
    url = f"{postgres_url}&lease=2"
    [first] = hosts.start(url).values()
    async with Runtime(store=url, bus=url, lease=2) as runtime:
        caller = Caller(runtime)
        handle = caller.submit("pay hold")
        assert await caller.sees("holding") == first.pid
        [second] = await anyio.to_thread.run_sync(hosts.start, url)
        first.kill()
        first.wait()
        await caller.release()
        assert (await handle.result()).unwrap()["pid"] == second
        assert (await caller.effects()).count("paid") == 1


async def test_a_message_that_fails_every_reader_is_set_aside(bus, sql):
    seen = []
    async with bus.mailbox("jobs"):
        await bus.send("jobs", note("poison"))
        await bus.send("jobs", note("sound"))
    while "sound" not in seen:
        with suppress(KeyError):
            async with bus.mailbox("jobs") as inbox:
                seen.append((await inbox.receive()).content)
                if seen[-1] == "poison":
                    raise KeyError
    assert seen == ["poison"] * 3 + ["sound"]
    reason, body = sql("SELECT reason, convert_from(body, 'UTF8') FROM dead_letters").split("|")
    assert reason.startswith("3 readers failed") and Message.from_json(body).content == "poison"
    assert sql("SELECT box FROM messages UNION SELECT box FROM readers") == ""


async def test_a_malformed_message_is_set_aside_and_the_reader_goes_on(bus, sql, caplog):
    async with bus.mailbox("jobs") as inbox:
        sql("INSERT INTO messages (box, body) VALUES ('m:jobs', '{\"half\":')")
        await bus.send("jobs", note("sound"))
        assert (await inbox.receive()).content == "sound"
    assert sql("SELECT box FROM dead_letters") == "m:jobs" and "set aside" in caplog.text


async def test_a_malformed_message_that_cannot_be_set_aside_is_tried_again(bus, sql):
    async with bus.mailbox("jobs") as inbox:
        sql("CREATE SEQUENCE tries")  # A sequence is not rolled back, so only the first try fails.
        sql("ALTER TABLE dead_letters ADD CHECK (nextval('tries') > 1)")
        sql("INSERT INTO messages (box, body) VALUES ('m:jobs', '{')")
        for content in "first", "second":
            await bus.send("jobs", note(content))
            assert (await inbox.receive()).content == content
    assert sql("SELECT count(*), (SELECT last_value FROM tries) FROM dead_letters") == "1|2"


async def test_a_subscriber_that_was_taken_for_dead_is_warned_and_goes_on(bus, sql, caplog):
    async with bus.subscribe("news") as news, anyio.create_task_group() as tasks:
        sql("DELETE FROM readers; DELETE FROM boxes; DELETE FROM nodes")

        async def publish_once_it_is_back():
            async def is_back():
                return "'news' may have missed messages" in caplog.text

            await until(is_back)
            await bus.publish("news", note("again"))

        tasks.start_soon(publish_once_it_is_back)
        assert (await news.receive()).content == "again"


async def test_a_name_can_be_long_and_hold_any_character(bus):
    names = ["".join(chr(n) for n in range(3000)) + end for end in "ab"]
    async with bus.mailbox(names[0]) as first, bus.mailbox(names[1]) as second:
        await bus.send(names[1], note(2))
        await bus.send(names[0], note(1))
        assert [(await inbox.receive()).content for inbox in (first, second)] == [1, 2]


@pytest.mark.parametrize("options", ["", "&pgbouncer=true"], ids=["listening", "polling"])
async def test_an_idle_process_makes_few_queries_however_many_agents_it_has(own_server, options):
    url = new_schema(own_server) + options
    async with Runtime(store=url, bus=url) as runtime:
        for n in range(30):
            await runtime.start(FunctionAgent(lambda: None, name=f"agent{n}"))
        await anyio.sleep(1.5)  # Polling slows down in this time.
        began = anyio.current_time()
        own_server.sql("SELECT pg_stat_statements_reset()")
        await anyio.sleep(1.5)
        calls = own_server.sql("SELECT sum(calls) FROM pg_stat_statements")
        assert int(calls) < 20 * (anyio.current_time() - began)


async def test_a_busy_reader_that_was_taken_for_dead_is_reachable_again_before_it_reads(
    postgres_url, sql
):
    async with (
        aclosing(PostgresBus(f"{postgres_url}&lease=0.4")) as bus,
        bus.mailbox("jobs", transient=True) as inbox,
    ):
        sql("DELETE FROM readers")
        with anyio.fail_after(30):
            while not sql("SELECT id FROM readers"):
                await anyio.sleep(0.02)
        await bus.send("jobs", note("found"))
        assert (await inbox.receive()).content == "found"


async def test_a_schema_that_is_still_being_restored_is_not_used(bus, postgres_url, sql):
    await bus.publish("news", note(1))
    sql("DELETE FROM agentkit_format")
    async with aclosing(PostgresBus(postgres_url)) as other:
        with pytest.raises(BusError, match="does not record its format"):
            await other.publish("news", note(2))
