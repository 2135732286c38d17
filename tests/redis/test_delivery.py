"""Messages that a reader dies on, fails on, or cannot read."""

import sys
from contextlib import aclosing, suppress

import anyio
import pytest
from redis.asyncio import Redis

from agentkit import DataError, FunctionAgent, Message, Put, Runtime, UnknownReceiver
from agentkit_redis import RedisBus, RedisStore


@pytest.fixture
async def bus(redis_url):
    async with aclosing(RedisBus(f"{redis_url}&attempts=3&lease=1")) as bus:
        yield bus


@pytest.fixture
async def raw(shared_redis, redis_url):
    """A plain client. `raw.key(name)` is one of this test's keys."""
    async with Redis.from_url(shared_redis.url, protocol=2) as client:
        client.key = lambda name: f"{{{redis_url.partition('prefix=')[2]}}}:{name}"
        yield client


def note(content):
    return Message("inform", content=content)


async def set_aside(raw):
    return [fields for _, fields in await raw.xrange(raw.key("set-aside"))]


READER = """
import anyio, sys
from agentkit_redis import RedisBus

async def main():
    async with RedisBus(sys.argv[1]).mailbox("jobs") as inbox:
        print(flush=True)
        async for message in inbox:
            if message.content == "held":
                print(flush=True)
                await anyio.sleep_forever()

anyio.run(main)
"""


async def test_what_a_killed_reader_held_goes_to_another_and_what_it_handled_does_not(
    bus, redis_url
):
    async with await anyio.open_process(
        [sys.executable, "-c", READER, f"{redis_url}&lease=1"]
    ) as p:
        try:
            await p.stdout.receive()
            await bus.send("jobs", note("handled"))
            await bus.send("jobs", note("held"))
            await p.stdout.receive()
        finally:
            p.kill()
    async with bus.mailbox("jobs") as inbox:
        assert (await inbox.receive()).content == "held"
        await bus.send("jobs", note("later"))
        assert (await inbox.receive()).content == "later"


async def test_a_message_that_fails_every_reader_is_set_aside(bus, raw):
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
    [kept] = await set_aside(raw)
    assert Message.from_json(kept[b"message"]).content == "poison"
    assert kept[b"reason"].startswith(b"3 readers failed")


async def test_a_reader_that_is_cancelled_uses_up_no_attempt(bus, raw):
    async with bus.mailbox("jobs"):
        await bus.send("jobs", note("slow"))
    for _ in range(5):
        with anyio.CancelScope() as scope:
            async with bus.mailbox("jobs") as inbox:
                assert (await inbox.receive()).content == "slow"
                scope.cancel()
                await anyio.sleep_forever()
    assert await set_aside(raw) == []


async def test_malformed_messages_are_set_aside_and_the_agent_goes_on(redis_url, raw, caplog):
    texts = [b"", b"\xff", b"[1]", b'{"performative": "shout"}', b"[" * 5000]
    texts += [
        b'{"performative": "inform", "sender": 7}',
        b'{"performative": "inform", "trust": []}',
    ]
    async with Runtime(bus=redis_url) as runtime:
        await runtime.start(FunctionAgent(lambda prompt: prompt, name="echo"))
        for fields in [{"other": "field"}, *({"message": text} for text in texts)]:
            await raw.xadd(raw.key("stream:m:echo"), fields)
        assert (await runtime.remote("echo").run("still here")).unwrap() == "still here"
    assert [kept[b"message"] for kept in await set_aside(raw)] == [b"", *texts]
    assert caplog.text.count("was set aside") == len(texts) + 1


async def test_a_reader_goes_on_if_a_malformed_message_cannot_be_set_aside(bus, raw):
    await raw.set(raw.key("set-aside"), "not a stream")
    async with bus.mailbox("jobs") as inbox:
        await raw.xadd(raw.key("stream:m:jobs"), {"message": "{"})
        await bus.send("jobs", note("sound"))
        assert (await inbox.receive()).content == "sound"


async def test_a_message_at_the_size_limit_arrives_and_one_past_it_is_refused(bus):
    room = 16 * 1024 * 1024 - 300
    async with bus.mailbox("jobs") as inbox:
        with pytest.raises(DataError, match="past the limit"):
            await bus.send("jobs", note("x" * (room + 300)))
        await bus.send("jobs", note("x" * room))
        assert len((await inbox.receive()).content) == room


async def test_unread_messages_are_never_trimmed_and_read_ones_leave_nothing(bus, raw):
    async with bus.mailbox("jobs", capacity=2000) as inbox, bus.subscribe("news"):
        for n in range(1500):
            await bus.send("jobs", note(n))
        await bus.publish("news", note("unread"))
        assert [(await inbox.receive()).content for _ in range(1500)] == list(range(1500))
    assert [key for key in await raw.keys(raw.key("*")) if await raw.ttl(key) < 0] == []


async def test_prefixes_keep_programs_apart(bus, redis_url):
    async with (
        aclosing(RedisBus(redis_url + ":m")) as other_bus,
        aclosing(RedisStore(redis_url)) as store,
        aclosing(RedisStore(redis_url + ":value")) as other_store,
        bus.mailbox("jobs"),
    ):
        await other_store.commit([Put("a", 1)])
        assert await store.list("") == [] and await store.get("value:a") is None
        with pytest.raises(UnknownReceiver, match="under the prefix"):
            await other_bus.send("jobs", note(1))
