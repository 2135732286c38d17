"""Outages, TLS, passwords and bad URLs."""

import logging
import subprocess
import traceback
from contextlib import aclosing, asynccontextmanager, suppress

import anyio
import pytest
from redis.asyncio import Redis

from agentkit import (
    Append,
    BusError,
    FunctionAgent,
    Message,
    Put,
    Runtime,
    StoreError,
    UnknownReceiver,
    UsageError,
)
from agentkit_redis import RedisBus, RedisStore
from tests.redis.conftest import until
from tests.redis_server import RedisServer


async def round_trip(url):
    async with Runtime(store=url, bus=url) as runtime:
        await runtime.start(FunctionAgent(lambda prompt: prompt, name="echo"))
        return (await runtime.remote("echo").run("hello")).unwrap()


async def test_writes_and_readers_wait_out_a_restart(redis_server):
    async with (
        aclosing(RedisStore(redis_server.url)) as store,
        aclosing(RedisBus(redis_server.url)) as bus,
        bus.mailbox("jobs") as inbox,
        bus.subscribe("news") as news,
    ):
        await store.commit([Append("log", ["before"])])
        await bus.send("jobs", Message("inform", content="before"))
        redis_server.kill()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store.commit, [Append("log", ["during"])])
            tasks.start_soon(bus.send, "jobs", Message("inform", content="during"))
            tasks.start_soon(bus.publish, "news", Message("inform", content="during"))
            tasks.start_soon(anyio.to_thread.run_sync, redis_server.start)
            assert (await news.receive()).content == "during"
        assert [(await inbox.receive()).content for _ in "12"] == ["before", "during"]
        assert await store.read("log") == ["before", "during"]


async def test_a_server_that_lost_its_data_gets_its_mailboxes_back(tmp_path, caplog):
    with RedisServer(tmp_path) as server:
        async with (
            aclosing(RedisStore(server.url)) as store,
            aclosing(RedisBus(server.url)) as bus,
            bus.mailbox("jobs") as inbox,
            bus.subscribe("news"),
        ):
            before = await store.commit([Put("key", 1)])
            server.restart()

            async def sent():
                with suppress(UnknownReceiver):
                    await bus.send("jobs", Message("inform", content="again"))
                    return True

            await until(sent)
            assert (await inbox.receive()).content == "again"
            assert await store.commit([Put("key", 2, expect=0)]) > before
    assert "'news' may have missed messages" in caplog.text


@asynccontextmanager
async def cutting(port, mark):
    """A relay that loses the reply to the first command which holds `mark`, and hangs up."""
    cuts = []

    async def relay(client):
        async def copy(source, sink):
            with suppress(anyio.BrokenResourceError):
                async for chunk in source:
                    if source is client and mark in chunk and not cuts:
                        cuts.append(server)
                    elif source in cuts:
                        break
                    await sink.send(chunk)
            both.cancel_scope.cancel()

        server = await anyio.connect_tcp("127.0.0.1", port)
        async with client, server, anyio.create_task_group() as both:
            both.start_soon(copy, client, server)
            both.start_soon(copy, server, client)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, relay)
        yield listener.extra(anyio.abc.SocketAttribute.local_port)
        tasks.cancel_scope.cancel()
    assert cuts


async def test_a_write_or_a_send_whose_reply_is_lost_happens_once(shared_redis, redis_url):
    async with cutting(shared_redis.port, b"only-once") as port:
        url = redis_url.replace(f":{shared_redis.port}/", f":{port}/")
        async with aclosing(RedisStore(url)) as store:
            await store.commit([Append("log", ["only-once"], expect=0)])
            assert await store.read("log") == ["only-once"]
    async with cutting(shared_redis.port, b"only-once") as port:
        url = redis_url.replace(f":{shared_redis.port}/", f":{port}/")
        async with aclosing(RedisBus(url)) as bus, bus.mailbox("jobs") as inbox:
            for content in ("only-once", "next"):
                await bus.send("jobs", Message("inform", content=content))
            assert [(await inbox.receive()).content for _ in "12"] == ["only-once", "next"]


async def test_a_full_server_and_a_foreign_key_refuse_the_whole_commit(redis_server):
    async with (
        aclosing(RedisStore(redis_server.url)) as store,
        Redis.from_url(redis_server.url) as raw,
    ):
        await store.commit([Put("kept", 1)])
        await raw.set("{agentkit}:log:taken", "another program's")
        with pytest.raises(StoreError, match=r"Choose another \?prefix="):
            await store.commit([Put("kept", 2), Append("taken", [1])])
        await raw.config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="out of memory"):
            await store.commit([Put("kept", 3), Append("log", [1])])
        assert ((await store.get("kept")).value, await store.read("log")) == (1, [])


async def test_a_server_that_forgets_its_scripts_is_given_them_again(redis_server):
    async with (
        aclosing(RedisStore(redis_server.url)) as store,
        Redis.from_url(redis_server.url) as raw,
    ):
        await store.commit([Append("log", ["before"])])
        await raw.script_flush()
        await store.commit([Append("log", ["after"])])
        assert await store.read("log") == ["before", "after"]


async def test_a_write_waits_while_the_server_is_a_replica_and_is_made_once(redis_server):
    async def refused():
        return "errorstat_READONLY" in await raw.info("errorstats")

    async with (
        aclosing(RedisStore(redis_server.url)) as store,
        Redis.from_url(redis_server.url) as raw,
    ):
        await store.commit([Append("log", ["before"])])
        await raw.replicaof("127.0.0.1", redis_server.port)  # of itself, so it keeps its data
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store.commit, [Append("log", ["during"])])
            await until(refused)
            await raw.replicaof("NO", "ONE")
        assert await store.read("log") == ["before", "during"]


async def test_a_log_that_another_program_wrote_to_is_a_store_error(redis_server):
    async with (
        aclosing(RedisStore(redis_server.url)) as store,
        Redis.from_url(redis_server.url) as raw,
    ):
        await raw.rpush("{agentkit}:log:taken", "not JSON")
        with pytest.raises(StoreError, match="is damaged"):
            await store.read("taken")


async def test_tls_works_and_checks_the_certificate(tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [*request.split(), *subject.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    with RedisServer(tmp_path, tls=(certificate, key)) as server:
        assert await round_trip(f"{server.url}?ssl_ca_certs={certificate}") == "hello"
        with pytest.raises(StoreError, match="certificate verify failed"):
            await round_trip(f"{server.url}?timeout=1")


async def test_a_password_is_used_and_never_shown(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    shown = []

    async def fails(url, words):
        store, bus = RedisStore(url), RedisBus(url)
        async with aclosing(store), aclosing(bus):
            with pytest.raises(StoreError, match=words) as first:
                await store.get("key")
            with pytest.raises(BusError, match=words) as second:
                await bus.send("jobs", Message("inform"))
        shown.extend([repr(store), repr(bus)])
        shown.extend(line for e in (first, second) for line in traceback.format_exception(e.value))

    password = "hunter" + "2"
    with RedisServer(tmp_path, options=["--requirepass", f"{password}@/é"]) as server:
        right = server.url.replace("//", f"//:{password}%40%2F%C3%A9@")
        assert await round_trip(right) == "hello"
        await fails(server.url.replace("//", f"//sam:{password}@"), "Check the user and password")
        await fails(server.url, "Check the user and password")
    await fails(f"{right}?timeout=0.1", f"127.0.0.1:{server.port}/0 could not be reached")
    assert password not in "".join([*shown, caplog.text])


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("redis://:hunter2/x@127.0.0.1", "percent-encode"),
        ("redis://:12?hunter2@127.0.0.1", "percent-encode"),
        ("redis://:hunter2#@127.0.0.1", "percent-encode"),
        ("redis://:hunter2@127.0.0.1:port", "not a Redis URL"),
        ("redis://:hunter2@127.0.0.1/first", "not a Redis URL"),
        ("redis://127.0.0.1?password=hunter2", "no option 'password'"),
        ("redis://:hunter2@127.0.0.1?prefx=a", "Did you mean 'prefix'"),
        ("redis://:hunter2@127.0.0.1?lease=0", "positive number"),
        ("redis://:hunter2@127.0.0.1?lease=soon", "positive number"),
        ("redis://:hunter2@127.0.0.1?prefix={a}", "without braces"),
        ("redis://:hunter2@127.0.0.1?ssl_ca_certs=a", "Write rediss://"),
        ("reddis://:hunter2@127.0.0.1", "Did you mean"),
        (":hunter2@127.0.0.1", "not a URL"),
    ],
)
def test_a_bad_url_is_explained_and_not_repeated(url, words):
    with pytest.raises(UsageError, match=words) as raised:
        Runtime(store=url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_trio_is_refused(redis_url):
    with pytest.raises(UsageError, match="asyncio only"):
        await RedisStore(redis_url).get("key")
